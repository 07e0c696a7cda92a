"""`raydec train-drafter`: trains a drafter, in this process or on Ray Train."""

import math
import os
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from raydec.cli.options import MODEL_HELP
from raydec.cli.progress import ProgressPrinter, print_status
from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.models.weights.source import read_json
from raydec.training.job import TrainingJob
from raydec.training.prompts import read_prompts
from raydec.training.report import CHART_FILE, REPORT_FILE, summarize_report

_MIN_MINUTES = 0.25
_KV_CACHE_TOKENS = 32768  # the size of the target's KV cache while it answers the prompts


def train_drafter(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[
        Path, typer.Option(help="A file of prompts like your traffic: JSONL, JSON, CSV, or one prompt per line.")
    ],
    out: Annotated[Path, typer.Option(help="A new folder to write the drafter to.")],
    minutes: Annotated[
        float, typer.Option(help="The time budget of the whole run. Time spent before a resume counts too.")
    ] = 30.0,
    architecture: Annotated[
        Literal["dflash", "eagle3"] | None,
        typer.Option(help="The kind of drafter. By default dflash; eagle3 learns faster on a CPU."),
    ] = None,
    init: Annotated[str | None, typer.Option(help="The hub id or folder of a drafter to train further.")] = None,
    layers: Annotated[
        int | None,
        typer.Option(min=1, max=32, help="A DFlash drafter's number of layers. By default, 2 on a CPU and 5 on a GPU."),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=64,
            help="The size of a draft block, which is one more than the tokens drafted in a pass. "
            "By default, 4 on a CPU and 8 on a GPU.",
        ),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=4, max=4096, help="The most tokens that the target generates for each prompt.")
    ] = 256,
    disk_gb: Annotated[
        float, typer.Option(help="The most disk space, in GB, for the target's captured hidden states.")
    ] = 8.0,
    workers: Annotated[
        int, typer.Option(min=1, max=1024, help="The number of training workers. Several need the `train` extra.")
    ] = 1,
    address: Annotated[
        str | None, typer.Option(help="The address of a Ray cluster to run the workers on, instead of this machine.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of the target on the hub.")] = None,
    quantize: Annotated[
        str,
        typer.Option(metavar="none|int4|int8", help="How to quantise the target. Give the value that you serve with."),
    ] = "none",
    kernels: Annotated[
        str, typer.Option(metavar="auto|gpu|cpu|reference", help="Which kernels run the target, as for `raydec serve`.")
    ] = "auto",
    tp: Annotated[int, typer.Option(help="The target's tensor-parallel size, on this machine's devices.")] = 1,
    pp: Annotated[int, typer.Option(help="The target's pipeline-parallel size, on this machine's devices.")] = 1,
) -> None:
    """Train a drafter on a model's own answers to your prompts. Repeat the command to resume an interrupted run."""
    start_time = time.time()
    if not _MIN_MINUTES <= minutes < math.inf:
        raise SetupError(f"--minutes must be a number of at least {_MIN_MINUTES}, not {minutes}")
    if not disk_gb > 0:  # written this way to refuse NaN too
        raise SetupError(f"--disk-gb must be above 0, not {disk_gb}")
    engine_settings = EngineSettings(
        model=model,
        revision=revision,
        quantize=quantize,
        kernels=kernels,
        tp=tp,
        pp=pp,
        drafter="none",
        kv_cache_tokens=_KV_CACHE_TOKENS,
    )
    if engine_settings.num_ranks > 1 and (workers > 1 or address):
        raise SetupError("--tp and --pp run on this machine, so they can't be given with --workers or --address")
    job = TrainingJob(
        engine=engine_settings,
        prompts=read_prompts(prompts),
        out=out.expanduser().resolve(),
        minutes=minutes,
        started_at=start_time,
        architecture=architecture,
        init=init,
        layers=layers,
        block_size=block_size,
        max_tokens=max_tokens,
        disk_gb=disk_gb,
    )
    _run_job(job, workers, address)
    print(summarize_report(read_json(job.out / REPORT_FILE)))
    if (job.out / CHART_FILE).exists():
        print(f"The chart is {out / CHART_FILE}.")
    else:
        print("For a chart, install raydec's `charts` extra.")
    print(f"Serve it with --drafter {out}")


def _run_job(job: TrainingJob, num_workers: int, ray_address: str | None) -> None:
    """Runs the job in this process, or on Ray Train if it has several workers or a cluster."""
    # OpenMP reads this when torch is imported. Threads that spin-wait are ten times slower beside another busy job.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from raydec.training.run import TrainingRun
    from raydec.training.setup import set_up

    with set_up(job) as setup:
        if setup.num_too_long:
            print_status(f"{setup.num_too_long} prompts are too long to learn from, and are left out")
        if num_workers == 1 and not ray_address:
            try:
                TrainingRun(job, setup, ProgressPrinter()).run()
            except OSError as error:
                raise SetupError(f"{error}; the same command resumes the run") from error
        else:
            from raydec.cluster.ray_environment import configure_ray

            configure_ray(local=not ray_address)  # Ray reads its environment variables on import
            from raydec.cluster.training import train_on_ray

            train_on_ray(job, setup, ProgressPrinter(), num_workers, ray_address)
