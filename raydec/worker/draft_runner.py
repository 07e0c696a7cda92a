"""Runs the passes of one shard of a learned drafter. Shapes: S requests, B rows in a block, T rows in a pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raydec.core.request import MAX_DEPTH
from raydec.core.scheduling.graph_buckets import GRAPH_BUCKETS
from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.core.speculation.draft_command import DraftCommand, DraftRows
from raydec.models.batch import ForwardBatch, build_batch
from raydec.models.cache_config import PAGE_SIZE, CacheConfig
from raydec.models.learned.head import DraftHead
from raydec.models.learned.networks import BlockNetwork, DraftNetwork
from raydec.worker.cuda_graphs import MAX_LOGIT_ROWS_IN_GRAPH, CaptureFunction, GraphRunner, RowGraphs
from raydec.worker.hidden_states import HiddenStateReader
from raydec.worker.transfers import upload
from raydec_kernels import AttentionMetadata

_NO_DRAFT = -1  # equals no sample, so a request's run of accepted drafts ends here at the latest


class DraftOutput(NamedTuple):
    """A drafting pass's results, with `depth` rows for each request. Only the first shard has all the logits."""

    hidden: Tensor
    logits: Tensor
    num_accepted: Tensor | None = None  # [S] of the target's drafts, for a pass that drafted ahead


class _NetworkOutput(NamedTuple):
    """Under a CUDA graph, these may have padding rows."""

    hidden: Tensor  # [T, H]
    logits: Tensor | None  # [T, V], if the pass was small enough to include the head
    next_states: Tensor | None  # [T, H] for a chain network's next pass


def ring_segments(rows: list[DraftRows]) -> list[Segment]:
    """Describes a command's rows as segments, of which only the rings are read."""
    segments = []
    for state_slot, start, tokens in rows:
        state = StateUpdate(state_slot, num_committed=0, commit_until=0, fresh=False)
        segments.append(Segment("", tokens, start, pages=[0], num_sampled=0, state=state))
    return segments


def _forward(
    network: DraftNetwork, head: DraftHead | None, caches: list[Any], batch: ForwardBatch, *states: Tensor
) -> _NetworkOutput:
    output = network.forward(caches, batch, *states)
    hidden, next_states = (output, None) if isinstance(output, Tensor) else output
    logits = head.logits(hidden) if head and len(hidden) <= MAX_LOGIT_ROWS_IN_GRAPH else None
    return _NetworkOutput(hidden, logits, next_states)


class _BlockAhead:
    """Builds a batch of blocks on the device, from samples that the host has not seen, and runs it."""

    def __init__(
        self, network: BlockNetwork, forward: Callable[..., _NetworkOutput], cache_config: CacheConfig, ring_pages: int
    ) -> None:
        device = network.kernels.device
        self._network = network
        self._forward = forward
        self._ring_pages = ring_pages
        self._max_verified = cache_config.max_depth + 1
        self.samples = torch.zeros(cache_config.max_running * (MAX_DEPTH + 1), dtype=torch.int64, device=device)
        self._query_start_loc = upload(torch.arange(cache_config.max_running + 1) * network.block_size, device)
        self._is_anchor = upload(torch.arange(network.block_size) == 0, device)
        self._mask_token = upload(torch.tensor([network.mask_token]), device)

    def pack(self, command: DraftCommand) -> Tensor:
        """Returns a row of integers for each request, which `__call__` takes apart."""
        packed = []
        for (state_slot, start, drafts), first_row in zip(command.rows, command.source_rows, strict=True):
            first_page = state_slot * self._ring_pages
            packed.append(
                [
                    *(first_row + min(row, len(drafts)) for row in range(self._max_verified)),
                    *drafts,
                    *[_NO_DRAFT] * (self._max_verified - len(drafts)),
                    *range(start, start + self._network.block_size),
                    first_page * PAGE_SIZE,
                    first_page,
                ]
            )
        numbers = torch.tensor(packed)
        return torch.cat([numbers, numbers[:, -1:] + torch.arange(1, self._ring_pages)], dim=1)

    def __call__(self, packed: Tensor) -> tuple[_NetworkOutput, Tensor]:
        """Returns the network's output, and how many of each request's drafts were accepted."""
        network = self._network
        widths = [self._max_verified, self._max_verified, network.block_size, 1, self._ring_pages]
        sample_rows, drafts, earliest_positions, first_slots, ring_table = packed.split(widths, dim=1)
        samples = self.samples[sample_rows]
        if network.group:  # only the first shard has the samples
            samples = network.group.all_gather(samples)[0]
        num_accepted = (samples != drafts).max(dim=1, keepdim=True).indices  # the first mismatch, as `verify_coupled`
        tokens = torch.where(self._is_anchor, samples.gather(1, num_accepted), self._mask_token).flatten()
        positions = earliest_positions + num_accepted
        slots = (first_slots + positions % (self._ring_pages * PAGE_SIZE)).flatten()
        positions = positions.flatten()
        query_start_loc = self._query_start_loc[: len(packed) + 1]
        ring = AttentionMetadata(positions, positions, slots, query_start_loc, ring_table.contiguous())
        batch = ForwardBatch([], tokens, logits_indices=tokens[:0], paged=ring, ring=ring, state_spans=None)
        return self._forward(batch), num_accepted.flatten()


