"""What every protocol offers."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import ClassVar, TypeVar

from adjudge.answers import Distribution
from adjudge.checkpoint import Checkpoint
from adjudge.errors import ModelError
from adjudge.prompts import Prompt, Reading
from adjudge.schema import Request
from adjudge.settings import Settings
from adjudge.tokenizer import Tokenizer

T = TypeVar("T")
# Yields each round's prompts, is sent their readings, and returns the result.
Exchange = Generator[list[Prompt], list[Reading], T]


class Protocol(ABC):
    """One model family's way from a request to prompts, and from logits to distributions."""

    name: ClassVar[str]
    marker: ClassVar[str | None] = None  # a file that only this family's checkpoints hold
    trained: ClassVar[bool] = True  # whether the models were trained on this prompt
    max_tokens: ClassVar[int | None] = None  # a limit below the model's context

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.tokenizer = Tokenizer.of(checkpoint)
        self.depth = self.low_effort_depth(checkpoint) if settings.effort == "low" else None

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return cls.marker is not None and checkpoint.has(cls.marker)

    def low_effort_depth(self, checkpoint: Checkpoint) -> int:
        """How many layers run at low effort."""
        raise ModelError(f"the protocol {self.name} has no low effort; only models trained for an early exit do (apus)")

    @abstractmethod
    def ask(self, request: Request, label_mass: bool = False) -> Exchange[dict[str, Distribution]]:
        """Decide every question of the request, by question id."""
