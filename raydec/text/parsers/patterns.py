"""Rewrites a schema's regular expressions for llguidance, which has no lookaround, word boundary or backreference."""

import re
from collections.abc import Iterator

# One escape, one character class, or one other character.
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_BACKREFERENCE = re.compile(r"\\[1-9k]")
_ONE_CHARACTER = r"(?:\[(?!\^)((?:\\.|[^\]\\])+)\]|(\\[^A-Za-z\d]|\\[sdw]|[\w /@_-]))"
# The negative lookaheads at a string's start that have a plain equivalent. SET is the characters that one names.
_NEGATIONS = {
    rf"{_ONE_CHARACTER}": "^(?:[^SET](?s:.*))?$",  # it doesn't start with one of them
    rf"\^?{_ONE_CHARACTER}\*\$": "[^SET]",  # it isn't made of them alone
    rf"\.\*{_ONE_CHARACTER}": "^[^SET]*$",  # it has none of them
    r"\.\*(\\\W|[_ -])\1": "^(?:[^SET]|[SET][^SET])*[SET]?$",  # it doesn't have one twice in a row
}

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_DURATION = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_HEX = r"[\da-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_SHORTENED_IPV6 = "|".join(
    (f"({_GROUP}:){{{before}}}" if before else ":") + f":({_GROUP}(:{_GROUP}){{0,{6 - before}}})?"
    for before in range(7)
)
# The formats that llguidance enforces in JSON, each with an expression for where a string is not in JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_DURATION})?|{_CLOCK_DURATION})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED_IPV6})",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}


def _atoms(pattern: str) -> Iterator[tuple[re.Match[str], int]]:
    """Yields each atom with the number of groups that are open after it."""
    depth = 0
    for atom in _ATOM.finditer(pattern):
        depth += (atom[0] == "(") - (atom[0] == ")")
        yield atom, depth


def _alternatives(pattern: str) -> list[str]:
    bars = [atom.start() for atom, depth in _atoms(pattern) if atom[0] == "|" and not depth]
    return [pattern[start + 1 : end] for start, end in zip([-1, *bars], [*bars, len(pattern)], strict=True)]


def _without_assertions(pattern: str) -> str:
    """An assertion only rules strings out, so the result matches all that the pattern does."""
    kept = []
    skipped_depth = None
    for atom, depth in _atoms(pattern):
        if skipped_depth is not None:
            skipped_depth = None if depth < skipped_depth else skipped_depth
        elif _LOOKAROUND.match(pattern, atom.start()):
            skipped_depth = depth
        elif atom[0] not in (r"\b", r"\B"):
            kept.append(atom[0])
    return "".join(kept)


def _negation(body: str) -> str | None:
    for shape, equivalent in _NEGATIONS.items():
        if found := re.fullmatch(shape, body):
            characters = next(group for group in found.groups() if group)
            return equivalent.replace("SET", re.sub(r"^-", r"\\-", characters))
    return None


def plain_patterns(pattern: str) -> tuple[list[str], bool]:
    """Returns patterns that a string must all match, and whether that says all that `pattern` does.

    Lookaheads at the start become patterns of their own: `^(?=.*1)\\w+$` gives `^.*1` and `^\\w+$`.
    """
    if any(_BACKREFERENCE.fullmatch(atom[0]) for atom, _ in _atoms(pattern)):
        return [], False
    patterns: list[str | None] = []
    is_one_alternative = len(_alternatives(pattern)) == 1
    while is_one_alternative and pattern.startswith(("^(?=", "^(?!")):
        end = next((atom.end() for atom, depth in _atoms(pattern) if atom[0] == ")" and not depth), None)
        if end is None:
            return [pattern], True  # llguidance says what is wrong with it
        body = pattern[len("^(?=") : end - 1]
        if pattern.startswith("^(?="):
            patterns.append("|".join(f"^{each.removeprefix('^')}" for each in _alternatives(body)))
        else:
            patterns.append(_negation(body))
        pattern = f"^{pattern[end:]}"
    patterns.append(pattern)
    plain = [_without_assertions(each) for each in patterns if each is not None]
    return plain, plain == patterns


def as_full_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a grammar's must match all of it."""
    wholes = []
    for alternative in _alternatives(pattern):
        atoms = _ATOM.findall(alternative)
        start = "" if atoms[:1] == ["^"] else "(?s:.*)"
        end = "" if atoms[-1:] == ["$"] else "(?s:.*)"
        wholes.append(start + "".join(atoms[not start : len(atoms) - (not end)]) + end)
    return "|".join(wholes)
