"""Columns that `datasets` stores encoded, such as images, audio and JSON. They are decoded as rows become Python."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import datasets
import pyarrow as pa
from datasets.features.features import decode_nested_example, encode_nested_example, require_decoding

from raysplit.core import columns, convert
from raysplit.core.convert import Row
from raysplit.core.errors import InputError


@dataclass(frozen=True)
class Decoder:
    features: Mapping[str, Any] = field(default_factory=dict)  # by column; only those that need decoding

    @staticmethod
    def of_schema(schema: pa.Schema) -> "Decoder":
        """`datasets` describes its columns in the schema's metadata. Steps in Ray Data may have changed them since."""
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        described = datasets.Features.from_dict(info.get("features") or {})
        found = {each.name: _feature(each.type, described.get(each.name)) for each in schema}
        return Decoder({name: feature for name, feature in found.items() if feature is not None})

    def casting(self, name: str, feature: Any) -> "Decoder":
        return Decoder({**self.features, name: feature})

    def rows(self, table: pa.Table) -> list[Row]:
        rows = convert.to_rows(table)
        for name in self.features.keys() & table.column_names:
            for row in rows:
                row[name] = decode(name, self.features[name], row[name])
        return rows


def _feature(kind: pa.DataType, described: Any) -> Any:
    """What decodes values of this type, or None. Structs name only the fields that need it."""
    if isinstance(kind, pa.JsonType):
        return described if isinstance(described, datasets.Json) else datasets.Json()
    if isinstance(described, datasets.Json):
        return described if pa.types.is_large_string(kind) else None
    if pa.types.is_struct(kind) and sorted(kind.names) == ["bytes", "path"] and not isinstance(described, dict):
        return described if require_decoding(described) else None
    if columns.is_list(kind):
        item = _feature(kind.value_type, getattr(described, "feature", None))
        return None if item is None else [item]
    if pa.types.is_struct(kind):
        inner = described if isinstance(described, dict) else {}
        fields = {each.name: _feature(each.type, inner.get(each.name)) for each in kind}
        return {name: feature for name, feature in fields.items() if feature is not None} or None
    return None


def decode(name: str, feature: Any, value: Any) -> Any:
    try:
        return _decode(feature, value)
    except (OSError, ImportError, ValueError, RuntimeError) as error:
        raise InputError(f"A value in column {name!r} cannot be decoded: {error}") from error


def _decode(feature: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(feature, dict):
        return {key: _decode(feature[key], item) if key in feature else item for key, item in value.items()}
    if isinstance(feature, list | datasets.List | datasets.LargeList):
        return [_decode(feature[0] if isinstance(feature, list) else feature.feature, item) for item in value]
    if isinstance(feature, datasets.Json) and isinstance(value, str):
        return json.loads(value) if feature.decode else value
    is_file = isinstance(value, dict) and value.keys() == {"bytes", "path"}
    return decode_nested_example(feature, value if is_file else encode_nested_example(feature, value, level=1))
