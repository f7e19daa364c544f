"""A prompt's logits depend on its own tokens alone, whatever else the engine holds; and no token is computed twice."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adjudge
from adjudge.checkpoint import locate
from adjudge.engines.native.engine import NativeEngine
from adjudge.engines.native.loader import load_decoder
from adjudge.kernels.plain import PlainKernels
from adjudge.prompts import Prompt
from adjudge.settings import Settings
from benchmarks.workloads import TEXT, WIDE
from tests.checkpoints import write_checkpoint
from tests.conftest import QUESTIONS, SMOL, STATE

LARGE = 2**28


@pytest.fixture(scope="module", params=["hybrid-float32", "hybrid-bfloat16", "hybrid-int8", "llama-bfloat16"])
def decoder(request, hybrid, tmp_path_factory):
    kind, precision = request.param.split("-")
    folder = hybrid if kind == "hybrid" else write_checkpoint(tmp_path_factory.mktemp("llama"), "llama")
    with warnings.catch_warnings(action="ignore"):
        return load_decoder(locate(str(folder)), Settings(precision=precision))


def prompt(ids, shared=0):
    ids = np.asarray(ids, np.int32)
    return Prompt(ids[:shared], ids[shared:], (3, 5, 8))


@st.composite
def forests(draw, longest=150):
    """Prompts that branch from each other anywhere, and that may repeat or end inside one another."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    paths = [[]]
    for _ in range(draw(st.integers(1, 12))):
        parent = draw(st.sampled_from(paths))
        kept = parent[: draw(st.integers(0, len(parent)) | st.just(len(parent)))]
        added = draw(st.integers(0 if kept else 1, 4) | st.integers(1, longest))
        paths.append(kept + rng.integers(0, draw(st.sampled_from([2, 800])), added).tolist())
    return [prompt(path, draw(st.integers(0, len(path) - 1))) for path in paths[1:]]


def alone(decoder, prompts):
    return [NativeEngine(decoder, 0, block_tokens=4096).read([one])[0].logits for one in prompts]


def same_bits(readings, expected):
    return all(np.array_equal(reading.logits, logits) for reading, logits in zip(readings, expected, strict=True))


@given(prompts=forests(), block=st.sampled_from([3, 17, 64, 129, 512]), cache=st.sampled_from([0, 60_000, LARGE]))
def test_bits_do_not_depend_on_neighbours_blocks_or_cache(decoder, prompts, block, cache):
    expected = alone(decoder, prompts)
    engine = NativeEngine(decoder, cache, block)
    assert same_bits(engine.read(prompts), expected)
    assert engine.cached_bytes <= cache
    assert same_bits(engine.read(prompts[::-1]), expected[::-1])

    engine.clear_cache()
    assert same_bits([engine.read([one])[0] for one in prompts], expected)
    assert engine.cached_bytes <= cache


@given(prompts=forests(), cache=st.sampled_from([0, 60_000, LARGE]), data=st.data())
def test_tasks_arrive_and_are_cancelled_between_blocks(decoder, prompts, cache, data):
    engine, kept = NativeEngine(decoder, cache, block_tokens=40), []
    for one in prompts:
        kept.append(engine.submit([one]))
        for _ in range(data.draw(st.integers(0, 2))):
            engine.step()
        if data.draw(st.integers(0, 3)) == 0:
            engine.cancel(kept.pop(data.draw(st.integers(0, len(kept) - 1))))
    while not all(task.done for task in kept):
        engine.step()
    assert same_bits([task.results()[0] for task in kept], alone(decoder, [task.prompts[0] for task in kept]))
    assert engine.cached_bytes <= cache


@given(prompts=forests(), block=st.sampled_from([17, 512]))
def test_each_distinct_token_is_computed_once(decoder, prompts, block):
    prompts = [prompt([*one.ids, 801], len(one.prefix)) for one in prompts]  # so that none ends inside another
    engine = NativeEngine(decoder, 0, block)
    engine.read(prompts)
    assert engine.computed_tokens == len({one.ids[:n].tobytes() for one in prompts for n in range(1, len(one) + 1)})


