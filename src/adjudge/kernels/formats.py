"""The forms in which a quantised weight matrix reaches the kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

_NAMES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
BLOCK_KINDS = [Kind[name] for name in _NAMES]

ROTATION_UNIT = 64  # rotated rows are padded with zeros to a multiple of this
MAX_ROTATION = 1024
EXACT_DIRECTIONS = 4


@dataclass(frozen=True, eq=False)
class Blocks:
    """Rows of GGUF blocks, left as they are stored. Picking rows gives them in float32."""

    data: NDArray[np.uint8]  # [stored rows, bytes]
    kind: Kind
    order: NDArray[np.int64] | None = None  # the stored row of each row, if they differ

    @property
    def shape(self) -> tuple[int, int]:
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        return len(self), self.data.shape[1] // size * weights

    @property
    def stored_rows(self) -> NDArray[np.int64]:
        return np.arange(len(self.data)) if self.order is None else self.order

    def __len__(self) -> int:
        return len(self.data if self.order is None else self.order)

    def __getitem__(self, rows: Any) -> Tensor:
        rows = rows if isinstance(rows, slice) else np.asarray(rows)
        stored = self.data[rows if self.order is None else self.order[rows]]
        return torch.from_numpy(np.array(gguf.dequantize(stored, self.kind), np.float32))

    def pick(self, rows: NDArray[np.int64]) -> "Blocks":
        """Some rows, still compressed."""
        return Blocks(self.data, self.kind, self.stored_rows[rows])


class Rotated(NamedTuple):
    """A matrix W for int8 products. Rows of x and of W lose their parts along `basis`, and x . W is the sum of

    - (x . basis) . exact, in float32, where exact = W . basis; and
    - rotate(what is left of x) . (values * scales), in integers, where values round rotate(what is left of W).
    """

    values: Tensor  # int8 [out, padded in]
    scales: Tensor  # [out]
    exact: Tensor  # [out, EXACT_DIRECTIONS]
    basis: Tensor  # [EXACT_DIRECTIONS, in], orthonormal

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.basis.shape[1]


Table = Tensor | Blocks
Weight = Tensor | Blocks | Rotated


def padded(size: int) -> int:
    return -(-size // ROTATION_UNIT) * ROTATION_UNIT


def rotation_size(padded_size: int) -> int:
    """`rotate` is a Hadamard transform of each run of this many elements, scaled to keep lengths."""
    return min(padded_size & -padded_size, MAX_ROTATION)


def dense(weight: Weight) -> Tensor:
    """The matrix that `weight` stands for, in plain PyTorch."""
    if isinstance(weight, Blocks):
        return weight[:]
    if not isinstance(weight, Rotated):
        return weight
    size, hadamard = rotation_size(weight.values.shape[1]), torch.ones(1, 1)
    while len(hadamard) < size:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) * 0.5**0.5, hadamard)
    rest = ((weight.values * weight.scales[:, None]).unflatten(1, (-1, size)) @ hadamard).flatten(1)[
        :, : weight.shape[1]
    ]
    return rest + (weight.exact - rest @ weight.basis.T) @ weight.basis
