"""The config.json of the drafter to be trained: a new one that suits the target, or that of the `--init` drafter."""

from dataclasses import dataclass

from raydec.core.errors import SetupError
from raydec.engine.startup.drafter_kinds import read_learned_config
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.config import ConfigJson, is_speculators_format, read_config_json
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.learned.spec import TRAINING_RECORD_KEY, LearnedDrafterSpec
from raydec.models.spec import AttentionSpec, ModelSpec
from raydec.models.weights.source import locate_model
from raydec.training.job import TrainingJob


@dataclass(frozen=True, kw_only=True)
class _DefaultSizes:
    num_layers: int
    block_size: int
    num_taps: int
    mlp_ratio: int  # the MLP's width over the hidden size


_GPU_SIZES = _DefaultSizes(num_layers=5, block_size=8, num_taps=5, mlp_ratio=3)
# On a CPU a drafter must cost little to run, and has little time to learn.
_CPU_SIZES = _DefaultSizes(num_layers=2, block_size=4, num_taps=3, mlp_ratio=2)
_MAX_HIDDEN_SIZE_FOR_SMALL_HEADS = 1024  # up to this hidden size a head has 64 dimensions, and above it 128
_MAX_UNGROUPED_HEADS = 16  # with more attention heads than this, they share KV heads if they divide evenly
_GROUPED_KV_HEADS = 8


def _target_layer_ids(num_target_layers: int, num_taps: int) -> list[int]:
    """Evenly spaced layers, from the second to the second from last.

    The last is avoided, since transformers gives its output after the final norm, and other engines before it.
    """
    last_usable = num_target_layers - 2
    spaced = (round(1 + tap * (num_target_layers - 3) / (num_taps - 1)) for tap in range(num_taps))
    layer_ids = {min(layer_id, last_usable) for layer_id in spaced}
    return sorted(max(layer_id, 0) for layer_id in layer_ids)


def _new_config(job: TrainingJob, target: ResolvedModel) -> ConfigJson:
    """The digest of an unfinished run covers these keys in this order, so any change would stop it from resuming."""
    spec = target.spec
    sizes = _GPU_SIZES if target.cache_config.on_gpu else _CPU_SIZES
    num_layers = job.layers or sizes.num_layers
    head_dim = 128 if spec.hidden_size > _MAX_HIDDEN_SIZE_FOR_SMALL_HEADS else 64
    num_heads = max(spec.hidden_size // head_dim, 1)
    groups_heads = num_heads > _MAX_UNGROUPED_HEADS and num_heads % _GROUPED_KV_HEADS == 0
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": spec.hidden_size,
        "intermediate_size": sizes.mlp_ratio * spec.hidden_size,
        "num_hidden_layers": num_layers,
        "layer_types": ["full_attention"] * num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": _GROUPED_KV_HEADS if groups_heads else num_heads,
        "head_dim": head_dim,
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.max_position_embeddings,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e5,
        "tie_word_embeddings": False,
        "num_target_layers": len(spec.layers),
        "block_size": job.block_size or sizes.block_size,
        "dflash_config": {
            "target_layer_ids": _target_layer_ids(len(spec.layers), sizes.num_taps),
            "mask_token_id": spec.vocab_size - 1,
        },
    }


def _is_trainable(spec: ModelSpec, learned: LearnedDrafterSpec, config: ConfigJson) -> bool:
    """Whether `Student` can represent this drafter: plain DFlash with Qwen3 layers, and none of the variants' parts."""
    if not isinstance(learned, DFlashSpec) or is_speculators_format(config):
        return False
    if learned.sample_from_anchor or learned.is_laguna or learned.conv_kernel_size:
        return False
    if learned.head.markov_rank or learned.head.softcap:
        return False
    if learned.draft_vocab_size != spec.vocab_size or spec.quantization.schemes:
        return False
    attention = spec.layers[0].attention
    return isinstance(attention, AttentionSpec) and attention.qk_norm


def starting_config(job: TrainingJob, target: ResolvedModel) -> ConfigJson:
    """Returns the drafter's config without a training record. Raises `SetupError` if `--init` can't be used."""
    if job.init is None:
        return _new_config(job, target)
    if job.layers or job.block_size:
        raise SetupError("--layers and --block-size can't be given with --init, whose drafter has its own")
    source = locate_model(job.init)
    config = read_config_json(source)
    specs = read_learned_config(source, target.spec)
    if specs is None or not _is_trainable(*specs, config):
        raise SetupError(
            f"--init {job.init}: only a plain, unquantised drafter in DFlash's own format can be trained further"
        )
    return {key: value for key, value in config.items() if key != TRAINING_RECORD_KEY}
