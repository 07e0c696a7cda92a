"""The planner's step times for this machine, against measured ones. It is shown no model's timings."""

from dataclasses import replace
from statistics import fmean

from loadtests.models import DENSE_MODEL, GRANITE
from loadtests.report import Report
from loadtests.steps import CONTEXT, Subject
from raydec.core.settings import EngineSettings
from raydec.planner.assumptions import FIGURES
from raydec.planner.configs import read_subject
from raydec.planner.probe import measure_cpu
from raydec.planner.roofline import build_roofline, decode_work


def _compare(report: Report, model: str) -> None:
    """The machine is probed before and after, since its speed drifts."""
    timed, before = Subject(model, 2048), measure_cpu()
    (curve, _), after = timed.curves(with_width=False), measure_cpu()
    measured = {name: pair for name in FIGURES if len({*(pair := (getattr(before, name), getattr(after, name)))}) > 1}
    report.note("the probes", measured)
    assumed = replace(before, **{name: fmean(pair) for name, pair in measured.items()})  # type: ignore[arg-type]
    roofline = build_roofline(read_subject(EngineSettings(model=model), assumed.draft_layers), assumed)
    for tokens, (milliseconds, experts) in curve.items():
        predicted = 1e3 * sum(roofline.step(decode_work(1, tokens, CONTEXT + tokens)))
        found = {"predicted ms": predicted, "measured ms": milliseconds, "error": predicted / milliseconds - 1}
        if experts:
            found |= {
                "predicted experts": roofline.experts_touched(roofline.target.work, 1, tokens),
                "experts": experts,
            }
        report.check(f"{model}, {tokens} tokens, within 20%", found, abs(found["error"]) <= 0.2)


def main() -> None:
    report = Report("predictions", "steps of one stream, measured in one process, beside `raydec plan --gpu cpu`")
    for model in (GRANITE, DENSE_MODEL):
        _compare(report, model)
    report.finish()


if __name__ == "__main__":
    main()
