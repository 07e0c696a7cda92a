"""Reads arrivals from a CSV file like those of github.com/Azure/AzurePublicDataset."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from dateutil import parser

from raydec.core.errors import SetupError
from raydec.planner.simulator.arrivals import MOST_SECONDS, Arrival
from raydec.text.files import read_text

_COLUMNS = (("timestamp", "seconds"), ("contexttokens",), ("generatedtokens",))
_HEADER_LINES = 20  # a title may come first
_COUNT = re.compile(r"(\d{1,9}|[1-9]\d{0,2}(?:[,.' \xa0\u202f\u2019]\d{3}){1,2})(?:[.,]0{1,2})?")
_TIME_OF_DAY = re.compile(r"\d:\d\d")
_DATE = re.compile(r"\d[-/.]\w+[-/.]\d|[A-Za-z]{3}")
Row = tuple[int, str, str, str]  # its line, then its time and its two counts


def _rows(path: Path) -> tuple[bool, str, list[Row]]:
    """Also says whether the times are plain seconds, and the delimiter."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in itertools.islice(reader, _HEADER_LINES):
                names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
                places = [next((names.index(name) for name in column if name in names), -1) for column in _COLUMNS]
                if min(places) >= 0:
                    body = ((reader.line_num, row) for row in reader if row != cells)  # joined files repeat it
                    return names[places[0]] == "seconds", delimiter, list(_picked(path, body, places, len(cells)))
        except csv.Error as error:
            raise SetupError(f"{path}, line {reader.line_num}: not CSV: {error}") from error
    raise SetupError(f"{path} needs columns named TIMESTAMP (or Seconds), ContextTokens and GeneratedTokens")


def _picked(path: Path, body: Iterator[tuple[int, list[str]]], places: list[int], width: int) -> Iterator[Row]:
    for line, cells in body:
        if not (cells := [cell.strip() for cell in cells]) or not any(cells):
            continue
        if len(cells) <= max(places) or any(cells[width:]):
            raise SetupError(f"{path}, line {line}: it has {len(cells)} cells under {width} headings")
        yield line, cells[places[0]], cells[places[1]], cells[places[2]]


def _count(text: str) -> int:
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text) and float(text).is_integer():
        return int(float(text))
    if not (match := _COUNT.fullmatch(text)):
        raise ValueError(f"{text!r:.60} is not a number of tokens")
    return int(re.sub(r"\D", "", match[1]))


def _plain_seconds(text: str, delimiter: str) -> float:
    if delimiter != ";" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {text!r} could mark thousands or decimals; write seconds as 1300.75")
    if not re.fullmatch(r"\d+([.,]\d*)?([eE][-+]?\d+)?", text) or math.isinf(seconds := float(text.replace(",", "."))):
        raise ValueError(f"{text!r:.60} is not a number of seconds")
    return seconds


def _moments(text: str) -> tuple[float, float]:
    """Seconds since the epoch, if the month comes first, and if the day does."""
    problem = f"{text!r:.60} is not a date and a time, as in 2023-11-16 18:17:03.98; name plain numbers Seconds"
    if not (_DATE.search(text) and _TIME_OF_DAY.search(text)):  # a spreadsheet may have kept only 17:04.0
        raise ValueError(problem)
    try:
        readings = [datetime.fromisoformat(text)] * 2
    except ValueError:
        try:
            readings = [parser.parse(text, dayfirst=first and not text[:4].isdigit()) for first in (False, True)]
        except (ValueError, OverflowError):
            raise ValueError(problem) from None
    month_first, day_first = (each.replace(tzinfo=each.tzinfo or UTC).timestamp() for each in readings)
    return month_first, day_first


def read_trace(path: Path) -> list[Arrival]:
    """In order, from 0 seconds. A count of 0 is taken as 1."""
    plain, delimiter, rows = _rows(path)
    times, counts = list[tuple[float, float]](), []
    for line, when, prompt, output in rows:
        try:
            times.append((_plain_seconds(when, delimiter),) * 2 if plain else _moments(when))
            counts.append((max(_count(prompt), 1), max(_count(output), 1)))
        except ValueError as error:
            raise SetupError(f"{path}, line {line}: {error}") from None
    if not rows:
        raise SetupError(f"{path} has no requests")
    # Where day and month could be swapped, the wrong reading puts neighbouring days a month apart.
    column = min(zip(*times, strict=True), key=lambda each: max(each) - min(each))
    first, last = min(column), max(column)
    if last - first > MOST_SECONDS:
        lines = f"lines {rows[column.index(first)][0]} and {rows[column.index(last)][0]}"
        raise SetupError(f"{path}: {lines} are more than the limit of {MOST_SECONDS // 86400} days apart")
    arrivals = [Arrival(round(when - first, 6), *count) for when, count in zip(column, counts, strict=True)]
    return sorted(arrivals, key=lambda arrival: arrival.seconds)
