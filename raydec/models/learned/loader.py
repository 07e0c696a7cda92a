"""Checks a learned drafter's checkpoint against its config, and loads it."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.models.layers.base import LoadContext
from raydec.models.learned.config import with_qk_norm_as_stored
from raydec.models.learned.head import CandidateSelector, ConfidenceHead, DraftHead, MarkovHead
from raydec.models.learned.networks import DraftNetwork, NetworkParts, TapProjection
from raydec.models.learned.spec import EXTRAS_FILE, LearnedDrafterSpec
from raydec.models.process_group import ProcessGroup
from raydec.models.sharding import UNSHARDED, Shard
from raydec.models.spec import ModelSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_layer, rope_tables
from raydec.models.weights.on_load import on_load_format
from raydec.models.weights.parameters import ParameterLoader
from raydec.models.weights.source import ModelSource
from raydec.models.weights.tensor_slice import slice_of
from raydec.models.weights.weight_map import WeightMap, outer_weight_map
from raydec_kernels import Kernels, PackedWeight, WeightMatrix


def _read_extras(path: Path, hidden_size: int) -> dict[str, Tensor]:
    """Reads the optional tensors that `raydec train-drafter` adds.

    "vocabulary" has the token ids of a reduced vocabulary. "confidence" is [H + 2]: the confidence head's weights on
    the hidden state, its weight on the logit of the drafter's probability, and its bias.
    """
    try:
        extras = load_file(path) if path.exists() else {}
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is cut off or is not a safetensors file; the drafter works without it") from error
    if "confidence" in extras and extras["confidence"].shape != (hidden_size + 2,):
        raise SetupError(f"{path} belongs to another drafter; this one works without it")
    return extras


def _are_token_ids(ids: Tensor, vocab_size: int) -> bool:
    if ids.dtype != torch.int64 or ids.dim() != 1 or len(ids) == 0:
        return False
    return bool(ids.min() >= 0 and ids.max() < vocab_size)


class LearnedCheckpoint:
    """A learned drafter's weights. Opening them raises `SetupError` for a missing, extra or misshapen tensor.

    The target's rank calls `load_projection`, and the drafter's process calls `load`. Both load the part of `shard`.
    """

    def __init__(
        self,
        source: ModelSource,
        spec: ModelSpec,
        learned: LearnedDrafterSpec,
        target: Checkpoint,
        shard: Shard = UNSHARDED,
    ) -> None:
        self._shard = shard
        self._name = source.name
        tensors = source.open_tensors()
        if learned.is_own_checkpoint:
            spec = with_qk_norm_as_stored(spec, tensors.entries)
        self._spec = spec
        self._learned = learned
        self._target = target
        self._checkpoint = Checkpoint(source.name, spec, tensors)
        self._extras: dict[str, Tensor] = {}
        if learned.training_record:
            self._extras = _read_extras(source.small_files() / EXTRAS_FILE, spec.hidden_size)
        self._weight_maps = learned.weight_maps(spec, target.spec, self._checkpoint.entries, shard)
        # A shard leaves some tensors out, such as a bias that only the first rank adds, so the whole is checked.
        whole = learned.weight_maps(spec, target.spec, self._checkpoint.entries, UNSHARDED)
        self._checkpoint.check(whole.all_slices(), whole.ignored_prefixes)
        self._target_ids = self._read_target_ids()

    def _read_target_ids(self) -> Tensor | None:
        """The target's id for each token of a reduced vocabulary, or None if the drafter covers all of it."""
        size = self._learned.draft_vocab_size
        vocab_size = self._target.spec.vocab_size
        target_ids = self._extras.get("vocabulary")
        if size < vocab_size:
            entry = self._checkpoint.entries.get("d2t")
            if entry is None or entry.shape != (size,):
                raise SetupError(f"{self._name}: a vocabulary of {size} tokens needs a tensor d2t of that size")
            offsets = self._checkpoint.tensors.read("d2t", None, range(size))  # each target id minus its draft id
            target_ids = offsets.flatten().long() + torch.arange(size)
        if target_ids is not None and not _are_token_ids(target_ids, vocab_size):
            raise SetupError(f"{self._name}: its reduced vocabulary names tokens that the target lacks")
        return target_ids

    def load_projection(self, kernels: Kernels, all_taps: tuple[int, ...]) -> TapProjection:
        """`all_taps` are the taps that the target outputs, for all of its drafters together."""
        parameters = ParameterLoader(self._checkpoint, self._weight_maps.projection, kernels)
        return TapProjection(
            kernels=kernels,
            eps=self._spec.rms_norm_eps,
            tap_indices=[all_taps.index(tap) for tap in self._learned.taps],
            tap_norms=parameters.read_optional_vector("tap_norms"),
            concat_norm=parameters.read_optional_vector("concat_norm"),
            fc=parameters.pack_linear("fc"),
            columns=self._shard.local_range(self._spec.hidden_size),
        )

    def load(
        self, kernels: Kernels, max_positions: int, max_requests: int, group: ProcessGroup | None = None
    ) -> tuple[DraftNetwork, DraftHead]:
        """Loads the drafter itself, with RoPE tables for `max_positions`. `group` joins its shards."""
        outer = ParameterLoader(self._checkpoint, self._weight_maps.outer, kernels)
        embedding_owner = outer if "embedding" in outer else self._target_parameters(kernels, self._shard)
        embedding = embedding_owner.pack_embedding("embedding")
        head = self._load_head(kernels, group, outer, embedding)
        return self._load_network(kernels, group, outer, embedding, max_positions, max_requests), head

    def _target_weight_map(self, shard: Shard) -> WeightMap:
        """Where the target's embedding and LM head are, for a drafter that borrows them."""
        weight_map = outer_weight_map(self._target.spec, shard, self._target.entries)
        return {"head": weight_map["embedding"]} | weight_map  # a tied head has no entry of its own

    def _target_parameters(self, kernels: Kernels, shard: Shard) -> ParameterLoader:
        quantize = self._target.spec.quantization.on_load
        return ParameterLoader(self._target, self._target_weight_map(shard), kernels, quantize)

    def _load_head(
        self, kernels: Kernels, group: ProcessGroup | None, outer: ParameterLoader, embedding: PackedWeight
    ) -> DraftHead:
        head_spec = self._learned.head
        markov = None
        if head_spec.markov_rank:
            markov = MarkovHead(outer.pack_embedding("markov_in"), outer.pack_linear("markov_out"))
        selector = None
        if head_spec.selector_rank:
            selector = CandidateSelector(
                top_k=head_spec.selector_top_k,
                predecessor_codebook=outer.pack_embedding("predecessor"),
                successor_codebook=outer.pack_embedding("successor"),
                hidden_projection=outer.pack_linear("selector"),
            )
        return DraftHead(
            kernels=kernels,
            group=group,
            num_columns=self._learned.draft_vocab_size if self._target_ids is None else len(self._target_ids),
            lm_head=self._load_lm_head(kernels, outer, embedding),
            target_ids=None if self._target_ids is None else self._target_ids.to(kernels.device),
            logit_scale=head_spec.logit_scale,
            softcap=head_spec.softcap,
            markov=markov,
            selector=selector,
            confidence=self._load_confidence_head(kernels, outer),
        )

    def _load_lm_head(self, kernels: Kernels, outer: ParameterLoader, embedding: PackedWeight) -> PackedWeight:
        """The drafter's own LM head if it has one, or else the target's, cut to any reduced vocabulary."""
        if "head" in outer:
            quantize = self._spec.quantization.on_load
            return ParameterLoader(self._checkpoint, self._weight_maps.outer, kernels, quantize).pack_weight("head")
        if self._target_ids is not None:
            columns = self._shard.local_range(len(self._target_ids))
            whole_head = self._target_parameters(kernels, UNSHARDED).read_floats("head")
            rows = whole_head[self._target_ids[columns.start : columns.stop]]
            on_load = on_load_format(self._spec.quantization.on_load, "head", slice_of("head", *rows.shape))
            return kernels.pack([WeightMatrix(kernels.quantize(rows, *on_load) if on_load else rows)])
        target_map = self._target_weight_map(self._shard)
        target_is_tied = target_map["head"] == target_map["embedding"]
        if target_is_tied and "embedding" not in outer and not self._target.spec.quantization.on_load:
            return embedding  # the same matrix, already packed
        return self._target_parameters(kernels, self._shard).pack_weight("head")

    def _load_confidence_head(self, kernels: Kernels, outer: ParameterLoader) -> ConfidenceHead | None:
        """The head that `raydec train-drafter` fitted, or else DSpark's, or else None."""
        hidden_size = self._spec.hidden_size
        if "confidence" in self._extras:
            fitted = self._extras["confidence"].float()
            hidden_weight = kernels.pack([WeightMatrix(fitted[None, :hidden_size], None, fitted[-1:])])
            return ConfidenceHead(hidden_weight=hidden_weight, probability_weight=float(fitted[-2]))
        if "confidence" not in outer:
            return None
        weight = outer.read_floats("confidence").float()
        bias = outer.read_floats("confidence_bias").flatten().float()
        previous_token_terms = None
        if weight.shape[1] > hidden_size:  # the other inputs are the previous token's Markov embedding
            previous_token_terms = (outer.read_floats("markov_in").float() @ weight[0, hidden_size:]).tolist()
        hidden_weight = kernels.pack([WeightMatrix(weight[:, :hidden_size].contiguous(), None, bias)])
        return ConfidenceHead(hidden_weight=hidden_weight, previous_token_terms=previous_token_terms)

    def _load_network(
        self,
        kernels: Kernels,
        group: ProcessGroup | None,
        outer: ParameterLoader,
        embedding: PackedWeight,
        max_positions: int,
        max_requests: int,
    ) -> DraftNetwork:
        spec = self._spec
        cos_sin_of = rope_tables(max_positions, kernels)
        layer_parameters = [
            ParameterLoader(self._checkpoint, weight_map, kernels, spec.quantization.on_load)
            for weight_map in self._weight_maps.layers
        ]
        layers = [
            load_layer(layer_spec, LoadContext(parameters, self._shard, group, spec.rms_norm_eps, cos_sin_of))
            for layer_spec, parameters in zip(spec.layers, layer_parameters, strict=True)
        ]
        parts = NetworkParts(
            kernels=kernels,
            eps=spec.rms_norm_eps,
            group=group,
            embedding=embedding,
            first_token=self._shard.local_range(self._target.spec.vocab_size).start,
            layers=layers,
            context_norm=outer.read_optional_vector("context_norm"),
            max_requests=max_requests,
            final_norm=outer.read_norm_weight("final_norm"),
            outer_parameters=outer,
            layer_parameters=layer_parameters,
        )
        return self._learned.build_network(parts)
