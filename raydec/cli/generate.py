"""raydec generate"""

import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from raydec.cli.options import ConfigOption, merge_settings, with_flags
from raydec.cli.progress import say, start_up_display
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings


@with_flags(EngineSettings)
def generate(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    prompt: Annotated[str, typer.Argument(help="A user's message, or with --raw, text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="0 is all tokens.")] = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. May be repeated.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template. Implied where there is none.")] = False,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Print one answer from an engine in this process."""
    settings = merge_settings(EngineSettings, config, flags | {"model": model})
    sampling = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop or ()
    )
    from raydec.engine.llm import LLM

    with start_up_display() as show:
        llm = LLM(**asdict(settings), progress=lambda share: show("load", share))
    start = time.perf_counter()
    message = prompt if raw or not prompt or not llm.has_chat_template else [{"role": "user", "content": prompt}]
    done = llm.generate(message, sampling, on_text=lambda text: print(text, end="", flush=True))
    print()
    counts = done.speculation
    say(
        f"{len(done.tokens)} tokens at {len(done.tokens) / (time.perf_counter() - start):.1f} a second; "
        f"{counts.accepted} of {counts.drafted} drafts accepted, {counts.acceptance_length:.2f} tokens a step"
    )
