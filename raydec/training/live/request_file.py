"""The file of one captured request. Its name says when it was made, and whether it is held out from training."""

import json
import secrets
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save

from raydec.engine.capture import CapturedRequest
from raydec.training.live.folder import write_whole

SUFFIX = ".safetensors"
_HELD_OUT_SUFFIX = f"-held-out{SUFFIX}"
_HOLD_OUT_EVERY = 10  # prompts, chosen by a hash so that a repeated prompt is never on both sides


class ServingState(NamedTuple):
    """What a replica's gate knew when a request ended. The times are for that request running alone."""

    step_seconds: list[float]  # of the target, by the number of drafts verified, from 0
    draft_seconds: list[float] | None  # of the drafter's model, by depth, from 1; None if it has no model
    version: int | None  # of the learnt drafter that was running
    gain: float | None
    acceptance: float | None


def write_request(folder: Path, captured: CapturedRequest, state: ServingState) -> None:
    tokens = torch.tensor(captured.tokens)
    held_out = zlib.crc32(tokens[: captured.prompt_length].numpy().tobytes()) % _HOLD_OUT_EVERY == 0
    name = f"{time.time_ns()}-{secrets.token_hex(4)}{_HELD_OUT_SUFFIX if held_out else SUFFIX}"
    metadata = {"prompt_length": str(captured.prompt_length), "serving": json.dumps(state._asdict())}
    content = save({"tokens": tokens, "states": captured.states.cpu()}, metadata)
    write_whole(folder / name, lambda path: path.write_bytes(content))


def read_request(path: Path) -> CapturedRequest:
    with safe_open(path, "pt") as file:
        prompt_length = int(file.metadata()["prompt_length"])
        return CapturedRequest(file.get_tensor("tokens").tolist(), prompt_length, file.get_tensor("states"))


def read_serving_state(path: Path) -> ServingState:
    with safe_open(path, "pt") as file:
        return ServingState(**json.loads(file.metadata()["serving"]))


def is_held_out(name: str) -> bool:
    return name.endswith(_HELD_OUT_SUFFIX)


def made_at(name: str) -> float:
    """Returns the time, as time.time() would."""
    return int(name.partition("-")[0]) / 1e9
