"""Prompts and answer arithmetic, with no model: recorded or scripted logits stand in for it."""

import json
import math
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from adjudge import ModelError
from adjudge.answers import answer, choice_confidence, score_confidence
from adjudge.checkpoint import locate
from adjudge.prompts import Reading
from adjudge.protocols import PROTOCOLS, open_protocol
from adjudge.protocols.letters import Menu, Option
from adjudge.schema import as_request
from adjudge.settings import Settings
from tests.checkpoints import edit_json
from tests.conftest import QUESTIONS


def protocol_for(folder, name=None, **settings):
    return open_protocol(locate(str(folder)), Settings(protocol=name, **settings))


def converse(protocol, state, question, logits_of):
    """The answer, and every prompt of every round."""
    request = as_request({"state": state, "questions": {"q": question}})
    exchange, asked = protocol.ask(request), []
    try:
        prompts = next(exchange)
        while True:
            asked += prompts
            prompts = exchange.send([Reading(np.array(logits_of(prompt), np.float32)) for prompt in prompts])
    except StopIteration as finished:
        return answer(request.questions["q"], finished.value["q"]), asked


def text_of(protocol, state, question):
    return protocol.tokenizer.decode(converse(protocol, state, question, lambda p: [0] * p.outputs)[1][0].ids)


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return round(value, 4) if isinstance(value, float) else value


def test_openjev_golden_rows(shared):
    protocol = protocol_for(shared / "qwen35-tokenizer", "openjev")
    rows = json.loads((shared / "golden/golden-openjev-27b.json").read_text())["rows"]
    assert len(rows) == 4
    for row in rows:
        result, [prompt] = converse(protocol, row["state"], row["question"], lambda _, row=row: row["raw_logits"])
        assert (prompt.ids.tolist(), list(prompt.labels)) == (row["ids"], row["label_ids"])
        assert rounded(result.model_dump()) == row["api_answer"]
        expected = [row["noul"], 1 - row["noul"]] if "noul" in row else row["p_oracle"]
        assert list(result.probabilities.values()) == pytest.approx(expected, abs=1e-12)


def test_apus_golden_rows(shared):
    protocol = protocol_for(shared / "qwen35-tokenizer", "apus")
    rows = json.loads((shared / "golden/golden-apus-openjev-v1-4b.json").read_text())["rows"]
    assert len(rows) == 4
    for row in rows:
        native = row["request"]
        options = [Option(criterion["id"], criterion["description"]) for criterion in native["criteria"]]
        [prompt] = protocol.prompts(native["state"], [Menu(native["primitive"], native["instructions"], options)])
        assert (prompt.ids.tolist(), list(prompt.labels)) == (row["ids"], row["label_ids"])

        # APUS shows descriptions only, so a key without one is the recorded description.
        question = {"type": "noul", "instructions": native["instructions"]}
        if native["primitive"] == "choice":
            question |= {"type": "choice", "criteria": dict.fromkeys(option.description for option in options)}
        for recorded in (row["api"], row["low_effort"]["api"]):
            result, [prompt] = converse(protocol, native["state"], question, lambda _, r=recorded: r["logits"])
            assert list(result.probabilities.values()) == pytest.approx(
                list(recorded["probabilities"].values()), abs=2e-7
            )
            assert (prompt.ids.tolist() == row["ids"]) == (native["primitive"] != "score_level")


def test_openjev_renders_structured_values(hybrid):
    question = {"type": "choice", "instructions": {"strict": True}, "criteria": {"a": {"é": 1.0}, "b": None}}
    text = text_of(protocol_for(hybrid, "openjev"), {"z": [1e-7], "a": None}, question)
    assert (
        'State:\n{"z": [1e-07], "a": null}\n\nQuestion: {\'strict\': True}\nOptions:\n[A] a: {"é": 1.0}\n[B] b: \n\n'
        in text
    )


def test_apus_maps_the_wire_format(hybrid):
    protocol = protocol_for(hybrid, "apus")
    assert 'Shared state:\n{"a": 2, "z": 1}\n\n' in text_of(protocol, {"z": 1, "a": 2}, QUESTIONS["angry"])
    team = text_of(protocol, "s", QUESTIONS["team"])
    assert (
        '[{"description": "billing: charges and refunds", "label": "A"}, {"description": "shipping", "label": "B"}'
        in team
    )
    assert '"today", "label": "C"}], "instructions": "How urgent is this?", "primitive": "choice"}' in text_of(
        protocol, "s", QUESTIONS["urgency"]
    )
    noul = text_of(protocol, "s", {"type": "noul", "instructions": "Late?", "criteria": {"false": "on time"}})
    assert '"instructions": "Late?\\nNo means: on time", "primitive": "noul"' in noul


