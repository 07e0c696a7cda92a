"""The public names that only a cluster or a fault would show, read from the source wherever they are in it."""

import ast
import importlib.util
import re
import symtable
from pathlib import Path

from tests.compatibility import internals

ROOT = Path(__file__).parents[2]
_VARIABLE = re.compile(r"(RAYDEC|OTEL|XDG)_[A-Z_]*([A-Z]|\{\})")
_ATTRIBUTE = re.compile(r"(gen_ai\.[a-z_.]+|error\.type|service\.(name|instance\.id)|raydec\.(role|acceptance_length))")

# No pattern picks these out, so each must only be spelled somewhere in the source.
_WORDS = {
    "gate decision": ("no_draft", "declined", "trimmed", "whole"),
    "replica state": ("starting", "ready", "draining"),
    "start phase": ("place", "import", "compile", "load", "warm_up"),
    "header": ("x-request-id", "Retry-After"),
    "error type": ("rate_limit_error", "server_error"),
    "route GET": ("/console/roofline.json",),
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def entries():
    yield from (f"header {name}" for name in internals.trace_headers())
    for path in [*(ROOT / "raydec").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]:
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                yield from _of_call(node, tree)
            elif isinstance(node, _FUNCTIONS) and node.name == internals.STATUS_FUNCTION and _returns_data(node):
                yield from (f"status key {key}" for key in _dictionary_keys(node))
            elif isinstance(node, ast.ClassDef) and node.name in internals.STATUS_CLASSES:
                yield from (f"status key of a process {each.target.id}" for each in node.body if _is_field(each))
            elif text := _text(node):
                yield from _of_text(text)


def names_in(module):
    """What a module defines or imports at its top level."""
    spec = importlib.util.find_spec(module)
    source = Path(spec.origin).read_text("utf-8") if spec else ""
    return symtable.symtable(source, module, "exec").get_identifiers()


def _of_text(text):
    yield from (f"{kind} {text}" for kind, words in _WORDS.items() if text in words)
    if _VARIABLE.fullmatch(text):
        yield f"environment {text}"
    if _ATTRIBUTE.fullmatch(text):
        yield f"span attribute {text}"


def _of_call(call, tree):
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name not in (internals.ERROR_CLASS, internals.LOG_FUNCTION, internals.SPAN_FUNCTION):
        return
    texts = [text for text in map(_text, call.args) if text]
    if name == internals.ERROR_CLASS:
        yield from _of_error(call, texts)
    elif texts and name == internals.LOG_FUNCTION:
        yield f"log {texts[0]}"
        yield from (f"log {texts[0]} field {field}" for field in _keywords(call, tree))
    elif texts:
        yield f"span {texts[0]}"
        yield from (f"span {texts[0]} attribute raydec.{field}" for field in _keywords(call, tree))


def _of_error(call, texts):
    named = {keyword.arg: keyword.value for keyword in call.keywords}
    code = _text(named.get("code")) or next(iter(texts), None)
    if code is None:
        return
    yield f"error {code}"
    for value in [*call.args, *named.values()]:
        if isinstance(value, ast.Constant) and isinstance(value.value, int):
            yield f"error {code} status {value.value}"


def _keywords(call, tree):
    """The names of a call's keyword arguments, with the keys of a dictionary that it unpacks."""
    for keyword in call.keywords:
        if keyword.arg:
            yield keyword.arg
        else:
            yield from _dictionary_keys(_latest_value(keyword.value, tree))


def _latest_value(node, tree):
    """What was last assigned to a variable above its use. Any other expression is its own value."""
    if not isinstance(node, ast.Name):
        return node
    assignments = [
        each
        for each in ast.walk(tree)
        if isinstance(each, ast.Assign | ast.AnnAssign) and each.lineno < node.lineno and _assigns(each, node.id)
    ]
    return max(assignments, key=lambda each: each.lineno, default=node)


def _assigns(assignment, name):
    targets = assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target]
    return any(getattr(target, "id", None) == name for target in targets)


def _dictionary_keys(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            yield from filter(None, map(_text, node.keys))
        elif isinstance(node, ast.DictComp) and _text(node.key):
            yield _text(node.key)


def _returns_data(function):
    """The command `raydec status` has the same name, and returns nothing."""
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))


def _is_field(statement):
    return isinstance(statement, ast.AnnAssign)


def _text(node):
    """A string literal. An f-string has {} for each of its values."""
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
