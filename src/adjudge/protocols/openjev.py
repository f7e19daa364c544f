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
from adjudge.errors import AdjudgeWarning
from adjudge.images.sources import Source, mark
from adjudge.protocols.base import IMAGE_BLOCK
from adjudge.protocols.letters import Floats, LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Request, Text
from adjudge.settings import Settings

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


def _goal(instructions: str) -> Any:
    """The task that instructions name, if they are an object in JSON or as Python writes it."""
    if instructions.startswith("{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(instructions), dict):
                    return parsed.get("goal")
    return None


def _agent_opening(task: Any, state: dict[str, Any]) -> str:
    history = next((state[key] for key in HISTORY_KEYS if state.get(key)), ["(none)"])
    items = history if isinstance(history, list) else [history]
    actions = "\n".join(f"- {'null' if item is None else as_text(item)}" for item in items)
    others = {key: value for key, value in state.items() if key not in ("task", *HISTORY_KEYS)}
    context = f"Context: {as_text(others)}\n" if others else ""
    return f"Task: {task}\nPrevious actions:\n{actions}\n{context}\nThe screenshot shows the current page"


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
        block, texts = self.tokenizer.trusted(IMAGE_BLOCK), [self._about_screen(state, menu) for menu in menus]
        if len({opening for opening, _ in texts}) == 1:
            return block + texts[0][0], [closing for _, closing in texts]
        return block, [opening + closing for opening, closing in texts]

    def _about_screen(self, state: Text, menu: Menu) -> tuple[str, str]:
        """A request with a task gets the layout of a browsing agent's step, which shows descriptions only."""
        fields = state or {}
        if isinstance(fields, dict) and (task := fields.get("task") or _goal(menu.instructions)):
            lead = " with candidate elements marked by red letters." if "task" in fields else "; candidate elements:"
            shown = zip(self.letters, menu.options, strict=False)
            marks = "\n".join(f"[{letter}] {text or key}" for letter, (key, text) in shown)
            return _agent_opening(task, fields), f"{lead}\n{marks}\n\n{menu.instructions} Answer with the letter only."
        return f"The screenshot shows the current screen.\n{self.opening(state or '(see screenshot)')}", self.closing(
            menu
        )

    def calibrate(self, menu: Menu, p: Floats) -> Floats:
        if menu.kind != "noul":
            return p
        clamped = min(max(p[0], NOUL_CLAMP), 1 - NOUL_CLAMP)
        yes = 1 / (1 + math.exp(-math.log(clamped / (1 - clamped)) / self.noul_temperature))
        return np.array([yes, 1 - yes])
