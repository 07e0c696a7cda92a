"""Presents the report of a training run, as text and as a chart."""

from pathlib import Path
from typing import Any

REPORT_FILE = "report.json"
REPORT_VERSION = 1
CHART_FILE = "report.png"


def summarize_report(report: dict[str, Any]) -> str:
    """Summarises the contents of `REPORT_FILE` in a few sentences."""
    head = report["calibration"]["head"]
    probability = report["calibration"]["probability"]
    by_position = ", ".join(f"{rate:.2f}" for rate in report["acceptance"])
    lines = [
        f"Trained for {report['training_steps']} steps on {report['answers']} answers.",
        f"On {report['held_out']} held-out prompts, acceptance by position is {by_position}. That gives "
        f"{report['tokens_a_step']:.2f} tokens per step, against {report['tokens_a_step_before']:.2f} before training.",
        f"The confidence head has a calibration error of {head['error']:.3f} and a log loss of {head['log_loss']:.3f}. "
        f"The drafter's own probability has {probability['error']:.3f} and {probability['log_loss']:.3f}.",
    ]
    speed = report["speed"]
    if speed is None:
        lines.append("No time was left to measure the speed-up.")
    else:
        lines.append(
            f"On this machine, {speed['prompts']} of those prompts ran at {speed['tokens_a_second']:.1f} tokens per "
            f"second with the drafter and n-gram drafts, and at {speed['tokens_a_second_without']:.1f} without "
            f"speculation: a speed-up of {speed['speed_up']:.2f}."
        )
    return "\n".join(lines)


def write_chart(report: dict[str, Any], path: Path) -> None:
    """Draws the learning curve, acceptance by draft position, and calibration. It needs matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure((11, 3.4), layout="constrained")
    learning, acceptance, calibration = figure.subplots(1, 3)

    steps, accuracies = zip(*report["curve"], strict=True)
    learning.plot(steps, accuracies)
    learning.set(title="While training", xlabel="step", ylabel="accuracy of the first draft token", ylim=(0, 1))

    positions = range(1, len(report["acceptance"]) + 1)
    acceptance.bar(positions, report["acceptance"])
    acceptance.set(title="Held out", xlabel="position in the draft", ylabel="accepted", ylim=(0, 1), xticks=positions)

    calibration.plot([0, 1], [0, 1], ":", color="grey")
    for key, label in (("head", "confidence head"), ("probability", "own probability")):
        confidences, rates, _ = zip(*report["calibration"][key]["bins"], strict=True)
        calibration.plot(confidences, rates, "o-", label=label)
    calibration.set(title="Calibration", xlabel="confidence", ylabel="accepted")
    calibration.legend()
    figure.savefig(path, dpi=110)
