"""Round-trips the real chat templates of our families: what a template writes for an answer must parse back as it.

The templates are those in llama.cpp's source. Each gets SmolLM2's vocabulary, with its own tags added as tokens.
"""

import re
import tempfile
from pathlib import Path

import transformers
import typer

from loadtests.llama_cpp import DEFAULT_FOLDER, LlamaCpp
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from raydec.check.text import check_template
from raydec.core.request import RequestLimits
from raydec.text.tokenizer import Tokenizer

_OUR_FAMILIES = re.compile(
    r"^Qwen-|Qwen3-Coder|Qwen3\.5|Kimi-K2|gpt-oss|Laguna|granite-4|GLM-[45]|DeepSeek-V3\.[12]|Llama-3\.[123]"
    r"|Mistral-(Nemo|Small)|MiniMax-M2"
)
_TAG = re.compile(
    r"<\|[\w]+\|>|<\uff5c[^\uff5c]+\uff5c>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"  # in real vocabularies
    r"|\uff5cDSML\uff5c|</?minimax:tool_call>|\]~!?b[\[\]]|\[e~\["
)
# The tags at which the model stops, by a part of the template's name, where the template ends no turn with one.
_END_TAGS = {"GLM": ("<|user|>", "<|observation|>")}


def _tokenizer(template: str, folder: Path) -> Tokenizer:
    base = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    base.add_tokens(sorted(set(_TAG.findall(template))), special_tokens=True)
    base.save_pretrained(folder)
    return Tokenizer(folder, chat_template=template)


def main(folder: Path = DEFAULT_FOLDER) -> None:
    """Check each template with an answer in text and with a tool call."""
    report = LoadTestReport("templates", "run on llama.cpp's copies of the templates, with no model")
    for path in sorted(LlamaCpp(folder, build=False).templates_folder.glob("*.jinja")):
        if not _OUR_FAMILIES.search(path.stem):
            continue
        if ".append(" in path.read_text("utf-8"):
            report.note(path.stem, "skipped, since this copy changes a list, which transformers' Jinja forbids")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = _tokenizer(path.read_text("utf-8"), Path(scratch))
        end_tags = [tag for part, tags in _END_TAGS.items() if part in path.stem for tag in tags]
        end_tokens = tokenizer.stop_tokens({tokenizer.vocabulary()[tag] for tag in end_tags})
        finding = check_template(tokenizer, RequestLimits(len(tokenizer.vocabulary()), 0, tuple(end_tokens)))
        report.check(path.stem, finding.detail, finding.verdict == "ok" and tokenizer.chat_format.renders_tools)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
