"""OpenJev and OpenJev-Flash."""

import ast
import json
import math
import re
import string
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from adjudge.checkpoint import Checkpoint
from adjudge.errors import AdjudgeWarning, ModelError, TooLongError
from adjudge.images.sources import Source, mark
from adjudge.protocols.base import IMAGE_BLOCK
from adjudge.protocols.letters import Floats, LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Request, Text
from adjudge.settings import Settings
from adjudge.tokenizer import MAX_CHARACTERS

# The letter temperature and the further noul temperature. No checkpoint stores them. Flash's come from two
# third-party set-ups that agree; its files equal the 27B's except for the model's width.
TEMPERATURES = (0.85, 1.829074)
FLASH_TEMPERATURES = (1.07, 1.074766)
FLASH_HIDDEN_SIZE = 4096

NOUL_CLAMP = 1e-4
NOUL_DESCRIPTIONS = {"yes": "The statement is true.", "no": "The statement is false."}

IMAGE_KEYS = ("screenshot", "image")
HISTORY_KEYS = ("previous_actions", "history", "recent_actions")
_EMBEDDED_IMAGE = re.compile(r"data:image|[A-Za-z0-9+/=\r\n]{2001}")
_MAX_PARSED = 2**18  # characters; far more than the model's window holds, and parsing takes much memory


def _task(state: Text, menu: Menu) -> str:
    """The state's task, else the goal of instructions that are an object, in JSON or as Python writes it.

    A question that has one gets the layout of a browsing agent's step, which has no place for a state of plain text.
    """
    if not isinstance(fields := state or {}, dict):
        return ""
    if fields.get("task"):
        return str(fields["task"])
    if menu.instructions.startswith("{") and len(menu.instructions) <= _MAX_PARSED:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(menu.instructions), dict):
                    # Escapes can spell surrogates: pairs are joined, and a lone one is kept as it was written.
                    goal = str(parsed.get("goal") or "").encode("utf-16", "surrogatepass")
                    return goal.decode("utf-16", "surrogatepass").encode(errors="backslashreplace").decode()
    return ""


def _agent_opening(task: str, state: dict[str, Any]) -> str:
    history = next((state[key] for key in HISTORY_KEYS if state.get(key)), ["(none)"])
    items = history if isinstance(history, list) else [history]
    actions = "\n".join(f"- {'null' if item is None else as_text(item)}" for item in items)
    others = {key: value for key, value in state.items() if key not in ("task", *HISTORY_KEYS)}
    context = f"Context: {as_text(others)}\n" if others else ""
    return f"Task: {task}\nPrevious actions:\n{actions}\n{context}\nThe screenshot shows the current page"


def _agent_closing(state: Text, menu: Menu, letters: Sequence[str]) -> str:
    lead = " with candidate elements marked by red letters." if "task" in state else "; candidate elements:"
    marks = "\n".join(f"[{letter}] {text or key}" for letter, (key, text) in zip(letters, menu.options, strict=False))
    return f"{lead}\n{marks}\n\n{menu.instructions} Answer with the letter only."


class OpenJev(LetterProtocol):
    name = "openjev"
    marker = "helper/shim.py"
    max_images = 1
    letters = string.ascii_uppercase + string.ascii_lowercase

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        config = checkpoint.text_config if checkpoint.has("config.json") else {}
        dense_qwen = config.get("model_type") in ("qwen3_5", "qwen3_5_text")
        flash = dense_qwen and config.get("hidden_size") == FLASH_HIDDEN_SIZE
        self.temperature, self.noul_temperature = FLASH_TEMPERATURES if flash else TEMPERATURES
        # A GGUF's converter writes the 27B's temperatures for every variant, so only other values say anything.
        choice, score, noul = config.get("adjudge_temperatures") or (None, None, None)
        if choice and noul and not np.allclose([choice, noul / choice], TEMPERATURES, rtol=1e-5):
            self.temperature, self.noul_temperature = choice, noul / choice
        if score and score != choice:
            raise ModelError(f"{checkpoint.name} has a temperature of its own for scores, which OpenJev does not")
        if config and not dense_qwen and self.recognises(checkpoint):
            message = f"the temperatures of {checkpoint.name} are not known; those of OpenJev 27B are used"
            warnings.warn(message, AdjudgeWarning, stacklevel=2)

    def menu(self, question: Question) -> Menu:
        # The model was trained on Python's repr of structured instructions.
        instructions = "" if question.instructions is None else str(question.instructions)
        if question.type == "score":
            instructions += " Rate along the ordered levels below (lowest first)."
        options = [
            Option(key, as_text((description or NOUL_DESCRIPTIONS[key]) if question.type == "noul" else description))
            for key, description in described_outcomes(question)
        ]
        return Menu(question.type, instructions, options)

    def opening(self, state: Text) -> str:
        return f"State:\n{as_text(state)}\n\nQuestion"

    def closing(self, menu: Menu) -> str:
        lines = "\n".join(
            f"[{letter}] {key}: {text}" for letter, (key, text) in zip(self.letters, menu.options, strict=False)
        )
        return f": {menu.instructions}\nOptions:\n{lines}\n\nAnswer with the letter of the best option only."

    def sources(self, request: Request) -> tuple[Request, list[Source]]:
        """As for the author's helper, a state's `screenshot` or `image` may hold the image."""
        request, sources = super().sources(request)
        state = request.state
        if sources and state in (mark(1), [mark(1)]):
            state = ""
        for key in IMAGE_KEYS:
            if isinstance(state, dict) and isinstance(value := state.get(key), str):
                if embedded := _EMBEDDED_IMAGE.match(value):
                    sources.append(Source(f"state.{key}", value))
                if embedded or (sources and value == mark(1)):
                    state = {other: item for other, item in state.items() if other != key}
        return request.model_copy(update={"state": state}) if sources else request, sources

    def message(self, state: Text, menus: Sequence[Menu], images: int) -> tuple[str, list[str]]:
        if not images:
            return super().message(state, menus, images)
        block, tasks = self.tokenizer.trusted(IMAGE_BLOCK), [_task(state, menu) for menu in menus]
        closings = [
            _agent_closing(state, menu, self.letters) if task else self.closing(menu)
            for task, menu in zip(tasks, menus, strict=True)
        ]
        if len(set(tasks)) == 1:
            return block + self._screen_opening(state, tasks[0]), closings
        if (size := len(as_text(state)) * len(menus)) > MAX_CHARACTERS:
            repeated = f"questions with different goals each repeat the state, which makes {size:,} characters"
            raise TooLongError(f"{repeated}; the limit is {MAX_CHARACTERS:,}")
        return block, [self._screen_opening(state, task) + rest for task, rest in zip(tasks, closings, strict=True)]

    def _screen_opening(self, state: Text, task: str) -> str:
        if task:
            return _agent_opening(task, state if isinstance(state, dict) else {})
        return f"The screenshot shows the current screen.\n{self.opening(state or '(see screenshot)')}"

    def calibrate(self, menu: Menu, p: Floats) -> Floats:
        if menu.kind != "noul":
            return p
        clamped = min(max(p[0], NOUL_CLAMP), 1 - NOUL_CLAMP)
        yes = 1 / (1 + math.exp(-math.log(clamped / (1 - clamped)) / self.noul_temperature))
        return np.array([yes, 1 - yes])
