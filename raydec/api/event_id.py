"""The `id` of a server-sent event, which holds all that any router needs to go on from the next event.

A request's tokens follow from its body and its seed, so the id only says how far the stream had got. For example,
`1.KEY.6955b900.7.output.0.3.1.12-9.CRC.CHECK` follows the seventh event. The two choices had 12 and 9 tokens, and that
event was the first of those for choice 0's last 3.
"""

import hashlib
import re
import zlib
from dataclasses import replace
from typing import Literal, NamedTuple, cast

from raydec.api.backend import ApiError
from raydec.core.settings import ServeSettings
from raydec.inputs.request import MAX_CHOICES, ProcessedRequest

Phase = Literal["first", "output", "final"]
# These may follow an id. A client needn't resume after the first. The second marks an error that resuming can mend.
END_SUFFIX = ".end"
RETRY_SUFFIX = ".retry"
KEY_DIGITS = 24  # the hexadecimal end of a request's id

_VERSION = "1"
_COUNT = r"\d{1,9}"
_HEX = "[0-9a-f]{1,9}"
_ID = re.compile(
    rf"({_VERSION}\.([0-9a-f]{{{KEY_DIGITS}}})\.({_HEX})\.({_COUNT})\.(first|output|final)\.({_COUNT})\.({_COUNT})\."
    rf"({_COUNT})\.({_COUNT}(?:-{_COUNT}){{0,{MAX_CHOICES - 1}}})\.({_HEX}))\.({_HEX})(?:\.end|\.retry)?",
    re.ASCII,
)
# A deployment that differs in one of these has other tokens.
_DECIDING_SETTINGS = (
    *("model", "revision", "tp", "pp", "expert_parallel", "decode_context_parallel"),
    *("quantize", "activation_dtype", "kv_cache_dtype", "verifier", "resident_tokens"),
)


class Position(NamedTuple):
    """How far a stream has got. A batch is the events of one call to the response builder."""

    num_events: int
    phase: Phase  # of the latest batch
    choice: int  # whose tokens that batch rendered, in the output phase
    batch_tokens: int
    batch_events: int  # of that batch, that have been sent
    num_tokens: tuple[int, ...]  # by choice, through the end of that batch
    tokens_checksum: int


def unresumable(cause: str) -> ApiError:
    return ApiError(400, "cannot_resume", f"the stream can't be resumed: {cause}", "Last-Event-ID")


def deployment_checksum(settings: ServeSettings) -> int:
    return zlib.crc32(repr([getattr(settings, name) for name in _DECIDING_SETTINGS]).encode())


class StreamIdentity(NamedTuple):
    """What stays the same when a stream is resumed."""

    key: str  # the random end of the request's id
    created_at: int
    checksum: int  # of the deployment, the route and the request's body

    def event_id(self, position: Position) -> str:
        batch = f"{position.phase}.{position.choice}.{position.batch_tokens}.{position.batch_events}"
        tokens = f"{'-'.join(map(str, position.num_tokens))}.{position.tokens_checksum:x}"
        text = f"{_VERSION}.{self.key}.{self.created_at:x}.{position.num_events}.{batch}.{tokens}"
        return f"{text}.{zlib.crc32(text.encode(), self.checksum):x}"

    def applied_to(self, request: ProcessedRequest, is_seeded: bool) -> ProcessedRequest:
        """Gives a request this stream's id and time and, if it has no seed of its own, seeds that follow from them."""
        prompts = request.prompts
        if not is_seeded:
            prompts = [(tokens, replace(it, seed=self._seed(index))) for index, (tokens, it) in enumerate(prompts)]
        return replace(request, id=request.id[:-KEY_DIGITS] + self.key, created_at=self.created_at, prompts=prompts)

    def _seed(self, prompt_index: int) -> int:
        return int.from_bytes(hashlib.blake2b(f"{self.key} {prompt_index}".encode(), digest_size=8).digest()) >> 1


def parse_event_id(event_id: str, checksum: int) -> tuple[StreamIdentity, Position]:
    """Raises ApiError unless a stream with this `checksum` had that id."""
    found = _ID.fullmatch(event_id.strip())
    if not found:
        raise unresumable("Last-Event-ID is not the id of one of this server's events")
    text, key, created_at, num_events, phase, choice, batch_tokens, batch_events, counts, tokens, check = found.groups()
    if zlib.crc32(text.encode(), checksum) != int(check, 16):
        raise unresumable("Last-Event-ID belongs to another request body, route or deployment")
    num_tokens = tuple(map(int, counts.split("-")))
    batch = (int(choice), int(batch_tokens), int(batch_events))
    position = Position(int(num_events), cast(Phase, phase), *batch, num_tokens, int(tokens, 16))
    if position.choice >= len(num_tokens) or position.batch_tokens > num_tokens[position.choice]:
        raise unresumable("Last-Event-ID is not the id of one of this server's events")
    return StreamIdentity(key, int(created_at, 16), checksum), position
