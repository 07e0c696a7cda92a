"""What is planned for: a model and its drafter, as shapes alone."""

from dataclasses import dataclass, replace

from raydec.core.settings import EngineSettings
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec

ASSUMED_DRAFTER = "block"
_BLOCK, _HEAD_DIM, _KV_HEADS = 16, 128, 8  # as in the published DFlash drafters


@dataclass(frozen=True)
class DrafterShape:
    spec: ModelSpec
    block: int = 1  # rows that a pass has for each stream; with 1, each draft takes a pass
    most_drafts: int | None = None
    learned: bool = False  # it reads the target's hidden states, which are kept beside the pages

    @classmethod
    def of(cls, spec: ModelSpec, learned: LearnedDrafterSpec | None) -> "DrafterShape":
        if learned is None:
            return cls(spec)
        return cls(replace(spec, vocab_size=learned.vocabulary), learned.block, learned.most_drafts, learned=True)


@dataclass(frozen=True)
class PlannedModel:
    settings: EngineSettings
    spec: ModelSpec
    drafter: DrafterShape | None  # None for copies, which need no model

    @property
    def longest(self) -> int:
        """The context that the settings and the model allow."""
        return self.settings.max_model_len or self.spec.max_positions

    @property
    def stored(self) -> ModelSpec:
        """As its checkpoint is, before any quantising on loading."""
        return replace(self.spec, quantization=replace(self.spec.quantization, on_load=False))

    def laid_out(self, tp: int, pp: int) -> "PlannedModel":
        return replace(self, settings=replace(self.settings, tp=tp, pp=pp))


def describe_drafter(name: str) -> str:
    return {ASSUMED_DRAFTER: "an assumed block drafter", "none": "no drafter"}.get(name, f"drafter {name}")


def assumed_drafter(target: ModelSpec, layers: int, context: int) -> DrafterShape:
    """A block drafter that is yet to be trained: dense layers as wide as the target's."""
    heads = max(target.hidden_size // _HEAD_DIM, 1)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=min(heads, _KV_HEADS),
        head_dim=_HEAD_DIM,
        rope=RopeSpec((), 1.0),
        scale=1.0,
        window=context,
    )
    spec = ModelSpec(
        family="drafter",
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        layers=(LayerSpec(attention, MlpSpec(3 * target.hidden_size)),) * layers,
        max_positions=target.max_positions,
        norm_eps=target.norm_eps,
        tied_head=target.tied_head,
        float_bytes=2,
    )
    return DrafterShape(spec, _BLOCK, _BLOCK - 1, learned=True)
