"""The kinds of drafter that read the target's hidden states. `raydec.models.learned` has their architectures."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raydec.core.settings import EngineSettings
from raydec.core.speculation.cost_model import ModelCost
from raydec.core.speculation.proposal import Drafter
from raydec.engine.startup.drafter_kinds.base import DraftFollowers, ModelDrafterKind
from raydec.engine.startup.memory_budget import cache_config_without_pages
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.cache_config import CacheConfig
from raydec.models.learned.config import with_sliding_window
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.sizes import model_cost
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource

if TYPE_CHECKING:
    from raydec.models.process_group import ProcessGroup
    from raydec.worker.draft_runner import DraftRunner
    from raydec_kernels import Kernels

_TYPICAL_REDUCED_VOCAB_SIZE = 8192
# A CPU's pass is bound by reading the weights, so a drafter that raydec trained is quantised there. A chain reads them
# once for each token, and gains more from 4 bits than its acceptance loses.
_TRAINED_CPU_FORMATS = {"chain": "int4", "block": "int8"}


def _as_served(spec: ModelSpec, learned: LearnedDrafterSpec, on_gpu: bool) -> ModelSpec:
    if on_gpu or not learned.training_record:
        return spec
    return spec.quantized_on_load(_TRAINED_CPU_FORMATS["chain" if learned.block_size == 1 else "block"])


def learned_cost(spec: ModelSpec, learned: LearnedDrafterSpec, cache_config: CacheConfig) -> ModelCost:
    """A drafter that raydec trained has a reduced vocabulary, which is taken to be the same in every version."""
    vocab_size = learned.draft_vocab_size
    if learned.training_record:
        vocab_size = min(spec.vocab_size, _TYPICAL_REDUCED_VOCAB_SIZE)
    served = _as_served(spec, learned, cache_config.on_gpu)
    cost = model_cost(replace(served, vocab_size=vocab_size), cache_config)
    return replace(cost, draft_block_size=learned.block_size)


class LearnedKind(ModelDrafterKind):
    """Makes a drafter kind of one `architecture`, which reads the config and puts the network together."""

    def __init__(self, architecture: type[LearnedDrafterSpec], *, built_in: bool = False, description: str = ""):
        super().__init__(built_in=built_in, description=description)
        self._architecture = architecture

    def matches(self, config: dict[str, Any]) -> bool:
        return self._architecture.matches(config)

    def read_config(self, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, LearnedDrafterSpec]:
        return self._architecture.read(source, target)

    def resolve(self, settings: EngineSettings, source: ModelSource, target: ResolvedModel) -> ResolvedModel:
        spec, learned = self.read_config(source, target.spec)
        if learned.is_own_checkpoint:  # an MTP layer's conventions are its model's own
            learned = learned.with_conventions(target.spec, settings.draft_last_tap, settings.draft_first_row)
        # The window holds at least two blocks, and no more positions than a pass can reach.
        max_positions = learned.block_size + (settings.max_model_len or target.spec.max_position_embeddings)
        window = min(max(settings.draft_context, 2 * learned.block_size), max_positions)
        spec = _as_served(with_sliding_window(spec, window), learned, target.cache_config.on_gpu)

        step_tokens = max(learned.block_size, target.cache_config.max_depth) + 1
        cache_config = cache_config_without_pages(settings, spec, step_tokens, on_gpu=target.cache_config.on_gpu)
        cache_config = replace(cache_config, num_snapshots=0)  # after a prefix hit it reads the target's hidden states
        return ResolvedModel(source, spec, cache_config, learned_cost(spec, learned, cache_config), learned)

    def build(
        self, resolved: ResolvedConfig, model: ResolvedModel, kernels: "Kernels", followers: DraftFollowers | None
    ) -> Drafter:
        from raydec.drafters.block import BlockDrafter
        from raydec.drafters.chain import ChainDrafter
        from raydec.drafters.draft_sampler import DraftSampler
        from raydec.models.learned.networks import ChainNetwork
        from raydec.worker.cuda_graphs import graph_capture

        assert model.learned
        runner = build_draft_runner(resolved, model, kernels, 0, followers.group if followers else None)
        rejection = resolved.settings.verifier == "rejection"
        new_capture = partial(graph_capture, kernels)
        drafter_class = ChainDrafter if isinstance(runner.network, ChainNetwork) else BlockDrafter
        drafter = drafter_class(
            learned=model.learned,
            runner=runner,
            sampler=DraftSampler(kernels, resolved.limits.vocab_size, rejection, runner.head.target_ids, new_capture),
            broadcast=followers.broadcast if followers else None,
        )
        drafter.warm_up(resolved.limits.max_model_len)
        return drafter


def build_draft_runner(
    resolved: ResolvedConfig, model: ResolvedModel, kernels: "Kernels", tp_rank: int, group: "ProcessGroup | None"
) -> "DraftRunner":
    """Loads one shard of a learned drafter, and allocates its rings."""
    from raydec.engine.startup.checkpoints import open_learned_checkpoint
    from raydec.worker.cpu_draft_runner import CpuChainRunner, can_record_drafter
    from raydec.worker.cuda_graphs import graph_capture
    from raydec.worker.draft_runner import DraftRunner
    from raydec.worker.hidden_states import HiddenStateReader

    shard = resolved.drafter_shards[tp_rank]
    checkpoint = open_learned_checkpoint(model, resolved.target, shard)
    network, head = checkpoint.load(kernels, resolved.max_positions(model), model.cache_config.max_running, group)
    project = None
    if resolved.kept_taps and tp_rank == 0:
        project = open_learned_checkpoint(model, resolved.target).load_projection(kernels, resolved.kept_taps)
    hidden_states = HiddenStateReader(
        width=model.spec.hidden_size,
        norm=network.norm_states,
        device=kernels.device,
        shard=shard,
        group=group,
        is_split=resolved.drafter_is_inline,
        project=project,
        num_taps=len(resolved.kept_taps),
        tap_width=resolved.target.spec.hidden_size,
    )
    runner_class = CpuChainRunner if can_record_drafter(network) else DraftRunner
    return runner_class(
        network=network,
        head=head,
        hidden_states=hidden_states,
        cache_config=model.cache_config,
        window=model.spec.sliding_window,
        new_capture=partial(graph_capture, kernels),
    )
