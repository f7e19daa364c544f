"""Products with weight matrices that were packed once into panels, with float32 results.

Packed weights are [panels, steps, PANEL] words: a panel's steps are contiguous, and the next panel follows.
"""

from typing import NamedTuple

from numba import prange

from adjudge.kernels.cpu.rows import Array, Operand, Pointer, Vec, share, times_sigmoid
from adjudge.kernels.cpu.target import LANES, PANEL, helper, inlined, kernel
from adjudge.kernels.cpu.tile import FOLDED_COLUMNS, FOLDED_ROWS, ROWS, folds, tile_of_rows
from adjudge.kernels.cpu.vector import at, fma, load, per_word, row, store, store_negated_sum

STORE, ADD, GATE = range(3)  # what becomes of a product. For GATE, a panel's first half gates its second.
DEPTH = 512  # steps taken at a time, so that this much of a panel, and the next, stay in the second-level cache


class Panels(NamedTuple):
    """Packed weights, and three numbers for each column."""

    values: Array
    scales: Array
    terms: Array
    bias: Array


@inlined
def _height(values: Array) -> int:
    return FOLDED_ROWS if folds(values) else ROWS


@kernel
def scatter(source: Array, columns: Array, panels: Array) -> None:
    """Make row i of `source` column columns[i] of the packed matrix."""
    for i in prange(len(source)):
        target = at(row(panels, columns[i] // PANEL), columns[i] % PANEL)
        for step in range(source.shape[1]):
            target[step * PANEL] = source[i, step]


@inlined
def _result(sums: Pointer, j: int, row_scale: float, scales: Pointer, bias: Pointer) -> Vec:
    return fma(load(sums, j, None) * row_scale, load(scales, j, None), load(bias, j, None))


@inlined
def _finish(
    sums: Pointer, row_scale: float, scales: Pointer, bias: Pointer, mode: int, out: Pointer, panel: int, size: int
) -> None:
    """Turn one row of a panel's sums into output."""
    if mode == GATE:
        for j in range(0, PANEL // 2, LANES):
            gate = _result(sums, j, row_scale, scales, bias)
            value = _result(sums, j + PANEL // 2, row_scale, scales, bias)
            store(out, panel * (PANEL // 2) + j, size, times_sigmoid(gate * value, gate))
    else:
        for j in range(0, PANEL, LANES):
            value = _result(sums, j, row_scale, scales, bias)
            if mode == ADD:
                value = value + load(out, panel * PANEL + j, size)
            store(out, panel * PANEL + j, size, value)


@inlined
def _start(sums: Pointer, row_term: int, column_terms: Pointer) -> None:
    """Begin a row's sums at minus what the tile will add to them."""
    for j in range(0, PANEL, LANES):
        store_negated_sum(at(sums, j), at(column_terms, j), row_term if j < FOLDED_COLUMNS else 0)


@helper
def _multiply(units: range, a: Operand, matrix: Panels, mode: int, out: Array, sums: Pointer) -> None:
    """A unit is one tile of rows of one panel."""
    values, folded, height = a.values, folds(a.values), _height(a.values)
    tiles, depth = -(-len(values) // height), values.shape[1] // per_word(values)
    step_size, item_bytes = PANEL * per_word(values), 4 // per_word(matrix.values)
    for panel in range(units.start // tiles, -(-units.stop // tiles)):
        first, last = max(units.start - panel * tiles, 0), min(units.stop - panel * tiles, tiles)
        scales, bias = row(matrix.scales, panel * PANEL), row(matrix.bias, panel * PANEL)
        # While the tiles work on one stretch of weights, they fetch the next from memory, a little at each step.
        pace = min(-(-step_size // (last - first)), (32 if folded else 64) // item_bytes)
        for start in range(0, depth, DEPTH):
            steps = min(DEPTH, depth - start)
            b = at(row(matrix.values, panel), start * step_size)
            for tile in range(first, last):
                top = tile * height
                rows = min(height, len(values) - top)
                if folded and start == 0:
                    for i in range(top, top + rows):
                        _start(at(sums, i * PANEL), a.terms[i], row(matrix.terms, panel * PANEL))
                source, c = at(row(values, top), start * per_word(values)), at(sums, top * PANEL)
                ahead = at(b, steps * (step_size + (tile - first) * pace))
                tile_of_rows(rows, source, depth, 1, b, steps, c, folded or start > 0, ahead, pace * item_bytes)
                if start + steps == depth:
                    for i in range(top, top + rows):
                        _finish(at(sums, i * PANEL), a.scales[i], scales, bias, mode, row(out, i), panel, out.shape[1])


@kernel
def multiply(a: Operand, matrix: Panels, mode: int, out: Array, sums: Array) -> None:
    """a times the matrix, plus its bias. `sums` is [threads, rows * PANEL] of working memory."""
    for thread in prange(len(sums)):
        units = share(len(matrix.values) * -(-len(a.values) // _height(a.values)), thread, len(sums))
        if len(units):
            _multiply(units, a, matrix, mode, out, row(sums, thread))
