"""The tuned CPU kernels behind the common interface: tensors become arrays, and each call gets its working memory."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from adjudge.kernels.base import Attention, DeltaRule, Kernels, KeyValues, Norm, Snapshots
from adjudge.kernels.block import Block
from adjudge.kernels.cpu import attention, delta, products, rows
from adjudge.kernels.cpu.buffers import Arena, Scratch, aligned
from adjudge.kernels.cpu.rows import Array, Operand
from adjudge.kernels.cpu.target import LANES, PANEL
from adjudge.kernels.cpu.tile import FOLDED_COLUMNS
from adjudge.kernels.cpu.vector import HALF

_NO_NORM, _NO_TERMS = np.empty(0, np.float32), np.empty(0, np.int32)


def _array(tensor: Tensor) -> Array:
    """A view in the types of vector.py."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    return tensor.numpy().view(HALF) if tensor.dtype == torch.float16 else tensor.numpy()


def _tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


class PackedMatrix(NamedTuple):
    panels: products.Panels
    outputs: int
    gated: bool


class CpuKernels(Kernels):
    """At `bfloat16` precision every operand has 16 bits, and every sum and result 32.

    The products that are most sensitive to rounding take scaled int16 operands in place of bfloat16: those that follow
    a norm, and queries times keys.
    """

    exact = True

    def __init__(self, precision: str, threads: int) -> None:
        self.precision = precision
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self._narrow = precision == "bfloat16"
        if self._narrow:
            self.key_dtype, self.value_dtype = torch.int16, torch.bfloat16
        operands: tuple[type, ...] = (np.int16, np.int32, np.uint16) if self._narrow else (np.float32,) * 3
        self._fine, self._fine_sums, self._coarse = operands
        self._arena, self._scratch = Arena(), Scratch()
        self._counter = np.zeros(1, np.int64)
        self._attention_work: dict[int, attention.Work] = {}

    def begin(self) -> None:
        numba.set_num_threads(self.threads)  # Numba keeps this per calling thread

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(aligned(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def pack(self, parts: Sequence[Tensor], bias: Tensor | None, *, normed: bool, gated: bool = False) -> PackedMatrix:
        sizes, depth = [len(part) for part in parts], parts[0].shape[1]
        columns = np.arange(sum(sizes))
        if gated:
            within = np.arange(sizes[0])
            gates = within // (PANEL // 2) * PANEL + within % (PANEL // 2)
            columns = np.concatenate([gates, gates + PANEL // 2])
        count = int(columns[-1]) // PANEL + 1
        integer = self._narrow and normed
        stored = torch.bfloat16 if self._narrow else reduce(torch.promote_types, (part.dtype for part in parts))
        dtype = np.dtype(np.int16) if integer else _array(torch.empty(0, dtype=stored)).dtype
        unit = np.uint32 if self._narrow or dtype.itemsize == 4 else np.uint16  # what a column holds at each step
        panels = products.Panels(
            self._arena.take((count, depth * PANEL), dtype),
            np.ones(count * PANEL, np.float32),
            np.zeros(count * PANEL, np.int32),
            np.zeros(count * PANEL, np.float32),
        )
        for part, places in zip(parts, np.split(columns, np.cumsum(sizes)[:-1]), strict=True):
            if integer:
                source, scales, terms = rounded = self._operand("packing", tuple(part.shape), np.int16)
                rows.round_rows(_array(part), rounded)
                panels.scales[places], panels.terms[places] = scales, terms * (places % PANEL < FOLDED_COLUMNS)
            else:
                source = _array(part.to(stored))
            products.scatter(source.view(unit), places, panels.values.view(unit))
        if bias is not None:
            panels.bias[columns] = bias.numpy()
        return PackedMatrix(panels, sizes[0] if gated else sum(sizes), gated)

    def project(self, x: Tensor, norm: Norm, matrix: PackedMatrix) -> Tensor:
        normed = self._norm(x, norm, self._fine)
        out = self._scratch(
            "projected", (len(normed.values), matrix.outputs), self._coarse if matrix.gated else np.float32
        )
        self._multiply(normed, matrix, products.GATE if matrix.gated else products.STORE, out)
        return _tensor(out)

    def accumulate(self, x: Tensor, rows: Tensor, matrix: PackedMatrix) -> Tensor:
        values = _array(rows)
        self._multiply(Operand(values, np.ones(len(values), np.float32), _NO_TERMS), matrix, products.ADD, x.numpy())
        return x

    def logits(self, x: Tensor, norm: Norm, table: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
        picked = np.arange(len(table)) if tokens is None else np.array(tokens, np.int64)
        out = np.empty((len(x), len(picked)), np.float32)
        rows.head(self._norm(x, norm, np.float32).values, _array(table), picked, out)
        return torch.from_numpy(out)

    def attend(self, projected: Tensor, layer: Attention, block: Block, memory: KeyValues, reads_only: bool) -> Tensor:
        source, size, group = projected.numpy(), layer.head_dim, layer.heads // layer.kv_heads
        queries = self._scratch("queries", (len(source), layer.heads, size), self._fine)
        scales = self._scratch("query scales", (len(source), layer.heads))
        stored = attention.Memory(
            _array(memory.keys).reshape(-1, size),
            memory.key_scales.numpy().ravel(),
            _array(memory.values).reshape(-1, size),
        )
        norms = (_NO_NORM, _NO_NORM, 0.0)
        if layer.query_norm and layer.key_norm:
            norms = (layer.query_norm.weight.numpy(), layer.key_norm.weight.numpy(), layer.key_norm.eps)
        angles = block.cos.numpy(), block.sin.numpy()
        attention.prepare(source, block.slots, *angles, *norms, layer.kv_heads, queries, scales, stored, self.threads)

        if (key := ("items", group, reads_only)) not in block.derived:
            runs = block.reads if reads_only else block.runs
            block.derived[key] = attention.split_runs(runs, group, layer.kv_heads, self.threads)
        items, work = block.derived[key], self._work_for_attention(size)
        out = self._scratch("mixed", (len(source), layer.heads * size), self._coarse)
        attention.attend(items, block.paths, source, queries, scales, stored, layer.kv_heads, out, work, self._counter)
        return _tensor(out)

    def delta(self, projected: Tensor, layer: DeltaRule, block: Block, memory: Snapshots) -> Tensor:
        source, threads = projected.numpy(), self.threads
        if "forks" not in block.derived:
            block.derived["forks"] = delta.number_forks(block.segments)
        tree = delta.Tree(block.segments, block.windows(len(layer.conv)), block.derived["forks"])
        tensors = (layer.conv, layer.rate, layer.rate_bias, layer.norm.weight, *(t.flatten(0, 1) for t in memory))
        work = delta.Work(
            self._scratch("delta inputs", (threads, len(source), delta.input_stride(layer.key_dim, layer.value_dim))),
            self._scratch("delta state", (threads, layer.key_dim * PANEL)),
            self._scratch("delta forks", (threads, (tree.forks.max() + 1) * layer.key_dim * PANEL)),
        )
        out = self._scratch("mixed", (len(source), layer.value_heads * layer.value_dim), self._coarse)
        delta.mix(source, delta.Layer(*(t.numpy() for t in tensors)), tree, layer.norm.eps, out, work, self._counter)
        return _tensor(out)

    def _operand(self, name: str, shape: tuple[int, ...], dtype: type) -> Operand:
        numbers = self._scratch("row numbers", (2, shape[0]))
        return Operand(self._scratch(name, shape, dtype), numbers[0], numbers[1].view(np.int32))

    def _norm(self, x: Tensor, norm: Norm, dtype: type) -> Operand:
        source = x.numpy()
        out, spare = (
            self._operand("normed", source.shape, dtype),
            self._scratch("spare", (self.threads, source.shape[1])),
        )
        rows.norm_rows(source, norm.weight.numpy(), norm.eps, out, spare)
        return out

    def _multiply(self, a: Operand, matrix: PackedMatrix, mode: int, out: Array) -> None:
        sums = self._scratch(
            "sums", (self.threads, len(out) * PANEL), np.int32 if a.values.dtype == np.int16 else np.float32
        )
        products.multiply(a, matrix.panels, mode, out, sums)

    def _work_for_attention(self, size: int) -> attention.Work:
        if size not in self._attention_work:
            padded, keys, lanes = -(-size // LANES) * LANES, attention.KEYS, attention.MAX_PANELS * PANEL
            layout = {
                "queries": (lanes * padded, self._fine),
                "keys": (keys * padded, self._fine),
                "key_scales": (keys, np.float32),
                "values": (keys * padded, self._coarse),
                "sums": (keys * PANEL, self._fine_sums),
                "weights": (keys * PANEL, self._coarse),
                "outputs": (lanes * padded, np.float32),
                "numbers": (lanes * 4, np.float32),
                "spare": (padded, np.float32),
            }
            arrays = {name: self._arena.take((self.threads, length), dtype) for name, (length, dtype) in layout.items()}
            self._attention_work[size] = attention.Work(**arrays)
        return self._attention_work[size]
