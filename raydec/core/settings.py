"""Every setting, with its default, its help and its range. Flags and config keys come from here."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from raydec.core.errors import SetupError
from raydec.core.request import DEFAULT_DRAFTER, MAX_DEPTH

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _setting(
    default: Any,
    kind: type,
    about: str,
    *,
    low: int = 1,
    high: int = 2**31,
    words: tuple[str, ...] = (),
    secret: bool = False,
) -> Any:
    """`words` are the choices of a text setting, or what a number may be instead.

    The value of a `secret` setting never appears in a repr or in an error message.
    """
    metadata = {"kind": kind, "help": about, "low": low, "high": high, "words": words, "secret": secret}
    return field(default=default, metadata=metadata, repr=not secret)


def _convert(name: str, value: Any, rule: Mapping[str, Any]) -> Any:
    kind, words, text = rule["kind"], rule["words"], str(value).strip()
    if text.lower() in words:
        return text.lower()
    if kind is bool and text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if (
        kind is int
        and text.isascii()
        and text.isdecimal()
        and len(text) < 20
        and rule["low"] <= int(text) <= rule["high"]
    ):
        return int(text)
    if kind is str and not words and text and not isinstance(value, bool | list | dict):
        return text
    span = f"of at least {rule['low']}" if rule["high"] == 2**31 else f"from {rule['low']} to {rule['high']}"
    wanted = [*words, *{int: [f"an integer {span}"], bool: ["true", "false"], str: [] if words else ["text"]}[kind]]
    given = "" if rule["secret"] else f", not {value!r}"
    raise SetupError(f"{name} must be {' or '.join(wanted)}{given}")


def _drafter(text: str) -> str:
    return text.lower() if text.lower() in ("ngram", "none", "mtp") else text


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: str = _setting("", str, "A hub id or a folder.")
    revision: str | None = _setting(None, str, "The hub branch, tag or commit.")
    chat_template: str | None = _setting(None, str, "A Jinja file, or its text, instead of the model's chat template.")
    tp: int = _setting(1, int, "Tensor-parallel ranks a pipeline stage.")
    pp: int = _setting(1, int, "Pipeline stages a replica.")
    expert_parallel: bool = _setting(False, bool, "Give each rank whole experts, instead of a slice of each.")
    quantize: str = _setting(
        "none", str, "int4 quantises a checkpoint's float layers on loading.", words=("none", "int4")
    )
    drafter: str = _setting("ngram", str, "ngram, none, mtp, or the hub id or folder of a drafter or a draft model.")
    drafters: str | None = _setting(
        None, str, "Further drafters that a request or the router may pick, as NAME=DRAFTER,NAME=DRAFTER."
    )
    draft_context: int = _setting(4096, int, "The latest tokens that a drafter's model attends to.", low=32)
    depth: int | str = _setting(
        "auto",
        int,
        "auto, or a fixed draft depth, which may be slower than none.",
        low=0,
        high=MAX_DEPTH,
        words=("auto",),
    )
    max_depth: int = _setting(16, int, "The deepest draft that --depth auto may verify.", low=0, high=MAX_DEPTH)
    verifier: str = _setting(
        "coupled", str, "coupled gives the same tokens as no speculation; rejection, the same distribution.",
        words=("coupled", "rejection"),
    )  # fmt: skip
    max_model_len: int | None = _setting(
        None, int, "The longest prompt and answer together. By default the model's, or what a CPU's cache holds.", low=2
    )
    kv_cache_tokens: int | None = _setting(
        None, int, "The KV cache's size. By default up to 4 GB, or what a GPU has free.", low=2
    )
    kv_cache_dtype: str = _setting(
        "auto", str, "auto is float32 on a CPU and bf16 on a GPU. fp8 takes a byte.", words=("auto", "fp8")
    )
    resident_tokens: int | None = _setting(
        None, int, "Attend to only this many tokens of a stream. Approximate: it waives the same tokens.", low=64
    )
    max_batch_tokens: int = _setting(512, int, "Tokens in one step, and so the prefill chunk.")
    max_running: int = _setting(64, int, "Requests that one replica runs at a time.")
    prefix_cache: bool = _setting(True, bool, "Reuse the keys and values of prompts seen before.")
    state_snapshots: int = _setting(
        16, int, "Prefixes that a model with sliding or recurrent layers can resume from.", low=0
    )
    kernels: str = _setting(
        "auto", str, "gpu, cpu, reference (plain torch, slow), or auto.", words=("auto", "gpu", "cpu", "reference")
    )
    threads: int | None = _setting(
        None, int, "Threads a rank. By default, the cores divided among the ranks.", high=1024
    )

    def __post_init__(self) -> None:
        if not self.model:
            raise SetupError("no model was named: give a hub id or a folder")
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                object.__setattr__(self, setting.name, _convert(setting.name, value, setting.metadata))
        object.__setattr__(self, "drafter", _drafter(self.drafter))
        if self.drafters and "none" in self.named_drafters.values():
            raise SetupError("drafters can't be used with a drafter of none; a request's max_depth of 0 does that")

    @property
    def named_drafters(self) -> dict[str, str]:
        named = {DEFAULT_DRAFTER: self.drafter} if self.drafter != "none" or self.drafters else {}
        for entry in filter(str.strip, (self.drafters or "").split(",")):
            name, _, drafter = map(str.strip, entry.partition("="))
            if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) or not drafter:
                raise SetupError(f"drafters takes NAME=DRAFTER, with a name of letters and digits, not {entry!r}")
            if name in named:
                raise SetupError(f"drafters: the name {name} is taken")
            named[name] = _drafter(drafter)
        return named

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @classmethod
    def from_mapping(cls, values: Mapping[Any, Any]) -> Self:
        """Refuses an unknown key, naming the nearest."""
        known = [setting.name for setting in fields(cls)]
        for key in values:
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, 1)
                hint = f"did you mean {nearest[0]}?" if nearest else f"the settings are {', '.join(known)}"
                raise SetupError(f"unknown setting {key!r}: {hint}")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    host: str = _setting("127.0.0.1", str, "The address to listen on.")
    port: int = _setting(8000, int, "The port to listen on.", high=65535)
    address: str | None = _setting(None, str, "A Ray cluster to join, instead of starting one.")
    drafter_mode: str = _setting(
        "actor", str, "actor runs the drafter in its own process; inline, in rank 0's.", words=("actor", "inline")
    )
    ranks_per_host: int | None = _setting(None, int, "Spreads a replica's ranks over hosts. By default one holds all.")
    routers: int = _setting(1, int, "Router processes.")
    router_resource: str | None = _setting(
        None, str, "A Ray resource that marks the nodes for routers and their proxies. By default they use the head."
    )
    min_replicas: int = _setting(1, int, "The fewest replicas. 0 scales to zero.", low=0)
    max_replicas: int | None = _setting(None, int, "The most replicas. By default, as many as the fewest.")
    scale_down_seconds: int = _setting(60, int, "How long a replica must be spare before it is stopped.")
    drain_seconds: int = _setting(30, int, "How long a stopping replica's streams may run before they move.", low=0)
    hang_seconds: int = _setting(120, int, "A step that takes longer counts as a dead replica.")
    max_queue: int = _setting(256, int, "Requests that may wait at a router. More are refused with 429.")
    max_wait_seconds: int = _setting(600, int, "A request that has waited this long for a replica gets a 503.")
    api_key: str | None = _setting(
        None, str, "A secret that clients send as a bearer token. Also RAYDEC_API_KEY.", secret=True
    )
    served_model_name: str | None = _setting(None, str, "The name that clients use. By default the model's.")
    cors_origins: str | None = _setting(None, str, "Web origins that may call the API, with commas between, or *.")
    record_rounds: str | None = _setting(
        None, str, "A folder in which each replica records its rounds of drafting, without text, for simulate."
    )
    stream_interval_ms: int = _setting(
        50, int, "Tokens after a stream's first are merged over this long.", low=0, high=1000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise SetupError(f"max_replicas ({self.max_replicas}) is below min_replicas ({self.min_replicas})")
        if (self.ranks_per_host or 0) > self.ranks:
            raise SetupError(f"ranks_per_host ({self.ranks_per_host}) is above tp times pp ({self.ranks})")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/\s*]+", origin):
                raise SetupError(f"cors_origins takes * or origins such as https://example.com, not {origin!r}")

    @property
    def origins(self) -> list[str]:
        return [origin.rstrip("/").lower() for origin in (self.cors_origins or "").replace(",", " ").split()]

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)