class DraftRunner:
    """Owns one shard of a learned drafter's network, and its rings. Every shard must run the same commands, in order.

    `window` is the widest of the network's sliding windows, in tokens. On a GPU, each call of `new_capture` gives a
    function that records CUDA graphs.
    """

    def __init__(
        self,
        *,
        network: DraftNetwork,
        head: DraftHead,
        hidden_states: HiddenStateReader,
        cache_config: CacheConfig,
        window: int,
        new_capture: Callable[[], CaptureFunction | None],
    ) -> None:
        kernels = network.kernels
        self.network = network
        self.head = head
        self.hidden_states = hidden_states
        self.cache_config = cache_config
        self.window = window
        self._device = kernels.device
        self.ring_pages = cache_config.ring_pages(window)
        self._next_states: Tensor | None = None

        on_gpu = kernels.name.startswith("gpu")
        caches = [layer.attention.new_cache(kernels, cache_config, self.ring_pages) for layer in network.layers]
        self._store_context: Callable[..., Any] = partial(network.store_context, caches)
        # A GPU's head costs the same for every row of a small pass as for some of them.
        self._forward: Callable[..., _NetworkOutput] = partial(_forward, network, head if on_gpu else None, caches)
        if isinstance(network, BlockNetwork):
            self._block_ahead = _BlockAhead(network, self._forward, cache_config, self.ring_pages)
            max_requests = min(GRAPH_BUCKETS[-1] // network.block_size, cache_config.max_running)
            self._block_ahead_graphs = RowGraphs(self._block_ahead, self._device, new_capture(), max_requests)
        if on_gpu:
            unread_table = torch.zeros(cache_config.max_running, 1, dtype=torch.int64, device=self._device)
            capture = new_capture()
            self._store_context = GraphRunner(self._store_context, capture, unread_table)
            self._forward = GraphRunner(self._forward, capture, unread_table)

    def store_context(self, command: DraftCommand) -> None:
        self._store_context(self._build_batch(command.rows), self.hidden_states.read(command.hidden_slots))

    def draft(self, command: DraftCommand, target_samples: Tensor | None = None) -> DraftOutput:
        """Runs a drafting pass. To draft ahead, the first shard is given the target's samples for the running step."""
        num_accepted = None
        if command.kind == "block ahead":
            if target_samples is not None:
                self._block_ahead.samples[: len(target_samples)].copy_(target_samples)
            output, num_accepted = self._block_ahead_graphs(self._block_ahead.pack(command))
        elif command.kind == "block":
            output = self._forward(self._build_batch(command.rows))
        else:
            output = self._forward(self._build_batch(command.rows), self._chain_states(command))
            self._next_states = output.next_states
        hidden = self._draft_rows(output.hidden, command)
        logits = self.head.logits(hidden) if output.logits is None else self._draft_rows(output.logits, command)
        return DraftOutput(hidden, logits, num_accepted)

    def follow(self, command: DraftCommand) -> None:
        """Runs any command, for a shard whose results nothing reads."""
        if command.kind == "context":
            self.store_context(command)
        else:
            self.draft(command)

    def _chain_states(self, command: DraftCommand) -> Tensor:
        """The first pass of a chain starts from the target's hidden states, and each later one from the last's."""
        if command.hidden_slots:
            return self.hidden_states.read(command.hidden_slots)
        assert self._next_states is not None
        if len(command.source_rows) == len(self._next_states):
            return self._next_states
        return self._next_states.index_select(0, upload(torch.tensor(command.source_rows), self._device))

    def _draft_rows(self, tensor: Tensor, command: DraftCommand) -> Tensor:
        """Selects the rows that predict draft tokens, as [S * depth, width]."""
        network = self.network
        block_size, first = (
            (network.block_size, network.first_draft_row) if isinstance(network, BlockNetwork) else (1, 0)
        )
        blocks = tensor[: len(command.rows) * block_size].unflatten(0, (-1, block_size))
        return blocks[:, first : first + command.depth].flatten(0, 1).contiguous()

    def _build_batch(self, rows: list[DraftRows]) -> ForwardBatch:
        return build_batch(ring_segments(rows), self.ring_pages, recurrent=False)
