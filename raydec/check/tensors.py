"""Checks a checkpoint's tensors against its config. For a hub model, it downloads only the files' headers."""

from pathlib import Path

from torch import Tensor

from raydec.check.finding import Finding
from raydec.core.errors import SetupError
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.config import with_qk_norm_as_stored
from raydec.models.weights.checkpoint import Checkpoint, TensorReader
from raydec.models.weights.source import ModelSource, hub_error_cause
from raydec.models.weights.tensor_files import TensorEntry


class _HubHeaders:
    def __init__(self, source: ModelSource) -> None:
        from huggingface_hub import get_safetensors_metadata

        try:
            files = get_safetensors_metadata(source.location, revision=source.commit).files_metadata
        except Exception as error:  # huggingface_hub also raises its HTTP library's exceptions
            cause = hub_error_cause(error)
            raise SetupError(f"the hub did not supply the safetensors headers of {source.name}: {cause}") from error
        self.entries = {
            name: TensorEntry(Path(file_name), 0, tuple(tensor.shape), tensor.dtype)
            for file_name, file in files.items()
            for name, tensor in file.tensors.items()
        }

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor:
        raise NotImplementedError("only the headers were downloaded")


def check_tensors(subject: str, model: ResolvedModel, target: ResolvedModel) -> Finding:
    source = model.source
    try:
        tensors: TensorReader = source.open_tensors() if source.has_weights_here() else _HubHeaders(source)
        if model.learned:
            is_own = model.learned.is_own_checkpoint
            spec = with_qk_norm_as_stored(model.spec, tensors.entries) if is_own else model.spec
            maps = model.learned.weight_maps(spec, target.spec, tensors.entries)
            Checkpoint(source.name, spec, tensors).check(maps.all_slices(), maps.ignored_prefixes)
        else:
            Checkpoint(source.name, model.spec, tensors).check()
    except SetupError as error:
        return Finding(subject, "failed", str(error))
    return Finding(subject, "ok", f"its {len(tensors.entries)} tensors fit its config")
