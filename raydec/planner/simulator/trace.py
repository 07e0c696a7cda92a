"""Reads arrivals from a CSV trace, in the format of github.com/Azure/AzurePublicDataset.

A trace may have been through a spreadsheet in any locale, so the reader accepts several delimiters, number formats
and date formats.
"""

import csv
import io
import itertools
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from dateutil import parser

from raydec.core.errors import SetupError
from raydec.planner.simulator.arrivals import MAX_SIMULATED_SECONDS, Arrival
from raydec.text.files import read_text

_DELIMITERS = ",;\t|"
# The accepted names of the three columns, in lower case and without spaces or punctuation.
_COLUMN_NAMES = (("timestamp", "seconds"), ("contexttokens",), ("generatedtokens",))
_MAX_HEADER_ROW = 20  # a title may come before the header

# An integer such as 1200, 1,200, 1.200 or 1 200, perhaps with zeros as decimals.
_INTEGER = re.compile(r"(\d{1,9}|[1-9]\d{0,2}(?:[,.' \xa0\u202f\u2019]\d{3}){1,2})(?:[.,]0{1,2})?")
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")  # such as 1.2E+03
_DECIMAL = re.compile(r"\d+([.,]\d*)?([eE][-+]?\d+)?")
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")  # such as 1,300
_TIME_OF_DAY = re.compile(r"\d:\d\d")
_DATE = re.compile(r"\d[-/.]\w+[-/.]\d|[A-Za-z]{3}")


class _TraceRow(NamedTuple):
    """One request's cells, as text."""

    line: int
    time: str
    prompt_tokens: str
    output_tokens: str


class _TraceTable(NamedTuple):
    rows: list[_TraceRow]
    delimiter: str
    has_plain_seconds: bool  # the time column is named Seconds, and holds numbers instead of timestamps


def _find_columns(names: list[str]) -> list[int] | None:
    """Returns the indices of the time, prompt and output columns, or None if these names are not the header."""
    columns = []
    for accepted_names in _COLUMN_NAMES:
        found = [names.index(name) for name in accepted_names if name in names]
        if not found:
            return None
        columns.append(found[0])
    return columns


def _read_table_with(delimiter: str, text: str, path: Path) -> _TraceTable | None:
    """Splits the text into rows. Returns None if no header is found with this delimiter."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for header in itertools.islice(reader, _MAX_HEADER_ROW):
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
            if columns := _find_columns(names):
                break
        else:
            return None
        rows = []
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if raw_cells == header or not any(cells):  # files that were joined repeat the header
                continue
            if len(cells) <= max(columns) or any(cells[len(header) :]):
                problem = f"it has {len(cells)} cells under {len(header)} headings"
                raise SetupError(f"{path}, line {reader.line_num}: {problem}")
            rows.append(_TraceRow(reader.line_num, *(cells[column] for column in columns)))
    except csv.Error as error:
        raise SetupError(f"{path}, line {reader.line_num}: not CSV: {error}") from error
    return _TraceTable(rows, delimiter, has_plain_seconds=names[columns[0]] == "seconds")


def _read_table(path: Path) -> _TraceTable:
    text = read_text(path)
    for delimiter in _DELIMITERS:
        table = _read_table_with(delimiter, text, path)
        if table is not None:
            return table
    raise SetupError(f"{path} needs columns named TIMESTAMP (or Seconds), ContextTokens and GeneratedTokens")


def _parse_token_count(text: str) -> int:
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    match = _INTEGER.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r:.60} is not a number of tokens")
    return int(re.sub(r"\D", "", match[1]))


def _parse_seconds(text: str, delimiter: str) -> float:
    # Locales that separate cells with semicolons use the comma for decimals.
    if delimiter != ";" and _AMBIGUOUS_COMMA.fullmatch(text):
        raise ValueError(f"the comma in {text!r} could mark thousands or decimals; write seconds as 1300.75")
    if _DECIMAL.fullmatch(text):
        seconds = float(text.replace(",", "."))
        if not math.isinf(seconds):
            return seconds
    raise ValueError(f"{text!r:.60} is not a number of seconds")


def _epoch_seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_timestamp(text: str) -> tuple[float, float]:
    """Returns seconds since the epoch twice: reading the date with the month first, and with the day first."""
    problem = f"{text!r:.60} is not a date and a time, as in 2023-11-16 18:17:03.98"
    problem += "; for plain numbers, name the column Seconds"
    if not (_DATE.search(text) and _TIME_OF_DAY.search(text)):  # a spreadsheet may have kept only 17:04.0
        raise ValueError(problem)
    try:
        month_first = day_first = datetime.fromisoformat(text)
    except ValueError:
        starts_with_year = text[:4].isdigit()  # then the month always comes next
        try:
            month_first = parser.parse(text, dayfirst=False)
            day_first = parser.parse(text, dayfirst=not starts_with_year)
        except (ValueError, OverflowError):
            raise ValueError(problem) from None
    return _epoch_seconds(month_first), _epoch_seconds(day_first)


def read_trace(path: Path) -> list[Arrival]:
    """Returns the trace's requests in order of arrival, the first at 0 seconds. A token count of 0 is read as 1."""
    table = _read_table(path)
    if not table.rows:
        raise SetupError(f"{path} has no requests")
    month_first_times = []
    day_first_times = []
    lengths = []
    for row in table.rows:
        try:
            if table.has_plain_seconds:
                month_first = day_first = _parse_seconds(row.time, table.delimiter)
            else:
                month_first, day_first = _parse_timestamp(row.time)
            prompt_tokens = max(_parse_token_count(row.prompt_tokens), 1)
            output_tokens = max(_parse_token_count(row.output_tokens), 1)
        except ValueError as error:
            raise SetupError(f"{path}, line {row.line}: {error}") from None
        month_first_times.append(month_first)
        day_first_times.append(day_first)
        lengths.append((prompt_tokens, output_tokens))

    # Swapping day and month puts neighbouring days a month apart, so the reading with the shorter span is correct.
    times = min(month_first_times, day_first_times, key=lambda reading: max(reading) - min(reading))
    first = min(times)
    last = max(times)
    if last - first > MAX_SIMULATED_SECONDS:
        lines = f"lines {table.rows[times.index(first)].line} and {table.rows[times.index(last)].line}"
        raise SetupError(f"{path}: {lines} are more than the limit of {MAX_SIMULATED_SECONDS // 86400} days apart")
    arrivals = [Arrival(round(time - first, 6), *length) for time, length in zip(times, lengths, strict=True)]
    return sorted(arrivals, key=lambda arrival: arrival.seconds)
