"""A small tokenizer and chat template for each kind of markup, and how such a model writes an answer."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import transformers

from raydec.text.tokenizer import Tokenizer
from tests.checkpoints import save_tokenizer

_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_SWITCH = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% else %}OPENER{% endif %}"


def _template(calls, opener=""):
    turns = (
        f"{{% for m in messages %}}<|start|>{{{{ m.role }}}}\n{_THOUGHT}{{{{ m.content }}}}{calls}<|end|>{{% endfor %}}"
    )
    ending = _SWITCH.replace("OPENER", opener)
    return f"{_TOOLS}{turns}{{% if add_generation_prompt %}}<|start|>assistant\n{ending}{{% endif %}}"


def _each_call(body):
    return f"{{% for c in m.tool_calls or [] %}}{body}{{% endfor %}}"


def _each_argument(body):
    return f"{{% for k, v in c.function.arguments.items() %}}{body}{{% endfor %}}"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _granite(thought, text, calls):
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return text + (f"<|tool_call|>{_json(listed)}" if calls else "")


def _qwen3(thought, text, calls):
    blocks = [f"<tool_call>\n{_json({'name': name, 'arguments': own})}\n</tool_call>" for name, own in calls]
    return f"<think>\n{thought}\n</think>\n\n" + "\n".join(filter(None, [text, *blocks]))


def _qwen3_5(thought, text, calls):
    blocks = [
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>\n{_raw(value)}\n</parameter>\n" for key, value in arguments.items())
        + "</function>\n</tool_call>"
        for name, arguments in calls
    ]
    return f"{thought}\n</think>\n\n" + (f"{text}\n\n" if text and calls else text) + "\n".join(blocks)


def _kimi(thought, text, calls):
    blocks = "".join(
        f"<|tool_call_begin|>functions.{name}:{at}<|tool_call_argument_begin|>{_json(arguments)}<|tool_call_end|>"
        for at, (name, arguments) in enumerate(calls)
    )
    section = f"<|tool_calls_section_begin|>{blocks}<|tool_calls_section_end|>" if calls else ""
    return f"{thought}</think>{text}{section}"


def _laguna(thought, text, calls):
    blocks = [
        f"<tool_call>{name}\n"
        + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{_raw(value)}</arg_value>\n" for key, value in own.items())
        + "</tool_call>"
        for name, own in calls
    ]
    return f"{thought}</think>" + "\n".join(filter(None, [text, *blocks]))


def _harmony(thought, text, calls):
    messages = [f"<|channel|>analysis<|message|>{thought}"]
    if text:
        messages.append(f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}")
    for name, arguments in calls:
        messages.append(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(arguments)}")
    return "<|end|><|start|>assistant".join(messages)


class Speech(NamedTuple):
    tags: str  # that have a token
    template: str
    write: Callable
    thinks: bool = True
    parallel: bool = True


_QWEN_TAGS, _SHOWN = "<think> </think> <tool_call> </tool_call>", "{{ v if v is string else v | tojson }}"
DIALECTS = {
    "granite": Speech(
        "",
        _TOOLS + "{# <|tool_call|> #}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
        _granite,
        thinks=False,
    ),
    "qwen3": Speech(_QWEN_TAGS, _template(_each_call("<tool_call>{{ c.function | tojson }}</tool_call>")), _qwen3),
    "qwen3.5": Speech(
        _QWEN_TAGS,
        _template(
            _each_call(
                "<tool_call><function={{ c.function.name }}>"
                + _each_argument(f"<parameter={{{{ k }}}}>{_SHOWN}</parameter>")
                + "</function></tool_call>"
            ),
            "<think>\n",
        ),
        _qwen3_5,
    ),
    "kimi": Speech(
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|>"
        " <|tool_call_argument_begin|> <|tool_call_end|>",
        _template(
            _each_call("<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments | tojson }}")
            + "{{ m.tool_call_id }}",
            "<think>",
        ),
        _kimi,
    ),
    "laguna": Speech(
        _QWEN_TAGS,
        _template(
            _each_call("<tool_call>{{ c.function.name }}" + _each_argument(f"<arg_key>{{{{ k }}}}</arg_key>{_SHOWN}")),
            "<think>",
        ),
        _laguna,
    ),
    "gpt-oss": Speech(
        "",
        _TOOLS + "{{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}<|channel|>"
        "{% if m.tool_calls %}{{ m.thinking }}{{ m.tool_calls[0].function | tojson }}<|call|>"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        _harmony,
        parallel=False,
    ),
}
_SPECIAL = {
    "granite": ("<|end|>", "<|start|>", "<|tool_call|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"),
    "gpt-oss": ("<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"),
}


def make_tokenizer(folder, name):
    """As in the real ones, tags for tools and reasoning are mostly added tokens that are not special."""
    save_tokenizer(folder, _SPECIAL.get(name, ("<|end|>", "<|start|>")))
    saved = transformers.AutoTokenizer.from_pretrained(folder)
    saved.add_tokens(DIALECTS[name].tags.split())
    saved.chat_template = DIALECTS[name].template
    saved.save_pretrained(folder)
    return Tokenizer(folder)


def controls_in(tokenizer, tokens):
    return [text for token in tokens if re.fullmatch("<.+>", text := tokenizer.token_bytes(token).decode("latin-1"))]
