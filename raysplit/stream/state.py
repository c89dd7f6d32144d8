"""A stream's stored state: plain values and one byte tensor, so that it loads without pickle.

The header has the fields of `Position` under their names. It gives bytes as `{"bytes": size}`, and the tensor holds
those end to end. A field that is renamed or changes its meaning needs a new version.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash

from raysplit.arrow import join, objects
from raysplit.arrow.canonical import canonical
from raysplit.arrow.columns import EMPTY, ITEM_FIELD
from raysplit.arrow.units import to_bytes
from raysplit.errors import InputError
from raysplit.legacy import stream_state
from raysplit.plan.items import ITEM

VERSION = 4

Buffer = bytes | memoryview

_START_OVER = "Resume from an earlier checkpoint, or start without one."
_DAMAGED = f"The stream's state is truncated or damaged. {_START_OVER}"
_HEADERS = {
    **stream_state.HEADERS,
    4: ("version", "epoch", "step", "finished", "settings", "counter", "by", "sources", "plan"),
}


class Jump(NamedTuple):
    """A row of a pass, up to which all are done."""

    position: int
    mark: int  # by which its source finds it
    line: int  # in its file, to check that by
    signature: str  # of the files


@dataclass(frozen=True)
class PassRecord:
    """The rows of one pass that are done."""

    keys: Buffer = b""  # the ledger
    done: Buffer | None = b""  # a bitmap of their positions. None if those are not known
    version_1_keys: bool = False  # the ledger began in state version 1, which knew some rows by other keys
    rows: int | None = None  # in the ledger. None if it has to be opened to tell
    shelved: Sequence[str] = ()  # the names of more parts of the ledger, which a `Shelf` has
    jump: Sequence[Any] = ()  # a `Jump`, if the pass can be read from the middle


@dataclass(frozen=True, kw_only=True)
class SourcePosition:
    reading: int = 0  # the first pass that has rows to be read again
    records: Mapping[int, PassRecord] = field(default_factory=dict)  # of that pass and later ones
    pieces: Buffer = b""  # items: the trained pieces of rows that have others left
    loose: Sequence[Buffer] = ()  # by rank: what an opaque transform made and is not yet trained, with its items
    held: Sequence[Buffer] = ()  # by rank: such rows that a later call of the transform was holding back
    id_column: str | None = None
    first_read: int | None = None  # how often Ray had read the data set before its first pass; None if not known yet
    rows: int | None = None  # in the latest pass that was read to its end
    rows_used: int = 0  # over all epochs. With the next, it says how many units the rows still unread will make
    units_made: float = 0.0
    bad: Sequence[Sequence[int]] = ()  # passes, each with its bad rows so far
    keys_by_text: bool = False  # its ledger began before version 4. It keeps that kind of key until it is closed
    # In a mix:
    kept_from: int | None = None  # the first pass that came from memory
    goal: int = -1  # the pass whose end matters to the end of this epoch; -1 if that has not been set
    taken: int = -1  # the latest pass that rows have been trained from
    served: int = 0  # since the weights last changed, in the amounts that they count
    weight: int = 0  # in parts of `WHOLE`


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    """The planner's backlog, as numbers. It is taken up again only under the same `signature`."""

    signature: str
    tally: Buffer
    tallied_bundles: int
    taken: int = 0
    items: Buffer = b""  # those of the queue, and then those of the carry
    sizes: Buffer = b""  # of their bundles
    carried: int = 0  # bundles
    grouped: int = 0
    begun: int = 0
    longest: int = 0  # row of an update that has begun
    ended: bool = False


@dataclass(frozen=True, kw_only=True)
class Position:
    """A place in the stream, the same on every rank."""

    epoch: int = 0
    step: int = 0
    finished: bool = False  # the epoch's last batch has been yielded
    counter: int = 0  # whole updates since the start of the run, or their steps in a torch loop. Stages go by it
    by: str | None = None  # what a mix's weights counted
    sources: Mapping[str, SourcePosition] = field(default_factory=dict)  # a stream that is no mix has one, named ""
    plan: StoredPlan | None = None


def encode(position: Position, settings: dict[str, Any]) -> dict[str, Any]:
    parts: list[Buffer] = []

    def plain(value: Any) -> Any:
        if isinstance(value, Buffer):
            parts.append(value)
            return {"bytes": len(value)}
        if is_dataclass(value):
            return {name: plain(getattr(value, name)) for name in sorted(each.name for each in fields(value))}
        if isinstance(value, Mapping):
            return [[key, plain(each)] for key, each in value.items()]
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    header = {"version": VERSION, "settings": settings, **plain(position)}
    # One spare byte: some checkpoint formats cannot store an empty tensor.
    tensor = torch.from_numpy(np.frombuffer(bytearray().join([*parts, b"\0"]), np.uint8))
    return {**header, "data": tensor, "checksum": _checksum(header, tensor)}


