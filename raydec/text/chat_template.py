"""Reads an operator's own chat template."""

from pathlib import Path

from raydec.core.errors import SetupError
from raydec.text.files import read_text


def read_template(setting: str) -> str:
    """`setting` is a file's path, or the template itself."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    inline = "{{" in setting or "{%" in setting
    name, template = ("chat_template", setting) if inline else (setting, read_text(Path(setting)))
    if "messages" not in template:
        raise SetupError(f"{name} is no chat template: it never reads `messages`")
    try:
        render_jinja_template([], chat_template=template)  # with no conversation, it only compiles
    except TemplateSyntaxError as error:
        raise SetupError(f"{name}, line {error.lineno}: not valid Jinja: {error.message}") from None
    return template
