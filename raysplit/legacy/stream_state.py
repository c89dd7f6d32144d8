"""Stream state versions 1 to 3, as the values of today's.

Up to version 3, some rows had other keys, which `row_keys.py` makes.

Versions 1 and 2 recorded a row in the ledger as soon as it was read, if it was transformed, packed or mixed, and held
all that had been made of it. Today only opaque transforms do that, so those rows become their kind, and come first.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import ITEM_FIELD
from raysplit.arrow.units import to_bytes
from raysplit.plan.items import CONTINUED, LOOSE, ROW, STARTS_BLOCK

HEADERS = {
    1: ("version", "epoch", "step", "finished", "settings", "tally", "sizes"),
    2: ("version", "epoch", "step", "finished", "settings", "updates_before", "sources", "pools", "carries"),
    3: ("version", "epoch", "step", "finished", "settings", "counter", "by", "sources", "plan"),
}
_UNCHANGED = ("first_read", "id_column", "reading", "goal", "taken", "served", "weight", "rows_used", "units_made")
_STARTS, _FIRST, _PASS = "__raysplit_starts", "__raysplit_first", "__raysplit_pass"
_BOOKKEEPING = (_STARTS, _FIRST, _PASS, "__raysplit_source", "__raysplit_key")


def from_version_3(
    values: dict[str, Any], stored_settings: dict[str, Any], settings: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values and the stored settings, given today's `settings`.

    SFT's rows that came with their tokens had no transform, and now have one. Without one the ledger holds only
    trained rows, so adding it is safe.
    """
    sources = [[name, {**own, "keys_by_text": bool(own["records"])}] for name, own in values["sources"]]
    has_transform = stored_settings["transform"] or settings["transform"]
    return {**values, "sources": sources}, {**stored_settings, "transform": has_transform}


def upgraded(
    version: int,
    header: dict[str, Any],
    settings: dict[str, Any],
    read: Callable[[int], bytes],
    read_table: Callable[[bytes], pa.Table],
) -> dict[str, Any]:
    """Returns the values as version 3 has them. `read` gives the next so many bytes of the state's tensor."""
    header, keys, sources = _from_version_1(header) if version == 1 else header, itertools.count(0, 1 << 32), []

    def tables(sizes: list[int]) -> list[pa.Table]:
        return [table for size in sizes if (table := read_table(read(size))).num_rows]

    for old in header["sources"]:
        own = {name: old[name] for name in _UNCHANGED if name in old}
        own |= {} if old["name"] else {"reading": header["epoch"], "id_column": settings["id_column"]}
        record, held, rows = read(old["record"]), tables(old["held"]), tables(old["rows"])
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
        "pass": column(_PASS, of_pass),
        "place": (np.arange(len(table)) - len(table)) * ROW,
        "key": first_key + np.arange(len(table)),
        "flags": LOOSE | CONTINUED * ~column(_FIRST, True) | STARTS_BLOCK * column(_STARTS, True),
    }
    table = table.drop_columns([name for name in _BOOKKEEPING if name in table.column_names])
    for name, values in fields.items():
        table = table.append_column(ITEM_FIELD + name, pa.array(values))
    return table


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    (record, *parts), (rows, units) = header["sizes"], header["tally"]
    source = {"name": "", "rows_used": rows, "units_made": units, "record": record}
    source |= {"first_read": 0, "version_1_keys": bool(record), "held": [], "rows": []}
    return {**header, "updates_before": 0, "sources": [source], "pools": parts, "carries": []}
