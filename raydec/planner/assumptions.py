"""All that a prediction takes on trust: a device's figures, and how a model behaves. Each can be changed by name."""

import difflib
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from typing import Any

from raydec.core.errors import SetupError


def _figure(about: str, default: Any = MISSING, low: float = 0.0, high: float = 1e9) -> Any:
    return field(default=default, metadata={"help": about, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    name: str
    on_gpu: bool = True
    memory_gb: float = _figure("a device's memory", low=0.01)
    reserve_gb: float = _figure("of it, for activations and graphs", 3.0)
    bandwidth_gb: float = _figure("read from it a second, at peak", low=0.01)
    bandwidth_efficiency: float = _figure("the share reached: the kernels' target", 0.75, 0.01, 1)
    tflops: float = _figure("dense bf16 products, at peak", low=1e-4)
    compute_efficiency: float = _figure("the share reached", 0.5, 0.01, 1)
    host_gpus: int = _figure("GPUs that the link joins", 8, 1, 1024)
    link_gb: float = _figure("a second into each over it", 25.0, 0.01)
    network_gb: float = _figure("a second into each from further off", 25.0, 0.01)
    sum_16k_us: float = _figure("to sum 16 KiB over the ranks", 20.0)
    sum_128k_us: float = _figure("128 KiB", 20.0)
    sum_1m_us: float = _figure("1 MiB; a slower link overrules these", 20.0)
    kernel_us: float = _figure("to start a kernel", 1.5)
    step_us: float = _figure("the host's time a step", 500.0)
    stream_us: float = _figure("and for each stream in it", 30.0)
    row_us: float = _figure("to sample a row", 5.0)
    draft_call_us: float = _figure("a round trip to the drafter", 300.0)
    depth_exponent: float = _figure("n tokens of a stream wake the experts of n^this at random", 0.75, 0, 1)
    width_exponent: float = _figure("and n streams, of n^this; 1 is no overlap", 0.85, 0, 1)
    draft_layers: int = _figure("of the assumed block drafter", 5, 1, 64)

    def changed(self, values: Mapping[str, str]) -> "Assumptions":
        return replace(self, **_parsed(values))


FIGURES: dict[str, Field[Any]] = {figure.name: figure for figure in fields(Assumptions) if figure.metadata}


def _parsed(values: Mapping[str, str]) -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for name, text in values.items():
        if name not in FIGURES:
            nearest = difflib.get_close_matches(name, FIGURES, 1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"they are {', '.join(FIGURES)}"
            raise SetupError(f"unknown assumption {name!r:.80}: {hint}")
        kind, rule = int if FIGURES[name].type is int else float, FIGURES[name].metadata
        try:
            numbers[name] = kind(text)
        except ValueError:
            numbers[name] = float("nan")
        if not rule["low"] <= numbers[name] <= rule["high"]:
            wanted = "an integer" if kind is int else "a number"
            raise SetupError(f"{name} must be {wanted} from {rule['low']:g} to {rule['high']:g}, not {text!r:.40}")
    return numbers


def own_device(name: str, values: Mapping[str, str]) -> Assumptions:
    numbers = _parsed(values)
    if missing := [key for key, figure in FIGURES.items() if figure.default is MISSING and key not in numbers]:
        raise SetupError(f"a GPU's figures need {' and '.join(missing)}")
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
