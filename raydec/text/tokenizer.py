"""The model's tokenizer and chat template."""

import re
import secrets
from functools import cached_property
from pathlib import Path
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.text.files import as_plain_utf8
from raydec.text.tiktoken_model import RANKS_FILE, read_tiktoken

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", RANKS_FILE)
# Arguments of `apply_chat_template` itself, which a template's variables must not reach.
_RESERVED = frozenset((
    "self", "conversation", "conversations", "messages", "chat_template", "tokenize", "padding", "truncation",
    "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
))  # fmt: skip


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 upwards."""
    printable = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_of_character()


class Tokenizer:
    def __init__(self, folder: Path, config: Any = None) -> None:
        from transformers import AutoTokenizer

        if not has_tokenizer(folder):
            raise SetupError(f"{folder} has no tokenizer: none of {', '.join(_FILES)}")
        try:
            if (folder / RANKS_FILE).exists():
                self._inner = read_tiktoken(folder)
            else:
                with as_plain_utf8(folder) as readable:
                    self._inner = AutoTokenizer.from_pretrained(readable, config=config, trust_remote_code=False)
            self._backend = self._inner.backend_tokenizer
        except Exception as error:  # each file format has its own errors
            raise SetupError(f"the tokenizer in {folder} can't be read: {' '.join(str(error).split())}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token: int | None = self._inner.eos_token_id
        self.has_chat_template = bool(self._inner.chat_template)
        self._added = {id_: token.content for id_, token in self._inner.added_tokens_decoder.items()}
        self._controls = {
            token.content: id_ for id_, token in self._inner.added_tokens_decoder.items() if token.special
        }
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @cached_property
    def longest_token(self) -> int:
        """In characters. It bounds the length of a text that could fit a context."""
        return max(map(len, self.vocabulary()))

    def encode(self, text: str, field: str = "prompt", add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(field, "holds half of a surrogate pair, which is not text") from None
        # Only the batch form lets go of the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> list[int]:
        """A control token spelt inside a message stays ordinary text, so it can't end a turn or forge a role."""
        variables = variables or {}
        if not messages:
            raise RequestError("messages", "is empty")
        if not self.has_chat_template:
            raise RequestError("messages", "this model has no chat template; send a prompt to /v1/completions")
        if reserved := _RESERVED.intersection(variables):
            raise RequestError("chat_template_kwargs", f"{min(reserved)} is not a template variable")
        marker = secrets.token_hex(8)
        try:
            arguments = {"add_generation_prompt": True} | self._disguise(variables, marker)
            text = self._inner.apply_chat_template(self._disguise(messages, marker), tokenize=False, **arguments)
        except Exception as error:  # a template may raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error
        if marker not in text:
            return self.encode(text, "messages", add_special_tokens=False)
        self.encode(text, "messages")  # checks that it is text
        tokens: list[int] = []
        for place, piece in enumerate(self._control.split(text)):
            if place % 2:
                tokens.append(self._controls[piece])
            else:
                plain = re.sub(f"{marker}(\\d+);", lambda found: self._added[int(found[1])], piece)
                tokens += self._literal.encode(plain, add_special_tokens=False).ids
        return tokens

    def _disguise(self, value: Any, marker: str) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: f"{marker}{self._controls[found[0]]};", value)
        if isinstance(value, dict):
            return {self._disguise(key, marker): self._disguise(item, marker) for key, item in value.items()}
        return [self._disguise(item, marker) for item in value] if isinstance(value, list) else value

    @cached_property
    def _literal(self) -> Any:
        """A copy that reads control tokens' spellings as characters."""
        copy = type(self._backend).from_str(self._backend.to_str())
        copy.encode_special_tokens = True
        return copy

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece = self._backend.id_to_token(token) or ""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()
