"""Small random models, saved by transformers as real ones are."""

import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, EOS = 323, 0
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ speaker or 'assistant' }}\n{% endif %}"
)
_SHARED = {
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
}


def save_tokenizer(folder, controls=("<|end|>", "<|start|>", "<|tool|>")):
    """Bytes, and 64 pairs of letters, so that a token may hold two characters or part of one."""
    merges = [(a, b) for a in string.ascii_lowercase[:8] for b in string.ascii_lowercase[:8]]
    pieces = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(controls))
    named = dict.fromkeys(("eos_token", "unk_token", "pad_token"), controls[0])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **named).save_pretrained(
        folder
    )


def save_model(folder, family, seed=0, dtype=torch.bfloat16, shard_size="1GB", **changes) -> Path:
    """Norms and biases are random too: left at 1 and 0, they would hide a loader that ignored them."""
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_(1, 0.3)
        elif parameter.dim() == 1:
            parameter.data.normal_(0, 0.3)
        else:
            parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return Path(folder)
