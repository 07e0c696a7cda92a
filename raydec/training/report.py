"""Sums a run up, in words and in a chart."""

from pathlib import Path
from typing import Any

REPORT_FILE, CHART_FILE, REPORT_VERSION = "report.json", "report.png", 1


def in_words(report: dict[str, Any]) -> str:
    head, own = report["calibration"]["head"], report["calibration"]["probability"]
    by_position = ", ".join(f"{rate:.2f}" for rate in report["acceptance"])
    lines = [
        f"Trained for {report['training_steps']} steps on {report['answers']} answers.",
        f"On {report['held_out']} held-out prompts, acceptance by position is {by_position}: "
        f"{report['tokens_a_step']:.2f} tokens a step, from {report['tokens_a_step_before']:.2f} before training.",
        f"The confidence head is off by {head['error']:.3f} on average, with a log loss of {head['log_loss']:.3f}. "
        f"The drafter's own probability has {own['error']:.3f} and {own['log_loss']:.3f}.",
    ]
    if (speed := report["speed"]) is None:
        return "\n".join([*lines, "No time was left to measure the speed-up."])
    lines.append(
        f"Measured here on {speed['prompts']} of them, with copying: {speed['tokens_a_second']:.1f} tokens a second "
        f"against {speed['tokens_a_second_without']:.1f} without speculation, which is {speed['speed_up']:.2f} times."
    )
    return "\n".join(lines)


def write_chart(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.4), layout="constrained")
    learning, positions, calibration = figure.subplots(1, 3)
    learning.plot(*zip(*report["curve"], strict=True))
    learning.set(title="While training", xlabel="step", ylabel="first drafts right", ylim=(0, 1))
    places = range(1, len(report["acceptance"]) + 1)
    positions.bar(places, report["acceptance"])
    positions.set(title="Held out", xlabel="position in the draft", ylabel="accepted", ylim=(0, 1), xticks=places)
    calibration.plot([0, 1], [0, 1], ":", color="grey")
    for name, label in (("head", "confidence head"), ("probability", "own probability")):
        said, got, _ = zip(*report["calibration"][name]["bins"], strict=True)
        calibration.plot(said, got, "o-", label=label)
    calibration.set(title="Calibration", xlabel="confidence", ylabel="accepted")
    calibration.legend()
    figure.savefig(path, dpi=110)
