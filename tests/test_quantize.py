"""int8 arithmetic, quantised folders, and quantising to a budget."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import adjudge
from adjudge import AdjudgeError, ModelError, Response
from adjudge.gate import Limits, Report, run_gate
from adjudge.kernels.base import Norm
from adjudge.kernels.cpu.calibrating import CalibratingKernels
from adjudge.kernels.plain import PlainKernels
from adjudge.quantize import quantize
from benchmarks.workloads import TEXT
from tests.checkpoints import edit_json, edit_weights, write_checkpoint
from tests.conftest import QUESTIONS, SMOL, STATE, largest_difference, run_cli

SAMPLES = Path(__file__).parent / "samples"
SCHEMES = ["int8-block32", "int8"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its rows are whole blocks."""
    sizes = {"hidden_size": 96, "intermediate_size": 256, "head_dim": 16, "linear_value_head_dim": 16}
    folder = write_checkpoint(tmp_path_factory.mktemp("source"), **sizes)
    (folder / "LICENSE").write_text("The terms.")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


def answers(model, **options):
    return adjudge.load(model, **options).decide(STATE, QUESTIONS)


@settings(max_examples=25)
@given(rows=st.integers(1, 14), outputs=st.integers(1, 150), width=st.sampled_from([8, 100, 960, 2560, 4096]))
def test_int8_products_survive_outliers_and_match_their_plain_twin(rows, outputs, width):
    torch.manual_seed(rows)
    weight, norm = torch.randn(outputs, width).bfloat16(), Norm(torch.rand(width) + 0.5, 1e-6)
    sample, x = (torch.randn(count, width).index_fill(1, torch.tensor(3), 300) for count in (50, rows))
    kernels, plain = CalibratingKernels(2), PlainKernels()
    matrix = kernels.pack([weight], None, normed=True)
    rotated = kernels.settle(matrix, sample * norm.weight)
    actual = kernels.project(x, norm, matrix)
    for parts in ([weight], rotated):
        expected = plain.project(x, norm, plain.pack(parts, None, normed=True))
        assert (actual - expected).square().mean().sqrt() < 0.006 * width**0.5


