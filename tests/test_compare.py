"""`adjudge compare`: its figures against SciPy's, its files, and models as its sides."""

import hashlib
import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from safetensors.torch import save_file
from scipy.spatial.distance import correlation
from scipy.special import softmax
from scipy.stats import entropy
from transformers import AutoModelForCausalLM

from adjudge.checkpoint import locate
from adjudge.cli.divergence import show
from adjudge.compare import Comparison, run_compare
from adjudge.compare.figures import position_figures
from adjudge.errors import AdjudgeError
from adjudge.loading import load
from adjudge.prompts import Prompt
from adjudge.tokenizer import Tokenizer
from tests.checkpoints import VOCABULARY, write_checkpoint
from tests.conftest import STATE, run_cli
from tests.test_gate import change_tensor

TOKENS = np.random.default_rng(0).integers(800, size=70).tolist()
DEEPSEEK = {
    "num_key_value_heads": 6,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}


@pytest.fixture
def pair(tmp_path):
    """Two files that agree closely until position 3, and whose argmaxes agree throughout."""
    rng = np.random.default_rng(1)
    oracle = rng.normal(0, 2, (6, 500)).astype(np.float32)
    oracle[:, 7] = 9
    runtime = oracle + rng.normal(0, 1, oracle.shape).astype(np.float32) * np.float32([[2e-3]] * 3 + [[0.3]] * 3)
    np.save(tmp_path / "oracle.npy", oracle)
    np.save(tmp_path / "runtime.npy", runtime)
    return tmp_path / "oracle.npy", tmp_path / "runtime.npy"


@given(st.integers(0, 2**32), st.sampled_from([2, 9, 300, 20_000]), st.sampled_from([1e-4, 0.1, 10]))
def test_a_positions_figures_match_scipy(seed, size, noise):
    rng = np.random.default_rng(seed)
    a = rng.normal(20, 4, size).astype(np.float32).round(1)  # with ties
    b = (a + rng.normal(3, noise, size)).astype(np.float32)
    found, square = position_figures(0, None, a, b)
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert found.kl_oracle_to_runtime == pytest.approx(entropy(softmax(a), softmax(b)), rel=1e-9, abs=1e-14)
    assert found.kl_runtime_to_oracle == pytest.approx(entropy(softmax(b), softmax(a)), rel=1e-9, abs=1e-14)
    assert found.centered_cosine == (pytest.approx(1 - correlation(a, b), abs=1e-12) if np.ptp(a) else None)
    assert (found.max_abs_logit_difference, square) == pytest.approx((np.abs(a - b).max(), np.mean((a - b) ** 2)))
    tops = [np.argsort(-side, kind="stable")[:10].tolist() for side in (a, b)]
    assert [found.oracle_top10, found.runtime_top10] == tops
    assert (found.oracle_argmax, found.runtime_argmax) == (a.argmax(), b.argmax())
    assert found.top10_overlap == len(np.intersect1d(*tops))


def test_the_command(pair):
    a, b = (np.load(path) for path in pair)
    done = run_cli("compare", *pair, "--tokens", "[1, 2, 3, 4, 5, 6]", "--json", "--check")
    result = json.loads(done.stdout)
    assert done.returncode == 1
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean((a.astype(float) - b) ** 2)))
    assert result["max_abs_logit_difference"] == np.abs(a.astype(float) - b).max()
    assert result["runtime_logits_sha256"] == hashlib.sha256(b.tobytes()).hexdigest()
    assert (result["first_divergent_position"], result["first_argmax_disagreement"]) == (3, None)
    assert [one["input_token"] for one in result["positions"]] == [1, 2, 3, 4, 5, 6]

    done = run_cli("compare", *pair)
    assert done.returncode == 0
    assert "First divergence at position 3: KL jumps from" in done.stdout