def decode(state: Any, settings: dict[str, Any], is_mixed: bool) -> Position:
    header, data = _checked(state)

    def read(size: int) -> bytes:
        nonlocal data
        part, data = data[:size], data[size:]
        return part.tobytes()

    version, stored_settings = header.pop("version"), header.pop("settings")
    if version >= 3:
        values = _with_bytes(header, read)
    else:
        values = stream_state.upgraded(version, header, stored_settings, read, read_table)
    if version < 4:
        values, stored_settings = stream_state.from_version_3(values, stored_settings, settings)
    sources = {
        name: SourcePosition(**{**own, "records": {number: PassRecord(**each) for number, each in own["records"]}})
        for name, own in values["sources"]
    }
    position = Position(**{**values, "sources": sources, "plan": values["plan"] and StoredPlan(**values["plan"])})
    _check_settings(position, stored_settings, settings, is_mixed)
    return position


def _with_bytes(value: Any, read: Callable[[int], bytes]) -> Any:
    if isinstance(value, Mapping):
        return (
            read(value["bytes"]) if "bytes" in value else {key: _with_bytes(value[key], read) for key in sorted(value)}
        )
    return [_with_bytes(each, read) for each in value] if isinstance(value, list | tuple) else value


def _check_settings(position: Position, stored: dict[str, Any], settings: dict[str, Any], is_mixed: bool) -> None:
    """Between epochs nothing depends on the settings, but for a mix, whose sources may be in mid-pass."""
    was_mixed = any(position.sources)
    if not (was_mixed or (position.step and not position.finished)):
        return
    or_wait = "" if was_mixed else ", or resume from the end of an epoch"
    of_each_source = ("id_column", "transform") if was_mixed or is_mixed else ()
    for name, value in settings.items():
        if stored[name] != value and name not in of_each_source:
            raise InputError(
                f"The state was saved in mid-epoch with {name}: {stored[name]!r}, and now it is {value!r}, so rows "
                f"would be lost or repeated. Change it back{or_wait}."
            )


def _checked(state: Any) -> tuple[dict[str, Any], np.ndarray]:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise InputError("This is not a raysplit stream's state: it has no version. Pass what state_dict() returned.")
    if state["version"] > VERSION:
        raise InputError(
            f"The state has format version {state['version']}, and this raysplit reads up to {VERSION}. "
            "Upgrade raysplit."
        )
    try:
        header, data = {name: state[name] for name in _HEADERS[state["version"]]}, state["data"].cpu()
        whole = state["checksum"] == _checksum(header, data)
    except (KeyError, AttributeError, TypeError, ValueError):
        whole = False
    if not whole:
        raise InputError(_DAMAGED)
    return header, data.numpy()


def _checksum(header: dict[str, Any], data: torch.Tensor) -> str:
    digest = xxhash.xxh3_64(json.dumps(header, sort_keys=True).encode())
    digest.update(data.contiguous().numpy())
    return digest.hexdigest()


def read_table(data: Buffer) -> pa.Table:
    """Stored Arrow. It is not trusted, and an earlier version may have written it."""
    try:
        return canonical(objects.read_stream(bytes(data))) if len(data) else EMPTY
    except objects.PickleRefusedError as error:
        raise InputError(f"The stream's state holds a column that would have to be unpickled. {_START_OVER}") from error
    except (pa.ArrowException, KeyError) as error:
        raise InputError(_DAMAGED) from error


def store_numbers(records: np.ndarray) -> bytes:
    """An array with named fields, as Arrow."""
    return to_bytes(pa.table({name: records[name] for name in records.dtype.names or ()}), "zstd")


def read_numbers(data: Buffer, kind: np.dtype) -> np.ndarray:
    return _as_records(read_table(data), kind, "")


def _as_records(table: pa.Table, kind: np.dtype, prefix: str) -> np.ndarray:
    """A field that the table lacks is 0."""
    records = np.zeros(table.num_rows, kind)
    for name in (name for name in kind.names or () if prefix + name in table.column_names):
        records[name] = table[prefix + name].to_numpy()
    return records


def with_items(rows: pa.Table, items: np.ndarray) -> pa.Table:
    for name in ITEM.names or ():
        rows = rows.append_column(ITEM_FIELD + name, pa.array(items[name]))
    return rows


def loose_rows(at: SourcePosition, rank: int, world: int) -> tuple[pa.Table, np.ndarray]:
    """This rank's part of the stored rows, and their items. With an unchanged world size, it is what the rank held."""
    table = join.concat(list(map(read_table, at.loose[rank::world])))
    own = table.drop_columns([name for name in table.column_names if name.startswith(ITEM_FIELD)])
    return own, _as_records(table, ITEM, ITEM_FIELD)


def held_rows(at: SourcePosition, rank: int, world: int) -> pa.Table:
    return join.concat(list(map(read_table, at.held[rank::world])))
