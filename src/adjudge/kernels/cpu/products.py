"""Products with weight matrices that were packed once into panels, with float32 results.

Packed weights are [panels, steps, PANEL] words: a panel's steps are contiguous, and the next panel follows.
"""

from numba import prange

from adjudge.kernels.cpu.rows import Array, Pointer, Vec, share, times_sigmoid
from adjudge.kernels.cpu.target import LANES, PANEL, helper, inlined, kernel
from adjudge.kernels.cpu.tile import ROWS, tile_of_rows
from adjudge.kernels.cpu.vector import at, fma, load, per_word, row, store, words

STORE, ADD, GATE = range(3)  # what becomes of a product. For GATE, a panel's first half gates its second.
DEPTH = 512  # steps taken at a time, so that this much of a panel, and the next, stay in the second-level cache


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


@helper
def _multiply(
    units: range,
    a: Array,
    a_scales: Array,
    panels: Array,
    scales: Array,
    bias: Array,
    mode: int,
    out: Array,
    sums: Pointer,
) -> None:
    """A unit is one tile of rows of one panel."""
    tiles, depth = -(-len(a) // ROWS), a.shape[1] // per_word(a)
    step_size = PANEL * per_word(a)
    for panel in range(units.start // tiles, -(-units.stop // tiles)):
        first, last = max(units.start - panel * tiles, 0), min(units.stop - panel * tiles, tiles)
        # While the tiles work on one stretch of weights, they fetch the next from memory, a little at each step.
        pace = min(-(-step_size // (last - first)), 16 * per_word(panels))
        for start in range(0, depth, DEPTH):
            steps = min(DEPTH, depth - start)
            b = at(row(panels, panel), start * step_size)
            for tile in range(first, last):
                top = tile * ROWS
                rows = min(ROWS, len(a) - top)
                ahead = at(b, steps * (step_size + (tile - first) * pace))
                source = at(row(a, top), start * per_word(a))
                c = at(sums, top * PANEL)
                tile_of_rows(rows, source, depth, 1, b, steps, c, start > 0, words(ahead), pace * 4 // per_word(panels))
                if start + steps == depth:
                    for i in range(top, top + rows):
                        columns = row(scales, panel * PANEL), row(bias, panel * PANEL)
                        _finish(at(sums, i * PANEL), a_scales[i], *columns, mode, row(out, i), panel, out.shape[1])


@kernel
def multiply(
    a: Array, a_scales: Array, panels: Array, scales: Array, bias: Array, mode: int, out: Array, sums: Array
) -> None:
    """(a * a_scales) times (panels * scales) + bias. `sums` is [threads, rows * PANEL] of working memory."""
    for thread in prange(len(sums)):
        units = share(len(panels) * -(-len(a) // ROWS), thread, len(sums))
        if len(units):
            _multiply(units, a, a_scales, panels, scales, bias, mode, out, row(sums, thread))
