"""Vectors and pointers for Numba, as portable LLVM code.

Arithmetic is on float32 vectors; a scalar operand is broadcast. Memory holds float32, or one of these, which `load`
widens and `store` rounds: uint16 for bfloat16, int16, int8, uint8 for int8 plus 128 (store only), int32 (load only)
and HALF for float16 (load only).

Numba calls each intrinsic with the types of its arguments, and the inner function with their LLVM values.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from adjudge.kernels.cpu.target import LANES, PANEL

HALF = np.dtype([("bits", np.uint16)])  # Numba has no float16 arrays

F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {types.float32: F32, types.uint16: I16, types.int16: I16, types.int32: I32, types.int8: I8, types.uint8: I8}

Value = Any  # a Numba type or an LLVM value


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.lanes))


def call(builder: Any, name: str, result: Any, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def constant(element: Any, lanes: int, value: Any) -> Value:
    return ir.Constant(ir.VectorType(element, lanes), value if isinstance(value, list) else [value] * lanes)


def broadcast(builder: Any, scalar: Value, lanes: int) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, constant(I32, lanes, 0))


def read(builder: Any, pointer: Value, kind: Any) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def write(builder: Any, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def offset(builder: Any, pointer: Value, size: Value) -> Value:
    """`pointer` moved by `size` bytes."""
    moved = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [size], source_etype=I8)
    return builder.bitcast(moved, pointer.type)


def stored_type(dtype: Any) -> Any:
    return _STORED.get(dtype, ir.HalfType())


def item_size(dtype: Any) -> int:
    return dtype.size if isinstance(dtype, types.Record) else dtype.bitwidth // 8


def widen(builder: Any, raw: Value, dtype: Any) -> Value:
    lanes = raw.type.count
    floats = ir.VectorType(F32, lanes)
    if dtype == types.uint16:
        return builder.bitcast(
            builder.shl(builder.zext(raw, ir.VectorType(I32, lanes)), constant(I32, lanes, 16)), floats
        )
    if dtype in (types.int8, types.int16, types.int32):
        return builder.sitofp(raw, floats)
    return raw if dtype == types.float32 else builder.fpext(raw, floats)


def _bfloat_in_upper_half(builder: Any, vector: Value) -> Value:
    lanes = vector.type.count
    return builder.add(builder.bitcast(vector, ir.VectorType(I32, lanes)), constant(I32, lanes, 0x8000))


def _narrow(builder: Any, vector: Value, dtype: Any) -> Value:
    lanes = vector.type.count
    if dtype == types.float32:
        return vector
    if dtype == types.uint16:
        words = builder.lshr(_bfloat_in_upper_half(builder, vector), constant(I32, lanes, 16))
    else:  # adding 1.5 * 2**23 leaves the nearest integer in the low bits
        rounder = constant(F32, lanes, 1.5 * 2**23 + (128 if dtype == types.uint8 else 0))
        words = builder.bitcast(builder.fadd(vector, rounder), ir.VectorType(I32, lanes))
    return builder.trunc(words, ir.VectorType(stored_type(dtype), lanes))


def masked(builder: Any, action: str, kind: Any, count: Value) -> tuple[str, Value]:
    """The name of LLVM's masked load or store, and the mask of the first `count` lanes."""
    limit = broadcast(builder, builder.trunc(count, I32), kind.count)
    mask = builder.icmp_signed("<", constant(I32, kind.count, list(range(kind.count))), limit)
    return f"llvm.masked.{action}.v{kind.count}{kind.element.intrinsic_name}.p0", mask


def loader(lanes: int) -> Any:
    @intrinsic
    def load(_: Any, pointer: Value, index: Value, end: Value) -> Any:
        """pointer[index:index + lanes], with zeros from `end` on. An `end` of None means that all lanes exist."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            kind = ir.VectorType(stored_type(pointer.dtype), lanes)
            address = offset(builder, args[0], builder.mul(args[1], I64(item_size(pointer.dtype))))
            if end == types.none:
                return widen(builder, read(builder, address, kind), pointer.dtype)
            count, result = builder.sub(args[2], args[1]), cgutils.alloca_once(builder, kind)
            with builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, part):
                with whole:
                    builder.store(read(builder, address, kind), result)
                with part:
                    name, mask = masked(builder, "load", kind, count)
                    source = builder.bitcast(address, kind.as_pointer())
                    builder.store(call(builder, name, kind, source, I32(1), mask, ir.Constant(kind, None)), result)
            return widen(builder, builder.load(result), pointer.dtype)

        return Vector(lanes)(pointer, types.int64, end if end == types.none else types.int64), generate

    return load


load, load_panel = loader(LANES), loader(PANEL)


@intrinsic
def store(_: Any, pointer: Value, index: Value, end: Value, vector: Value) -> Any:
    """pointer[index:index + lanes] = vector, stopping at `end` unless that is None."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        raw = _narrow(builder, args[3], pointer.dtype)
        address = offset(builder, args[0], builder.mul(args[1], I64(item_size(pointer.dtype))))
        if end == types.none:
            write(builder, address, raw)
            return
        count = builder.sub(args[2], args[1])
        with builder.if_else(builder.icmp_signed(">=", count, I64(vector.lanes)), likely=True) as (whole, part):
            with whole:
                write(builder, address, raw)
            with part:
                name, mask = masked(builder, "store", raw.type, count)
                call(builder, name, ir.VoidType(), raw, builder.bitcast(address, raw.type.as_pointer()), I32(1), mask)

    return types.none(pointer, types.int64, end if end == types.none else types.int64, vector), generate


