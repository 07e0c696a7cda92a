"""Starts a real WorkerGroup on a real Ray that advertises GPUs it doesn't have, and records where actors land.

Ray treats a GPU as a number, so it places actors just as it would with real ones. Only the actors' methods that need a
device are replaced. test_gpu_placement.py runs this as a program, because Ray must be configured before it is imported.

usage: python pretend_gpus.py MODEL FOLDER, which writes FOLDER/placement.json
"""

from raydec.cluster.ray_environment import configure_ray

configure_ray(local=True)

# ruff: noqa: E402
import asyncio
import json
import os
import signal
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydec.cluster.application import replica_bundles
from raydec.cluster.launch import make_deployment
from raydec.cluster.ray_session import shutting_down_ray, start_local_ray
from raydec.cluster.replica.drafter_actor import DrafterActor
from raydec.cluster.replica.rank import Rank
from raydec.cluster.replica.worker_group import WorkerGroup
from raydec.cluster.transport.channel import new_secret
from raydec.cluster.transport.messages import ReplicaStatus
from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolve import resolve_config

NUM_RANKS = 4
RANKS_PER_HOST = 2
TIMEOUT_SECONDS = 180  # an actor that doesn't fit in its bundle would wait for ever
MODEL = sys.argv[1]
FOLDER = Path(sys.argv[2])


def report_gpus():
    """Writes the ids of the GPUs that Ray gave this actor to a file named after its process."""
    (FOLDER / f"{os.getpid()}.gpus").write_text(json.dumps(ray.get_gpu_ids()))


def gpus_of(process):
    return json.loads((FOLDER / f"{process.pid}.gpus").read_text())


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.05)


class RankWithoutDevice(Rank):
    def import_modules(self):
        return None

    def load(self, rendezvous):
        report_gpus()

    def hidden_state_openers(self):
        return {}

    def run_engine(self, follower_addresses, replica_address):
        threading.Event().wait()

    def run_follower(self):
        threading.Event().wait()


class DrafterWithoutDevice(DrafterActor):
    def load(self):
        report_gpus()

    def run(self, engine_address, hidden_state_openers):
        threading.Event().wait()


@ray.remote(num_cpus=0)
class GroupOwner:
    """Owns the worker group from inside the placement group, as a replica does."""

    async def secret_once_drafter_is_placed(self):
        await wait_until(lambda: any(FOLDER.glob("*.gpus")))
        return new_secret()

    async def place(self, deployment):
        # Ray doesn't place an actor until its arguments are ready. Only ranks take the secret, so making it a pending
        # result places the drafter before any of them.
        secret = ray.get_runtime_context().current_actor.secret_once_drafter_is_placed.remote()
        status = ReplicaStatus()
        warmed_up = asyncio.Event()
        warmed_up.set()
        with patch("raydec.cluster.replica.worker_group.DrafterActor", DrafterWithoutDevice):
            group = WorkerGroup(deployment, RankWithoutDevice, secret, status)
            await group.start(None, warmed_up)
            (first_drafter,) = status.drafters

            # Its replacement is placed after all of the ranks.
            supervisor = asyncio.create_task(group.supervise_drafter(lambda: None))
            os.kill(first_drafter.pid, signal.SIGKILL)
            await wait_until(lambda: status.drafters not in ([], [first_drafter]))
            supervisor.cancel()
        return {
            "ranks": [gpus_of(process) for process in status.ranks],
            "first_drafter": gpus_of(first_drafter),
            "restarted_drafter": gpus_of(status.drafters[0]),
        }


@ray.remote(num_cpus=0)
def assigned_gpus():
    return ray.get_gpu_ids()


def main():
    settings = ServeSettings(model=MODEL, drafter=MODEL, tp=NUM_RANKS, ranks_per_host=RANKS_PER_HOST, kernels="gpu")
    resolved, _ = resolve_config(settings, replicas_here=0)
    deployment = make_deployment(resolved, api_key=None)
    bundles = replica_bundles(deployment)
    with shutting_down_ray():
        start_local_ray(num_cpus=1, num_gpus=NUM_RANKS)
        # All of the bundles are on this one node. Each stands for a host, and Ray gives it GPUs of its own.
        placement_group = ray.util.placement_group(bundles)
        strategies = [PlacementGroupSchedulingStrategy(placement_group, index) for index in range(len(bundles))]
        calls = [
            assigned_gpus.options(num_gpus=bundle["GPU"], scheduling_strategy=strategy).remote()
            for bundle, strategy in zip(bundles, strategies, strict=True)
        ]
        hosts = ray.get(calls, timeout=TIMEOUT_SECONDS)

        owner = GroupOwner.options(scheduling_strategy=strategies[0]).remote()
        actors = ray.get(owner.place.remote(deployment), timeout=TIMEOUT_SECONDS)
        (FOLDER / "placement.json").write_text(json.dumps({"hosts": hosts} | actors))


if __name__ == "__main__":
    main()
