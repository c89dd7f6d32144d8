"""What the command line's checkpoints of state version 1 recorded for a row: the hash of its example, as JSON text."""

import json

import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.convert import Row
from raysplit.cli.data.layout import TEXT, Layout, as_text, has_text, look_up, with_plain_newlines
from raysplit.files.rows import records_of

_TRIED = (
    Layout(("prompt", "completion")),
    Layout(("messages",)),
    Layout(("conversations",)),
    TEXT,
    Layout(("input_ids",)),
)


def as_recorded(chosen: Layout | None, table: pa.Table) -> pa.Table:
    own = convert.to_rows(columns.visible(table)) or [{}] * table.num_rows
    texts = []
    for plain, whole, as_typed in zip(own, records_of(table), records_of(table, numbers_as_text=True), strict=True):
        layout = chosen or next((each for each in _TRIED if each.fits(whole or plain)), TEXT)
        example = _example(layout, (as_typed if layout.templates else whole) or plain)
        texts.append(json.dumps(example, ensure_ascii=False, default=str) if example else "")
    return pa.table({"example": pa.array(texts, pa.large_string())})


def _example(layout: Layout, record: Row) -> Row | None:
    values = {name: look_up(record, name) for name in layout.columns}
    if layout.templates or not any(map(has_text, values.values())):
        return with_plain_newlines(layout.example(record, as_chat=False))
    if not any(isinstance(value, list) for value in values.values()):
        values = with_plain_newlines({name: as_text(value, name) for name, value in values.items()})
    extras = ("tools", "chat_template_kwargs", "labels")[: 3 if "input_ids" in values else 2]
    return values | {name: record[name] for name in extras if isinstance(record.get(name), list | dict | str)}
