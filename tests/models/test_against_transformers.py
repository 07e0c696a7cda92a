"""Compares our forward pass with transformers', in float32 on the same weights."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from loadtests.models import GRANITE
from raydec import LLM, SamplingParams
from raydec.models.config import read_spec
from raydec.models.weights.source import locate_model
from tests.checkpoints import FAMILIES, MORE_FAMILIES, edit_config, oracle, save_model
from tests.hub import small_model
from tests.models.marks import slow_except
from tests.models.passes import TOKENS, assert_same_logits, our_logits, their_logits


@pytest.mark.parametrize("kernels", slow_except(["cpu", "reference"], ["cpu"]))
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match(tiny, family, kernels):
    assert_same_logits(our_logits(tiny(family), kernels=kernels), their_logits(tiny(family)))


@pytest.mark.parametrize("family", slow_except(MORE_FAMILIES, ["glm_moe_dsa"]))
def test_further_families_match_on_each_layout_in_any_chunks_and_after_rejected_drafts(tiny, family):
    folder = tiny(family)
    expected = their_logits(folder, family)
    has_experts = read_spec(locate_model(folder)).layers[-1].mlp.num_experts > 0
    for layout in ({"tp": 4, "pp": 2}, {"tp": 2, "expert_parallel": has_experts}, {}):
        logits = our_logits(folder, **layout)
        assert_same_logits(logits, expected)
    assert torch.equal(logits, our_logits(folder, chunk=7, max_batch_tokens=7))
    llm = LLM(folder, drafter=tiny("llama"), depth=3)
    sampling = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    drafted = llm.generate(TOKENS[:20], sampling)
    assert drafted.speculation.drafted > drafted.speculation.accepted
    assert drafted.tokens == llm.generate(TOKENS[:20], sampling, max_depth=0).tokens


# For each multimodal model, prefixes of tensor names that its published checkpoints have.
PUBLISHED_PREFIXES = {
    "kimi_k25": ["language_model.model.layers.1.mlp.experts.0.up_proj.weight", "vision_tower.", "mm_projector."],
    "qwen3_5": ["model.language_model.layers.0.linear_attn.in_proj_qkv.weight", "model.visual."],
    "qwen3_5_moe": ["model.language_model.layers.0.mlp.shared_expert_gate.weight", "model.visual."],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED_PREFIXES)
def test_a_multimodal_checkpoint_loads_without_its_vision_tower(tiny, family):
    names = load_file(f"{tiny(family)}/model.safetensors")
    assert all(any(name.startswith(prefix) for name in names) for prefix in PUBLISHED_PREFIXES[family])
    assert_same_logits(our_logits(tiny(family)), their_logits(tiny(family), family))


def test_kimi_k2_loads_as_deepseek_v3_and_its_mtp_layer_is_ignored(tmp_path):
    expected = their_logits(save_model(tmp_path, "deepseek_v3", n_group=1, topk_group=1, num_hidden_layers=2))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    edit_config(tmp_path, model_type="kimi_k2")
    assert_same_logits(our_logits(tmp_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match(tiny, family):
    model = oracle(tiny(family))
    tokens = TOKENS[:20]
    for _ in range(30):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    greedy = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    assert LLM(tiny(family)).generate(TOKENS[:20], greedy).tokens == tokens[20:]


LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
YARN_ROPE = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 1e4,
}
# A family, and the arguments to `save_model` that make its checkpoint differ from the usual one.
VARIANTS = {
    "several files": ("llama", {"shard_size": "40KB"}),
    "float16": ("llama", {"dtype": torch.float16}),
    "float32 and a tied LM head": ("granitemoe", {"dtype": torch.float32, "tie_word_embeddings": True}),
    "MoE in every second layer": (
        "qwen3_moe",
        {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []},
    ),
    "linear RoPE": ("llama", {"rope_parameters": LINEAR_ROPE}),
    "YaRN": ("qwen3", {"rope_parameters": YARN_ROPE}),
    "Llama 3 RoPE": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "a window in later layers": ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
    "a window in all layers": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 30}),
    "MLA without q_lora_rank": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "MLA with biases": ("deepseek_v3", {"attention_bias": True, "n_shared_experts": 2}),
    "a gate per element": (
        "laguna",
        {"gating": "per-element", "moe_router_logit_softcapping": 1.5, "attention_bias": True},
    ),
    "Qwen3.5 with transformers' names": ("qwen3_5_moe_text", {"original_names": False, "attention_bias": True}),
    "Laguna with transformers' names": ("laguna", {"original_names": False}),
    "Mixtral with transformers' names": ("mixtral", {"original_names": False}),
    "MiniMax with transformers' names": ("minimax_m2", {"original_names": False}),
    "Qwen3-VL with transformers' expert matrices": ("qwen3_vl_moe", {"original_names": False}),
    "Kimi with layers named blocks": ("kimi_k25", {"published_layers": False}),
    "Kimi with transformers' names": ("kimi_k25", {"original_names": False}),
}


@pytest.mark.parametrize("variant", slow_except(VARIANTS, ["several files"]))
def test_logits_match_for_checkpoint_variants(tmp_path, variant):
    family, changes = VARIANTS[variant]
    assert_same_logits(our_logits(save_model(tmp_path, family, **changes)), their_logits(tmp_path, family))
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("shard_size" in changes)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@torch.no_grad()
def test_a_real_models_tokens_and_logits_match(family):
    name = small_model() if family == "llama" else GRANITE
    messages = [{"role": "user", "content": "Say three times: the tide turns at noon."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    result = LLM(name, kv_cache_tokens=256).generate(messages, SamplingParams(temperature=0, max_tokens=24))
    assert result.prompt_tokens == len(prompt)
    expected = oracle(name)(torch.tensor([prompt + result.tokens])).logits[0]
    assert expected[len(prompt) - 1 : -1].argmax(-1).tolist() == result.tokens
    torch.testing.assert_close(our_logits(name, prompt + result.tokens), expected, rtol=1e-3, atol=3e-3)
