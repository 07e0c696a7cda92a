"""Has AutoRound quantise SmolLM2 into each format that it can write, and measures their perplexity in raydec.

AutoRound pins its own dependencies, so install it in a separate environment: `pip install auto-round`.
"""

import subprocess
import tempfile
from pathlib import Path

import typer

from loadtests.models import SMALL_MODEL
from loadtests.perplexity import longest_prompts, perplexity
from loadtests.report import LoadTestReport
from raydec.models.weights.source import locate_model

# It rounds to the nearest value, with no tuning and so no calibration data.
_QUANTIZE = """
import sys
from auto_round import AutoRound
model, out, layout, bits, symmetric = sys.argv[1:]
options = dict(bits=int(bits), group_size=32, sym=symmetric == "True", iters=0, disable_opt_rtn=True)
AutoRound(model, **options).quantize_and_save(out, format=layout)
"""
# For each format: AutoRound's name for it, its bits, whether it is symmetric, and the most that it may cost.
_FORMATS = {
    "GPTQ, 4 bits": ("auto_gptq", 4, True, 1.4),
    "GPTQ, 4 bits with zero points": ("auto_gptq", 4, False, 1.4),
    "GPTQ, 8 bits": ("auto_gptq", 8, True, 1.02),
    "AWQ, 4 bits": ("auto_awq", 4, False, 1.4),
    "compressed-tensors, 4 bits": ("llm_compressor", 4, True, 1.4),
    "compressed-tensors, 8 bits": ("llm_compressor", 8, True, 1.02),
}


def main(python: Path, prose: Path, chunks: int = 4) -> None:
    """PYTHON is the interpreter that has AutoRound. PROSE is a prompt file, whose longest prompts are scored."""
    report = LoadTestReport("formats", f"measured on {SMALL_MODEL}, over the second halves of {chunks} chunks")
    text = longest_prompts(prose, chunks)
    model = locate_model(SMALL_MODEL).weight_files()[0].parent
    unquantized = perplexity(text, chunks, model=str(model))
    report.note("perplexity in bf16", unquantized)
    for name, (*arguments, limit) in _FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [str(word) for word in (python.absolute(), "-c", _QUANTIZE, model, folder, *arguments)]
            result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
            if result.returncode:
                report.check(f"{name}: AutoRound wrote it", result.stderr[-300:], False)
                continue
            saved = next(Path(folder).rglob("config.json")).parent
            report.at_most(f"{name}, to bf16", perplexity(text, chunks, model=str(saved)) / unquantized, limit)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
