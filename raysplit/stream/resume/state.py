"""The stored form of a stream's position, field by field. Any change to a stored name needs a new `VERSION`.

A state holds plain values and one byte tensor, so that it loads without pickle. Bytes stand in the values as
`{"bytes": size}`, and the tensor holds them end to end, in the order of the sorted names.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from raysplit.plan.backlog import TALLY, Rules
from raysplit.plan.items import ITEM
from raysplit.plan.pack import Packing, Wrapping
from raysplit.ranks.meeting import Meeting
from raysplit.stream.position import Buffer, PassRecord, Position, SeekPoint, SourcePosition, StoredPlan

VERSION = 5

Values = dict[str, Any]

_HEADER = ("version", "epoch", "step", "finished", "settings", "counter", "by", "sources", "plan")
_START_OVER = "Resume from an earlier checkpoint, or start without one."
_DAMAGED = f"The stream's state is truncated or damaged. {_START_OVER}"

# Each stored name, and the field that has its value today.
_PLAN = {
    "signature": "signature",
    "tally": "tally",
    "tallied_bundles": "tallied_bundles",
    "taken": "taken",
    "items": "items",
    "sizes": "sizes",
    "carried": "carried",
    "grouped": "grouped",
    "begun": "begun",
    "longest": "longest",
    "ended": "ended",
}
_SOURCE = {
    "reading": "reading",
    "pieces": "pieces",
    "loose": "untraced",
    "held": "held",
    "id_column": "id_column",
    "key_kind": "key_kind",
    "ray_steps": "ray_steps",
    "filters": "filters",
    "files": "files",
    "content": "content",
    "is_tied": "is_tied",
    "first_read": "first_read",
    "rows": "rows",
    "bad": "bad",
    "kept_from": "kept_from",
    "goal": "goal",
    "taken": "taken",
    "served": "served",
    "weight": "weight",
}
_RECORD = {"rows": "rows", "keys": "keys", "shelved": "ledger_parts", "done": "positions", "key_kind": "key_kind"}
_ITEM = {
    "source": "source",
    "pass": "pass",
    "place": "place",
    "reach": "shuffled_place",
    "key": "key",
    "row": "slot",
    "offset": "offset",
    "length": "length",
    "total": "total",
    "cut": "cut",
    "flags": "flags",
}
_TALLY = {
    "rows": "rows",
    "amount": "amount",
    "length": "length",
    "pass": "pass",
    "reach": "shuffled_place",
    "from_pass": "from_pass",
    "from_reach": "from_place",
}


def encode(position: Position, settings: Values) -> Values:
    """Returns the state. `settings` are stored as they are."""
    parts: list[Buffer] = []
    header = {"version": VERSION, "settings": settings, **_without_bytes(_position_values(position), parts)}
    parts.append(b"\0")  # some checkpoint formats cannot store an empty tensor
    tensor = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))
    return {**header, "data": tensor, "checksum": _checksum(header, tensor)}


def decode(state: Any, has_transform: bool) -> tuple[Position, Values]:
    """Returns the position and the settings of a state of any version, for a stream that `has_transform` or not."""
    header, data = _checked(state)
    version = header.pop("version")
    settings = header.pop("settings")
    read = pa.BufferReader(data).read
    try:
        if version == VERSION:
            values = _with_bytes(header, read)
        else:
            old = stream_state.OldState(version, header, settings, read)
            values, settings = stream_state.upgraded(old, has_transform, _with_bytes, read_table)
        return _position_of(values), settings
    except KeyError as error:
        raise InputError(f"The stream's state lacks its field {error}. {_START_OVER}") from error


def _position_values(position: Position) -> Values:
    return {
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "counter": position.counter,
        "by": position.by,
        "sources": [[name, _source_values(each)] for name, each in position.sources.items()],
        "plan": position.plan and _values(position.plan, _PLAN),
    }


def _position_of(values: Values) -> Position:
    return Position(
        epoch=values["epoch"],
        step=values["step"],
        finished=values["finished"],
        counter=values["counter"],
        by=values["by"],
        sources={name: _source_of(each) for name, each in values["sources"]},
        plan=values["plan"] and StoredPlan(**_fields(values["plan"], _PLAN)),
    )


def _source_values(source: SourcePosition) -> Values:
    records = [[of_pass, _record_values(each)] for of_pass, each in source.records.items()]
    return {**_values(source, _SOURCE), "records": records}


def _source_of(values: Values) -> SourcePosition:
    records = {of_pass: _record_of(each) for of_pass, each in values["records"]}
    return SourcePosition(**_fields(values, _SOURCE), records=records)


def _record_values(record: PassRecord) -> Values:
    point = record.seek_point
    jump = [point.position, point.mark, point.line, point.signature] if point else []
    return {**_values(record, _RECORD), "jump": jump}


def _record_of(values: Values) -> PassRecord:
    point = None
    if values["jump"]:
        position, mark, line, signature = values["jump"]
        point = SeekPoint(position=position, mark=mark, line=line, signature=signature)
    return PassRecord(**_fields(values, _RECORD), seek_point=point)


def _values(owner: Any, names: Mapping[str, str]) -> Values:
    return {stored: getattr(owner, field) for stored, field in names.items()}


def _fields(values: Values, names: Mapping[str, str]) -> Values:
    return {field: values[stored] for stored, field in names.items()}


def packing_values(packing: Packing | None) -> Values | None:
    """Returns what of a `Packing` decides how rows are cut, for a state's settings."""
    if packing is None:
        return None
    return {
        "max_length": packing.max_length,
        "overflow": packing.overflow,
        "columns": packing.columns and sorted(packing.columns),
        "strategy": "Wrapping" if isinstance(packing, Wrapping) else "Packing",
    }


