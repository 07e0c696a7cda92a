"""The config.json of the drafter to be trained: a new one that suits the target, or that of an existing drafter."""

from dataclasses import dataclass

from raydec.core.errors import SetupError
from raydec.core.request import DEFAULT_DRAFTER
from raydec.engine.startup.drafter_kinds import read_learned_config
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.layers.attention import AttentionSpec
from raydec.models.learned.config import (
    ConfigJson,
    default_taps,
    is_speculators_format,
    learning_taps,
    read_config_json,
)
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.learned.eagle3 import Eagle3Spec
from raydec.models.learned.spec import TRAINING_RECORD_KEY, LearnedDrafterSpec
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource


@dataclass(frozen=True, kw_only=True)
class _DefaultSizes:
    num_layers: int  # of a DFlash drafter
    block_size: int
    mlp_ratio: int  # the MLP's width over the hidden size


_GPU_SIZES = _DefaultSizes(num_layers=5, block_size=8, mlp_ratio=3)
# On a CPU a drafter must cost little to run, and has little time to learn.
_CPU_SIZES = _DefaultSizes(num_layers=2, block_size=4, mlp_ratio=2)
_MAX_HIDDEN_SIZE_FOR_SMALL_HEADS = 1024  # up to this hidden size a head has 64 dimensions, and above it 128
_MAX_UNGROUPED_HEADS = 16  # with more attention heads than this, they share KV heads if they divide evenly
_GROUPED_KV_HEADS = 8
_MIN_HEADS_PER_KV_HEAD = 3  # in an EAGLE-3 drafter, whose keys and values are a large part of its training time


def _default_sizes(target: ResolvedModel) -> _DefaultSizes:
    return _GPU_SIZES if target.cache_config.on_gpu else _CPU_SIZES


def _layer_config(target: ResolvedModel, num_layers: int) -> ConfigJson:
    """The digest of an unfinished run covers these keys in this order, so any change would stop it from resuming."""
    spec = target.spec
    head_dim = 128 if spec.hidden_size > _MAX_HIDDEN_SIZE_FOR_SMALL_HEADS else 64
    num_heads = max(spec.hidden_size // head_dim, 1)
    groups_heads = num_heads > _MAX_UNGROUPED_HEADS and num_heads % _GROUPED_KV_HEADS == 0
    return {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": spec.hidden_size,
        "intermediate_size": _default_sizes(target).mlp_ratio * spec.hidden_size,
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
    }


def new_dflash_config(target: ResolvedModel, layers: int | None = None, block_size: int | None = None) -> ConfigJson:
    """A config in DFlash's own format."""
    sizes = _default_sizes(target)
    return {
        "architectures": ["DFlashDraftModel"],
        **_layer_config(target, layers or sizes.num_layers),
        "num_target_layers": len(target.spec.layers),
        "block_size": block_size or sizes.block_size,
        "dflash_config": {
            "target_layer_ids": [tap - 1 for tap in default_taps(target.spec, target.cache_config.on_gpu)],
            "mask_token_id": target.spec.vocab_size - 1,
        },
    }


def new_eagle3_config(target: ResolvedModel) -> ConfigJson:
    """A config in the format of the `speculators` library."""
    layer_config = _layer_config(target, num_layers=1)
    num_heads = layer_config["num_attention_heads"]
    kv_heads = [count for count in range(1, num_heads // _MIN_HEADS_PER_KV_HEAD + 1) if num_heads % count == 0]
    layer_config["num_key_value_heads"] = min(max(kv_heads, default=1), layer_config["num_key_value_heads"])
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target.source.name, "architectures": []},
        },
        "dtype": "bfloat16",
        "transformer_layer_config": layer_config,
        "draft_vocab_size": target.spec.vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(learning_taps(target.spec, target.cache_config.on_gpu)),
        "norm_before_residual": True,
        "norm_output": False,
    }


def _is_trainable(spec: ModelSpec, learned: LearnedDrafterSpec, config: ConfigJson, target: ModelSpec) -> bool:
    """Whether a `Student` can represent this drafter: Qwen3 layers, the target's LM head, and no variant's parts."""
    attention = spec.layers[0].attention
    if not isinstance(attention, AttentionSpec) or not attention.qk_norm or spec.quantization.schemes:
        return False
    if spec.hidden_size != target.hidden_size:
        return False
    if isinstance(learned, Eagle3Spec):
        return learned.training_record is not None  # any other has trained its LM head
    if learned.draft_vocab_size != spec.vocab_size:
        return False
    if not isinstance(learned, DFlashSpec) or is_speculators_format(config):
        return False
    has_variant_layers = learned.sample_from_anchor or learned.is_laguna or learned.conv_kernel_size
    return not (has_variant_layers or learned.head.markov_rank or learned.head.softcap)


def existing_config(source: ModelSource, target: ResolvedModel) -> ConfigJson:
    """Returns a drafter's config without its training record, or raises `SetupError` if it can't be trained."""
    config = read_config_json(source)
    specs = read_learned_config(source, target.spec)
    if specs is None or not _is_trainable(*specs, config, target.spec):
        raise SetupError(
            f"{source.name}: only a plain, unquantised drafter in DFlash's own format, or one that raydec trained, "
            "can be trained further"
        )
    return {key: value for key, value in config.items() if key != TRAINING_RECORD_KEY}


def live_config(resolved: ResolvedConfig) -> ConfigJson:
    """The config that `--learn` starts from, or `SetupError` if `--drafter` can't be trained.

    A GPU gets a block drafter, since a pass costs it the same for many rows. EAGLE-3 learns faster on a CPU.
    """
    if starting := resolved.model_drafters.get(DEFAULT_DRAFTER):
        return existing_config(starting.source, resolved.target)
    return new_dflash_config(resolved.target) if resolved.on_gpu else new_eagle3_config(resolved.target)
