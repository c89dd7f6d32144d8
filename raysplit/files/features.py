"""Tables as Python rows. What `datasets` stores encoded, such as images, audio and JSON, is decoded on the way."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.convert import Row, is_special
from raysplit.errors import InputError
from raysplit.files import partitions
from raysplit.files.rows import records_of
from raysplit.health.logs import warn_once

CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_MAY_BE_PADDED = {*CHAT_COLUMNS, "contents", "tools", "functions", "toolConfig", "chat_template_kwargs"}


@dataclass(frozen=True)
class Decoder:
    features: Mapping[str, Any] = field(default_factory=dict)  # by column; only those that need decoding
    numbers_as_text: bool = False  # in JSON files, so that a template gets 1.50 as it was typed

    @staticmethod
    def of_schema(schema: pa.Schema) -> "Decoder":
        """`datasets` describes its columns in the schema's metadata. Steps in Ray Data may have changed them since."""
        described = described_features(schema) or {}
        found = {each.name: _feature(each.type, described.get(each.name)) for each in schema}
        return Decoder({name: feature for name, feature in found.items() if feature is not None})

    def casting(self, name: str, feature: Any) -> "Decoder":
        return replace(self, features={**self.features, name: feature})

    def rows(self, table: pa.Table) -> list[Row]:
        records = records_of(table, self.numbers_as_text)
        own = columns.visible(partitions.added_to(table) if None in records else table)
        rows = convert.to_rows(own) if None in records else []
        if rows:
            for name in _MAY_BE_PADDED.intersection(own.column_names):
                if _has_nulls(columns.whole(own[name])):
                    for row in rows:
                        row[name] = _unpadded(own.schema.field(name).type, row[name])
        if any(record is not None for record in records):
            rows = [rows[index] if record is None else record for index, record in enumerate(records)]
        for name, feature in self.features.items():
            for row in rows:
                if name in row:
                    row[name] = decode(name, feature, row[name])
        return rows


def described_features(schema: pa.Schema) -> Any:
    """The `datasets.Features` in the schema's metadata, of the columns that it still has. None if there are none."""
    import datasets

    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    described = datasets.Features.from_dict(info.get("features") or {})
    return datasets.Features({name: described[name] for name in schema.names if name in described}) or None


class _Unpadded(dict):
    """Code that reads a key which was only padding still gets None."""

    def __missing__(self, key: str) -> None:
        return None


def _has_nulls(array: pa.Array) -> bool:
    """At any depth."""
    if array.null_count:
        return True
    if pa.types.is_struct(array.type):
        return any(map(_has_nulls, array.flatten()))
    return columns.is_list(array.type) and _has_nulls(array.flatten())


def _unpadded(kind: pa.DataType, value: Any, is_of_a_call: bool = False) -> Any:
    """An Arrow struct gives each dict the keys of all the others, as nulls. A chat template would render those."""
    if value is not None and columns.is_list(kind) and columns.holds(kind, pa.types.is_struct):
        return [_unpadded(kind.value_type, item) for item in value]
    if not isinstance(value, dict) or not pa.types.is_struct(kind) or is_special(kind) or "bytes" in value:
        return value
    if all(item is not None for item in value.values()):
        return {key: _unpadded(kind.field(key).type, item, key == "arguments") for key, item in value.items()}
    if unknown := [each.name for each in kind if each.type == pa.null() and is_of_a_call]:
        raise InputError(
            f"The argument {unknown[0]!r} is null in some tool calls, and Arrow has given it to all the others. Store "
            "the arguments as JSON text, or read the JSON files with raysplit.read_files."
        )
    warn_once(
        "Chats or tools came as Arrow structs, which pad each object with the keys of the others, so null values in "
        "them are dropped. Arrow may also have turned 2 into 2.0. raysplit.read_files reads JSON files as they are."
    )
    present = {key: item for key, item in value.items() if item is not None}
    return _Unpadded(_unpadded(kind, present))


def _feature(kind: pa.DataType, described: Any) -> Any:
    """What decodes values of this type, or None. Structs name only the fields that need it."""
    import datasets
    from datasets.features.features import require_decoding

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
    import datasets
    from datasets.features.features import decode_nested_example, encode_nested_example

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
