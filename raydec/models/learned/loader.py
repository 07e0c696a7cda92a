"""Checks a learned drafter's checkpoint, and loads its parts: one for the target's rank, and the rest for itself."""

from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.learned.head import Confidence, Head, Markov, Selector
from raydec.models.learned.networks import BlockNetwork, ChainNetwork, Convolution, Projection
from raydec.models.learned.spec import BLOCK, EXTRAS_FILE, MTP, LearnedDrafterSpec
from raydec.models.learned.weight_map import IGNORED, layer_weight_maps, outer_weight_map, projection_weight_map
from raydec.models.sharding import Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights import weight_map as target_layout
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_layer, rotation_tables
from raydec.models.weights.parameters import Parameters
from raydec.models.weights.source import Source
from raydec.models.weights.tensor_files import TensorFiles
from raydec.models.weights.weight_map import WeightMap
from raydec_kernels import Kernels, PackedWeight, WeightMatrix


def _read_extras(path: Path, hidden: int) -> dict[str, Tensor]:
    try:
        extras = load_file(path) if path.exists() else {}
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is cut off or is not a safetensors file; the drafter works without it") from error
    if "confidence" in extras and extras["confidence"].shape != (hidden + 2,):
        raise SetupError(f"{path} belongs to another drafter; this one works without it")
    return extras


class LearnedCheckpoint:
    def __init__(self, source: Source, network: ModelSpec, learned: LearnedDrafterSpec, target: Checkpoint) -> None:
        self._name, self._network, self._learned, self._target = source.name, network, learned, target
        self._own = Checkpoint(source.name, network, TensorFiles(source.weight_files()))
        self._extras = _read_extras(source.small_files() / EXTRAS_FILE, network.hidden_size) if learned.record else {}
        sizes = network, learned, target.spec
        self._projection, self._outer = projection_weight_map(*sizes), outer_weight_map(*sizes, self._own.entries)
        self._layers = layer_weight_maps(*sizes, self._own.entries)
        layouts = [self._projection, self._outer, *self._layers]
        parts = [part for layout in layouts for parts in layout.values() for part in parts]
        self._own.check(parts, ("",) if learned.kind == MTP else IGNORED)
        self._tokens = self._read_tokens()

    def _read_tokens(self) -> Tensor | None:
        """The target's ids of a reduced vocabulary. Checkpoints store each less its own index."""
        count, vocab, tokens = self._learned.vocabulary, self._target.spec.vocab_size, self._extras.get("vocabulary")
        if count < vocab:
            if (entry := self._own.entries.get("d2t")) is None or entry.shape != (count,):
                raise SetupError(f"{self._name}: a vocabulary of {count} tokens needs a tensor d2t of that size")
            tokens = self._own.tensors.read("d2t", None, range(count)).flatten().long() + torch.arange(count)
        if tokens is not None and not (
            tokens.dtype == torch.int64
            and tokens.dim() == 1
            and len(tokens)
            and 0 <= tokens.min() <= tokens.max() < vocab
        ):
            raise SetupError(f"{self._name}: its reduced vocabulary names tokens that the target lacks")
        return tokens

    def projection(self, kernels: Kernels, all_taps: tuple[int, ...]) -> Projection:
        found, picks = Parameters(self._own, self._projection, kernels), [*map(all_taps.index, self._learned.taps)]
        gains = found.optional("tap_gains"), found.optional("joint_gain")
        return Projection(
            kernels, self._network.norm_eps, picks, *gains, found.linear("fc"), found.optional("context_gain")
        )

    @cached_property
    def _borrowed(self) -> WeightMap:
        layout = target_layout.outer_weight_map(self._target.spec, Shard(), self._target.entries)
        return {"head": layout["embedding"]} | layout

    def _head(self, kernels: Kernels, found: Parameters, embedding: PackedWeight) -> PackedWeight:
        borrowed = Parameters(self._target, self._borrowed, kernels)
        if "head" in found:
            return found.weight("head")
        if self._tokens is not None:
            return kernels.pack([WeightMatrix(borrowed.floats("head")[self._tokens])])
        tied = self._borrowed["head"] == self._borrowed["embedding"] and "embedding" not in found
        return embedding if tied else borrowed.weight("head")

    def _confidence(self, kernels: Kernels, found: Parameters) -> Confidence | None:
        hidden = self._network.hidden_size
        if (ours := self._extras.get("confidence")) is not None:  # the state's weights, the probability's, a bias
            ours = ours.float()
            return Confidence(kernels.pack([WeightMatrix(ours[None, :hidden], None, ours[-1:])]), None, float(ours[-2]))
        if "confidence" not in found:
            return None
        weights, bias = found.floats("confidence").float(), found.floats("confidence_bias").flatten().float()
        by_previous = (
            (found.floats("markov_in").float() @ weights[0, hidden:]).tolist() if weights.shape[1] > hidden else None
        )
        return Confidence(kernels.pack([WeightMatrix(weights[:, :hidden].contiguous(), None, bias)]), by_previous, 0.0)

    def load(self, kernels: Kernels, positions: int) -> tuple[BlockNetwork | ChainNetwork, Head]:
        learned, found = self._learned, Parameters(self._own, self._outer, kernels)
        owner = found if "embedding" in found else Parameters(self._target, self._borrowed, kernels)
        embedding = owner.table("embedding")
        selector = None
        if learned.selector:
            tables = found.table("predecessor"), found.table("successor")
            selector = Selector(learned.selector[1], *tables, found.linear("selector"))
        head = Head(
            kernels=kernels,
            weight=self._head(kernels, found, embedding),
            tokens=None if self._tokens is None else self._tokens.to(kernels.device),
            softcap=learned.softcap,
            scale=learned.logit_scale,
            markov=Markov(found.table("markov_in"), found.linear("markov_out")) if learned.markov_rank else None,
            selector=selector,
            confidence=self._confidence(kernels, found),
        )
        return self._load_network(kernels, found, embedding, positions), head

    def _load_network(
        self, kernels: Kernels, outer: Parameters, embedding: PackedWeight, positions: int
    ) -> BlockNetwork | ChainNetwork:
        network, learned, rotations = self._network, self._learned, rotation_tables(positions, kernels)
        each = [Parameters(self._own, layout, kernels, network.quantization.on_load) for layout in self._layers]
        layers = [
            load_layer(network, sizes, found, kernels, Shard(), rotations)
            for sizes, found in zip(network.layers, each, strict=True)
        ]
        eps, final_norm = network.norm_eps, outer.norm_weight("final_gain")
        if learned.kind == BLOCK:
            return BlockNetwork(
                kernels=kernels, learned=learned, eps=eps, embedding=embedding, layers=layers, final_norm=final_norm,
                convolutions=[self._convolutions(found) for found in each],
            )  # fmt: skip
        return ChainNetwork(
            kernels=kernels, learned=learned, eps=eps, embedding=embedding, layers=layers, final_norm=final_norm,
            embedding_gain=outer.norm_weight("embedding_gain") if learned.kind == MTP else layers[0].input_norm,
            state_gain=(outer if learned.kind == MTP else each[0]).norm_weight("state_gain"), join=outer.linear("join"),
        )  # fmt: skip

    def _convolutions(self, found: Parameters) -> tuple[Convolution, Convolution] | tuple[None, None]:
        if self._learned.convolution is None:
            return None, None
        taps, group = self._learned.convolution
        first, second = (
            Convolution(found.vector(f"{name}_base").view(2, taps, -1, group), found.linear(name))
            for name in ("attention_conv", "mlp_conv")
        )
        return first, second
