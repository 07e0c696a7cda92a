"""Applies a request's sampling options to logits. The target and its drafters share this."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from raydec.core.plan import Draw
from raydec.core.sampling import noise_key


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for what is queued on the device."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def row_spans(draws: list[Draw]) -> Iterator[tuple[Draw, slice]]:
    """Each draw's rows of the logits: one for each draft, and one more."""
    first = 0
    for draw in draws:
        yield draw, slice(first, first + len(draw.drafts) + 1)
        first += len(draw.drafts) + 1


def _penalize(logits: Tensor, draw: Draw) -> None:
    options, prompt = draw.sampling, draw.history[: draw.prompt_length]
    output = Counter(draw.history[draw.prompt_length :])
    tokens = list({*output, *draw.drafts, *(prompt if options.repetition_penalty != 1 else ())})
    if not tokens:
        return
    ids = torch.tensor(tokens)
    drafted = torch.tensor([-1, *draw.drafts])[:, None] == ids  # row i follows the first i drafts
    counts = (torch.tensor([output[token] for token in tokens]) + drafted.cumsum(0)).float()
    ids, counts = upload(ids, logits.device), upload(counts, logits.device)
    values = logits[:, ids]
    if options.repetition_penalty != 1:
        in_prompt = set(prompt)
        seen = (counts > 0) | upload(torch.tensor([token in in_prompt for token in tokens]), logits.device)
        damped = torch.where(values > 0, values / options.repetition_penalty, values * options.repetition_penalty)
        values = torch.where(seen, damped, values)
    logits[:, ids] = values - counts * options.frequency_penalty - (counts > 0) * float(options.presence_penalty)


def adjust(logits: Tensor, draws: list[Draw]) -> None:
    """In place: the logit bias, the penalties, `min_tokens`, then the grammar."""
    for draw, rows in row_spans(draws):
        options = draw.sampling
        if options.logit_bias:
            ids, biases = (torch.tensor(list(each)) for each in (options.logit_bias, options.logit_bias.values()))
            logits[rows, upload(ids, logits.device)] += upload(biases, logits.device)
        if options.penalized:
            _penalize(logits[rows], draw)
        too_early = options.min_tokens - (draw.position - draw.prompt_length)
        if too_early > 0 and options.stop_token_ids:
            logits[rows][:too_early].index_fill_(
                1, upload(torch.tensor(list(options.stop_token_ids)), logits.device), -torch.inf
            )
        if draw.masks:
            packed = np.frombuffer(b"".join(draw.masks), np.uint8).reshape(len(draw.masks), -1)
            banned = np.unpackbits(~packed, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
            logits[rows].masked_fill_(upload(torch.from_numpy(banned), logits.device), -torch.inf)


def filters(draws: list[Draw], greedy: tuple[float, ...] = (0, 0, 1, 0)) -> Tensor:
    """[R, 4] for the `probabilities` kernel. `greedy` is the row of a request at temperature 0."""
    rows: list[tuple[float, ...]] = []
    for draw in draws:
        options = draw.sampling
        row = greedy if options.greedy else (options.temperature, max(options.top_k, 0), options.top_p, options.min_p)
        rows += [row] * (len(draw.drafts) + 1)
    return torch.tensor(rows, dtype=torch.float32)


def draw_key(draw: Draw, row: int, stream: int = 0) -> int:
    assert draw.sampling.seed is not None, "the request was not settled"
    return noise_key(draw.sampling.seed, draw.choice, draw.position + row, stream)