@intrinsic
def store_pair(_: Any, pointer: Value, column: Value, width: Value, first: Value, second: Value) -> Any:
    """Store into two rows of `width` columns as a tile reads them: interleaved for bfloat16, in turn for float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = offset(builder, args[0], builder.mul(args[1], I64(4)))
        if pointer.dtype == types.float32:
            write(builder, address, args[3])
            write(builder, offset(builder, address, builder.mul(args[2], I64(4))), args[4])
            return
        low = builder.lshr(_bfloat_in_upper_half(builder, args[3]), constant(I32, first.lanes, 16))
        high = builder.and_(_bfloat_in_upper_half(builder, args[4]), constant(I32, first.lanes, -0x10000))
        write(builder, address, builder.or_(low, high))

    return types.none(pointer, types.int64, types.int64, first, second), generate


@intrinsic
def row(_: Any, array: Value, index: Value) -> Any:
    """A pointer to array[index]. The caller of the kernel keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        parts = context.make_array(array)(context, builder, args[0])
        return offset(builder, parts.data, builder.mul(args[1], builder.extract_value(parts.strides, 0)))

    return types.CPointer(array.dtype)(array, types.int64), generate


@intrinsic
def at(_: Any, pointer: Value, index: Value) -> Any:
    """A pointer to pointer[index]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return offset(builder, args[0], builder.mul(args[1], I64(item_size(pointer.dtype))))

    return pointer(pointer, types.int64), generate


@intrinsic
def words(_: Any, pointer: Value) -> Any:
    """The same memory as 32-bit words, for moving bits unchanged. Vectors carry them as if they were floats."""
    result = types.CPointer(types.float32)
    return result(pointer), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))


@intrinsic
def per_word(_: Any, memory: Value) -> Any:
    """How many elements of an array or pointer fill 32 bits."""
    return types.int64(memory), lambda *_: I64(4 // item_size(memory.dtype))


@intrinsic
def is_integer(_: Any, memory: Value) -> Any:
    """Whether an array or pointer holds an integer operand, which has a scale."""
    return types.boolean(memory), lambda *_: ir.IntType(1)(memory.dtype in (types.uint8, types.int16))


def emit_prefetch(builder: Any, address: Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, I8.as_pointer()), I32(0), I32(2), I32(1))


@intrinsic
def prefetch(_: Any, pointer: Value) -> Any:
    """Start fetching a cache line. Any address is safe."""
    return types.none(pointer), lambda context, builder, _, args: emit_prefetch(builder, args[0])


@intrinsic
def claim(_: Any, counter: Value) -> Any:
    """counter[0]++, atomically: how threads share out uneven work."""
    return types.int64(counter), lambda context, builder, _, args: builder.atomic_rmw(
        "add", args[0], I64(1), "monotonic"
    )


def _lanewise(emit: Callable[..., Value], *operands: Value, lanes: int = 0) -> Any:
    """Type an operation on vectors and scalars. `emit` gets the builder and vectors."""
    lanes = lanes or next(operand.lanes for operand in operands if isinstance(operand, Vector))
    kinds = [operand if isinstance(operand, Vector) else types.float32 for operand in operands]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return emit(builder, *(broadcast(builder, arg, lanes) if arg.type == F32 else arg for arg in args))

    return Vector(lanes)(*kinds), generate


def emit_fma(builder: Any, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _emit_maximum(builder: Any, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def splat(_: Any, scalar: Value) -> Any:
    return _lanewise(lambda builder, vector: vector, scalar, lanes=LANES)


@intrinsic
def splat_panel(_: Any, scalar: Value) -> Any:
    return _lanewise(lambda builder, vector: vector, scalar, lanes=PANEL)


@intrinsic
def fma(_: Any, a: Value, b: Value, c: Value) -> Any:
    """a * b + c."""
    return _lanewise(emit_fma, a, b, c)


@intrinsic
def maximum(_: Any, a: Value, b: Value) -> Any:
    """The larger; `b` if either is NaN."""
    return _lanewise(_emit_maximum, a, b)


@intrinsic
def where_less(_: Any, a: Value, b: Value, then: Value, otherwise: Value) -> Any:
    return _lanewise(
        lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y), a, b, then, otherwise
    )


@intrinsic
def shift_into_exponent(_: Any, vector: Value) -> Any:
    """The float whose exponent field is the low bits of `vector`."""

    def emit(builder: Any, value: Value) -> Value:
        bits = builder.bitcast(value, ir.VectorType(I32, vector.lanes))
        return builder.bitcast(builder.shl(bits, constant(I32, vector.lanes, 23)), value.type)

    return _lanewise(emit, vector)


def _reducer(combine: Callable[..., Value]) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Value) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            value = args[0]
            while (half := value.type.count // 2) > 0:
                halves = (constant(I32, half, list(range(start, start + half))) for start in (0, half))
                value = combine(builder, *(builder.shuffle_vector(value, value, picks) for picks in halves))
            return builder.extract_element(value, I32(0))

        return types.float32(vector), generate

    return reduce


total, largest = _reducer(lambda builder, a, b: builder.fadd(a, b)), _reducer(_emit_maximum)


def _define(python: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Value, b: Value) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), a, b)

    @overload(python, jit_options={"forceinline": True}, strict=False)
    def typed(a: Value, b: Value) -> Any:
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None


for _python, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define(_python, _instruction)
