"""Ray's GPUs are only numbers, so placement can be tried without any."""

import subprocess
import sys

SCRIPT = """
import sys
from raydec.cluster.ray_environment import configure_ray
configure_ray(local=True)
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from raydec.cluster.application import bundles
from raydec.cluster.launch import make_deployment, start_local_ray
from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolve import resolve_config

settings = ServeSettings(model=sys.argv[1], drafter=sys.argv[1], tp=2, kernels="gpu")
deployment = make_deployment(resolve_config(settings, replicas_here=0)[0], None)
start_local_ray(1, 2)
strategy = PlacementGroupSchedulingStrategy(ray.util.placement_group(bundles(deployment)), 0)

@ray.remote(num_cpus=0, scheduling_strategy=strategy)
class Holder:
    def gpus(self):
        return ray.get_gpu_ids()

shares = [deployment.drafter_gpus, deployment.rank_gpus(1), deployment.rank_gpus(0)]
holders, found = [], []
for share in shares:
    holders.append(Holder.options(num_gpus=share).remote())
    found += ray.get(holders[-1].gpus.remote(), timeout=90)
print(*found)
"""


def test_a_draft_model_shares_the_gpu_of_rank_0_even_when_it_is_placed_first(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = subprocess.run([sys.executable, "-c", SCRIPT, tiny()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    drafter, follower, leader = done.stdout.splitlines()[-1].split()
    assert drafter == leader != follower
