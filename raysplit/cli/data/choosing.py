"""Choosing a file's layout by its columns. Read tasks do that too, so it imports neither torch nor `datasets`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from raysplit.arrow import objects
from raysplit.arrow.columns import RECORD
from raysplit.cli.data.layout import Layout
from raysplit.errors import InputError, missing_column
from raysplit.files import parquet, partitions
from raysplit.files.delimited import Dialect, names_for_blanks
from raysplit.files.find import File
from raysplit.files.records import Records
from raysplit.files.rows import records_of, with_places
from raysplit.record.notes import sift

_ROWS_TO_NAME_COLUMNS = 100  # JSON rows may leave keys out
USE_DPO = "For preference data, use --method dpo. "


def choose_layout(dialect: Dialect, tried: Sequence[Layout], file: File) -> tuple[Layout, list[str]] | None:
    """The first that fits, and the file's columns. None for a file with nothing in it."""
    found = _columns(file, replace(dialect, has_columns=lambda names: any(each.fits(names) for each in tried)))
    if layout := next((layout for layout in tried if layout.fits(found)), None):
        return layout, found
    if not found:
        return None
    in_pairs = "chosen" in tried[0].columns or any(name == "chosen" for name, _ in tried[0].templates)
    needed = tried[-1].columns if len(tried) == 1 or in_pairs else ["text"]
    needed = tried[0].columns if tried[0].is_labelled else needed
    name = next(name for name in needed if not Layout((name,)).fits(found))
    fix = 'Name the columns with --text, as in --text "{question}\\n{answer}".'
    if tried[0].keeps_rest:
        fix = 'Name the columns with --prompt, as in --prompt "{question}".'
    elif tried[0].is_labelled:
        fix = "KTO needs prompt, completion and label, or pairs. --prompt and --completion name the first two."
    elif in_pairs:
        fix = 'Name the columns with --prompt, --chosen and --rejected, as in --chosen "{better}".'
    elif Layout(("chosen", "rejected")).fits(found):
        fix = USE_DPO + fix
    if file.format == "CSV":
        fix += " If those are not its columns, pass --separator or --header_line. With no header, pass --column_names."
    raise InputError(f"{file.name}: {missing_column(name, found, fix)}")


def _columns(file: File, dialect: Dialect) -> list[str]:
    own = _own_columns(file, dialect)
    return list(dict.fromkeys([*own, *partitions.of_file(file.name)])) if own else []


def _own_columns(file: File, dialect: Dialect) -> list[str]:
    if file.is_columnar:
        return parquet.read_footer(file).schema.names
    records = Records(file, dialect)
    if file.format == "CSV":
        return [*header.names, *names_for_blanks(header.names).values()] if (header := records.header()) else []
    if not (first := list(itertools.islice(records, _ROWS_TO_NAME_COLUMNS))):
        return []
    numbers, texts = zip(*first, strict=True)
    table = with_places(pa.table({RECORD: objects.from_json(texts)}), file.name, records.unit, numbers)
    rows, failures = sift(len(table), lambda own: records_of(table.take(list(own))))
    if rows is None:
        raise failures[0]
    return list(dict.fromkeys(name for row in rows for name in row or ()))
