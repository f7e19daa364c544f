"""H2O-Lightning's prompt and temperatures, as its serve_config.json sets them."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers
from scipy.special import softmax

from adjudge import ModelError, RequestError
from adjudge.decider import begin
from adjudge.prompts import Reading
from adjudge.schema import as_request
from tests.checkpoints import SERVE_CONFIG, edit_json
from tests.conftest import QUESTIONS
from tests.test_images import BLOCK, noise, texts
from tests.test_protocols import converse, protocol_for


@pytest.fixture
def folder(hybrid_copy):
    (hybrid_copy / "h2o_lightning_shim.py").write_text("raise SystemExit('a checkpoint is never run')")
    (hybrid_copy / "serve_config.json").write_text(json.dumps(SERVE_CONFIG))
    return hybrid_copy


def test_the_prompt(sighted):
    questions = {
        "a": {"type": "choice", "instructions": {"ask": "é"}, "criteria": {"x": None, "y": {"k": "é"}, "z": "last \n"}},
        "b": {"type": "noul", "criteria": {"false": "on time"}},
        "c": {"type": "score", "instructions": " How bad?", "criteria": ["mild", "grave"]},
    }
    frame = (
        f'<|im_start|>system\nYou decide.<|im_end|>\n<|im_start|>user\n{BLOCK}record: {{"z":1,"a":"é"}}\nquestion: %s'
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nAnswer:"
    )
    assert texts(protocol_for(sighted, "h2o"), {"z": 1, "a": "é"}, questions, images=[noise(64, 64)]) == [
        frame % '{\n "ask": "\\u00e9"\n}\noptions:\nA) x: x\nB) y: {"k": "é"}\nC) z: last',
        frame % "Answer the question below.\noptions:\nA) true: the statement holds\nB) false: on time",
        frame % "How bad?\noptions:\nA) 0: mild\nB) 1: grave",
    ]


@pytest.mark.parametrize(("images", "temperatures"), [([], [0.75, 0.8, 0.65]), ([noise(64, 64)], [1.25] * 3)])
def test_temperatures(sighted, images, temperatures):
    exchange = begin(protocol_for(sighted, "h2o"), as_request({"state": "", "questions": QUESTIONS, "images": images}))
    logits = [np.arange(prompt.outputs, dtype=np.float32) / 4 for prompt in next(exchange)]
    with pytest.raises(StopIteration) as finished:
        exchange.send(list(map(Reading, logits)))
    for p, z, temperature in zip(finished.value.value.values(), logits, temperatures, strict=True):
        assert p.probabilities == pytest.approx(softmax(z / temperature))


def test_the_real_labels_and_splitting_pattern(shared, folder):
    shutil.copy(shared / "qwen35-tokenizer/tokenizer.json", folder)
    protocol = protocol_for(folder)
    _, [prompt] = converse(protocol, "नमस्ते दुनिया", QUESTIONS["angry"], lambda _: [0, 0])
    assert (protocol.name, prompt.labels) == ("h2o", (357, 417))
    text, theirs = protocol.tokenizer.decode(prompt.ids), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert prompt.ids.tolist() != theirs.encode(text).ids
    theirs.pre_tokenizer = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    assert prompt.ids.tolist() == theirs.encode(text).ids


def test_settings_that_cannot_be_honoured(folder):
    edit_json(folder / "serve_config.json", max_options=3)
    with pytest.raises(RequestError, match="10 options; this model's labels allow 9"):
        texts(protocol_for(folder), "", {"q": {"type": "choice", "criteria": dict.fromkeys("abcdefghij")}})
    edit_json(folder / "serve_config.json", prompt=SERVE_CONFIG["prompt"] | {"layout": "two_way"})
    with pytest.raises(ModelError, match=r"serve_config\.json .*prompt\.layout"):
        protocol_for(folder)
