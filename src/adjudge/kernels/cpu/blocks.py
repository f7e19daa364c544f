"""Weights that stay in GGUF blocks. A product unpacks one cache-sized stretch of a panel at a time.

A row is given by the address of its first block and by its kind, so the weights can stay in a mapped file.
"""

from typing import NamedTuple

import gguf
import numpy as np
from numba import prange

from adjudge.kernels.cpu.integers import bytes_at, cross_term, fields, flags, half_at, like, transpose
from adjudge.kernels.cpu.rows import Array, Operand, Pointer, int16_scale, share
from adjudge.kernels.cpu.target import LANES, PANEL, helper, inlined, kernel
from adjudge.kernels.cpu.tile import folds
from adjudge.kernels.cpu.vector import HALF, at, fma, is_integer, load, per_word, prefetch, row, splat, store, words
from adjudge.kernels.formats import BLOCK_KINDS

KINDS = {kind: number for number, kind in enumerate(BLOCK_KINDS)}
F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K = KINDS.values()
NOTHING = -1  # the kind of a column that only pads a panel

_WEIGHTS, _BYTES = (np.array(column) for column in zip(*(gguf.GGML_QUANT_SIZES[kind] for kind in KINDS), strict=True))
_HALF, _BFLOAT, _INT8 = (np.zeros(1, dtype) for dtype in (HALF, np.uint16, np.int8))


class Sources(NamedTuple):
    addresses: Array
    kinds: Array


@inlined
def _plain(source: Pointer, count: int, factor: np.float32, target: Pointer) -> None:
    for i in range(0, count, LANES):
        store(target, i, None, load(source, i, None) * factor)


