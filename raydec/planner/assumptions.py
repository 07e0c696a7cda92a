"""All that a prediction takes on trust: a device's figures, and how a model behaves. Each can be changed by name."""

from dataclasses import MISSING, dataclass
from typing import Any

from raydec.core.errors import SetupError
from raydec.planner.figures import figure, figures_of


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    name: str
    on_gpu: bool = True
    memory_gb: float = figure("a device's memory", low=0.01)
    reserve_gb: float = figure("memory kept for activations and graphs", 3.0)
    bandwidth_gb: float = figure("GB read a second, at peak", low=0.01)
    bandwidth_efficiency: float = figure("the share of peak bandwidth reached", 0.75, 0.01, 1)
    tflops: float = figure("dense bf16 products, at peak", low=1e-4)
    compute_efficiency: float = figure("the share of peak arithmetic reached", 0.5, 0.01, 1)
    host_gpus: int = figure("GPUs that a host's link joins", 8, 1, 1024)
    link_gb: float = figure("GB a second into a GPU, within a host", 25.0, 0.01)
    network_gb: float = figure("GB a second into a GPU, between hosts", 25.0, 0.01)
    sum_16k_us: float = figure("to sum 16 KiB over the ranks", 20.0)
    sum_128k_us: float = figure("to sum 128 KiB", 20.0)
    sum_1m_us: float = figure("to sum 1 MiB, unless the link is slower", 20.0)
    kernel_us: float = figure("to start a kernel", 1.5)
    step_us: float = figure("the host's time a step", 500.0)
    stream_us: float = figure("the host's time a stream in a step", 30.0)
    row_us: float = figure("to sample a row", 5.0)
    draft_call_us: float = figure("a round trip to the drafter", 300.0)
    depth_exponent: float = figure("n tokens of a stream wake the experts of n^this at random", 0.75, 0, 1)
    width_exponent: float = figure("the same for n streams; 1 is no overlap", 0.85, 0, 1)
    draft_layers: int = figure("layers of the assumed block drafter", 5, 1, 64)


FIGURES = figures_of(Assumptions)


def own_device(name: str, numbers: dict[str, Any]) -> Assumptions:
    if missing := [key for key, each in FIGURES.items() if each.default is MISSING and key not in numbers]:
        raise SetupError(f"a custom GPU needs --assume {','.join(f'{key}=N' for key in missing)}")
    return Assumptions(name=name, **numbers)


def _linked(name: str, memory: float, bandwidth: float, tflops: float, link: float, *sums: float) -> Assumptions:
    """Peaks are NVIDIA's. The sums are all-reduces on 8 GPUs, from ai-dynamo/aiconfigurator's measurements."""
    return Assumptions(
        name=name, memory_gb=memory, bandwidth_gb=bandwidth, tflops=tflops, link_gb=link, network_gb=50.0,
        sum_16k_us=sums[0], sum_128k_us=sums[1], sum_1m_us=sums[2],
    )  # fmt: skip


GPUS = {
    gpu.name: gpu
    for gpu in (
        _linked("b200", 180, 7700, 2250, 900, 8.1, 9.4, 17),
        _linked("h200", 141, 4800, 989, 450, 5.3, 8.0, 14),
        _linked("h100", 80, 3350, 989, 450, 5.2, 7.9, 15),
        Assumptions(name="rtx3090", memory_gb=24, bandwidth_gb=936, tflops=71, link_gb=56, host_gpus=2),
    )
}
