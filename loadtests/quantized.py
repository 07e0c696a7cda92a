"""Compares `--quantize int4` with llama.cpp's Q4_0, and `--quantize int8` with its Q8_0, through HTTP."""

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
from raydec.bench.report import Cell, summarize
from raydec.bench.rounds import run_rounds
from raydec.bench.workloads import BUILT_IN_PROMPTS, MIXED, Workloads, read_workloads, select_workloads

_PEER_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}
_SHORT_PREFILL_TOKENS = 512
_LONG_PREFILL_TOKENS = 3000
_MANY_STREAMS = 16


def _decode_rate(cells: list[Cell], contender: TimeSharedContender) -> float:
    """Returns one stream's speed, as the geometric mean over the workloads."""
    return geometric_mean(cell.stream_tokens_per_second for cell in cells if cell.contender == contender.name)


@dataclass(frozen=True)
class _QuantizedComparison:
    report: LoadTestReport
    llama_cpp: LlamaCpp
    workloads: Workloads
    rounds: int
    max_tokens: int

    def _compare(self, label: str, ours: float, theirs: float, target: float) -> None:
        self.report.note(f"{label}, tokens a second, raydec and llama.cpp", [ours, theirs])
        self.report.at_least(f"{label}, to the peer", ours / theirs, target)

    def _compare_prefill(self, label: str, cells: list[Cell], target: float) -> None:
        ours, theirs = (cell.prompt_tokens / cell.requests / cell.first_token_seconds["p50"] for cell in cells)
        self._compare(label, ours, theirs, target)

    def _start_peer(self, servers: TimeSharedServers, name: str, weights: str, *flags: str) -> TimeSharedContender:
        return TimeSharedContender(name, servers, servers.start(self.llama_cpp.server(weights, *flags)))

    def _run_long_prompts(
        self, contenders: list[TimeSharedContender], model: str, num_tokens: int, rounds: int, max_tokens: int
    ) -> list[Cell]:
        prompts = long_prompts(self.workloads, rounds, num_tokens, model)
        return summarize(run_rounds(contenders, prompts, [1], rounds, max_tokens))

    def granite(self, quantize: str) -> None:
        """Compares a mixture-of-experts model, with speculation off for a single stream."""
        label = f"granite {quantize}"
        weights = self.llama_cpp.quantized(GRANITE, _PEER_TYPES[quantize])
        with TimeSharedServers() as servers:
            server = Server(GRANITE, quantize=quantize)
            ours = TimeSharedContender("raydec", servers, servers.start(server))
            ours_off = TimeSharedContender("raydec off", servers, server, speculation=NO_SPECULATION)
            theirs = self._start_peer(servers, "llama.cpp", weights, *ONE_STREAM_FLAGS)
            pair = [ours_off, theirs]

            cells = summarize(run_rounds(pair, self.workloads, [1], self.rounds, self.max_tokens))
            self._compare(f"{label}, one stream", _decode_rate(cells, ours_off), _decode_rate(cells, theirs), 1.3)
            servers.activate(None)
            bytes_per_second = _decode_rate(cells, ours_off) * step_bytes(GRANITE, quantize=quantize)
            self.report.note(f"{label}, weights read, as a share of the bandwidth", bytes_per_second / read_bandwidth())

            cells = self._run_long_prompts(pair, GRANITE, _SHORT_PREFILL_TOKENS, self.rounds, max_tokens=1)
            self._compare_prefill(f"{label}, prefill of {_SHORT_PREFILL_TOKENS}", cells, 2)

            cells = self._run_long_prompts(pair, GRANITE, _LONG_PREFILL_TOKENS, 1, self.max_tokens)
            self._compare_prefill(f"{label}, prefill of {_LONG_PREFILL_TOKENS}", cells, 2)
            our_cell, their_cell = cells
            speeds = (our_cell.stream_tokens_per_second, their_cell.stream_tokens_per_second)
            self._compare(f"{label}, decoding after {_LONG_PREFILL_TOKENS}", *speeds, 1.5)

            batching = self._start_peer(servers, "llama.cpp", weights, "-np", str(_MANY_STREAMS), "-c", "16384")
            unused = select_workloads({name: chats[self.rounds :] for name, chats in self.workloads.items()}, [MIXED])
            our_cell, their_cell = summarize(run_rounds([ours, batching], unused, [_MANY_STREAMS], 1, self.max_tokens))
            speeds = (our_cell.total_tokens_per_second, their_cell.total_tokens_per_second)
            self._compare(f"{label}, {_MANY_STREAMS} streams", *speeds, 2)
            servers.activate(server)
            check_rank_memory(self.report, server, quantize)

    def dense(self) -> None:
        """Compares a dense model in 4 bits that has an 8-bit draft model. The peer may also run without one."""
        weights = self.llama_cpp.quantized(DENSE_MODEL, "Q4_0")
        drafting_flags = draft_flags(self.llama_cpp.quantized(SMALL_MODEL, "Q8_0"))
        with TimeSharedServers() as servers:
            server = servers.start(Server(DENSE_MODEL, quantize="int4", drafter=SMALL_MODEL))
            ours = TimeSharedContender("raydec", servers, server)
            plain = self._start_peer(servers, "llama.cpp", weights, *ONE_STREAM_FLAGS)
            drafting = self._start_peer(servers, "llama.cpp drafting", weights, *ONE_STREAM_FLAGS, *drafting_flags)

            cells = summarize(run_rounds([ours, plain, drafting], self.workloads, [1], self.rounds, self.max_tokens))
            by_cell = {f"{cell.contender}, {cell.workload}": cell.stream_tokens_per_second for cell in cells}
            self.report.note("1.7B int4, tokens a second", by_cell)
            best_peer = max(_decode_rate(cells, plain), _decode_rate(cells, drafting))
            self._compare("1.7B int4 with the 135M, one stream", _decode_rate(cells, ours), best_peer, 1.8)

            cells = self._run_long_prompts([ours, plain], DENSE_MODEL, _SHORT_PREFILL_TOKENS, self.rounds, 1)
            self._compare_prefill(f"1.7B int4, prefill of {_SHORT_PREFILL_TOKENS}", cells, 1.4)


def main(
    folder: Path = DEFAULT_FOLDER,
    prompts: Path = BUILT_IN_PROMPTS,
    rounds: int = 2,
    max_tokens: int = 96,
    int4: bool = True,
    int8: bool = True,
    dense: bool = True,
) -> None:
    """Compare raydec with llama.cpp at 4 and 8 bits. The first run builds llama.cpp in --folder."""
    method = f"measured through HTTP, greedy, up to {max_tokens} tokens: {rounds} rounds, or 1 for long cases"
    report = LoadTestReport("quantized", method)
    comparison = _QuantizedComparison(report, LlamaCpp(folder), read_workloads(prompts), rounds, max_tokens)
    if int4:
        comparison.granite("int4")
    if int8:
        comparison.granite("int8")
    if dense:
        comparison.dense()
    report.finish()


if __name__ == "__main__":
    typer.run(main)
