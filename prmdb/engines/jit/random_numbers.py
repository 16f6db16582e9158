"""Uniform draws from a NumPy generator in compiled code. Numba's own `Generator` type is slower to compile and pass."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic


class RandomSource(NamedTuple):
    """The addresses of a bit generator's `next_double` function and of its state. They are valid while it exists."""

    next_double: int
    state: int


def get_random_source(generator: np.random.Generator) -> RandomSource:
    interface: Any = generator.bit_generator.ctypes
    return RandomSource(ctypes.c_void_p.from_buffer(interface.next_double).value or 0, interface.state_address)


@intrinsic
def draw_uniform(typing: Any, source: Any) -> Any:
    """Return what `Generator.random` would, from the `RandomSource` of a `Struct`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function, state = (
            context.get_getattr(source, field)(context, builder, source, arguments[0], field)
            for field in RandomSource._fields
        )
        state_type = ir.IntType(8).as_pointer()
        function = builder.inttoptr(function, ir.FunctionType(ir.DoubleType(), [state_type]).as_pointer())
        return builder.call(function, [builder.inttoptr(state, state_type)])

    return types.float64(source), generate_code
