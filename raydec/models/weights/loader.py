"""Builds one rank's `Decoder`, from a checkpoint or from the packed shard that was made of it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from raydec.models.decoder import Decoder, DecoderLayer
from raydec.models.layers.base import LoadContext
from raydec.models.process_group import ProcessGroup
from raydec.models.sharding import Shard
from raydec.models.spec import LayerSpec, RopeSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.packed_shard import PackedShard, UnusableShard
from raydec.models.weights.parameters import ParameterLoader, ParameterStore
from raydec.models.weights.slice_reader import SliceReader
from raydec.models.weights.weight_map import WeightMap, layer_weight_map, outer_weight_map
from raydec_kernels import Kernels

Progress = Callable[[float], None]  # is called with the fraction that is done, from 0 to 1
RopeTables = Callable[[RopeSpec], Tensor]


def rope_tables(positions: int, kernels: Kernels) -> RopeTables:
    """Returns a function that gives a RoPE's cosines and then sines [positions, rotary size], on the kernels' device.

    It caches its results, so layers with the same RoPE share one table.
    """

    @cache
    def cos_sin_table(rope: RopeSpec) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * torch.tensor(rope.inv_freq)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor).to(kernels.device)

    return cos_sin_table


def load_layer(layer: LayerSpec, context: LoadContext) -> DecoderLayer:
    return DecoderLayer(
        input_norm=context.parameters.read_norm_weight("input_norm"),
        post_attention_norm=context.parameters.read_norm_weight("post_attention_norm"),
        attention=layer.attention.load(context),
        mlp=layer.mlp.load(context),
    )


@dataclass(frozen=True)
class _RankLoader:
    checkpoint: Checkpoint
    kernels: Kernels
    shard: Shard
    store: ParameterStore | None = None
    reader: SliceReader | None = None

    def _outer_weight_map(self) -> WeightMap:
        return outer_weight_map(self.checkpoint.spec, self.shard, self.checkpoint.entries)

    def _layer_weight_maps(self) -> dict[int, WeightMap]:
        model = self.checkpoint.spec
        indices = self.shard.local_layers(model)
        return {index: layer_weight_map(model, self.shard, index, self.checkpoint.entries) for index in indices}

    def _parameters(self, weight_map: WeightMap) -> ParameterLoader:
        quantize = self.checkpoint.spec.quantization.on_load
        return ParameterLoader(self.checkpoint, weight_map, self.kernels, quantize, self.reader, self.store)

    @contextmanager
    def from_checkpoint(self) -> Iterator["_RankLoader"]:
        """Checks the whole checkpoint, and yields a loader that reads ahead in it."""
        self.checkpoint.check()
        with SliceReader(self.checkpoint, [self._outer_weight_map(), *self._layer_weight_maps().values()]) as reader:
            yield replace(self, reader=reader)

    def without_layers(self, group: ProcessGroup | None) -> Decoder:
        model = self.checkpoint.spec
        shard = self.shard
        outer = self._parameters(self._outer_weight_map())
        embedding = outer.pack_embedding("embedding") if shard.is_first_stage else None
        lm_head = None
        if "head" in outer:
            lm_head = outer.pack_weight("head")
        elif shard.is_last_stage:  # the LM head is tied to the embedding, which this rank has loaded
            lm_head = embedding
        return Decoder(
            spec=model,
            kernels=self.kernels,
            shard=shard,
            group=group,
            embedding=embedding,
            layers=[],
            final_norm=outer.read_norm_weight("final_norm") * model.logit_scale if shard.is_last_stage else None,
            lm_head=lm_head,
        )

    def layers(self, positions: int, group: ProcessGroup | None, progress: Progress | None) -> Iterator[DecoderLayer]:
        model = self.checkpoint.spec
        cos_sin_of = rope_tables(positions, self.kernels)
        weight_maps = self._layer_weight_maps()
        for count, (index, weight_map) in enumerate(weight_maps.items(), 1):
            context = LoadContext(self._parameters(weight_map), self.shard, group, model.rms_norm_eps, cos_sin_of)
            yield load_layer(model.layers[index], context)
            if progress:
                progress(count / len(weight_maps))

    def decoder(self, positions: int, group: ProcessGroup | None, progress: Progress | None) -> Decoder:
        return replace(self.without_layers(group), layers=list(self.layers(positions, group, progress)))


def load_decoder(
    checkpoint: Checkpoint,
    kernels: Kernels,
    positions: int,
    shard: Shard,
    group: ProcessGroup | None = None,
    progress: Progress | None = None,
    packed: PackedShard | None = None,
) -> Decoder:
    """Loads one rank's shard, from `packed` if that is given and usable. `positions` is the RoPE tables' length."""
    if packed:
        try:
            with packed.reading() as store:
                return _RankLoader(checkpoint, kernels, shard, store).decoder(positions, group, progress)
        except UnusableShard as problem:
            advice = "loading from the checkpoint instead; `raydec fetch --shards` writes it again"
            warnings.warn(f"the shard {packed.path} {problem}: {advice}", stacklevel=2)
    with _RankLoader(checkpoint, kernels, shard).from_checkpoint() as loader:
        return loader.decoder(positions, group, progress)


def write_packed_shard(checkpoint: Checkpoint, kernels: Kernels, shard: Shard, packed: PackedShard) -> None:
    """Packs one rank's weights into a file. It holds about two layers in memory at a time."""
    shard = replace(shard, context_parallel=False)  # which would need the other ranks, and changes no weight
    with packed.writing() as store, _RankLoader(checkpoint, kernels, shard, store).from_checkpoint() as loader:
        loader.without_layers(group=None)
        for _ in loader.layers(positions=1, group=None, progress=None):
            pass
