"""raydec, with its default settings, beside llama.cpp at the best of its settings, through HTTP."""

import random
from pathlib import Path
from statistics import geometric_mean

import psutil
import typer

from loadtests.bandwidth import read_bandwidth, step_bytes
from loadtests.llama_cpp import FOLDER, LlamaCpp
from loadtests.models import DENSE_MODEL, GRANITE, SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server
from loadtests.turns import OnStage, Stage
from raydec.bench.report import Cell, summarize, write_chart
from raydec.bench.rounds import Contender, run_rounds
from raydec.bench.workloads import BUILT_IN, MIXED, Workloads, read_workloads, select
from raydec.engine.startup.resolve import load_tokenizer
from raydec.models.config import read_spec
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, weight_bytes
from raydec.models.weights.source import locate

_OFF = {"max_depth": 0}
_ONE_STREAM = ("-np", "1", "-c", "4096")
_NGRAM = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m")
_PREFILL_TOKENS = 512


def _speeds(report: Report, cells: list[Cell]) -> dict[str, dict[str, float]]:
    """A stream's tokens a second, by contender and workload, with their geometric mean."""
    speeds: dict[str, dict[str, float]] = {}
    for cell in cells:
        speeds.setdefault(cell.contender, {})[cell.workload] = cell.stream_tokens_per_second
    for name, by_workload in speeds.items():
        by_workload["mean"] = geometric_mean(by_workload.values())
        report.note(f"{name}, tokens a second", by_workload)
    return speeds


def _best_peer(speeds: dict[str, dict[str, float]], workload: str) -> float:
    return max(by_workload[workload] for name, by_workload in speeds.items() if "llama.cpp" in name)


def _long_prompts(workloads: Workloads, count: int) -> Workloads:
    """Shuffled words, so that no prompt finds another's in a cache."""
    tokenizer, chats = load_tokenizer(locate(GRANITE)), []
    words = " ".join(chat[0]["content"] for prompts in workloads.values() for chat in prompts).split()
    for seed in range(count):
        shuffled = random.Random(seed).choices(words, k=_PREFILL_TOKENS)
        chat = [{"role": "system", "content": ""}, {"role": "user", "content": "Go on."}]
        while len(tokenizer.encode_chat(chat)) < _PREFILL_TOKENS:
            chat[0]["content"] += shuffled.pop() + " "
        chats.append(chat)
    return {"prefill": chats}


