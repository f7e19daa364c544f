"""The server inside the test's process, over an engine that takes each step only when the test allows it."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adjudge
from adjudge.server import bodies, limits
from adjudge.server.access import Access
from adjudge.server.app import Service, create_app
from adjudge.server.refusals import Refusal
from adjudge.server.run import choose_access, listen, serving_http, url_of
from adjudge.server.scheduler import Scheduler
from benchmarks.servers import metric, wait_for
from benchmarks.workloads import TEXT
from tests.conftest import QUESTIONS
from tests.test_server import BODY, PATH, REQUEST, connect, reason

LONG = {"state": TEXT * 6, "questions": QUESTIONS}  # several blocks
SHORT = {"state": "Hello.", "questions": {"q": QUESTIONS["angry"]}}
FORM = "multipart/form-data; boundary=b0undary"


@contextmanager
def serving(service, decider=None, key=None):
    """A client of the service. Without a decider, the service stays as it is while a model loads."""
    with (
        listen(socket.AF_INET, ("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as engine,
        serving_http(create_app(service, Access(key)), listener) as (_, http),
        httpx.Client(base_url=url_of(listener), timeout=60, trust_env=False) as client,
    ):
        if decider:
            service.scheduler = Scheduler(decider)
            engine.submit(service.scheduler.run, http.is_alive)
        yield client


@pytest.fixture
def held(hybrid):
    decider = adjudge.load(hybrid, protocol="openjev")
    decider.decide("Compile the kernels.", QUESTIONS)
    real_step, waiting, allowed = decider.engine.step, threading.Semaphore(0), threading.Semaphore(0)

    def step():
        waiting.release()
        allowed.acquire()
        return real_step()

    decider.engine.step = step
    service = Service("tiny", max_queue=4)
    with ThreadPoolExecutor(8) as clients, serving(service, decider) as client:
        yield SimpleNamespace(
            decider=decider,
            client=client,
            url=str(client.base_url),
            send=lambda request: clients.submit(client.post, PATH, json=request),
            at_a_step=lambda: waiting.acquire(timeout=60),
            arrived=lambda count: wait_for(lambda: service.scheduler._arrivals.qsize() == count, 60),
            allow=allowed.release,
        )
        allowed.release(1000)


def test_not_ready_until_the_model_has_decided():
    with serving(Service("tiny", 1)) as client:
        for response in (client.get("/health"), client.get("/v1/models"), client.post(PATH, json=REQUEST)):
            assert reason(response) == (503, "not_ready")
            assert response.headers["retry-after"] == "1"


def test_a_short_request_overtakes_a_long_one(held):
    long = held.send(LONG)
    assert held.at_a_step()
    short = held.send(SHORT)
    held.arrived(1)
    held.allow(2)  # the block under way, and the next
    assert short.result(60).status_code == 200
    assert not long.done()
    held.allow(100)
    assert long.result(60).status_code == 200


def test_requests_that_arrive_together_share_one_block_and_their_state(held):
    first = held.send(SHORT)
    assert held.at_a_step()
    others = [held.send({"state": TEXT[:500], "questions": {name: one}}) for name, one in QUESTIONS.items()]
    held.arrived(3)
    before = held.decider.engine.computed_tokens
    held.allow(2)
    assert [sent.result(60).status_code for sent in (first, *others)] == [200] * 4
    asked = sum(sent.result().json()["usage"]["input_tokens"] for sent in (first, *others))
    state = len(held.decider.protocol.tokenizer.encode(TEXT[:500]))
    assert held.decider.engine.computed_tokens - before <= asked - 2 * state


def test_work_stops_when_the_client_disconnects(held):
    body = json.dumps(LONG).encode()
    before = held.decider.engine.computed_tokens
    with connect(held.url, len(body), body), connect(held.url, 100, b"{"):
        assert held.at_a_step()
    wait_for(lambda: metric(held.client, "adjudge_requests_total", status="499") == 2, 60)
    held.allow(100)
    for _ in range(10):  # enough steps to finish the long request, were it still there
        assert held.client.post(PATH, json=SHORT).status_code == 200
    assert held.decider.engine.computed_tokens - before < len(held.decider.protocol.tokenizer.encode(TEXT * 3))
    assert metric(held.client, "adjudge_queued_requests") == 0


def test_a_full_queue_answers_429_and_health_still_answers(held):
    accepted = [held.send(SHORT) for _ in range(4)]
    assert held.at_a_step()
    wait_for(lambda: metric(held.client, "adjudge_queued_requests") == 4, 60)
    refused = held.client.post(PATH, json=SHORT)
    assert reason(refused) == (429, "rate_limit_error")
    assert refused.headers["retry-after"] == "1"
    assert held.client.get("/health").json() == {"status": "ok"}
    held.allow(100)
    assert [sent.result(60).status_code for sent in accepted] == [200] * 4
    assert held.client.post(PATH, json=SHORT).status_code == 200


def test_queued_bytes_are_bounded(held, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_BYTES", len(BODY) * 3 // 2)
    first = held.send(REQUEST)
    assert held.at_a_step()
    compressed = held.client.post(PATH, content=bodies.zstd.compress(BODY), headers={"content-encoding": "zstd"})
    assert compressed.status_code == held.client.post(PATH, content=BODY).status_code == 429
    held.allow(100)
    assert first.result(60).status_code == held.client.post(PATH, content=BODY).status_code == 200


def test_a_stalled_upload_gives_up_its_place(held, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_PAUSE_SECONDS", 0.05)
    with connect(held.url, 100, b"{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert metric(held.client, "adjudge_queued_requests") == 0


@pytest.mark.parametrize(
    ("method", "failure", "status"),
    [
        ("step", KeyError, 500),
        ("step", adjudge.InferenceError, 500),
        ("submit", KeyError, 500),
        ("submit", adjudge.ModelError, 422),
    ],
)
def test_a_failure_ends_one_request_and_its_message_is_not_logged(held, monkeypatch, caplog, method, failure, status):
    def fail(*_):
        raise failure(REQUEST["state"])

    held.allow(100)
    with monkeypatch.context() as patch:
        patch.setattr(held.decider.engine, method, fail)
        response = held.client.post(PATH, json=REQUEST)
    assert response.status_code == status
    assert held.client.post(PATH, json=REQUEST).status_code == 200
    if status == 500:
        wait_for(lambda: response.headers["x-typesafe-request-id"] in caplog.text, 60)
    assert REQUEST["state"] not in caplog.text


def test_other_addresses_need_a_key_or_a_waiver():
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(adjudge.AdjudgeError, match="needs a key"):
            choose_access(address, None, False, [])
        assert choose_access(address, "k", False, []) == Access("k", hosts=None)
        assert choose_access(address, None, True, ["A.example:80"]) == Access(None, hosts={"a.example"})
    assert choose_access("::1", None, True, []) == Access(None, hosts=set())


def multipart(assets, parts):
    """A body and its content type, as httpx writes them."""
    files = [("request", (None, json.dumps(REQUEST | {"assets": assets}))), *((n, (n, data)) for n, data in parts)]
    request = httpx.Request("POST", "http://localhost", files=files, headers={"content-type": FORM})
    return request.read(), FORM


@given(st.lists(st.lists(st.binary() | st.sampled_from([b"\r\n", b"--", b"b0und"])).map(b"".join), max_size=4))
def test_parts_become_assets_byte_for_byte(images):
    assets = {f"<{n}>": {"type": "image", "part": f"asset-{n}"} for n in range(len(images))}
    request = bodies._parse(*multipart(assets, [(f"asset-{n}", data) for n, data in enumerate(images)]))
    assert request.assets == {f"<{n}>": {"type": "image", "data": data} for n, data in enumerate(images)}


ASSET = {"type": "image", "part": "a"}


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (multipart({"<1>": ASSET}, []), "is missing"),
        (multipart({"<1>": ASSET | {"part": []}}, []), "is missing"),
        (multipart({"<1>": ASSET, "<2>": ASSET}, [("a", b"x")]), "another asset"),
        (multipart({"<1>": ASSET}, [("a", b"x"), ("a", b"y")]), "repeated"),
        (multipart(None, [("a", b"x")]), "no asset refers"),
        ((multipart({"<1>": ASSET}, [("a", bytes(99))])[0][:-50], FORM), "closing boundary"),
        ((multipart(None, [])[0].replace(b'"request"', b'"other"'), FORM), "no part named 'request'"),
        ((BODY, FORM), "not valid multipart"),
        ((BODY, "multipart/form-data"), "not valid multipart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_multipart(form, words):
    with pytest.raises(adjudge.RequestError, match=words):
        bodies._parse(*form)


def test_parts_are_limited_in_number():
    with pytest.raises(Refusal, match="limit of 256 parts"):
        bodies._parse(*multipart(None, [(str(n), b"") for n in range(256)]))
