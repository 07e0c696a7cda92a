"""Makes Triton's interpreter multiply as tensor cores do: an element's bits don't depend on where in a tile it lies.

numpy's float32 matmul has no such property, so with it every kernel would seem to depend on its batch.
"""

from functools import cache
from typing import Any

import numpy as np
from triton.runtime import interpreter


class _SteadyNumpy:
    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def matmul(a: np.ndarray, b: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
        return np.matmul(a.astype(np.float64), b.astype(np.float64)).astype(dtype)


_prepare_once = cache(interpreter._patch_lang)


def _call(function: Any, *arguments: Any, **options: Any) -> Any:
    """Triton patches its whole language again for each call of a helper, which is most of the interpreter's time."""
    _prepare_once(function.fn)
    return function.rewrite()(*arguments, **options)


def steady_the_interpreter() -> None:
    interpreter.np = _SteadyNumpy()
    interpreter.InterpretedFunction.__call__ = _call
