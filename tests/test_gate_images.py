"""The gate on a tiny Clef with a vision tower: it passes a sound one, and each planted fault fails on its own line."""

from dataclasses import replace

import pytest

import adjudge
from adjudge import ModelError
from adjudge.gate import run_gate, save_records
from adjudge.images.processor import Picture
from tests.conftest import QUESTIONS, STATE
from tests.test_images import noise, saved


@pytest.fixture(scope="module")
def oracle(sighted, tmp_path_factory):
    """The record of the quick built-in requests."""
    path = tmp_path_factory.mktemp("records") / "oracle.json"
    save_records(oracle=adjudge.load(f"transformers:{sighted}"), quick=True, save_oracle=path)
    return path


@pytest.fixture
def clef(sighted):
    return adjudge.load(sighted, precision="float32")


def test_a_sound_model_passes_and_is_split_by_image_size(clef, oracle):
    report = run_gate(clef, oracle)
    assert report.failed == [] and report.max_abs_dp < 1e-4
    assert {check.name: check.status for check in report.checks if check.status != "pass"} == {"new_process": "not run"}
    assert {"patches", "tower_rows"} < {check.name for check in report.checks}
    assert list(report.by_image_size) == ["no image", "256x256", "448x448", "512x224", "256x256 + 512x224"]


def test_named_models_with_the_callers_images_at_a_fixed_size(sighted, tmp_path):
    (file := tmp_path / "photo.jpg").write_bytes(saved(noise(90, 50), "JPEG"))
    requests = [{"state": STATE, "questions": QUESTIONS, "images": [image]} for image in (file, noise(20, 30))]
    requests.append({"state": "<a>", "questions": QUESTIONS, "assets": {"<a>": {"type": "image", "data": file}}})
    options = {"protocol": "openjev", "precision": "float32", "requests": requests}
    report = run_gate(sighted, image_size="g256", save_oracle=tmp_path / "oracle.json", **options)
    assert (report.failed, report.requests.run, list(report.by_image_size)) == ([], 3, ["256x256"])
    with pytest.raises(ModelError, match="the oracle has --image-size g256, the candidate native"):
        run_gate(sighted, tmp_path / "oracle.json", **options)


def test_patches_in_the_wrong_order(clef, oracle, monkeypatch):
    patches = Picture.patches
    monkeypatch.setattr(Picture, "patches", lambda *given: (rows[:, ::-1].copy() for rows in patches(*given)))
    assert {"patches", "tower_rows"} < set(run_gate(clef, oracle).failed)


def test_a_tower_that_lacks_its_positions(clef, oracle):
    clef.decide(STATE, QUESTIONS, images=noise(64, 64))
    clef.engine.tower._places *= 0
    failed = run_gate(clef, oracle).failed
    assert "tower_rows" in failed and "patches" not in failed


def test_a_span_that_is_one_token_too_long(clef, oracle, monkeypatch):
    build = clef.protocol._prompt

    def faulty(*arguments):
        prompt = build(*arguments)
        first, *others = prompt.questions
        return replace(prompt, questions=(first._replace(question=(first.question[0] - 1, first.question[1])), *others))

    monkeypatch.setattr(clef.protocol, "_prompt", faulty)
    [line] = [check for check in run_gate(clef, oracle).checks if check.name == "token_ids"]
    assert line.status == "fail" and "spans differ" in line.detail
