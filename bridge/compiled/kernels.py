"""Call functions that numba has compiled: once for all jobs, into our cache.

Importing numba and loading from its own cache would add half a second and 100 MB to every job. So the cache holds
self-contained machine code, which llvmlite loads and ctypes calls, without the GIL.

Compiled functions allocate nothing, raise nothing and check no index. Their callers own the arrays, and make them
larger when a function reports that they are full. They avoid `:=`, which numba can mistranslate.

With KALDI_BRIDGE_CHECKED=1 they are compiled to check every index, and an overrun is an IndexError. That is for tests
and fuzzing, which would otherwise miss one that does not crash.
"""

import array
import ctypes
import functools
import importlib.util
import inspect
import logging
import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import llvmlite
import numpy as np
from llvmlite import binding

from bridge.cache import cached_code
from bridge.errors import BridgeError
from bridge.forks import ForkSafeLock

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

ENTRY = "kaldi_bridge_entry"
"""`void ENTRY(int64 *words)`: it reads the arguments from `words`, and leaves a count and the results there."""
OUT_OF_BOUNDS = -1
"""In place of that count."""
IS_CHECKED = os.environ.get("KALDI_BRIDGE_CHECKED") == "1"
HELPERS: list[Callable[..., Any]] = []

# Numba makes a float of a sum of signed and unsigned 64-bit integers, so compiled code converts them explicitly.
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

_ROOM_FOR_RESULTS = [0, 0, 0]
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")

_loading = ForkSafeLock()
_engines: list[Any] = []  # each owns the memory of a function's code


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that compiled code calls."""
    HELPERS.append(function)
    return function


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that Python calls, and that is compiled for the types that it is given.

    It takes contiguous arrays, numbers, None and tuples of these. It returns nothing, an integer or a pair.
    Code behind a test that an argument is not None is left out where it is.
    """
    entries: dict[object, Callable[[Any], None]] = {}

    @functools.wraps(function)
    def call(*given: P.args, **named: P.kwargs) -> R:
        args = inspect.signature(function).bind(*given, **named).args if named else given
        values: list[int] = []
        kinds: list[object] = []
        _flatten(args, values, kinds)
        if not (entry := entries.get(types := tuple(kinds))):
            with _loading:
                entry = entries[types] = entries.get(types) or _load(function, args, types)
        words = array.array("q", values + _ROOM_FOR_RESULTS)
        entry(words.buffer_info()[0])
        if words[0] == OUT_OF_BOUNDS:
            raise IndexError(f"{function.__module__}.{function.__name__} went outside an array")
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


@functools.cache
def _toolchain() -> str:
    """The versions of all that machine code depends on. Numba's is read from its file, as importing it is slow."""
    numba = importlib.util.find_spec("numba")
    stamp = Path(numba.origin).with_name("_version.py") if numba and numba.origin else None
    version = stamp.read_text() if stamp and stamp.exists() else ""
    return f"{sys.version} {np.__version__} {llvmlite.__version__} {version}"


def _has_numba_settings() -> bool:
    """Whether numba is set up for someone else's code: to check bounds, say, or not to compile at all."""
    in_use = "numba" in sys.modules and "bridge.compiled.compiler" not in sys.modules
    return in_use or os.path.exists(".numba_config.yaml") or any(name.startswith("NUMBA_") for name in os.environ)


def _compile_apart(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Compile in a process that has none of those settings, which hold for a whole process once numba has read them."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    request = pickle.dumps((function.__module__, function.__name__, _emptied(args)))
    command = [sys.executable, "-P", "-m", "bridge.compiled.compiler"]
    done = subprocess.run(command, input=request, capture_output=True, cwd="/", env=environment, check=False)
    if done.returncode:
        raise BridgeError(f"cannot compile {function.__name__}: {done.stderr.decode(errors='replace')[-500:]}")
    return done.stdout


def _emptied(value: Any) -> Any:
    """A value of the same types, without its arrays' data."""
    if isinstance(value, np.ndarray):
        return np.empty((0,) * value.ndim, value.dtype)
    return getattr(value, "_make", tuple)(map(_emptied, value)) if isinstance(value, tuple) else value


def _load(function: Callable[..., Any], args: tuple[Any, ...], types: object) -> Callable[[Any], None]:
    def build() -> bytes:
        _announce_compiling()
        if _has_numba_settings():
            return _compile_apart(function, args)
        from bridge.compiled.compiler import compile_kernel

        return compile_kernel(function, args)

    name = f"{function.__module__}.{function.__name__} {types} {_processor()} {_toolchain()} {IS_CHECKED}"
    code = cached_code(name, build)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(ENTRY))
