"""Tables for the terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def show(header: Sequence[str], rows: Sequence[Sequence[Any]], numeric: bool = True) -> None:
    """The first column names the row. Cells are shown as they are, never as rich's markup."""
    rest = (Column(name, justify="right" if numeric else "left", overflow="fold") for name in header[1:])
    table = Table(header[0], *rest, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    Console().print(table)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
