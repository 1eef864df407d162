"""What kernels need that numba's public names do not offer. These can be called only from compiled code."""

from typing import Any

from llvmlite import ir
from numba import carray, types  # type: ignore[attr-defined]
from numba.extending import intrinsic

_READ, _SECOND_LEVEL, _DATA = 0, 2, 1


def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address_type = context.get_value_type(types.voidptr)
        hint_type = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address_type, hint_type, hint_type, hint_type])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address_type], kind)
        hints = map(hint_type, (_READ, _SECOND_LEVEL, _DATA))
        builder.call(function, [builder.inttoptr(arguments[0], address_type), *hints])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def _trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.uint64(types.uint64), generate


def _choosing(comparison: str) -> Any:
    def choose(typing_context: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            is_first = builder.fcmp_ordered(comparison, *arguments, flags=("nnan", "nsz"))
            return builder.select(is_first, *arguments, flags=("nnan", "nsz"))

        return types.float64(types.float64, types.float64), generate

    return intrinsic(choose)


# Of two floats that are not NaN. Unlike min and max, these let a loop handle several values at once.
least_of: Any = _choosing("<")
most_of: Any = _choosing(">")
pointer: Any = intrinsic(_pointer)
trailing_zeros: Any = intrinsic(_trailing_zeros)
prefetch: Any = intrinsic(_prefetch)  # a hint, so any address will do
array_at: Any = carray  # of a pointer, a length and a type
