"""Makes Triton's interpreter multiply as tensor cores do: an element's bits don't depend on where in a tile it lies.

numpy's float32 matmul has no such property, so with it every kernel would seem to depend on its batch.
"""

from typing import Any

import numpy as np
from triton.runtime import interpreter


class _SteadyNumpy:
    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def matmul(a: np.ndarray, b: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
        return np.matmul(a.astype(np.float64), b.astype(np.float64)).astype(dtype)


def steady_the_interpreter() -> None:
    interpreter.np = _SteadyNumpy()
