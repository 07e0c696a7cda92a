"""Applies each request's sampling options to its logits. The target and its drafters share this code."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from raydec.core.sampling import noise_key
from raydec.core.scheduling.step_plan import SamplingInput
from raydec.worker.transfers import upload

_GREEDY_FILTERS = (0, 0, 1, 0)  # temperature 0, with top-k, top-p and min-p off
_NO_TOKEN = -1  # equals no token id
# Finite, so that a row still has a token when a grammar or `min_tokens` rules out all the others.
_BANNED_LOGIT = -1e9


def row_spans(sampling_inputs: list[SamplingInput]) -> Iterator[tuple[SamplingInput, slice]]:
    """Yields each sampling input with its rows of the logits: one per draft, and one for the bonus token."""
    start = 0
    for sampling_input in sampling_inputs:
        end = start + len(sampling_input.drafts) + 1
        yield sampling_input, slice(start, end)
        start = end


def apply_logits_processors(logits: Tensor, sampling_inputs: list[SamplingInput]) -> None:
    """Applies each request's bias, penalties, bans, `min_tokens` and grammar masks to `logits` [R, V], in place."""
    for sampling_input, rows in row_spans(sampling_inputs):
        sampling = sampling_input.sampling
        if sampling.logit_bias:
            token_ids = upload(torch.tensor(list(sampling.logit_bias)), logits.device)
            biases = upload(torch.tensor(list(sampling.logit_bias.values())), logits.device)
            logits[rows, token_ids] += biases
        if sampling.penalized:
            _apply_penalties(logits[rows], sampling_input)
        if sampling.allowed_token_ids:
            token_ids = upload(torch.tensor(list(sampling.allowed_token_ids)), logits.device)
            allowed_logits = logits[rows, token_ids]
            logits[rows] = _BANNED_LOGIT
            logits[rows, token_ids] = allowed_logits
        if sampling.bad_words:
            _ban_bad_words(logits[rows], sampling_input)
        num_below_min_tokens = sampling.min_tokens - (sampling_input.position - sampling_input.prompt_length)
        if num_below_min_tokens > 0 and sampling.stop_token_ids:
            stop_token_ids = upload(torch.tensor(list(sampling.stop_token_ids)), logits.device)
            logits[rows][:num_below_min_tokens].index_fill_(1, stop_token_ids, -torch.inf)
        if sampling_input.masks:
            _apply_grammar_masks(logits[rows], sampling_input.masks)


def _apply_penalties(logits: Tensor, sampling_input: SamplingInput) -> None:
    """Applies the three penalties to one sequence's rows, in place. Row i counts the first i drafts as output.

    The repetition penalty looks at the prompt and the output. The frequency and presence penalties look at the output.
    """
    sampling = sampling_input.sampling
    has_repetition_penalty = sampling.repetition_penalty != 1
    prompt = sampling_input.history[: sampling_input.prompt_length]
    output_counts = Counter(sampling_input.history[sampling_input.prompt_length :])
    # Only the columns of these N tokens can change.
    tokens = list({*output_counts, *sampling_input.drafts, *(prompt if has_repetition_penalty else ())})
    if not tokens:
        return
    token_ids = torch.tensor(tokens)
    is_previous_draft = torch.tensor([_NO_TOKEN, *sampling_input.drafts])[:, None] == token_ids  # [rows, N]
    counts = torch.tensor([output_counts[token] for token in tokens]) + is_previous_draft.cumsum(0)
    token_ids = upload(token_ids, logits.device)
    counts = upload(counts.float(), logits.device)

    values = logits[:, token_ids]
    if has_repetition_penalty:
        prompt_tokens = set(prompt)
        in_prompt = upload(torch.tensor([token in prompt_tokens for token in tokens]), logits.device)
        penalized = torch.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
        values = torch.where((counts > 0) | in_prompt, penalized, values)
    frequency_penalties = counts * sampling.frequency_penalty
    presence_penalties = (counts > 0) * float(sampling.presence_penalty)
    logits[:, token_ids] = values - frequency_penalties - presence_penalties


def _ban_bad_words(logits: Tensor, sampling_input: SamplingInput) -> None:
    """Bans each word's last token wherever the output ends in its others. Row i counts the first i drafts as output."""
    words = sampling_input.sampling.bad_words
    start = max(sampling_input.prompt_length, len(sampling_input.history) - max(map(len, words)))
    for row in range(len(logits)):
        recent = (*sampling_input.history[start:], *sampling_input.drafts[:row])
        banned = [word[-1] for word in words if len(word) == 1 or recent[1 - len(word) :] == word[:-1]]
        if banned:
            logits[row].index_fill_(0, upload(torch.tensor(banned), logits.device), _BANNED_LOGIT)


def _apply_grammar_masks(logits: Tensor, masks: list[bytes]) -> None:
    allowed_bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
    forbidden = np.unpackbits(~allowed_bits, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
    logits.masked_fill_(upload(torch.from_numpy(forbidden), logits.device), -torch.inf)


def sampling_filters(sampling_inputs: list[SamplingInput], greedy: tuple[float, ...] = _GREEDY_FILTERS) -> Tensor:
    """Returns each row's (temperature, top-k, top-p, min-p) as [R, 4], for the `probabilities` kernel.

    The rows of a greedy request get `greedy`. A drafter overrides it, since it needs a real distribution's confidence.
    """
    rows: list[tuple[float, ...]] = []
    for sampling_input in sampling_inputs:
        sampling = sampling_input.sampling
        row = greedy
        if not sampling.greedy:
            row = (sampling.temperature, max(sampling.top_k, 0), sampling.top_p, sampling.min_p)
        rows += [row] * (len(sampling_input.drafts) + 1)
    return torch.tensor(rows, dtype=torch.float32)


def row_noise_key(sampling_input: SamplingInput, row: int, rng_stream: int = 0) -> int:
    """Returns the `noise_key` for one of a sampling input's rows."""
    seed = sampling_input.sampling.seed
    assert seed is not None, "the request did not go through resolve_sampling"
    return noise_key(seed, sampling_input.choice, sampling_input.position + row, rng_stream)
