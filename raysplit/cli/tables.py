"""What the commands' output shares: tables, text that is safe for a terminal, and plots."""

import re
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from raysplit.errors import InputError

BLUE, ORANGE = "#3b6ea8", "#d9822b"


def show(header: Sequence[str], rows: Sequence[Sequence[Any]], numeric: bool = True) -> None:
    """The first column names the row. Cells are shown as they are, never as rich's markup."""
    rest = (Column(name, justify="right" if numeric else "left", overflow="fold") for name in header[1:])
    table = Table(header[0], *rest, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    Console().print(table)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def printable(text: str) -> str:
    """A row's control characters must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def save_figure(figure: Any, path: str) -> None:
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise InputError(f"The plot cannot be saved as {path}: {error}") from error
