"""Images over HTTP, to a real server process."""

import base64

import pytest
import typesafe_sdk as sdk

import adjudge
from benchmarks.servers import metric, started
from tests.conftest import QUESTIONS, STATE
from tests.test_images import REFUSED, data_url, noise, saved

PATH = "/v1/systemone"
REQUEST = {"state": STATE, "questions": QUESTIONS}


@pytest.fixture(scope="module")
def server(sighted):
    with started("--model", sighted) as running:
        yield running


@pytest.fixture(scope="module")
def local(sighted):
    return adjudge.load(sighted)


def test_the_official_sdk_sends_images(server, local):
    files, answers = [saved(noise(120, 80, seed), "JPEG") for seed in (0, 1)], []
    with sdk.TypeSafeClient(api_key="any", base_url=server.url) as client:
        for data in (*files, files[0]):
            before = metric(server.client, "adjudge_computed_tokens_total")
            answers.append(client.system_one(["Look:", sdk.Image(data)], QUESTIONS).answers["team"].probabilities)
            assert (
                answers[-1]
                == local.decide(["Look:", "[image 1]"], QUESTIONS, images=data).answers["team"].probabilities
            )
    assert answers[0] != answers[1]
    assert 0 < before == metric(server.client, "adjudge_computed_tokens_total")  # the repeat came from the cache


def test_base64_and_data_urls(server, local):
    image = noise(100, 60)
    encoded = base64.b64encode(saved(image)).decode()
    expected = local.decide("See [image 1].", QUESTIONS, images=image).model_dump()
    for fields in (
        {"state": "See [image 1].", "images": [encoded]},
        {"state": "See [image 1].", "images": [data_url(image)]},
        {"state": "See <a>.", "assets": {"<a>": {"type": "image", "format": "png", "data_base64": encoded}}},
    ):
        assert server.client.post(PATH, json=REQUEST | fields).json() == expected


def test_it_opens_no_path_and_no_url(server, tmp_path):
    (path := tmp_path / "private.png").write_bytes(saved(noise(64, 64)))
    before = metric(server.client, "adjudge_requests_total", route="/health")
    for name in (str(path), path.as_uri(), f"{server.url}/health"):
        response = server.client.post(PATH, json=REQUEST | {"images": [name]})
        assert response.status_code == 422 and "never opened" in response.text
    assert metric(server.client, "adjudge_requests_total", route="/health") == before


def test_refusals(server):
    for data, message in REFUSED.values():
        response = server.client.post(PATH, json=REQUEST | {"images": [base64.b64encode(data).decode()]})
        assert response.status_code == 422 and message in response.text
    response = server.client.post(PATH, json=REQUEST | {"videos": ["AAAA"]})
    assert response.status_code == 422 and "only still images" in response.text
