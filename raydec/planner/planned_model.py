"""The target and the drafter that a plan or a simulation is for, described by their shapes alone."""

from dataclasses import dataclass, replace

from raydec.core.settings import EngineSettings
from raydec.models.layers.attention import AttentionSpec
from raydec.models.layers.mlp import MlpSpec
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.sharding import check_drafter_layout, check_target_layout
from raydec.models.spec import LayerSpec, ModelSpec, RopeSpec

# A value of `--drafter` that only the planner takes. It stands for a block drafter that has yet to be trained.
ASSUMED_DRAFTER = "block"
# Its sizes follow the published DFlash drafters.
_ASSUMED_BLOCK_SIZE = 16
_ASSUMED_HEAD_DIM = 128
_ASSUMED_KV_HEADS = 8
_ASSUMED_MLP_RATIO = 3  # the MLP's width over the hidden size


@dataclass(frozen=True)
class DrafterShape:
    """What the planner needs to know about a drafter that has a model."""

    spec: ModelSpec  # with the vocabulary size of the drafter's own LM head
    block_size: int = 1  # rows per request in one pass; with 1, each draft token takes a pass
    max_drafts: int | None = None  # the deepest draft that it can make, if it has a limit
    reads_hidden_states: bool = False  # the target's, which then take memory beside the KV pages

    @classmethod
    def of(cls, spec: ModelSpec, learned: LearnedDrafterSpec | None) -> "DrafterShape":
        if learned is None:
            return cls(spec)
        spec = replace(spec, vocab_size=learned.draft_vocab_size)
        return cls(spec, learned.block_size, learned.max_drafts, reads_hidden_states=True)


@dataclass(frozen=True)
class PlannedModel:
    """A target model with its settings and its drafter."""

    settings: EngineSettings
    spec: ModelSpec
    drafter: DrafterShape | None  # None if there is no drafter, or it has no model

    @property
    def max_context(self) -> int:
        """The longest context, in tokens, that the settings and the model allow."""
        return self.settings.max_model_len or self.spec.max_position_embeddings

    @property
    def checkpoint_spec(self) -> ModelSpec:
        """The model as its checkpoint stores it, before any quantisation at load time."""
        return self.spec.quantized_on_load("none")

    def with_layout(self, tp: int, pp: int) -> "PlannedModel":
        """The same model with other tensor-parallel and pipeline-parallel sizes."""
        drafter_tp = tp if self.settings.drafter_tp > 1 else 1
        return replace(self, settings=replace(self.settings, tp=tp, pp=pp, drafter_tp=drafter_tp))

    def check_layout(self) -> None:
        """Raises SetupError if the target or its drafter can't be sharded as the settings say."""
        check_target_layout(self.spec, self.settings)
        if self.drafter and self.drafter.reads_hidden_states:
            check_drafter_layout(self.settings.drafter, self.drafter.spec, self.settings.drafter_tp)


def describe_drafter(name: str) -> str:
    """Words a value of `--drafter` for use in a sentence."""
    return {ASSUMED_DRAFTER: "an assumed block drafter", "none": "no drafter"}.get(name, f"drafter {name}")


def assumed_drafter(target: ModelSpec, num_layers: int, window: int) -> DrafterShape:
    """The shape of a typical block drafter for `target`: dense layers of the same hidden size."""
    heads = max(target.hidden_size // _ASSUMED_HEAD_DIM, 1)
    attention = AttentionSpec(
        num_heads=heads,
        num_kv_heads=min(heads, _ASSUMED_KV_HEADS),
        head_dim=_ASSUMED_HEAD_DIM,
        rope=RopeSpec((), 1.0),
        scale=1.0,
        sliding_window=window,
    )
    layer = LayerSpec(attention, MlpSpec(_ASSUMED_MLP_RATIO * target.hidden_size))
    spec = ModelSpec(
        family="drafter",
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        layers=(layer,) * num_layers,
        max_position_embeddings=target.max_position_embeddings,
        rms_norm_eps=target.rms_norm_eps,
        tie_word_embeddings=target.tie_word_embeddings,
        float_bytes=2,
    )
    return DrafterShape(
        spec, block_size=_ASSUMED_BLOCK_SIZE, max_drafts=_ASSUMED_BLOCK_SIZE - 1, reads_hidden_states=True
    )
