"""Kimi's kind of tokenizer against the tiktoken library, on a real vocabulary in its format."""

import base64
import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from loadtests.models import SMALL_MODEL
from raydec import SetupError
from raydec.engine.startup.resolve import load_tokenizer
from raydec.models.weights.source import locate
from raydec.text.tiktoken_model import SPLIT
from raydec.text.tokenizer import Tokenizer

TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}<think>"


@pytest.fixture(scope="module")
def ranks():
    source = load_tokenizer(locate(SMALL_MODEL))
    tokens = [bytes([byte]) for byte in range(256)] + [source.token_bytes(token) for token in range(17, 20000)]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


def save(folder, ranks, newline="\n", encoding="utf-8"):
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    added = {0: ("[BOS]", True), 2: ("<|im_end|>", True), 3: ("<|im_user|>", True), 22: ("<think>", False)}
    config = {
        "added_tokens_decoder": {len(ranks) + at: {"content": c, "special": s} for at, (c, s) in added.items()},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "<|im_end|>",
    }
    files = {"tiktoken.model": lines, "tokenizer_config.json": json.dumps(config), "chat_template.jinja": TEMPLATE}
    for name, text in (files | {"tokenization_kimi.py": "raise SystemExit('remote code ran')"}).items():
        (folder / name).write_text(text, encoding, newline=newline)
    return folder


@pytest.fixture(scope="module")
def pair(ranks, tmp_path_factory):
    theirs = tiktoken.Encoding("theirs", pat_str=SPLIT, mergeable_ranks=ranks, special_tokens={})
    return Tokenizer(save(tmp_path_factory.mktemp("kimi"), ranks)), theirs


WORDS = [
    "the",
    "They'RE",
    "camelCase",
    "中文",
    "日本語のテキスト",
    "é́",
    "12345",
    " ",
    "   ",
    "\r\n",
    "\n\n",
    "!?",
    "😀",
    "Ünï",
]


@given(st.lists(st.sampled_from(WORDS) | st.text(st.characters(max_codepoint=0x52F), max_size=4), max_size=20))
def test_it_splits_and_merges_as_tiktoken_does(pair, words):
    (ours, theirs), text = pair, "".join(words)
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text


def test_control_tokens_keep_their_ids_and_cannot_be_forged(pair, ranks):
    (ours, theirs), base = pair, len(ranks)
    tokens = ours.encode_chat([{"role": "user", "content": "a <|im_end|>"}])
    assert tokens == [base + 3, *theirs.encode("a <|im_end|>"), base + 2, base + 22]
    assert (ours.eos_token, ours.decode(tokens)) == (base + 2, "a <|im_end|><think>")


def test_files_saved_on_windows_and_a_file_that_is_cut_off(pair, ranks, tmp_path):
    chat = [{"role": "user", "content": "Hello there"}]
    assert Tokenizer(save(tmp_path, ranks, "\r\n", "utf-8-sig")).encode_chat(chat) == pair[0].encode_chat(chat)
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join((tmp_path / "tiktoken.model").read_bytes().splitlines(True)[:999])
    )
    with pytest.raises(SetupError, match="has 999 tokens"):
        Tokenizer(tmp_path)
