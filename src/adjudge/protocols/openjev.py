"""OpenJev and OpenJev-Flash."""

import math
import string
import warnings

import numpy as np

from adjudge.checkpoint import Checkpoint
from adjudge.errors import AdjudgeWarning
from adjudge.protocols.letters import Floats, LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Text
from adjudge.settings import Settings

# The letter temperature and the further noul temperature. No checkpoint stores them. Flash's come from two
# third-party set-ups that agree; its files equal the 27B's except for the model's width.
TEMPERATURES = (0.85, 1.829074)
FLASH_TEMPERATURES = (1.07, 1.074766)
FLASH_HIDDEN_SIZE = 4096

NOUL_CLAMP = 1e-4
NOUL_DESCRIPTIONS = {"yes": "The statement is true.", "no": "The statement is false."}


class OpenJev(LetterProtocol):
    name = "openjev"
    marker = "helper/shim.py"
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

    def calibrate(self, menu: Menu, p: Floats) -> Floats:
        if menu.kind != "noul":
            return p
        clamped = min(max(p[0], NOUL_CLAMP), 1 - NOUL_CLAMP)
        yes = 1 / (1 + math.exp(-math.log(clamped / (1 - clamped)) / self.noul_temperature))
        return np.array([yes, 1 - yes])