def test_a_published_record_has_our_fields_and_its_jump_is_plain(shared, pair, capsys):
    published = json.loads((shared / "recorded" / "compare-deepseek.json").read_text())
    ours = run_compare(*pair).model_dump()
    assert set(published) <= set(ours)
    assert list(published["positions"][0]) == list(ours["positions"][0])

    show(Comparison.model_validate(ours | published))
    shown = capsys.readouterr().out
    assert "First divergence at position 3: KL jumps from 1.2e-06 to 0.045 (38,596 times)" in shown
    bars = [line.count("█") + line.count("#") for line in shown.splitlines()[1:6]]
    assert min(bars[3:]) >= 2 * max(bars[:3])


def test_a_long_comparison_shows_the_telling_positions(tmp_path, capsys):
    logits = np.random.default_rng(2).normal(size=(300, 50)).astype(np.float32)
    np.save(tmp_path / "a.npy", logits)
    logits[200:] *= 2
    np.save(tmp_path / "b.npy", logits)
    show(run_compare(tmp_path / "a.npy", tmp_path / "b.npy"))
    starts = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert {"0", "199", "200", "299"} <= set(starts) and len(starts) < 45


@pytest.mark.parametrize("name", ["saved.npy", "saved.safetensors", "saved.bin", "saved"])
def test_saved_logits_open_elsewhere_and_here(pair, tmp_path, name):
    path, expected = tmp_path / name, np.load(pair[1])
    first = run_compare(*pair, save_runtime=path)
    readers = {".npy": np.load, ".safetensors": lambda path: load_file(path)["logits"]}
    assert np.array_equal(
        readers.get(path.suffix, lambda path: np.fromfile(path, "<f4").reshape(6, -1))(path), expected
    )
    assert run_compare(pair[0], path, vocab_size=500) == first


def test_other_layouts_and_types(pair, tmp_path):
    rounded = torch.from_numpy(np.load(pair[0])).bfloat16()
    save_file({"scores": rounded[None], "other": torch.zeros(1)}, tmp_path / "a.safetensors")
    np.save(tmp_path / "b.npy", np.asfortranarray(rounded.float().numpy().astype(">f8")))
    result = run_compare(tmp_path / "a.safetensors", tmp_path / "b.npy", tensor="scores")
    assert result.oracle_logits_sha256 == result.runtime_logits_sha256 and not result.diverges
    with pytest.raises(AdjudgeError, match="--tensor"):
        run_compare(tmp_path / "a.safetensors", tmp_path / "b.npy")


def test_logits_that_are_not_finite(pair, capsys):
    logits = np.load(pair[0])
    logits[:, -3:] = -np.inf  # ruled out on both sides
    np.save(pair[0], logits)
    logits[2, 5], logits[4] = np.nan, np.inf
    np.save(pair[1], logits)
    result = run_compare(*pair)
    assert [one.kl_oracle_to_runtime for one in result.positions] == [0, 0, None, 0, None, 0]
    assert (result.first_divergent_position, result.rmse) == (2, None)
    show(result)
    assert "position 2: its logits are not finite" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["cut.npy", "cut.safetensors", "cut.bin"])
@pytest.mark.parametrize("kept", [0, 20, -4])
def test_a_truncated_file(pair, tmp_path, name, kept):
    run_compare(*pair, save_runtime=tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(AdjudgeError, match="truncated"):
        run_compare(pair[0], tmp_path / name, vocab_size=500)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros((5, 500), np.float32), {}, "the oracle has 6 positions of 500 logits, and the runtime 5"),
        (np.zeros((6, 501), np.float32), {}, "shapes differ"),
        (np.zeros((2, 3, 500), np.float32), {}, r"shape \[2, 3, 500\]"),
        (np.zeros((0, 500), np.float32), {}, "shape|truncated"),
        (np.zeros((6, 500), np.int32), {}, "int32"),
        (np.array([{}], object), {}, "no .npy file of logits"),
        (np.zeros((6, 500), np.float32), {"tokens": [1, 2]}, "6 positions, the input 2"),
        (np.zeros((6, 500), np.float32), {"text": "hello"}, "needs a model's tokenizer"),
        (np.zeros((6, 500), np.float32), {"oracle_cache": "f16"}, "if the oracle is a model"),
    ],
)
def test_mismatches(pair, array, options, message):
    np.save(pair[1], array)
    with pytest.raises(AdjudgeError, match=message):
        run_compare(*pair, **options)


