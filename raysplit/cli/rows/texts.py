"""Reading the rows of a record back from their files."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import yaml

from raysplit.arrow import columns, convert
from raysplit.arrow.canonical import canonical
from raysplit.arrow.columns import AT, KEY
from raysplit.cli.data import layout as layouts
from raysplit.cli.data.entries import TEMPLATES, read_entries
from raysplit.cluster.storage import CONFIG_NAME
from raysplit.errors import RaysplitError
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.files.rows import BROKEN, records_of
from raysplit.legacy.row_keys import BY_TEXT
from raysplit.record.origins import read_place
from raysplit.stream.resume.keys import RowKeys


def add_texts(lines: list[dict[str, Any]], output_dir: str) -> None:
    """Gives each line its row's `text`, or else a `note` on why it has none."""
    wanted: dict[tuple[str, str | None], dict[int, list[dict[str, Any]]]] = {}
    for line in lines:
        line |= {"text": None, "note": "Its file no longer has this row."}
        if place := read_place(line["place"] or ""):
            wanted.setdefault((place.file, line["source"]), {}).setdefault(place.number, []).append(line)
        else:
            line["note"] = "It did not come straight from read_files, so look it up by its id."
    for (file, source), by_number in wanted.items():
        try:
            for number, text, keys in _read(file, _dialect(output_dir, source), list(by_number)):
                for line in by_number.pop(number, ()):
                    is_same = not keys or line["id"] is not None or line["key"] in (None, *keys)
                    line |= {"text": text, "note": None if is_same else "The file has changed: this is not that row."}
        except (RaysplitError, OSError) as error:
            for line in (line for own in by_number.values() for line in own):
                line["note"] = f"It cannot be read back: {error}"


def _read(name: str, dialect: Dialect, numbers: list[int]) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's number, its text and the keys that a record may have for it. Those of a Parquet row are not known."""
    files = find_files([name])
    for table in FileSet(files, dialect, counts_lines=True).in_file_order():
        found = canonical(table.filter(pc.is_in(table[AT], pa.array(numbers))))
        for row in (found.slice(index, 1) for index in range(len(found))):
            ways = [] if files[0].is_columnar else [RowKeys(), RowKeys(kind=BY_TEXT)]
            yield row[AT][0].as_py(), _text(row), [f"{each.added_to(row)[KEY][0].as_py():016x}" for each in ways]
        if len(table) and table[AT][-1].as_py() >= max(numbers):
            return


def _text(row: pa.Table) -> str:
    try:
        values = records_of(row)[0] or convert.to_rows(columns.visible(row))[0]
    except RaysplitError:
        return columns.whole(row[columns.RECORD]).field(0)[0].as_py().rpartition(BROKEN)[2]
    only = next(iter(values.values())) if len(values) == 1 else None
    return only if isinstance(only, str) else json.dumps(values, ensure_ascii=False, default=_short)


def _short(value: Any) -> str:
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else str(value)


def _dialect(output_dir: str, source: str | None) -> Dialect:
    """How `raysplit train` was told to read tables, if the run was one of its own."""
    paths = [path for each in (Path(output_dir), Path(output_dir).parent) if (path := each / CONFIG_NAME).is_file()]
    if not paths:
        return Dialect()
    config = yaml.safe_load(paths[0].read_bytes())
    entry = next((vars(each) for each in read_entries("data", config["data"]) if each.name == source), {})
    given = config | {name: value for name, value in entry.items() if value is not None}
    own, shared = ({name: each[name] for name in TEMPLATES if each.get(name)} for each in (entry, config))
    tried = layouts.candidates(own or shared, given.get("dataset_text_field"), given["method"])
    dialect = Dialect.of_flags(given.get)
    return replace(dialect, has_columns=lambda names: any(each.fits(names) for each in tried))
