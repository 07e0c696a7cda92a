"""Finds a model's files, in a folder or on the hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model", "raydec.safetensors"]


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    location: str  # an absolute path, or a hub id
    commit: str | None  # of a hub model, so that every node loads the same one

    def small_files(self) -> Path:
        """The folder with the config and the tokenizer."""
        return self._fetch(_SMALL_FILES)

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        folder = self.small_files()
        names = [SINGLE_FILE]
        if (folder / INDEX).exists() and not (self.commit is None and (folder / SINGLE_FILE).exists()):
            shards = read_json(folder / INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise SetupError(f"{folder / INDEX} has no weight_map")
            names = sorted(set(map(str, shards.values())))
        if not all((folder / name).exists() for name in names):
            folder = self._fetch(names, fresh=True)
        if missing := [name for name in names if not (folder / name).exists()]:
            raise SetupError(f"{self.name} has no {missing[0]}; weights must be in safetensors")
        return [folder / name for name in names]

    def _fetch(self, patterns: list[str], fresh: bool = False) -> Path:
        if self.commit is None:
            return Path(self.location)
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.location, "config.json", revision=self.commit)
        if isinstance(cached, str) and not fresh and any(Path(cached).parent.glob("model*.safetensors")):
            return Path(cached).parent  # weights come last, so the small files are here too
        return _download(self.location, self.commit, patterns)


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class Quiet(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        bar = Quiet if patterns is _SMALL_FILES else None
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar))
    except RevisionNotFoundError as error:
        raise SetupError(f"{repo} has no revision {revision!r} on the hub") from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        advice = "check its name, and HF_TOKEN if it is gated"
        raise SetupError(f"{repo} is not a folder here, and the hub did not supply it ({advice}): {cause}") from error


def locate(name: str, revision: str | None = None) -> Source:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if revision:
            raise SetupError(f"{name} is a folder, so it has no revision {revision!r}")
        return Source(name, str(path.absolute()), None)
    if path.exists():
        raise SetupError(f"{name} is a file; give the folder that holds config.json")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SetupError(f"there is no folder {name}")
    return Source(name, name, _download(name, revision, _SMALL_FILES).name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
