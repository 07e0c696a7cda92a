"""The entry point for a Serve config or a KubeRay RayService: `import_path: raydec.cluster.from_config:build`."""

import asyncio
import hashlib
import os
from dataclasses import replace
from functools import partial
from typing import Any

from ray import serve

from raydec.cluster.application import build_application
from raydec.cluster.deployment import Deployment
from raydec.cluster.launch import make_deployment
from raydec.cluster.retry import retry_storage_errors
from raydec.core.errors import SetupError
from raydec.core.settings import SECRET_VARIABLES, ServeSettings
from raydec.engine.startup.resolve import resolve_config
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.telemetry.tracing import export_protocol

# A stream can't fail over between replicas that differ in any of these settings, so the Helm chart never changes one
# in place.
BINDING_SETTINGS = (
    "model",
    "revision",
    "tp",
    "pp",
    "expert_parallel",
    "decode_context_parallel",
    "quantize",
    "activation_dtype",
    "drafters",
    "verifier",
    "max_model_len",
    "kv_cache_tokens",
    "kv_cache_dtype",
    "resident_tokens",
    "kernels",
)


def _stable_deployment_id(resolved: ResolvedConfig) -> str:
    """Returns an id that two configs share exactly when the replicas of one can serve the routers of the other.

    Processes find each other in the status store by this id, so old and new ones cooperate during a rolling update.
    """
    binding_values = [getattr(resolved.settings, name) for name in BINDING_SETTINGS]
    identity = (resolved.target.source, resolved.limits, binding_values)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def read_deployment(arguments: dict[str, Any]) -> Deployment:
    """Validates a Serve config's `args`, and resolves them against the model."""
    for name, variable in SECRET_VARIABLES.items():
        if name in arguments:
            raise SetupError(
                f"{name} can't be in a Serve config, which Ray displays and logs; set {variable} on every node instead"
            )
    keys = {name: os.environ.get(variable) for name, variable in SECRET_VARIABLES.items()}
    export_protocol()  # raises on invalid tracing variables, before any actor starts
    settings = ServeSettings.from_mapping(arguments | {"address": "auto"} | keys)
    resolved, _ = resolve_config(settings, replicas_here=0)
    return replace(make_deployment(resolved, settings.api_key, settings.admin_key), id=_stable_deployment_id(resolved))


def build(arguments: dict[str, Any]) -> serve.Application:
    """Builds the application from the keys of raydec's config file. The Serve config must name it `raydec`."""
    read = partial(asyncio.to_thread, read_deployment, arguments)
    return build_application(asyncio.run(retry_storage_errors(read)))
