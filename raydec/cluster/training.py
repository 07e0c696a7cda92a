"""Runs `raydec train-drafter` with several data-parallel workers, on Ray Train."""

import logging
import os
from typing import Any

import ray
import torch

from raydec.cluster.process_tuning import set_wakeup_preemption
from raydec.cluster.ray_session import start_local_ray
from raydec.core.errors import SetupError
from raydec.engine.startup.machine import usable_cores
from raydec.training.job import TrainingJob
from raydec.training.run import ProgressCallback, TrainingRun
from raydec.training.setup import TrainingSetup


def _run_worker(config: dict[str, Any]) -> None:
    """The training loop of one worker. Workers on the same node divide its cores between them."""
    from ray import train

    num_local_workers = train.get_context().get_local_world_size()
    set_wakeup_preemption(True)
    torch.set_num_threads(config["job"].engine.threads or max(usable_cores() // num_local_workers, 1))
    TrainingRun(**config, workers_here=num_local_workers).run()


def train_on_ray(
    job: TrainingJob, setup: TrainingSetup, show: ProgressCallback, workers: int, address: str | None
) -> None:
    """Trains on the cluster at `address`, or on a private one. The job's folder must be visible to every worker."""
    try:
        from ray.train import RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer
    except ImportError as error:
        raise SetupError("training with several workers needs Ray Train; install raydec's `train` extra") from error
    os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")  # otherwise each progress line is printed twice
    on_gpu = setup.resolved.on_gpu
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            start_local_ray(num_cpus=workers + 1, num_gpus=workers if on_gpu else 0)
        trainer = TorchTrainer(
            _run_worker,
            train_loop_config={"job": job, "setup": setup, "show": show},
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=on_gpu),
            run_config=RunConfig(storage_path=str(job.working_folder / "ray")),
        )
        trainer.fit()
    except TrainingFailedError as error:
        cause = str(error).strip().splitlines()[-1]
        raise SetupError(f"a worker failed (the same command resumes the run): {cause}") from error
    finally:
        ray.shutdown()
