"""The forward passes of learned drafters.

The keys and values at a context position depend only on the target's hidden state there, and on at most one token. So
storing context runs no attention and no MLP, and a KV cache can be filled from any position on.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.decoder import DecoderLayer
from raydec.models.layers.gated_delta_net import GatedDeltaNet
from raydec.models.layers.linear import Linear, project
from raydec.models.weights.parameters import ParameterLoader
from raydec_kernels import Kernels, PackedWeight

_BEFORE_SUBLAYER = 0
_AFTER_SUBLAYER = 1


def _rms_norm(kernels: Kernels, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return kernels.add_rms_norm(x, None, 0.0, weight, eps)


def _store_kv(kernels: Kernels, layer: DecoderLayer, x: Tensor, batch: ForwardBatch, cache: Any) -> None:
    assert not isinstance(layer.attention, GatedDeltaNet)
    layer.attention.project_and_store_kv(kernels, x, batch, cache)


@dataclass(frozen=True, kw_only=True)
class TapProjection:
    """Reduces the target's taps [T, taps of all drafters, H] to the rows [T, H] that are stored for one drafter."""

    kernels: Kernels
    eps: float
    tap_indices: list[int]  # where this drafter's taps are in the input
    tap_norms: Tensor | None  # [taps * H], a norm weight for each tap
    concat_norm: Tensor | None  # [taps * H], one norm weight for the concatenated taps
    fc: Linear  # empty for MTP
    output_norm: Tensor | None

    def __call__(self, all_taps: Tensor) -> Tensor:
        kernels = self.kernels
        taps = [all_taps[:, index] for index in self.tap_indices]
        if self.tap_norms is not None:
            weights = self.tap_norms.view(len(taps), -1)
            taps = [_rms_norm(kernels, tap, weight, self.eps) for tap, weight in zip(taps, weights, strict=True)]
        x = torch.cat(taps, dim=1)
        if self.concat_norm is not None:
            x = _rms_norm(kernels, x, self.concat_norm, self.eps)
        if self.fc:
            x = project(kernels, x, self.fc)
        if self.output_norm is not None:
            x = _rms_norm(kernels, x, self.output_norm, self.eps)
        return x


@dataclass(frozen=True, kw_only=True)
class NetworkParts:
    """What the loader hands to `LearnedDrafterSpec.build_network`."""

    kernels: Kernels
    eps: float
    embedding: PackedWeight
    layers: list[DecoderLayer]
    final_norm: Tensor
    # These read any further parameters that the architecture's weight maps name.
    outer_parameters: ParameterLoader
    layer_parameters: list[ParameterLoader]


@dataclass(frozen=True, kw_only=True)
class DraftNetwork(ABC):
    """A learned drafter without its heads. Its methods take `caches`, the KV cache of each layer."""

    kernels: Kernels
    eps: float
    embedding: PackedWeight
    layers: list[DecoderLayer]
    final_norm: Tensor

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
    """Applies one of the two convolutions in `weights` to x [T, H]. Without weights, it returns x."""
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
        block_offsets = torch.arange(len(batch.tokens), device=kernels.device) % self.block_size
        # The attention kernel is causal. A row sees its whole block if it attends from the block's last position.
        block_ends = batch.ring.positions - block_offsets + (self.block_size - 1)
        bidirectional_batch = batch._replace(ring=replace(batch.ring, cache_positions=block_ends))

        residual = kernels.embed(batch.tokens, self.embedding, self.embedding_scale)
        output = None  # of the last sublayer, which the next norm adds to the residual stream
        for layer, cache, bidirectional, attention_conv, mlp_conv in zip(
            self.layers, caches, self.bidirectional, self.attention_convs, self.mlp_convs, strict=True
        ):
            x = kernels.add_rms_norm(residual, output, 1.0, layer.input_norm, self.eps)
            conv_weights = attention_conv.weights(kernels, x, block_offsets) if attention_conv else None
            x = _convolve(x, conv_weights, _BEFORE_SUBLAYER)
            output = layer.attention(kernels, x, bidirectional_batch if bidirectional else batch, cache)
            output = _convolve(output, conv_weights, _AFTER_SUBLAYER)

            x = kernels.add_rms_norm(residual, output, 1.0, layer.post_attention_norm, self.eps)
            conv_weights = mlp_conv.weights(kernels, x, block_offsets) if mlp_conv else None
            x = _convolve(x, conv_weights, _BEFORE_SUBLAYER)
            # The last argument counts active experts. A dense MLP leaves it alone, so any tensor will do.
            output = layer.mlp(kernels, x, batch, block_offsets)
            output = _convolve(output, conv_weights, _AFTER_SUBLAYER)
        return kernels.add_rms_norm(residual, output, 1.0, self.final_norm, self.eps)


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
        embedded = _rms_norm(kernels, kernels.embed(batch.tokens, self.embedding, 1.0), self.embedding_norm, self.eps)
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
        x = kernels.add_rms_norm(residual, output, 1.0, layer.post_attention_norm, self.eps)
        active_experts = batch.tokens.new_zeros(1)  # an MoE layer adds its count here; nothing reads it
        output = layer.mlp(kernels, x, batch, active_experts)
        hidden = kernels.add_rms_norm(residual, output, 1.0, self.final_norm, self.eps)
        next_states = hidden if self.norm_output else residual
        return hidden, next_states
