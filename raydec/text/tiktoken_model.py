"""Builds Kimi's tokenizer from its `tiktoken.model` file, without running the code that ships with the model."""

import base64
import json
from pathlib import Path
from typing import Any

from raydec.text.files import read_text

TIKTOKEN_FILE = "tiktoken.model"
# Kimi reserves this many ids for control tokens, directly after the ordinary tokens.
_NUM_RESERVED_TOKENS = 256

# The file doesn't say how text is split before merging. Kimi splits as o200k does, but keeps runs of Han apart.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def _read_token_ids(path: Path) -> dict[bytes, int]:
    """Reads lines that each hold a token's bytes in base64, and its id. The id is also its merge priority."""
    lines = (line.split() for line in read_text(path).splitlines() if line.strip())
    token_ids = {base64.b64decode(encoded, validate=True): int(token) for encoded, token in lines}
    is_contiguous = sorted(token_ids.values()) == list(range(len(token_ids)))
    has_every_byte = all(bytes([byte]) in token_ids for byte in range(256))
    if not (is_contiguous and has_every_byte):
        raise ValueError(f"{TIKTOKEN_FILE} must have a token for every byte, and number its tokens from 0 with no gap")
    return token_ids


def read_tiktoken(folder: Path) -> Any:
    """Returns a transformers fast tokenizer. Raises ValueError if the folder's files disagree with each other."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    token_ids = _read_token_ids(folder / TIKTOKEN_FILE)
    num_ordinary = len(token_ids)
    converter = TikTokenConverter(pattern=SPLIT_PATTERN)
    converter.load_tiktoken_bpe = lambda _: token_ids  # the converter's own reader needs the tiktoken package
    backend = converter.converted()

    config = json.loads(read_text(folder / "tokenizer_config.json"))
    added = {int(token): entry for token, entry in config["added_tokens_decoder"].items()}
    if min(added, default=num_ordinary) != num_ordinary:
        raise ValueError(f"{TIKTOKEN_FILE} has {num_ordinary} tokens, but the added tokens start at {min(added)}")
    for token in range(num_ordinary, num_ordinary + _NUM_RESERVED_TOKENS):
        entry = added.get(token, {"content": f"<|reserved_token_{token}|>"})
        backend.add_tokens([AddedToken(entry["content"], special=entry.get("special", True), normalized=False)])

    special_tokens = {}
    for name in ("bos_token", "eos_token", "pad_token"):
        if entry := config.get(name):
            special_tokens[name] = entry["content"] if isinstance(entry, dict) else entry
    template_path = folder / "chat_template.jinja"
    chat_template = read_text(template_path) if template_path.exists() else config.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special_tokens)
