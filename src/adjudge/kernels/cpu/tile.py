"""The register tile under every product: c (+)= a times b, for a few rows and up to PANEL columns.

Each step takes one 32-bit word of each row of `a`, which is one float32 or a pair of bfloat16 or int16, and one row of
the panel `b`, whose columns hold pairs likewise. Every sum runs through the steps in order, whatever the tile's shape,
so a row's result never depends on its neighbours.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adjudge.kernels.cpu import vector as v
from adjudge.kernels.cpu.target import LANES, PANEL, WIDTH
from adjudge.kernels.cpu.vector import F32, I32, I64, Value

ROWS = 6  # of a weight product: 6 * WIDTH sums leave just enough registers for the operands
ATTENTION_ROWS = 4  # divides every usual head size


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _multiply_add(builder: Any, dtype: Any, sums: Value, a: Value, b: Value) -> Value:
    if dtype == types.float32:
        return v.emit_fma(builder, a, b, sums)
    if dtype == types.int16:
        return v.call(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, a, b)
    pairs = ir.VectorType(_BFLOAT, 2 * LANES)
    return v.call(
        builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *(builder.bitcast(x, pairs) for x in (a, b))
    )


def _emit(
    builder: Any, rows: int, width: int, dtypes: tuple[Any, Any], prefetching: bool, args: Sequence[Value]
) -> None:
    a, a_row, a_step, b, steps, c, resume, ahead, ahead_step = args
    a_dtype, b_dtype = dtypes
    paired = a_dtype != types.float32
    sum_type = ir.VectorType(I32 if a_dtype == types.int16 else F32, LANES)
    column_bytes = 4 if paired else v.item_size(b_dtype)

    places = {(i, j): v.offset(builder, c, I64(4 * (i * PANEL + j * LANES))) for i in range(rows) for j in range(width)}
    sums = {key: cgutils.alloca_once(builder, sum_type) for key in places}
    for variable in sums.values():
        builder.store(ir.Constant(sum_type, None), variable)
    with builder.if_then(resume):
        for key, place in places.items():
            builder.store(v.read(builder, place, sum_type), sums[key])

    with cgutils.for_range(builder, steps) as loop:
        if prefetching:
            v.emit_prefetch(builder, v.offset(builder, ahead, builder.mul(loop.index, ahead_step)))
        b_row = v.offset(builder, b, builder.mul(loop.index, I64(PANEL * column_bytes)))
        columns = []
        for j in range(width):
            place = v.offset(builder, b_row, I64(j * LANES * column_bytes))
            raw = v.read(builder, place, ir.VectorType(I32 if paired else v.stored_type(b_dtype), LANES))
            columns.append(raw if paired else v.widen(builder, raw, b_dtype))
        for i in range(rows):
            index = builder.add(builder.mul(a_row, I64(i)), builder.mul(a_step, loop.index))
            word = v.read(builder, v.offset(builder, a, builder.mul(index, I64(4))), I32 if paired else F32)
            spread = v.broadcast(builder, word, LANES)
            for j, column in enumerate(columns):
                builder.store(_multiply_add(builder, a_dtype, builder.load(sums[i, j]), spread, column), sums[i, j])

    for key, place in places.items():
        v.write(builder, place, builder.load(sums[key]))


def _tile_of(shapes: Sequence[tuple[int, int]]) -> Any:
    @intrinsic
    def tile(
        _: Any,
        size: Value,  # picks shapes[size - 1]
        a: Value,
        a_row: Value,  # words from one row of `a` to the next
        a_step: Value,  # words from one step to the next
        b: Value,
        steps: Value,
        c: Value,  # rows of PANEL sums: int32 for int16 operands, otherwise float32
        resume: Value,  # whether the sums start from `c`
        ahead: Value,  # memory to prefetch meanwhile, or None
        ahead_step: Value,  # bytes of it per step
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            for number, (rows, width) in enumerate(shapes, 1):
                with builder.if_then(builder.icmp_signed("==", args[0], I64(number))):
                    _emit(builder, rows, width, (a.dtype, b.dtype), ahead != types.none, args[1:])

        n = types.int64
        return types.none(n, a, n, n, b, n, c, types.boolean, ahead, n), generate

    return tile


tile_of_rows = _tile_of([(rows, WIDTH) for rows in range(1, ROWS + 1)])
tile_of_vectors = _tile_of([(ATTENTION_ROWS, width) for width in range(1, WIDTH + 1)])