def test_a_prompt_may_end_at_a_kept_state_that_the_same_block_resumes_from(decoder):
    engine = NativeEngine(decoder, LARGE)
    engine.read([prompt([*range(40), last], 40) for last in (1, 2)])
    prompts = [prompt([*range(40), 0], 40), prompt(range(40), 39)]
    assert same_bits(engine.read(prompts), alone(decoder, prompts))


@pytest.fixture(scope="module")
def plain(hybrid):
    return load_decoder(locate(str(hybrid)), Settings(), kernels=PlainKernels())


@settings(max_examples=15)
@given(prompts=forests(longest=70), block=st.sampled_from([17, 512]))
@pytest.mark.parametrize("decoder", ["hybrid-float32", "hybrid-bfloat16"], indirect=True)
def test_tuned_kernels_match_their_plain_twins(decoder, plain, prompts, block):
    tolerance = 1e-3 if decoder.kernels.precision == "float32" else 0.1
    twins = NativeEngine(plain, LARGE, block).read(prompts)
    for reading, twin in zip(NativeEngine(decoder, LARGE, block).read(prompts), twins, strict=True):
        assert reading.logits == pytest.approx(twin.logits, abs=tolerance)


@pytest.mark.parametrize("precision", ["auto", "float32", "int8"])
def test_real_answers_are_bit_identical_alone_batched_cached_and_on_one_thread(precision):
    decider = adjudge.load(SMOL, precision=precision)
    together = decider.decide(STATE, QUESTIONS).answers
    assert decider.decide(STATE, QUESTIONS).answers == together
    decider.engine.clear_cache()
    decider.engine.decoder.kernels.threads = 1
    for name in reversed(QUESTIONS):
        assert decider.decide(STATE, {"renamed": QUESTIONS[name]}).answers["renamed"] == together[name]
    others = [{"state": TEXT[:length], "questions": QUESTIONS} for length in (50, 300)]
    uncached = adjudge.load(SMOL, precision=precision, cache_mb=0)
    assert uncached.decide_many([others[0], {"state": STATE, "questions": QUESTIONS}, others[1]])[1].answers == together


@pytest.mark.parametrize(("state", "first"), [(STATE, WIDE), (TEXT * 3, {"q": WIDE["q0"]})], ids=["short", "long"])
def test_a_later_request_on_the_same_state_computes_only_its_question(hybrid, state, first):
    decider = adjudge.load(hybrid, protocol="openjev")
    decider.decide(state, first)
    before = decider.engine.computed_tokens
    [job] = decider.stream([{"state": state, "questions": {"team": QUESTIONS["team"]}}])
    assert 0 < decider.engine.computed_tokens - before <= len(job.prompts[0].rest)


def test_a_short_task_overtakes_a_long_one_which_still_finishes(decoder):
    rng = np.random.default_rng(0)
    engine = NativeEngine(decoder, LARGE, block_tokens=64)
    long = engine.submit([prompt(rng.integers(0, 800, 600))])
    engine.step()
    short = engine.submit([prompt(rng.integers(0, 800, 20))])
    assert engine.step() == [short]
    for _ in range(25):  # newcomers that fill every block
        engine.submit([prompt(rng.integers(0, 800, 64))])
        engine.step()
    assert long.done


def test_an_interrupted_block_leaves_nothing_wrong_behind(decoder, monkeypatch):
    prompts = [prompt(range(100), 50), prompt(range(90), 50)]
    expected = alone(decoder, prompts)
    engine = NativeEngine(decoder, LARGE)
    with monkeypatch.context() as patch:
        patch.setattr(decoder.kernels, "accumulate", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.read(prompts)
    assert same_bits(engine.read(prompts), expected)
