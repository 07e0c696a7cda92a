"""Every mistake that can be found before the weights are loaded is reported in a one-line `SetupError`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import LLM, SamplingParams, SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup import memory_budget
from raydec.engine.startup.resolve import resolve_config
from tests.checkpoints import edit_config, save_tokenizer

NORM_WEIGHT = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of a small model, which a test may damage."""
    return shutil.copytree(tiny("llama"), tmp_path / "my model")


def setup_error(model, **settings):
    """Returns the message with which resolving these settings fails."""
    with pytest.raises(SetupError) as caught:
        resolve_config(EngineSettings.from_mapping({"model": str(model), **settings}))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_model_path_that_is_missing_or_is_a_file(folder):
    assert "there is no folder" in setup_error(folder / "nothing")
    assert "give the folder" in setup_error(folder / "config.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; these are: deepseek_v3, deepseek_v32, glm4_moe"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"num_key_value_heads": 3}, "8 attention heads don't divide among 3"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE type 'dynamic'"),
        ({"num_hidden_layers": 1}, "is not part of the llama model"),
    ],
)
def test_a_config_that_cannot_be_served(folder, changes, message):
    edit_config(folder, **changes)
    assert message in setup_error(folder)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"{NORM_WEIGHT} is missing"),
        (torch.ones(71), f"{NORM_WEIGHT} has shape [71]; the config implies [72]"),
        (torch.ones(72, dtype=torch.int8), f"{NORM_WEIGHT} is I8"),
    ],
)
def test_a_tensor_that_is_missing_or_has_the_wrong_shape_or_type(folder, tensor, message):
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items() if name != NORM_WEIGHT}
    if tensor is not None:
        tensors[NORM_WEIGHT] = tensor
    save_file(tensors, path)
    assert message in setup_error(folder)


@pytest.mark.parametrize(
    ("name", "when_truncated", "when_missing"),
    [
        ("model.safetensors", "is cut off", "has no model.safetensors"),
        ("config.json", "is not valid JSON", "config.json: No such file"),
        ("tokenizer.json", "can't be read", "has no tokenizer"),
    ],
)
def test_a_file_that_is_truncated_or_missing(folder, name, when_truncated, when_missing):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    assert when_truncated in setup_error(folder)
    (folder / name).unlink()
    assert when_missing in setup_error(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_file_saved_on_windows_reads_the_same(tiny, folder, name, encoding):
    (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    chat = [{"role": "user", "content": "hello"}]
    greedy = SamplingParams(temperature=0, max_tokens=5)
    assert LLM(folder).generate(chat, greedy) == LLM(tiny("llama")).generate(chat, greedy)


def int4_config(**weights):
    """A compressed-tensors config for packed int4, with `weights` overriding parts of its scheme."""
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 8} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ("deepseek_v3", {"n_group": 5}, "can't form 5 groups"),
        ("qwen3_5_moe_text", {"attn_output_gate": False}, "attn_output_gate False"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers [0]"),
        ("laguna", {"gating": False}, "gating False"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "layer type 'chunked_attention'"),
        ("gpt_oss", {"experts_per_token": 3}, "experts_per_token 3"),
        ("llama", {"sliding_window": 64}, "sliding_window 64"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("kimi_k25", {"text_config": {"model_type": "llama"}}, "'llama' inside kimi_k25"),
        ("llama", {"quantization_config": int4_config(num_bits=2)}, "int2 weights"),
        ("llama", {"quantization_config": int4_config(actorder="group")}, "actorder"),
        ("llama", {"quantization_config": int4_config() | {"sparsity_config": {"a": 1}}}, "sparsity_config"),
        ("llama", {"quantization_config": int4_config() | {"ignore": ["re:("]}}, "malformed"),
        ("llama", {"quantization_config": int4_config()}, "slices of 52 inputs"),
        ("llama", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ("llama", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
    ],
)
def test_an_unsupported_model_option_is_refused_from_the_config_alone(tiny, tmp_path, family, changes, message):
    shutil.copy(f"{tiny(family)}/config.json", tmp_path)
    edit_config(tmp_path, **changes)
    assert message in setup_error(tmp_path)


def test_a_parallel_layout_that_does_not_suit_the_model(tiny):
    assert "more than this model's 3 layers" in setup_error(tiny(), pp=4)
    assert "has none" in setup_error(tiny("llama"), expert_parallel=True)
    assert setup_error(tiny(), tp=8, expert_parallel=True).endswith("sizes that do: 1, 2, 4")


def test_a_tp_size_that_does_not_divide_the_model(tiny):
    assert setup_error(tiny(), tp=3).endswith("sizes that do: 1, 2, 4, 8")


def test_a_drafter_with_another_vocabulary(tiny, folder):
    save_tokenizer(folder, ("<|end|>", "<|start|>", "<|other|>"))
    assert "another vocabulary" in setup_error(tiny(), drafter=str(folder))
    assert "300 tokens against 323" in setup_error(tiny(), drafter=tiny("llama", vocab_size=300))


def test_too_little_memory(tiny, monkeypatch):
    assert "lower max_model_len or kv_cache_tokens" in setup_error(tiny(), kv_cache_tokens=2**31 - 1)
    monkeypatch.setattr(memory_budget, "available_memory", lambda: 10**8)
    assert "too little memory" in setup_error(tiny())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dept": 3}, "did you mean depth?"),
        ({"depth": "deep"}, "depth must be auto or an integer from 0 to 64, not 'deep'"),
        ({"verifier": "lenient"}, "coupled or rejection"),
        ({"tp": 0}, "tp must be an integer of at least 1"),
        ({"max_model_len": 5000}, "past the model's 1024"),
        ({"max_model_len": 500, "kv_cache_tokens": 100}, "doesn't fit"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_a_bad_setting(tiny, settings, message):
    assert message in setup_error(tiny(), **settings)
