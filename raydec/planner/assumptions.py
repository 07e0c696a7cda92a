"""The numbers that a prediction assumes about the hardware and the model, with presets for common GPUs."""

from dataclasses import MISSING, dataclass
from typing import Any

from raydec.core.errors import SetupError
from raydec.planner.overrides import overridable, overridable_fields


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """Describes one kind of device, and how a model behaves on it.

    The numeric fields' names are public: users set them with `--assume NAME=VALUE`, and reports list them.
    """

    name: str
    on_gpu: bool = True
    memory_gb: float = overridable("memory of one device, in GB", low=0.01)
    reserve_gb: float = overridable("memory reserved for activations and CUDA graphs, in GB", 3.0)
    bandwidth_gb: float = overridable("peak memory bandwidth, in GB/s", low=0.01)
    bandwidth_efficiency: float = overridable("fraction of peak bandwidth that kernels reach", 0.75, low=0.01, high=1)
    tflops: float = overridable("peak dense bf16 compute, in TFLOPS", low=1e-4)
    compute_efficiency: float = overridable("fraction of peak compute that kernels reach", 0.5, low=0.01, high=1)
    host_gpus: int = overridable("GPUs per host, joined by its fast link", 8, low=1, high=1024)
    link_gb: float = overridable("bandwidth into one GPU within a host, in GB/s", 25.0, low=0.01)
    network_gb: float = overridable("bandwidth into one GPU between hosts, in GB/s", 25.0, low=0.01)
    sum_16k_us: float = overridable("latency of a 16 KiB all-reduce, in microseconds", 20.0)
    sum_128k_us: float = overridable("latency of a 128 KiB all-reduce, in microseconds", 20.0)
    sum_1m_us: float = overridable("latency of a 1 MiB all-reduce, in microseconds, unless the link is slower", 20.0)
    kernel_us: float = overridable("launch time per kernel, in microseconds", 1.5)
    step_us: float = overridable("host time per step, in microseconds", 500.0)
    stream_us: float = overridable("host time per stream in a step, in microseconds", 30.0)
    row_us: float = overridable("sampling time per row of logits, in microseconds", 5.0)
    draft_call_us: float = overridable("round trip to the drafter, in microseconds", 300.0)
    depth_exponent: float = overridable(
        "n tokens of one stream activate as many experts as n^this unrelated tokens", 0.75, low=0, high=1
    )
    width_exponent: float = overridable(
        "n streams activate as many experts as n^this unrelated tokens", 0.85, low=0, high=1
    )
    draft_layers: int = overridable("layers in the assumed block drafter", 5, low=1, high=64)

    def numbers(self) -> dict[str, Any]:
        """Returns the fields that a user can override, by name."""
        return {name: getattr(self, name) for name in ASSUMPTION_FIELDS}


ASSUMPTION_FIELDS = overridable_fields(Assumptions)


def custom_device(name: str, overrides: dict[str, Any]) -> Assumptions:
    """Builds a device from the user's own numbers, which must include every field that has no default."""
    missing = [key for key, field in ASSUMPTION_FIELDS.items() if field.default is MISSING and key not in overrides]
    if missing:
        raise SetupError(f"a custom GPU needs --assume {','.join(f'{key}=N' for key in missing)}")
    return Assumptions(name=name, **overrides)


# The peaks are NVIDIA's. The all-reduce latencies are for 8 GPUs, from ai-dynamo/aiconfigurator's measurements.
# A preset without them takes the defaults, which are a guess.
_PRESETS = (
    Assumptions(
        name="b200", memory_gb=180, bandwidth_gb=7700, tflops=2250, link_gb=900, network_gb=50.0,
        sum_16k_us=8.1, sum_128k_us=9.4, sum_1m_us=17,
    ),
    Assumptions(
        name="h200", memory_gb=141, bandwidth_gb=4800, tflops=989, link_gb=450, network_gb=50.0,
        sum_16k_us=5.3, sum_128k_us=8.0, sum_1m_us=14,
    ),
    Assumptions(
        name="h100", memory_gb=80, bandwidth_gb=3350, tflops=989, link_gb=450, network_gb=50.0,
        sum_16k_us=5.2, sum_128k_us=7.9, sum_1m_us=15,
    ),
    Assumptions(name="a100", memory_gb=80, bandwidth_gb=2039, tflops=312, link_gb=300),  # the SXM part
    Assumptions(name="rtx3090", memory_gb=24, bandwidth_gb=936, tflops=71, link_gb=56, host_gpus=2),
)  # fmt: skip
GPUS = {gpu.name: gpu for gpu in _PRESETS}
