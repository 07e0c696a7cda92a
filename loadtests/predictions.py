"""Compares the step times that `raydec plan --gpu cpu` predicts with those measured on this machine.

The planner is given only its probe of the machine, and no timing of any model.
"""

from dataclasses import replace
from statistics import fmean
from typing import Any

from loadtests.models import DENSE_MODEL, GRANITE
from loadtests.report import LoadTestReport
from loadtests.steps import CONTEXT_TOKENS, StepTimer
from raydec.core.settings import EngineSettings
from raydec.planner.configs import read_planned_model
from raydec.planner.probe import measure_cpu
from raydec.planner.roofline import build_roofline, decode_shape

_MAX_RELATIVE_ERROR = 0.2


def _compare(report: LoadTestReport, model: str) -> None:
    timer = StepTimer(model, cache_tokens=2048)
    # The machine's speed drifts, so it is probed before and after the steps, and the results are averaged.
    before = measure_cpu()
    curve, _ = timer.curves(with_width=False)
    after = measure_cpu().numbers()
    changed = {name: (value, after[name]) for name, value in before.numbers().items() if value != after[name]}
    report.note("the probes", changed)
    means: dict[str, Any] = {name: fmean(values) for name, values in changed.items()}
    assumptions = replace(before, **means)

    roofline = build_roofline(read_planned_model(EngineSettings(model=model), assumptions.draft_layers), assumptions)
    for tokens, measured in curve.items():
        predicted_ms = 1e3 * roofline.step_time(decode_shape(1, tokens, CONTEXT_TOKENS + tokens)).total
        error = predicted_ms / measured.milliseconds - 1
        findings = {"predicted ms": predicted_ms, "measured ms": measured.milliseconds, "error": error}
        if measured.active_experts:
            findings |= {"predicted experts": roofline.active_experts(1, tokens), "experts": measured.active_experts}
        label = f"{model}, {tokens} tokens, within {_MAX_RELATIVE_ERROR:.0%}"
        report.check(label, findings, abs(error) <= _MAX_RELATIVE_ERROR)


def main() -> None:
    method = "steps of one stream, measured in one process, beside `raydec plan --gpu cpu`"
    report = LoadTestReport("predictions", method)
    for model in (GRANITE, DENSE_MODEL):
        _compare(report, model)
    report.finish()


if __name__ == "__main__":
    main()
