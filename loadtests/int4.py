"""Compares the speed and perplexity of granite with `--quantize int4`, in bf16, and in llama.cpp's Q4_0."""

import math
import tempfile
from pathlib import Path
from statistics import geometric_mean

import torch
import typer

from loadtests.llama_cpp import DEFAULT_FOLDER, LlamaCpp
from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.time_sharing import TimeSharedContender, TimeSharedServers
from raydec.bench.report import summarize
from raydec.bench.rounds import run_rounds
from raydec.bench.workloads import BUILT_IN_PROMPTS, read_workloads
from raydec.core.scheduling.step_plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.startup.model_runner import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.models.cache_config import pages_for

_CHUNK_TOKENS = 512
_MAX_CHARACTERS_PER_TOKEN = 8  # a generous bound, for cutting the text before it is tokenised


def _perplexity(text: str, chunks: int, **settings: str) -> float:
    """Returns the perplexity over the second half of each chunk of the text, as llama.cpp computes it."""
    values = {"model": GRANITE, "kv_cache_tokens": _CHUNK_TOKENS} | settings
    resolved, tokenizer = resolve_config(EngineSettings.from_mapping(values))
    runner = build_runner(resolved, resolved.target, build_kernels(resolved))
    tokens = tokenizer.encode(text)
    if len(tokens) < chunks * _CHUNK_TOKENS:
        raise typer.BadParameter(f"the text has {len(tokens)} tokens, too few for {chunks} chunks of {_CHUNK_TOKENS}")
    pages = list(range(pages_for(_CHUNK_TOKENS)))
    half = _CHUNK_TOKENS // 2
    losses = []
    for start in range(0, chunks * _CHUNK_TOKENS, _CHUNK_TOKENS):
        chunk = tokens[start : start + _CHUNK_TOKENS]
        logits, _ = runner.run([Segment("text", chunk, start=0, pages=pages, num_sampled=half)])
        assert logits is not None
        losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(chunk[half + 1 :]))))
    return math.exp(sum(losses) / chunks)


def _speeds(llama_cpp: LlamaCpp, rounds: int, max_tokens: int) -> dict[str, float]:
    """Returns each contender's decode speed for one stream, as a geometric mean over the workloads."""
    with TimeSharedServers() as servers:
        bf16_server = servers.start(Server(GRANITE))
        int4_server = servers.start(Server(GRANITE, quantize="int4"))
        llama_server = servers.start(llama_cpp.server(llama_cpp.quantized(GRANITE, "Q4_0"), "-np", "1", "-c", "4096"))
        contenders = [
            TimeSharedContender("bf16, speculation off", servers, bf16_server, speculation={"max_depth": 0}),
            TimeSharedContender("int4, speculation off", servers, int4_server, speculation={"max_depth": 0}),
            TimeSharedContender("int4", servers, int4_server),
            TimeSharedContender("llama.cpp Q4_0", servers, llama_server),
        ]
        cells = summarize(run_rounds(contenders, read_workloads(BUILT_IN_PROMPTS), [1], rounds, max_tokens))
    return {
        each.name: geometric_mean(cell.stream_tokens_per_second for cell in cells if cell.contender == each.name)
        for each in contenders
    }


def main(prose: Path, folder: Path = DEFAULT_FOLDER, chunks: int = 8, rounds: int = 2, max_tokens: int = 96) -> None:
    """Measure speed and perplexity. PROSE is a prompt file as for `raydec bench`, whose longest prompts are scored."""
    torch.set_num_threads(1)
    llama_cpp = LlamaCpp(folder)
    report = LoadTestReport("int4", f"speed measured through HTTP in {rounds} alternating rounds")
    speeds = _speeds(llama_cpp, rounds, max_tokens)
    report.note("tokens a second", speeds)
    report.at_least("int4 to bf16", speeds["int4, speculation off"] / speeds["bf16, speculation off"], 1.6)
    prompts = (chat[0]["content"] for chats in read_workloads(prose).values() for chat in chats)
    text = "\n\n".join(sorted(prompts, key=len, reverse=True))[: _MAX_CHARACTERS_PER_TOKEN * chunks * _CHUNK_TOKENS]
    variants = {"bf16": {}, "int4": {"quantize": "int4"}, "bf16 with an fp8 cache": {"kv_cache_dtype": "fp8"}}
    report.note("perplexity", {name: _perplexity(text, chunks, **settings) for name, settings in variants.items()})
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "prose.txt")
        path.write_text(text, "utf-8")
        files = {"bf16": llama_cpp.gguf(GRANITE), "Q4_0": llama_cpp.quantized(GRANITE, "Q4_0")}
        perplexities = {name: llama_cpp.perplexity(file, path, _CHUNK_TOKENS, chunks) for name, file in files.items()}
        report.note("llama.cpp's", perplexities)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