def plan_signature(rules: Rules, shuffles: Mapping[str, int | None]) -> str:
    """Returns all that a plan depends on but the rows and the weights. `shuffles` are those of the sources."""
    shape = {
        "size": rules.shape.size,
        "grain": rules.shape.grain,
        "least": rules.shape.least,
        "drop_last": rules.shape.drop_last,
        "opens_fully": rules.shape.opens_fully,
    }
    bundling = [rules.packing and rules.packing.max_length, rules.max_tokens, rules.max_rows, rules.groups_by_length]
    cost = {"hidden_size": rules.cost.hidden_size}
    return json.dumps([shuffles, rules.mixing.by, rules.mixing.stop, shape, bundling, cost])


def store_items(items: np.ndarray) -> bytes:
    return to_bytes(pa.table({stored: items[field] for stored, field in _ITEM.items()}), "zstd")


def read_items(data: Buffer) -> np.ndarray:
    return _numbers(read_table(data), ITEM, _ITEM)


def store_tally(tally: np.ndarray) -> bytes:
    return to_bytes(pa.table({stored: tally[field] for stored, field in _TALLY.items()}), "zstd")


def read_tally(data: Buffer) -> np.ndarray:
    return _numbers(read_table(data), TALLY, _TALLY)


def with_items(rows: pa.Table, items: np.ndarray) -> pa.Table:
    """Returns the rows with their items in more columns."""
    for stored, field in _ITEM.items():
        rows = rows.append_column(ITEM_FIELD + stored, pa.array(items[field]))
    return rows


def split_off_items(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Undoes `with_items`."""
    rows = table.drop_columns([name for name in table.column_names if name.startswith(ITEM_FIELD)])
    return rows, _numbers(table, ITEM, {ITEM_FIELD + stored: field for stored, field in _ITEM.items()})


def _numbers(table: pa.Table, kind: np.dtype, names: Mapping[str, str]) -> np.ndarray:
    records = np.zeros(table.num_rows, kind)
    if not table.num_rows:
        return records
    for stored, field in names.items():
        if stored not in table.column_names:
            raise InputError(f"The stream's state lacks its field {stored!r}. {_START_OVER}")
        records[field] = table[stored].to_numpy()
    return records


def read_table(data: Buffer) -> pa.Table:
    """Reads stored Arrow, which is not trusted."""
    try:
        return canonical(objects.read_stream(bytes(data))) if len(data) else EMPTY
    except objects.PickleRefusedError as error:
        raise InputError(f"The stream's state holds a column that would have to be unpickled. {_START_OVER}") from error
    except (pa.ArrowException, KeyError) as error:
        raise InputError(_DAMAGED) from error


def own_part(by_rank: Sequence[Buffer], meeting: Meeting) -> pa.Table:
    """Returns this rank's share of rows that were stored by rank. With as many ranks, it is what this one held."""
    return join.concat([read_table(each) for each in by_rank[meeting.rank :: meeting.world]])


def _without_bytes(value: Any, parts: list[Buffer]) -> Any:
    """Returns the value with its bytes moved to the end of `parts`."""
    if isinstance(value, Buffer):
        parts.append(value)
        return {"bytes": len(value)}
    if isinstance(value, Mapping):
        return {name: _without_bytes(value[name], parts) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [_without_bytes(each, parts) for each in value]
    return value


def _with_bytes(value: Any, read: Callable[[int], bytes]) -> Any:
    if isinstance(value, Mapping) and "bytes" in value:
        return read(value["bytes"])
    if isinstance(value, Mapping):
        return {name: _with_bytes(value[name], read) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [_with_bytes(each, read) for each in value]
    return value


def _checked(state: Any) -> tuple[Values, np.ndarray]:
    """Returns the plain values and the bytes of a state that is whole."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise InputError("This is not a raysplit stream's state: it has no version. Pass what state_dict() returned.")
    version = state["version"]
    if version > VERSION:
        raise InputError(
            f"The state has format version {version}, and this raysplit reads up to {VERSION}. Upgrade raysplit."
        )
    try:
        header = {name: state[name] for name in stream_state.HEADERS.get(version, _HEADER)}
        data = state["data"].cpu().contiguous()
        is_whole = state["checksum"] == _checksum(header, data)
    except (KeyError, AttributeError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise InputError(_DAMAGED)
    return header, data.numpy()


def _checksum(header: Values, data: torch.Tensor) -> str:
    digest = xxhash.xxh3_64(json.dumps(header, sort_keys=True).encode())
    digest.update(data.numpy())
    return digest.hexdigest()
