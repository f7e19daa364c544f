"""What the vision tower and the joint head need beyond the decoder's operations, with its plain twin."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from adjudge.kernels.base import Attention, Kernels, KeyValues
from adjudge.kernels.block import PAGE
from adjudge.kernels.plain import PlainKernels, rotate

Angles = tuple[Tensor, Tensor]  # cos and sin, [rows, rotary pairs]. With no pairs, nothing turns.


class EncoderKernels(Kernels):
    """Attention here has no mask, and its queries need not come from the same rows as its keys."""

    @abstractmethod
    def centre(self, x: Tensor) -> Tensor:
        """Each row minus its mean. An RMS norm of that is a LayerNorm."""

    @abstractmethod
    def gelu(self, rows: Tensor, tanh: bool) -> Tensor:
        """The exact form or the tanh form, as rows for `accumulate`."""

    @abstractmethod
    def remember(self, projected: Tensor, layer: Attention, angles: Angles, memory: KeyValues, first: int) -> None:
        """Store rows of keys and then values in the slots from `first` on. Spoils `projected`."""

    @abstractmethod
    def attend_all(self, queries: Tensor, layer: Attention, angles: Angles, memory: KeyValues, count: int) -> Tensor:
        """Let each row attend to the first `count` slots. Spoils `queries`."""

    def operand(self, rows: Tensor) -> Tensor:
        """Float32 rows as `accumulate` takes them."""
        return rows.to(self.value_dtype).contiguous()


class PlainEncoderKernels(PlainKernels, EncoderKernels):
    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def gelu(self, rows: Tensor, tanh: bool) -> Tensor:
        return functional.gelu(rows, approximate="tanh" if tanh else "none")

    def remember(self, projected: Tensor, layer: Attention, angles: Angles, memory: KeyValues, first: int) -> None:
        keys, values = projected.unflatten(-1, (-1, layer.head_dim)).chunk(2, 1)
        slots = first + torch.arange(len(projected))
        memory.keys[slots // PAGE, :, slots % PAGE] = rotate(keys, *angles)
        memory.values[slots // PAGE, :, slots % PAGE] = values

    def attend_all(self, queries: Tensor, layer: Attention, angles: Angles, memory: KeyValues, count: int) -> Tensor:
        q = rotate(queries.unflatten(-1, (-1, layer.head_dim)), *angles).transpose(0, 1)
        k, v = (stored.transpose(0, 1).flatten(1, 2)[:, :count] for stored in (memory.keys, memory.values))
        return functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
