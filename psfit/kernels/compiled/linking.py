"""Compiling a `compiled` function with all that it calls, as one C function.

Numba would optimise and assemble each callee again for every caller above it, which took four
times as long. Here annotations give the signatures, and all functions go into one module.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core import (
    compiler,
    compiler_machinery,
    cpu,
    registry,
    typed_passes,
    types,
    untyped_passes,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import signature, templates
from numba.extending import lower_builtin

from psfit.kernels import records
from psfit.kernels.compiled.cache import KernelCache
from psfit.kernels.compiled.jit import OPTIONS
from psfit.kernels.compiled.records import numba_type

_WORD = ir.IntType(64)
# Machine code lives as long as its library.
_LIBRARIES: list[Any] = []


@global_compiler_lock
def address_of(function: Callable[[Any], int]) -> int:
    """Of ``int64 f(int64 record)``, which gives the function's result, or 1 if it raises."""
    name, stored = f"{function.__module__}.{function.__name__}", KernelCache(function)
    codegen = registry.cpu_target.target_context.codegen()
    if (state := stored.read((), codegen)) is not None:
        library = codegen.unserialize_library(state)
    else:
        library = _Module(function, name).library
        stored.write((), codegen, library.serialize_using_object_code())
    _LIBRARIES.append(library)
    return library.get_pointer_to_function(name)


class _Pipeline(compiler.CompilerBase):
    """Numba's passes, less those for arrays, closures and counted references."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler_machinery.PassManager("records")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            typed_passes.NopythonTypeInference,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(each)
        manager.finalize()
        return [manager]


class _Module:
    """One entry point and its callees."""

    #: The one being compiled, under Numba's lock.
    current: "_Module"

    def __init__(self, entry: Callable[[Any], int], name: str) -> None:
        for function in records.COMPILED:
            _register(function)
        self._target = target = registry.cpu_target.target_context
        target.refresh()
        self._typing = _remembering(registry.cpu_target.typing_context)
        self.library = library = target.codegen().create_library(name)
        library.enable_object_caching()
        library._optimize_functions = lambda module: None
        library._optimize_final_module = lambda: self._optimise()
        self._descriptors: dict[Any, Any] = {}
        _Module.current = self
        self._add_entry(self.descriptor(entry), name)
        library.finalize()

    def descriptor(self, function: Callable[..., Any]) -> Any:
        """Compile a function into the module, once."""
        if function not in self._descriptors:
            flags, own = compiler.Flags(), _signature(function)
            flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
            flags.error_model, flags.fastmath = "numpy", cpu.FastMathOptions(OPTIONS["fastmath"])
            arguments: Any = function, own.args, own.return_type, flags, {}, self.library
            self._descriptors[function] = compiler.compile_extra(
                self._typing, self._target, *arguments, pipeline_class=_Pipeline
            ).fndesc
        return self._descriptors[function]

    def _add_entry(self, descriptor: Any, name: str) -> None:
        module = self.library.create_ir_module(name)
        entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD]), name)
        builder = ir.IRBuilder(entry.append_basic_block())
        record = builder.inttoptr(entry.args[0], _WORD.as_pointer())
        own = signature(types.int64, *descriptor.argtypes)
        status, result = self._target.call_internal_no_propagate(builder, descriptor, own, [record])
        builder.ret(builder.select(status.is_error, _WORD(1), result))
        self.library.add_ir_module(module)

    def _optimise(self) -> None:
        module = self.library._final_module
        for function, descriptor in self._descriptors.items():
            code = module.get_function(descriptor.mangled_name)
            code.linkage = binding.Linkage.internal
            code.add_function_attribute("noinline" if records.COMPILED[function] else "optsize")
        manager, builder = self.library.codegen._module_pass_manager()
        manager.run(module, builder)


def _remembering(typing: Any) -> Any:
    """The typing context, but that it resolves each kind of call once."""
    twin = copy.copy(typing)
    resolve = cache(lambda f, args: typing.resolve_function_type(f, args, {}))
    twin.resolve_function_type = lambda function, args, kws: resolve(function, tuple(args))
    return twin


def _signature(function: Callable[..., Any]) -> Any:
    *parameters, result = map(numba_type, inspect.get_annotations(function).values())
    return signature(result, *parameters)


@cache
def _register(function: Callable[..., Any]) -> None:
    own = _signature(function)
    typing = type("Typing", (templates.ConcreteTemplate,), {"key": function, "cases": [own]})
    templates.infer_global(function)(typing)

    @lower_builtin(function, *own.args)
    def call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.call_internal(builder, _Module.current.descriptor(function), own, arguments)
