"""Draws a simulation's chart: traffic, replicas and time to first token over time, and the streams' speeds."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from raydec.planner.simulator.fleet import SimulationResult
from raydec.planner.simulator.report import policy_name, stream_speeds

_NUM_BINS = 120  # along the time axis


def _first_token_p90_by_bin(result: SimulationResult, bin_seconds: float) -> list[float]:
    """Returns the p90 time to first token of the requests that arrived in each bin, or NaN for an empty bin."""
    binned = defaultdict(list)
    for request in result.requests:
        if request.first_token_at is not None:
            index = min(int(request.arrival.seconds / bin_seconds), _NUM_BINS - 1)
            binned[index].append(request.first_token_at - request.arrival.seconds)
    return [float(np.percentile(binned[index], 90)) if index in binned else np.nan for index in range(_NUM_BINS)]


def draw_chart(results: list[SimulationResult], title: str, path: Path) -> None:
    """Saves four panels to `path`, with one colour per speculation policy."""
    figure = Figure((11, 6.2), layout="constrained")
    (traffic_axes, latency_axes), (replica_axes, speed_axes) = figure.subplots(2, 2)
    arrival_times = [request.arrival.seconds for request in results[0].requests]
    edges, bin_seconds = np.linspace(0, max(arrival_times[-1], 1), _NUM_BINS + 1, retstep=True)
    bin_centres = edges[:-1] + bin_seconds / 2
    arrival_rates = np.histogram(arrival_times, edges)[0] / bin_seconds
    traffic_axes.stairs(arrival_rates, edges / 60, fill=True, color="0.8", label="arrived")

    for index, result in enumerate(results):
        name = policy_name(result.policy)
        colour = f"C{index}"
        refusal_times = [request.arrival.seconds for request in result.requests if request.refusal]
        if refusal_times:
            refusal_rates = np.histogram(refusal_times, edges)[0] / bin_seconds
            traffic_axes.stairs(refusal_rates, edges / 60, color=colour, label=f"refused, {name}")

        final_counts = (result.seconds, *result.replicas[-1][1:])  # extends the lines to the end of the run
        seconds, num_allocated, num_ready = np.array([*result.replicas, final_counts]).T
        replica_axes.step(seconds / 60, num_allocated, where="post", color=colour)
        replica_axes.step(seconds / 60, num_ready, ":", where="post", color=colour)

        latencies = _first_token_p90_by_bin(result, float(bin_seconds))
        latency_axes.plot(bin_centres / 60, latencies, ".-", color=colour, ms=3, lw=1)

        if speeds := stream_speeds(result):
            percentiles = np.linspace(0, 99, 100)  # the fastest 1% would stretch the axis
            speed_axes.plot(np.percentile(speeds, percentiles), percentiles, color=colour, label=name)

    traffic_axes.set(ylabel="requests per second", xlabel="minutes")
    replica_axes.set(ylabel="replicas allocated, and ready (dotted)", xlabel="minutes", ylim=0)
    replica_axes.yaxis.get_major_locator().set_params(integer=True)
    latency_axes.set(ylabel="seconds to the first token, p90", xlabel="minutes", yscale="log")
    speed_axes.set(ylabel="percentile of streams", xlabel="tokens per second", xlim=0)
    for axes in (traffic_axes, speed_axes):
        _, labels = axes.get_legend_handles_labels()
        if labels:
            axes.legend()
    figure.suptitle(title, parse_math=False, fontsize=11)
    figure.savefig(path, dpi=90)
