"""The config of the drafter to be trained: a new one that suits the target, or that of the one to start from."""

from typing import Any

from raydec.core.errors import SetupError
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.config import Described, read_learned
from raydec.models.learned.spec import BLOCK
from raydec.models.spec import AttentionSpec
from raydec.models.weights.source import locate, read_json
from raydec.training.job import TrainingJob


def _new_config(job: TrainingJob, target: ResolvedModel) -> dict[str, Any]:
    """Small on a CPU, where a drafter must cost little and has little time to learn."""
    spec, on_gpu = target.spec, target.cache_config.on_gpu
    count, layers, head_dim = (
        len(spec.layers),
        job.layers or (5 if on_gpu else 2),
        128 if spec.hidden_size > 1024 else 64,
    )
    heads, taps = max(spec.hidden_size // head_dim, 1), 5 if on_gpu else 3
    # Other engines read the last layer's output before the final norm, and transformers after it, so it is avoided.
    ids = {min(round(1 + tap * (count - 3) / (taps - 1)), count - 2) for tap in range(taps)}
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": spec.hidden_size,
        "intermediate_size": (3 if on_gpu else 2) * spec.hidden_size,
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8 if heads > 16 and heads % 8 == 0 else heads,
        "head_dim": head_dim,
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.max_positions,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e5,
        "tie_word_embeddings": False,
        "num_target_layers": count,
        "block_size": job.block_size or (8 if on_gpu else 4),
        "dflash_config": {
            "target_layer_ids": sorted(max(each, 0) for each in ids),
            "mask_token_id": spec.vocab_size - 1,
        },
    }


def _check_trainable(name: str, described: Described | None, config: dict[str, Any]) -> None:
    if described:
        network, learned = described
        attention = network.layers[0].attention
        extended = learned.shifted or learned.laguna or learned.convolution or learned.markov_rank or learned.softcap
        whole = learned.vocabulary == network.vocab_size and not network.quantization.schemes
        usual = isinstance(attention, AttentionSpec) and attention.qk_norm and "speculators_model_type" not in config
        if learned.kind == BLOCK and whole and usual and not extended:
            return
    raise SetupError(f"--init {name}: only a plain, unquantised drafter in DFlash's own layout can be trained further")


def starting_config(job: TrainingJob, target: ResolvedModel) -> dict[str, Any]:
    if job.init is None:
        return _new_config(job, target)
    if job.layers or job.block_size:
        raise SetupError("--layers and --block-size are those of the --init drafter, and can't be given with it")
    source = locate(job.init)
    config = read_json(source.small_files() / "config.json")
    _check_trainable(job.init, read_learned(source, target.spec), config)
    return {key: value for key, value in config.items() if key != "raydec"}
