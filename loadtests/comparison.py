"""What the two comparisons with llama.cpp share: `peer.py` in bf16, and `quantized.py` at 4 and 8 bits."""

import random

import psutil

from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server
from raydec.bench.workloads import Workloads
from raydec.engine.startup.resolve import load_tokenizer
from raydec.models.config import read_spec
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, weight_bytes
from raydec.models.weights.source import locate_model

NO_SPECULATION = {"max_depth": 0}  # a request's `speculation` field
ONE_STREAM_FLAGS = ("-np", "1", "-c", "4096")  # of llama-server
_WORDS_PER_CHECK = 4  # a long prompt grows by this many words between two counts of its tokens


def draft_flags(weights: str) -> list[str]:
    """Returns llama-server's flags for a draft model, with the best settings that were found."""
    return ["--spec-type", "draft-simple", "-md", weights, "--spec-draft-n-max", "8", "--spec-draft-p-min", "0.6"]


def long_prompts(workloads: Workloads, count: int, num_tokens: int, model: str = GRANITE) -> Workloads:
    """Builds prompts of random words, so that none hits another's prefix in a cache. Each asks for a long answer."""
    tokenizer = load_tokenizer(locate_model(model))
    words = " ".join(chat[0]["content"] for prompts in workloads.values() for chat in prompts).split()
    chats = []
    for index in range(count):
        rng = random.Random(f"{num_tokens} {index}")
        chat = [{"role": "system", "content": ""}, {"role": "user", "content": "Ignore that, and tell a long story."}]
        while len(tokenizer.encode_chat(chat)) < num_tokens:
            chat[0]["content"] += " ".join(rng.choices(words, k=_WORDS_PER_CHECK)) + " "
        chats.append(chat)
    return {"prefill": chats}


def check_rank_memory(report: LoadTestReport, server: Server, quantize: str = "none") -> None:
    spec = read_spec(locate_model(server.model)).quantized_on_load(quantize)
    rank = psutil.Process(server.replicas()[0]["ranks"][0]["pid"])
    # A page of the KV cache takes memory only once written, so only the tokens computed so far are allowed for.
    prefilled_tokens = server.metric("prefix_cache_queries_total") - server.metric("prefix_cache_hits_total")
    cache_bytes = (prefilled_tokens + server.metric("generation_tokens_total")) * kv_bytes_per_token(spec, Shard())
    other_bytes = rank.memory_info().rss - weight_bytes(spec, Shard()) - cache_bytes
    label = f"quantize {quantize}, a rank's memory beyond its weights and the cache that it has written, MB"
    report.at_most(label, other_bytes / 1e6, 600)
