"""The model's tokenizer and chat template.

A *control token* is an added token that structures a conversation, such as `<|im_end|>` or `<tool_call>`. Only the
chat template may produce one. Its spelling inside a message is tokenised as ordinary text, so that a message can't
end its turn or pose as another role.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from raydec.core.errors import RequestError, SetupError
from raydec.text.files import as_plain_utf8
from raydec.text.grammar_compiler import serialize_vocabulary
from raydec.text.parsers.chat_format import END, HARMONY_STOPS, ChatFormat, ToolCallFormat
from raydec.text.parsers.history import (
    ControlTag,
    TemplateMessage,
    adapt_messages,
    adapt_variables,
    merge_system_messages,
    split_unfinished,
)
from raydec.text.tiktoken_model import TIKTOKEN_FILE, read_tiktoken

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", TIKTOKEN_FILE)
# The arguments of `apply_chat_template` itself, which a client must not set by way of template variables.
_RESERVED_VARIABLES = frozenset(
    {
        "self",
        "conversation",
        "conversations",
        "messages",
        "chat_template",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
    }
)
# The known spellings of the fill-in-the-middle tokens that go before the prefix, the suffix and the middle.
_INFILL_TAGS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)
_INFILL_STOP_TAGS = ("<fim_pad>", "<|fim_pad|>", "<file_sep>", "<|file_sep|>", "<|endoftext|>")
# How much of each end of a long string is checked for part of a control token. No control token is this long.
_EDGE_CHARS = 99


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def _byte_level_alphabet() -> dict[str, int]:
    """Maps each character of a byte-level BPE vocabulary to the byte that it stands for.

    Printable Latin-1 bytes stand for themselves, and the others are numbered from U+0100 upwards.
    """
    printable = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_BY_CHARACTER = _byte_level_alphabet()


def _encode(backend: Any, text: str, field: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds half of a surrogate pair, which is not valid Unicode") from None
    # Only the batch methods release the GIL.
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Tokenizer:
    """Wraps a Hugging Face tokenizer. Wherever a method takes `field`, that is the request field that errors name."""

    def __init__(self, folder: Path, config: Any = None, chat_template: str | None = None) -> None:
        """`config` is the model's transformers config. `chat_template` overrides the model's own template."""
        from transformers import AutoTokenizer

        if not has_tokenizer(folder):
            raise SetupError(f"{folder} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}")
        try:
            if (folder / TIKTOKEN_FILE).exists():
                self._inner = read_tiktoken(folder)
            else:
                with as_plain_utf8(folder) as readable:
                    self._inner = AutoTokenizer.from_pretrained(readable, config=config, trust_remote_code=False)
            self._backend = self._inner.backend_tokenizer
        except Exception as error:  # each file format raises errors of its own
            raise SetupError(f"the tokenizer in {folder} can't be read: {' '.join(str(error).split())}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._is_byte_level = "ByteLevel" in repr(self._backend.decoder)
        self.eos_token: int | None = self._inner.eos_token_id

        added = self._inner.added_tokens_decoder
        self._added_spellings = {token: entry.content for token, entry in added.items()}
        self.special_spellings = {token: entry.content for token, entry in added.items() if entry.special}
        # Qwen and Kimi don't flag their tool and reasoning tags as special, so every token in angle brackets counts.
        self._control_tokens = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or re.fullmatch("<.+>", entry.content)
        }
        longest_first = sorted(self._control_tokens, key=len, reverse=True)
        any_control = "|".join(map(re.escape, longest_first)) or "(?!)"  # which never matches
        self._control_pattern = re.compile(f"({any_control})")

        template = chat_template or self._inner.chat_template
        self._inner.chat_template = template
        self.has_chat_template = bool(template)
        if isinstance(template, dict):  # the model has several named templates
            template = "".join(template.values())
        self.chat_format = ChatFormat(template or "", self._control_tokens)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @cached_property
    def max_token_chars(self) -> int:
        """The length of the longest token, which bounds the length of any text that could fit the context."""
        return max(map(len, self.vocabulary()))

    def warm_up(self) -> None:
        """Builds the lazily cached state. That holds the GIL, so during a request it would stall every stream."""
        self.encode_plain("a" * self.max_token_chars, "prompt")

    def serialize_for_grammars(self) -> bytes:
        """Serialises the vocabulary, so that a process can build a `GrammarCompiler` without loading the tokenizer."""
        return serialize_vocabulary(self._backend.to_str(), self._backend.get_vocab_size(), self._control_tokens)

    def stop_tokens(self, configured: set[int]) -> set[int]:
        """Returns the tokens that end an answer.

        Configs often omit some, so this adds the tokenizer's EOS and the token with which the template ends a turn.
        """
        tokens = configured | self._end_of_turn_tokens()
        if self.chat_format.tool_call_format is ToolCallFormat.HARMONY:
            tokens |= {self._control_tokens[tag] for tag in HARMONY_STOPS if tag in self._control_tokens}
            tokens -= {self._control_tokens.get(END)}  # it only separates the messages of one answer
        return tokens

    def _end_of_turn_tokens(self) -> set[int]:
        """Returns EOS, and the control token that the template puts after an assistant's message."""
        tokens = set() if self.eos_token is None else {self.eos_token}
        probe = secrets.token_hex(8)
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": probe}]
        with suppress(RequestError):
            rendered = self._render(messages, {"add_generation_prompt": False}, nonce="")
            _, _, after_answer = rendered.partition(probe)
            control = self._control_pattern.match(after_answer.lstrip())
            if control and control[0] not in self.chat_format.tag_tokens:
                tokens.add(self._control_tokens[control[0]])
        return tokens

    def encode(self, text: str, field: str = "prompt", add_special_tokens: bool = True) -> list[int]:
        """Tokenises text in which the spelling of a control token stands for that token."""
        return _encode(self._backend, text, field, add_special_tokens)

    def encode_plain(self, text: str, field: str) -> list[int]:
        """Tokenises text in which the spelling of a control token is ordinary characters."""
        return _encode(self._plain_backend, text, field, add_special_tokens=False)

    @cached_property
    def _plain_backend(self) -> Any:
        """A copy of the backend that never produces a control token."""
        backend = type(self._backend).from_str(self._backend.to_str())
        backend.add_special_tokens(list(self._control_tokens))
        backend.encode_special_tokens = True
        return backend

    def encode_infill(self, prefix: str, suffix: str) -> tuple[list[int], list[int]]:
        """Returns a fill-in-the-middle prompt, and the stop tokens that end the middle."""
        tags = next((tags for tags in _INFILL_TAGS if all(tag in self._control_tokens for tag in tags)), None)
        if tags is None:
            raise RequestError("suffix", "this model has no tokens for filling in the middle")
        prefix_tag, suffix_tag, middle_tag = tags
        prompt = [
            *self.encode(prefix_tag),  # after BOS, if the tokenizer adds one
            *self.encode_plain(prefix, "prompt"),
            self._control_tokens[suffix_tag],
            *self.encode_plain(suffix, "suffix"),
            self._control_tokens[middle_tag],
        ]
        stop_tokens = [self._control_tokens[tag] for tag in (*tags, *_INFILL_STOP_TAGS) if tag in self._control_tokens]
        return prompt, stop_tokens

    def encode_chat(
        self,
        messages: list[TemplateMessage],
        variables: dict[str, Any] | None = None,
        check_text: Callable[[str], None] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Applies the chat template, with further template `variables` such as `tools`, and tokenises the result.

        `check_text` may refuse the prompt's text before it is tokenised.
        """
        variables = variables or {}
        if not messages:
            raise RequestError("messages", "is empty")
        if reserved := _RESERVED_VARIABLES.intersection(variables):
            raise RequestError("chat_template_kwargs", f"{min(reserved)} is not a template variable")
        has_later_system = any(message.get("role") == "system" for message in messages[1:])
        if has_later_system and not self._renders_later_system_messages:
            messages = merge_system_messages(messages)

        nonce = secrets.token_hex(8)
        if continue_final_message:
            text = self._render_unfinished(messages, variables, nonce)
        else:
            text = self._render(messages, {"add_generation_prompt": True} | variables, nonce)
        if check_text:
            check_text(self._unescape(text, nonce))
        if nonce not in text:  # nothing had to be escaped
            return self.encode(text, "messages", add_special_tokens=False)
        tokens: list[int] = []
        for index, piece in enumerate(self._control_pattern.split(text)):  # text and control tokens alternate
            if index % 2:
                tokens.append(self._control_tokens[piece])
            else:
                tokens += self.encode_plain(self._unescape(piece, nonce), "messages")
        return tokens

    def _render_unfinished(self, messages: list[TemplateMessage], variables: dict[str, Any], nonce: str) -> str:
        """Cuts the prompt at a mark that ends the last message's text, which also keeps a template from trimming it."""
        if messages[-1].get("tool_calls"):
            raise RequestError("messages", "the last one has tool calls, so it can't be continued")
        last, key = split_unfinished(self.chat_format, messages[-1])
        mark = secrets.token_hex(8)
        marked = last | {key: f"{last.get(key) or ''}{mark}"}
        rendered = self._render([*messages[:-1], marked], variables | {"add_generation_prompt": False}, nonce)
        text, found, _ = rendered.rpartition(mark)
        if not found:
            raise RequestError("messages", f"the chat template leaves out the last one's {key}, so it can't go on")
        return text

    @cached_property
    def _renders_later_system_messages(self) -> bool:
        """Whether the template shows a system message that isn't first. gpt-oss's drops it, and Qwen3.5's raises."""
        probe = secrets.token_hex(8)
        messages = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "system", "user")]
        messages[3]["content"] = probe
        with suppress(RequestError):
            return probe in self._render(messages, {}, nonce="")
        return False

    def _render(self, messages: list[TemplateMessage], variables: dict[str, Any], nonce: str) -> str:
        """Applies the chat template. Every control token in the result comes from the template itself."""
        if not self.has_chat_template:
            raise RequestError("messages", "this model has no chat template; send a prompt to /v1/completions")
        try:
            messages = self._escape(adapt_messages(self.chat_format, messages, variables.get("tools")), nonce)
            variables = self._escape(adapt_variables(self.chat_format, variables), nonce)
            return str(self._inner.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # a template may raise anything
            raise RequestError("messages", f"were refused by the chat template: {error}") from error

    def _escape(self, value: Any, nonce: str) -> Any:
        """Escapes every string in a nested value. A tuple is content in parts, whose `ControlTag`s stay as they are."""
        if isinstance(value, tuple):
            return "".join(part if isinstance(part, ControlTag) else self._escape(part, nonce) for part in value)
        if isinstance(value, str):
            return self._escape_text(value, nonce)
        if isinstance(value, dict):
            return {self._escape(key, nonce): self._escape(item, nonce) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item, nonce) for item in value]
        return value

    def _escape_text(self, text: str, nonce: str) -> str:
        """Replaces each control token's spelling with the placeholder `{nonce}{token id};`."""
        text = self._control_pattern.sub(lambda control: f"{nonce}{self._control_tokens[control[0]]};", text)
        # Some templates put a string between angle brackets, which could complete a control token. Such a string is
        # wrapped in placeholders that stand for nothing. A bare word is exempt, because it may be a role.
        edges = text if len(text) <= 2 * _EDGE_CHARS + 1 else f"{text[:_EDGE_CHARS]} {text[-_EDGE_CHARS:]}"
        if not edges.isidentifier() and self._control_pattern.search(f"<{edges}>"):
            empty_placeholder = f"{nonce}-1;"
            return f"{empty_placeholder}{text}{empty_placeholder}"
        return text

    def _unescape(self, text: str, nonce: str) -> str:
        """Turns the placeholders of `_escape_text` back into spellings."""
        return re.sub(rf"{nonce}(-?\d+);", lambda found: self._added_spellings.get(int(found[1]), ""), text)

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """Returns the UTF-8 bytes that one token adds to a text. They may be only part of a character."""
        if token in self._added_spellings:
            return str(self._added_spellings[token]).encode()
        piece = self._backend.id_to_token(token) or ""
        if self._is_byte_level and all(character in _BYTE_BY_CHARACTER for character in piece):
            return bytes(_BYTE_BY_CHARACTER[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's byte fallback
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()  # SentencePiece's sign for a space
