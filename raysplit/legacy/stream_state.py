"""Stream state versions 1 to 4, as the values of today's.

Up to version 3, some rows had other keys, which `row_keys.py` makes.

Versions 1 and 2 recorded a row in the ledger as soon as it was read, if it was transformed, packed or mixed, and held
all that had been made of it. Today only opaque transforms do that, so those rows become their kind, and come first.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raysplit.arrow.columns import ITEM_FIELD
from raysplit.arrow.units import to_bytes
from raysplit.legacy.row_keys import BY_TEXT, OF_VERSION_1
from raysplit.plan.items import CONTINUED, ROW, STARTS_BLOCK, UNTRACED

HEADERS = {
    1: ("version", "epoch", "step", "finished", "settings", "tally", "sizes"),
    2: ("version", "epoch", "step", "finished", "settings", "updates_before", "sources", "pools", "carries"),
    3: ("version", "epoch", "step", "finished", "settings", "counter", "by", "sources", "plan"),
}
OF_VERSION_4 = "of version 4: "  # before the hash of steps whose dropped rows are recorded as trained ones are
_UNCHANGED = ("first_read", "id_column", "reading", "goal", "taken", "served", "weight")
_SOURCE_DEFAULTS = {
    **dict.fromkeys(("id_column", "first_read", "rows", "kept_from")),
    **{"reading": 0, "pieces": b"", "bad": (), "goal": -1, "taken": -1, "served": 0, "weight": 0},
}
_STARTS = "__raysplit_starts"
_FIRST = "__raysplit_first"
_PASS = "__raysplit_pass"
_BOOKKEEPING = (_STARTS, _FIRST, _PASS, "__raysplit_source", "__raysplit_key")


class OldState(NamedTuple):
    version: int
    header: dict[str, Any]
    settings: dict[str, Any]
    read: Callable[[int], bytes]  # gives the next so many bytes of its tensor


def upgraded(
    old: OldState, has_transform: bool, with_bytes: Callable[..., Any], read_table: Callable[[bytes], pa.Table]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values and the settings as today's version has them, for a stream that `has_transform` or not."""
    values = with_bytes(old.header, old.read) if old.version >= 3 else _as_version_3(*old, read_table)
    if old.version == 4:
        return values | {"sources": [[name, _as_version_5(own)] for name, own in values["sources"]]}, old.settings
    sources = [[name, _as_version_5(_as_version_4(own))] for name, own in values["sources"]]
    # SFT's rows that came with their tokens had no transform, and now have one. Without one the ledger holds only
    # trained rows, so adding it is safe.
    transform = old.settings["transform"] or has_transform
    settings = {**old.settings, "transform": transform, "steps_multiple_of": None, "exclude": {}}
    return {"by": None, **values, "sources": sources}, settings


def _as_version_5(source: dict[str, Any]) -> dict[str, Any]:
    """A point to seek to now holds only under the steps that it was found under."""
    steps = source["ray_steps"]
    if steps not in ("", "not followed"):
        for _, record in source["records"]:
            record["jump"] = record["jump"] and [*record["jump"][:3], f"{record['jump'][3]} {steps}"]
        steps = OF_VERSION_4 + steps
    return source | {"ray_steps": steps, "filters": [], "files": None, "content": None, "is_tied": False}


def _as_version_4(old: dict[str, Any]) -> dict[str, Any]:
    source: dict[str, Any] = _SOURCE_DEFAULTS | old
    records = [[of_pass, _record_of_today(each, source["id_column"])] for of_pass, each in old["records"]]
    return {**source, "records": records, "key_kind": BY_TEXT if records else "", "ray_steps": "not followed"}


def _record_of_today(old: dict[str, Any], id_column: str | None) -> dict[str, Any]:
    rows = old.get("rows")
    keys = old["keys"]
    if rows is None:
        rows = len(BitMap64.deserialize(keys)) if id_column and keys else len(keys) // 8
    kind = OF_VERSION_1 if old["version_1_keys"] else ""
    return {"shelved": (), "jump": (), **old, "rows": rows, "key_kind": kind}


def _as_version_3(
    version: int,
    header: dict[str, Any],
    settings: dict[str, Any],
    read: Callable[[int], bytes],
    read_table: Callable[[bytes], pa.Table],
) -> dict[str, Any]:
    """Returns the values as version 3 has them. `read` gives the next so many bytes of the state's tensor."""
    header = _from_version_1(header) if version == 1 else header
    keys = itertools.count(0, 1 << 32)
    sources = []

    def tables(sizes: list[int]) -> list[pa.Table]:
        return [table for size in sizes if (table := read_table(read(size))).num_rows]

    for old in header["sources"]:
        own = {name: old[name] for name in _UNCHANGED if name in old}
        own |= {} if old["name"] else {"reading": header["epoch"], "id_column": settings["id_column"]}
        record = read(old["record"])
        held = tables(old["held"])
        rows = tables(old["rows"])
        rows += [] if old["name"] else tables([*header["pools"], *header["carries"]])
        ledger = {"keys": record, "done": None, "version_1_keys": old["version_1_keys"]}
        own["records"] = [[own["reading"], ledger]] if record else []
        own["held"] = [to_bytes(table.drop_columns(_STARTS)) for table in held]
        own["loose"] = [to_bytes(_as_loose(table, own["reading"], next(keys))) for table in rows]
        sources.append([old["name"], own])
    place = {name: header[name] for name in ("epoch", "step", "finished")}
    # Whether the shares counted rows or tokens was not stored, so they start anew. A trainer sets its own counter.
    return {**place, "counter": header["updates_before"] + header["step"], "sources": sources, "plan": None}


def _as_loose(table: pa.Table, of_pass: int, first_key: int) -> pa.Table:
    def column(name: str, default: Any) -> np.ndarray:
        return table[name].to_numpy() if name in table.column_names else np.full(len(table), default)

    fields = {
        **dict.fromkeys(("source", "reach", "row", "offset", "length", "total", "cut"), np.zeros(len(table), np.int64)),
        "pass": column(_PASS, of_pass),
        "place": (np.arange(len(table)) - len(table)) * ROW,
        "key": first_key + np.arange(len(table)),
        "flags": UNTRACED | CONTINUED * ~column(_FIRST, True) | STARTS_BLOCK * column(_STARTS, True),
    }
    table = table.drop_columns([name for name in _BOOKKEEPING if name in table.column_names])
    for name, values in fields.items():
        table = table.append_column(ITEM_FIELD + name, pa.array(values))
    return table


def waiting_for(call: int, methods: Sequence[str]) -> int:
    """Returns the call, among those with these methods, that a held row waits for. Older states knew one fewer."""
    is_before_the_last = call == len(methods) - 2
    return call + 1 if methods[-1] == "spread" and is_before_the_last else call


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    record, *parts = header["sizes"]
    source = {"name": "", "record": record}
    source |= {"first_read": 0, "version_1_keys": bool(record), "held": [], "rows": []}
    return {**header, "updates_before": 0, "sources": [source], "pools": parts, "carries": []}
