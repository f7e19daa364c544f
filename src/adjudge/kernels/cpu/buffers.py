"""Memory for the kernels: aligned, on huge pages where the system offers them, and never paged in twice."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from adjudge.kernels.cpu.vector import HALF

_LINE = 64
_CHUNK = 256 * 2**20  # NumPy asks for huge pages for large arrays; what is never written costs nothing


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A view in the types of vector.py."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    return tensor.numpy().view(HALF) if tensor.dtype == torch.float16 else tensor.numpy()


def as_tensor(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def aligned(size: int) -> NDArray[np.uint8]:
    memory = np.zeros(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size]


class Arena:
    """Zeroed arrays that live as long as the model, cut from large chunks."""

    def __init__(self) -> None:
        self._free = aligned(0)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = aligned(max(size, _CHUNK))
        taken, self._free = self._free[:size], self._free[-(-size // _LINE) * _LINE :]
        return taken.view(dtype).reshape(shape)


class Scratch:
    """Named working arrays. Asking for a name again reuses its memory, with whatever it holds."""

    def __init__(self) -> None:
        self._memory: dict[str, NDArray[np.uint8]] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = aligned(2 * size)
        return np.ndarray(shape, dtype, self._memory[name])
