"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raydec.core.errors import GGUF_ADVICE, SetupError, StorageError

if TYPE_CHECKING:
    from raydec.models.weights.checkpoint import TensorReader

SINGLE_FILE = "model.safetensors"
SHARDS_FOLDER = "raydec-shards"
_HUB_REFUSALS = (400, 401, 403, 404)  # statuses that asking again would not change
_INDEX_FILE = "model.safetensors.index.json"
# All that is needed besides the weights: configs, the tokenizer, the chat template and a trained drafter's extras.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model", "raydec.safetensors"]


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are. It is resolved once and sent to every node, which downloads what it lacks."""

    name: str  # as the user gave it
    location: str  # an absolute path, or a hub id
    commit: str | None  # pins a hub model, so that every node loads the same files; None for a local folder

    def small_files(self) -> Path:
        """Returns the folder with the config and the tokenizer, after downloading them if need be."""
        return self._fetch(_SMALL_FILES)

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files, after downloading them if need be."""
        folder = self.small_files()
        names = [SINGLE_FILE]
        has_local_single_file = self.commit is None and (folder / SINGLE_FILE).exists()  # any index is then ignored
        if (folder / _INDEX_FILE).exists() and not has_local_single_file:
            names = _indexed_files(folder)
        if not all((folder / name).exists() for name in names):
            folder = self._fetch(names, ask_hub=True)
        if missing := [name for name in names if not (folder / name).exists()]:
            raise SetupError(f"{self.name} has no {missing[0]}; weights must be in safetensors")
        return [folder / name for name in names]

    def has_weights_here(self) -> bool:
        """Whether `weight_files` would need no download."""
        folder = self.small_files()
        if self.commit is None or not (folder / _INDEX_FILE).exists():
            return self.commit is None or (folder / SINGLE_FILE).exists()
        return all((folder / name).exists() for name in _indexed_files(folder))

    def has_packed_shards(self) -> bool:
        """Whether `raydec fetch --shards` has run here, for any layout."""
        return (self.small_files() / SHARDS_FOLDER).is_dir()

    def open_tensors(self) -> "TensorReader":
        """Reads the headers of the weight files."""
        from raydec.models.weights.tensor_files import TensorFiles

        return TensorFiles(self.weight_files())

    def _fetch(self, patterns: list[str], ask_hub: bool = False) -> Path:
        """Returns a folder with the files that match. A cached model is used offline, unless `ask_hub` is set."""
        if self.commit is None:
            return Path(self.location)
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.location, "config.json", revision=self.commit)
        if isinstance(cached, str) and not ask_hub and any(Path(cached).parent.glob("model*.safetensors")):
            return Path(cached).parent  # weights are downloaded last, so the small files are complete
        return _download(self.location, self.commit, patterns)


def _indexed_files(folder: Path) -> list[str]:
    file_by_tensor = read_json(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(file_by_tensor, dict):
        raise SetupError(f"{folder / _INDEX_FILE} has no weight_map")
    return sorted(set(map(str, file_by_tensor.values())))


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    """Downloads matching files into the hub's cache, and returns their folder, which is named after the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class _HiddenProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        bar = _HiddenProgressBar if patterns is _SMALL_FILES else None
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar))
    except RevisionNotFoundError as error:
        raise SetupError(f"{repo} has no revision {revision!r} on the hub") from error
    except Exception as error:  # huggingface_hub also raises its HTTP library's exceptions
        cause = hub_error_cause(error)
        advice = "check its name, and HF_TOKEN if it is gated"
        is_refusal = getattr(getattr(error, "response", None), "status_code", None) in _HUB_REFUSALS
        kind = SetupError if is_refusal or isinstance(error, HFValidationError) else StorageError
        raise kind(f"{repo} is not a folder here, and the hub did not supply it ({advice}): {cause}") from error


def hub_error_cause(error: Exception) -> str:
    """The hub's errors run to many lines, and its HTTP library's may be empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def locate_model(name: str, revision: str | None = None) -> ModelSource:
    """Resolves a folder's path or a hub id. For a hub id, it downloads the small files and pins their commit."""
    path = Path(os.path.expanduser(name))
    if "gguf" in path.name.lower().replace("-", ".").split(".") and not (path / "config.json").exists():
        raise SetupError(f"{name}: {GGUF_ADVICE}")
    if path.is_dir():
        if revision:
            raise SetupError(f"{name} is a folder, so it has no revision {revision!r}")
        return ModelSource(name, location=str(path.absolute()), commit=None)
    if path.exists():
        raise SetupError(f"{name} is a file; give the folder that holds config.json")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SetupError(f"there is no folder {name}")
    return ModelSource(name, location=name, commit=_download(name, revision, _SMALL_FILES).name)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object. Any failure raises SetupError with the file's path."""
    try:
        content = json.loads(path.read_bytes())  # given bytes, json detects the encoding and skips a byte-order mark
    except OSError as error:
        kind = SetupError if isinstance(error, FileNotFoundError) else StorageError
        raise kind(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
