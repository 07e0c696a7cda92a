"""Whole models on the Triton kernels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist

from raydec import LLM, SamplingParams
from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.core.settings import EngineSettings
from raydec.core.speculation.cost_model import BatchShape, ModelCost, StepCostModel
from raydec.engine.startup.build import build_kernels, build_runner
from raydec.engine.startup.gpu import cases_for
from raydec.engine.startup.resolve import resolve_config
from raydec.models.sharding import all_shards
from raydec.worker.collectives import join_store, min_across_ranks, open_store
from raydec.worker.gpu_model_runner import GpuModelRunner
from raydec.worker.nccl import NcclGroup
from raydec_kernels import load_kernels
from tests.checkpoints import FAMILIES, save_model
from tests.engine.test_same_tokens import essence
from tests.gpu.recording import Recording
from tests.models.passes import TOKENS, assert_same_logits, our_logits, their_logits

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, `raydec selftest` checks this in bf16")
# The interpreter runs a program at a time, and a head is a program.
FEW_HEADS = {
    "deepseek_v3": {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2},
    "laguna": {"num_attention_heads_per_layer": [2, 4], "num_hidden_layers": 2, "sliding_window": 5}
    | {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_attention_heads": 2},
}
FEW_HEADS["qwen3_5_moe_text"] = FEW_HEADS["qwen3_5_text"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    @cache
    def make(family):
        changes = {"num_attention_heads": 2} | FEW_HEADS.get(family, {})
        return str(save_model(tmp_path_factory.mktemp(family), family, **changes))

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(small, family):
    ours = our_logits(small(family), TOKENS[:7], kernels="gpu")
    assert_same_logits(ours, their_logits(small(family), tokens=TOKENS[:7]))


@pytest.mark.parametrize("family", ["laguna", "qwen3_5_text"])
def test_the_engine_keeps_promise_one_and_draws_as_the_cpu_does(small, family):
    options = SamplingParams(max_tokens=7, seed=3, logprobs=1, logit_bias={3: 12, 4: 12}, presence_penalty=0.1)
    prompt, settings = [3, 4, 3, 4, 4], {"max_running": 2, "state_snapshots": 0, "kv_cache_tokens": 64}
    plain = LLM(small(family), kernels="gpu", drafter="none", **settings).generate(prompt, options)
    drafted = LLM(small(family), kernels="gpu", depth=3, **settings).generate(prompt, options)
    assert essence(drafted) == essence(plain)
    assert 0 < drafted.speculation.accepted < drafted.speculation.drafted
    assert plain.tokens == LLM(small(family), **settings).generate(prompt, options).tokens


@pytest.mark.parametrize("family", ["deepseek_v3", "laguna", "qwen3_5_moe_text"])
@torch.inference_mode()
def test_one_recorded_step_serves_any_mix_and_padding_changes_no_real_row(small, family):
    resolved, _ = resolve_config(EngineSettings(model=small(family), kernels="gpu", kv_cache_tokens=96, max_running=3))
    kernels = build_kernels(resolved)
    eager = build_runner(resolved, resolved.target, kernels)
    graphs, done = GpuModelRunner(eager.model, eager.cache_config, 96, Recording(kernels).capture), [0, 0, 0]
    for counts in ([10, 0, 0], [7, 0, 2]):
        segments = [
            Segment("", TOKENS[at : at + n], at, [2 * s + 1, 2 * s], 2, StateUpdate(2 - s, at, at + n, not at))
            for s, (at, n) in enumerate(zip(done, counts, strict=True))
            if n
        ]
        done = [at + n for at, n in zip(done, counts, strict=True)]
        for ours, theirs in zip(graphs.run(segments), eager.run(segments), strict=True):
            assert torch.equal(ours, theirs)
    assert list(graphs.forward.graphs) == [10]


@pytest.mark.parametrize("read", [float, bool, lambda x: x.tolist(), lambda x: x[x > 0], lambda x: torch.tensor([1])])
def test_the_recording_refuses_a_step_that_a_graph_would(read):
    x = torch.ones(1)
    with pytest.raises((AssertionError, TypeError)):
        Recording(load_kernels("gpu", 1)).capture(lambda: read(x))


def test_a_resident_budget(small):
    settings = {"resident_tokens": 64, "max_batch_tokens": 32}
    ours = our_logits(small("qwen3"), TOKENS[:100], 32, kernels="gpu", **settings)
    assert_same_logits(ours, our_logits(small("qwen3"), TOKENS[:100], 32, **settings))


def test_the_nccl_group_on_gloo_transfers(tiny):
    """The two back ends share their methods."""
    resolved, _ = resolve_config(EngineSettings(model=tiny("gpt_oss"), kv_cache_tokens=64, max_running=1, threads=1))
    master = open_store("127.0.0.1")

    def gloo(store, rank, size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(store, rank, size, options)

    def rank(index, shard):
        store = join_store("127.0.0.1", master.port)
        group = NcclGroup(store, shard, torch.device("cpu"), gloo)
        runner = build_runner(resolved, resolved.target, build_kernels(resolved), shard, group)
        logits, _ = runner.run([Segment("a", TOKENS[:20], 0, [0, 1], 20)])
        return logits, min_across_ranks(store, index, 8)(10 - index), group

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(rank, range(8), all_shards(4, 2, False)))
    assert torch.equal(results[0][0], our_logits(tiny("gpt_oss"), TOKENS[:20], tp=4, pp=2))
    assert {least for _, least, _ in results} == {3}


def test_start_up_checks_the_kernels_that_a_model_uses(tiny):
    def cases(family, **settings):
        return set(cases_for(resolve_config(EngineSettings(model=tiny(family), **settings))[0].target)) - {
            "matmul",
            "norm",
            "sampling",
        }

    assert cases("llama") == {"attention"}
    assert cases("deepseek_v3", kv_cache_dtype="fp8", quantize="int4") == {
        "mla over fp8",
        "int4",
        "int4 experts, by sigmoid",
    }
    assert cases("qwen3_5_text") == {"attention", "delta"}
    assert cases("gpt_oss") == {"attention", "attention in a window, with sinks", "experts"}


def test_the_gate_knows_that_tokens_within_a_bucket_are_paid_for():
    model = ModelCost(1e9, 1e11, 0, 0, 0, on_gpu=True)
    padded, exact = (StepCostModel(each).predict for each in (model, replace(model, on_gpu=False)))
    few, most, more = (BatchShape(1, tokens, 1, 1, 1) for tokens in (17, 20, 21))
    assert padded(few) == padded(most) < padded(more)
    assert exact(few) < exact(most)
