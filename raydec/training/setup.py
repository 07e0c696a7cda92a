"""All that is checked and settled before a run loads its target."""

import fcntl
import hashlib
import json
import random
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from raydec.core.errors import RequestError, SetupError
from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.engine.startup.resolve import resolve_config
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.models.learned.config import read_learned
from raydec.models.learned.loader import LearnedCheckpoint
from raydec.models.weights.source import locate
from raydec.text.tokenizer import Tokenizer
from raydec.training.design import starting_config
from raydec.training.job import TrainingJob
from raydec.training.prompts import Prompt
from raydec.training.workspace import Workspace, write_whole

_LEAST_PROMPTS, _VERSION = 8, 1
LONGEST_EXAMPLE = 4096  # tokens


@dataclass(frozen=True)
class Setup:
    resolved: ResolvedConfig
    prompts: list[list[int]]  # shuffled
    too_long: int
    fingerprint: str


def _encode(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    try:
        if tokenizer.has_chat_template:
            return tokenizer.encode_chat(prompt.messages)
        return tokenizer.encode("\n\n".join(message["content"] for message in prompt.messages))
    except RequestError as error:
        raise SetupError(f"the prompt on line {prompt.line}: {error}") from error


def _set_up(job: TrainingJob, workspace: Workspace) -> Setup:
    resolved, tokenizer = resolve_config(job.engine)
    target, config = open_checkpoint(resolved.target), starting_config(job, resolved.target)
    if job.init and (described := read_learned(source := locate(job.init), target.spec)):
        LearnedCheckpoint(source, *described, target)
    longest = min(resolved.limits.max_model_len, LONGEST_EXAMPLE)
    prompts = [tokens for prompt in job.prompts if len(tokens := _encode(tokenizer, prompt)) < longest - 2]
    if len(prompts) < _LEAST_PROMPTS:
        raise SetupError(
            f"training needs {_LEAST_PROMPTS} different prompts of under {longest} tokens, not {len(prompts)}"
        )
    random.Random(0).shuffle(prompts)
    setup = Setup(resolved, prompts, len(job.prompts) - len(prompts), target.fingerprint())
    identity = [_VERSION, setup.fingerprint, prompts, config, job.init, job.max_tokens]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    if workspace.notes().get("digest", digest) != digest:
        raise SetupError(
            f"{job.work} holds a run with another target, prompts or options; repeat that one, or delete it"
        )
    workspace.create()
    write_whole(workspace.drafter / "config.json", lambda path: path.write_text(json.dumps(config, indent=1)))
    workspace.note(digest=digest)
    return setup


@contextmanager
def set_up(job: TrainingJob) -> Iterator[Setup]:
    """Holds the job's folder for the length of the block. Once the drafter is in place, the folder goes."""
    workspace = Workspace(job.work)
    with ExitStack() as stack:
        try:
            if job.out.exists() and any(job.out.iterdir()):
                raise SetupError(f"{job.out} is not empty; name a new folder for --out")
            if job.work.exists() and any(job.work.iterdir()) and not (job.work / "lock").exists():
                raise SetupError(f"{job.work} is in the way: training keeps its files there")
            job.work.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((job.work / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SetupError(f"another run is training into {job.out}") from error
        except OSError as error:
            raise SetupError(f"can't write to {job.out}: {error.strerror}") from error
        try:
            yield _set_up(job, workspace)
        finally:
            if not workspace.indices() or not workspace.drafter.exists():
                shutil.rmtree(job.work)
