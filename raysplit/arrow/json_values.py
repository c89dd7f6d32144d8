"""An Arrow type for values from JSON that no plain type holds unchanged, such as dicts that differ in their keys.

It stores their JSON text, so it can be written to Parquet. Whatever reads a row or a batch gets Python values.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

NAME = "raysplit.json"


class JsonScalar(pa.ExtensionScalar):
    def as_py(self, **_: Any) -> Any:
        return None if self.value is None else json.loads(self.value.as_py())


class JsonArray(pa.ExtensionArray):
    def to_numpy(self, zero_copy_only: bool = False, writable: bool = False) -> np.ndarray:
        return np.fromiter(self.to_pylist(), object, len(self))


class JsonType(pa.ExtensionType):
    def __init__(self) -> None:
        super().__init__(pa.large_string(), NAME)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "JsonType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return JsonScalar

    def __arrow_ext_class__(self) -> type:
        return JsonArray

    def __hash__(self) -> int:
        return hash(NAME)

    def to_pandas_dtype(self) -> Any:
        from ray.data.extensions import PythonObjectDtype

        return PythonObjectDtype()


TYPE = JsonType()
with contextlib.suppress(pa.ArrowKeyError):  # the module has been loaded again
    pa.register_extension_type(TYPE)


def from_values(values: Sequence[Any]) -> pa.Array:
    """Raises a `TypeError` for a value that JSON lacks."""
    texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    return TYPE.wrap_array(pa.array(texts, TYPE.storage_type))
