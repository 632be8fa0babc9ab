"""Printing rows as a table or as JSON. Users' text is never read as markup or as terminal codes."""

import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


def console() -> Console:
    # In a pipe there is no width to fit, and wrapping would split ids.
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 240)


def print_json(value: object) -> None:
    click.echo(_encode(value).decode())


def print_table(rows: Sequence[Mapping[str, object]], title: str | None = None) -> None:
    if title:
        console().print(Text(printable(title), style="bold"))
    if not rows:
        console().print("No rows.")
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in rows[0]:
        numeric = any(isinstance(row[name], int | float | Decimal) for row in rows)
        table.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row.values()))
    console().print(table)


def printable(text: str) -> str:
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case Decimal():
            return f"{value:.6f}" if abs(value) >= Decimal("0.0001") else f"{value.normalize():f}"
        case float():
            return f"{value:.6g}"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S}"
        case list():
            return " > ".join(map(cell, value)) or "-"
    return printable(str(value))
