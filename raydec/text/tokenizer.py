"""The model's tokenizer and chat template."""

import re
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.text.files import as_plain_utf8
from raydec.text.grammar_compiler import pack_vocabulary
from raydec.text.parsers.chat_format import END, HARMONY_STOPS, ChatFormat, ToolCallFormat
from raydec.text.parsers.history import Control, for_template, tools_for_template, with_one_system
from raydec.text.tiktoken_model import RANKS_FILE, read_tiktoken

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", RANKS_FILE)
# Arguments of `apply_chat_template` itself, which a template's variables must not reach.
_RESERVED = frozenset((
    "self", "conversation", "conversations", "messages", "chat_template", "tokenize", "padding", "truncation",
    "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
))  # fmt: skip
# What goes before the prefix, the suffix and the middle.
_INFILLS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),
)
_INFILL_ENDS = ("<fim_pad>", "<|fim_pad|>", "<file_sep>", "<|file_sep|>", "<|endoftext|>")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 upwards."""
    printable = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_of_character()


def _encode(backend: Any, text: str, field: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds half of a surrogate pair, which is not text") from None
    # Only the batch form lets go of the GIL.
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Tokenizer:
    def __init__(self, folder: Path, config: Any = None, chat_template: str | None = None) -> None:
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
        template = self._inner.chat_template = chat_template or self._inner.chat_template
        self.has_chat_template = bool(template)
        added = self._inner.added_tokens_decoder.items()
        self._added = {id_: token.content for id_, token in added}
        # Qwen and Kimi don't mark their tags for tools and reasoning as special.
        self._controls = {t.content: id_ for id_, t in added if t.special or re.fullmatch("<.+>", t.content)}
        self.chat_format = ChatFormat(
            "".join(template.values()) if isinstance(template, dict) else template or "", self._controls
        )
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @cached_property
    def longest_token(self) -> int:
        """In characters. It bounds the length of a text that could fit a context."""
        return max(map(len, self.vocabulary()))

    def warm(self) -> None:
        """Builds now what a request would otherwise wait for, with the GIL held."""
        self.encode_plain("a" * self.longest_token, "prompt")

    def packed(self) -> bytes:
        """For llguidance, in any process."""
        return pack_vocabulary(self._backend.to_str(), self._backend.get_vocab_size(), self._controls)

    def stop_tokens(self, configured: set[int]) -> set[int]:
        """With the tokenizer's own, and the one with which the template ends an answer, which configs often omit."""
        if self.chat_format.dialect is ToolCallFormat.HARMONY:  # its END parts the messages of one answer
            stops = {self._controls[tag] for tag in HARMONY_STOPS if tag in self._controls}
            return (configured | stops | self._end_of_turn()) - {self._controls.get(END)}
        return configured | self._end_of_turn()

    def _end_of_turn(self) -> set[int]:
        ends, answer = set() if self.eos_token is None else {self.eos_token}, secrets.token_hex(8)
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
        with suppress(RequestError):
            after = self._render(turns, {"add_generation_prompt": False}, "").partition(answer)[2].lstrip()
            if (found := self._control.match(after)) and found[0] not in self.chat_format.tokens:
                ends.add(self._controls[found[0]])
        return ends

    def encode(self, text: str, field: str = "prompt", add_special_tokens: bool = True) -> list[int]:
        return _encode(self._backend, text, field, add_special_tokens)

    def encode_plain(self, text: str, field: str) -> list[int]:
        """With control tokens' spellings as ordinary characters."""
        return _encode(self._literal, text, field, False)

    def encode_infill(self, prefix: str, suffix: str) -> tuple[list[int], list[int]]:
        """The prompt that asks for the text between the two, and the tokens that end that text."""
        tags = next((tags for tags in _INFILLS if all(tag in self._controls for tag in tags)), None)
        if tags is None:
            raise RequestError("suffix", "this model has no tokens for filling in the middle")
        first, second, third = (self._controls[tag] for tag in tags)
        tokens = [*self.encode(tags[0]), *self.encode_plain(prefix, "prompt"), second]
        ends = [first, second, third, *(self._controls[tag] for tag in _INFILL_ENDS if tag in self._controls)]
        return [*tokens, *self.encode_plain(suffix, "suffix"), third], ends

    def encode_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> list[int]:
        """A control token spelt inside a message stays ordinary text, so it can't end a turn or forge a role."""
        if not messages:
            raise RequestError("messages", "is empty")
        if reserved := _RESERVED.intersection(variables or ()):
            raise RequestError("chat_template_kwargs", f"{min(reserved)} is not a template variable")
        marker = secrets.token_hex(8)
        if any(message.get("role") == "system" for message in messages[1:]) and not self._shows_later_systems:
            messages = with_one_system(messages)
        text = self._render(messages, {"add_generation_prompt": True} | (variables or {}), marker)
        if marker not in text:
            return self.encode(text, "messages", add_special_tokens=False)
        tokens: list[int] = []
        for place, piece in enumerate(self._control.split(text)):
            if place % 2:
                tokens.append(self._controls[piece])
            else:
                plain = re.sub(f"{marker}(-?\\d+);", lambda found: self._added.get(int(found[1]), ""), piece)
                tokens += self.encode_plain(plain, "messages")
        return tokens

    @cached_property
    def _shows_later_systems(self) -> bool:
        """gpt-oss's template drops them, and Qwen3.5's refuses them."""
        word = secrets.token_hex(8)
        turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "system", "user")]
        turns[3]["content"] = word
        with suppress(RequestError):
            return word in self._render(turns, {}, "")
        return False

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any], marker: str) -> str:
        if not self.has_chat_template:
            raise RequestError("messages", "this model has no chat template; send a prompt to /v1/completions")
        try:
            shown = self._disguise(for_template(self.chat_format, messages), marker)
            given = self._disguise(tools_for_template(self.chat_format, variables), marker)
            return str(self._inner.apply_chat_template(shown, tokenize=False, **given))
        except Exception as error:  # a template may raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error

    def _disguise(self, value: Any, marker: str) -> Any:
        if isinstance(value, tuple):
            return "".join(part if isinstance(part, Control) else self._disguise(part, marker) for part in value)
        if isinstance(value, str):
            text = self._control.sub(lambda found: f"{marker}{self._controls[found[0]]};", value)
            # Some templates put a key between brackets of their own. A bare word is left, since it may be a role.
            ends = text if len(text) < 200 else f"{text[:99]} {text[-99:]}"
            forges = not ends.isidentifier() and self._control.search(f"<{ends}>")
            return f"{marker}-1;{text}{marker}-1;" if forges else text
        if isinstance(value, dict):
            return {self._disguise(key, marker): self._disguise(item, marker) for key, item in value.items()}
        return [self._disguise(item, marker) for item in value] if isinstance(value, list) else value

    @cached_property
    def _literal(self) -> Any:
        copy = type(self._backend).from_str(self._backend.to_str())
        copy.add_special_tokens(list(self._controls))
        copy.encode_special_tokens = True
        return copy

    def decode(self, tokens: list[int], specials: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=not specials))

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