def test_int8_on_real_weights_is_close_and_the_same_on_any_number_of_threads():
    threads = torch.get_num_threads()
    try:
        alone = answers(SMOL, precision="int8", threads=1)
    finally:
        torch.set_num_threads(threads)
    assert answers(SMOL, precision="int8") == alone
    assert 1e-4 < largest_difference(alone, answers(SMOL, precision="float32")) < 0.06


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 instruction set")
def test_int8_and_block_products_hold_without_vnni():
    """Rotated rows fill the range of a byte, so sums that saturate at 16 bits would spoil every product."""
    avx2 = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    files = [__file__, Path(__file__).with_name("test_gguf.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", "outliers or every_kind"]
    done = subprocess.run(command, env=avx2, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_folder_stands_alone_and_answers_like_its_source(source, tmp_path, scheme):
    copy = shutil.copytree(source, tmp_path / "source")
    outcome = quantize(copy, output=tmp_path / "model", scheme=scheme, head=True, keep=[1], protocol="apus")
    shutil.rmtree(copy)
    actual = answers(tmp_path / "model")
    assert 0 < largest_difference(actual, answers(f"transformers:{source}", protocol="apus")) < 0.04
    assert actual == answers(tmp_path / "model")
    assert outcome.bytes < 0.85 * outcome.source_bytes

    types = [
        load_file(tmp_path / f"model/layer-00{n}.safetensors")[f"model.layers.{n}.mlp.up_proj.weight"].dtype
        for n in (0, 1)
    ]
    assert types == [torch.int8 if scheme == "int8" else torch.uint8, torch.bfloat16]
    described = json.loads((tmp_path / "model/config.json").read_text())["adjudge_quantization"]
    assert (described["licence"], described["layers_in_16_bits"]) == ("mit", [1])
    assert "model.safetensors" in described["source_files"]
    assert (tmp_path / "model/LICENSE").read_text() == "The terms."


def test_the_int8_scheme_stores_exactly_what_int8_precision_computes(source, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model").symlink_to(tmp_path / "empty")
    quantize(source, output=tmp_path / "model", scheme="int8")
    assert answers(tmp_path / "model").answers == answers(source, precision="int8").answers
    with pytest.raises(ModelError, match="cannot run at precision float32"):
        adjudge.load(tmp_path / "model", precision="float32")


def test_the_gate_asks_the_oracle_as_the_folder_is_asked_and_knows_its_source(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "source")
    quantize(copy, output=tmp_path / "model", protocol="apus")
    options = {"requests": [{"state": STATE, "questions": QUESTIONS}], "limits": Limits(max_dp=0.1, mean_dp=0.1)}
    assert run_gate(tmp_path / "model", source, **options).oracle.protocol == "apus"
    edit_weights(copy, lambda tensors: tensors["model.norm.weight"].mul_(2))
    with pytest.raises(ModelError, match="has changed since"):
        run_gate(tmp_path / "model", **options)


def test_clef_keeps_its_head_and_tower(sighted, tmp_path):
    quantize(sighted, output=tmp_path / "model", scheme="int8")
    image = Image.radial_gradient("L")
    actual, expected = (adjudge.load(m).decide(STATE, QUESTIONS, images=[image]) for m in (tmp_path / "model", sighted))
    assert 0 < largest_difference(actual, expected) < 0.1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_folders_of_version_1_still_open(scheme, tmp_path):
    folder = shutil.copytree(SAMPLES / f"quantised-1-{scheme}", tmp_path / "model")
    assert (
        largest_difference(answers(folder), Response.model_validate_json((folder / "expected.json").read_text())) < 0.02
    )
    edit_json(folder / "config.json", adjudge_quantization={"version": 2})
    with pytest.raises(ModelError, match="of version 2; this adjudge reads 1"):
        adjudge.load(folder)


def test_nothing_is_overwritten_and_an_interruption_leaves_nothing(source, tmp_path):
    def interrupting(steps, _):
        yield steps[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(source, output=tmp_path / "model", progress=interrupting)
    with pytest.raises(ModelError, match="has no layer 9"):
        quantize(source, output=tmp_path / "model", keep=[9])
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(AdjudgeError, match="already exists"):
        quantize(source, output=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.fixture
def requests(tmp_path):
    lines = [json.dumps({"state": sentence, "questions": QUESTIONS}) for sentence in TEXT.split(".")[:15]]
    (tmp_path / "requests.jsonl").write_text("\n".join(lines))
    return tmp_path / "requests.jsonl"


def test_a_budget_keeps_the_layer_that_quantises_badly(source, tmp_path, requests):
    """One column in each block of a matrix is huge and meets only zeros, which ruins that layer's blocks alone."""

    def spoil(tensors):
        tensors["model.layers.2.mlp.up_proj.weight"][::32] = 0
        tensors["model.layers.2.mlp.down_proj.weight"][:, ::32] = 30

    spoilt = shutil.copytree(source, tmp_path / "source")
    edit_weights(spoilt, spoil)
    (spoilt / "README.md").write_bytes(b"---\nCaf\xe9\n---\n")
    limits = Limits(mean_dp=0.01, max_dp=0.04, near_tie=0.05)
    outcome = quantize(spoilt, output=tmp_path / "model", limits=limits, requests=requests, protocol="openjev")
    assert outcome.layers_in_16_bits == [2]
    assert outcome.mixes[0].mean_abs_dp > limits.mean_dp
    report = Report.model_validate_json((tmp_path / "model/gate-report.json").read_text())
    assert (report.result, report.requests.run, list(report.by_part)) == ("PASS", 6, ["held-out"])


def test_a_budget_that_no_mix_meets_shows_the_trade_off(source, tmp_path, requests):
    done = run_cli(
        "quantize", "--model", source, "--output", tmp_path / "model", "--mean-dp", 1e-7, "--requests", requests
    )
    assert done.returncode == 1, done.stderr
    assert "no mix keeps" in done.stderr
    assert "tokens/s" in done.stdout
    assert list(tmp_path.iterdir()) == [requests]
