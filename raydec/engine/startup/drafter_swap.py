"""Resolves drafters that arrive while a deployment runs, against the ranks that it already has."""

from collections.abc import Container, Mapping
from dataclasses import replace

from raydec.core.errors import SetupError
from raydec.engine.startup.checkpoints import check_weights
from raydec.engine.startup.drafter_kinds import has_model, resolve_drafter
from raydec.engine.startup.memory_budget import with_drafter_pages
from raydec.engine.startup.resolve import check_same_vocabulary, load_tokenizer
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.sharding import check_drafter_layout


def with_drafters(resolved: ResolvedConfig, drafters: Mapping[str, str], changed: Container[str]) -> ResolvedConfig:
    """Returns a running deployment's config with other drafters, or raises `SetupError` if its ranks can't use them.

    `changed` has the names that an operator has loaded since start-up.
    """
    target = resolved.target
    models = {}
    for name, drafter in drafters.items():
        if not has_model(drafter):
            continue
        model = resolve_drafter(resolved.settings, drafter, target)
        if not model.learned:
            check_same_vocabulary(target, load_tokenizer(target.source), model)
        elif resolved.kept_taps:
            _check_taps(resolved, model)
            check_drafter_layout(model.source.name, model.spec, resolved.settings.drafter_tp)
        elif name in changed:  # the ranks hold the projection of the drafter that they started with
            raise SetupError(
                f"{drafter} reads the target's hidden states, so the server needs swap_drafters to load it"
            )
        check_weights(model, target)
        models[name] = with_drafter_pages(resolved.settings, model, target.cache_config.num_pages)
    return replace(resolved, model_drafters=models, swapped_drafters=dict(drafters))


def _check_taps(resolved: ResolvedConfig, model: ResolvedModel) -> None:
    assert model.learned
    if not set(model.learned.taps) <= set(resolved.kept_taps):
        raise SetupError(
            f"{model.source.name} reads the hidden states that enter layers {list(model.learned.taps)}, and this "
            f"server keeps {list(resolved.kept_taps)}; restart it with that drafter"
        )
