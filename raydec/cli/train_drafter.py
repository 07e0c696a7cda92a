"""raydec train-drafter"""

import math
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from raydec.cli.progress import TimedLines, say
from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.models.weights.source import read_json
from raydec.training.job import TrainingJob
from raydec.training.prompts import read_prompts
from raydec.training.report import CHART_FILE, REPORT_FILE, in_words

_LEAST_MINUTES = 0.25


def train_drafter(
    model: Annotated[str, typer.Argument(help="The target: a hub id or a folder.")],
    prompts: Annotated[Path, typer.Option(help="JSONL, JSON, CSV, or a prompt on each line.")],
    out: Annotated[Path, typer.Option(help="A new folder for the drafter.")],
    minutes: Annotated[float, typer.Option(help="For the whole run, over all tries at it.")] = 30.0,
    init: Annotated[str | None, typer.Option(help="A DFlash drafter to start from.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, max=32, help="By default 2 on a CPU, and 5 on a GPU.")] = None,
    block_size: Annotated[
        int | None, typer.Option(min=2, max=64, help="Drafts a pass, plus 1. By default 4 on a CPU, and 8 on a GPU.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=4, max=4096, help="The longest answer to learn from.")] = 256,
    disk_gb: Annotated[float, typer.Option(help="The most that captured states may take.")] = 8.0,
    workers: Annotated[int, typer.Option(min=1, max=1024, help="More than 1 run on Ray Train.")] = 1,
    address: Annotated[str | None, typer.Option(help="A Ray cluster for the workers, instead of starting one.")] = None,
    revision: Annotated[str | None, typer.Option(help="The target's hub branch, tag or commit.")] = None,
    quantize: Annotated[str, typer.Option(metavar="none|int4", help="As the target will be served.")] = "none",
    kernels: Annotated[str, typer.Option(metavar="auto|gpu|cpu|reference")] = "auto",
) -> None:
    """Train a drafter for a model, on its own answers to your prompts. After a kill, the same command resumes."""
    began = time.time()
    if not _LEAST_MINUTES <= minutes < math.inf:
        raise SetupError(f"--minutes must be a number of at least {_LEAST_MINUTES}, not {minutes}")
    if not disk_gb > 0:
        raise SetupError(f"--disk-gb must be above 0, not {disk_gb}")
    engine = EngineSettings(
        model=model, revision=revision, quantize=quantize, kernels=kernels, drafter="none", kv_cache_tokens=32768
    )
    job = TrainingJob(
        engine=engine, prompts=read_prompts(prompts), out=out.expanduser().resolve(), minutes=minutes, began=began,
        init=init, layers=layers, block_size=block_size, max_tokens=max_tokens, disk_gb=disk_gb,
    )  # fmt: skip
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # beside another job, threads that spin are ten times slower
    from raydec.training.run import TrainingRun
    from raydec.training.setup import set_up

    with set_up(job) as setup:
        if setup.too_long:
            say(f"{setup.too_long} prompts are too long to learn from, and are left out")
        if workers == 1 and not address:
            try:
                TrainingRun(job, setup, TimedLines()).run()
            except OSError as error:
                raise SetupError(f"{error}; the same command resumes the run") from error
        else:
            from raydec.cluster.ray_environment import configure_ray

            configure_ray(local=not address)
            from raydec.cluster.training import train_on_ray

            train_on_ray(job, setup, TimedLines(), workers, address)
    print(in_words(read_json(job.out / REPORT_FILE)))
    charted = (job.out / CHART_FILE).exists()
    print(f"The chart is {out / CHART_FILE}." if charted else "For a chart, install raydec's `charts` extra.")
    print(f"Serve it with --drafter {out}")
