"""What the engine needs of stored weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from adjudge.errors import ModelError


class Weights(ABC):
    """Tensors by the names that they have in a text-only checkpoint, without `model.`."""

    name: str

    @abstractmethod
    def __iter__(self) -> Iterator[str]: ...

    @abstractmethod
    def __getitem__(self, name: str) -> Any:
        """A tensor or, for a quantised matrix, one of the forms in kernels/formats.py."""

    @abstractmethod
    def header(self, name: str) -> tuple[torch.dtype, tuple[int, ...]] | None:
        """The type and shape of a tensor, if it is there. uint8 stands for `Blocks`, and int8 for `Rotated`."""

    def dtype(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        """The tensor's type, after checking that it exists as the config describes it."""
        if (header := self.header(name)) is None:
            raise ModelError(f"{self.name} lacks the tensor {name}")
        if header[1] != shape:
            raise ModelError(f"{self.name} stores {name} as {list(header[1])}, and its config implies {list(shape)}")
        return header[0]
