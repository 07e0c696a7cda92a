"""Measures what quantised weights, rounded activations and a smaller KV cache cost granite in perplexity."""

import math
import tempfile
from pathlib import Path

import torch
import typer

from loadtests.llama_cpp import DEFAULT_FOLDER, LlamaCpp
from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from raydec.bench.workloads import read_workloads
from raydec.core.scheduling.step_plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.startup.model_runner import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.models.cache_config import pages_for

_CHUNK_TOKENS = 512
_MAX_CHARACTERS_PER_TOKEN = 8  # a generous bound, for cutting the text before it is tokenised
_VARIANTS = {
    "bf16": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "int4, float32 activations": {"quantize": "int4", "activation_dtype": "float32"},
    "bf16, bf16 activations": {"activation_dtype": "bf16"},
    "bf16, bf16 cache": {"kv_cache_dtype": "bf16"},
    "bf16, fp8 cache": {"kv_cache_dtype": "fp8"},
}


def longest_prompts(prose: Path, chunks: int) -> str:
    prompts = (chat[0]["content"] for chats in read_workloads(prose).values() for chat in chats)
    return "\n\n".join(sorted(prompts, key=len, reverse=True))[: _MAX_CHARACTERS_PER_TOKEN * chunks * _CHUNK_TOKENS]


def perplexity(text: str, chunks: int, **settings: str) -> float:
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


def _peer_perplexities(llama_cpp: LlamaCpp, text: str, chunks: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "prose.txt")
        path.write_text(text, "utf-8")
        return {
            name: llama_cpp.perplexity(llama_cpp.quantized(GRANITE, name), path, _CHUNK_TOKENS, chunks)
            for name in ("Q8_0", "Q4_0")
        }


def main(prose: Path, folder: Path = DEFAULT_FOLDER, chunks: int = 8, peer: bool = True) -> None:
    """Measure perplexity. PROSE is a prompt file as for `raydec bench`, whose longest prompts are scored."""
    torch.set_num_threads(1)
    report = LoadTestReport(
        "perplexity", f"measured over the second halves of {chunks} chunks of {_CHUNK_TOKENS} tokens"
    )
    text = longest_prompts(prose, chunks)
    perplexities = {name: perplexity(text, chunks, **settings) for name, settings in _VARIANTS.items()}
    report.note("perplexity", perplexities)
    report.at_most("int8 to bf16", perplexities["int8"] / perplexities["bf16"], 1.01)
    report.at_most("int4 to bf16", perplexities["int4"] / perplexities["bf16"], 1.081)
    if peer:
        report.note("llama.cpp's", _peer_perplexities(LlamaCpp(folder), text, chunks))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
