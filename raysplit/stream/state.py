"""A stream's stored state: plain values and one byte tensor, so that it loads without pickle.

The tensor holds the parts that the header lists, end to end. The header gives each as its size in bytes.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash

from raysplit.core.errors import InputError
from raysplit.core.ledger import Buffer
from raysplit.core.objects import PickleRefusedError
from raysplit.core.units import Units

VERSION = 2

_START_OVER = "Resume from an earlier checkpoint, or start without one."
_DAMAGED = f"The stream's state is truncated or damaged. {_START_OVER}"
_HEADERS = {
    1: ("version", "epoch", "step", "finished", "settings", "tally", "sizes"),
    2: ("version", "epoch", "step", "finished", "settings", "updates_before", "sources", "pools", "carries"),
}
_SOURCE_VALUES = ("version_1_keys", "first_read", "id_column", "reading", "goal", "taken", "served", "weight")


class Usage(NamedTuple):
    """Over all ranks and epochs. Their ratio says how many units the rows still unread will make."""

    rows: int = 0  # of the source
    units: float = 0.0  # made of those rows


@dataclass(frozen=True)
class SourcePosition:
    record: Buffer = b""  # the ledger of the pass that is being read
    version_1_keys: bool = False  # the ledger began in state version 1, which knew some rows by other keys
    held: Sequence[Buffer] = ()  # by rank: rows that the transform was holding back
    usage: Usage = Usage()
    first_read: int | None = None  # how often Ray had read the data set before its first pass; None if not known yet
    # In a mix:
    id_column: str | None = None
    rows: Sequence[Buffer] = ()  # by rank: made from recorded rows, and not yet yielded
    reading: int = 0  # the pass that is being read, from 0
    goal: int = -1  # the pass whose end matters to the end of this epoch; -1 if that has not been set
    taken: int = -1  # the latest pass that rows have been taken from
    served: int = 0  # rows or tokens, since the weights last changed
    weight: int = 0  # in parts of `mixing.WHOLE`


@dataclass(frozen=True)
class Position:
    """A place in the stream, the same on every rank."""

    epoch: int = 0
    step: int = 0
    finished: bool = False  # the epoch's last batch has been yielded
    sources: Mapping[str, SourcePosition] = field(default_factory=dict)  # a stream that is no mix has one, named ""
    pools: Sequence[Buffer] = ()  # by rank: units made from recorded rows, and not yet yielded
    carries: Sequence[Buffer] = ()  # by rank: packs that were still being filled
    updates_before: int = 0  # in earlier epochs; a mix's stages count from there

    def only_source(self) -> SourcePosition:
        if self.sources.keys() - {""}:
            raise InputError(
                f"The state is that of a mix of {list(self.sources)}. To go on with one of them, use a mix of that one."
            )
        return self.sources.get("", SourcePosition())

    def next_epoch(self, accumulation: int) -> "Position":
        """Of a position that is `finished`."""
        updates = self.updates_before + -(-self.step // accumulation)
        return Position(self.epoch + 1, sources=self.sources, updates_before=updates)


def share_of(parts: Sequence[Buffer], rank: int, world: int) -> Units:
    """This rank's part of stored units. With an unchanged world size, it is what the rank held."""
    try:
        return Units.concat([Units.from_bytes(bytes(part), stored=True) for part in parts[rank::world]])
    except PickleRefusedError as error:
        raise InputError(f"The stream's state holds a column that would have to be unpickled. {_START_OVER}") from error
    except (pa.ArrowException, KeyError) as error:
        raise InputError(_DAMAGED) from error


def encode(position: Position, settings: dict[str, Any]) -> dict[str, Any]:
    parts: list[Buffer] = []

    def stored(part: Buffer) -> int:
        parts.append(part)
        return len(part)

    def source(name: str, each: SourcePosition) -> dict[str, Any]:
        return {
            "name": name,
            "rows_used": each.usage.rows,
            "units_made": each.usage.units,
            **{key: getattr(each, key) for key in _SOURCE_VALUES},
            "record": stored(each.record),
            "held": list(map(stored, each.held)),
            "rows": list(map(stored, each.rows)),
        }

    header = {
        "version": VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "settings": settings,
        "updates_before": position.updates_before,
        "sources": [source(name, each) for name, each in position.sources.items()],
        "pools": list(map(stored, position.pools)),
        "carries": list(map(stored, position.carries)),
    }
    # One spare byte: some checkpoint formats cannot store an empty tensor.
    tensor = torch.from_numpy(np.frombuffer(bytearray().join([*parts, b"\0"]), np.uint8))
    return {**header, "data": tensor, "checksum": _checksum(header, tensor)}


def decode(state: Any, settings: dict[str, Any]) -> Position:
    header, data = _checked(state)
    if header["version"] == 1:
        header = _from_version_1(header)
    # Between epochs nothing depends on the settings, but for a mix, whose sources may be in mid-pass.
    if (header["step"] and not header["finished"]) or any(each["name"] for each in header["sources"]):
        or_wait = "" if any(each["name"] for each in header["sources"]) else ", or resume from the end of an epoch"
        for name, value in settings.items():
            if header["settings"][name] != value:
                raise InputError(
                    f"The state was saved in mid-epoch with {name}: {header['settings'][name]!r}, and now it is "
                    f"{value!r}, so rows would be lost or repeated. Change it back{or_wait}."
                )

    def read(size: int) -> Buffer:
        nonlocal data
        part, data = data[:size], data[size:]
        return part.tobytes()

    def source(each: dict[str, Any]) -> SourcePosition:
        return SourcePosition(
            usage=Usage(each["rows_used"], each["units_made"]),
            **{key: each[key] for key in _SOURCE_VALUES if key in each},
            record=read(each["record"]),
            held=list(map(read, each["held"])),
            rows=list(map(read, each["rows"])),
        )

    return Position(
        epoch=header["epoch"],
        step=header["step"],
        finished=header["finished"],
        updates_before=header["updates_before"],
        sources={each["name"]: source(each) for each in header["sources"]},
        pools=list(map(read, header["pools"])),
        carries=list(map(read, header["carries"])),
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


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    (record, *parts), (rows, units) = header["sizes"], header["tally"]
    source = {"name": "", "rows_used": rows, "units_made": units, "record": record}
    source |= {"first_read": 0, "version_1_keys": bool(record), "held": [], "rows": []}
    units = {"pools": parts[: len(parts) // 2], "carries": parts[len(parts) // 2 :]}
    return {**header, "updates_before": 0, "sources": [source], **units}


def _checksum(header: dict[str, Any], data: torch.Tensor) -> str:
    digest = xxhash.xxh3_64(json.dumps(header, sort_keys=True).encode())
    digest.update(data.contiguous().numpy())
    return digest.hexdigest()