def _granite(report: Report, peer: LlamaCpp, workloads: Workloads, rounds: int, tokens: int, bandwidth: float) -> None:
    with Stage() as stage:
        server = Server(GRANITE)
        ours = OnStage("granite, raydec", stage, stage.add(server))
        plain = OnStage("granite, llama.cpp", stage, stage.add(peer.server(peer.gguf(GRANITE), *_ONE_STREAM)))
        contenders = [ours, OnStage("granite, raydec off", stage, server, speculation=_OFF), plain]
        for depth in ("8", "24"):
            drafting = stage.add(peer.server(peer.gguf(GRANITE), *_ONE_STREAM, *_NGRAM, depth))
            contenders.append(OnStage(f"granite, llama.cpp n-gram {depth}", stage, drafting))
        cells = summarize(run_rounds(contenders, workloads, [1], rounds, tokens))
        write_chart(cells, "Measured through HTTP", report.path("-granite.png"))
        speeds = _speeds(report, cells)
        off, editing = speeds["granite, raydec off"]["mean"], speeds[ours.name]["editing"]
        report.at_least("granite, speculation off, to the peer", off / speeds[plain.name]["mean"], 1.0)
        report.at_least("granite, editing, to the peer", editing / _best_peer(speeds, "editing"), 1.5)
        stage.wake(server)
        asking = server.metric("engine_seconds_total", phase="draft") / server.metric("engine_steps_total")
        report.note("granite, ms a step spent on the drafter actor, half of the answers being undrafted", 1000 * asking)
        limit = bandwidth / step_bytes(GRANITE)
        report.note("granite, share of plain decoding's limit", {"off": off / limit, "editing": editing / limit})

        cells = summarize(run_rounds([ours, plain], _long_prompts(workloads, 2 * rounds), [1], 2 * rounds, 1))
        rates = [cell.prompt_tokens / cell.requests / cell.first_token_seconds["p50"] for cell in cells]
        report.note("granite, prefill tokens a second, raydec and llama.cpp", rates)
        report.at_least("granite, prefill of 512 tokens, to the peer", rates[0] / rates[1], 1.3)
        batch_limit = bandwidth / step_bytes(GRANITE, all_experts=True)
        report.note("granite, prefill, share of the limit", rates[0] / _PREFILL_TOKENS / batch_limit)

        wide = OnStage("llama.cpp", stage, stage.add(peer.server(peer.gguf(GRANITE), "-np", "16", "-c", "16384")))
        unseen = select({name: prompts[rounds:] for name, prompts in workloads.items()}, [MIXED])
        cells = summarize(run_rounds([ours, wide], unseen, [16], min(rounds, 2), tokens))
        totals = [cell.total_tokens_per_second for cell in cells]
        report.note("granite, 16 streams, tokens a second, raydec and llama.cpp", totals)
        report.at_least("granite, 16 streams, to the peer", totals[0] / totals[1], 1.3)
        report.note("granite, 16 streams, share of the limit", totals[0] / 16 / batch_limit)

        stage.wake(server)
        spec, rank = read_spec(locate(GRANITE)), psutil.Process(server.replicas()[0]["ranks"][0]["pid"])
        # Cache pages take memory only once written, so the allowance counts those that can have been.
        computed = server.metric("prefix_cache_queries_total") - server.metric("prefix_cache_hits_total")
        cache = (computed + server.metric("generation_tokens_total")) * kv_bytes_per_token(spec, Shard())
        spare = rank.memory_info().rss - weight_bytes(spec, Shard()) - cache
        report.at_most("a rank's memory beyond its weights and the cache that it has written, MB", spare / 1e6, 600)


def _dense(report: Report, peer: LlamaCpp, workloads: Workloads, rounds: int, tokens: int, bandwidth: float) -> None:
    with Stage() as stage:
        server = stage.add(Server(DENSE_MODEL, drafter=SMALL_MODEL))
        contenders: list[Contender] = [
            OnStage("1.7B, raydec", stage, server),
            OnStage("1.7B, raydec off", stage, server, speculation=_OFF),
        ]
        draft = ("--spec-type", "draft-simple", "-md", peer.gguf(SMALL_MODEL), "--spec-draft-n-max", "8")
        drafting = stage.add(peer.server(peer.gguf(DENSE_MODEL), *_ONE_STREAM, *draft, "--spec-draft-p-min", "0.6"))
        contenders.append(OnStage("1.7B, llama.cpp", stage, drafting))
        cells = summarize(run_rounds(contenders, workloads, [1], rounds, tokens))
    speeds = _speeds(report, cells)
    report.note(
        "1.7B, acceptance length", {c.workload: c.acceptance_length for c in cells if c.contender == "1.7B, raydec"}
    )
    fast, off = speeds["1.7B, raydec"]["mean"], speeds["1.7B, raydec off"]["mean"]
    report.at_least("1.7B with the 135M, to the peer", fast / _best_peer(speeds, "mean"), 1.3)
    report.at_least("1.7B with the 135M, to its plain speed", fast / off, 2.0)
    limit = bandwidth / step_bytes(DENSE_MODEL)
    report.note("1.7B, share of plain decoding's limit", {"off": off / limit, "drafting": fast / limit})


def main(
    folder: Path = FOLDER,
    prompts: Path = BUILT_IN,
    rounds: int = 3,
    max_tokens: int = 96,
    granite: bool = True,
    dense: bool = True,
) -> None:
    """The first run builds llama.cpp in FOLDER, with cmake and a C++ compiler, and converts 6.4 GB of weights."""
    peer, workloads = LlamaCpp(folder), read_workloads(prompts)
    report = Report("peer", f"measured through HTTP: {rounds} alternating rounds, greedy, up to {max_tokens} tokens")
    bandwidth = read_bandwidth()
    report.note("read bandwidth, GB a second", bandwidth / 1e9)
    for scenario in [_granite] * granite + [_dense] * dense:
        scenario(report, peer, workloads, rounds, max_tokens, bandwidth)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
