"""What a back end provides so that its packed weights can be written to a file, and read straight back into place."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor


class WeightParts(NamedTuple):
    """A `PackedWeight.data`, taken apart."""

    options: dict[str, Any]  # plain JSON
    tensors: dict[str, Tensor]  # contiguous


@runtime_checkable
class StoresWeights(Protocol):
    """The `cpu` and `gpu` back ends."""

    device: torch.device

    @property
    def packing_name(self) -> str:
        """Two back ends of one build that have the same name pack alike. It can be part of a file's name."""

    def empty_weight(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates one of a weight's tensors."""

    def to_parts(self, data: Any) -> WeightParts: ...

    def from_parts(self, parts: WeightParts) -> Any:
        """Undoes `to_parts`. It reads no tensor's values, so they may be filled in later."""


def dtype_name(dtype: torch.dtype) -> str:
    """The name under which `torch` has the type."""
    return str(dtype).removeprefix("torch.")
