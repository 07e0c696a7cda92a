"""Counts and compiles a decode step's sparse attention at GLM-5's sizes, which no shape of the selftest has."""

import pytest

from tests.gpu.test_dry_run import run_python

COMPILE = """
import sys
from dataclasses import replace
from raydec.core.scheduling.step_plan import Segment
from raydec.models.cache_config import CacheConfig
from raydec.models.layers.mlp import MlpSpec
from raydec.models.layers.sparse_mla import IndexerSpec, SparseMlaSpec
from raydec.models.sharding import Shard
from raydec.models.spec import LayerSpec
from raydec.selftest.compile_checks import _compile
from raydec.selftest.compiler import KernelLaunch
from raydec.selftest.dry_run.recorder import Recorder, RecordingKernels
from raydec.selftest.generated import generated_decoder
from raydec.selftest.shapes import SHAPES
from raydec.worker.gpu_model_runner import GpuModelRunner

kimi = SHAPES["kimi int4"]
indexer = IndexerSpec(num_heads=32, head_dim=128, rope_interleave=True)
sizes = vars(kimi.layers[0].attention) | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
layer = LayerSpec(SparseMlaSpec(**sizes, top_k=2048, indexer=indexer), MlpSpec(512))
kernels = RecordingKernels(int(sys.argv[1]), Recorder())
launches = []
kernels.launch = lambda operation, *launch: launches.append((operation, KernelLaunch(*launch)))
decoder = generated_decoder(replace(kimi, layers=(layer,)), kernels, 4096, Shard(0, 4))
GpuModelRunner(decoder, CacheConfig(num_pages=256), 4096, None).run([Segment("a", [0], 0, [0], num_sampled=1)])

outside_the_layer = 3  # the embedding, the final norm and the head
assert len(launches) == layer.attention.num_launches + layer.mlp.num_launches + outside_the_layer, len(launches)
for wanted in ("indexer", "mla"):
    figures = _compile([launch for operation, launch in launches if operation == wanted], kernels.tiles)
    assert figures["tensor cores"] != "none" and not figures["spills"], (wanted, figures)
"""


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["90", "100"])
def test_it_compiles_without_spills_and_has_the_launches_that_the_planner_counts(architecture):
    run_python("-c", COMPILE, architecture)
