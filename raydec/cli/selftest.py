"""`raydec selftest`: runs the checks in `raydec.selftest`, prints each result and saves a report."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from raydec.cli.progress import print_status
from raydec.core.errors import SetupError

_REPORT_VERSION = 1


def _format_value(value: Any) -> str:
    """Formats a check's figures on one line. A nested dictionary goes in parentheses."""
    if isinstance(value, dict):
        parts = []
        for name, inner in value.items():
            text = _format_value(inner)
            parts.append(f"{name} ({text})" if isinstance(inner, dict) else f"{name} {text}")
        return ", ".join(parts)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _write_report(path: Path, findings: list[dict[str, Any]]) -> None:
    try:
        path.write_text(json.dumps({"version": _REPORT_VERSION, "findings": findings}, indent=1) + "\n")
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror}") from error


def selftest(
    tp: Annotated[
        int, typer.Option(min=1, max=64, help="How many ranks to test the collectives with. They may share a GPU.")
    ] = 2,
    kernels: Annotated[
        Literal["auto", "gpu", "cpu", "reference"],
        typer.Option(help="Which kernels to check. auto uses this machine's GPU if it has one."),
    ] = "auto",
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Compile the GPU kernels without running them. Needs no GPU.")
    ] = False,
    arch: Annotated[
        list[int] | None,
        typer.Option(
            help="With --compile-only, a CUDA architecture to compile for: 86, 90 or 100. May be repeated. "
            "By default, all three."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="A model whose layer sizes to test with: 'kimi int4', 'kimi nvfp4', 'kimi fp8', qwen3.5, gpt-oss or "
            "laguna. May be repeated. By default 'kimi int4' and qwen3.5, or all of them with --compile-only."
        ),
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Find this GPU's fastest matmul tile sizes, and save them for later runs.")
    ] = False,
    report: Annotated[Path, typer.Option("--json", help="The file to write the report to.")] = Path("selftest.json"),
) -> None:
    """Check and time the kernels, the collectives and the engine on this machine, with generated weights."""
    if compile_only:
        os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import, and its interpreter compiles nothing
    from raydec.selftest import sections

    if compile_only:
        results = sections.compile_only(arch or [], shape or [])
    else:
        results = sections.on_this_machine(kernels, tp, shape or [], tune)
    findings: list[dict[str, Any]] = []
    for finding in results:
        verdict = "ok" if finding.passed else "FAILED"
        print(f"{verdict:6} {finding.name}: {_format_value(finding.figures)}".rstrip(": "), flush=True)
        findings.append(finding._asdict())
        _write_report(report, findings)  # after every check, so that an interrupted run leaves its results
    num_failed = sum(not finding["passed"] for finding in findings)
    print_status(f"{len(findings) - num_failed} passed and {num_failed} failed. The report is in {report}")
    raise typer.Exit(1 if num_failed else 0)
