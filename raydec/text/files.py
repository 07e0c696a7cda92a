"""Reads users' text files, in the encodings that editors and spreadsheets save them in."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from raydec.core.errors import GGUF_ADVICE, SetupError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

MAX_FILE_BYTES = 64 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_TOKENIZER_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def _decode(content: bytes) -> "CharsetMatch | None":
    """Decodes by the byte-order mark if there is one, or else as UTF-8 if that is valid, or else as Windows-1252.

    By default the library guesses from a sample of the text, and from any "coding:" or "charset=" in it. That misreads
    short files, so both are turned off: with an empty sample, it takes the first encoding that decodes every byte.
    """
    from charset_normalizer import from_bytes

    return from_bytes(content, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()


def read_text(path: Path) -> str:
    """Reads UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark. All line endings become \\n.

    Raises SetupError if the file can't be opened, is too large or is binary.
    """
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from error
    if content.startswith(b"GGUF") and b"\0" in content[:8]:
        raise SetupError(f"{path}: {GGUF_ADVICE}")
    if len(content) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    decoded = _decode(content)
    if decoded is None or "\0" in str(decoded):
        raise SetupError(f"{path} is not text; save it as UTF-8")
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")


def _has_byte_order_mark(path: Path) -> bool:
    if path.suffix not in _TOKENIZER_TEXT_SUFFIXES or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return False
    decoded = _decode(path.read_bytes())
    return decoded is not None and decoded.byte_order_mark


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """Yields a model's folder in a form that transformers can load a tokenizer from: it fails on a byte-order mark.

    If any text file has one, the result is a temporary folder with UTF-8 copies of those files and links to the rest.
    """
    marked = set(filter(_has_byte_order_mark, folder.iterdir()))
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path in marked:
                Path(scratch, path.name).write_text(read_text(path), "utf-8")
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)
