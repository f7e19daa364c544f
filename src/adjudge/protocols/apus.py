"""APUS-OpenJev v1, with its prompt `jev.dynamic.prompt.v2`."""

import string

from adjudge.checkpoint import Checkpoint
from adjudge.errors import ModelError
from adjudge.protocols.letters import LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Text

DEPTH_CONFIG = "depth_config.json"
PROMPT_VERSION = "jev.dynamic.prompt.v2"
EXIT_DEPTH = 16
PROPOSITION = (Option("yes", "The stated proposition is true."), Option("no", "The stated proposition is false."))

_TASK_START = '{"criteria'


class Apus(LetterProtocol):
    """The model sees descriptions only, and has no ordinal score: a score is a choice over its levels."""

    name = "apus"
    marker = DEPTH_CONFIG
    max_tokens = 8192
    max_images = 0
    letters = string.ascii_uppercase[:16]
    rotatable = ("choice",)  # the model knows yes and no in one order only

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        if not checkpoint.has(DEPTH_CONFIG):
            return False
        if (version := checkpoint.read_json(DEPTH_CONFIG).get("prompt_version")) != PROMPT_VERSION:
            raise ModelError(f"{checkpoint.name} uses the prompt {version!r}; the protocol apus is {PROMPT_VERSION!r}")
        return True

    def low_effort_depth(self, checkpoint: Checkpoint) -> int:
        config = checkpoint.read_json(DEPTH_CONFIG) if checkpoint.has(DEPTH_CONFIG) else {}
        if not isinstance(depth := config.get("exit_depth", EXIT_DEPTH), int) or depth < 1:
            raise ModelError(f"exit_depth in {DEPTH_CONFIG} of {checkpoint.name} is not a number of layers: {depth!r}")
        return depth

    def menu(self, question: Question) -> Menu:
        instructions = as_text(question.instructions, sort_keys=True)
        described = [Option(key, as_text(value, sort_keys=True)) for key, value in described_outcomes(question)]
        if question.type == "noul":
            meanings = [f"{key.capitalize()} means: {text}" for key, text in described if text]
            return Menu("noul", "\n".join(filter(None, [instructions, *meanings])), PROPOSITION)
        if question.type == "choice":
            described = [Option(key, f"{key}: {text}" if text else key) for key, text in described]
        return Menu(question.type, instructions or "Choose the best option.", described)

    def opening(self, state: Text) -> str:
        return f"Shared state:\n{as_text(state, sort_keys=True)}\n\n{_TASK_START}"

    def closing(self, menu: Menu) -> str:
        labels = self.labels(menu)
        task = {
            "criteria": [
                {"description": o.description, "label": label} for label, o in zip(labels, menu.options, strict=True)
            ],
            "instructions": menu.instructions,
            "primitive": "choice" if menu.kind == "score" else menu.kind,
        }
        written = as_text(task, sort_keys=True).removeprefix(_TASK_START)
        return f"{written}\nReturn only the selected letter: {', '.join(labels)}.\nAnswer:"
