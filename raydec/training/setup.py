"""Checks a training job, tokenises its prompts and claims its working folder, all before the target is loaded."""

import fcntl
import hashlib
import json
import random
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from raydec.core.errors import RequestError, SetupError
from raydec.engine.startup.checkpoints import check_weights, open_checkpoint
from raydec.engine.startup.drafter_kinds import resolve_drafter
from raydec.engine.startup.resolve import resolve_config
from raydec.engine.startup.resolved_config import ResolvedConfig, ResolvedModel
from raydec.models.learned.config import ConfigJson
from raydec.models.weights.source import locate_model
from raydec.text.tokenizer import Tokenizer
from raydec.training.drafter_config import existing_config, new_dflash_config, new_eagle3_config
from raydec.training.job import TrainingJob
from raydec.training.prompts import Prompt
from raydec.training.workspace import Workspace, write_atomically

_MIN_PROMPTS = 8
_MAX_PROMPT_TOKENS = 4096
_MIN_ANSWER_TOKENS = 2  # an anchor, and a token to predict
_WORKSPACE_VERSION = 1  # part of a job's digest


@dataclass(frozen=True)
class TrainingSetup:
    """What every worker needs to know about a job that has passed its checks."""

    resolved: ResolvedConfig
    prompts: list[list[int]]  # tokenised and shuffled; an example is numbered by its prompt's index here
    num_too_long: int  # how many prompts were left out for their length
    target_fingerprint: str


@contextmanager
def set_up(job: TrainingJob) -> Iterator[TrainingSetup]:
    """Checks the job, and locks its working folder for the length of the `with` block.

    The folder is then deleted, unless it has examples that a later attempt could resume from.
    """
    workspace = Workspace(job.working_folder)
    with ExitStack() as stack:
        _lock_working_folder(job, stack)
        try:
            yield _prepare(job, workspace)
        finally:
            is_finished = not workspace.drafter_folder.exists()  # it has been moved to `--out`
            if is_finished or not workspace.example_indices():
                shutil.rmtree(job.working_folder)


def _lock_working_folder(job: TrainingJob, stack: ExitStack) -> None:
    """Creates the folder, and locks it until `stack` closes. A folder of other files is never taken over."""
    lock_path = job.working_folder / "lock"
    try:
        if job.out.exists() and any(job.out.iterdir()):
            raise SetupError(f"{job.out} is not empty; name a new folder for --out")
        if job.working_folder.exists() and any(job.working_folder.iterdir()) and not lock_path.exists():
            raise SetupError(f"{job.working_folder} is in the way: training needs that name for its working folder")
        job.working_folder.mkdir(parents=True, exist_ok=True)
        lock_file = stack.enter_context(lock_path.open("w"))
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise SetupError(f"another run is training into {job.out}") from error
    except OSError as error:
        raise SetupError(f"can't write to {job.out}: {error.strerror}") from error


def _starting_config(job: TrainingJob, target: ResolvedModel) -> ConfigJson:
    if job.init:
        if job.architecture or job.layers or job.block_size:
            raise SetupError(
                "--architecture, --layers and --block-size can't be given with --init, whose drafter has its own"
            )
        config = existing_config(locate_model(job.init), target)
        check_weights(resolve_drafter(job.engine, job.init, target), target)
        return config
    if job.architecture != "eagle3":
        return new_dflash_config(target, job.layers, job.block_size)
    if job.layers or job.block_size:
        raise SetupError("--layers and --block-size are for DFlash; an EAGLE-3 drafter has one layer and no blocks")
    return new_eagle3_config(target)


def _prepare(job: TrainingJob, workspace: Workspace) -> TrainingSetup:
    resolved, tokenizer = resolve_config(job.engine)
    target = open_checkpoint(resolved.target)
    config = _starting_config(job, resolved.target)
    prompts = _tokenize_prompts(job.prompts, tokenizer, min(resolved.limits.max_model_len, _MAX_PROMPT_TOKENS))
    fingerprint = target.fingerprint()

    # An attempt resumes only if all that shaped the stored examples and checkpoint is unchanged.
    identity = [_WORKSPACE_VERSION, fingerprint, prompts, config, job.init, job.max_tokens]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    if workspace.read_progress().get("digest", digest) != digest:
        raise SetupError(
            f"{job.working_folder} holds a run with another target, prompts or options; "
            "repeat that one, or delete the folder"
        )
    workspace.create()
    config_text = json.dumps(config, indent=1)
    write_atomically(workspace.drafter_folder / "config.json", lambda path: path.write_text(config_text))
    workspace.update_progress(digest=digest)
    return TrainingSetup(
        resolved, prompts, num_too_long=len(job.prompts) - len(prompts), target_fingerprint=fingerprint
    )


def _tokenize_prompts(prompts: list[Prompt], tokenizer: Tokenizer, max_length: int) -> list[list[int]]:
    """Leaves out prompts with no room for an answer, and shuffles the rest in an order that every attempt repeats."""
    tokenized = (_tokenize(prompt, tokenizer) for prompt in prompts)
    usable = [tokens for tokens in tokenized if len(tokens) < max_length - _MIN_ANSWER_TOKENS]
    if len(usable) < _MIN_PROMPTS:
        raise SetupError(
            f"training needs {_MIN_PROMPTS} different prompts of under {max_length} tokens, and there are {len(usable)}"
        )
    random.Random(0).shuffle(usable)
    return usable


def _tokenize(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    try:
        if tokenizer.has_chat_template:
            return tokenizer.encode_chat(prompt.messages)
        return tokenizer.encode("\n\n".join(message["content"] for message in prompt.messages))
    except RequestError as error:
        raise SetupError(f"the prompt on line {prompt.line}: {error}") from error
