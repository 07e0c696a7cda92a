"""raydec selftest"""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from raydec.cli.progress import say
from raydec.core.errors import SetupError


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{name} ({_shown(v)})" if isinstance(v, dict) else f"{name} {_shown(v)}" for name, v in value.items()
        )
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def selftest(
    tp: Annotated[int, typer.Option(min=1, max=64, help="Ranks for the collectives. They may share a GPU.")] = 2,
    kernels: Literal["auto", "gpu", "cpu", "reference"] = "auto",
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Compile the GPU kernels. Needs no GPU.")
    ] = False,
    arch: Annotated[list[int] | None, typer.Option(help="With --compile-only: 86, 90 or 100. By default all.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A model to take a slice of. May be repeated.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Find and save this GPU's fastest tiles.")] = False,
    report: Annotated[Path, typer.Option("--json", help="Where the report goes.")] = Path("selftest.json"),
) -> None:
    """Check and time the kernels, the collectives and the engine on this machine's devices."""
    findings: list[dict[str, Any]] = []

    def save() -> None:
        try:
            report.write_text(json.dumps({"version": 1, "findings": findings}, indent=1) + "\n")
        except OSError as error:
            raise SetupError(f"can't write {report}: {error.strerror}") from error

    if compile_only:
        os.environ.pop("TRITON_INTERPRET", None)
    from raydec.selftest import sections

    shapes = shape or []
    run = (
        sections.compile_only(arch or [], shapes)
        if compile_only
        else sections.on_this_machine(kernels, tp, shapes, tune)
    )
    for finding in run:
        print(
            f"{'ok' if finding.passed else 'FAILED':6} {finding.name}: {_shown(finding.figures)}".rstrip(": "),
            flush=True,
        )
        findings.append(finding._asdict())
        save()
    failures = sum(not finding["passed"] for finding in findings)
    say(f"{len(findings) - failures} passed and {failures} failed. The report is in {report}")
    raise typer.Exit(bool(failures))
