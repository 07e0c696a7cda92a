"""The application as a Serve config names it, and so a RayService: `import_path: raydec.cluster.from_config:build`."""

import hashlib
import os
from dataclasses import replace
from typing import Any

from ray import serve

from raydec.cluster.application import build_application
from raydec.cluster.deployment import Deployment
from raydec.cluster.launch import make_deployment
from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolve import resolve_config
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.telemetry.tracing import export_protocol

# A stream can't move between replicas that differ in one of these, so the chart never changes one in place.
BINDING_SETTINGS = (
    "model", "revision", "tp", "pp", "expert_parallel", "quantize", "drafters", "verifier", "max_model_len",
    "kv_cache_tokens", "kv_cache_dtype", "resident_tokens", "kernels",
)  # fmt: skip


def _lineage(resolved: ResolvedConfig) -> str:
    """Equal where one's replicas can serve the other's routers, so that an update in place can roll."""
    facts = resolved.target.source, resolved.limits, [getattr(resolved.settings, name) for name in BINDING_SETTINGS]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def read_deployment(arguments: dict[str, Any]) -> Deployment:
    if "api_key" in arguments:
        raise SetupError("Serve shows and logs its config, so give api_key as RAYDEC_API_KEY on every node")
    export_protocol()
    settings = ServeSettings.from_mapping(arguments | {"address": "auto", "api_key": os.environ.get("RAYDEC_API_KEY")})
    resolved, _ = resolve_config(settings, replicas_here=0)
    return replace(make_deployment(resolved, settings.api_key), id=_lineage(resolved))


def build(arguments: dict[str, Any]) -> serve.Application:
    """`arguments` has the keys of the config file. The Serve config must call the application `raydec`."""
    return build_application(read_deployment(arguments))
