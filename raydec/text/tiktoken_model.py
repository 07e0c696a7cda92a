"""Kimi's tokenizer, built from its tiktoken ranks. The code that ships with the model is never run."""

import base64
import json
from pathlib import Path
from typing import Any

from raydec.text.files import read_text

RANKS_FILE = "tiktoken.model"
_RESERVED_TOKENS = 256
# The ranks don't say how text is split before merging. Kimi splits as o200k does, with Han runs kept apart.
_UPPER, _LOWER = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
SPLIT = "|".join(
    [r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)


def read_tiktoken(folder: Path) -> Any:
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = (line.split() for line in read_text(folder / RANKS_FILE).splitlines() if line.strip())
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"{RANKS_FILE} must rank every byte, and count from 0 with no gap")
    converter = TikTokenConverter(pattern=SPLIT)
    converter.load_tiktoken_bpe = lambda _: ranks  # its own reader needs the tiktoken package
    backend, config = converter.converted(), json.loads(read_text(folder / "tokenizer_config.json"))
    named = {int(id_): entry for id_, entry in config["added_tokens_decoder"].items()}
    if min(named, default=len(ranks)) != len(ranks):
        raise ValueError(f"{RANKS_FILE} has {len(ranks)} tokens, but the added tokens start at {min(named)}")
    for id_ in range(len(ranks), len(ranks) + _RESERVED_TOKENS):
        entry = named.get(id_, {"content": f"<|reserved_token_{id_}|>"})
        backend.add_tokens([AddedToken(entry["content"], special=entry.get("special", True), normalized=False)])
    template = folder / "chat_template.jinja"
    roles = {key: config.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=read_text(template) if template.exists() else config.get("chat_template"),
        **{key: token["content"] if isinstance(token, dict) else token for key, token in roles.items() if token},
    )
