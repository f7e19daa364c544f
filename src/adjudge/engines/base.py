"""The interface of every engine: prompts in, logits out, a bounded step at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adjudge.errors import ModelError
from adjudge.images.processor import Picture
from adjudge.prompts import Ids, Prompt, Reading

TRACE_ROWS = 64  # positions whose whole vocabulary is in memory at once


class Trace(NamedTuple):
    """One forward pass, at every position."""

    hidden: list[NDArray[np.float32]]  # the embedding, then each layer's output; the last is after the final norm
    logits: Iterator[NDArray[np.float32]]  # [positions, vocabulary], a few positions at a time


class Sight(NamedTuple):
    """One image on its way into the model."""

    patches: NDArray[np.float32]
    rows: NDArray[np.float32]  # the vision tower's, one for each token


class Task:
    """Prompts that were submitted together, and their readings so far."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self.prompts = prompts
        self.readings: dict[int, Reading] = {}

    @property
    def done(self) -> bool:
        return len(self.readings) == len(self.prompts)

    def results(self) -> list[Reading]:
        return [self.readings[index] for index in range(len(self.prompts))]


class Engine(ABC):
    """Not thread-safe: one thread at a time submits, steps and cancels."""

    name: str
    precision: str  # the arithmetic in use, never "auto"
    device: str
    context: int | None  # the longest prompt, in tokens
    exact: bool = False  # whether logits are bit-identical alone, batched and cached
    computed_tokens: int = 0  # how many tokens have gone through the model
    reads_images: bool = False  # whether prompts may hold pictures

    @abstractmethod
    def submit(self, prompts: Sequence[Prompt]) -> Task:
        """Queue one or more prompts."""

    @abstractmethod
    def step(self) -> list[Task]:
        """Do a bounded amount of the queued work, and return the tasks that it finished.

        If it raises, the unfinished tasks stay queued until they are cancelled.
        """

    @abstractmethod
    def cancel(self, task: Task) -> None:
        """Drop an unfinished task."""

    def clear_cache(self) -> None:  # noqa: B027
        """Forget what earlier prompts left behind, if the engine keeps any of it."""

    def trace(self, ids: Ids, half_cache: bool = False) -> Trace:
        """Run `ids` apart from all other work. With `half_cache`, keys and values are rounded to float16."""
        raise ModelError(f"the {self.name} engine does not show its logits at every position")

    def load_head(self) -> None:
        """Get ready for prompts that the checkpoint's joint head reads."""
        raise ModelError(f"the {self.name} engine cannot run Clef's joint head")

    def see(self, picture: Picture) -> Sight:
        """Run the vision tower apart from all other work."""
        raise ModelError(f"the {self.name} engine does not show its vision tower's rows")

    def read(self, prompts: Sequence[Prompt]) -> list[Reading]:
        """Run prompts to the end, on an engine that has no other work."""
        task = self.submit(prompts)
        try:
            while not task.done:
                self.step()
        finally:
            self.cancel(task)
        return task.results()
