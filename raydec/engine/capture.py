"""Copies a finished request's hidden states out of the engine, for a drafter to learn from."""

from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.sequence import Sequence
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.worker.hidden_states import ALL_TAPS, HiddenStateStore, slot_mapping_of
from raydec.worker.transfers import upload


class CapturedRequest(NamedTuple):
    tokens: list[int]  # [L] the prompt, then the answer
    prompt_length: int
    states: Tensor  # [L - 1, captured taps, H] in bf16


def capture(resolved: ResolvedConfig, store: HiddenStateStore, sequence: Sequence, span: range) -> CapturedRequest:
    """Takes the tokens in `span` of a sequence that still has its pages, and the states of `resolved.captured_taps`.

    The states stay on the table's device, so this doesn't wait for a GPU.
    """
    store.flush()
    table = store.projections[ALL_TAPS].table.rows
    num_taps = len(resolved.taps)
    slots = torch.tensor(slot_mapping_of(sequence.page_table.pages, span[:-1]))
    taps = torch.tensor([resolved.taps.index(tap) for tap in resolved.captured_taps])
    rows = upload((slots[:, None] * num_taps + taps).flatten(), table.device)
    states = table.view(len(table) * num_taps, -1).index_select(0, rows).view(len(slots), len(taps), -1)
    return CapturedRequest(sequence.tokens[span.start : span.stop], len(sequence.request.prompt) - span.start, states)
