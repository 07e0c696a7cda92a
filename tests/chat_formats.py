"""For each chat format: a small tokenizer, a chat template, and a function that writes an answer as its model does."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import transformers

from raydec.text.parsers.chat_format import DEEPSEEK_TAGS
from raydec.text.tokenizer import Tokenizer
from tests.checkpoints import save_tokenizer

_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_REASONING_SWITCH = (
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% else %}OPENER{% endif %}"
)


def _template(calls, opener=""):
    """`calls` is the Jinja that renders a message's tool calls. `opener` ends the prompt while reasoning is on."""
    turn = f"<|start|>{{{{ m.role }}}}\n{_REASONING}{{{{ m.content }}}}{calls}<|end|>"
    turns = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    ending = _REASONING_SWITCH.replace("OPENER", opener)
    return f"{_TOOLS}{turns}{{% if add_generation_prompt %}}<|start|>assistant\n{ending}{{% endif %}}"


def _each_call(body):
    return f"{{% for c in m.tool_calls or [] %}}{body}{{% endfor %}}"


def _each_argument(body):
    return f"{{% for k, v in c.function.arguments.items() %}}{body}{{% endfor %}}"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _unquoted(value):
    return value if isinstance(value, str) else _json(value)


def _granite(reasoning, text, calls):
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return text + (f"<|tool_call|>{_json(listed)}" if calls else "")


def _qwen3(reasoning, text, calls):
    blocks = [f"<tool_call>\n{_json({'name': name, 'arguments': args})}\n</tool_call>" for name, args in calls]
    return f"<think>\n{reasoning}\n</think>\n\n" + "\n".join(filter(None, [text, *blocks]))


def _qwen3_5(reasoning, text, calls):
    blocks = [
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>\n{_unquoted(value)}\n</parameter>\n" for key, value in arguments.items())
        + "</function>\n</tool_call>"
        for name, arguments in calls
    ]
    return f"{reasoning}\n</think>\n\n" + (f"{text}\n\n" if text and calls else text) + "\n".join(blocks)


