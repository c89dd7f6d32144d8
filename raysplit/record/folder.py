"""A run's record on disk: a folder of Parquet parts, none of which is ever changed in place.

So a checkpoint can hold the record as hard links, and a kill leaves no part half written.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysplit.cluster import storage
from raysplit.errors import InputError, RaysplitError
from raysplit.files.find import find_files
from raysplit.files.rows import Place, lines_at
from raysplit.legacy import records as old_records
from raysplit.record.origins import read_place

FOLDER = "_raysplit_rows"  # Trainer pushes nothing that starts with an underscore
LEFT_OUT = "_left_out"  # inside it. pandas passes over this folder when it reads the one above
VERSION = 2

_VERSION_KEY = b"raysplit_rows_version"
_PART_LINES = 100_000
_ROW = [("source", pa.string()), ("place", pa.string()), ("id", pa.int64()), ("key", pa.string())]  # an id may be text
TRAINED_LINES = pa.schema(
    [("update", pa.int64()), ("epoch", pa.int64()), ("rank", pa.int64()), *_ROW]
    + [("tokens", pa.int64()), ("loss", pa.float64()), ("row_loss", pa.float32())]
)
LEFT_OUT_LINES = pa.schema([("epoch", pa.int64()), *_ROW, ("kind", pa.string()), ("reason", pa.string())])


def trained_rows(output_dir: str | os.PathLike[str]) -> pa.Table:
    """One line for each row, or piece of one, that a run has trained, in the order of its updates.

    The columns are `update` (from 1), `epoch` (from 0), `rank`, `source`, `place`, `id`, `key`, `tokens`, `loss`,
    which is that of the row's batch, and `row_loss`, which is its own. `exclude` takes any of the lines.

    Args:
        output_dir: The run's, or one of its checkpoints. It may be a URI.
    """
    return _read(os.fspath(output_dir), "", TRAINED_LINES)


def left_out_rows(output_dir: str | os.PathLike[str]) -> pa.Table:
    """One line for each row that was read and not trained, with its `kind` and its `reason`."""
    return _read(os.fspath(output_dir), f"/{LEFT_OUT}", LEFT_OUT_LINES)


def _read(place: str, below: str, schema: pa.Schema) -> pa.Table:
    filesystem, folder = _find(place)
    parts = [schema.empty_table()]
    for path in storage.files_in(filesystem, folder + below, ".parquet"):
        try:
            with filesystem.open_input_file(path) as file:
                part = pq.ParquetFile(file).read()
            version = int(part.schema.metadata[_VERSION_KEY])
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). Each checkpoint has a copy of the record.") from error
        if version > VERSION:
            raise InputError(
                f"{path} has format version {version}, and this raysplit reads up to {VERSION}. Upgrade it."
            )
        parts.append(old_records.upgraded(part, schema))
    return _with_line_numbers(joined(parts))


def _find(place: str) -> tuple[pa.fs.FileSystem, str]:
    """A run in a store that has not ended has its record in its checkpoints alone."""
    for candidate in _candidates(place):
        filesystem, root = storage.resolve(_in_full(candidate))
        folder = f"{root}/{FOLDER}"
        if filesystem.get_file_info(folder).type == pa.fs.FileType.Directory:
            return filesystem, folder
    raise InputError(
        f"{place} holds no record of trained rows. Name the output_dir of a run on a stream, on the node of its "
        "first rank, or one of its checkpoints."
    )


def _candidates(place: str) -> Iterator[str]:
    yield place
    yield storage.join(place, "checkpoint")
    if latest := storage.latest_stored(_in_full(place), start=storage.latest_start(_in_full(place))):
        yield latest[1]


def _in_full(place: str) -> str:
    return place if storage.is_uri(place) else os.path.abspath(os.path.expanduser(place))


def joined(parts: list[pa.Table]) -> pa.Table:
    """If some ids are text, all become that."""
    if len({part["id"].type for part in parts}) > 1:
        at = parts[0].column_names.index("id")
        parts = [part.set_column(at, "id", part["id"].cast(pa.string())) for part in parts]
    return pa.concat_tables(part.replace_schema_metadata() for part in parts)


def _with_line_numbers(lines: pa.Table) -> pa.Table:
    """Rows of large or remote files are recorded by their bytes. Those of a file that is out of reach stay so."""
    by_byte = lines["place"].filter(pc.match_substring_regex(lines["place"], r", byte \d+$")).unique().to_pylist()
    by_file: dict[str, list[int]] = {}
    for place in filter(None, map(read_place, by_byte)):
        by_file.setdefault(place.file, []).append(place.number)
    old = []
    new = []
    for name, offsets in by_file.items():
        try:
            new += [str(Place(name, "line", line)) for line in lines_at(find_files([name])[0], sorted(offsets))]
        except (RaysplitError, OSError):
            continue
        old += [f"{name}, byte {offset}" for offset in sorted(offsets)]
    if not new:
        return lines
    places = pc.coalesce(pa.array(new).take(pc.index_in(lines["place"], pa.array(old))), lines["place"])
    return lines.set_column(lines.column_names.index("place"), "place", places)


class Parts:
    """Adds lines to a folder. The last part is written anew until it is large, so that parts stay few."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = len(list(folder.glob("*.parquet")))  # of the part that is being written
        self._open: list[pa.Table] = []

    def add(self, lines: pa.Table) -> None:
        part = joined([*self._open, lines]).combine_chunks()
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._folder / ".unfinished"
        repeating = [name for name in part.column_names if name not in ("place", "id", "key", "row_loss")]
        versioned = part.replace_schema_metadata({_VERSION_KEY: str(VERSION)})
        pq.write_table(versioned, unfinished, compression="zstd", use_dictionary=repeating, write_statistics=["update"])
        unfinished.replace(self._folder / f"part-{self._number:06}.parquet")
        if len(part) < _PART_LINES:
            self._open = [part]
        else:
            self._open = []
            self._number += 1


def _link(source: str, target: str) -> None:
    storage.link(Path(source), Path(target))


def replace_folder(name: str, source: Path | None, target: Path) -> None:
    """Gives `target` the folder of that name that `source` has, or an empty one. The two may be one."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=target) as staging:
        made = Path(staging, name)
        made.mkdir()
        if source and (source / name).is_dir():
            shutil.copytree(
                source / name, made, ignore=shutil.ignore_patterns(".*"), copy_function=_link, dirs_exist_ok=True
            )
        shutil.rmtree(target / name, ignore_errors=True)
        shutil.move(made, target / name)
