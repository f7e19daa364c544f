"""The real command, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import QUESTIONS, STATE, run_cli

EXAMPLE = Path(__file__).parents[1] / "examples/support.json"
REQUEST = json.dumps({"model": "jev-latest", "keep_alive": 5, "state": STATE, "questions": QUESTIONS})


@pytest.fixture
def model(hybrid):
    return "--model", hybrid, "--protocol", "openjev"


def test_json_from_a_file_as_windows_saves_it_equals_the_python_answer(model, decider, tmp_path):
    (tmp_path / "request.json").write_text(REQUEST, encoding="utf-16")
    done = run_cli("decide", tmp_path / "request.json", "--json", *model)
    assert (done.returncode, done.stderr) == (0, "")
    response = json.loads(done.stdout)
    assert response == decider.decide(STATE, QUESTIONS).model_dump()
    assert set(response["answers"]["angry"]) == {"type", "noul"}
    assert set(response["answers"]["team"]) == {"type", "choice", "probabilities", "confidence"}


def test_a_quick_question_shows_bars_and_keeps_text_as_text(model, decider):
    name = "[red]\x1b[2Jx"
    flags = ["--choice", "Which?", "--option", "billing=charges", "--option", name, "--noul", "Angry?"]
    done = run_cli("decide", "--state", "-", *flags, "--label-mass", *model, stdin=STATE.encode())
    question = {"type": "choice", "instructions": "Which?", "criteria": {"billing": "charges", name: None}}
    p = decider.decide(STATE, {"q": question}).answers["q"].probabilities["billing"]
    [line] = [line for line in done.stdout.splitlines() if line.startswith("  billing")]
    assert f"{p:.1%}" in line
    assert line.count("█") == round(30 * p)
    assert "[red]\\x1b[2Jx" in done.stdout
    assert "label mass" in done.stdout


def test_prompt_needs_no_weights(hybrid_copy, decider):
    (hybrid_copy / "model.safetensors").unlink()
    done = run_cli("prompt", "--json", "--model", hybrid_copy, "--protocol", "openjev", stdin=REQUEST.encode())
    prompts = json.loads(done.stdout)["prompts"]
    [job] = decider.stream([json.loads(REQUEST)])
    assert [prompt["ids"] for prompt in prompts] == [prompt.ids.tolist() for prompt in job.prompts]
    assert prompts[0]["text"].startswith(f"<|im_start|>user\nState:\n{STATE}")


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["absent.json"], b"", "cannot read absent.json"),
        ([], b"", "standard input is not valid JSON"),
        ([], b'{"state": "s"}', "questions: Field required"),
        (["--noul", "Is it?"], b"", "needs --state"),
        (["--state", "s", "--choice", "Which?"], b"", "--choice and --option go together"),
        ([EXAMPLE, "--state", "s"], b"", "not both"),
        ([EXAMPLE, "--model", "./absent"], b"", "does not exist"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, stdin, message):
    done = run_cli("decide", *arguments, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "adjudge", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numba", "numpy", "pydantic"}