def _kimi(reasoning, text, calls):
    blocks = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{_json(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    section = f"<|tool_calls_section_begin|>{blocks}<|tool_calls_section_end|>" if calls else ""
    return f"{reasoning}</think>{text}{section}"


def _laguna(reasoning, text, calls):
    blocks = [
        f"<tool_call>{name}\n"
        + "".join(
            f"<arg_key>{key}</arg_key>\n<arg_value>{_unquoted(value)}</arg_value>\n" for key, value in args.items()
        )
        + "</tool_call>"
        for name, args in calls
    ]
    return f"{reasoning}</think>" + "\n".join(filter(None, [text, *blocks]))


def _harmony(reasoning, text, calls):
    messages = [f"<|channel|>analysis<|message|>{reasoning}"]
    if text:
        messages.append(f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}")
    for name, arguments in calls:
        messages.append(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(arguments)}")
    return "<|end|><|start|>assistant".join(messages)


class SampleFormat(NamedTuple):
    added_tags: str  # separated by spaces; each becomes an added token that is not special
    template: str
    write: Callable  # (reasoning, content, [(function name, arguments)]) -> the model's output
    has_reasoning: bool = True
    has_parallel_calls: bool = True


_QWEN_TAGS = "<think> </think> <tool_call> </tool_call>"
_UNQUOTED_VALUE = "{{ v if v is string else v | tojson }}"
CHAT_FORMATS = {
    "granite": SampleFormat(
        "",
        _TOOLS + "{# <|tool_call|> #}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
        _granite,
        has_reasoning=False,
    ),
    "qwen3": SampleFormat(
        _QWEN_TAGS, _template(_each_call("<tool_call>{{ c.function | tojson }}</tool_call>")), _qwen3
    ),
    "qwen3.5": SampleFormat(
        _QWEN_TAGS,
        _template(
            _each_call(
                "<tool_call><function={{ c.function.name }}>"
                + _each_argument(f"<parameter={{{{ k }}}}>{_UNQUOTED_VALUE}</parameter>")
                + "</function></tool_call>"
            ),
            "<think>\n",
        ),
        _qwen3_5,
    ),
    "kimi": SampleFormat(
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|>"
        " <|tool_call_argument_begin|> <|tool_call_end|>",
        _template(
            _each_call("<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments | tojson }}")
            + "{{ m.tool_call_id }}",
            "<think>",
        ),
        _kimi,
    ),
    "laguna": SampleFormat(
        _QWEN_TAGS,
        _template(
            _each_call(
                "<tool_call>{{ c.function.name }}" + _each_argument(f"<arg_key>{{{{ k }}}}</arg_key>{_UNQUOTED_VALUE}")
            ),
            "<think>",
        ),
        _laguna,
    ),
    "gpt-oss": SampleFormat(
        "",
        _TOOLS + "{{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}<|channel|>"
        "{% if m.tool_calls %}{{ m.thinking }}{{ m.tool_calls[0].function | tojson }}<|call|>"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        _harmony,
        has_parallel_calls=False,
    ),
}


def _strict_template(calls, check):
    """`check` is a Jinja condition on a message `m`, under which the real template raises."""
    turn = f"{{% if {check} %}}{{{{ raise_exception('no') }}}}{{% endif %}}<|start|>{{{{ m.content }}}}{calls}<|end|>"
    return f"{{% for m in messages %}}{turn}{{% endfor %}}"


def _deepseek(reasoning, text, calls):
    section, end_section, call, separator, end_call = DEEPSEEK_TAGS
    return section + "".join(call + name + separator + _json(values) + end_call for name, values in calls) + end_section


def _invokes(section, prefix, attributes):
    """Returns the writer of MiniMax's or DeepSeek-V3.2's calls. `attributes` gives what follows an argument's name."""

    def write(reasoning, text, calls):
        lines = [f"<{prefix}{section}>"]
        for name, arguments in calls:
            lines.append(f'<{prefix}invoke name="{name}">')
            for key, value in arguments.items():
                lines.append(
                    f'<{prefix}parameter name="{key}"{attributes(value)}>{_unquoted(value)}</{prefix}parameter>'
                )
            lines.append(f"</{prefix}invoke>")
        return text + "\n".join([*lines, f"</{prefix}{section}>"])

    return write


_DSML = "\uff5cDSML\uff5c"
_MISTRAL_CHECK = "m.tool_call_id | default('123456789') | length != 9 or (m.role == 'user' and not loop.first)"
# Formats without reasoning, which have tests of their own.
MORE_FORMATS = {
    "deepseek": SampleFormat(
        " ".join(DEEPSEEK_TAGS),
        _strict_template(_each_call(f"{{{{ '{DEEPSEEK_TAGS[0]}' + c.function.arguments }}}}"), "false"),
        _deepseek,
    ),
    "deepseek dsml": SampleFormat(
        _DSML,
        _TOOLS + _strict_template(_each_call(f"<{_DSML}function_calls>{{{{ c.function | tojson }}}}"), "false"),
        _invokes("function_calls", _DSML, lambda value: f' string="{_json(isinstance(value, str))}"'),
    ),
    "minimax": SampleFormat(
        "<minimax:tool_call> </minimax:tool_call>",
        _TOOLS + _strict_template(_each_call("<minimax:tool_call>{{ c.function | tojson }}"), "false"),
        _invokes("minimax:tool_call", "", lambda value: ""),
    ),
    "llama3": SampleFormat(
        "<|python_tag|>",
        _TOOLS
        + '{"name": function name, "parameters": its arguments}'
        + _strict_template(_each_call("{{ c.function | tojson }}"), "m.tool_calls | default([]) | length > 1"),
        lambda reasoning, text, calls: _json({"name": calls[0][0], "parameters": calls[0][1]}),
        has_parallel_calls=False,
    ),
    "mistral": SampleFormat(
        "",
        _TOOLS + _strict_template(_each_call("[TOOL_CALLS][ARGS]{{ c.function | tojson }}"), _MISTRAL_CHECK),
        lambda reasoning, text, calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(values)}" for name, values in calls),
    ),
    "mistral json": SampleFormat(
        "",
        _TOOLS + _strict_template(_each_call("[TOOL_CALLS]{{ c.function | tojson }}"), _MISTRAL_CHECK),
        lambda reasoning, text, calls: _granite(reasoning, text, calls).replace("<|tool_call|>", "[TOOL_CALLS]"),
    ),
}
# The special tokens of the formats that have more than <|end|> and <|start|>. The first is EOS.
_SPECIAL_TOKENS = {
    "granite": ("<|end|>", "<|start|>", "<|tool_call|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"),
    "mistral": ("<|end|>", "<|start|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    "mistral json": ("<|end|>", "<|start|>", "[TOOL_CALLS]"),
    "gpt-oss": ("<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"),
}


# Parametrises a test over the `name` of every format.
each_chat_format = pytest.mark.parametrize("name", CHAT_FORMATS)


def each_format_slow_except(*everyday):
    """Like `each_chat_format`, but marks every format slow except those named."""
    names = [name if name in everyday else pytest.param(name, marks=pytest.mark.slow) for name in CHAT_FORMATS]
    return pytest.mark.parametrize("name", names)


def make_tokenizer(folder, name):
    """Saves and loads a format's tokenizer. As in real ones, most tool and reasoning tags are not special tokens."""
    save_tokenizer(folder, _SPECIAL_TOKENS.get(name, ("<|end|>", "<|start|>")))
    saved = transformers.AutoTokenizer.from_pretrained(folder)
    sample = (CHAT_FORMATS | MORE_FORMATS)[name]
    saved.add_tokens(sample.added_tags.split())
    saved.chat_template = sample.template
    saved.save_pretrained(folder)
    return Tokenizer(folder)


def control_tokens_in(tokenizer, tokens):
    """Returns the spellings of the control tokens among `tokens`."""
    spellings = (tokenizer.token_bytes(token).decode("latin-1") for token in tokens)
    return [spelling for spelling in spellings if re.fullmatch("<.+>", spelling)]
