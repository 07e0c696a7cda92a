"""Reads a text file as people really save it."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raydec.core.errors import SetupError

MAX_FILE_BYTES = 64 << 20
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark, or else Windows-1252. Lines end in \\n."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from error
    if len(raw) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    for encoding in [name for mark, name in _MARKS if raw.startswith(mark)][:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise SetupError(f"{path} is not text; save it as UTF-8")


def _is_marked(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in whose text files have no byte-order mark, for a library that trips on one."""
    if not any(map(_is_marked, folder.iterdir())):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if _is_marked(path):
                Path(scratch, path.name).write_text(read_text(path), "utf-8")
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)
