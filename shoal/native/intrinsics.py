"""What kernels need of raw memory that numba does not offer. These can be called only from compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import carray

_READ, _SECOND_LEVEL, _DATA = 0, 2, 1


def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        hints = map(cgutils.int32_t, (_READ, _SECOND_LEVEL, _DATA))
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), *hints])
        return context.get_dummy_value()

    return types.void(types.int64), generate


pointer: Any = intrinsic(_pointer)
prefetch: Any = intrinsic(_prefetch)  # a hint, so any address will do
array_at: Any = carray  # of a pointer, a length and a type