def test_memory_does_not_grow_with_the_files(tmp_path):
    np.random.default_rng(3).random((200, 50_000), np.float32).tofile(tmp_path / "a.bin")
    tracemalloc.start()
    try:
        run_compare(tmp_path / "a.bin", tmp_path / "a.bin", vocab_size=50_000, save_runtime=tmp_path / "b.safetensors")
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "a.bin").stat().st_size / 8
    finally:
        tracemalloc.stop()


def test_two_engines_agree_in_every_layer(hybrid):
    result = run_compare(hybrid, hybrid, text=STATE, precision="float32")
    assert result.tokens == Tokenizer.of(locate(str(hybrid))).encode(STATE).tolist()
    assert (result.oracle_precision, result.runtime_precision) == (
        "float32, transformers engine",
        "float32, native engine",
    )
    assert not result.diverges and 0 < result.max_abs_logit_difference < 1e-3
    assert [one.layer for one in result.layers] == [-1, 0, 1, 2, 3]


def test_the_native_trace_gives_the_bits_that_decisions_get(decider):
    ids = np.array(TOKENS, np.int32)
    logits = np.concatenate(list(decider.engine.trace(ids).logits))
    for length in (1, 33, len(ids)):
        [reading] = decider.engine.read([Prompt(ids[:0], ids[:length], tuple(range(VOCABULARY)))])
        assert np.array_equal(reading.logits, logits[length - 1])


def test_the_first_layer_that_diverges(hybrid, hybrid_copy, capsys):
    change_tensor(hybrid_copy, "layers.2.mlp.down_proj.weight", lambda weight: weight * 1.02)
    result = run_compare(hybrid, hybrid_copy, tokens=TOKENS, precision="float32")
    assert result.first_divergent_layer == 2
    show(result)
    assert "First divergence after layer 2" in capsys.readouterr().out


def test_an_architecture_that_only_transformers_knows(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "deepseek_v3", **DEEPSEEK)
    with pytest.raises(AdjudgeError, match="transformers:"):
        load(folder)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model(torch.tensor([TOKENS])).logits[0].numpy()
    logits[66:] += np.random.default_rng(4).normal(0, 0.3, (4, VOCABULARY))
    logits.tofile(tmp_path / "runtime.bin")
    result = run_compare(folder, tmp_path / "runtime.bin", tokens=TOKENS, vocab_size=VOCABULARY)
    assert result.first_divergent_position == 66 and result.oracle_cache_mode == "f32"
    assert max(one.max_abs_logit_difference for one in result.positions[:66]) < 1e-5

    rounded = run_compare(folder, f"transformers:{folder}", tokens=TOKENS, oracle_cache="f16")
    assert rounded.oracle_cache_mode == "f16" and 1e-4 < rounded.max_abs_logit_difference < 0.05


def test_rounded_keys_and_values_match_an_attention_function_that_rounds(tmp_path):
    from transformers import AttentionInterface

    def rounding(module, query, key, value, _mask, scaling, **_):
        key, value = key.half().float(), value.half().float()
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    AttentionInterface.register("rounding", rounding)
    folder = write_checkpoint(tmp_path / "model", "llama")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="rounding")
    with torch.no_grad():
        np.save(tmp_path / "runtime.npy", model(torch.tensor([TOKENS])).logits.numpy())
    apart = {
        mode: run_compare(folder, tmp_path / "runtime.npy", tokens=TOKENS, oracle_cache=mode).rmse
        for mode in ("f32", "f16")
    }
    assert apart["f16"] < apart["f32"] / 20


@pytest.mark.parametrize("prefix", ["", "native:"])
def test_input_that_a_model_cannot_run(hybrid, prefix):
    for options, message in (
        ({}, "give --text or --tokens"),
        ({"text": ""}, "no tokens"),
        ({"tokens": [VOCABULARY]}, "too high"),
        ({"tokens": [1] * 4097}, "the limit"),
    ):
        with pytest.raises(AdjudgeError, match=message):
            run_compare(f"{prefix}{hybrid}", hybrid, **options)
