"""What the commands' output shares: tables, text that is safe for a terminal, and plots."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from raysplit.errors import InputError
from raysplit.safe_text import escaped, printable

BLUE = "#3b6ea8"
ORANGE = "#d9822b"


def show(header: Sequence[str], rows: Sequence[Sequence[Any]], numeric: bool = True) -> None:
    """The first column names the row. Cells are shown as they are, never as rich's markup."""
    rest = (Column(name, justify="right" if numeric else "left", overflow="fold") for name in header[1:])
    table = Table(Column(header[0], overflow="fold"), *rest, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else escaped(str(cell))) for cell in row))
    Console().print(table)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def say(text: str) -> None:
    """Prints a line that may quote a URI, or something from a user's file."""
    print(printable(text), flush=True)


def save_figure(figure: Any, path: str) -> None:
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise InputError(f"The plot cannot be saved as {path}: {error}") from error
