"""How kernels are compiled, and where the compiled code is kept between starts."""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from raydec_kernels.cpu.isa import ISA

# No fast-math: it would let LLVM reorder sums, and their order is what makes rows batch-invariant.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_TYPES = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def _cache_directory() -> str:
    """Named after all of the source, since numba notices only edits to a kernel's own file."""
    source = b"".join(
        path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")) if path.parent.name != "gpu"
    )
    name = f"{ISA}-{hashlib.sha256(source).hexdigest()[:16]}"
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    directory = Path(numba.config.CACHE_DIR or user_cache / "raydec" / "kernels") / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:  # a read-only home costs a compilation at each start
        return tempfile.mkdtemp(prefix="raydec-kernels-")
    return str(directory)


CACHE_DIRECTORY = _cache_directory()
ENTRY_POINTS: list[Any] = []


def rare_kernel(function: Callable[..., Any]) -> Any:
    """An entry point that Python calls. Its code, with all that it calls, is cached on disk."""
    others, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_DIRECTORY
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = others


def kernel(function: Callable[..., Any]) -> Any:
    """One that most models use, and so is compiled before its first call."""
    ENTRY_POINTS.append(rare_kernel(function))
    return ENTRY_POINTS[-1]


def compile_entry(entry: Any) -> None:
    """For the types in its annotations."""
    parameters = inspect.signature(entry.py_func).parameters.values()
    entry.compile(tuple(_TYPES[parameter.annotation] for parameter in parameters))


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
