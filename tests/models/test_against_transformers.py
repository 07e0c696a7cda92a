"""Our forward pass against transformers', in float32 on the same weights."""

import pytest
import torch
import transformers

from loadtests.models import GRANITE, SMALL_MODEL
from raydec import LLM, SamplingParams
from raydec.core.plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.assemble import build_kernels, build_runner
from raydec.engine.prepare import prepare
from tests.checkpoints import FAMILIES, VOCAB, save_model

TOKENS = torch.randint(VOCAB, (150,), generator=torch.Generator().manual_seed(0)).tolist()


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def our_logits(folder, tokens, kernels="cpu"):
    blueprint, _ = prepare(EngineSettings(model=str(folder), kernels=kernels, kv_cache_tokens=256))
    runner = build_runner(blueprint, blueprint.target, build_kernels(blueprint))
    return runner.logits([Segment("a", tokens, 0, list(reversed(range(16))), len(tokens))])[0]


@torch.no_grad()
def assert_same_logits(folder, kernels="cpu"):
    expected = oracle(folder)(torch.tensor([TOKENS])).logits[0]
    assert expected.std() > 0.5
    torch.testing.assert_close(our_logits(folder, TOKENS, kernels), expected, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(tiny, family, kernels):
    assert_same_logits(tiny(family), kernels)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens(tiny, family):
    model, tokens = oracle(tiny(family)), TOKENS[:20]
    for _ in range(30):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    greedy = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    assert LLM(tiny(family)).generate(TOKENS[:20], greedy).tokens == tokens[20:]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"shard_size": "40KB"}),
        ("llama", {"dtype": torch.float16}),
        ("granitemoe", {"dtype": torch.float32, "tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        (
            "qwen3",
            {
                "rope_parameters": {
                    "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1e4,
                }
            },
        ),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 64, "rope_theta": 1e4,
                }
            },
        ),
    ],
    ids=["shards", "float16", "float32", "sparse-step", "linear-rope", "yarn", "llama3-rope"],
)  # fmt: skip
def test_checkpoint_variants(tmp_path, family, changes):
    assert_same_logits(save_model(tmp_path, family, **changes))
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("shard_size" in changes)


@pytest.mark.parametrize("name", [SMALL_MODEL, GRANITE])
@torch.no_grad()
def test_real_model(name):
    messages = [{"role": "user", "content": "Say three times: the tide turns at noon."}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)
    prompt = list(prompt["input_ids"])
    done = LLM(name, kv_cache_tokens=256).generate(messages, SamplingParams(temperature=0, max_tokens=24))
    assert done.prompt_tokens == len(prompt)
    expected = oracle(name)(torch.tensor([prompt + done.tokens])).logits[0]
    assert expected[len(prompt) - 1 : -1].argmax(-1).tolist() == done.tokens
    torch.testing.assert_close(our_logits(name, prompt + done.tokens), expected, rtol=1e-3, atol=3e-3)
