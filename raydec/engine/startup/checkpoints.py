"""Opens the weights of a blueprint's models, downloading them if need be."""

from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.loader import LearnedCheckpoint
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.tensor_files import TensorFiles


def open_checkpoint(model: ResolvedModel) -> Checkpoint:
    return Checkpoint(model.source.name, model.spec, TensorFiles(model.source.weight_files()))


def open_learned(drafter: ResolvedModel, target: ResolvedModel) -> LearnedCheckpoint:
    assert drafter.learned
    return LearnedCheckpoint(drafter.source, drafter.spec, drafter.learned, open_checkpoint(target))


def check_weights(model: ResolvedModel, target: ResolvedModel) -> None:
    """Against its config, from the files' headers alone."""
    if model.learned:
        open_learned(model, target)
    else:
        open_checkpoint(model).check()
