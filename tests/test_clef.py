"""Clef: its prompt against the author's recorded rows, and its joint head against torch.nn's stock layers."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import adjudge
from adjudge import ModelError, RequestError, TooLongError
from adjudge.answers import answer
from adjudge.checkpoint import locate
from adjudge.decider import Decider, begin
from adjudge.engines.native.engine import NativeEngine
from adjudge.engines.native.loader import load_decoder
from adjudge.engines.stock_head import StockHead
from adjudge.kernels.plain import PlainKernels
from adjudge.models.joint import HeadConfig
from adjudge.prompts import HEAD_CONFIG, HEAD_WEIGHTS, Reading
from adjudge.schema import as_request
from adjudge.settings import Settings
from benchmarks.workloads import TEXT, WIDE
from tests.checkpoints import edit_json
from tests.conftest import QUESTIONS, STATE, largest_difference
from tests.test_images import noise
from tests.test_protocols import protocol_for, text_of

FLASH = {"hidden_size": 4096, "width": 1024, "routing_layers": 2, "layers": 4, "heads": 16, "feedforward": 4096}


@pytest.fixture(scope="module")
def clef(sighted):
    return adjudge.load(sighted, precision="float32")


@pytest.fixture(scope="module")
def oracle(sighted):
    return adjudge.load(f"transformers:{sighted}")


def test_golden_rows(shared, tmp_path):
    shutil.copy(shared / "qwen35-tokenizer/tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5", "vision_config": {}}')
    protocols = {size: protocol_for(tmp_path, "clef", image_size=size) for size in ("g256", "g448")}
    rows = json.loads((shared / "golden/golden-clef-flash.json").read_text())["rows"]
    assert len(rows) == 4
    for row in rows:
        images = [] if row["arm"] == "text" else [Image.new("RGB", (160, 400))]
        request = as_request(row["request"] | {"images": images})
        exchange = begin(protocols.get(row["arm"], protocols["g256"]), request)
        [prompt] = next(exchange)
        assert prompt.ids.tolist() == row["ids"]
        spans = [[list(one.question), list(map(list, one.options))] for one in prompt.questions]
        assert spans == [[one["question_span"], one["option_spans"]] for one in row["questions"]]

        with pytest.raises(StopIteration) as finished:
            exchange.send([Reading(np.array([z for one in row["questions"] for z in one["logits"]], np.float32))])
        for one in row["questions"]:
            name = one["question_id"]
            p = answer(request.questions[name], finished.value.value[name]).probabilities
            keys = ["yes", "no"] if one["type"] == "noul" else one["option_ids"]
            assert [p[key] for key in keys] == pytest.approx(one["probs"], abs=2e-7)
            stated = row["systemone_response"]["answers"][name]
            expected = stated.get("probabilities") or {"yes": stated["noul"]}
            assert [(key, round(share, 4)) for key, share in p.items()][: len(expected)] == list(expected.items())


def test_the_head_has_the_size_of_flash():
    shapes = HeadConfig(**FLASH).shapes()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (122, 121_762_820)
    with torch.device("meta"):
        assert {name: tuple(tensor.shape) for name, tensor in StockHead(**FLASH).state_dict().items()} == shapes


def test_values_are_canonical_and_a_null_side_has_no_description(sighted):
    protocol = protocol_for(sighted)
    question = {"type": "noul", "instructions": {"b": 1.0, "a": "é"}, "criteria": {"false": None}}
    again = json.loads(as_request({"state": "", "questions": {"q": question}}).model_dump_json())["questions"]["q"]
    for form in (question, again):
        text = text_of(protocol, {"z": [1, 2], "a": None}, form)
        assert 'STATE:\n{"a":null,"z":[1,2]}\n\nSCHEMA' in text
        assert 'INSTRUCTION: {"a":"é","b":1.0}\n' in text
        assert 'is yes.","option_id":"true"}\nOPTION 2: {"option_id":"false"}\n' in text
    assert "INSTRUCTION: q\n" in text_of(protocol, "", {"type": "score", "criteria": ["low"]})


@pytest.mark.parametrize(
    ("state", "questions", "images"),
    [
        (STATE, QUESTIONS, []),
        ("", {"only": {"type": "choice", "criteria": {"one": None}}, "q": WIDE["q0"]}, []),
        ({"text": TEXT * 2}, dict(list(WIDE.items())[:9]), []),
        (STATE, QUESTIONS, [noise(100, 230)]),
        (STATE, QUESTIONS, [noise(900, 700), noise(40, 20), noise(64, 200), noise(40, 20)]),
    ],
    ids=["text", "one-option", "long", "image", "images"],
)
def test_float32_agrees_with_the_oracle(clef, oracle, state, questions, images):
    actual, expected = (side.decide(state, questions, images=images) for side in (clef, oracle))
    assert clef.protocol.name == "clef" and actual.usage == expected.usage
    assert largest_difference(actual, expected) < 1e-4


def test_the_plain_twins_and_the_default_precision_agree_too(sighted, clef, oracle):
    checkpoint = locate(str(sighted))
    plain = NativeEngine(load_decoder(checkpoint, Settings(), kernels=PlainKernels()), 0, checkpoint=checkpoint)
    expected = oracle.decide(STATE, QUESTIONS, images=noise(100, 230))
    for decider, limit in ((Decider("plain", clef.protocol, plain), 1e-4), (adjudge.load(sighted), 0.02)):
        assert largest_difference(decider.decide(STATE, QUESTIONS, images=noise(100, 230)), expected) < limit


def test_scales_are_capped_at_100(sighted, tmp_path):
    folder = shutil.copytree(sighted, tmp_path / "model")
    large = {"prior_logit_scale": torch.tensor(6.0), "joint_logit_scale": torch.tensor(5.0)}
    save_file(load_file(sighted / HEAD_WEIGHTS) | large, folder / HEAD_WEIGHTS)
    request = {"state": STATE, "questions": QUESTIONS}
    [actual], [expected] = (
        adjudge.load(name, precision="float32").stream([request]) for name in (folder, f"transformers:{folder}")
    )
    assert actual.readings[0].logits == pytest.approx(expected.readings[0].logits, abs=2e-3)


@pytest.mark.parametrize("images", [[], [noise(64, 64)]], ids=["text", "image"])
def test_new_questions_do_not_rerun_the_state(clef, images):
    clef.engine.clear_cache()
    clef.decide(STATE, QUESTIONS, images=images)
    before = clef.engine.computed_tokens
    [job] = clef.stream([{"state": STATE, "questions": {"q": WIDE["q0"]}, "images": images}])
    assert 0 < clef.engine.computed_tokens - before <= len(job.prompts[0].rest)


REQUESTS = st.fixed_dictionaries(
    {
        "state": st.sampled_from(["", STATE, STATE + " Help!", TEXT]),
        "questions": st.sampled_from([QUESTIONS, {"team": QUESTIONS["team"]}, {"q": WIDE["q0"]}]),
        "images": st.lists(st.sampled_from([noise(64, 96), noise(96, 64), noise(64, 96, seed=1)]), max_size=2),
    }
)


@pytest.fixture(scope="module", params=["clef", "chat"])
def loaded(request, sighted):
    return adjudge.load(sighted, protocol=request.param)


@settings(max_examples=20)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=5),
    block=st.sampled_from([23, 128, 512]),
    cache=st.sampled_from([0, 400_000, 2**28]),
)
def test_bits_do_not_depend_on_neighbours_blocks_or_cache(sighted, loaded, requests, block, cache):
    def alone(request):
        loaded.engine.clear_cache()
        return loaded.decide(**request)

    expected = list(map(alone, requests))
    engine = NativeEngine(loaded.engine.decoder, cache, block, locate(str(sighted)))
    decider = Decider(loaded.name, loaded.protocol, engine)
    assert decider.decide_many(requests) == expected
    assert engine.cached_bytes <= cache
    assert [decider.decide(**request) for request in requests[::-1]] == expected[::-1]
    assert engine.cached_bytes <= cache


def test_refusals(sighted, clef):
    with pytest.raises(TooLongError, match=r"the state and the questions take [\d,]+ tokens; the limit is 4,096"):
        clef.decide(TEXT * 20, QUESTIONS)
    menu = {"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))}
    with pytest.raises(TooLongError, match="the limit is 16,384"):
        clef.decide("", dict.fromkeys(map(str, range(400)), menu))
    with pytest.raises(RequestError, match="empty id needs instructions"):
        clef.decide("", {"": menu})
    with pytest.raises(ModelError, match="no rotations"):
        adjudge.load(sighted, rotations=2)


@pytest.mark.parametrize("engine", ["", "transformers:"])
@pytest.mark.parametrize("damage", ["missing", "truncated", {"layers": 2}, {"layers": 4}, {"hidden_size": 64}], ids=str)
def test_a_broken_head_is_refused_at_load(sighted, tmp_path, engine, damage):
    folder = shutil.copytree(sighted, tmp_path / "model")
    if isinstance(damage, dict):
        edit_json(folder / HEAD_CONFIG, **damage)
    elif damage == "missing":
        (folder / HEAD_WEIGHTS).unlink()
    else:
        (folder / HEAD_WEIGHTS).write_bytes((sighted / HEAD_WEIGHTS).read_bytes()[:-100])
    with pytest.raises(ModelError):
        adjudge.load(f"{engine}{folder}")
