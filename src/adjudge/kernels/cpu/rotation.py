"""Rows as int8 operands: normed, relieved of a few directions, rotated and rounded in one pass.

Weights go through the same steps as activations (see `Rotated` in formats.py). Each row has its own scale, so its
result does not depend on any other row.
"""

from typing import Any

import numpy as np
from numba import prange
from numba.extending import intrinsic

from adjudge.kernels.cpu import vector as v
from adjudge.kernels.cpu.rows import Array, Operand, Pointer, share, sum_of_squares
from adjudge.kernels.cpu.target import LANES, helper, inlined, kernel
from adjudge.kernels.cpu.vector import F32, I32, Value, fma, largest, load, maximum, row, splat, store, total
from adjudge.kernels.formats import EXACT_DIRECTIONS, MAX_ROTATION, ROTATION_UNIT

assert EXACT_DIRECTIONS == 4  # `_rotate_row` keeps a sum for each in a register

load_unit = v.loader(ROTATION_UNIT)


@intrinsic
def _hadamard(_: Any, unit: Value) -> Any:
    """Sylvester's Hadamard transform of one vector, unscaled."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        x, lanes = args[0], range(unit.lanes)
        for stride in (1 << bit for bit in range(unit.lanes.bit_length() - 1)):
            partner = builder.shuffle_vector(x, x, v.constant(I32, unit.lanes, [i ^ stride for i in lanes]))
            signs = v.constant(F32, unit.lanes, [-1.0 if i & stride else 1.0 for i in lanes])
            x = v.emit_fma(builder, x, signs, partner)
        return x

    return unit(unit), generate


@inlined
def _butterflies(x: Pointer, width: int, stride: int) -> None:
    for start in range(0, width, 2 * stride):
        for i in range(start, start + stride, ROTATION_UNIT):
            a, b = load_unit(x, i, None), load_unit(x, i + stride, None)
            store(x, i, None, a + b)
            store(x, i + stride, None, a - b)


@helper
def _rotate_row(
    source: Pointer, size: int, norm: Array, eps: float, basis: Array, x: Pointer, out: Operand, i: int
) -> None:
    width = out.values.shape[1]
    u0, u1, u2, u3 = row(basis, 0), row(basis, 1), row(basis, 2), row(basis, 3)
    # Every step is linear, so the norm's factor goes into the scales at the end.
    gain = np.float32(1)
    if len(norm):
        gain /= np.sqrt(sum_of_squares(source, size) / np.float32(size) + np.float32(eps))

    s0 = s1 = s2 = s3 = splat(0.0)
    for j in range(0, width, LANES):
        value = load(source, j, size)
        if len(norm):
            value = value * load(row(norm, 0), j, size)
        store(x, j, None, value)
        s0, s1 = fma(value, load(u0, j, None), s0), fma(value, load(u1, j, None), s1)
        s2, s3 = fma(value, load(u2, j, None), s2), fma(value, load(u3, j, None), s3)
    c0, c1, c2, c3 = total(s0), total(s1), total(s2), total(s3)
    exact = row(out.exact, i)
    exact[0], exact[1], exact[2], exact[3] = c0 * gain, c1 * gain, c2 * gain, c3 * gain

    for j in range(0, width, ROTATION_UNIT):
        rest = fma(load_unit(u1, j, None), -c1, fma(load_unit(u0, j, None), -c0, load_unit(x, j, None)))
        store(x, j, None, _hadamard(fma(load_unit(u3, j, None), -c3, fma(load_unit(u2, j, None), -c2, rest))))
    run = ROTATION_UNIT
    while run < MAX_ROTATION and width % (2 * run) == 0:
        _butterflies(x, width, run)
        run *= 2

    peaks = load_unit(x, 0, None) * 0.0
    for j in range(0, width, ROTATION_UNIT):
        unit = load_unit(x, j, None)
        peaks = maximum(peaks, unit * unit)
    step = np.sqrt(largest(peaks) + np.float32(1e-36)) / np.float32(127)
    row(out.scales, i)[0] = step * gain / np.sqrt(np.float32(run))
    inverse = np.float32(1) / step
    for j in range(0, width, LANES):
        store(row(out.values, i), j, None, load(x, j, None) * inverse)


@kernel
def rotate_rows(source: Array, norm: Array, eps: float, basis: Array, out: Operand, spare: Array) -> None:
    """`basis` is padded with zeros to the width of `out`, and `spare` has a row for each thread."""
    for thread in prange(len(spare)):
        for i in share(len(source), thread, len(spare)):
            _rotate_row(row(source, i), source.shape[1], norm, eps, basis, row(spare, thread), out, i)
