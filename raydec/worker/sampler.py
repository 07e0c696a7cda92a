"""Applies a request's sampling options to logits. The target and its drafters share this."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from raydec.core.sampling import noise_key
from raydec.core.scheduling.step_plan import SamplingInput


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for what is queued on the device."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def row_spans(sampling_inputs: list[SamplingInput]) -> Iterator[tuple[SamplingInput, slice]]:
    """Each draw's rows of the logits: one for each draft, and one more."""
    first = 0
    for sampling_input in sampling_inputs:
        yield sampling_input, slice(first, first + len(sampling_input.drafts) + 1)
        first += len(sampling_input.drafts) + 1


def _penalize(logits: Tensor, sampling_input: SamplingInput) -> None:
    options, prompt = sampling_input.sampling, sampling_input.history[: sampling_input.prompt_length]
    output = Counter(sampling_input.history[sampling_input.prompt_length :])
    tokens = list({*output, *sampling_input.drafts, *(prompt if options.repetition_penalty != 1 else ())})
    if not tokens:
        return
    ids = torch.tensor(tokens)
    drafted = torch.tensor([-1, *sampling_input.drafts])[:, None] == ids  # row i follows the first i drafts
    counts = (torch.tensor([output[token] for token in tokens]) + drafted.cumsum(0)).float()
    ids, counts = upload(ids, logits.device), upload(counts, logits.device)
    values = logits[:, ids]
    if options.repetition_penalty != 1:
        in_prompt = set(prompt)
        seen = (counts > 0) | upload(torch.tensor([token in in_prompt for token in tokens]), logits.device)
        damped = torch.where(values > 0, values / options.repetition_penalty, values * options.repetition_penalty)
        values = torch.where(seen, damped, values)
    logits[:, ids] = values - counts * options.frequency_penalty - (counts > 0) * float(options.presence_penalty)


def apply_logits_processors(logits: Tensor, sampling_inputs: list[SamplingInput]) -> None:
    """In place: the logit bias, the penalties, `min_tokens`, then the grammar."""
    for sampling_input, rows in row_spans(sampling_inputs):
        options = sampling_input.sampling
        if options.logit_bias:
            ids, biases = (torch.tensor(list(each)) for each in (options.logit_bias, options.logit_bias.values()))
            logits[rows, upload(ids, logits.device)] += upload(biases, logits.device)
        if options.penalized:
            _penalize(logits[rows], sampling_input)
        too_early = options.min_tokens - (sampling_input.position - sampling_input.prompt_length)
        if too_early > 0 and options.stop_token_ids:
            logits[rows][:too_early].index_fill_(
                1, upload(torch.tensor(list(options.stop_token_ids)), logits.device), -torch.inf
            )
        if sampling_input.masks:
            packed = np.frombuffer(b"".join(sampling_input.masks), np.uint8).reshape(len(sampling_input.masks), -1)
            banned = np.unpackbits(~packed, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
            logits[rows].masked_fill_(upload(torch.from_numpy(banned), logits.device), -torch.inf)


def filters(sampling_inputs: list[SamplingInput], greedy: tuple[float, ...] = (0, 0, 1, 0)) -> Tensor:
    """[R, 4] for the `probabilities` kernel. `greedy` is the row of a request at temperature 0."""
    rows: list[tuple[float, ...]] = []
    for sampling_input in sampling_inputs:
        options = sampling_input.sampling
        row = greedy if options.greedy else (options.temperature, max(options.top_k, 0), options.top_p, options.min_p)
        rows += [row] * (len(sampling_input.drafts) + 1)
    return torch.tensor(rows, dtype=torch.float32)


def row_noise_key(sampling_input: SamplingInput, row: int, stream: int = 0) -> int:
    assert sampling_input.sampling.seed is not None, "the request was not settled"
    return noise_key(sampling_input.sampling.seed, sampling_input.choice, sampling_input.position + row, stream)
