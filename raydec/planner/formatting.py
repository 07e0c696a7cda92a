"""Number and table formatting that `raydec plan` and `raydec simulate` share."""

from collections.abc import Iterable

from rich.console import Group
from rich.table import Table
from rich.text import Text

from raydec.planner.assumptions import ASSUMPTION_FIELDS
from raydec.planner.report import JsonObject


def format_value(value: object) -> str:
    """Formats a float to three significant digits, or as a whole number from 100 up. None becomes a dash."""
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if abs(value) >= 99.95:  # three digits would round it to 100
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 0.001 else "0"


def titled_table(title: str, headings: Iterable[str], rows: Iterable[Iterable[object]], note: str = "") -> Group:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_value(cell)) for cell in row))
    footnotes = [Text(note, "dim")] if note else []
    return Group(Text(f"\n{title}", "bold"), table, *footnotes)


def assumptions_table(assumptions: JsonObject) -> Group:
    table = Table(box=None, pad_edge=False, show_header=False)
    for name, value in assumptions.items():
        table.add_row(name, f"{value:g}", Text(ASSUMPTION_FIELDS[name].metadata["help"], "dim"))
    return Group(Text("\nAssumptions: change one with --assume NAME=VALUE", "bold"), table)
