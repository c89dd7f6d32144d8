"""A stream's stored state: plain values and byte tensors, so that it loads without pickle."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from raysplit.core.errors import InputError
from raysplit.core.units import Units

VERSION = 1

_START_OVER = "Resume from an earlier checkpoint, or start without one."


@dataclass(frozen=True)
class Position:
    """A place in the stream, the same on every rank."""

    epoch: int = 0
    step: int = 0
    finished: bool = False  # the epoch's last batch has been yielded
    record: bytes = b""  # the ledger
    pools: Sequence[bytes] = ()  # by rank: units made from recorded rows, and not yet yielded
    carries: Sequence[bytes] = ()  # by rank: packs that were still being filled
    tally: tuple[int, float] = (0, 0.0)

    def share(self, rank: int, world: int) -> tuple[Units, Units]:
        """This rank's part of the stored units. With an unchanged world size, it is what the rank held."""
        pool, carry = (Units.concat(list(map(_read, parts[rank::world]))) for parts in (self.pools, self.carries))
        return pool, carry


def encode(position: Position, settings: dict[str, Any]) -> dict[str, Any]:
    header = {
        "version": VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "tally": list(position.tally),
        "settings": settings,
        "sizes": [len(part) for part in (position.record, *position.pools, *position.carries)],
    }
    data = bytearray().join([position.record, *position.pools, *position.carries])
    # One spare byte: some checkpoint formats cannot store an empty tensor.
    tensor = torch.from_numpy(np.frombuffer(data + b"\0", np.uint8))
    return {**header, "data": tensor, "checksum": _checksum(header, tensor)}


def decode(state: Any, settings: dict[str, Any]) -> Position:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise InputError("This is not a raysplit stream's state: it has no version. Pass what state_dict() returned.")
    if state["version"] > VERSION:
        raise InputError(
            f"The state has format version {state['version']}, and this raysplit reads up to {VERSION}. "
            "Upgrade raysplit."
        )
    try:
        header = {name: state[name] for name in ("version", "epoch", "step", "finished", "tally", "settings", "sizes")}
        data = state["data"].cpu()
        whole = state["checksum"] == _checksum(header, data)
    except (KeyError, AttributeError, TypeError, ValueError):
        whole = False
    if not whole:
        raise InputError(f"The stream's state is truncated or damaged. {_START_OVER}")
    if header["step"] and not header["finished"]:  # between epochs nothing depends on the settings
        for name, value in settings.items():
            if header["settings"][name] != value:
                raise InputError(
                    f"The state was saved in mid-epoch with {name}: {header['settings'][name]!r}, and now it is "
                    f"{value!r}, so rows would be lost or repeated. Change it back, or resume from the end of an epoch."
                )
    record, *parts = (part.tobytes() for part in np.split(data.numpy(), np.cumsum(header["sizes"]))[:-1])
    pools, carries = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return Position(header["epoch"], header["step"], header["finished"], record, pools, carries, tuple(header["tally"]))


def _checksum(header: dict[str, Any], data: torch.Tensor) -> str:
    digest = xxhash.xxh3_64(json.dumps(header, sort_keys=True).encode())
    digest.update(data.contiguous().numpy())
    return digest.hexdigest()


def _read(data: bytes) -> Units:
    """Ray's extension types may unpickle their metadata or their values, so stored units must hold none."""
    if b"ray.data.arrow_" in data[: _schema_size(data)] or b"arrow.py_extension_type" in data[: _schema_size(data)]:
        raise InputError(f"The stream's state holds a column that would have to be unpickled. {_START_OVER}")
    try:
        return Units.from_bytes(data)
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"The stream's state is truncated or damaged. {_START_OVER}") from error


def _schema_size(data: bytes) -> int:
    return 8 + int.from_bytes(data[4:8], "little")