@inlined
def _legacy(block: Pointer, has_minimum: bool, five_bits: bool, factor: np.float32, target: Pointer) -> None:
    """Q4_0, Q4_1, Q5_0 and Q5_1: a scale, a minimum, the fifth bits, and 32 nibbles, low ones first."""
    scale, high = half_at(block, 0) * factor, 4 if has_minimum else 2
    base = half_at(block, 2) * factor if has_minimum else scale * np.float32(-16 if five_bits else -8)
    for i in range(0, 32, LANES):
        q = fields(block, high + (4 if five_bits else 0) + i % 16, i // 16 * 4, 15)
        store(target, i, None, fma(fma(flags(at(block, high), i), 16.0, q) if five_bits else q, scale, base))


@inlined
def _q2(block: Pointer, factor: np.float32, target: Pointer) -> None:
    scale, minimum = half_at(block, 80) * factor, half_at(block, 82) * -factor
    for i in range(0, 256, LANES):
        q, packed = fields(block, 16 + i // 128 * 32 + i % 32, i % 128 // 32 * 2, 3), block[i // 16]
        store(target, i, None, fma(q, scale * np.float32(packed & 15), minimum * np.float32(packed >> 4)))


@inlined
def _q3(block: Pointer, factor: np.float32, target: Pointer) -> None:
    scale = half_at(block, 108) * factor
    for i in range(0, 256, LANES):
        group = i // 16
        low, high = (
            np.int64(block[96 + group % 8]) >> group // 8 * 4,
            np.int64(block[104 + group % 4]) >> group // 4 * 2,
        )
        q = fma(
            fields(block, i % 32, i // 32, 1), 4.0, fields(block, 32 + i // 128 * 32 + i % 32, i % 128 // 32 * 2, 3)
        )
        store(target, i, None, (q - 4.0) * (scale * np.float32((low & 15 | (high & 3) << 4) - 32)))


@inlined
def _q4_or_q5(block: Pointer, five_bits: bool, factor: np.float32, target: Pointer) -> None:
    scale, minimum = half_at(block, 0) * factor, half_at(block, 2) * -factor
    for group in range(8):
        a, b, c = np.int32(block[4 + group % 4]), np.int32(block[8 + group % 4]), np.int32(block[12 + group % 4])
        times, minus = (a & 63, b & 63) if group < 4 else (c & 15 | a >> 6 << 4, c >> 4 | b >> 6 << 4)
        for i in range(0, 32, LANES):
            q = fields(block, (48 if five_bits else 16) + group // 2 * 32 + i, group % 2 * 4, 15)
            if five_bits:
                q = fma(fields(block, 16 + i, group, 1), 16.0, q)
            store(target, 32 * group + i, None, fma(q, scale * np.float32(times), minimum * np.float32(minus)))


@inlined
def _q6(block: Pointer, factor: np.float32, target: Pointer) -> None:
    scale, groups = half_at(block, 208) * factor, like(at(block, 192), _INT8)
    for i in range(0, 256, LANES):
        low = fields(block, i // 128 * 64 + i % 64, i % 128 // 64 * 4, 15)
        high = fields(block, 128 + i // 128 * 32 + i % 32, i % 128 // 32 * 2, 3)
        store(target, i, None, (fma(high, 16.0, low) - 32.0) * (scale * np.float32(groups[i // 16])))


@inlined
def _block_at(address: int, kind: int, index: int) -> Pointer:
    return bytes_at(address + index // _WEIGHTS[kind] * _BYTES[kind])


@helper
def unpack(address: int, kind: int, start: int, count: int, factor: np.float32, target: Pointer) -> None:
    """target = factor * row[start:start + count]. Both ends lie between blocks."""
    if kind == NOTHING:
        for i in range(0, count, LANES):
            store(target, i, None, splat(0.0))
        return
    block, weights, size = _block_at(address, kind, start), _WEIGHTS[kind], _BYTES[kind]
    if kind == F32:
        _plain(words(block), count, factor, target)
    elif kind == F16:
        _plain(like(block, _HALF), count, factor, target)
    elif kind == BF16:
        _plain(like(block, _BFLOAT), count, factor, target)
    else:
        for i in range(0, count, weights):
            out = at(target, i)
            if kind == Q8_0:
                _plain(like(at(block, 2), _INT8), 32, half_at(block, 0) * factor, out)
            elif kind == Q4_K:
                _q4_or_q5(block, False, factor, out)
            elif kind == Q6_K:
                _q6(block, factor, out)
            elif kind == Q5_0:
                _legacy(block, False, True, factor, out)
            elif kind == Q4_0:
                _legacy(block, False, False, factor, out)
            elif kind == Q5_K:
                _q4_or_q5(block, True, factor, out)
            elif kind == Q3_K:
                _q3(block, factor, out)
            elif kind == Q2_K:
                _q2(block, factor, out)
            else:
                _legacy(block, True, kind == Q5_1, factor, out)
            block = at(block, size)


@helper
def unpack_stretch(sources: Sources, scales: Array, panel: int, start: int, steps: int, target: Pointer) -> None:
    """Lay out steps of a panel for the tile. LANES rows of working memory follow the stretch at `target`."""
    pack = per_word(target)
    lines = at(target, steps * PANEL * pack)
    for first in range(panel * PANEL, (panel + 1) * PANEL, LANES):
        for column in range(first, first + LANES):
            ahead = min(column + 2, len(scales) - 1)
            if sources.kinds[ahead] != NOTHING:
                kind = sources.kinds[ahead]
                upcoming = _block_at(sources.addresses[ahead], kind, start * pack)
                for byte in range(0, steps * pack // _WEIGHTS[kind] * _BYTES[kind], 64):
                    prefetch(at(upcoming, byte))
            line, factor = at(lines, (column - first) * steps * pack), np.float32(1) / scales[column]
            unpack(sources.addresses[column], sources.kinds[column], start * pack, steps * pack, factor, line)
        for step in range(0, steps, LANES):
            transpose(at(words(lines), step), steps, at(words(target), step * PANEL + first % PANEL), PANEL)


@helper
def _measure_row(sources: Sources, i: int, spare: Pointer, rounded: Pointer, size: int, out: Operand) -> None:
    unpack(sources.addresses[i], sources.kinds[i], 0, size, np.float32(1), spare)
    row(out.scales, i)[0] = scale = int16_scale(spare, size)
    if is_integer(rounded) and folds(rounded):
        unpack(sources.addresses[i], sources.kinds[i], 0, size, np.float32(1) / scale, rounded)
        row(out.terms, i)[0] = cross_term(rounded, size)


@kernel
def measure(sources: Sources, spare: Array, out: Operand) -> None:
    """Find each row's scale and term as an int16 operand. `spare` and `out.values` have a row for each thread."""
    for thread in prange(len(spare)):
        for i in share(len(sources.kinds), thread, len(spare)):
            _measure_row(sources, i, row(spare, thread), row(out.values, thread), spare.shape[1], out)


@kernel
def unpack_rows(sources: Sources, out: Array) -> None:
    for i in prange(len(out)):
        unpack(sources.addresses[i], sources.kinds[i], 0, out.shape[1], np.float32(1), row(out, i))
