"""Real server processes, driven by the real clients."""

import asyncio
import gzip
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import httpx2
import jevcompat.runner
import pydantic
import pydantic_ai
import pytest
import torch
import typesafe_sdk as sdk
from pydantic_ai.models.system_one import SystemOneModel
from pydantic_ai.providers.system_one import SystemOneProvider
from safetensors.torch import load_file, save_file

from adjudge.server import limits
from adjudge.server.bodies import zstd
from benchmarks.servers import metric, started, wait_for
from benchmarks.workloads import TEXT
from tests.conftest import QUESTIONS, STATE, run_cli

KEY = "a-key-for-tests"
PATH = "/v1/systemone"
REQUEST = {"model": "jev-latest", "state": STATE, "questions": QUESTIONS}
BODY = json.dumps(REQUEST).encode()


@pytest.fixture(scope="module")
def server(hybrid):
    with started("--model", hybrid, "--protocol", "openjev", "--access-log") as running:
        yield running


@pytest.fixture(scope="module")
def keyed(hybrid):
    options = ("--name", "acme/tiny", "--allow-host", "Decide.Example.com")
    with started("--model", hybrid, "--protocol", "openjev", *options, key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def expected(decider):
    return decider.decide(STATE, QUESTIONS).model_dump()


def asking(**question):
    return {"state": "x", "questions": {"q": question}}


def reason(response):
    assert response.headers["x-typesafe-request-id"]
    assert response.json()["detail"]["message"]
    return response.status_code, response.json()["detail"]["error_type"]


def connect(url, length, start=b""):
    """A connection that has announced a body of `length` bytes and sent only its start."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
    connection.sendall(f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode() + start)
    return connection


@pytest.mark.parametrize("key", [None, KEY])
def test_jevcompat_passes_every_requirement(server, keyed, key):
    report = jevcompat.runner.run((keyed if key else server).url, key=key)
    inapplicable = ["auth.ignored-when-off"] if key else ["auth.bearer", "auth.missing", "auth.invalid"]
    assert {r.id: r.status for r in report.results if r.status != "pass"} == dict.fromkeys(inapplicable, "skip")
    assert report.conformant


@pytest.mark.parametrize("compressed", [False, True])
def test_official_sdk(server, decider, compressed):
    sent = []
    state = TEXT if compressed else STATE
    http = httpx2.Client(event_hooks={"request": [sent.append]})
    with sdk.TypeSafeClient(api_key="any", base_url=server.url, http_client=http) as client:
        response = client.system_one(state, QUESTIONS)
        listed = client.models.list()
    direct = decider.decide(state, QUESTIONS)
    assert sent[0].headers.get("content-encoding") == ("zstd" if compressed else None)
    assert response.choices["team"].probabilities == direct.answers["team"].probabilities
    assert response.scores["urgency"].score == direct.answers["urgency"].score
    assert response.nouls["angry"].noul == direct.answers["angry"].noul
    assert response.request_id.startswith("req_")
    assert [model.name for model in listed.models] == [response.model, "jev-latest"]


def test_official_async_sdk_with_a_key(keyed, expected):
    async def ask(key):
        async with sdk.AsyncTypeSafeClient(api_key=key, base_url=keyed.url) as client:
            return await client.system_one(STATE, QUESTIONS), await client.models.list()

    response, listed = asyncio.run(ask(KEY))
    assert response.nouls["angry"].noul == expected["answers"]["angry"]["noul"]
    assert response.model == listed.models[0].name == "acme/tiny"
    with pytest.raises(sdk.TypeSafeAuthenticationError, match="key is wrong"):
        asyncio.run(ask(KEY + "x"))


def test_official_sdk_raises_its_own_errors_and_does_not_retry(server):
    before = metric(server.client, "adjudge_requests_total", route=PATH)
    with sdk.TypeSafeClient(api_key="any", base_url=server.url) as client:
        with pytest.raises(sdk.TypeSafeBadRequestError, match="the limit is 4,096"):
            client.system_one(TEXT * 20, QUESTIONS)
        image = sdk.Image(b"\x89PNG\r\n\x1a\n" + bytes(2000))  # large enough to go as compressed multipart
        with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="reads no images"):
            client.system_one(["Look:", image], QUESTIONS)
    assert metric(server.client, "adjudge_requests_total", route=PATH) == before + 2


def test_pydantic_ai(keyed, decider):
    class Ticket(pydantic.BaseModel):
        team: Literal["billing", "shipping", "technical"] = pydantic.Field(description="Which team?")
        angry: bool = pydantic.Field(description="Is the customer angry?")

    sent = []

    async def record(request):
        sent.append(json.loads(request.content))

    async def ask():
        async with httpx2.AsyncClient(event_hooks={"request": [record]}) as http:
            provider = SystemOneProvider(base_url=keyed.url, api_key=KEY, http_client=http)
            agent = pydantic_ai.Agent(SystemOneModel("jev-latest", provider=provider), output_type=Ticket)
            return (await agent.run(STATE, model_settings={"temperature": 0.5})).output

    ticket = asyncio.run(ask())
    team, angry = decider.decide_many(sent)[0].answers.values()
    assert ticket == Ticket(team=team.choice, angry=angry.noul >= 0.5)


def test_answers_under_load_equal_those_of_the_python_api_alone(server, decider):
    requests = [{"state": f"{n % 5} {TEXT[: 37 * n]}", "questions": QUESTIONS} for n in range(64)]
    with ThreadPoolExecutor(32) as clients:
        answers = list(clients.map(lambda request: server.client.post(PATH, json=request).json(), requests))
    assert answers == [decider.decide(**request).model_dump() for request in requests]


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"content-type": "application/json; charset=UTF-8"}, b"\xef\xbb\xbf" + BODY + b"\r\n"),
        ({"content-type": "application/x-www-form-urlencoded"}, BODY),  # curl -d
        ({}, BODY + b" " * 5_000_000),
        ({"content-encoding": "GZIP"}, gzip.compress(BODY)),
        ({"content-encoding": "x-gzip"}, gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ({"content-encoding": "zstd"}, zstd.compress(BODY[:9]) + zstd.compress(BODY[9:])),
        ({"content-encoding": "zstd"}, zstd.compress(BODY.ljust(limits.MAX_BODY_BYTES))),
        ({"origin": "http://localhost:1", "host": "localhost:1"}, BODY),
    ],
    ids=["bom", "curl", "padded", "gzip", "gzip members", "zstd frames", "at the limit", "own origin"],
)
def test_every_form_of_a_body_gets_the_same_answer(server, expected, headers, body):
    assert server.client.post(PATH, content=body, headers=headers).json() == expected


@pytest.mark.parametrize("filename", [None, "request.json"])
def test_multipart_without_images(server, expected, filename):
    assert server.client.post(PATH, files={"request": (filename, BODY, "application/json")}).json() == expected


@pytest.mark.parametrize("model", [None, "jev-latest", "jev-1.13.0", "acme/tiny", "tiny"])
def test_model_names(keyed, model):
    assert keyed.client.post(PATH, json=REQUEST | {"model": model}).json()["model"] == "acme/tiny"


@pytest.mark.parametrize(
    ("body", "place", "words"),
    [
        (b"", [], "not valid JSON"),
        (b"[]", [], "dictionary"),
        (b'{"state": "\xff"}', [], "not valid JSON"),
        (b'{"\\ud800": 1, "\\ud800": 2}', [], "repeated"),
        (b"[" * 100_000, [], "nested"),
        (REQUEST | {"state": json.loads("[" * 65 + "]" * 65)}, ["state"], "nested"),
        (REQUEST | {"state": [float("nan")]}, ["state"], "not JSON compliant"),
        (REQUEST | {"state": "\ud800"}, ["state"], "surrogate"),
        (REQUEST | {"questions": {}}, ["questions"], "at least 1"),
        (REQUEST | {"questions": dict.fromkeys(range(4097), QUESTIONS["angry"])}, ["questions"], "at most 4096"),
        (REQUEST | {"images": ["AAAA"]}, [], "reads no images"),
        (REQUEST | {"assets": {"<a>": {"type": "image", "data_base64": "AAAA"}}}, [], "reads no images"),
        (REQUEST | {"assets": {"<\ud800>": {"type": "image", "part": "a"}}}, [], ""),
        (asking(type="box"), ["questions", "q"], "does not match"),
        (asking(type="noul"), ["questions", "q", "noul"], "needs instructions"),
        (asking(type="choice", criteria={}), ["questions", "q", "choice", "criteria"], "at least 1"),
        (
            asking(type="choice", criteria=dict.fromkeys(range(256))),
            ["questions", "q", "choice", "criteria"],
            "at most 255",
        ),
        (asking(type="score", criteria=["x"] * 11), ["questions", "q", "score", "criteria"], "at most 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_requests_get_422(server, body, place, words):
    response = server.client.post(PATH, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 422
    [fault] = response.json()["detail"]
    assert set(fault) == {"loc", "msg", "type"}
    assert fault["loc"][: len(place) + 1] == ["body", *place]
    assert words in fault["msg"]


def test_faults_are_listed_up_to_a_limit(server):
    response = server.client.post(PATH, json={"state": "x", "questions": dict.fromkeys(range(1000), 1)})
    assert len(response.json()["detail"]) == 20


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_bad_compressed_bodies(server, encoding):
    compress = {"gzip": gzip.compress, "zstd": zstd.compress}[encoding]
    headers = {"content-encoding": encoding}
    for body in (BODY, compress(BODY)[:-5], compress(BODY) + b"trailing"):
        response = server.client.post(PATH, content=body, headers=headers)
        assert response.status_code == 422
        assert f"not valid {encoding}" in response.json()["detail"][0]["msg"]
    # The corrupt end would be a 422, if the server inflated as far as that.
    inflating = compress(bytes(2**20)) * 40 + b"corrupt"
    assert reason(server.client.post(PATH, content=inflating, headers=headers)) == (413, "request_too_large")


def test_large_bodies_are_refused_before_they_end(server):
    with connect(server.url, limits.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    unannounced = iter([bytes(2**20)] * 33)
    assert reason(server.client.post(PATH, content=unannounced)) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (REQUEST | {"state": TEXT * 20}, "the limit is 4,096"),
        (REQUEST | {"questions": {n: {"type": "noul", "instructions": "~" * 3000} for n in range(90)}}, "262,144"),
        (REQUEST | {"questions": {n: {"type": "noul", "instructions": "~" * 3000} for n in range(1400)}}, "characters"),
        (REQUEST | {"state": [[]] * 300_000}, "commas and brackets"),
    ],
    ids=["prompt", "request", "characters", "values"],
)
def test_too_many_tokens(server, body, words):
    before = metric(server.client, "adjudge_computed_tokens_total")
    response = server.client.post(PATH, json=body)
    assert reason(response) == (400, "max_tokens_exceeded")
    assert words in response.text
    assert metric(server.client, "adjudge_computed_tokens_total") == before


def test_other_refusals(server):
    post = server.client.post
    assert reason(post(PATH, json=REQUEST | {"model": "gpt"})) == (400, "api_usage_error")
    assert reason(post(PATH, content=BODY, headers={"content-encoding": "br"})) == (415, "unsupported_encoding")
    assert reason(post(PATH, content=BODY, headers={"content-encoding": "gzip, zstd"}))[0] == 415
    assert reason(post("/v1/v1/systemone", content=BODY)) == (404, "not_found_error")
    assert reason(server.client.get(PATH)) == (405, "method_not_allowed")


def test_the_key_guards_the_api_and_the_metrics(keyed):
    for method, path in (("POST", PATH), ("GET", "/v1/models"), ("GET", "/metrics"), ("GET", "/%76%31/models")):
        for given in (b"", b"Bearer", f"Basic {KEY}".encode(), f"Bearer {KEY[:-1]}".encode(), b"Bearer \xe9"):
            response = keyed.client.request(method, path, headers={"authorization": given})
            assert reason(response) == (401, "authentication_error")
    assert keyed.client.get("/v1/models", headers={"authorization": f"bearer  {KEY}"}).status_code == 200
    for path in ("/health", "/", "/docs", "/openapi.json"):
        assert keyed.client.get(path, headers={"authorization": ""}).status_code == 200
    assert KEY not in keyed.log.read_text()


def test_the_host_header_is_checked(server, keyed):
    def status(running, host):
        return running.client.get("/health", headers={"host": host}).status_code

    assert {status(server, host) for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000")} == {200}
    assert {status(server, host) for host in ("decide.example.com", "localhost.example.com", "[", "")} == {403}
    assert (status(keyed, "decide.example.com:443"), status(keyed, "other.example.com")) == (200, 403)


def test_other_sites_pages_are_refused(server):
    foreign = {"origin": "https://example.com"}
    for headers in (foreign, {"origin": "null"}, {"sec-fetch-site": "cross-site"}, {"sec-fetch-site": "same-site"}):
        assert reason(server.client.post(PATH, content=BODY, headers=headers)) == (403, "permission_error")
    preflight = server.client.options(PATH, headers=foreign | {"access-control-request-method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers


def test_nothing_that_a_client_sent_reaches_the_log_or_the_metrics(server):
    secret = "PRIVATE"
    post = server.client.post
    post(f"{PATH}?state={secret}", json=REQUEST | {"state": secret})
    post(PATH, json={"state": secret, "model": secret, "questions": {secret: {"type": secret}}})
    post(PATH, content=secret, headers={"content-type": f"multipart/form-data; boundary={secret}"})
    request_id = post(f"/{secret}", content=secret).headers["x-typesafe-request-id"]
    wait_for(lambda: f"{request_id} other 404" in server.log.read_text(), 30)
    assert secret not in server.log.read_text() + server.client.get("/metrics").text


def test_metrics_count_the_work(server):
    names = ("questions_total", "input_tokens_total", "decision_seconds_count", "computed_tokens_total")
    before = [metric(server.client, f"adjudge_{name}") for name in names]
    usage = server.client.post(PATH, json=REQUEST | {"state": "Never seen before."}).json()["usage"]
    *added, computed = (metric(server.client, f"adjudge_{name}") - old for name, old in zip(names, before, strict=True))
    assert added == [3, usage["input_tokens"], 1]
    assert 0 < computed < usage["input_tokens"]


def test_schemathesis_finds_no_fault(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "30", "--generation-deterministic", "--phases", "examples,fuzzing"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    before = metric(server.client, "adjudge_requests_total", route=PATH)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert metric(server.client, "adjudge_requests_total", route=PATH) >= before + 30


def test_sigterm_finishes_what_was_accepted(hybrid, expected):
    with started("--model", hybrid, "--protocol", "openjev") as server, connect(server.url, len(BODY)) as connection:
        wait_for(lambda: metric(server.client, "adjudge_queued_requests"), 30)
        server.process.send_signal(signal.SIGTERM)

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(connection.getpeername())

        wait_for(closed, 30)
        connection.sendall(BODY)
        assert json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2]) == expected
        assert server.process.wait(30) == 0


def test_a_model_that_cannot_decide_never_becomes_ready(hybrid_copy):
    weights = load_file(hybrid_copy / "model.safetensors")
    weights["model.norm.weight"] = torch.full_like(weights["model.norm.weight"], torch.nan)
    save_file(weights, hybrid_copy / "model.safetensors")
    done = run_cli("serve", "--port", 0, "--model", hybrid_copy, "--protocol", "openjev", timeout=300)
    assert done.returncode == 2
    assert "non-finite" in done.stderr
    assert "Ready" not in done.stderr


def test_bad_options_are_refused_before_the_model_loads(server, monkeypatch):
    monkeypatch.delenv("ADJUDGE_API_KEY", raising=False)
    for options, words in (
        (("--host", "0.0.0.0"), "needs a key"),
        (("--api-key", ""), "not empty"),
        (("--allow-host", "https://example.com"), "one name"),
        (("--port", httpx.URL(server.url).port), "cannot listen"),
    ):
        done = run_cli("serve", "--model", "./missing", *options, timeout=60)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert words in done.stderr
