"""Builds rank 0 of a replica on the meta device, through the real start-up code, and records its steps."""

import random
from dataclasses import dataclass, replace
from typing import Any

import torch

from raydec.core.errors import SetupError
from raydec.core.request import DEFAULT_DRAFTER, EngineRequest, RequestLimits
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings, ServeSettings
from raydec.engine.engine import Engine
from raydec.engine.startup.build import build_engine
from raydec.engine.startup.drafter_kinds.base import DraftFollowers
from raydec.engine.startup.drafter_kinds.learned import LearnedKind
from raydec.engine.startup.drafters import build_inline_drafter, prepare_drafting_ahead
from raydec.engine.startup.memory_budget import size_caches
from raydec.engine.startup.model_runner import build_runner
from raydec.engine.startup.process_group import max_hidden_size
from raydec.engine.startup.resolve import check_drafter_tp, describe_target
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.sharding import Shard, check_target_layout
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource
from raydec.selftest.dry_run.costs import ARCHITECTURE
from raydec.selftest.dry_run.recorder import META, Operation, Recorder, RecordingKernels
from raydec.selftest.generated import GeneratedSource, GeneratedTensors
from raydec.selftest.shapes import SHAPES, published_drafter
from raydec.worker.executor import RankExecutor
from raydec.worker.nccl import NcclGroup
from raydec_kernels.gpu import GpuKernels
from raydec_kernels.gpu.peer_memory import PeerMemory, num_channels_for, workspace_size

VERIFIED_TOKENS = 8  # per round: the newest token, and the drafts
_SPARE_TOKENS = 256  # of context, for the rounds to generate
_SAMPLING = SamplingParams(temperature=1.0, seed=0, max_tokens=_SPARE_TOKENS)
# The dry run chooses these itself, or can't follow them without the values of tensors or the other stages.
_FIXED_SETTINGS = {"model", "kernels", "drafters", "depth", "max_model_len", "pp", "resident_tokens"}
_WARM_UP_STEPS = 4  # the prefill, and the rounds that fill the drafter's cache and capture the graphs


class _GivenDrafter(LearnedKind):
    """Resolves a DFlash drafter from its sizes, since reading a config would take transformers."""

    def __init__(self, spec: ModelSpec, learned: DFlashSpec) -> None:
        super().__init__(DFlashSpec)
        self._given = (spec, learned)

    def read_config(self, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, LearnedDrafterSpec]:
        return self._given


def dry_run_settings(shape: str, overrides: dict[str, Any]) -> ServeSettings:
    """Returns a replica's settings, whose `model` is the name of a shape. By default DFlash is sharded inline."""
    if fixed := _FIXED_SETTINGS & overrides.keys():
        raise SetupError(f"a dry run can't set {min(fixed)}")
    defaults: dict[str, Any] = {"model": shape, "kernels": "gpu", "drafter": "dflash", "drafter_mode": "inline"}
    defaults["drafter_tp"] = 1 if overrides.get("drafter") == "none" else overrides.get("tp", 1)
    settings = ServeSettings.from_mapping(defaults | overrides)
    if settings.drafter not in ("dflash", "none"):
        raise SetupError(f"a dry run's drafter is dflash or none, not {settings.drafter!r}")
    check_target_layout(SHAPES[shape], settings)
    return settings


def _resolve(spec: ModelSpec, settings: EngineSettings) -> ResolvedConfig:
    spec = spec.quantized_on_load(settings.quantize)
    target = describe_target(settings, GeneratedSource.of(GeneratedTensors(spec, META)), spec, on_gpu=True)
    drafters = {}
    if settings.drafter != "none":
        drafter_spec, learned = published_drafter(spec)
        slices = learned.weight_maps(drafter_spec, spec, ()).all_slices()
        source = GeneratedSource.of(GeneratedTensors(drafter_spec, META, slices))
        drafter = _GivenDrafter(drafter_spec, learned).resolve(settings, source, target)
        drafters[DEFAULT_DRAFTER] = replace(drafter, drafter_kind="dflash")
    check_drafter_tp(settings, drafters)
    _, target, drafters = size_caches(settings, target, drafters, replicas_here=0)
    assert settings.max_model_len
    return ResolvedConfig(settings, target, drafters, RequestLimits(spec.vocab_size, settings.max_model_len, ()))


def meta_group(kernels: GpuKernels, shard: Shard, connect: Any, max_width: int) -> NcclGroup | None:
    """Returns the process group of a rank whose peers are on its host."""
    if shard.tp_size == 1:
        return None
    group = NcclGroup(torch.distributed.HashStore(), shard, META, connect)
    if kernels.uses("peer_memory"):
        num_channels = num_channels_for(kernels)
        workspace = kernels.empty(workspace_size(shard.tp_size, max_width, num_channels))
        group.peer_memory = PeerMemory(kernels, shard.tp_rank, [workspace] * shard.tp_size, max_width, num_channels)
    return group


@dataclass(frozen=True)
class MetaRank:
    """An engine whose device operations go to `recorder`."""

    engine: Engine
    recorder: Recorder

    @classmethod
    def build(cls, spec: ModelSpec, settings: EngineSettings, prompt_length: int) -> "MetaRank":
        """Builds the engine, and gives it one request."""
        settings = replace(settings, depth=VERIFIED_TOKENS - 1, max_model_len=prompt_length + _SPARE_TOKENS)
        resolved = _resolve(spec, settings)
        recorder = Recorder()
        kernels = RecordingKernels(ARCHITECTURE, recorder)
        kernels.disabled_fast_paths |= settings.disabled_fast_paths
        shard = resolved.shards[0]
        group = meta_group(kernels, shard, recorder.connect, max_hidden_size(resolved))
        runner = build_runner(resolved, resolved.target, kernels, shard, group)
        with recorder:
            followers = DraftFollowers(group, lambda command: None) if group and settings.drafter_tp > 1 else None
            drafter = build_inline_drafter(resolved, runner, followers)
            ahead = prepare_drafting_ahead(resolved, drafter) if resolved.drafter_is_inline else None
            executor = RankExecutor(runner, start_on_submit=True, drafter=ahead)
            engine = build_engine(resolved, executor, drafter, sizes_steps=False)  # these steps' times mean nothing
        prompt = random.Random(0).choices(range(spec.vocab_size), k=prompt_length)
        engine.add(EngineRequest("dry run", prompt, _SAMPLING))
        return cls(engine, recorder)

    def step(self) -> list[Operation]:
        self.recorder.take()
        with self.recorder:
            self.engine.step()
        return self.recorder.take()


def record_round(spec: ModelSpec, settings: EngineSettings, context: int) -> list[Operation]:
    """Returns the operations of one round of a stream that has `context` tokens, once every graph is captured."""
    rank = MetaRank.build(spec, replace(settings, max_batch_tokens=max(context, settings.max_batch_tokens)), context)
    for _ in range(_WARM_UP_STEPS):
        rank.step()
    operations = rank.step()
    assert rank.engine.last_step
    (segment,) = rank.engine.last_step.plan.segments
    if settings.drafter != "none" and len(segment.tokens) != VERIFIED_TOKENS:
        raise RuntimeError(f"the round verified {len(segment.tokens)} tokens, not {VERIFIED_TOKENS}")
    return operations


def record_prefill(spec: ModelSpec, settings: EngineSettings) -> list[Operation]:
    """Returns the operations of one chunk, of `max_batch_tokens`, from the middle of a prompt."""
    rank = MetaRank.build(spec, settings, prompt_length=4 * settings.max_batch_tokens)
    rank.step()
    return rank.step()
