"""What a learned drafter has besides its layers, as plain values."""

from dataclasses import dataclass

BLOCK, EAGLE, MTP = "block", "eagle", "mtp"
RECORD_VERSION = 1
EXTRAS_FILE = "raydec.safetensors"  # a trained drafter's confidence head and reduced vocabulary


@dataclass(frozen=True)
class TrainingRecord:
    """What `train-drafter` notes in the config."""

    fingerprint: str  # of the target
    acceptance: float  # of a first greedy draft, on held-out prompts


@dataclass(frozen=True, kw_only=True)
class LearnedDrafterSpec:
    kind: str
    taps: tuple[int, ...]  # as `Decoder` numbers them, in the order that they are joined
    vocabulary: int  # tokens that its head covers
    tap_norms: str | None = None  # with {} for the tap, the name of a norm on each
    joint_norm: bool = False  # one over all taps
    record: TrainingRecord | None = None

    # A block
    block: int = 1  # rows in a pass
    mask_token: int = 0
    shifted: bool = False  # row k predicts the token after its own position, so the anchor's row drafts too
    two_way: tuple[bool, ...] = ()  # for each layer, whether a row sees the later rows of its block
    laguna: bool = False  # Q, K and V are one tensor, and the context passes each layer's input norm
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    softcap: float = 0.0
    convolution: tuple[int, int] | None = None  # DFlash2's taps, and the channels that share a dynamic weight
    selector: tuple[int, int] | None = None  # DFlash2's rank and candidates
    markov_rank: int = 0
    confidence_inputs: int = 0  # of DSpark's head

    # A chain
    normed_residual: bool = False
    normed_output: bool = False  # what the next pass is given

    @property
    def most_drafts(self) -> int | None:
        return self.block - (not self.shifted) if self.kind == BLOCK else None
