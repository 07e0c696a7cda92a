"""Translates the options of `vllm serve` into raydec's settings. docs/vllm.md is the user's view of these tables."""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from raydec.cli.progress import print_status
from raydec.core.errors import SetupError

Settings = dict[str, str]  # values as text, by the setting's name

_SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
}
_RENAMED = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "data_parallel_size": "min_replicas",
    "enable_expert_parallel": "expert_parallel",
    "enable_prefix_caching": "prefix_cache",
    "max_num_seqs": "max_running",
    "max_num_batched_tokens": "max_batch_tokens",
    "max_num_queued_reqs": "max_queue",
    "shutdown_timeout": "drain_seconds",
    "kv_offloading_size": "host_cache_gb",
}
_VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}
# The options that stand for one key of `--speculative-config`.
_SPECULATIVE_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
}
# What vLLM calls some values of options that have the same name here. None leaves the setting at its default.
_VALUES: dict[str, dict[str, str | None]] = {
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "bf16"},
    "generation_config": {"vllm": "none"},
    "max_model_len": {"-1": None, "auto": None},
}
# Options that are ignored, by the reason. Those that take no value end in "!".
_NEEDLESS = {
    "raydec runs no code from a checkpoint": "trust_remote_code! code_revision model_impl",
    "tool calls and reasoning are detected from the chat template": (
        "enable_auto_tool_choice! tool_call_parser reasoning_parser enable_reasoning! chat_template_content_format"
    ),
    "the checkpoint decides, and --quantize rounds its floating-point weights": (
        "dtype quantization load_format config_format tokenizer_mode safetensors_load_strategy task runner"
    ),
    "the KV cache takes the memory that is free, unless --kv-cache-tokens says": (
        "gpu_memory_utilization kv_cache_memory_bytes swap_space block_size num_gpu_blocks_override "
        "kv_offloading_backend mamba_cache_mode mamba_ssm_cache_dtype"
    ),
    "raydec always does this": (
        "enable_chunked_prefill! async_scheduling! enable_prompt_tokens_details! enable_request_id_headers! "
        "scheduling_policy distributed_executor_backend language_model_only!"
    ),
    "raydec chooses its own kernels": (
        "attention_backend attention_config moe_backend all2all_backend compilation_config cudagraph_capture_sizes "
        "max_cudagraph_capture_size max_seq_len_to_capture optimization_level performance_mode "
        "disable_custom_all_reduce! enable_flashinfer_autotune! guided_decoding_backend structured_outputs_config"
    ),
    "raydec serves only text": (
        "limit_mm_per_prompt mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type skip_mm_profiling!"
    ),
    "a request's own seed decides": "seed",
    "raydec logs one line for each request, and never its text": (
        "disable_log_requests! enable_log_requests! disable_log_stats! disable_uvicorn_access_log! "
        "uvicorn_log_level log_level max_log_len"
    ),
}
_REASONS = {name.rstrip("!"): reason for reason, names in _NEEDLESS.items() for name in names.split()}
SWITCHES = {name.rstrip("!") for names in _NEEDLESS.values() for name in names.split() if name.endswith("!")}
SWITCHES |= {"enable_expert_parallel", "enable_prefix_caching", "enforce_eager"}
_HINTS = {
    "lora": "raydec has no LoRA; merge the adapter into the weights",
    "ssl": "raydec has no TLS; put a proxy in front",
    "otlp": "set OTEL_EXPORTER_OTLP_ENDPOINT",
    "nnodes|node_rank|master_|headless": "use --address and --ranks-per-host",
    "hf_overrides|rope_": "change config.json in a local copy",
    "default_chat_template_kwargs|override_generation_config": "each request sets its own",
}


def _origins(text: str) -> Settings:
    return {"cors_origins": ",".join(json.loads(text)) if text.startswith("[") else text}


_CONVERTERS: dict[str, Callable[[str], Settings]] = {
    "allowed_origins": _origins,
    "decode_context_parallel_size": lambda text: {"decode_context_parallel": str(int(text) > 1)},
    "enforce_eager": lambda text: {"disable_fast_paths": "cuda_graphs"} if text.lower() == "true" else {},
}


def long_name(flag: str) -> str:
    """Returns `--max-num-seqs`, `--max_num_seqs` or a short flag as a name with underscores."""
    name, dot, key = flag.lstrip("-").partition(".")
    name = name.replace("-", "_")
    return (name if flag.startswith("--") else _SHORT_NAMES.get(name, name)) + dot + key.replace("-", "_")


def is_vllm_option(name: str) -> bool:
    tables = (_RENAMED, _VARIABLES, _SPECULATIVE_KEYS, _REASONS, _CONVERTERS, ["speculative_config"])
    return any(name.partition(".")[0] in table for table in tables)


def own_value(name: str, value: str) -> str | None:
    """Translates the value of an option that has the same name in both."""
    return _VALUES.get(name, {}).get(value.lower(), value)


def _speculation(config: dict[str, Any]) -> Settings:
    """The gate chooses each step's depth, so vLLM's fixed number becomes its limit."""
    method = str(config.pop("method", ""))
    settings = {}
    if "mtp" in method or method.startswith(("ngram", "suffix")):
        settings["drafter"] = "mtp" if "mtp" in method else "ngram"
    if model := config.pop("model", None):
        settings["drafter"] = "ngram" if model == "[ngram]" else str(model)
    if method and not settings:
        raise SetupError(f"--speculative-config: the method {method!r:.40} needs a model")
    for key, name in (("num_speculative_tokens", "max_depth"), ("draft_tensor_parallel_size", "drafter_tp")):
        if key in config:
            settings[name] = str(config.pop(key))
    if "revision" in config:
        raise SetupError("--speculative-config: a drafter's revision is not supported; download it to a folder")
    if config:
        print_status(f"Ignoring these keys of --speculative-config: {', '.join(config)}")
    return settings


def _as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def translate(options: Mapping[str, str]) -> Settings:
    """Takes options for which `is_vllm_option` holds, and says which of them are ignored."""
    settings: Settings = {}
    speculative: dict[str, Any] = {}
    ignored: dict[str, list[str]] = {}  # by reason
    for full_name, value in options.items():
        name, _, key = full_name.partition(".")
        try:
            if name in _REASONS:
                ignored.setdefault(_REASONS[name], []).append(_as_flag(full_name))
            elif name in _RENAMED:
                settings[_RENAMED[name]] = value
            elif name in _VARIABLES:
                os.environ[_VARIABLES[name]] = value
            elif name in _CONVERTERS:
                settings |= _CONVERTERS[name](value)
            elif key or name in _SPECULATIVE_KEYS:
                speculative[key or _SPECULATIVE_KEYS[name]] = value
            else:
                speculative |= json.loads(value)
        except (ValueError, TypeError):
            raise SetupError(f"{_as_flag(name)} can't be {value!r:.80}") from None
    for reason, flags in ignored.items():
        print_status(f"Not needed: {', '.join(flags)} ({reason})")
    return settings | _speculation(speculative)


def unsupported_error(names: list[str], own_names: Collection[str]) -> SetupError:
    """Names every option that is neither raydec's nor one of vLLM's that it knows, each with a hint if there is one."""
    entries = []
    for name in names:
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, name)), None)
        close = difflib.get_close_matches(name, [*own_names, *_RENAMED], n=1, cutoff=0.85)
        hint = hint or (f"did you mean {_as_flag(close[0])}?" if close else None)
        entries.append(_as_flag(name) + (f" ({hint})" if hint else ""))
    return SetupError(f"not supported: {', '.join(entries)}")
