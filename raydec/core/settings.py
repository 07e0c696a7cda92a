"""Every setting, with its default, its help text and its valid values.

The command-line flags, the config file's keys, the Helm chart's schema and the tables in docs/configuration.md all
come from these two classes. After changing a setting, run `./run python deploy/generate.py`.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from raydec.core.errors import SetupError
from raydec.core.fast_paths import FAST_PATHS
from raydec.core.request import DEFAULT_DRAFTER, MAX_DEPTH
from raydec.core.setting_spec import setting, setting_specs

SECRET_VARIABLES = {"api_key": "RAYDEC_API_KEY", "admin_key": "RAYDEC_ADMIN_KEY"}  # that may hold these settings
_DRAFTER_KEYWORDS = ("ngram", "none", "mtp")


def is_drafter_name(text: str) -> bool:
    return re.fullmatch(r"[\w.-]{1,64}", text, re.ASCII) is not None


def normalize_drafter(text: str) -> str:
    """Lowercases a keyword such as `NGRAM`. Anything else is a hub id or a path, and keeps its case."""
    return text.lower() if text.lower() in _DRAFTER_KEYWORDS else text


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The settings of one engine. Values may be given as text: they are converted and checked on construction."""

    model: str = setting(str, default="", help="The target model: a Hugging Face hub id or a local folder.")
    revision: str | None = setting(str, default=None, help="The branch, tag or commit of the model on the hub.")
    chat_template: str | None = setting(
        str, default=None, help="A Jinja chat template to use instead of the model's own, as a file or as text."
    )
    generation_config: str = setting(
        str,
        default="auto",
        choices=("auto", "none"),
        help="With auto, the model's generation_config.json gives the temperature, top_k, top_p, min_p and "
        "repetition_penalty of a request that leaves them out. With none, OpenAI's defaults do.",
    )
    tp: int = setting(int, default=1, help="Tensor-parallel size: the number of ranks in each pipeline stage.")
    pp: int = setting(int, default=1, help="Pipeline-parallel size: the number of stages in each replica.")
    expert_parallel: bool = setting(
        bool, default=False, help="Give each tensor-parallel rank whole experts, instead of a slice of every expert."
    )
    decode_context_parallel: bool = setting(
        bool,
        default=False,
        help="Split an MLA model's KV cache over the tensor-parallel ranks by position, instead of keeping all of it "
        "on each. It then holds tp times as many tokens, and each layer takes two more collectives.",
    )
    quantize: str = setting(
        str,
        default="none",
        choices=("none", "int4", "int8"),
        help="Round a checkpoint's floating-point projections to 4 or 8 bits as they load. Even with int4, the "
        "output head, a narrow QKV projection in an MoE layer, and a smaller model that drafts get 8 bits.",
    )
    activation_dtype: str = setting(
        str,
        default="auto",
        choices=("auto", "bf16", "float32"),
        help="What a CPU rounds a matmul's input to. auto is 8-bit integers for INT4, INT8 and FP4 weights, and "
        "float32 for the rest. bf16 also uses bfloat16 for bfloat16 weights, which pays only on a CPU with "
        "AVX512-BF16. float32 never rounds. A GPU always uses 16 bits.",
    )
    drafter: str = setting(
        str,
        default="ngram",
        help="Where draft tokens come from: ngram (copied from the prompt and the output so far), mtp (the model's "
        "own multi-token prediction layer), the hub id or folder of a drafter or of a smaller model, or none to turn "
        "speculation off.",
    )
    drafters: str | None = setting(
        str,
        default=None,
        help="More drafters, as NAME=DRAFTER,NAME=DRAFTER. A request may name one; otherwise the router picks the "
        "one with the best measured speed-up.",
    )
    drafter_tp: int = setting(
        int,
        default=1,
        help="How many ways to shard a learned drafter (DFlash, EAGLE-3 or MTP): 1, or the same as tp.",
    )
    draft_context: int = setting(
        int, default=4096, minimum=32, help="How many of a request's latest tokens a drafter's model attends to."
    )
    draft_last_tap: str = setting(
        str,
        default="auto",
        choices=("auto", "before_norm", "after_norm"),
        help="Whether a learned drafter that reads the target's last layer gets it before or after the final norm. "
        "No config says, and auto follows the code that such drafters are made with.",
    )
    draft_first_row: str = setting(
        str,
        default="auto",
        choices=("auto", "anchor", "mask"),
        help="Which row of a block drafter predicts the first draft: the newest token's, or the first mask's. auto "
        "follows its config's sample_from_anchor, or else the code that wrote the config.",
    )
    depth: int | str = setting(
        int,
        default="auto",
        choices=("auto",),
        minimum=0,
        maximum=MAX_DEPTH,
        help="How many draft tokens to verify per request in each step. With auto, only those that are expected to "
        "save time are verified. A fixed number gives up the never-slower promise: it can be slower than no "
        "speculation.",
    )
    max_depth: int = setting(
        int,
        default=16,
        minimum=0,
        maximum=MAX_DEPTH,
        help="When depth is auto, the most draft tokens to verify for one request in one step.",
    )
    answer_index_tokens: int = setting(
        int,
        default=65536,
        minimum=0,
        help="When depth is auto, how many tokens of its latest answers a replica keeps in memory, to copy drafts "
        "from. 0 keeps none. Only requests with the same cache_salt share them.",
    )
    verifier: str = setting(
        str,
        default="coupled",
        choices=("coupled", "rejection"),
        help="The rule that accepts draft tokens. coupled returns the same tokens as no speculation would. rejection "
        "(rejection sampling) gives up the same-tokens promise, and keeps only the same distribution.",
    )
    max_model_len: int | None = setting(
        int,
        default=None,
        minimum=2,
        help="The most tokens in one request, prompt and output together. By default, the model's context length, "
        "or on a CPU the size of the KV cache if that is smaller.",
    )
    kv_cache_tokens: int | None = setting(
        int,
        default=None,
        minimum=2,
        help="The size of each replica's KV cache, in tokens. By default it takes up to 4 GB on a CPU, or the "
        "memory that is free on a GPU.",
    )
    kv_cache_dtype: str = setting(
        str,
        default="auto",
        choices=("auto", "bf16", "fp8"),
        help="The type of the KV cache's values. auto is float32 on a CPU and bf16 on a GPU. bf16 takes two bytes per "
        "value, and fp8 one.",
    )
    resident_tokens: int | None = setting(
        int,
        default=None,
        minimum=64,
        help="Attend to at most this many of a request's cached tokens, chosen by relevance. This is approximate, "
        "and gives up the same-tokens promise: a longer request's output may differ from full attention, and with "
        "speculation on or off.",
    )
    max_batch_tokens: int = setting(
        int, default=512, help="The most tokens in one engine step. A longer prompt is prefilled in chunks."
    )
    max_running: int = setting(int, default=64, help="The most requests that one replica runs at once.")
    prefix_cache: bool = setting(
        bool, default=True, help="Reuse the KV cache of a prompt prefix that an earlier request has computed."
    )
    host_cache_gb: int | None = setting(
        int,
        default=None,
        minimum=0,
        help="Host memory, for each replica, that keeps the prefixes which its KV cache evicts. By default, 8 for "
        "each GPU, or on a CPU what the KV cache leaves of its 4.",
    )
    state_snapshots: int = setting(
        int,
        default=16,
        minimum=0,
        help="How many snapshots of sliding-window or recurrent state to keep. A model with such layers gets a "
        "prefix cache hit only where it has a snapshot.",
    )
    kernels: str = setting(
        str,
        default="auto",
        choices=("auto", "gpu", "cpu", "reference"),
        help="Which kernels run the model. auto uses this machine's GPUs if it has any, and otherwise its CPU. "
        "reference is plain torch, and slow.",
    )
    disable_fast_paths: str | None = setting(
        str,
        default=None,
        help=f"GPU fast paths to replace with their plain ones, separated by commas: {', '.join(FAST_PATHS)}, or all.",
    )
    threads: int | None = setting(
        int,
        default=None,
        maximum=1024,
        help="CPU threads per rank. By default, the machine's cores are divided among the ranks. On a Ray cluster, "
        "each rank also reserves this many CPUs.",
    )

    def __post_init__(self) -> None:
        if not self.model:
            raise SetupError("no model was named: give a hub id or a folder")
        for name, spec in setting_specs(type(self)).items():
            value = getattr(self, name)
            is_unset = value is None and spec.default is None
            if not is_unset:
                object.__setattr__(self, name, spec.convert(name, value))
        object.__setattr__(self, "drafter", normalize_drafter(self.drafter))
        if self.drafters and "none" in self.named_drafters.values():
            raise SetupError(
                "drafters can't be used with a drafter of none; to turn speculation off for one request, "
                "give it a max_depth of 0"
            )
        if self.drafter_tp not in (1, self.tp):
            raise SetupError(f"drafter_tp must be 1 or the same as tp ({self.tp}), not {self.drafter_tp}")
        if self.decode_context_parallel and self.resident_tokens:
            raise SetupError("decode_context_parallel can't be used with resident_tokens")
        if unknown := self.disabled_fast_paths - set(FAST_PATHS):
            raise SetupError(f"disable_fast_paths takes {', '.join(FAST_PATHS)} or all, not {min(unknown)!r}")

    @property
    def disabled_fast_paths(self) -> frozenset[str]:
        """The names in `disable_fast_paths`."""
        names = frozenset((self.disable_fast_paths or "").lower().replace(",", " ").split())
        return names - {"all"} | frozenset(FAST_PATHS) if "all" in names else names

    @property
    def named_drafters(self) -> dict[str, str]:
        """Every drafter, by the name that a request selects it with. Empty when speculation is off."""
        named = {}
        if self.drafter != "none" or self.drafters:
            named[DEFAULT_DRAFTER] = self.drafter
        for entry in filter(str.strip, (self.drafters or "").split(",")):
            name, _, drafter = map(str.strip, entry.partition("="))
            if not is_drafter_name(name) or not drafter:
                raise SetupError(f"drafters takes NAME=DRAFTER, with a name of letters and digits, not {entry!r}")
            if name in named:
                raise SetupError(f"drafters: the name {name} is taken")
            named[name] = normalize_drafter(drafter)
        return named

    @property
    def num_ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.tp * self.pp

    @classmethod
    def from_mapping(cls, values: Mapping[Any, Any]) -> Self:
        """Builds the settings from config keys. An unknown key is refused, with the closest known one as a hint."""
        known = list(setting_specs(cls))
        for key in values:
            if key not in known:
                closest = difflib.get_close_matches(str(key), known, n=1)
                hint = f"did you mean {closest[0]}?" if closest else f"the settings are {', '.join(known)}"
                raise SetupError(f"unknown setting {key!r}: {hint}")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    """The settings of a deployment: those of its engines, and those of its routers, HTTP API and autoscaler."""

    host: str = setting(str, default="127.0.0.1", help="The network address that the HTTP server listens on.")
    port: int = setting(int, default=8000, maximum=65535, help="The port that the HTTP server listens on.")
    address: str | None = setting(
        str, default=None, help="The address of a Ray cluster to join. By default, a private one is started here."
    )
    drafter_mode: str = setting(
        str,
        default="actor",
        choices=("actor", "inline"),
        help="Where the drafter runs. actor gives it a process of its own, which can restart alone. inline runs it "
        "in the ranks, which saves a round trip and a wait for the device in each step, but then a drafter's crash is "
        "the replica's too.",
    )
    swap_drafters: bool = setting(
        bool,
        default=False,
        help="Let `raydec drafter load` load drafters that read the target's hidden states. Rank 0 then keeps each "
        "cached token's states unprojected, which takes several times the memory. learn implies it.",
    )
    learn: str | None = setting(
        str,
        default=None,
        help="A folder in which to train the default drafter on this server's traffic. It holds what users wrote, "
        "and every replica and trainer must be able to write to it. Its `current` is a drafter that any server can "
        "load.",
    )
    learn_disk_gb: int = setting(int, default=8, help="The most disk space that learn's captured requests may take.")
    learn_workers: int = setting(
        int,
        default=0,
        minimum=0,
        maximum=1024,
        help="How many Ray Train workers learn, each on a device of its own. With 0, one process learns on the CPU, "
        "and only while no replica has a request.",
    )
    learn_resource: str | None = setting(
        str, default=None, help="A custom Ray resource that marks the trainers' nodes. Each worker takes 1 of it."
    )
    ranks_per_host: int | None = setting(
        int,
        default=None,
        help="How many of a replica's ranks go on each host of a Ray cluster. By default, one host holds them all.",
    )
    routers: int = setting(
        int, default=1, help="The number of router processes, which serve the API and queue requests for replicas."
    )
    router_resource: str | None = setting(
        str,
        default=None,
        help="A custom Ray resource that marks the nodes on which routers and their HTTP proxies run. By default "
        "they run on the head node.",
    )
    min_replicas: int = setting(
        int, default=1, minimum=0, help="The fewest replicas that the autoscaler keeps. 0 allows scaling to zero."
    )
    max_replicas: int | None = setting(
        int,
        default=None,
        help="The most replicas that the autoscaler may run. By default, the same as min_replicas, and at least 1.",
    )
    scale_down_seconds: int = setting(
        int,
        default=60,
        help="How long a replica must go unneeded before the autoscaler stops it. It waits at least as long as a "
        "replica takes to start.",
    )
    first_token_goal_ms: int = setting(
        int,
        default=8000,
        help="The autoscaler keeps enough replicas for a burst like the recent ones to get its first tokens within "
        "this time. A shorter goal costs more replicas.",
    )
    previous_deployment: str | None = setting(
        str,
        default=None,
        help="The URL of a deployment that this one replaces. If that answers, this one starts with as many replicas "
        "as it has, within min_replicas and max_replicas.",
    )
    drain_seconds: int = setting(
        int,
        default=30,
        minimum=0,
        help="How long the requests on a stopping replica may keep running before they move to another, and how long "
        "`raydec serve` lets requests finish after SIGTERM.",
    )
    hang_seconds: int = setting(
        int,
        default=120,
        help="If one engine step takes longer than this, the replica is treated as dead and its requests move.",
    )
    step_target_ms: int | str = setting(
        int,
        default="auto",
        choices=("auto",),
        help="While streams decode, prefill chunks shrink so that a step takes about this long at most. auto is the "
        "longest of 100 ms, six steps of one token, and twice the batch's own decoding.",
    )
    max_queue: int = setting(
        int,
        default=256,
        help="The most requests that may wait at one router, counting each choice of a request as one. "
        "More are refused with status 429, unless their API key has less than its share of them.",
    )
    max_wait_seconds: int = setting(
        int, default=600, help="How long a request may wait for a replica before it fails with status 503."
    )
    body_memory_mb: int = setting(
        int,
        default=128,
        minimum=16,
        help="The memory, in MiB, that the request bodies which one router is reading or parsing may share. When it "
        "is full, the largest is refused with status 503.",
    )
    body_timeout_seconds: int = setting(
        int, default=30, help="How long a client may take to send a request's body before it gets status 408."
    )
    api_key: str | None = setting(
        str,
        default=None,
        secret=True,
        help="A key that clients must send as a bearer token. Prefer the RAYDEC_API_KEY variable or the config "
        "file, since other users can see a flag in the process list.",
    )
    api_keys_file: str | None = setting(
        str,
        default=None,
        help="A YAML file of named API keys, each with its own limits and share. Every router must be able to read "
        "it, and reads it again when it changes.",
    )
    separate_caches: bool = setting(
        bool,
        default=False,
        help="Give each named API key a prefix cache and earlier answers of its own, as a cache_salt does.",
    )
    admin_key: str | None = setting(
        str,
        default=None,
        secret=True,
        help="The operator's key for `raydec drafter` and `raydec replica`, which must differ from api_key. Without "
        "one, a running server can't be changed. Prefer the RAYDEC_ADMIN_KEY variable or the config file.",
    )
    served_model_name: str | None = setting(
        str,
        default=None,
        help="The model's name in the API, or several separated by commas, of which responses report the first. By "
        "default it is the value of model, which requests may always use.",
    )
    response_store_mb: int = setting(
        int,
        default=128,
        minimum=0,
        help="The memory, in MiB, on Ray's head node for the conversations that /v1/responses stores. They hold what "
        "users wrote. 0 stores none, and previous_response_id then can't be used.",
    )
    response_store_seconds: int = setting(int, default=3600, help="How long a stored response is kept at most.")
    event_ids: bool = setting(
        bool,
        default=True,
        help="Give each streamed event an `id` line, from which a client can resume. Turn it off for a client that "
        "takes every line for data. A stream then ends with its router or its connection.",
    )
    cors_origins: str | None = setting(
        str, default=None, help="The web origins whose pages may call the API, separated by commas, or * for any."
    )
    record_rounds: str | None = setting(
        str,
        default=None,
        help="A folder in which each replica records how many of its draft tokens were right, for `raydec simulate` "
        "to replay. No text is recorded.",
    )
    stream_interval_ms: int = setting(
        int,
        default=50,
        minimum=0,
        maximum=1000,
        help="How long a replica gathers tokens before it sends them on as one chunk. The first and last tokens "
        "never wait. The interval grows with load, up to five times as a replica goes from 3 to 15 running streams. "
        "A router with many streams also merges chunks, to send at most about 600 per second in all.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise SetupError(f"max_replicas ({self.max_replicas}) is below min_replicas ({self.min_replicas})")
        if (self.ranks_per_host or 0) > self.num_ranks:
            raise SetupError(f"ranks_per_host ({self.ranks_per_host}) is above tp times pp ({self.num_ranks})")
        if self.drafter_tp > 1 and self.pp > 1 and self.drafter_mode == "inline":
            raise SetupError("with pp above 1, a drafter_tp above 1 needs drafter_mode actor")
        if (self.learn or self.swap_drafters) and (self.drafter == "none" or self.drafter_mode != "actor"):
            raise SetupError("learn and swap_drafters need drafter_mode actor, and a drafter other than none")
        if self.learn and self.depth != "auto":
            raise SetupError("learn judges a drafter by what the gate expects of it, so it needs depth auto")
        if self.admin_key and self.admin_key == self.api_key:
            raise SetupError("admin_key must differ from api_key, which clients hold")
        if self.previous_deployment and not re.match(r"https?://\S+$", self.previous_deployment):
            raise SetupError(f"previous_deployment must be an http or https URL, not {self.previous_deployment!r}")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/\s*]+", origin):
                raise SetupError(f"cors_origins takes * or origins such as https://example.com, not {origin!r}")

    @property
    def origins(self) -> list[str]:
        """The entries of `cors_origins` as a browser sends them: in lower case, with no trailing slash."""
        entries = (self.cors_origins or "").replace(",", " ").split()
        return [entry.rstrip("/").lower() for entry in entries]

    @property
    def step_target_seconds(self) -> float | None:
        """`step_target_ms`, or None for auto."""
        return self.step_target_ms / 1000 if isinstance(self.step_target_ms, int) else None

    @property
    def served_name(self) -> str:
        """The model name that the API reports."""
        return self.served_names[0]

    @property
    def served_names(self) -> list[str]:
        names = filter(None, map(str.strip, (self.served_model_name or "").split(",")))
        return list(dict.fromkeys(names)) or [self.model]

    @property
    def replica_limit(self) -> int:
        """`max_replicas`, with its default filled in."""
        return self.max_replicas or max(self.min_replicas, 1)
