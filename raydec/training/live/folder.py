"""The folder that `--learn` names. Every file in it appears whole or not at all. This module needs no torch.

identity.json    the format's version, and the target and taps that the folder belongs to
inbox/           requests that replicas have captured, and the trainer has yet to take
examples/        the replay buffer
student/         the config.json of the drafter being trained
checkpoint.pt    the student, its average and the optimizer
versions/N/      the latest drafters that were published
current          a symbolic link to the version that replicas should run
progress.json    a `LearningProgress`
"""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from raydec.core.errors import SetupError
from raydec.models.weights.source import read_json

FOLDER_VERSION = 1
_PARTIAL_SUFFIX = ".partial"
_TRAINER_TIMEOUT_SECONDS = 120  # one that shares busy cores may get no time at all for long
_KEPT_VERSIONS = 4  # on disk, besides any that is in use or could be rolled back to


@dataclass
class DrafterVersion:
    """One published drafter. The expected figures are from held-out requests, and the measured ones from replicas."""

    number: int
    published_at: float  # by time.time()
    num_requests: int  # captured until then
    expected_acceptance: float  # of the first draft token
    expected_gain: float  # over no speculation, for one stream
    measured_acceptance: float | None = None
    measured_gain: float | None = None
    state: Literal["current", "replaced", "rolled back"] = "current"


@dataclass
class LearningProgress:
    """What the trainer has done so far. `/status` shows it."""

    updated_at: float = 0.0  # by time.time(); a live trainer keeps it fresh
    trainer_pid: int | None = None
    num_requests: int = 0  # taken from the inbox, ever
    num_training_steps: int = 0
    problem: str | None = None  # why the last checkpoint or version could not be written
    versions: list[DrafterVersion] = field(default_factory=list)  # the latest, oldest first

    def trainer_is_up(self, now: float) -> bool:
        return now - self.updated_at < _TRAINER_TIMEOUT_SECONDS


def write_whole(path: Path, write: Callable[[Path], Any]) -> None:
    """Has `write` make a file, a folder or a link under another name, and then renames it to `path`."""
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}")
    try:
        write(temporary)
        for file in temporary.iterdir() if temporary.is_dir() else [temporary]:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        temporary.replace(path)
    except BaseException:
        _delete(temporary)
        raise


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class LearningFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.inbox = self.path / "inbox"
        self.examples = self.path / "examples"
        self.student = self.path / "student"
        self.checkpoint = self.path / "checkpoint.pt"
        self._versions = self.path / "versions"
        self._current = self.path / "current"
        self._identity = self.path / "identity.json"
        self._progress = self.path / "progress.json"

    def create(self) -> None:
        """Makes the folders, for this user alone. Raises `SetupError` rather than take over a folder of other files."""
        self.path.mkdir(parents=True, exist_ok=True)
        others = {each.name for each in self.path.iterdir()} - {"lost+found"}
        if others and not self.inbox.is_dir():
            raise SetupError(f"learn: {self.path} holds other files; name a new or empty folder")
        for folder in (self.inbox, self.examples, self._versions):
            folder.mkdir(mode=0o700, exist_ok=True)

    def claim(self, target_fingerprint: str, captured_taps: tuple[int, ...]) -> None:
        """Creates the folder if need be. Raises `SetupError` if it belongs to another target or kind of drafter."""
        self.create()
        identity = {"version": FOLDER_VERSION, "target_fingerprint": target_fingerprint, "taps": list(captured_taps)}
        if not self._identity.exists():
            write_whole(self._identity, lambda path: path.write_text(json.dumps(identity)))
        stored = read_json(self._identity)
        if stored.get("version") != FOLDER_VERSION:
            version = stored.get("version")
            raise SetupError(f"learn: {self.path} has format version {version!r}; this raydec reads {FOLDER_VERSION}")
        if stored != identity:
            raise SetupError(
                f"learn: {self.path} was started for other weights, or from a drafter that reads other layers; "
                "name a new folder"
            )

    def lock_for_trainer(self) -> None:
        """Waits until no other trainer uses the folder, and keeps it until this process ends."""
        fcntl.flock(os.open(self.path / "trainer.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        for leftover in (*self.path.glob(f"*{_PARTIAL_SUFFIX}"), *self._versions.glob(f"*{_PARTIAL_SUFFIX}")):
            if not leftover.name.startswith(self._identity.name):  # a replica may be writing that one
                _delete(leftover)

    def read_progress(self) -> LearningProgress:
        if not self._progress.exists():
            return LearningProgress()
        values = read_json(self._progress)
        values["versions"] = [DrafterVersion(**each) for each in values["versions"]]
        return LearningProgress(**values)

    def write_progress(self, progress: LearningProgress) -> None:
        write_whole(self._progress, lambda path: path.write_text(json.dumps(asdict(progress), indent=1)))

    def version_path(self, number: int) -> Path:
        return self._versions / str(number)

    def version_at(self, path: str) -> int | None:
        """Returns the number of the version that has this path, if any does."""
        return int(Path(path).name) if Path(path).parent.resolve() == self._versions.resolve() else None

    def version_numbers(self) -> list[int]:
        """Returns those on disk, in ascending order."""
        return sorted(int(path.name) for path in self._versions.iterdir() if path.name.isdecimal())

    def current_version(self) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._current.readlink().name)
        return None

    def make_current(self, number: int, previous: int | None) -> None:
        """Points `current` at a version, and deletes the oldest ones. `previous` stays, for a rollback."""
        write_whole(self._current, lambda path: path.symlink_to(self.version_path(number).relative_to(self.path)))
        for old in set(self.version_numbers()[:-_KEPT_VERSIONS]) - {number, previous}:
            _delete(self.version_path(old))


class BusySignal:
    """Tells a trainer that shares the replicas' cores whether any of them has work.

    A busy replica holds a shared lock on a file, so one that dies leaves no stale signal. Nothing here ever waits.
    """

    def __init__(self, folder: LearningFolder) -> None:
        self._descriptor = os.open(folder.path / "busy.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._is_raised = False

    def set(self, busy: bool) -> None:
        """A replica calls this on every turn of its loop, so an attempt that collides with a check is repeated."""
        if busy != self._is_raised:
            with suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB if busy else fcntl.LOCK_UN)
                self._is_raised = busy

    def any_replica_is_busy(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False
