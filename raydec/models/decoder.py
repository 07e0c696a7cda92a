"""One rank's forward pass over a flat batch. Shapes: T rows (tokens), H hidden size, V vocabulary size."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.layers.attention import Attention
from raydec.models.layers.gated_delta_net import GatedDeltaNet
from raydec.models.layers.mla import MlaAttention
from raydec.models.layers.mlp import Mlp
from raydec.models.layers.moe import Moe
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec_kernels import Kernels, PackedWeight


class ProcessGroup(Protocol):
    """The communication that the forward pass needs with the replica's other ranks."""

    def sum(self, partial: Tensor) -> Tensor:
        """All-reduces over this stage's TP ranks. It adds in rank order, which keeps the result batch-invariant."""

    def gather(self, columns: Tensor, width: int) -> Tensor:
        """Gathers the TP ranks' columns into [rows, width] on TP rank 0. The other ranks get their own columns back."""

    def receive(self, rows: int, width: int) -> Tensor:
        """Receives a tensor [rows, width] from the previous pipeline stage."""

    def send(self, residual: Tensor) -> None:
        """Sends a tensor to the next pipeline stage, without waiting for that stage to receive it."""


@dataclass(frozen=True)
class DecoderLayer:
    """One layer's parts. Under TP, `attention` and `mlp` return partial sums, which the caller all-reduces."""

    input_norm: Tensor  # [H] RMS norm weight
    attention: Attention | MlaAttention | GatedDeltaNet
    post_attention_norm: Tensor  # [H] RMS norm weight
    mlp: Mlp | Moe


@dataclass(frozen=True)
class Decoder:
    """One rank's shard of a model. The first pipeline stage has the embedding; the last has the final norm and LM head.

    A tap is a hidden state that is kept for a learned drafter (vLLM's auxiliary hidden states). Tap i is the residual
    stream as it enters layer i, and the tap after the last layer is the final normed state: the numbering of
    transformers' `hidden_states`. Each drafter's own numbering is converted to this one when its config is read.
    """

    spec: ModelSpec
    kernels: Kernels
    shard: Shard
    group: ProcessGroup | None  # None when this rank runs alone
    embedding: PackedWeight | None
    layers: list[DecoderLayer]
    final_norm: Tensor | None  # [H] RMS norm weight, multiplied by the model's logit scale
    lm_head: PackedWeight | None
    taps: tuple[int, ...] = ()  # ascending

    def _embed(self, tokens: Tensor, embedding: PackedWeight) -> Tensor:
        """Looks up the tokens [T, H]. Under TP each rank has part of the vocabulary, and gives zeros for the rest."""
        scale = self.spec.embedding_scale
        if self.group is None:
            return self.kernels.embed(tokens, embedding, scale)
        local_ids = tokens - self.shard.local_range(self.spec.vocab_size).start
        is_local = (local_ids >= 0) & (local_ids < embedding.out_features)
        return self.group.sum(self.kernels.embed(local_ids * is_local, embedding, scale) * is_local[:, None])

    def _receive_residual(self, num_tokens: int, first_layer: int, tapped_states: list[Tensor]) -> Tensor:
        """Returns the previous stage's residual stream [T, H], and appends the earlier stages' taps."""
        assert self.group
        num_tensors = 1 + sum(tap < first_layer for tap in self.taps)
        received = self.group.receive(num_tensors * num_tokens, self.spec.hidden_size)
        residual, *earlier_taps = received.chunk(num_tensors)
        tapped_states += earlier_taps
        return residual

    def forward(
        self, batch: ForwardBatch, caches: list[Any], active_experts: Tensor, tapped_states: list[Tensor]
    ) -> Tensor | None:
        """Runs this stage's layers. The last stage returns the final hidden states [T, H]; the others return None.

        `caches` has one entry per layer, from that layer's `attention.new_cache`. The other two arguments are outputs:
        each MoE layer adds its number of active experts to the counter `active_experts`, and the taps of this stage
        and all earlier ones are appended to `tapped_states`, each [T, H].
        """
        kernels = self.kernels
        group = self.group
        scale = self.spec.residual_scale
        eps = self.spec.rms_norm_eps
        first_layer = self.shard.local_layers(self.spec).start
        if self.embedding is None:
            residual = self._receive_residual(len(batch.tokens), first_layer, tapped_states)
        else:
            residual = self._embed(batch.tokens, self.embedding)

        output = None  # of the latest attention or MLP; the next norm adds it to `residual` in place
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True), first_layer):
            x = kernels.add_rms_norm(residual, output, scale, layer.input_norm, eps)
            if index in self.taps:
                tapped_states.append(residual.clone())
            output = layer.attention(kernels, x, batch, cache)
            if group:
                output = group.sum(output)
            x = kernels.add_rms_norm(residual, output, scale, layer.post_attention_norm, eps)
            output = layer.mlp(kernels, x, batch, active_experts)
            if group:
                output = group.sum(output)

        if self.final_norm is None:
            assert group and output is not None
            group.send(torch.cat([residual + output * scale, *tapped_states]))
            return None
        hidden = kernels.add_rms_norm(residual, output, scale, self.final_norm, eps)
        if len(self.spec.layers) in self.taps:
            tapped_states.append(hidden / self.spec.logit_scale)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the LM head to [rows, H]. TP rank 0 gets [rows, V], and the other ranks only their own columns."""
        assert self.lm_head
        logits = self.kernels.matmul(hidden, self.lm_head)
        return self.group.gather(logits, self.spec.vocab_size) if self.group else logits


def packed_weights(module: Any) -> Iterator[PackedWeight]:
    """Yields every packed weight in a decoder, a layer or a list of them. A tied weight is yielded twice."""
    if isinstance(module, PackedWeight):
        yield module
    elif isinstance(module, list):
        for item in module:
            yield from packed_weights(item)
    elif is_dataclass(module):
        for field in fields(module):
            yield from packed_weights(getattr(module, field.name))
