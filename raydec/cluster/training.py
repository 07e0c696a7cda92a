"""Runs a training job's workers on Ray Train."""

import logging
import os
from typing import Any

import ray
import torch

from raydec.cluster.launch import start_local_ray
from raydec.cluster.process_tuning import set_preempting
from raydec.core.errors import SetupError
from raydec.engine.startup.machine import usable_cores
from raydec.training.job import TrainingJob
from raydec.training.run import Show, TrainingRun
from raydec.training.setup import Setup


def _work(config: dict[str, Any]) -> None:
    from ray import train

    here = train.get_context().get_local_world_size()
    set_preempting(True)
    torch.set_num_threads(config["job"].engine.threads or max(usable_cores() // here, 1))
    TrainingRun(**config, workers_here=here).run()


def train_on_ray(job: TrainingJob, setup: Setup, show: Show, workers: int, address: str | None) -> None:
    """Every worker must see the job's folder."""
    try:
        from ray.train import RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer
    except ImportError as error:
        raise SetupError("several workers need Ray Train: install raydec's `train` extra") from error
    os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")  # or each line of progress shows twice
    on_gpu = setup.resolved.on_gpu
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            start_local_ray(workers + 1, workers * on_gpu)
        TorchTrainer(
            _work,
            train_loop_config={"job": job, "setup": setup, "show": show},
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=on_gpu),
            run_config=RunConfig(storage_path=str(job.work / "ray")),
        ).fit()
    except TrainingFailedError as error:
        raise SetupError(
            f"a worker failed, and the same command resumes: {str(error).strip().splitlines()[-1]}"
        ) from error
    finally:
        ray.shutdown()
