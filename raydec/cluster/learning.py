"""The Serve deployment behind `--learn`, which keeps a trainer running. Nothing that serves depends on it."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import BRIEF_OPENMP_SPIN, run_only_when_idle, set_wakeup_preemption
from raydec.cluster.replica.actors import describe_failure
from raydec.engine.startup.machine import usable_cores
from raydec.telemetry.logs import log
from raydec.training.live.folder import LearningFolder

_MIN_BACKOFF_SECONDS = 1
_MAX_BACKOFF_SECONDS = 120  # a trainer that lasts this long is restarted after the least backoff
_MARKER_AMOUNT = 0.001  # of a custom resource: enough to be placed on its node


def _learn(deployment: Deployment, workers_here: int = 1) -> None:
    import torch

    from raydec.training.live.learner import Learner

    torch.set_num_threads(max(usable_cores() // workers_here, 1))
    Learner(deployment.resolved).run()


def _run_train_worker(config: dict[str, Any]) -> None:
    from ray import train

    set_wakeup_preemption(True)
    _learn(config["deployment"], train.get_context().get_local_world_size())


class TrainerActor:
    """Trains in its own process, or drives Ray Train's workers, which end with it. `run` only ever raises."""

    def run(self, deployment: Deployment) -> None:
        settings = deployment.settings
        assert settings.learn
        if not settings.learn_workers:
            for name, value in BRIEF_OPENMP_SPIN.items():
                os.environ.setdefault(name, value)
            run_only_when_idle()
            _learn(deployment)
            return
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")
        folder = LearningFolder(settings.learn)
        folder.create()
        storage = folder.path / "ray"  # Ray Train requires one, though nothing here reads it
        shutil.rmtree(storage, ignore_errors=True)
        resources: dict[str, float] = {settings.learn_resource: 1, "CPU": 0} if settings.learn_resource else {"CPU": 1}
        on_gpu = deployment.resolved.on_gpu
        TorchTrainer(
            _run_train_worker,
            train_loop_config={"deployment": deployment},
            scaling_config=ScalingConfig(
                num_workers=settings.learn_workers,
                use_gpu=on_gpu,
                resources_per_worker=resources | ({"GPU": 1} if on_gpu else {}),
            ),
            run_config=RunConfig(storage_path=str(storage)),
        ).fit()


class Learning:
    """Starts a `TrainerActor`, and another each time that one fails."""

    async def __init__(self, deployment: Deployment) -> None:  # type: ignore[misc]
        self._deployment = deployment
        self._task = asyncio.create_task(self._keep_training())

    async def _keep_training(self) -> None:
        marker = self._deployment.settings.learn_resource
        # With Ray Train, each worker takes the whole of a node's marker, so the actor that drives them takes none.
        resources = {marker: _MARKER_AMOUNT} if marker and not self._deployment.settings.learn_workers else {}
        actor_class: Any = ray.remote(TrainerActor)
        backoff_seconds = 0
        while True:
            started_at = time.monotonic()
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            strategy = "DEFAULT" if resources else here
            trainer = actor_class.options(num_cpus=0, resources=resources, scheduling_strategy=strategy).remote()
            try:
                await trainer.run.remote(self._deployment)
            except Exception as error:
                log("trainer_lost", "warning", cause=describe_failure(error).strip().splitlines()[-1])
            finally:
                ray.kill(trainer)
            if time.monotonic() - started_at > _MAX_BACKOFF_SECONDS:
                backoff_seconds = 0
            backoff_seconds = min(2 * backoff_seconds + _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            await asyncio.sleep(backoff_seconds)

    async def __del__(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task