@pytest.mark.parametrize("name", PROTOCOLS)
def test_everything_the_caller_wrote_reaches_the_model(sighted, name):
    protocol = protocol_for(sighted, name)
    for kind, criteria in [
        ("choice", {"w3": "w4"}),
        ("score", ["w3", ["w4"]]),
        ("noul", {"true": "w3", "false": "w4"}),
    ]:
        text = text_of(protocol, {"w0": "w1"}, {"type": kind, "instructions": ["w2"], "criteria": criteria})
        assert sorted(re.findall(r"w\d", text)) == ["w0", "w1", "w2", "w3", "w4"]


def test_flash_has_its_own_temperatures(hybrid_copy):
    edit_json(hybrid_copy / "config.json", hidden_size=4096)
    result, _ = converse(protocol_for(hybrid_copy, "openjev"), "s", QUESTIONS["angry"], lambda _: [2, 0])
    assert result.noul == pytest.approx(1 / (1 + math.exp(-2 / 1.07 / 1.074766)), abs=1e-12)


def scripted(protocol, merit, first_place_bonus=0.0):
    """Logits of a model that knows each option's merit, and may favour the first one shown."""

    def logits_of(prompt):
        shown = re.findall(r"option(\d+)", protocol.tokenizer.decode(prompt.ids))
        return [merit[int(number)] + first_place_bonus * (place == 0) for place, number in enumerate(shown)]

    return logits_of


def menu_of(count):
    return {"type": "choice", "instructions": "Which?", "criteria": {f"option{n}": None for n in range(count)}}


@pytest.mark.parametrize("name", ["openjev", "apus", "chat"])
@pytest.mark.parametrize("count", [1, 2, 16, 17, 26, 27, 52, 53, 77, 255])
def test_rounds_recover_the_whole_distribution(hybrid, name, count):
    protocol = protocol_for(hybrid, name)
    merit = np.random.default_rng(count).integers(-40, 40, count) / 8
    merit[-1] = 6
    result, asked = converse(protocol, "s", menu_of(count), scripted(protocol, merit))
    assert result.choice == f"option{count - 1}"
    assert list(result.probabilities.values()) == pytest.approx(softmax(merit / protocol.temperature), abs=1e-12)
    chunks = math.ceil(count / len(protocol.letters))
    assert len(asked) == chunks + (chunks > 1)


def test_rotations_cancel_a_bias_for_the_first_place_and_share_the_state(hybrid):
    protocol, merit = protocol_for(hybrid, "chat", rotations=8), [0.0, 1.0, 0.5]
    result, asked = converse(protocol, "s", menu_of(3), scripted(protocol, merit, first_place_bonus=4))
    assert list(result.probabilities.values()) == pytest.approx(softmax(merit), abs=1e-12)
    assert len(asked) == 3
    assert all(prompt.prefix is asked[0].prefix for prompt in asked)
    assert len(converse(protocol, "s", QUESTIONS["urgency"], lambda _: [0, 0, 0])[1]) == 1


@pytest.mark.parametrize(
    ("formula", "p", "expected"),
    [
        (choice_confidence, [0.8, 0.15, 0.05], 0.7),
        (choice_confidence, [0.5, 0.5], 0),
        (choice_confidence, [1.0], 1),
        (score_confidence, [0.1, 0.1, 0.8], 0.55),
        (score_confidence, [0.34, 0.66, 0], 0.49),
        (score_confidence, [0.0023, 0.116, 0.6753, 0.2064], 0.673),
        (score_confidence, [0.5, 0, 0.5], 0),
        (score_confidence, [1.0], 1),
    ],
)
def test_published_confidences(formula, p, expected):
    assert formula(p) == pytest.approx(expected, abs=1e-9)


@given(logits=st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=10))
def test_any_logits_give_a_valid_score(decider, logits):
    question = {"type": "score", "criteria": [{"level": n} for n in range(len(logits))]}
    result, _ = converse(decider.protocol, "s", question, lambda _: logits)
    assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-9)
    assert 0 <= result.confidence <= 1
    assert 0 <= result.score <= len(logits) - 1
    assert result.legend["0"] == {"level": 0}


def test_the_family_is_recognised_from_its_files(hybrid_copy):
    assert protocol_for(hybrid_copy).name == "chat"
    (hybrid_copy / "helper").mkdir()
    (hybrid_copy / "helper/shim.py").write_text("raise SystemExit('a checkpoint is never run')")
    assert protocol_for(hybrid_copy).name == "openjev"
    shutil.rmtree(hybrid_copy / "helper")
    (hybrid_copy / "depth_config.json").write_text('{"prompt_version": "jev.dynamic.prompt.v2", "exit_depth": 3}')
    assert (protocol_for(hybrid_copy).name, protocol_for(hybrid_copy, effort="low").depth) == ("apus", 3)
    edit_json(hybrid_copy / "depth_config.json", prompt_version="v3")
    with pytest.raises(ModelError, match="uses the prompt 'v3'"):
        protocol_for(hybrid_copy)
