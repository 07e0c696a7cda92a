"""What can be known before loading gets one clear message."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raydec import LLM, SamplingParams, SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup import memory_budget
from raydec.engine.startup import resolve as preparing
from tests.checkpoints import edit_config, save_tokenizer

NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "my model")


def refusal(model, **settings):
    with pytest.raises(SetupError) as caught:
        preparing.resolve_config(EngineSettings.from_mapping({"model": str(model), **settings}))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_missing_folder_and_a_file(folder):
    assert "there is no folder" in refusal(folder / "nothing")
    assert "give the folder" in refusal(folder / "config.json")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; these are: deepseek_v3, gpt_oss"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"num_key_value_heads": 3}, "8 attention heads don't divide among 3"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE type 'dynamic'"),
        ({"num_hidden_layers": 1}, "is not part of the llama model"),
    ],
)
def test_a_config_that_cannot_be_served(folder, changes, words):
    edit_config(folder, **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (None, f"{NORM} is missing"),
        (torch.ones(71), f"{NORM} has shape [71]; the config implies [72]"),
        (torch.ones(72, dtype=torch.int8), f"{NORM} is I8"),
    ],
)
def test_a_bad_tensor(folder, tensor, words):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items() if name != NORM}
    save_file(tensors | ({} if tensor is None else {NORM: tensor}), folder / "model.safetensors")
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("name", "cut", "absent"),
    [
        ("model.safetensors", "is cut off", "has no model.safetensors"),
        ("config.json", "is not valid JSON", "config.json: No such file"),
        ("tokenizer.json", "can't be read", "has no tokenizer"),
    ],
)
def test_a_file_that_is_cut_off_or_absent(folder, name, cut, absent):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    assert cut in refusal(folder)
    (folder / name).unlink()
    assert absent in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_file_saved_on_windows_reads_the_same(tiny, folder, name, encoding):
    (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    chat, greedy = [{"role": "user", "content": "hello"}], SamplingParams(temperature=0, max_tokens=5)
    assert LLM(folder).generate(chat, greedy) == LLM(tiny("llama")).generate(chat, greedy)


def compressed(layout="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 8} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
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
        ("llama", {"quantization_config": compressed(num_bits=8)}, "int8 weights"),
        ("llama", {"quantization_config": compressed(actorder="group")}, "actorder"),
        ("llama", {"quantization_config": compressed() | {"transform_config": {"a": 1}}}, "transform_config"),
        ("llama", {"quantization_config": compressed() | {"ignore": ["re:("]}}, "malformed"),
        ("llama", {"quantization_config": compressed()}, "slices of 52 inputs"),
        ("llama", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ("llama", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
    ],
)
def test_maths_that_is_not_ours_is_refused_from_the_config_alone(tiny, tmp_path, family, changes, words):
    shutil.copy(f"{tiny(family)}/config.json", tmp_path)
    edit_config(tmp_path, **changes)
    assert words in refusal(tmp_path)


def test_layouts_that_cannot_work(tiny):
    assert "more than this model's 3 layers" in refusal(tiny(), pp=4)
    assert "has none" in refusal(tiny("llama"), expert_parallel=True)
    assert refusal(tiny(), tp=8, expert_parallel=True).endswith("sizes that do: 1, 2, 4")


def test_a_tp_size_that_does_not_divide(tiny):
    assert refusal(tiny(), tp=3).endswith("sizes that do: 1, 2, 4, 8")


def test_a_drafter_with_another_vocabulary(tiny, folder):
    save_tokenizer(folder, ("<|end|>", "<|start|>", "<|other|>"))
    assert "another vocabulary" in refusal(tiny(), drafter=str(folder))
    assert "300 tokens against 323" in refusal(tiny(), drafter=tiny("llama", vocab_size=300))


def test_too_little_memory(tiny, monkeypatch):
    assert "lower max_model_len or kv_cache_tokens" in refusal(tiny(), kv_cache_tokens=2**31 - 1)
    monkeypatch.setattr(memory_budget, "available_memory", lambda: 10**8)
    assert "too little memory" in refusal(tiny())


@pytest.mark.parametrize(
    ("settings", "words"),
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
def test_a_bad_setting(tiny, settings, words):
    assert words in refusal(tiny(), **settings)
