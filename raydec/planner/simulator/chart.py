"""Draws a simulation: its traffic, its fleet and its waits over time, and the spread of streams' speeds."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from raydec.planner.simulator.fleet import SimulationResult
from raydec.planner.simulator.report import policy_name, stream_speeds

_BINS = 120


def _waits(run: SimulationResult, width: float) -> list[float]:
    """The 90th percentile among each bin's arrivals."""
    binned = defaultdict(list)
    for answer in run.answers:
        if answer.first_token is not None:
            binned[min(int(answer.arrival.seconds / width), _BINS - 1)].append(
                answer.first_token - answer.arrival.seconds
            )
    return [float(np.percentile(binned[index], 90)) if index in binned else np.nan for index in range(_BINS)]


def draw(runs: list[SimulationResult], title: str, path: Path) -> None:
    figure = Figure((11, 6.2), layout="constrained")
    (traffic, waits), (fleet, speeds) = figure.subplots(2, 2)
    arrived = [answer.arrival.seconds for answer in runs[0].answers]
    edges, width = np.linspace(0, max(arrived[-1], 1), _BINS + 1, retstep=True)
    traffic.stairs(np.histogram(arrived, edges)[0] / width, edges / 60, fill=True, color="0.8", label="arrived")
    for index, run in enumerate(runs):
        name, colour = policy_name(run.policy), f"C{index}"
        if refused := [answer.arrival.seconds for answer in run.answers if answer.refusal]:
            traffic.stairs(np.histogram(refused, edges)[0] / width, edges / 60, color=colour, label=f"refused, {name}")
        when, held, ready = np.array([*run.replicas, (run.seconds, *run.replicas[-1][1:])]).T
        fleet.step(when / 60, held, where="post", color=colour)
        fleet.step(when / 60, ready, ":", where="post", color=colour)
        waits.plot((edges[:-1] + width / 2) / 60, _waits(run, float(width)), ".-", color=colour, ms=3, lw=1)
        if found := stream_speeds(run):
            shares = np.linspace(0, 99, 100)  # the fastest few would stretch the axis
            speeds.plot(np.percentile(found, shares), shares, color=colour, label=name)
    traffic.set(ylabel="requests a second", xlabel="minutes")
    fleet.set(ylabel="replicas held, and ready (dotted)", xlabel="minutes", ylim=0)
    fleet.yaxis.get_major_locator().set_params(integer=True)
    waits.set(ylabel="seconds to the first token, p90", xlabel="minutes", yscale="log")
    speeds.set(ylabel="percentile of streams", xlabel="tokens a second", xlim=0)
    for axes in (traffic, speeds):
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.suptitle(title, parse_math=False, fontsize=11)
    figure.savefig(path, dpi=90)
