"""Work on one row at a time: activations, norms, rounding, and the output head."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from adjudge.kernels.cpu.integers import cross_term
from adjudge.kernels.cpu.target import LANES, PANEL, helper, inlined, kernel
from adjudge.kernels.cpu.tile import folds
from adjudge.kernels.cpu.vector import (
    fma,
    is_integer,
    largest,
    load,
    load_panel,
    maximum,
    row,
    shift_into_exponent,
    splat,
    splat_panel,
    store,
    total,
    where_less,
)

Array = NDArray[Any]
Pointer = Any  # as made by vector.py
Vec = Any

NO_NORM = np.empty(0, np.float32)  # in place of the weight of a norm that is not applied
LOG2_E = math.log2(math.e)
_EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, 0, -1))  # good to 1.2e-7 on [-0.5, 0.5]
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, plus the exponent's bias, in the low bits
_MAX_LENGTH = 46_340  # two int16 rows no longer than this have a dot product that fits in int32
_MAX_ELEMENT = 16_382  # two elements add up without leaving int16


@inlined
def exp2(x: Vec, coarse: bool) -> Vec:
    """2**x for x up to 127. Exactly 1 at 0, and exactly 0 from -127 down. `coarse` is good to 6e-5."""
    x = maximum(-127.0, x)
    shifted = x + _ROUNDER
    fraction = x - (shifted - _ROUNDER)
    series = fma(fraction, _EXP2_SERIES[2], _EXP2_SERIES[3])
    if not coarse:
        series = fma(fma(fraction, _EXP2_SERIES[0], _EXP2_SERIES[1]), fraction, _EXP2_SERIES[2])
        series = fma(series, fraction, _EXP2_SERIES[3])
    series = fma(fma(series, fraction, _EXP2_SERIES[4]), fraction, _EXP2_SERIES[5])
    return fma(series, fraction, 1.0) * shift_into_exponent(shifted)


@inlined
def times_sigmoid(value: Vec, gate: Vec) -> Vec:
    power = gate * -LOG2_E
    return value / (exp2(where_less(126.0, power, 126.0, power), False) + 1.0)


@inlined
def sum_of_squares(source: Pointer, size: int) -> np.float32:
    sums = splat_panel(0.0)
    for i in range(0, size, PANEL):
        x = load_panel(source, i, size)
        sums = fma(x, x, sums)
    return total(sums)


@inlined
def rms_norm(source: Pointer, size: int, weight: Pointer, eps: float, target: Pointer) -> None:
    factor = np.float32(1) / np.sqrt(sum_of_squares(source, size) / np.float32(size) + np.float32(eps))
    for i in range(0, size, PANEL):
        store(target, i, size, load_panel(source, i, size) * factor * load_panel(weight, i, size))


@inlined
def copy(source: Pointer, size: int, target: Pointer) -> None:
    for i in range(0, size, LANES):
        store(target, i, size, load(source, i, size))


@inlined
def int16_scale(source: Pointer, size: int) -> np.float32:
    """The finest scale at which products of the row cannot overflow.

    At the usual widths that leaves a third to a thirtieth of bfloat16's rounding error, at the same speed.
    """
    sums = peaks = splat_panel(0.0)
    for i in range(0, size, PANEL):
        x = load_panel(source, i, size)
        sums, peaks = fma(x, x, sums), maximum(peaks, x * x)
    # Rounding adds at most sqrt(size) / 2 to the length. A NaN in the row ends up in the scale.
    length = np.float32(_MAX_LENGTH) - np.sqrt(np.float32(size))
    by_length = total(sums) * (np.float32(1) / (length * length))
    by_peak = largest(peaks) * np.float32(1 / _MAX_ELEMENT**2)
    return np.sqrt((by_peak if by_peak > by_length else by_length) + np.float32(1e-36))


@inlined
def round_row(source: Pointer, size: int, target: Pointer) -> np.float32:
    """Store a row as an operand, and return the scale that restores it."""
    if not is_integer(target):
        copy(source, size, target)
        return np.float32(1)
    scale = int16_scale(source, size)
    inverse = np.float32(1) / scale
    for i in range(0, size, PANEL):
        store(target, i, size, load_panel(source, i, size) * inverse)
    return scale


@inlined
def share(count: int, thread: int, threads: int) -> range:
    """This thread's part of range(count)."""
    return range(count * np.int64(thread) // threads, count * (np.int64(thread) + 1) // threads)


class Operand(NamedTuple):
    """Rows that are ready for a product: each stands for `values[i] * scales[i]`."""

    values: Array
    scales: Array
    terms: Array  # what an integer product adds to each of the row's sums (see tile.py)
    exact: Array  # for int8, the row's part along each exact direction (see formats.py)


@helper
def set_row(source: Pointer, operand: Operand, i: int) -> None:
    size, target = operand.values.shape[1], row(operand.values, i)
    row(operand.scales, i)[0] = round_row(source, size, target)
    if folds(target):
        row(operand.terms, i)[0] = cross_term(target, size)


@helper
def _norm_row(source: Pointer, weight: Pointer, eps: float, spare: Pointer, out: Operand, i: int) -> None:
    rms_norm(source, out.values.shape[1], weight, eps, spare)
    set_row(spare, out, i)


@kernel
def norm_rows(x: Array, weight: Array, eps: float, out: Operand, spare: Array) -> None:
    """out = the RMS norm of each row. `spare` has a row for each thread."""
    for thread in prange(len(spare)):
        for i in share(len(x), thread, len(spare)):
            _norm_row(row(x, i), row(weight, 0), eps, row(spare, thread), out, i)


@kernel
def round_rows(source: Array, out: Operand) -> None:
    for i in prange(len(source)):
        set_row(row(source, i), out, np.int64(i))


@helper
def _dot(a: Pointer, b: Pointer, size: int) -> np.float32:
    even, odd = splat(0.0), splat(0.0)
    for i in range(0, size, 2 * LANES):
        even = fma(load(a, i, size), load(b, i, size), even)
        odd = fma(load(a, i + LANES, size), load(b, i + LANES, size), odd)
    return total(even + odd)


@kernel
def head(hidden: Array, table: Array, tokens: Array, out: Array) -> None:
    """out[i, j] = hidden[i] . table[tokens[j]], straight from the checkpoint's own table."""
    for j in prange(len(tokens)):
        for i in range(len(hidden)):
            out[i, j] = _dot(row(hidden, i), row(table, tokens[j]), hidden.shape[1])
