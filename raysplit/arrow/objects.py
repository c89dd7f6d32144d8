"""Columns of Python values that no Arrow type holds exactly: JSON text, with bytes and arrays in blobs beside it.

An Arrow struct would pad each dict with the keys of all the others, and turn 2 into 2.0. Nothing here is pickled,
because these columns go into checkpoints.
"""

import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import tensors

TYPE = pa.struct([("__raysplit_json", pa.large_string()), ("__raysplit_blobs", pa.large_list(pa.large_binary()))])

_TAG = "__raysplit_kind"  # the key that marks an object as standing for something that JSON lacks
_PLAIN = {str, int, float, bool, type(None)}


def from_values(values: Sequence[Any]) -> pa.Array:
    texts = []
    all_blobs = []
    for value in values:
        blobs: list[bytes] = []
        texts.append(None if value is None else json.dumps(_encode(value, blobs), separators=(",", ":")))
        all_blobs.append(blobs)
    arrays = [pa.array(texts, TYPE[0].type), pa.array(all_blobs, TYPE[1].type)]
    return pa.StructArray.from_arrays(arrays, fields=list(TYPE), mask=arrays[0].is_null())


def from_json(texts: Sequence[str]) -> pa.Array:
    no_blobs = pa.LargeListArray.from_arrays(np.zeros(len(texts) + 1, np.int64), pa.array([], pa.large_binary()))
    array = texts if isinstance(texts, pa.Array) else pa.array(texts, TYPE[0].type)
    return pa.StructArray.from_arrays([array, no_blobs], fields=list(TYPE))


def to_values(array: pa.Array) -> list[Any]:
    texts, all_blobs = (field.to_pylist() for field in array.flatten())
    return [load(text, blobs) for text, blobs in zip(texts, all_blobs, strict=True)]


def typed_array(values: Sequence[Any]) -> pa.Array:
    """`pa.array`, which by itself drops the nanoseconds of pandas' times."""
    if any(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0) for value in values):
        return pa.array(sys.modules["pandas"].Series(values))
    return pa.array(values)


def load(text: str | None, blobs: list[bytes]) -> Any:
    if text is None:
        return None
    if not blobs:
        return json.loads(text)
    return json.loads(text, object_hook=lambda found: _decode(found, blobs) if _TAG in found else found)


def _encode(value: Any, blobs: list[bytes]) -> Any:
    def tagged(kind: str, blob: bytes, **details: Any) -> dict[str, Any]:
        blobs.append(blob)
        return {_TAG: kind, "blob": len(blobs) - 1, **details}

    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= _PLAIN else [_encode(item, blobs) for item in value]
    if isinstance(value, Mapping):
        if _TAG not in value and all(isinstance(key, str) for key in value):
            return {key: _encode(item, blobs) for key, item in value.items()}
        return tagged("pairs", b"", pairs=_encode(list(value.items()), blobs))
    if isinstance(value, bytes | bytearray):
        return tagged("bytes", bytes(value))
    if isinstance(value, str | int | float):
        return value
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        info = {key: item for key, item in value.info.items() if isinstance(item, str | bytes | int | float | tuple)}
        palette = value.palette and [value.getpalette(None), value.palette.mode]
        described = {"mode": value.mode, "size": value.size, "format": value.format, "palette": palette}
        return tagged("image", value.tobytes(), **described, info=_encode(info, blobs))
    if (decoders := sys.modules.get("torchcodec.decoders")) and isinstance(value, decoders.AudioDecoder):
        import datasets

        start = value.get_samples_played_in_range(stop_seconds=(value.metadata.begin_stream_seconds or 0) + 0.05)
        feature = {"sampling_rate": start.sample_rate, "num_channels": len(start.data)}
        file = _encode(datasets.Audio().encode_example(value), blobs)
        return {_TAG: "audio", "file": file, "feature": {**feature, "stream_index": value.stream_index}}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if not tensors.can_hold(array):
            return _encode(array.tolist(), blobs)
        kind = "number" if isinstance(value, np.generic) else "torch" if _is_torch(value) else "array"
        return tagged(kind, array.tobytes(), layout=tensors.TensorForm(array.dtype, array.shape).text())
    try:
        table = pa.table({"": typed_array([value])})
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise TypeError(f"it holds a {type(value).__name__}") from error
    file = io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return tagged("arrow", file.getvalue())


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _decode(found: dict[str, Any], blobs: list[bytes]) -> Any:
    kind = found[_TAG]
    if kind == "pairs":
        return {tuple(key) if isinstance(key, list) else key: item for key, item in found["pairs"]}
    if kind == "audio":
        import datasets

        return datasets.Audio(**found["feature"]).decode_example(found["file"])
    blob = blobs[found["blob"]]
    if kind == "bytes":
        return blob
    if kind == "image":
        from PIL import Image

        image = Image.frombytes(found["mode"], tuple(found["size"]), blob)
        if found["palette"]:
            image.putpalette(*found["palette"])
        image.format = found["format"]
        image.info = {key: tuple(item) if isinstance(item, list) else item for key, item in found["info"].items()}
        return image
    if kind == "arrow":
        return read_stream(blob)[0][0].as_py()
    layout = tensors.TensorForm.read(found["layout"])
    array = np.frombuffer(blob, layout.dtype).reshape(layout.shape).copy()
    if kind == "torch":
        import torch

        return torch.from_numpy(array)
    return array[()] if kind == "number" else array


class PickleRefusedError(ValueError):
    pass


def read_stream(data: bytes) -> pa.Table:
    """A stored Arrow stream. Some extension types unpickle as they are read, so the schema is searched first."""
    start = 8 if data[:4] == b"\xff" * 4 else 4
    schema = data[: start + int.from_bytes(data[start - 4 : start], "little")]
    if b"ray.data.arrow_" in schema or b"arrow.py_extension_type" in schema:
        raise PickleRefusedError("it holds a column that would have to be unpickled")
    return pa.ipc.open_stream(data).read_all()
