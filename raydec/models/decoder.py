"""The forward pass of one rank, over a flat batch."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from raydec.models.batch import ForwardBatch
from raydec.models.layers.attention import Attention, DeltaNet, MlaAttention
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec_kernels import ExpertRouter, Kernels, PackedWeight


class ProcessGroup(Protocol):
    """The other ranks of a replica."""

    def sum(self, partial: Tensor) -> Tensor:
        """Over this stage, added in rank order, so that a row's bits don't depend on its batch."""

    def gather(self, columns: Tensor, width: int) -> Tensor:
        """Gives the stage's rank 0 every rank's share of `width` columns, side by side. The others keep their own."""

    def receive(self, rows: int, width: int) -> Tensor:
        """From the stage before."""

    def send(self, residual: Tensor) -> None:
        """To the next stage, without waiting for it."""


@dataclass(frozen=True)
class Mlp:
    gate_up: PackedWeight
    down: PackedWeight

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, touched: Tensor) -> Tensor:
        return kernels.matmul(kernels.matmul(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Moe:
    router: ExpertRouter
    gate_up: PackedWeight
    down: PackedWeight
    local_experts: range
    shared: Mlp | None
    shared_gate: PackedWeight | None

    def __call__(self, kernels: Kernels, x: Tensor, batch: ForwardBatch, touched: Tensor) -> Tensor:
        chosen, shares = kernels.route(x, self.router)
        if batch.padding_rows is not None:
            chosen = chosen.index_select(0, batch.padding_rows)
        shared = self.shared(kernels, x, batch, touched) if self.shared else None
        if shared is not None and self.shared_gate:
            shared = kernels.gate(shared, kernels.matmul(x, self.shared_gate), "sigmoid")
        return kernels.experts(x, chosen, shares, self.gate_up, self.down, self.local_experts, touched, shared)


@dataclass(frozen=True)
class DecoderLayer:
    input_norm: Tensor
    attention: Attention | MlaAttention | DeltaNet
    post_attention_norm: Tensor
    mlp: Mlp | Moe


@dataclass(frozen=True)
class Decoder:
    """A stage's layers. The first stage has the embedding, and the last has the head.

    Tap i is the residual stream as it enters layer i, and the tap past the last layer is the final hidden state.
    That is transformers' `hidden_states[i]`. Every drafter's numbering is converted to this when its config is read.
    """

    spec: ModelSpec
    kernels: Kernels
    shard: Shard
    group: ProcessGroup | None
    embedding: PackedWeight | None
    layers: list[DecoderLayer]
    final_norm: Tensor | None  # with the logit scale folded in
    head: PackedWeight | None
    taps: tuple[int, ...] = ()  # in order

    def _input(self, tokens: Tensor, tapped: list[Tensor]) -> Tensor:
        if self.embedding is None:
            assert self.group
            parts = 1 + sum(tap < self.shard.layers(self.spec).start for tap in self.taps)
            residual, *earlier = self.group.receive(parts * len(tokens), self.spec.hidden_size).chunk(parts)
            tapped += earlier
            return residual
        if self.group is None:
            return self.kernels.embed(tokens, self.embedding, self.spec.embedding_scale)
        rows = tokens - self.shard.part(self.spec.vocab_size).start
        held = (rows >= 0) & (rows < self.embedding.outputs)
        return self.group.sum(
            self.kernels.embed(rows * held, self.embedding, self.spec.embedding_scale) * held[:, None]
        )

    def forward(self, batch: ForwardBatch, caches: list[Any], touched: Tensor, tapped: list[Tensor]) -> Tensor | None:
        """The last stage returns the final hidden states [T, H].

        Adds each layer's distinct experts to `touched`, and the taps up to this stage's to `tapped`.
        """
        kernels, group, scale, eps = self.kernels, self.group, self.spec.residual_scale, self.spec.norm_eps
        residual, delta = self._input(batch.tokens, tapped), None
        for index, (layer, cache) in enumerate(
            zip(self.layers, caches, strict=True), self.shard.layers(self.spec).start
        ):
            x = kernels.add_rms_norm(residual, delta, scale, layer.input_norm, eps)
            if index in self.taps:
                tapped.append(residual.clone())
            delta = layer.attention(kernels, x, batch, cache)
            x = kernels.add_rms_norm(
                residual, group.sum(delta) if group else delta, scale, layer.post_attention_norm, eps
            )
            delta = layer.mlp(kernels, x, batch, touched)
            delta = group.sum(delta) if group else delta
        if self.final_norm is not None:
            hidden = kernels.add_rms_norm(residual, delta, scale, self.final_norm, eps)
            if len(self.spec.layers) in self.taps:
                tapped.append(hidden / self.spec.logit_scale)
            return hidden
        assert group and delta is not None
        group.send(torch.cat([residual + delta * scale, *tapped]))
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        logits = self.kernels.matmul(hidden, self.head)
        return self.group.gather(logits, self.spec.vocab_size) if self.group else logits


def weights_of(part: Any) -> Iterator[PackedWeight]:
    """Every packed weight in a decoder, or in a part of one."""
    if isinstance(part, PackedWeight):
        yield part
    elif isinstance(part, list) or is_dataclass(part):
        for each in part if isinstance(part, list) else (getattr(part, field.name) for field in fields(part)):
            yield from weights_of(each)
