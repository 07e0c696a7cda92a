"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    subject: str
    verdict: Literal["ok", "failed", "skipped"]
    detail: str
