"""Call functions that numba has compiled: once for all jobs, into our cache.

Importing numba and loading from its own cache would add half a second and 100 MB to every job. So the cache holds
self-contained machine code, which llvmlite loads and ctypes calls, without the GIL.

Compiled functions allocate nothing, raise nothing and check no index. Their callers own the arrays, and make them
larger when a function reports that they are full. They avoid `:=`, which numba can mistranslate.
"""

import array
import ctypes
import functools
import logging
import struct
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import llvmlite
import numpy as np
from llvmlite import binding

from bridge.cache import cached_code

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

ENTRY = "kaldi_bridge_entry"
"""`void ENTRY(int64 *words)`: it reads the arguments from `words`, and leaves a count and the results there."""
HELPERS: list[Callable[..., Any]] = []

# Numba makes a float of a sum of signed and unsigned 64-bit integers, so compiled code converts them explicitly.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_ROOM_FOR_RESULTS = [0, 0, 0]
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")

_loading = threading.Lock()
_engines: list[Any] = []  # each owns the memory of a function's code


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that compiled code calls."""
    HELPERS.append(function)
    return function


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that Python calls, and that is compiled for the types that it is given.

    It takes contiguous arrays, numbers, None and tuples of these, by position. It returns nothing, an integer or a
    pair. Code behind a test that an argument is not None is left out where it is.
    """
    entries: dict[object, Callable[[Any], None]] = {}

    @functools.wraps(function)
    def call(*args: P.args, **_: P.kwargs) -> R:
        values: list[int] = []
        kinds: list[object] = []
        _flatten(args, values, kinds)
        if not (entry := entries.get(types := tuple(kinds))):
            with _loading:
                entry = entries[types] = entries.get(types) or _load(function, args, types)
        words = array.array("q", values + _ROOM_FOR_RESULTS)
        entry(words.buffer_info()[0])
        result: R = (None, words[1], (words[1], words[2]))[words[0]]  # type: ignore[assignment]
        return result

    return call


def target_machine() -> Any:
    """LLVM's description of this processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(*_processor(), opt=3, jit=True)


@functools.cache
def _processor() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _flatten(values: tuple[Any, ...], words: list[int], types: list[object]) -> None:
    """Append the words that stand for `values`, as `compiler` reads them, and their types.

    An array's word is the address of the object itself, since asking for that of its data takes a microsecond.
    """
    for value in values:
        if isinstance(value, np.ndarray):
            if not value.flags.c_contiguous:
                raise TypeError("compiled code takes contiguous arrays")
            words.append(id(value))
            types += value.dtype, value.ndim
            continue
        types.append(type(value))
        if isinstance(value, tuple):
            types.append(len(value))
            _flatten(value, words, types)
        elif isinstance(value, (float, np.floating)):
            words += _WORD.unpack(_DOUBLE.pack(value))
        elif value is not None:
            words.append(int(value))


@functools.cache
def _announce_compiling() -> None:
    log.info("Compiling the inner loops, once for this kind of processor")


def _load(function: Callable[..., Any], args: tuple[Any, ...], types: object) -> Callable[[Any], None]:
    def build() -> bytes:
        from bridge.compiled.compiler import compile_kernel

        _announce_compiling()
        return compile_kernel(function, args)

    name = f"{function.__module__}.{function.__name__} {types} {_processor()} {llvmlite.__version__}"
    code = cached_code(name, function.__module__.split(".")[1], build)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(ENTRY))
