"""One rank's forward pass over a flat batch. Shapes: T rows (tokens), H hidden size, V vocabulary size."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.layers.base import AttentionLayer, MlpLayer
from raydec.models.process_group import ProcessGroup, add_rms_norm, embed, sum_parts
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec_kernels import Kernels, PackedWeight


@dataclass(frozen=True)
class DecoderLayer:
    """One layer's parts. Under TP, `attention` and `mlp` return partial sums, which the caller all-reduces."""

    input_norm: Tensor  # [H] RMS norm weight
    attention: AttentionLayer
    post_attention_norm: Tensor  # [H] RMS norm weight
    mlp: MlpLayer


@dataclass(frozen=True)
class Decoder:
    """One rank's shard of a model. The first pipeline stage has the embedding; the last has the final norm and LM head.

    A tap is a hidden state that is kept for a learned drafter (vLLM's auxiliary hidden states). Tap i is the residual
    stream as it enters layer i, and the tap after the last layer is the final normed state: the numbering of
    transformers' `hidden_states`. One further tap is the last layer's output before that norm. Each drafter's own
    numbering is converted to this one when its config is read.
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

    def forward(
        self, batch: ForwardBatch, caches: list[Any], active_experts: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Runs this stage's layers, and returns the final hidden states [T, H] and the taps [T, taps, H].

        Only the last stage has either. `caches` has one entry per layer, from that layer's `attention.new_cache`.
        Each MoE layer adds its number of active experts to the counter `active_experts`.
        """
        kernels = self.kernels
        group = self.group
        scale = self.spec.residual_scale
        eps = self.spec.rms_norm_eps
        local_layers = self.shard.local_layers(self.spec)
        num_tokens = len(batch.tokens)
        batch = batch._replace(carried={})
        tapped = None
        taps: dict[int, Tensor] = {}
        if self.taps:
            tapped = torch.empty(num_tokens, len(self.taps), self.spec.hidden_size, device=kernels.device)
            taps = dict(zip(self.taps, tapped.unbind(1), strict=True))
        if self.embedding is None:
            residual = self._receive_residual(num_tokens, [taps[tap] for tap in taps if tap < local_layers.start])
        else:
            first_token = self.shard.local_range(self.spec.vocab_size).start
            residual = embed(kernels, group, batch.tokens, self.embedding, first_token, self.spec.embedding_scale)

        output = None  # this rank's part of the latest attention or MLP, which the next norm adds to `residual`
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True), local_layers.start):
            x = add_rms_norm(kernels, group, residual, output, scale, layer.input_norm, eps, taps.get(index))
            output = layer.attention(kernels, x, batch, cache)
            x = add_rms_norm(kernels, group, residual, output, scale, layer.post_attention_norm, eps)
            output = layer.mlp(kernels, x, batch, active_experts)

        if self.final_norm is None:
            assert group and output is not None
            finished_taps = [taps[tap] for tap in taps if tap < local_layers.stop]
            group.send(torch.cat([residual + group.sum(sum_parts(kernels, output)) * scale, *finished_taps]))
            return None, None
        hidden = add_rms_norm(
            kernels, group, residual, output, scale, self.final_norm, eps, taps.get(local_layers.stop + 1)
        )
        if local_layers.stop in taps:
            is_rounded = hidden.dtype != torch.float32
            exact = kernels.add_rms_norm(residual, None, 0.0, self.final_norm, eps) if is_rounded else hidden
            taps[local_layers.stop].copy_(exact / self.spec.logit_scale)
        return hidden, tapped

    def _receive_residual(self, num_tokens: int, earlier_taps: list[Tensor]) -> Tensor:
        """Returns the previous stage's residual stream [T, H], and fills in the earlier stages' taps."""
        assert self.group
        received = self.group.receive((1 + len(earlier_taps)) * num_tokens, self.spec.hidden_size)
        residual, *states = received.split(num_tokens)
        for tap, state in zip(earlier_taps, states, strict=True):
            tap.copy_(state)
        return residual

    def logits(self, hidden: Tensor, to_all: bool = False) -> Tensor:
        """Applies the LM head to [rows, H]. TP rank 0 gets [rows, V], and with `to_all` so does every other."""
        assert self.lm_head
        logits = self.kernels.matmul(hidden, self.lm_head)
        return self.group.gather(logits, self.spec.vocab_size, to_all) if self.group else logits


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
