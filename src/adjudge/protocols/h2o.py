"""H2O-Lightning, whose prompt, labels and temperatures are in the checkpoint's serve_config.json."""

import json
from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat

from adjudge.checkpoint import Checkpoint
from adjudge.frame import Frame
from adjudge.protocols.letters import QWEN_FRAME, LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Text
from adjudge.settings import Settings

SERVE_CONFIG = "serve_config.json"
NOUL_OPTIONS = {"yes": Option("true", "the statement holds"), "no": Option("false", "it does not")}


class _Wording(BaseModel):
    """A field's type lists the values that this protocol can honour."""

    system: str
    prefill: str
    default_instructions: str = "Answer the question below."
    layout: Literal["plain"] = "plain"
    state_compact: Literal[True] = True
    chat_template: Literal[True] = True
    enable_thinking: Literal[False] = False


class _Temperatures(BaseModel):
    choice: PositiveFloat
    noul: PositiveFloat
    score: PositiveFloat


class _ForImages(BaseModel):
    temperature: PositiveFloat | None = None


class ServeConfig(BaseModel):
    prompt: _Wording
    labels: list[str] = Field(min_length=2)
    max_options: int | None = Field(None, ge=2)
    temperature: _Temperatures
    image: _ForImages = _ForImages()


class H2O(LetterProtocol):
    """The author's server also pushes every noul out of (0.199, 0.801). That erases doubt, so it is left out."""

    name = "h2o"
    marker = "h2o_lightning_shim.py"
    files = (SERVE_CONFIG,)
    splits_marks = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._config = checkpoint.understand(ServeConfig, checkpoint.read_json(SERVE_CONFIG), SERVE_CONFIG)
        self.letters = [f" {label}" for label in self._config.labels[: self._config.max_options]]
        super().__init__(checkpoint, settings)

    def frame(self, checkpoint: Checkpoint) -> Frame:
        system = f"<|im_start|>system\n{self._config.prompt.system.strip()}<|im_end|>\n"
        return Frame(system + QWEN_FRAME.before, QWEN_FRAME.after)

    def menu(self, question: Question) -> Menu:
        asked = question.instructions
        instructions = (asked or "").lstrip() if isinstance(asked, str | None) else json.dumps(asked, indent=1)
        options = []
        for key, description in described_outcomes(question):
            if question.type == "noul":
                options.append(Option(NOUL_OPTIONS[key].key, as_text(description) or NOUL_OPTIONS[key].description))
            else:
                options.append(Option(key, key if description is None else as_text(description)))
        return Menu(question.type, instructions or self._config.prompt.default_instructions, options)

    def opening(self, state: Text) -> str:
        record = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False, separators=(",", ":"))
        return f"record: {record}\nquestion"

    def closing(self, menu: Menu) -> str:
        shown = zip(self.labels(menu), menu.options, strict=True)
        lines = "\n".join(f"{label.strip()}) {key}: {text}" for label, (key, text) in shown)
        return f": {menu.instructions}\noptions:\n{lines}".rstrip()

    def lead(self, menu: Menu) -> str:
        return self._config.prompt.prefill

    def temperature_of(self, menu: Menu, pictured: bool) -> float:
        usual: float = getattr(self._config.temperature, menu.kind)
        return (pictured and self._config.image.temperature) or usual
