"""granite with --quantize int4, beside itself in bf16 and beside llama.cpp's Q4_0: speed and perplexity."""

import math
import tempfile
from pathlib import Path
from statistics import geometric_mean

import torch
import typer

from loadtests.llama_cpp import FOLDER, LlamaCpp
from loadtests.models import GRANITE
from loadtests.report import Report
from loadtests.server import Server
from loadtests.turns import OnStage, Stage
from raydec.bench.report import summarize
from raydec.bench.rounds import run_rounds
from raydec.bench.workloads import BUILT_IN, read_workloads
from raydec.core.scheduling.step_plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.startup.build import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config

_CONTEXT = 512


def _perplexity(text: str, chunks: int, **settings: str) -> float:
    """As llama.cpp counts it: over the second half of each chunk."""
    resolved, tokenizer = resolve_config(
        EngineSettings.from_mapping({"model": GRANITE, "kv_cache_tokens": 512} | settings)
    )
    runner, tokens, losses = (
        build_runner(resolved, resolved.target, build_kernels(resolved)),
        tokenizer.encode(text),
        [],
    )
    if len(tokens) < chunks * _CONTEXT:
        raise typer.BadParameter(f"the text has {len(tokens)} tokens, too few for {chunks} chunks of {_CONTEXT}")
    for first in range(0, chunks * _CONTEXT, _CONTEXT):
        chunk = tokens[first : first + _CONTEXT]
        logits, _ = runner.run([Segment("text", chunk, 0, list(range(_CONTEXT // 16)), _CONTEXT // 2)])
        assert logits is not None
        losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(chunk[_CONTEXT // 2 + 1 :]))))
    return math.exp(sum(losses) / chunks)


def _speeds(peer: LlamaCpp, rounds: int, max_tokens: int) -> dict[str, float]:
    with Stage() as stage:
        floats, packed = stage.add(Server(GRANITE)), stage.add(Server(GRANITE, quantize="int4"))
        theirs = stage.add(peer.server(peer.quantized(GRANITE, "Q4_0"), "-np", "1", "-c", "4096"))
        contenders = [
            OnStage("bf16, speculation off", stage, floats, speculation={"max_depth": 0}),
            OnStage("int4, speculation off", stage, packed, speculation={"max_depth": 0}),
            OnStage("int4", stage, packed),
            OnStage("llama.cpp Q4_0", stage, theirs),
        ]
        cells = summarize(run_rounds(contenders, read_workloads(BUILT_IN), [1], rounds, max_tokens))
    return {
        c.name: geometric_mean(x.stream_tokens_per_second for x in cells if x.contender == c.name) for c in contenders
    }


def main(prose: Path, folder: Path = FOLDER, chunks: int = 8, rounds: int = 2, max_tokens: int = 96) -> None:
    """Perplexity is measured on the prompts in the file PROSE, of any kind that `raydec bench` reads, longest first."""
    torch.set_num_threads(1)
    peer, report = LlamaCpp(folder), Report("int4", f"speed measured through HTTP in {rounds} alternating rounds")
    speeds = _speeds(peer, rounds, max_tokens)
    report.note("tokens a second", speeds)
    report.at_least("int4 to bf16", speeds["int4, speculation off"] / speeds["bf16, speculation off"], 1.6)
    prompts = (chat[0]["content"] for chats in read_workloads(prose).values() for chat in chats)
    text = "\n\n".join(sorted(prompts, key=len, reverse=True))[: 8 * chunks * _CONTEXT]
    variants = {"bf16": {}, "int4": {"quantize": "int4"}, "bf16 with an fp8 cache": {"kv_cache_dtype": "fp8"}}
    report.note("perplexity", {name: _perplexity(text, chunks, **settings) for name, settings in variants.items()})
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "prose.txt")).write_text(text, "utf-8")
        files = {"bf16": peer.gguf(GRANITE), "Q4_0": peer.quantized(GRANITE, "Q4_0")}
        report.note(
            "llama.cpp's", {name: peer.perplexity(file, path, _CONTEXT, chunks) for name, file in files.items()}
        )
    report.finish()


if __name__ == "__main__":
    typer.run(main)
