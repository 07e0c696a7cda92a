"""`raydec generate`: answers one prompt through the Python API."""

import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from raydec.cli.options import MODEL_HELP, ConfigOption, merge_settings, with_setting_flags
from raydec.cli.progress import print_status, start_up_display
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings


@with_setting_flags(EngineSettings)
def generate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompt: Annotated[str, typer.Argument(help="The user's chat message or, with --raw, the text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="The sampling temperature. 0 is greedy decoding.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample from only this many of the likeliest tokens. 0 is no limit.")] = 0,
    top_p: Annotated[
        float, typer.Option(help="Sample from only the likeliest tokens whose probabilities add up to this.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(help="The sampling seed. By default, a random one.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Stop when this text is generated. May be repeated.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Don't apply the chat template. This is implied if the model has none.")
    ] = False,
    config: ConfigOption = None,
    **flags: Any,
) -> None:
    """Answer one prompt in this process, without a server."""
    settings = merge_settings(EngineSettings, config, flags | {"model": model})
    sampling = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop or ()
    )
    from raydec.engine.llm import LLM

    with start_up_display() as show_progress:
        llm = LLM(**asdict(settings), progress=lambda fraction: show_progress("load", fraction))
    start = time.perf_counter()
    as_chat = bool(prompt) and not raw and llm.has_chat_template  # an empty prompt stays text, which is refused
    model_input = [{"role": "user", "content": prompt}] if as_chat else prompt
    completion = llm.generate(model_input, sampling, on_text=lambda text: print(text, end="", flush=True))
    print()
    num_tokens = len(completion.tokens)
    tokens_per_second = num_tokens / (time.perf_counter() - start)
    counts = completion.speculation
    print_status(
        f"{num_tokens} tokens at {tokens_per_second:.1f} per second; "
        f"{counts.accepted} of {counts.drafted} drafts accepted, {counts.acceptance_length:.2f} tokens per step"
    )
