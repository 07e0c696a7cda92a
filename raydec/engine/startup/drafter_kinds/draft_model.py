"""The kind of drafter that is an ordinary, smaller language model."""

from typing import TYPE_CHECKING, Any

from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.core.speculation.proposal import DraftBudget, Drafter, DraftRequest
from raydec.engine.startup.drafter_kinds.base import DraftFollowers, ModelDrafterKind
from raydec.engine.startup.memory_budget import cache_config_without_pages
from raydec.engine.startup.model_runner import build_page_pool, build_runner
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.learned.config import architecture_name, is_speculators_format
from raydec.models.sizes import model_cost
from raydec.models.spec import ModelSpec
from raydec.models.weights.source import ModelSource

if TYPE_CHECKING:
    from raydec_kernels import Kernels

_WARM_UP_TOKENS = 64  # enough for the kernels that prefill, whose slow first call would mislead the gate


class DraftModelKind(ModelDrafterKind):
    """A model of any family that could be served as a target. It runs on the same model runner."""

    def matches(self, config: dict[str, Any]) -> bool:
        """Takes any checkpoint that doesn't look like a learned drafter, so it comes last in the registry."""
        is_named_as_drafter = any(word in architecture_name(config) for word in ("eagle", "draft", "medusa"))
        return not (is_named_as_drafter or is_speculators_format(config) or "dflash_config" in config)

    def read_config(self, source: ModelSource, target: ModelSpec) -> tuple[ModelSpec, None]:
        from raydec.models.config import read_spec

        # Beside a quantised target it gets 8 bits, since a small model would lose too much acceptance at 4.
        return read_spec(source).quantized_on_load("int8" if target.quantization.on_load else "none"), None

    def resolve(self, settings: EngineSettings, source: ModelSource, target: ResolvedModel) -> ResolvedModel:
        from raydec.drafters.draft_model import MAX_NEW_TOKENS_PER_PASS

        spec, _ = self.read_config(source, target.spec)
        step_tokens = MAX_NEW_TOKENS_PER_PASS + target.cache_config.max_depth
        cache_config = cache_config_without_pages(settings, spec, step_tokens, on_gpu=target.cache_config.on_gpu)
        return ResolvedModel(source, spec, cache_config, model_cost(spec, cache_config))

    def build(
        self, resolved: ResolvedConfig, model: ResolvedModel, kernels: "Kernels", followers: DraftFollowers | None
    ) -> Drafter:
        from raydec.drafters.draft_model import DraftModelDrafter

        drafter = DraftModelDrafter(
            build_runner(resolved, model, kernels),
            build_page_pool(resolved, model),
            max_length=resolved.max_positions(model),
            context_tokens=resolved.settings.draft_context,
            vocab_size=resolved.limits.vocab_size,
            rejection=resolved.settings.verifier == "rejection",
        )
        warm_up = DraftRequest(
            request_id="warm-up",
            tokens=list(range(min(_WARM_UP_TOKENS, resolved.max_positions(model) - 1))),  # with nothing to copy
            prompt_length=1,
            sampling=SamplingParams(seed=0),
            choice=0,
            depth=2,
            budget=DraftBudget(),
            cache_salt=b"warm-up",  # no request can find its pages in the prefix cache
        )
        drafter.propose([warm_up], timeout=0.0)
        drafter.release(warm_up.request_id)
        return drafter
