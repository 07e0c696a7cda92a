"""Compares raydec at its default settings with llama.cpp at its best ones, through HTTP."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import typer

from loadtests.bandwidth import read_bandwidth, step_bytes
from loadtests.comparison import NO_SPECULATION, ONE_STREAM_FLAGS, check_rank_memory, draft_flags, long_prompts
from loadtests.llama_cpp import DEFAULT_FOLDER, LlamaCpp
from loadtests.models import DENSE_MODEL, GRANITE, SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.time_sharing import TimeSharedContender, TimeSharedServers
from raydec.bench.report import Cell, summarize, write_chart
from raydec.bench.rounds import run_rounds
from raydec.bench.workloads import BUILT_IN_PROMPTS, MIXED, Workloads, read_workloads, select_workloads

# Flags of llama-server.
_NGRAM = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m")
_NGRAM_DEPTHS = ("8", "24")  # values for the last of those flags
_PREFILL_TOKENS = 512
_MANY_STREAMS = 16


def _report_speeds(report: LoadTestReport, cells: list[Cell]) -> dict[str, dict[str, float]]:
    """Reports and returns decode speeds by contender and workload. The workload "mean" is their geometric mean."""
    speeds: dict[str, dict[str, float]] = {}
    for cell in cells:
        speeds.setdefault(cell.contender, {})[cell.workload] = cell.stream_tokens_per_second
    for name, by_workload in speeds.items():
        by_workload["mean"] = geometric_mean(by_workload.values())
        report.note(f"{name}, tokens a second", by_workload)
    return speeds


def _best_llama_cpp_speed(speeds: dict[str, dict[str, float]], workload: str) -> float:
    return max(by_workload[workload] for name, by_workload in speeds.items() if "llama.cpp" in name)


@dataclass(frozen=True)
class _PeerComparison:
    """The comparisons, and what they share. In their findings, "the limit" is the speed that bandwidth allows."""

    report: LoadTestReport
    llama_cpp: LlamaCpp
    workloads: Workloads
    rounds: int
    max_tokens: int
    bandwidth: float  # bytes per second

    def granite(self) -> None:
        """Compares a mixture-of-experts model with n-gram drafts: one stream, prefill, and many streams."""
        with TimeSharedServers() as servers:
            server = Server(GRANITE)
            ours = TimeSharedContender("granite, raydec", servers, servers.start(server))
            ours_off = TimeSharedContender("granite, raydec off", servers, server, speculation=NO_SPECULATION)
            theirs = self._start_llama_cpp(servers, "granite, llama.cpp", GRANITE, *ONE_STREAM_FLAGS)
            theirs_drafting = [
                self._start_llama_cpp(
                    servers, f"granite, llama.cpp n-gram {depth}", GRANITE, *ONE_STREAM_FLAGS, *_NGRAM, depth
                )
                for depth in _NGRAM_DEPTHS
            ]
            contenders = [ours, ours_off, theirs, *theirs_drafting]
            cells = summarize(run_rounds(contenders, self.workloads, [1], self.rounds, self.max_tokens))
            servers.activate(server)
            self._report_granite_one_stream(cells, server)
            self._granite_prefill(ours, theirs)
            batching = self._start_llama_cpp(servers, "llama.cpp", GRANITE, "-np", str(_MANY_STREAMS), "-c", "16384")
            self._granite_many_streams(ours, batching)
            servers.activate(server)
            check_rank_memory(self.report, server)

    def dense(self) -> None:
        """Compares a dense model with a small draft model, for one stream."""
        with TimeSharedServers() as servers:
            server = servers.start(Server(DENSE_MODEL, drafter=SMALL_MODEL))
            drafting_flags = draft_flags(self.llama_cpp.gguf(SMALL_MODEL))
            contenders = [
                TimeSharedContender("1.7B, raydec", servers, server),
                TimeSharedContender("1.7B, raydec off", servers, server, speculation=NO_SPECULATION),
                self._start_llama_cpp(servers, "1.7B, llama.cpp", DENSE_MODEL, *ONE_STREAM_FLAGS, *drafting_flags),
            ]
            cells = summarize(run_rounds(contenders, self.workloads, [1], self.rounds, self.max_tokens))
        report = self.report
        speeds = _report_speeds(report, cells)
        lengths = {cell.workload: cell.acceptance_length for cell in cells if cell.contender == "1.7B, raydec"}
        report.note("1.7B, acceptance length", lengths)
        drafting = speeds["1.7B, raydec"]["mean"]
        off = speeds["1.7B, raydec off"]["mean"]
        report.at_least("1.7B with the 135M, to the peer", drafting / _best_llama_cpp_speed(speeds, "mean"), 1.3)
        report.at_least("1.7B with the 135M, to its plain speed", drafting / off, 2.0)
        limit = self.bandwidth / step_bytes(DENSE_MODEL)
        report.note("1.7B, share of plain decoding's limit", {"off": off / limit, "drafting": drafting / limit})

    def _start_llama_cpp(self, servers: TimeSharedServers, name: str, model: str, *flags: str) -> TimeSharedContender:
        server = servers.start(self.llama_cpp.server(self.llama_cpp.gguf(model), *flags))
        return TimeSharedContender(name, servers, server)

    def _report_granite_one_stream(self, cells: list[Cell], server: Server) -> None:
        report = self.report
        write_chart(cells, "Measured through HTTP", report.path("-granite.png"))
        speeds = _report_speeds(report, cells)
        off = speeds["granite, raydec off"]["mean"]
        editing = speeds["granite, raydec"]["editing"]
        report.at_least("granite, speculation off, to the peer", off / speeds["granite, llama.cpp"]["mean"], 1.0)
        report.at_least("granite, editing, to the peer", editing / _best_llama_cpp_speed(speeds, "editing"), 1.5)
        draft_ms = 1000 * (server.metric("engine_seconds_total", phase="draft") / server.metric("engine_steps_total"))
        report.note("granite, ms a step spent on the drafter actor, half of the answers being undrafted", draft_ms)
        limit = self.bandwidth / step_bytes(GRANITE)
        report.note("granite, share of plain decoding's limit", {"off": off / limit, "editing": editing / limit})

    def _granite_max_steps_per_second(self) -> float:
        """Returns the rate that bandwidth allows for steps that activate every expert."""
        return self.bandwidth / step_bytes(GRANITE, all_experts=True)

    def _granite_prefill(self, ours: TimeSharedContender, theirs: TimeSharedContender) -> None:
        rounds = 2 * self.rounds
        cells = summarize(
            run_rounds([ours, theirs], long_prompts(self.workloads, rounds, _PREFILL_TOKENS), [1], rounds, max_tokens=1)
        )
        our_rate, their_rate = (cell.prompt_tokens / cell.requests / cell.first_token_seconds["p50"] for cell in cells)
        self.report.note("granite, prefill tokens a second, raydec and llama.cpp", [our_rate, their_rate])
        self.report.at_least(f"granite, prefill of {_PREFILL_TOKENS} tokens, to the peer", our_rate / their_rate, 1.3)
        steps_per_second = our_rate / _PREFILL_TOKENS
        self.report.note(
            "granite, prefill, share of the limit", steps_per_second / self._granite_max_steps_per_second()
        )

    def _granite_many_streams(self, ours: TimeSharedContender, theirs: TimeSharedContender) -> None:
        unused_prompts = select_workloads(
            {name: prompts[self.rounds :] for name, prompts in self.workloads.items()}, [MIXED]
        )
        rounds = min(self.rounds, 2)
        cells = summarize(run_rounds([ours, theirs], unused_prompts, [_MANY_STREAMS], rounds, self.max_tokens))
        our_rate, their_rate = (cell.total_tokens_per_second for cell in cells)
        label = f"granite, {_MANY_STREAMS} streams"
        self.report.note(f"{label}, tokens a second, raydec and llama.cpp", [our_rate, their_rate])
        self.report.at_least(f"{label}, to the peer", our_rate / their_rate, 1.3)
        steps_per_second = our_rate / _MANY_STREAMS
        self.report.note(f"{label}, share of the limit", steps_per_second / self._granite_max_steps_per_second())


def main(
    folder: Path = DEFAULT_FOLDER,
    prompts: Path = BUILT_IN_PROMPTS,
    rounds: int = 3,
    max_tokens: int = 96,
    granite: bool = True,
    dense: bool = True,
) -> None:
    """Compare raydec with llama.cpp.

    The first run builds llama.cpp in --folder, which needs cmake and a C++ compiler, and converts 6.4 GB of weights.
    """
    llama_cpp = LlamaCpp(folder)
    workloads = read_workloads(prompts)
    report = LoadTestReport(
        "peer", f"measured through HTTP: {rounds} alternating rounds, greedy, up to {max_tokens} tokens"
    )
    bandwidth = read_bandwidth()
    report.note("read bandwidth, GB a second", bandwidth / 1e9)
    comparison = _PeerComparison(report, llama_cpp, workloads, rounds, max_tokens, bandwidth)
    if granite:
        comparison.granite()
    if dense:
        comparison.dense()
    report.finish()


if __name__ == "__main__":
    typer.run(main)
