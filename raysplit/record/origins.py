"""What a row is known by, and the lines that say so in a record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns, convert
from raysplit.arrow.columns import AT, FILE, ID, ID_TEXT, KEY, ORIGIN, SOURCE
from raysplit.files.rows import Place

TYPES = dict(zip(ORIGIN, (pa.uint64(), pa.large_string(), pa.int64(), pa.int64(), pa.large_string()), strict=True))
_GLIMPSE = 200  # characters


class Origin(NamedTuple):
    """One row's values of the `ORIGIN` columns."""

    key: int | None = None
    file: str | None = None
    at: int | None = None
    id: int | None = None
    id_text: str | None = None

    @property
    def place(self) -> Place | None:
        return Place.of(self.file, self.at)

    @property
    def has_name(self) -> bool:
        return (self.file, self.id, self.id_text) != (None, None, None)

    def name(self, values: str) -> str:
        """Its file and line, or its id, or else its first `values`."""
        if self.place or not self.has_name:
            return str(self.place or f"The row {values}")
        return f"The row with id {self.id_text if self.id is None else self.id!r}"


def glimpse(row: Any) -> str:
    return text if len(text := str(row)) <= _GLIMPSE else text[:_GLIMPSE] + "..."


def origins_of(table: pa.Table) -> list[Origin]:
    names = table.column_names
    return list(map(Origin, *(table[name].to_pylist() if name in names else [None] * len(table) for name in ORIGIN)))


def as_table(origins: Sequence[Origin]) -> pa.Table:
    """Only the columns that some row has."""
    by_name = zip(ORIGIN, zip(*origins, strict=True), strict=False)
    return pa.table({name: pa.array(own, TYPES[name]) for name, own in by_name if own.count(None) < len(own)})


def with_ids(table: pa.Table, ids: pa.Array) -> pa.Table:
    if pa.types.is_integer(ids.type) and (pc.max(ids).as_py() or 0) < 1 << 63:
        return table.append_column(ID, ids.cast(pa.int64()))
    is_text = pa.types.is_large_string(ids.type)
    texts = ids if is_text else [None if each is None else str(each) for each in convert.to_values(ids)]
    return table.append_column(ID_TEXT, texts if is_text else pa.array(texts, pa.large_string()))


def labels_of(table: pa.Table, tokens: np.ndarray) -> pa.Table:
    """The rows' origins, sources and tokens, as a copy that keeps none of their content alive."""
    own = {name: table[name] for name in (*ORIGIN, SOURCE) if name in table.column_names}
    return pa.table({"tokens": tokens, **{name: pa.concat_arrays(each.chunks) for name, each in own.items()}})


def filled(labels: pa.Table) -> dict[str, pa.Array]:
    """Each of the `ORIGIN` columns. One that the table lacks is null."""
    names = labels.column_names
    return {
        name: columns.whole(labels[name]).cast(kind) if name in names else pa.nulls(len(labels), kind)
        for name, kind in TYPES.items()
    }


def as_lines(labels: pa.Table, sources: Sequence[str]) -> dict[str, pa.Array]:
    """The columns `source`, `place`, `id` and `key` of a record."""
    own = filled(labels)
    numbers = labels[SOURCE].to_numpy() if SOURCE in labels.column_names else np.zeros(len(labels), np.int64)
    files = own[FILE].dictionary_encode()
    places = (Place.of(each, 0) for each in files.dictionary.to_pylist())
    starts = pa.array([each and f"{each.file}, {each.unit}" for each in places], pa.string()).take(files.indices)
    has_text = own[ID_TEXT].null_count < len(labels)
    return {
        "source": pa.array([name or None for name in sources], pa.string()).take(numbers),
        "place": pc.binary_join_element_wise(starts, own[AT].cast(pa.string()), " "),
        "id": pc.coalesce(own[ID_TEXT].cast(pa.string()), own[ID].cast(pa.string())) if has_text else own[ID],
        "key": _as_hex(own[KEY]),
    }


def _as_hex(keys: pa.Array) -> pa.Array:
    """As text, since JSON, pandas and spreadsheets all round 64-bit numbers."""
    digits = keys.fill_null(0).to_numpy().astype(">u8").tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S16"), mask=~columns.present_in(keys)).cast(pa.string())


def read_place(text: str) -> Place | None:
    """From a record's "FILE, line 3", or from "FILE:3"."""
    file, _, rest = text.rpartition(", ")
    unit, _, number = rest.partition(" ")
    if unit not in ("line", "row", "item", "byte"):
        unit = "line"
        (file, _, number) = text.rpartition(":")
    return Place(file, unit, int(number)) if file and number.isdecimal() else None
