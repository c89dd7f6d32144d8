"""What the command line's checkpoints of state version 1 recorded for a row: the hash of its example, as JSON text."""

import json
from typing import Any

import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.convert import Row
from raysplit.files.rows import records_of

_EXTRAS = ("tools", "chat_template_kwargs")


class RecordedExamples:
    """Gives each row's example as that version made it."""

    def __init__(self, layouts: Any, layout: Any) -> None:
        """`layouts` is the command's module of that name, and `layout` is the one that it has chosen for the rows."""
        self._chosen = layout if layout.is_chosen else None
        self._text = layouts.TEXT
        usual = [layouts.Layout(names) for names in (("prompt", "completion"), ("messages",), ("conversations",))]
        self._tried = (*usual, layouts.TEXT, layouts.Layout(("input_ids",)))
        self._look_up = layouts.look_up
        self._has_text = layouts.has_text
        self._as_text = layouts.as_text
        self._with_plain_newlines = layouts.with_plain_newlines

    def __call__(self, table: pa.Table) -> pa.Table:
        in_columns = convert.to_rows(columns.visible(table)) or [{}] * table.num_rows
        forms = zip(in_columns, records_of(table), records_of(table, numbers_as_text=True), strict=True)
        texts = []
        for plain, whole, as_typed in forms:
            layout = self._chosen or next((each for each in self._tried if each.fits(whole or plain)), self._text)
            example = self._example(layout, (as_typed if layout.templates else whole) or plain)
            texts.append(json.dumps(example, ensure_ascii=False, default=str) if example else "")
        return pa.table({"example": pa.array(texts, pa.large_string())})

    def _example(self, layout: Any, record: Row) -> Row | None:
        values = {name: self._look_up(record, name) for name in layout.columns}
        if layout.templates or not any(map(self._has_text, values.values())):
            return self._with_plain_newlines(layout.example(record, as_chat=False))
        if not any(isinstance(value, list) for value in values.values()):
            values = self._with_plain_newlines({name: self._as_text(value, name) for name, value in values.items()})
        extras = (*_EXTRAS, "labels") if "input_ids" in values else _EXTRAS
        return values | {name: record[name] for name in extras if isinstance(record.get(name), list | dict | str)}
