"""The intrinsics that work on integers and bits: for unpacking weights, and for integer products."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adjudge.kernels.cpu import vector as v
from adjudge.kernels.cpu.target import LANES
from adjudge.kernels.cpu.vector import F32, I8, I16, I32, I64, Value, Vector

WORDS, HALVES = ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)


def emit_dot_pairs(builder: Any, a: Value, b: Value) -> Value:
    """For each word, the dot product of its two int16. LLVM finds the processor's instruction for this."""
    wide = ir.VectorType(I32, 2 * LANES)
    terms = builder.mul(*(builder.sext(builder.bitcast(x, HALVES), wide) for x in (a, b)))
    picks = (v.constant(I32, LANES, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(*(builder.shuffle_vector(terms, terms, pick) for pick in picks))


@intrinsic
def cross_term(_: Any, pointer: Value, size: Value) -> Any:
    """For a row of int16, the sum of a0 . a1 over its pairs of words (see tile.py), modulo 2**32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        sums = cgutils.alloca_once_value(builder, v.constant(I32, LANES, 0))
        with cgutils.for_range_slice(builder, I64(0), args[1], I64(2 * LANES)) as (index, _):
            name, mask = v.masked(builder, "load", HALVES, builder.sub(args[1], index))
            source = builder.bitcast(v.offset(builder, args[0], builder.mul(index, I64(2))), HALVES.as_pointer())
            x = v.call(builder, name, HALVES, source, I32(1), mask, ir.Constant(HALVES, None))
            later = builder.lshr(builder.bitcast(x, ir.VectorType(I64, LANES // 2)), v.constant(I64, LANES // 2, 32))
            builder.store(builder.add(builder.load(sums), emit_dot_pairs(builder, x, later)), sums)
        return v.call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, builder.load(sums))

    return types.int32(pointer, types.int64), generate


@intrinsic
def store_negated_sum(_: Any, target: Value, source: Value, addend: Value) -> Any:
    """target[:LANES] = -(source[:LANES] + addend), in int32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        terms = v.read(builder, args[1], WORDS)
        v.write(builder, args[0], builder.sub(v.broadcast(builder, builder.neg(args[2]), LANES), terms))

    return types.none(target, source, types.int32), generate


@intrinsic
def bytes_at(_: Any, address: Value) -> Any:
    """A pointer to the bytes at an address."""
    return types.CPointer(types.uint8)(types.int64), lambda _, builder, __, args: builder.inttoptr(
        args[0], I8.as_pointer()
    )


@intrinsic
def like(_: Any, pointer: Value, array: Value) -> Any:
    """The same memory, with the element type of `array`."""
    result = types.CPointer(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, array), generate


@intrinsic
def half_at(_: Any, pointer: Value, index: Value) -> Any:
    """The float16 that begins at byte `index`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return builder.fpext(v.read(builder, v.offset(builder, *args), ir.HalfType()), F32)

    return types.float32(pointer, types.int64), generate


def _field(builder: Any, words: Value, shifts: Value, mask: Value) -> Value:
    return builder.sitofp(
        builder.and_(builder.lshr(words, shifts), v.broadcast(builder, mask, LANES)), ir.VectorType(F32, LANES)
    )


@intrinsic
def fields(_: Any, pointer: Value, index: Value, shift: Value, mask: Value) -> Any:
    """(byte >> shift) & mask for the bytes from `index` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        raw = v.read(builder, v.offset(builder, args[0], args[1]), ir.VectorType(I8, LANES))
        return _field(builder, builder.zext(raw, WORDS), v.broadcast(builder, args[2], LANES), args[3])

    return Vector(LANES)(pointer, types.int64, types.int32, types.int32), generate


@intrinsic
def flags(_: Any, pointer: Value, first: Value) -> Any:
    """The bits from bit `first` on of the 32-bit word at `pointer`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        shifts = builder.add(v.broadcast(builder, args[1], LANES), v.constant(I32, LANES, list(range(LANES))))
        return _field(builder, v.broadcast(builder, v.read(builder, args[0], I32), LANES), shifts, I32(1))

    return Vector(LANES)(pointer, types.int32), generate


@intrinsic
def transpose(_: Any, source: Value, source_stride: Value, target: Value, target_stride: Value) -> Any:
    """Transpose LANES by LANES words. Strides are in words."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(pointer: Value, stride: Value, i: int) -> Value:
            return v.offset(builder, pointer, builder.mul(stride, I64(4 * i)))

        half = LANES // 2
        zips = [v.constant(I32, LANES, [first + i // 2 + i % 2 * LANES for i in range(LANES)]) for first in (0, half)]
        lines = [v.read(builder, line(args[0], args[1], i), WORDS) for i in range(LANES)]
        for _ in range(half.bit_length()):
            lines = [builder.shuffle_vector(lines[i], lines[i + half], picks) for i in range(half) for picks in zips]
        for i, value in enumerate(lines):
            v.write(builder, line(args[2], args[3], i), value)

    return types.none(source, types.int64, target, types.int64), generate
