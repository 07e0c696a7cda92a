"""The passes of a learned drafter. Each keeps its keys and values in rings.

A key depends only on the target's state at its own position, and on one token. So context needs no attention or MLP,
and a ring can be filled from any point on.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.decoder import DecoderLayer
from raydec.models.layers.attention import DeltaNet, Linear, project
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec_kernels import Kernels, PackedWeight


def _normed(kernels: Kernels, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return kernels.add_rms_norm(x, None, 0.0, gain, eps)


def _store(kernels: Kernels, layer: DecoderLayer, x: Tensor, batch: ForwardBatch, cache: Any) -> None:
    assert not isinstance(layer.attention, DeltaNet)
    layer.attention.store(kernels, x, batch, cache)


@dataclass(frozen=True)
class Projection:
    """From the target's taps [T, all taps, H] to the row that is stored for one drafter."""

    kernels: Kernels
    eps: float
    picks: list[int]  # its own taps, among those of all drafters
    tap_gains: Tensor | None
    joint_gain: Tensor | None
    fc: Linear
    context_gain: Tensor | None

    def __call__(self, tapped: Tensor) -> Tensor:
        kernels, taps = self.kernels, [tapped[:, pick] for pick in self.picks]
        if self.tap_gains is not None:
            gains = self.tap_gains.view(len(taps), -1)
            taps = [_normed(kernels, tap, gain, self.eps) for tap, gain in zip(taps, gains, strict=True)]
        x = torch.cat(taps, dim=1)
        x = x if self.joint_gain is None else _normed(kernels, x, self.joint_gain, self.eps)
        x = project(kernels, x, self.fc) if self.fc else x
        return x if self.context_gain is None else _normed(kernels, x, self.context_gain, self.eps)


@dataclass(frozen=True)
class Convolution:
    """DFlash2's filter along a block, before a sublayer and after it. Part of its weights depends on the input."""

    base: Tensor  # [2, taps, groups, channels a group]
    dynamic: Linear

    def filters(self, kernels: Kernels, x: Tensor, offsets: Tensor) -> Tensor:
        """[T, 2, taps, H], and zero where a tap would reach before the block."""
        weights = self.base + project(kernels, x, self.dynamic).view(len(x), *self.base.shape[:3], 1)
        inside = offsets[:, None] >= torch.arange(self.base.shape[1], device=x.device)
        return weights.flatten(3) * inside[:, None, :, None]


def _filtered(x: Tensor, filters: Tensor | None, side: int) -> Tensor:
    if filters is None:
        return x
    total = x * filters[:, side, 0]
    for tap in range(1, filters.shape[2]):
        total[tap:] += x[:-tap] * filters[tap:, side, tap]
    return total


@dataclass(frozen=True, kw_only=True)
class BlockNetwork:
    """Drafts a whole block in one pass, from the newest token and masks."""

    kernels: Kernels
    learned: LearnedDrafterSpec
    eps: float
    embedding: PackedWeight
    layers: list[DecoderLayer]
    convolutions: list[tuple[Convolution, Convolution] | tuple[None, None]]
    final_norm: Tensor

    def absorb(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> None:
        for layer, cache in zip(self.layers, caches, strict=True):
            x = _normed(self.kernels, states, layer.input_norm, self.eps) if self.learned.laguna else states
            _store(self.kernels, layer, x, batch, cache)

    def draft(self, caches: list[Any], batch: ForwardBatch) -> tuple[Tensor, None]:
        """What the head reads, for every row."""
        kernels, ring, block = self.kernels, batch.ring, self.learned.block
        assert ring
        offsets = torch.arange(len(batch.tokens), device=kernels.device) % block
        from_the_end = batch._replace(ring=replace(ring, cache_positions=ring.positions - offsets + (block - 1)))
        residual, delta = kernels.embed(batch.tokens, self.embedding, self.learned.embedding_scale), None
        for layer, cache, two_way, (first, second) in zip(
            self.layers, caches, self.learned.two_way, self.convolutions, strict=True
        ):
            x = kernels.add_rms_norm(residual, delta, 1.0, layer.input_norm, self.eps)
            filters = first.filters(kernels, x, offsets) if first else None
            delta = layer.attention(kernels, _filtered(x, filters, 0), from_the_end if two_way else batch, cache)
            x = kernels.add_rms_norm(residual, _filtered(delta, filters, 1), 1.0, layer.post_attention_norm, self.eps)
            filters = second.filters(kernels, x, offsets) if second else None
            delta = _filtered(layer.mlp(kernels, _filtered(x, filters, 0), batch, offsets), filters, 1)
        return kernels.add_rms_norm(residual, delta, 1.0, self.final_norm, self.eps), None


@dataclass(frozen=True, kw_only=True)
class ChainNetwork:
    """Drafts a token a pass. Row t joins the state at t to token t + 1, and predicts token t + 2."""

    kernels: Kernels
    learned: LearnedDrafterSpec
    eps: float
    embedding: PackedWeight
    embedding_gain: Tensor
    state_gain: Tensor
    join: Linear  # MTP's. EAGLE-3's attention reads both halves itself.
    layers: list[DecoderLayer]
    final_norm: Tensor

    def _inputs(self, batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and what the attention reads."""
        kernels, normed = self.kernels, _normed(self.kernels, states, self.state_gain, self.eps)
        embedded = _normed(kernels, kernels.embed(batch.tokens, self.embedding, 1.0), self.embedding_gain, self.eps)
        both = torch.cat([embedded, normed], dim=1)
        if not self.join:
            return normed if self.learned.normed_residual else states.clone(), both
        residual = project(kernels, both, self.join)
        return residual, _normed(kernels, residual, self.layers[0].input_norm, self.eps)

    def absorb(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> None:
        _store(self.kernels, self.layers[0], self._inputs(batch, states)[1], batch, caches[0])

    def draft(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """What the head reads, and the next pass's states."""
        kernels, layer, (residual, x) = self.kernels, self.layers[0], self._inputs(batch, states)
        x = kernels.add_rms_norm(
            residual, layer.attention(kernels, x, batch, caches[0]), 1.0, layer.post_attention_norm, self.eps
        )
        delta = layer.mlp(kernels, x, batch, batch.tokens.new_zeros(1))
        hidden = kernels.add_rms_norm(residual, delta, 1.0, self.final_norm, self.eps)
        return hidden, hidden if self.learned.normed_output else residual
