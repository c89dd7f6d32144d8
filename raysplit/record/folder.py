"""A run's record on disk: a folder of Parquet parts, none of which is ever changed in place.

So a checkpoint can hold the record as hard links, and a kill leaves no part half written.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq

from raysplit.cluster import storage
from raysplit.cluster.storage import Folder
from raysplit.errors import InputError, RaysplitError
from raysplit.files.find import find_files
from raysplit.files.rows import Place, lines_at
from raysplit.health.logs import logger
from raysplit.legacy import records as old_records
from raysplit.record.origins import read_place
from raysplit.record.parts import PartFolder, StoredPart, all_parts

FOLDER = "_raysplit_rows"  # Trainer pushes nothing that starts with an underscore
LEFT_OUT = "_left_out"  # inside it. pandas passes over this folder when it reads the one above
VERSION = 2

_VERSION_KEY = b"raysplit_rows_version"
_PART_LINES = 100_000
_PART_NAME = re.compile(rf"({LEFT_OUT}/)?part-(\d+)\.parquet")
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
    trained, _ = open_record(os.fspath(output_dir))
    return trained.whole()


def left_out_rows(output_dir: str | os.PathLike[str]) -> pa.Table:
    """One line for each row that was read and not trained, with its `kind` and its `reason`."""
    _, left_out = open_record(os.fspath(output_dir))
    return left_out.whole()


class Lines:
    """The trained lines of a record, or those that were left out. They are read a part at a time."""

    def __init__(self, parts: Sequence[StoredPart], schema: pa.Schema) -> None:
        self._parts = parts
        self._schema = schema

    def whole(self) -> pa.Table:
        return with_line_numbers(joined([self._schema.empty_table(), *self.tables()]))

    def tables(self, names: Sequence[str] | None = None, updates: Sequence[range] | None = None) -> Iterator[pa.Table]:
        """Gives these columns of each part, or only of those that may have some of the `updates`."""
        for part in self._parts:
            if (table := self._read(part, list(names or self._schema.names), updates)) is not None:
                yield table

    def last_update(self) -> int:
        last = self._read(self._parts[-1], ["update"], None) if self._parts else None
        return pc.max(last["update"]).as_py() if last else 0

    def _read(self, part: StoredPart, names: list[str], updates: Sequence[range] | None) -> pa.Table | None:
        try:
            with part.filesystem.open_input_file(part.path) as file:
                parquet = pq.ParquetFile(file)
                version = int(parquet.schema_arrow.metadata[_VERSION_KEY])
                if version <= VERSION and updates is not None and not _may_have(parquet.metadata, updates):
                    return None
                table = parquet.read([name for name in names if name in parquet.schema_arrow.names])
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{part.path} is damaged ({error}). Restore it from a checkpoint, or delete it."
            ) from error
        if version > VERSION:
            raise InputError(
                f"{part.path} has format version {version}, and this raysplit reads up to {VERSION}. Upgrade it."
            )
        return old_records.upgraded(table, self._schema).select(names)


def _may_have(metadata: pq.FileMetaData, updates: Sequence[range]) -> bool:
    """`update` is a part's first column."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        known = group.column(0).statistics
        if known is None or any(each.start <= known.max and known.min < each.stop for each in updates):
            return True
    return False


def open_record(place: str) -> tuple[Lines, Lines]:
    """Returns the trained lines of a run or a checkpoint, and those that were left out."""
    parts = all_parts(_find(place), FOLDER)
    if gone := sorted(name for name, part in parts.items() if part is None):
        said = "%d of the record's older parts are gone, first %s, so it lacks their lines. They were in %s."
        logger.warning(said, len(gone), gone[0], f"{storage.PARTS}, beside Ray's checkpoints")
    trained, left_out = ([parts[name] for name in _in_order(parts, below)] for below in ("", LEFT_OUT))
    return Lines(list(filter(None, trained)), TRAINED_LINES), Lines(list(filter(None, left_out)), LEFT_OUT_LINES)


def _in_order(names: Iterable[str], below: str) -> list[str]:
    """Returns those of the names that are of parts in this subfolder."""
    own = [name for name in names if _PART_NAME.fullmatch(name) and name.rpartition("/")[0] == below]
    return sorted(own, key=_number_of)


def _number_of(name: str) -> int:
    return int(PurePosixPath(name).stem.removeprefix("part-"))


def finished_parts(names: Sequence[str]) -> list[str]:
    """Returns those of a record's parts that will not be written again."""
    return [name for below in ("", LEFT_OUT) for name in _in_order(names, below)[:-1]]


def _find(place: str) -> Folder:
    """A run in a store that has not ended has its record in its checkpoints alone."""
    for candidate in _candidates(place):
        folder = Folder.at(_in_full(candidate))
        if folder.filesystem.get_file_info(f"{folder.path}/{FOLDER}").type == pa.fs.FileType.Directory:
            return folder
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
    if "id" in parts[0].column_names and len({part["id"].type for part in parts}) > 1:
        at = parts[0].column_names.index("id")
        parts = [part.set_column(at, "id", part["id"].cast(pa.string())) for part in parts]
    return pa.concat_tables(part.replace_schema_metadata() for part in parts)


def with_line_numbers(lines: pa.Table) -> pa.Table:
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


class PartWriter:
    """Adds lines to a record. The last part is written anew until it is full, so that parts stay few."""

    def __init__(self, record: PartFolder, below: str = "") -> None:
        self._folder: Path = record.path / below
        earlier = _in_order([*record.own_names(), *record.uploaded], below)
        self._number = _number_of(earlier[-1]) + 1 if earlier else 0  # of the part that is being written
        self._open: list[pa.Table] = []

    def add(self, lines: pa.Table) -> None:
        lines = joined([*self._open, lines])
        self._open = []
        for start in range(0, len(lines), _PART_LINES):
            part = lines.slice(start, _PART_LINES).combine_chunks()
            self._write(part)
            if len(part) < _PART_LINES:
                self._open = [part]
            else:
                self._number += 1

    def _write(self, part: pa.Table) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._folder / ".unfinished"
        repeating = [name for name in part.column_names if name not in ("place", "id", "key", "row_loss")]
        versioned = part.replace_schema_metadata({_VERSION_KEY: str(VERSION)})
        pq.write_table(versioned, unfinished, compression="zstd", use_dictionary=repeating, write_statistics=["update"])
        unfinished.replace(self._folder / f"part-{self._number:06}.parquet")
