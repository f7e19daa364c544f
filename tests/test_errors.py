"""Bad input gets a one-line error that names the cause. Nothing is truncated, guessed or half-read."""

import json
import threading

import pytest
import torch

import adjudge
from adjudge import Choice, InferenceError, ModelError, Noul, RequestError, Score, TooLongError
from adjudge.errors import LabelWarning
from adjudge.schema import parse_json
from tests.checkpoints import edit_json, edit_weights, write_checkpoint
from tests.conftest import QUESTIONS, STATE

NOUL = QUESTIONS["angry"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("state", "question", "message"),
    [
        (None, NOUL, "state: Input should be a string, an object or an array"),
        (7, NOUL, "state: Input should be a string"),
        ({"x": float("nan")}, NOUL, "state: Out of range float"),
        ({"x": {1}}, NOUL, "state: Object of type set"),
        (["\ud800"], NOUL, "state: .*lone surrogate"),
        (nested(65), NOUL, "state: Input is nested more than 64"),
        ("s", "Is it?", "questions.q: Input should be an object"),
        ("s", {"instructions": "Is it?"}, "questions.q.type: Input should be 'choice', 'score' or 'noul'"),
        ("s", {"type": "box"}, "questions.q.type: "),
        ("s", {"type": "noul"}, "questions.q: A noul needs instructions or criteria"),
        ("s", NOUL | {"criteria": {"yes": "x"}}, "questions.q.criteria.yes: "),
        ("s", NOUL | {"instruction": "x"}, "questions.q.instruction: "),
        ("s", {"type": "choice"}, "questions.q.criteria: Field required"),
        ("s", {"type": "choice", "criteria": {}}, "questions.q.criteria: .*at least 1"),
        ("s", {"type": "choice", "criteria": ["a"]}, "questions.q.criteria: Input should be an object"),
        ("s", {"type": "choice", "criteria": {"a": 1}}, "questions.q.criteria.a: "),
        ("s", {"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}, "at most 255"),
        ("s", {"type": "score", "criteria": ["low", None]}, "questions.q.criteria.1: "),
        ("s", {"type": "score", "criteria": {"low", "high"}}, "a set has no order"),
        ("s", {"type": "score", "criteria": ["x"] * 11}, "at most 10"),
    ],
)
def test_a_malformed_request_names_the_field(decider, state, question, message):
    with pytest.raises(RequestError, match=message):
        decider.decide(state, {"q": question})


@pytest.mark.parametrize(
    ("text", "message"), [('{"a": 1, "a": 2}', "'a' is repeated"), ("{", "line 1"), ("[" * 10**5, "nested")]
)
def test_bad_json(text, message):
    with pytest.raises(RequestError, match=message):
        parse_json(text)


def test_typed_questions_and_the_deepest_state_are_accepted(decider):
    typed = {"team": Choice(**QUESTIONS["team"]), "angry": Noul(**NOUL), "urgency": Score(**QUESTIONS["urgency"])}
    assert decider.decide(nested(64), typed) == decider.decide(nested(64), QUESTIONS)


@pytest.mark.parametrize("state", [STATE, "1234567890" * 9, "日本語👍🏽" * 9])
def test_the_token_limit_is_exact(hybrid, decider, state):
    tokens = decider.decide(state, {"q": NOUL}).usage.input_tokens
    assert (
        adjudge.load(hybrid, protocol="openjev", max_tokens=tokens).decide(state, {"q": NOUL}).usage.input_tokens
        == tokens
    )
    with pytest.raises(TooLongError, match=f"take {tokens} tokens; the limit is {tokens - 1}"):
        adjudge.load(hybrid, protocol="openjev", max_tokens=tokens - 1).decide(state, {"q": NOUL})


def test_the_context_limits_a_prompt_and_huge_text_is_refused_unread(decider):
    with pytest.raises(TooLongError, match="the limit is 4,096"):
        decider.decide("7" * 5000, QUESTIONS)
    with pytest.raises(TooLongError, match="characters"):
        decider.decide("7" * 10**7, QUESTIONS)


def test_a_stream_goes_on_past_a_failure_and_a_batch_names_it(decider):
    requests = [{"state": state, "questions": QUESTIONS} for state in ("a", None, "b")]
    assert [type(job.error) for job in decider.stream(requests)] == [type(None), RequestError, type(None)]
    with pytest.raises(RequestError, match=r"requests\[1\]: state"):
        decider.decide_many(requests)
    assert decider.step() == []


def test_threads_can_share_a_decider(decider):
    states = [f"{STATE} {number}" * number for number in range(1, 9)]
    answers = {}
    threads = [threading.Thread(target=lambda s=s: answers.update({s: decider.decide(s, QUESTIONS)})) for s in states]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    decider.engine.clear_cache()
    assert answers == {state: decider.decide(state, QUESTIONS) for state in states}


def test_a_short_request_on_another_thread_overtakes_a_long_one(hybrid):
    decider = adjudge.load(hybrid, protocol="openjev", cache_mb=0)
    long = decider.submit(
        {"state": STATE, "questions": {f"q{n}": Noul(instructions=f"{n} " * 600) for n in range(200)}}
    )
    worker = threading.Thread(target=decider._finish, args=[long])
    worker.start()
    decider.decide(STATE, {"q": NOUL})
    assert not long.done
    decider.cancel(long)
    worker.join()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'.*transformers:"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "rope_type is 'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 4}}, "needs high_freq_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 98}, r"as \[100, 72\], and its config implies \[98, 72\]"),
        ({"attention_bias": True}, "lacks the tensor layers.1.self_attn.q_proj.bias"),
        ({"num_hidden_layers": 1, "layer_types": None}, "holds layers.1.* does not account for"),
        ({"hidden_size": 2**24, "intermediate_size": 2**24}, "needs [0-9,.]+ GB of memory"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(hybrid_copy, changes, message):
    edit_json(hybrid_copy / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        adjudge.load(hybrid_copy)


@pytest.mark.parametrize("engine", ["", "transformers:"])
@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_truncated_file(hybrid_copy, engine, file):
    path = hybrid_copy / file
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ModelError, match=r"^[^\n]*(not valid JSON|is broken|cannot (read|load))[^\n]*$"):
        adjudge.load(f"{engine}{hybrid_copy}")
    path.unlink()
    with pytest.raises(ModelError, match=f"has no {file}"):
        adjudge.load(f"{engine}{hybrid_copy}")


@pytest.mark.parametrize("engine", ["", "transformers:"])
def test_a_missing_tensor_is_not_made_up(hybrid_copy, engine):
    edit_weights(hybrid_copy, lambda tensors: tensors.pop("model.layers.2.mlp.up_proj.weight"))
    with pytest.raises(ModelError, match=r"lacks the tensor .*layers\.2\.mlp\.up_proj"):
        adjudge.load(f"{engine}{hybrid_copy}")


@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "name", ["0.linear_attn.in_proj_qkv", "1.self_attn.k_proj", "1.self_attn.v_proj", "2.mlp.down_proj"]
)
def test_non_finite_weights_give_an_error(hybrid_copy, precision, poison, name):
    edit_weights(hybrid_copy, lambda tensors: tensors[f"model.layers.{name}.weight"][1, 1].fill_(poison))
    with pytest.raises(InferenceError, match="non-finite"):
        adjudge.load(hybrid_copy, protocol="openjev", precision=precision).decide(STATE, QUESTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "jev"}, "protocol must be one of"),
        ({"precision": "float8"}, "precision must be one of"),
        ({"threads": 0}, "threads must be"),
        ({"device": "tpu"}, "not 'tpu'"),
        ({"effort": "low"}, "chat has no low effort"),
        ({"effort": "low", "protocol": "apus"}, "runs 16 layers"),
    ],
)
def test_bad_options(hybrid, options, message):
    with pytest.raises(ModelError, match=message):
        adjudge.load(hybrid, **options)


def test_a_missing_folder_and_a_shard_outside_its_folder(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        adjudge.load(tmp_path / "nothing")
    write_checkpoint(tmp_path, shard_size="200KB")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    with pytest.raises(ModelError, match="in its own folder"):
        adjudge.load(tmp_path)


def test_chat_warns_of_a_model_that_does_not_answer_with_labels(hybrid):
    with pytest.warns(LabelWarning, match="does not answer with labels"):
        adjudge.load(hybrid)
