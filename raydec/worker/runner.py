"""Runs segments through a model and its caches."""

from array import array

import torch
from torch import Tensor

from raydec.core.plan import Segment
from raydec.models.decoder import Decoder
from raydec_kernels import PAGE_SIZE, Ragged


def flatten(segments: list[Segment]) -> tuple[Tensor, Ragged, Tensor]:
    """The tokens [T], where they belong, and the rows that need logits: all views of one buffer."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    sampled: list[int] = []
    table: list[int] = []
    starts, width = [0], max(len(segment.pages) for segment in segments)
    for segment in segments:
        span, pages = range(segment.start, segment.start + len(segment.tokens)), segment.pages
        tokens += segment.tokens
        positions += span
        slots += [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in span]
        starts.append(len(tokens))
        sampled += range(len(tokens) - segment.sampled, len(tokens))
        table += pages + [0] * (width - len(pages))
    buffer = torch.frombuffer(array("q", tokens + positions + slots + starts + table + sampled), dtype=torch.int64)
    views = buffer.split_with_sizes([len(tokens)] * 3 + [len(starts), len(table), len(sampled)])
    return views[0], Ragged(views[1], views[2], views[3], views[4].view(-1, width)), views[5]


class Runner:
    def __init__(self, model: Decoder, pages: int) -> None:
        self.model = model
        self._caches = [layer.attention.new_cache(model.kernels, pages) for layer in model.layers]
        self._expert_layers = len(model.spec.experts.layers) if model.spec.experts else 1

    def hidden_states(self, segments: list[Segment]) -> tuple[Tensor, float]:
        """Those of the sampled rows [R, H], and the distinct experts touched in a mean layer."""
        tokens, batch, sampled = flatten(segments)
        touched = tokens.new_zeros(1)
        hidden = self.model.forward(tokens, batch, self._caches, touched)
        if sampled.shape != tokens.shape:
            hidden = hidden.index_select(0, sampled)
        return hidden, touched.item() / self._expert_layers

    def logits(self, segments: list[Segment]) -> tuple[Tensor, float]:
        hidden, experts = self.hidden_states(segments)
        return self.model.logits(hidden), experts
