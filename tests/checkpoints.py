"""Builds a small model of each family with random weights, and has transformers save it like a real checkpoint."""

import copy
import json
import string
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 323  # the tokenizer below: 3 special tokens, 256 bytes and 64 merges
EOS = 0
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ speaker or 'assistant' }}\n{% endif %}"
)
# Most sizes are not multiples of a kernel's tile, so that the tests reach the code for partial tiles.
_COMMON_CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": EOS,
    "bos_token_id": None,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
_QWEN3_5 = {
    "head_dim": 24,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
_VISION_TOWER = {"hidden_size": 16, "intermediate_size": 16}
# For each `model_type`, the config keys that it adds to the common ones or changes.
FAMILIES = {
    "llama": {"head_dim": 12, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"hidden_size": 80, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 20},
    "granitemoe": {
        "hidden_size": 80,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "qwen3_moe": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 36,
        "mlp_only_layers": [1],
    },
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 8,
        "first_k_dense_replace": 1,
        "q_lora_rank": 40,
        "kv_lora_rank": 28,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "moe_intermediate_size": 20,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gpt_oss": {
        "head_dim": 12,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 21,
        "swiglu_limit": 1.5,  # low enough to be reached
        "rope_parameters": _YARN | {"truncate": False},
    },
    "laguna": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [8, 16, 16],
        "sliding_window": 24,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "shared_expert_intermediate_size": 28,
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            "full_attention": _YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.3, "beta_fast": 64.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 1.0},
        },
    },
    "qwen3_5_text": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _QWEN3_5
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
}
_VL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
# With few heads, many keys score exactly 0, and transformers doesn't define which of those it selects.
_SPARSE = FAMILIES["deepseek_v3"] | {"index_topk": 21, "index_n_heads": 24, "index_head_dim": 12}
# Families that fewer tests run on.
MORE_FAMILIES = {
    "mistral": {"head_dim": 12, "sliding_window": 21},
    "mixtral": {"head_dim": 12, "num_local_experts": 6, "sliding_window": 1024},
    "granite": {key: value for key, value in FAMILIES["granitemoe"].items() if "experts" not in key},
    "glm4_moe": {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
    | {key: FAMILIES["deepseek_v3"][key] for key in ("num_hidden_layers", "n_routed_experts", "moe_intermediate_size")},
    "minimax_m2": {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 2},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "shared", "full"]},
    "qwen3_next": FAMILIES["qwen3_5_moe_text"] | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen3_vl": {"head_dim": 16, "rope_parameters": _VL_ROPE},
    "qwen3_vl_moe": FAMILIES["qwen3_moe"] | {"rope_parameters": _VL_ROPE},
}
# The architectures of the largest models that we serve: between them, they have every kind of layer and cache.
FRONTIER = ["deepseek_v3", "gpt_oss", "laguna", "qwen3_5_moe_text"]
# Each multimodal model type, and the family of the language model inside it.
MULTIMODAL_FAMILIES = {"kimi_k25": "deepseek_v3", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
MULTIMODAL_FAMILIES |= {"qwen3_vl": "qwen3_vl_text", "qwen3_vl_moe": "qwen3_vl_moe_text"}


def save_tokenizer(folder, controls=("<|end|>", "<|start|>", "<|tool|>")):
    """Saves a byte-level BPE tokenizer with 64 merges of letters, so a token may hold two characters or part of one.

    `controls` are its special tokens, of which the first is the EOS token.
    """
    merges = [(a, b) for a in string.ascii_lowercase[:8] for b in string.ascii_lowercase[:8]]
    pieces = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(controls))
    named = dict.fromkeys(("eos_token", "unk_token", "pad_token"), controls[0])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **named)
    tokenizer.save_pretrained(folder)


def _model_class(family):
    return (
        transformers.AutoModelForImageTextToText if family in MULTIMODAL_FAMILIES else transformers.AutoModelForCausalLM
    )


def oracle(folder, family=None):
    """Loads transformers' own model in float32, to compare ours with. Only a multimodal one needs `family`."""
    return _model_class(family).from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **changes):
    """Sets top-level keys of the folder's config.json."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _build_config(family, changes):
    text_family = MULTIMODAL_FAMILIES.get(family, family)
    values = copy.deepcopy(_COMMON_CONFIG | (MORE_FAMILIES.get(family) or FAMILIES[text_family]) | changes)
    text_config = transformers.AutoConfig.for_model(text_family, **values)
    if family not in MULTIMODAL_FAMILIES:
        return text_config
    one_layer = {"num_hidden_layers": 1, "num_attention_heads": 2} if "kimi" in family else {"depth": 1, "num_heads": 2}
    return transformers.AutoConfig.for_model(
        family,
        text_config=text_config,
        vision_config=_VISION_TOWER | one_layer,
        tie_word_embeddings=getattr(text_config, "tie_word_embeddings", False),
    )


def _randomize(model):
    """Norm weights and biases are random too. Left at 1 and 0, they would hide a loader that ignored them."""
    correction_biases = [(name, buffer) for name, buffer in model.named_buffers() if "correction" in name]
    for name, parameter in [*model.named_parameters(), *correction_biases]:
        if "norm" in name:
            parameter.data.normal_(float(parameter.data.mean()), 0.3)  # around 1, or around 0 if the family adds 1
        elif "A_log" in name:  # a slow decay, so that early tokens still affect the recurrent state
            parameter.data.normal_(-3, 1)
        elif parameter.dim() == 1:
            parameter.data.normal_(0, 0.3)
        else:
            parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)


def save_model(
    folder,
    family,
    seed=0,
    dtype=torch.bfloat16,
    shard_size="1GB",
    original_names=True,
    published_layers=True,
    **changes,
) -> Path:
    """Saves a model and the tokenizer in `folder`. `changes` are further keys of the language model's config.

    With `original_names`, tensors have the names of the family's published checkpoints, and otherwise those that
    transformers uses internally. `published_layers` renames Kimi K2.5's "blocks", as transformers saves them, to the
    published "layers".
    """
    model = _model_class(family).from_config(_build_config(family, changes))
    torch.manual_seed(seed)
    _randomize(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=original_names)
    if family == "kimi_k25" and published_layers:
        path = Path(folder, "model.safetensors")
        tensors = load_file(path)
        save_file({name.replace("model.blocks.", "model.layers."): t.clone() for name, t in tensors.items()}, path)
    save_tokenizer(folder)
    return Path(folder)
