"""Every private name that these tests rely on. When one moves, follow it here, and leave the snapshot alone."""

import dataclasses

from raydec.cli.main import app as command_line
from raydec.core.settings import ServeSettings
from raydec.telemetry.metrics import REPLICA_HISTOGRAMS, REPLICA_METRICS, PublishedHistogram, RouterMetrics, render
from tests.local_server import LocalServer

__all__ = ["command_line"]

# The source scan looks for calls by these names, in any file.
ERROR_CLASS = "ApiError"  # (status, code, ...)
LOG_FUNCTION = "log"  # (event, level, **fields)
SPAN_FUNCTION = "record_span"  # (..., name, ..., **attributes), which puts `raydec.` before each attribute
STATUS_FUNCTION = "status"  # any function of this name that returns the dictionaries of /status
STATUS_CLASSES = ("Process",)  # their fields are keys of /status too


def read_settings(values):
    """Every setting by its config key, given some. Raises SetupError where the config file would be refused."""
    return dataclasses.asdict(ServeSettings.from_mapping(values))


def read_config(path):
    from raydec.cli.config_file import read_config_file

    return read_settings(read_config_file(path))


def local_server(model, **settings):
    """A context manager that serves in this process, and has a `url`."""
    return LocalServer.of(model, **settings)


def trace_headers():
    """The headers from which a request continues a trace, by default."""
    from raydec.telemetry.tracing import _callers_propagators

    return [name for propagator in _callers_propagators() for name in propagator.fields]


def metrics_page():
    """The /metrics page of a deployment in which every metric has a sample."""
    router = RouterMetrics()
    router.record_drafts(1, 1)
    router.record_usage("default", None)
    replica = {f"{name}/any": 0.0 for name in REPLICA_METRICS}
    for name in REPLICA_HISTOGRAMS:
        replica |= PublishedHistogram(name).metrics()
    labels = ("chat", "raydec", "any")
    for histogram, more in (
        (router.gen_ai_duration, [""]),
        (router.gen_ai_first_token, []),
        (router.gen_ai_output_token, []),
    ):
        histogram.labels(*labels, *more).observe(1)
    return render({"any": router.text()}, {"any": replica}, {"ready": 1}, "any")


def chosen_tile(tokens):
    """The tokens, outputs, warps and stages that an sm_100 takes from the user's table, for a 512 by 512 matrix."""
    import torch

    from raydec_kernels import WeightMatrix
    from raydec_kernels.gpu import GpuKernels
    from raydec_kernels.gpu.tiles import TileTable, tuning_file

    kernels = GpuKernels(torch.device("cpu"), torch.bfloat16, TileTable(100, tuning_file()))
    weight = kernels.pack([WeightMatrix(torch.zeros(512, 512, dtype=torch.bfloat16))])
    return tuple(kernels.tiles.tile(weight, tokens))
