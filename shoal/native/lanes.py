"""Steps on sixteen neighbouring values at once, for compiled code.

A user has a few rows, and the processor cannot guess how many. A loop over them costs a wrong guess for each user,
which is more than the work. These steps take a fixed number of lanes and ignore the spare ones, so they need no guess.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils as untyped_helpers
from numba.extending import intrinsic

LANES = 16
cgutils: Any = untyped_helpers
_LONG, _DOUBLE = ir.IntType(64), ir.DoubleType()


def _repeated(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, _LONG(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _clamped(builder: Any, value: Any, low: int, high: int) -> Any:
    value = builder.select(builder.icmp_signed("<", value, _LONG(low)), _LONG(low), value)
    return builder.select(builder.icmp_signed(">", value, _LONG(high)), _LONG(high), value)


def _load(context: Any, builder: Any, kind: Any, value: Any, at: Any) -> Any:
    """Loads the lanes from `at` on. The last few values of an array are copied first, so nothing past it is read."""
    array = context.make_array(kind)(context, builder, value)
    vector = ir.VectorType(array.data.type.pointee, LANES)
    start, remaining = builder.gep(array.data, [at]), builder.sub(array.nitems, at)
    is_short = builder.icmp_signed("<", remaining, _LONG(LANES))
    spare = builder.bitcast(cgutils.alloca_once(builder, vector), start.type)
    with builder.if_then(is_short, likely=False):
        cgutils.raw_memcpy(builder, spare, start, remaining, array.itemsize)
    return builder.load(builder.bitcast(builder.select(is_short, spare, start), vector.as_pointer()), align=1)


def _is_used(builder: Any, count: Any, bits: int) -> Any:
    """Marks the first `count` lanes. Comparing at the values' own width spares the processor a conversion."""
    lane = ir.IntType(bits)
    count = _clamped(builder, count, 0, LANES)
    numbers = ir.Constant(ir.VectorType(lane, LANES), list(range(LANES)))
    return builder.icmp_signed("<", numbers, _repeated(builder, count if bits == 64 else builder.trunc(count, lane)))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def _sum_lanes(typing_context: Any, values: Any, at: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = values.dtype.bitwidth
        lanes = _load(context, builder, values, arguments[0], arguments[1])
        lanes = builder.select(_is_used(builder, arguments[2], bits), lanes, ir.Constant(lanes.type, None))
        if bits <= 16:
            wider = ir.IntType(2 * bits)
            lanes = builder.sext(lanes, ir.VectorType(wider, LANES))
            return builder.sitofp(_call(builder, f"llvm.vector.reduce.add.v{LANES}{wider}", wider, lanes), _DOUBLE)
        if isinstance(values.dtype, types.Integer):
            lanes = builder.sitofp(lanes, ir.VectorType(_DOUBLE, LANES))
        name = f"llvm.vector.reduce.fadd.v{LANES}f64"
        return _call(builder, name, _DOUBLE, _DOUBLE(-0.0), lanes, fastmath=("reassoc",))

    return types.float64(values, types.int64, types.int64), generate


def _count_lanes_below(typing_context: Any, values: Any, at: Any, count: Any, bound: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, flags = values.dtype.bitwidth, ir.IntType(LANES)
        lanes, limit = _load(context, builder, values, arguments[0], arguments[1]), arguments[3]
        if bits < 64:
            limit = builder.trunc(_clamped(builder, limit, values.dtype.minval, values.dtype.maxval), ir.IntType(bits))
        is_below = builder.bitcast(builder.icmp_signed("<", lanes, _repeated(builder, limit)), flags)
        is_used = builder.sub(builder.shl(_LONG(1), _clamped(builder, arguments[2], 0, LANES)), _LONG(1))
        return builder.ctpop(builder.and_(builder.zext(is_below, _LONG), is_used))

    return types.int64(values, types.int64, types.int64, types.int64), generate


def _copy_lanes(typing_context: Any, values: Any, at: Any, into: Any, to: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _load(context, builder, values, arguments[0], arguments[1])
        place = builder.gep(context.make_array(into)(context, builder, arguments[2]).data, [arguments[3]])
        builder.store(lanes, builder.bitcast(place, lanes.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(values, types.int64, into, types.int64), generate


# (values, at, count): the sum of up to LANES signed integers or 64-bit floats.
sum_lanes: Any = intrinsic(_sum_lanes)
# (values, at, count, bound): how many of up to LANES integers are less. None may be the greatest of its type.
count_lanes_below: Any = intrinsic(_count_lanes_below)
# (values, at, into, to): always writes LANES values, so `into` needs that much room.
copy_lanes: Any = intrinsic(_copy_lanes)
