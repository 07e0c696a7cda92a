"""The forward passes of learned drafters.

The keys and values at a context position depend only on the target's hidden state there, and on at most one token. So
storing context runs no attention and no MLP, and a KV cache can be filled from any position on.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.decoder import DecoderLayer
from raydec.models.layers.attention import Attention
from raydec.models.layers.linear import Linear, project
from raydec.models.layers.mla import MlaAttention
from raydec.models.process_group import ProcessGroup, add_rms_norm, embed
from raydec.models.weights.parameters import ParameterLoader
from raydec_kernels import Kernels, PackedWeight

_BEFORE_SUBLAYER = 0
_AFTER_SUBLAYER = 1


def _rms_norm(kernels: Kernels, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return kernels.add_rms_norm(x, None, 0.0, weight, eps)


def _store_kv(kernels: Kernels, layer: DecoderLayer, x: Tensor, batch: ForwardBatch, cache: Any) -> None:
    assert isinstance(layer.attention, Attention | MlaAttention)
    layer.attention.project_and_store_kv(kernels, x, batch, cache)


@dataclass(frozen=True, kw_only=True)
class TapProjection:
    """Reduces the target's taps [T, taps of all drafters, H] to the rows [T, H] that are stored for one drafter.

    On a rank that stores only some `columns` of those rows, `fc` has only those outputs.
    """

    kernels: Kernels
    eps: float
    tap_indices: list[int]  # where this drafter's taps are in the input
    tap_norms: Tensor | None  # [taps * H], a norm weight for each tap
    concat_norm: Tensor | None  # [taps * H], one norm weight for the concatenated taps
    fc: Linear  # empty for MTP
    columns: range

    def __call__(self, all_taps: Tensor) -> Tensor:
        kernels = self.kernels
        taps = [all_taps[:, index] for index in self.tap_indices]
        if self.tap_norms is not None:
            weights = self.tap_norms.view(len(taps), -1)
            taps = [_rms_norm(kernels, tap, weight, self.eps) for tap, weight in zip(taps, weights, strict=True)]
        is_whole = self.tap_norms is None and self.tap_indices == list(range(all_taps.shape[1]))
        x = all_taps.flatten(1) if is_whole else torch.cat(taps, dim=1)
        if self.concat_norm is not None:
            x = _rms_norm(kernels, x, self.concat_norm, self.eps)
        return project(kernels, x, self.fc) if self.fc else x[:, self.columns.start : self.columns.stop]


@dataclass(frozen=True, kw_only=True)
class _CommonParts:
    """What one shard of every kind of network has."""

    kernels: Kernels
    group: ProcessGroup | None  # None if the drafter is not sharded
    eps: float
    embedding: PackedWeight
    first_token: int  # of this shard's rows of the embedding
    layers: list[DecoderLayer]
    context_norm: Tensor | None  # for the stored hidden states, which only whole rows can go through
    final_norm: Tensor


@dataclass(frozen=True, kw_only=True)
class NetworkParts(_CommonParts):
    """What the loader hands to `LearnedDrafterSpec.build_network`."""

    max_requests: int  # in one pass
    # These read any further parameters that the architecture's weight maps name.
    outer_parameters: ParameterLoader
    layer_parameters: list[ParameterLoader]

    def common(self) -> dict[str, Any]:
        """Returns the arguments that every `DraftNetwork` takes."""
        return {field.name: getattr(self, field.name) for field in fields(_CommonParts)}


@dataclass(frozen=True, kw_only=True)
class DraftNetwork(_CommonParts, ABC):
    """One shard of a learned drafter, without its heads. Its methods take `caches`, the KV cache of each layer."""

    def norm_states(self, states: Tensor) -> Tensor:
        """Turns the target's stored hidden states [T, H] into those that the other methods take."""
        return states if self.context_norm is None else _rms_norm(self.kernels, states, self.context_norm, self.eps)

    def _embed(self, tokens: Tensor, scale: float) -> Tensor:
        return embed(self.kernels, self.group, tokens, self.embedding, self.first_token, scale)

    def _add_rms_norm(self, residual: Tensor, partial: Tensor | None, weight: Tensor) -> Tensor:
        return add_rms_norm(self.kernels, self.group, residual, partial, 1.0, weight, self.eps)

    @abstractmethod
    def store_context(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> None:
        """Writes the keys and values of context positions, given the target's stored hidden `states` [T, H]."""

    @abstractmethod
    def forward(self, caches: list[Any], batch: ForwardBatch, *args: Any, **kwargs: Any) -> Any:
        """Runs a drafting pass. Its further inputs and its result depend on the kind of network."""


@dataclass(frozen=True)
class BlockConvolution:
    """DFlash2's pair of causal convolutions along a block: one before a sublayer, and one after it.

    Their weights are a fixed base, plus a term that depends on the sublayer's input.
    """

    base: Tensor  # [2, kernel size, groups, channels per group]
    dynamic: Linear  # from H to [2, kernel size, groups]

    def weights(self, kernels: Kernels, x: Tensor, block_offsets: Tensor) -> Tensor:
        """Returns [T, 2, kernel size, H], with zeros where the kernel would reach back out of a row's block."""
        weights = self.base + project(kernels, x, self.dynamic).view(len(x), *self.base.shape[:3], 1)
        in_block = block_offsets[:, None] >= torch.arange(self.base.shape[1], device=x.device)
        return weights.flatten(3) * in_block[:, None, :, None]


def _convolve(x: Tensor, weights: Tensor | None, side: int) -> Tensor:
    """Applies one of the two convolutions in `weights` to x [T, H]. Without weights, it returns x.

    It is linear in x, so it may be applied to each shard's part of a sum.
    """
    if weights is None:
        return x
    total = x * weights[:, side, 0]
    for lag in range(1, weights.shape[2]):
        total[lag:] += x[:-lag] * weights[lag:, side, lag]
    return total


@dataclass(frozen=True, kw_only=True)
class BlockNetwork(DraftNetwork):
    """The DFlash family's network. Every layer takes its context's keys and values from the target's hidden states."""

    block_size: int
    first_draft_row: int  # of a block
    mask_token: int
    block_offsets: Tensor  # for each row of the largest batch, its index in its block
    rows_to_block_end: Tensor  # and the number of rows after it in that block
    embedding_scale: float
    bidirectional: tuple[bool, ...]  # per layer
    norm_context: bool  # whether the context passes through each layer's input norm
    attention_convs: list[BlockConvolution | None]  # per layer
    mlp_convs: list[BlockConvolution | None]

    def store_context(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> None:
        for layer, cache in zip(self.layers, caches, strict=True):
            x = _rms_norm(self.kernels, states, layer.input_norm, self.eps) if self.norm_context else states
            _store_kv(self.kernels, layer, x, batch, cache)

    def forward(self, caches: list[Any], batch: ForwardBatch) -> Tensor:
        """Runs a batch of whole blocks, and returns the final hidden states [T, H]."""
        kernels = self.kernels
        assert batch.ring
        block_offsets = self.block_offsets[: len(batch.tokens)]
        # The attention kernel is causal. A row sees its whole block if it attends from the block's last position.
        block_ends = batch.ring.positions + self.rows_to_block_end[: len(batch.tokens)]
        bidirectional_batch = batch._replace(ring=replace(batch.ring, cache_positions=block_ends))

        residual = self._embed(batch.tokens, self.embedding_scale)
        output = None  # of the last sublayer, which the next norm adds to the residual stream
        for layer, cache, bidirectional, attention_conv, mlp_conv in zip(
            self.layers, caches, self.bidirectional, self.attention_convs, self.mlp_convs, strict=True
        ):
            x = self._add_rms_norm(residual, output, layer.input_norm)
            conv_weights = attention_conv.weights(kernels, x, block_offsets) if attention_conv else None
            x = _convolve(x, conv_weights, _BEFORE_SUBLAYER)
            output = layer.attention(kernels, x, bidirectional_batch if bidirectional else batch, cache)
            output = _convolve(output, conv_weights, _AFTER_SUBLAYER)

            x = self._add_rms_norm(residual, output, layer.post_attention_norm)
            conv_weights = mlp_conv.weights(kernels, x, block_offsets) if mlp_conv else None
            x = _convolve(x, conv_weights, _BEFORE_SUBLAYER)
            # The last argument counts active experts. A dense MLP leaves it alone, so any tensor will do.
            output = layer.mlp(kernels, x, batch, block_offsets)
            output = _convolve(output, conv_weights, _AFTER_SUBLAYER)
        return self._add_rms_norm(residual, output, self.final_norm)


@dataclass(frozen=True, kw_only=True)
class ChainNetwork(DraftNetwork):
    """EAGLE-3's and MTP's one-layer network. Row t reads the hidden state at t and token t + 1, and predicts t + 2."""

    embedding_norm: Tensor
    hidden_norm: Tensor
    # MTP projects the concatenated embedding and hidden state from 2H to H. EAGLE-3's attention reads all 2H.
    input_projection: Linear | None = None
    norm_before_residual: bool = False  # EAGLE-3's residual stream starts from the normed hidden state
    norm_output: bool = False  # the next pass is given the output of the final norm, and not the residual stream

    def _layer_inputs(self, batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the start of the residual stream, and the input of the attention."""
        kernels = self.kernels
        normed_states = _rms_norm(kernels, states, self.hidden_norm, self.eps)
        embedded = _rms_norm(kernels, self._embed(batch.tokens, 1.0), self.embedding_norm, self.eps)
        concatenated = torch.cat([embedded, normed_states], dim=1)
        if self.input_projection:
            residual = project(kernels, concatenated, self.input_projection)
            return residual, _rms_norm(kernels, residual, self.layers[0].input_norm, self.eps)
        residual = normed_states if self.norm_before_residual else states.clone()  # it is updated in place
        return residual, concatenated

    def store_context(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> None:
        _, x = self._layer_inputs(batch, states)
        _store_kv(self.kernels, self.layers[0], x, batch, caches[0])

    def forward(self, caches: list[Any], batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs one row per request. Returns the final hidden states [T, H], and the `states` for the next pass."""
        kernels = self.kernels
        layer = self.layers[0]
        residual, x = self._layer_inputs(batch, states)
        output = layer.attention(kernels, x, batch, caches[0])
        x = self._add_rms_norm(residual, output, layer.post_attention_norm)
        active_experts = batch.tokens.new_zeros(1)  # an MoE layer adds its count here; nothing reads it
        output = layer.mlp(kernels, x, batch, active_experts)
        hidden = self._add_rms_norm(residual, output, self.final_norm)
        next_states = hidden.float() if self.norm_output else residual
        return hidden, next_states
