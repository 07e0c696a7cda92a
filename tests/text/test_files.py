"""Reading users' text files: each is written from a known text, and must read back as exactly that text."""

import codecs
import subprocess
import sys
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from raydec import SetupError
from raydec.text.files import MAX_FILE_BYTES, as_plain_utf8, read_text

BYTE_ORDER_MARK = "\ufeff"
MARKED_ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WINDOWS_1252_NON_ASCII = bytes(range(128, 256)).decode("cp1252", errors="ignore")
# NUL marks a file as binary, and "\r" is converted, which has a test of its own.
ASCII = "".join(map(chr, range(1, 128))).replace("\r", "")
non_ascii_code_points = st.integers(0x80, 0x7FF) | st.integers(0x800, 0xD7FF) | st.integers(0xE000, 0x10FFFF)
unicode_texts = st.lists(st.sampled_from(ASCII) | non_ascii_code_points.map(chr)).map("".join)
windows_1252_texts = st.lists(st.sampled_from(ASCII + WINDOWS_1252_NON_ASCII)).map("".join)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives a function that saves bytes to a file and reads them as text."""
    path = tmp_path_factory.mktemp("files") / "file.txt"

    def save_and_read(content):
        path.write_bytes(content)
        return read_text(path)

    return save_and_read


def is_valid_utf8(content):
    return content.decode("utf-8", errors="ignore").encode() == content


@given(unicode_texts)
@example("")
@example("é")
@example("Ã©")  # looks like a misread "é"
@example("# coding: cp1252\nname: café")
@example("\x01\x02\x1b$B\x7f")  # control characters
@example("+/v8-")  # UTF-7's byte-order mark
def test_valid_utf8_is_never_misread(read, text):
    assert read(text.encode()) == text.removeprefix(BYTE_ORDER_MARK)


@pytest.mark.parametrize("encoding", MARKED_ENCODINGS)
@given(text=unicode_texts)
@example(text="")
@example(text="a")
def test_a_byte_order_mark_decides_the_encoding_and_is_dropped(read, encoding, text):
    assert read((BYTE_ORDER_MARK + text).encode(encoding)) == text


@given(windows_1252_texts)
@example("# coding: utf-8\nname: café")
def test_windows_1252_is_read_unless_it_is_also_valid_utf8(read, text):
    content = f"a{text}".encode("cp1252")  # the letter keeps the text from starting like a byte-order mark
    assert read(content) == content.decode("utf-8" if is_valid_utf8(content) else "cp1252")


@pytest.mark.parametrize("template", ["{}", "caf{}", "it{}s\n"])
def test_a_very_short_windows_1252_file_with_any_one_special_character(read, template):
    for character in WINDOWS_1252_NON_ASCII:
        text = template.format(character)
        assert read(text.encode("cp1252")) == text


def test_all_line_endings_become_newlines(read):
    assert read(b"a\r\nb\rc\n") == "a\nb\nc\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", id="an image"),
        pytest.param(b"text" * 10_000 + b"\0", id="a NUL at the end"),
        pytest.param(b"\x81\x8d\x8f", id="bytes that no encoding defines"),
        pytest.param("model: a".encode("utf-16-le"), id="UTF-16 without a mark"),
        pytest.param("model: a".encode("utf-16")[:-1], id="UTF-16 that is cut off"),
    ],
)
def test_a_file_that_is_not_text_is_refused(read, content):
    with pytest.raises(SetupError, match="is not text"):
        read(content)


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "bytes_per_character"), [("utf-8", 1), ("cp1252", 1), ("utf-16", 2)])
def test_the_largest_file_reads_quickly_and_its_last_character_counts(read, encoding, bytes_per_character):
    text = "a" * (MAX_FILE_BYTES // bytes_per_character - 2) + "é"
    content = text.encode(encoding)
    started = time.process_time()
    is_same = read(content) == text  # outside the assert, so that pytest doesn't compute a diff of 64 MiB
    assert time.process_time() - started < 5
    assert is_same


def test_a_file_over_the_limit_is_refused(tmp_path):
    path = tmp_path / "large.txt"
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(SetupError, match="over the limit of 64 MiB"):
        read_text(path)


def test_a_models_folder_is_copied_only_if_a_text_file_has_a_byte_order_mark(tmp_path):
    (tmp_path / "merges.txt").write_bytes(b"a b\r\n")
    (tmp_path / "tokenizer.model").write_bytes(codecs.BOM_UTF16_LE + b"\0\1")
    with as_plain_utf8(tmp_path) as folder:
        assert folder == tmp_path
    (tmp_path / "config.json").write_text('{"name": "café"}', "utf-16")
    with as_plain_utf8(tmp_path) as folder:
        assert (folder / "config.json").read_text("utf-8") == '{"name": "café"}'
        for name in ("merges.txt", "tokenizer.model"):
            assert (folder / name).read_bytes() == (tmp_path / name).read_bytes()


def test_the_decoding_library_is_not_imported_before_a_file_is_read():
    script = "import sys, raydec.cli.main, raydec.text.prompt_files; sys.exit('charset_normalizer' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
