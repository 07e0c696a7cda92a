"""Reads the `chat_template` setting, which replaces the model's own template."""

from pathlib import Path

from raydec.core.errors import SetupError
from raydec.text.files import read_text


def read_template(setting: str) -> str:
    """Returns the Jinja template that `setting` holds or gives the path of. Raises SetupError if it doesn't compile."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    is_inline = "{{" in setting or "{%" in setting
    name = "chat_template" if is_inline else setting
    template = setting if is_inline else read_text(Path(setting))
    if "messages" not in template:
        raise SetupError(f"{name} is not a chat template: it never reads `messages`")
    try:
        render_jinja_template([], chat_template=template)  # given no conversations, this only compiles the template
    except TemplateSyntaxError as error:
        raise SetupError(f"{name}, line {error.lineno}: not valid Jinja: {error.message}") from None
    return template
