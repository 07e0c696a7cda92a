"""`raydec check`: runs the checks of a real checkpoint, cheapest first, and prints a line for each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from raydec.check.finding import Finding
from raydec.cli.options import MODEL_HELP, ConfigOption, merge_settings, with_setting_flags
from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings

_NUM_PROMPTS = 8


def _findings(settings: EngineSettings, prompts: Path | None, load: bool) -> Iterator[Finding]:
    from raydec.bench.workloads import BUILT_IN_PROMPTS, MIXED, read_workloads, select_workloads
    from raydec.check.running import check_running
    from raydec.check.tensors import check_tensors
    from raydec.check.text import check_template, check_tokenizer
    from raydec.engine.startup.resolve import resolve_config

    chats = select_workloads(read_workloads(prompts or BUILT_IN_PROMPTS), [MIXED])[MIXED][:_NUM_PROMPTS]
    resolved, tokenizer = resolve_config(settings, replicas_here=0)
    target = resolved.target
    yield Finding("config", "ok", f"{target.spec.family}, with {len(target.spec.layers)} layers")
    models = {"tensors": target} | {f"drafter {name}": model for name, model in resolved.model_drafters.items()}
    can_load = True
    for subject, model in models.items():
        finding = check_tensors(subject, model, target)
        can_load &= finding.verdict == "ok"
        yield finding
    yield check_tokenizer(tokenizer, target.source.small_files(), resolved.chat_template)
    yield check_template(tokenizer, resolved.limits)
    if load and can_load:
        try:
            yield from check_running(settings, resolved, chats)
        except SetupError as error:
            yield Finding("perplexity", "skipped", f"it can't be loaded here: {error}")


@with_setting_flags(EngineSettings)
def check(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    prompts: Annotated[Path | None, typer.Option(help="A prompt file to measure on, as `raydec bench` takes.")] = None,
    load: Annotated[
        bool, typer.Option(help="Download and load the weights, if memory holds them, to measure them.")
    ] = True,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Check that a model, and any --drafter, are read right: tensors, tokenizer, template, perplexity, acceptance."""
    has_failed = False
    for finding in _findings(merge_settings(EngineSettings, config, flags | {"model": model}), prompts, load):
        print(f"{finding.verdict:8}{finding.subject}: {finding.detail}", flush=True)
        has_failed |= finding.verdict == "failed"
    raise typer.Exit(int(has_failed))
