"""Compile a kernel to the machine code that `kernels` loads. The only module that imports numba."""

import importlib
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

from bridge.compiled import instructions
from bridge.compiled.kernels import ENTRY, HELPERS, IS_CHECKED, OUT_OF_BOUNDS, target_machine

# Without numba's runtime and Python's errors, the code calls nothing outside itself.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "boundscheck": IS_CHECKED}
_INLINE: dict[str, Any] = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_WORDS = types.CPointer(types.int64)


def compile_kernel(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """An object file whose ENTRY calls `function` with arguments of the same types as `args`."""
    while HELPERS:
        register_jitable(**_INLINE)(HELPERS.pop())
    compiled, argument_types = numba.njit(**_INLINE)(function), _type_of(args)
    compiled.compile(tuple(argument_types))
    (inner,) = compiled.overloads.values()

    def call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        context.add_linking_libs([inner.library])
        values = cgutils.unpack_tuple(builder, _read(context, builder, argument_types, _words(builder, arguments[0])))
        status, result = context.call_internal_no_propagate(builder, inner.fndesc, inner.signature, values)
        with builder.if_else(status.is_error) as (has_failed, has_returned):
            with has_failed:
                builder.store(cgutils.intp_t(OUT_OF_BOUNDS), arguments[0])
            with has_returned:
                _write(context, builder, inner.signature.return_type, result, _words(builder, arguments[0]))
        return context.get_dummy_value()

    call_with: Any = intrinsic(lambda _, words: (types.void(_WORDS), call))
    entry = numba.cfunc(types.void(_WORDS), **_OPTIONS)(lambda words: call_with(words))
    module = binding.parse_assembly(entry.inspect_llvm())
    module.get_function(entry.native_name).name = ENTRY
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY and not symbol.is_declaration:
            symbol.linkage = "internal"
    machine, passes = target_machine(), binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    if outside := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise TypeError(f"{function.__name__} needs {', '.join(outside)}, which a job will not have loaded")
    return bytes(machine.emit_object(module))


def _type_of(value: Any) -> Any:
    """The numba type of an argument. As in `kernels`, read-only and writable arrays have the same one."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in value], type(value))
    kind = numba.typeof(value)
    return types.Array(kind.dtype, kind.ndim, "C") if isinstance(kind, types.Array) else kind


def _words(builder: Any, pointer: Any) -> Iterator[Any]:
    return (builder.gep(pointer, [cgutils.intp_t(index)]) for index in itertools.count())


def _read(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    """The value of a `kind` that the next words stand for."""
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_read(context, builder, item, words) for item in kind])
    if kind == types.none:
        return context.get_dummy_value()
    word = builder.load(next(words))
    if isinstance(kind, types.Float):
        return context.cast(builder, builder.bitcast(word, ir.DoubleType()), types.float64, kind)
    if not isinstance(kind, types.Array):
        return context.cast(builder, word, types.int64, kind)
    # In numpy's C interface, an array object's header is followed by its data, its rank and a pointer to its shape.
    fields = builder.inttoptr(builder.add(word, cgutils.intp_t(object.__basicsize__)), cgutils.intp_t.as_pointer())
    word, _, sizes = map(builder.load, itertools.islice(_words(builder, fields), 3))
    shape = list(map(builder.load, itertools.islice(_words(builder, builder.inttoptr(sizes, fields.type)), kind.ndim)))
    array = context.make_array(kind)(context, builder)
    size = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = list(itertools.accumulate(shape[:0:-1], builder.mul, initial=size))[::-1]
    data = builder.inttoptr(word, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


def _write(context: Any, builder: Any, kind: Any, value: Any, words: Iterator[Any]) -> Any:
    is_tuple = isinstance(kind, types.BaseTuple)
    results = list(zip(cgutils.unpack_tuple(builder, value), kind, strict=True)) if is_tuple else [(value, kind)]
    integers = [context.cast(builder, *result, types.int64) for result in results if result[1] != types.none]
    for integer in (cgutils.intp_t(len(integers)), *integers):
        builder.store(integer, next(words))
    return context.get_dummy_value()


def _instruction(function: Any, result: Callable[..., Any], *kinds: Any) -> Callable[[Any], Any]:
    """Have compiled code do what the decorated generator emits, in place of calling `function`."""
    type_callable(function)(lambda _: result)
    return cast(Callable[[Any], Any], lower_builtin(function, *kinds))


@_instruction(instructions.prefetch, lambda array, index: types.void(array, types.int64), types.Array, types.int64)
def _prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    for_reading, every_level, is_data = map(cgutils.int32_t, (0, 3, 1))
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    builder.call(function, [address, for_reading, every_level, is_data])
    return context.get_dummy_value()


@_instruction(instructions.minimum, lambda a, b: a(a, a), types.Float, types.Float)
def _minimum(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
    kind = arguments[0].type
    function = builder.module.declare_intrinsic("llvm.minnum", [kind], ir.FunctionType(kind, [kind, kind]))
    return builder.call(function, arguments, fastmath=("nnan", "nsz"))


@_instruction(instructions.trailing_zeros, lambda word: types.int64, types.uint64)
def _trailing_zeros(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
    return builder.cttz(arguments[0], cgutils.false_bit)


if __name__ == "__main__":  # for `kernels`, which sends a kernel's name and arguments
    _module, _name, _args = pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(compile_kernel(getattr(importlib.import_module(_module), _name).__wrapped__, _args))
