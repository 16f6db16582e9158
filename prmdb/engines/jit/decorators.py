"""Numba JIT decorators for the kernels, and exclusion of compile time from the run's budget."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial, wraps
from typing import Any

from numba import njit, types
from numba.core import compiler, event
from numba.core.codegen import CPUCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable

from prmdb.budget import exclude_from_budget


class _CompilerListener(event.Listener, threading.local):
    """Excludes from the run's budget all that happens under Numba's compiler lock: compiling, and loading the cache.

    Compilation cannot be interrupted and happens once per installation, so charging it would only fail a first run.
    """

    def __init__(self) -> None:
        self._exclusions: list[AbstractContextManager[None]] = []

    def on_start(self, _: event.Event) -> None:
        self._exclusions.append(exclusion := exclude_from_budget())
        exclusion.__enter__()

    def on_end(self, _: event.Event) -> None:
        self._exclusions.pop().__exit__(None, None, None)


event.register("numba:compiler_lock", _CompilerListener())


class _UnoptimizedLibrary(CPUCodeLibrary):
    """The LLVM IR of a subroutine, with the LLVM function `attributes`. It is only linked into its callers.

    Numba's own library optimizes each function together with all that it calls, and generates machine code for them. A
    function at depth n of the call graph would go through LLVM n times.
    """

    def __init__(self, name: str, attributes: tuple[str, ...]) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self._attributes = attributes

    def add_ir_module(self, ir_module: Any) -> None:
        for function in ir_module.functions:
            for attribute in self._attributes if function.blocks else ():
                function.attributes.add(attribute)
        super().add_ir_module(ir_module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _register_subroutine[Function: Callable[..., Any]](function: Function, attributes: tuple[str, ...]) -> Function:
    """Make `function` callable from compiled code, with positional arguments. It must not allocate.

    Unlike `register_jitable`, this compiles `function` once for each signature, whatever the options of its callers.
    It also skips SSA form, so a local variable has one type throughout.
    """

    @cache
    def compile_signature(argument_types: tuple[Any, ...]) -> Any:
        flags, target = compiler.Flags(), cpu_target.target_context
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        # The only rewrite needed is the removal of branches on an argument that is None.
        flags.no_rewrites = types.none not in argument_types
        # Reference counting of the array arguments would slow message passing by more than 50%.
        flags.nrt, flags.error_model, flags.enable_ssa = False, "numpy", False
        library = _UnoptimizedLibrary(function.__name__, attributes)
        return compiler.compile_extra(
            cpu_target.typing_context, target, function, argument_types, None, flags, {}, library
        )

    @wraps(function)
    def infer_signature(*argument_types: Any) -> Any:
        return compile_signature(tuple(map(types.unliteral, argument_types))).signature

    type_callable(function)(lambda _: infer_signature)

    @lower_builtin(function, types.VarArg(types.Any))
    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = compile_signature(signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, arguments)

    return function


def jit_entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. Only these are cached, and only a change to their file recompiles them."""
    dispatcher = njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    # Numba raises if neither the package's directory nor the user's cache directory is writable.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


# `optsize` keeps LLVM from unrolling and vectorizing loops, which is slow to compile and gains nothing on short ones.
jit_subroutine = partial(_register_subroutine, attributes=("optsize",))
jit_inline = partial(_register_subroutine, attributes=("optsize", "alwaysinline"))
# For long loops. Inlining would subject them to the caller's `optsize`.
jit_vectorized = partial(_register_subroutine, attributes=("noinline",))
