"""A needle-in-a-haystack test of recall from a long prompt.

It compares full attention, each budget of `resident_tokens`, and keeping only the first and the latest pages.
"""

import random
from dataclasses import replace
from pathlib import Path

import torch
import typer

from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from raydec.bench.workloads import BUILT_IN_PROMPTS, read_workloads
from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.models.cache_config import Residency, pages_for
from raydec.text.tokenizer import Tokenizer

_THINGS = [
    f"{colour} {thing}"
    for colour in ("red", "green", "silver", "wooden", "tiny", "northern")
    for thing in ("gate", "locker", "bicycle", "suitcase", "cellar", "piano")
]


def _build_haystack(tokenizer: Tokenizer, prose: Path, tokens: int, codes: dict[str, str], rng: random.Random) -> str:
    """Returns about `tokens` tokens of prose, with a sentence for each code inserted at even intervals."""
    prompts = [chat[0]["content"] for chats in read_workloads(prose).values() for chat in chats]
    shuffled = " ".join(rng.sample(prompts, len(prompts)))
    words = tokenizer.decode(tokenizer.encode(shuffled)[:tokens]).split(" ")
    for index, (thing, code) in enumerate(codes.items()):
        words[len(words) * (2 * index + 1) // (2 * len(codes))] += f"\nThe code for the {thing} is {code}.\n"
    return " ".join(words)


def _recalled(resolved: ResolvedConfig, tokenizer: Tokenizer, haystack: str, codes: dict[str, str]) -> list[bool]:
    """Returns whether the model recalls each code. The haystack is prefilled once, and then hits the prefix cache."""
    engine = build_local_engine(resolved)
    found = []
    for thing, code in codes.items():
        question = f"{haystack}\n\nWhat is the code for the {thing}?"
        prompt = tokenizer.encode_chat([{"role": "user", "content": question}])
        prompt += tokenizer.encode(f"The code for the {thing} is", add_special_tokens=False)
        engine.add(EngineRequest(thing, prompt, SamplingParams(temperature=0, max_tokens=8, seed=0)))
        output: list[int] = []
        while engine.busy:
            output += [token for update in engine.step() for token in update.tokens]
        found.append(code in tokenizer.decode(output))
    return found


def main(
    model: str = GRANITE,
    prose: Path = BUILT_IN_PROMPTS,
    tokens: int = 4096,
    budget: list[int] = [512, 1024],  # noqa: B006
    needles: int = 16,
    seed: int = 0,
) -> None:
    """Hide --needles codes in --tokens tokens of the prompt file --prose, and ask for each under every --budget."""
    torch.set_num_threads(1)
    settings = EngineSettings(model=model, drafter="none", kv_cache_tokens=tokens + 2048, max_running=1)
    resolved, tokenizer = resolve_config(settings)
    rng = random.Random(seed)
    codes = {thing: str(rng.randrange(10000, 100000)) for thing in rng.sample(_THINGS, needles)}
    haystack = _build_haystack(tokenizer, prose, tokens, codes, rng)
    report = LoadTestReport(
        "needles", f"measured on {model}: {needles} five-digit codes in {len(tokenizer.encode(haystack))} tokens"
    )
    residencies = {"full attention": None} | {f"a budget of {each}": Residency.from_tokens(each) for each in budget}
    residencies[f"the first page and the last {max(budget)}"] = Residency(
        recent_pages=pages_for(max(budget)) - 1, selected_pages=1
    )
    for name, residency in residencies.items():
        target = replace(resolved.target, cache_config=replace(resolved.target.cache_config, residency=residency))
        found = _recalled(replace(resolved, target=target), tokenizer, haystack, codes)
        marks = "".join("x" if recalled else "." for recalled in found)
        report.note(name, f"{sum(found)} of {needles}, from the start: {marks}")
    report.finish()


if __name__ == "__main__":
    typer.run(main)
