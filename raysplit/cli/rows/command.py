"""`raysplit rows`: which rows a run trained when, and why it left others out."""

import argparse
import itertools
import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns
from raysplit.cli import tables
from raysplit.cli.rows import spikes
from raysplit.cli.rows.finding import lines_at_place
from raysplit.cli.rows.plot import plot
from raysplit.cli.rows.texts import add_texts
from raysplit.errors import InputError
from raysplit.record.folder import TRAINED_LINES, Lines, joined, open_record, with_line_numbers
from raysplit.record.notes import BAD, about_a_row
from raysplit.safe_text import escaped

_WORST = 5  # unless another number is asked for
_BAD_LISTED = 20
_SHOWN = 2000  # characters of a row

Found = list[dict[str, Any]]  # lines of the record


def run(flags: argparse.Namespace) -> int:
    if flags.worst is not None and flags.worst < 1:
        raise InputError(f"--worst takes a number from 1, not {flags.worst}.")
    asks = bool(flags.update or flags.find or flags.worst)
    if flags.json and not asks:
        raise InputError("Say which rows to print, with --update, --find or --worst.")
    trained, left_out = open_record(flags.output_dir)
    among = _updates_asked(flags.update, trained.last_update()) if flags.update else None
    lines = _lines_of(trained, among).to_pylist() if among and not (flags.worst or flags.find) else []
    for place in flags.find:
        of_updates = (spikes.of_updates(table, among) for table in trained.tables(updates=among))
        lines += lines_at_place(place, itertools.chain(of_updates, left_out.tables()))
    if flags.worst or flags.plot or not asks:
        worst = _worst_lines(trained, among, flags, shows=not flags.json and bool(flags.worst or not asks))
        if flags.worst:
            lines += worst
    add_texts(lines, flags.output_dir)
    if flags.json:
        print(json.dumps(list(map(_for_json, lines)), indent=1))
    elif asks:
        _show_lines(lines)
    else:
        _show_summary(trained, left_out)
    return 0


def _updates_asked(ranges: list[str], last: int) -> list[range]:
    asked = []
    for words in (words for each in ranges for words in each.split(",")):
        found = re.fullmatch(r"(\d+)(?:-(\d+))?", words)
        if not found or not 1 <= (start := int(found[1])) <= (stop := int(found[2] or start)):
            raise InputError(f"--update takes a number from 1, or a range such as 10-12, not {words!r}.")
        if stop > last:
            raise InputError(f"The record ends at update {last}, so it has no update {stop}.")
        asked.append(range(start, stop + 1))
    return asked


def _raw_lines_of(trained: Lines, updates: list[range]) -> pa.Table:
    parts = [spikes.of_updates(table, updates) for table in trained.tables(updates=updates)]
    return joined([TRAINED_LINES.empty_table(), *parts])


def _lines_of(trained: Lines, updates: list[range]) -> pa.Table:
    return with_line_numbers(_raw_lines_of(trained, updates))


def _worst_lines(trained: Lines, among: list[range] | None, flags: argparse.Namespace, shows: bool) -> Found:
    kind = spikes.kind_for(trained)
    found = spikes.find(trained, kind, flags.worst or _WORST, among)
    if found is None:
        return []
    if flags.plot:
        plot(found, kind, flags.plot)
    worst = found.worst.to_pylist()
    if not worst:
        return []
    lines = _raw_lines_of(trained, [range(each["update"], each["update"] + 1) for each in worst])
    firsts = np.searchsorted(lines["update"].to_numpy(), found.worst["update"].to_numpy())
    starts = found.worst["start"].to_numpy()
    sizes = found.worst["stop"].to_numpy() - starts
    own = with_line_numbers(lines.take(columns.ranges(firsts + starts, sizes))).to_pylist()
    if shows:
        first_lines = [own[index] for index in columns.offsets_of(sizes)[:-1]]
        (_show_rows if kind is spikes.ROWS else _show_batches)(worst, first_lines)
    return own


def _for_json(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    losses = {name: line.get(name) for name in ("loss", "row_loss")}
    return line | {name: loss if loss is None or math.isfinite(loss) else str(loss) for name, loss in losses.items()}


def _name(line: dict[str, Any]) -> str:
    name = line["place"] or (f"id {line['id']}" if line["id"] is not None else f"key {line['key'] or 'unknown'}")
    return f"{name} of {line['source']}" if line["source"] and not line["place"] else name


def _show_lines(lines: Found) -> None:
    for line in lines:
        if line["update"] is None:
            head = f"Not trained in epoch {line['epoch']} ({line['kind']}). {about_a_row(_name(line), line['reason'])}"
        else:
            loss = "no loss" if line["loss"] is None else f"loss {line['loss']:.4g}"
            if line["row_loss"] is not None:
                loss = f"loss {line['row_loss']:.4g} in a batch with {loss}"
            head = f"update {line['update']}, rank {line['rank']}, {loss}: {_name(line)}, {line['tokens']:,} tokens"
        text = line["text"] or ""
        more = f" [and {len(text) - _SHOWN:,} more characters]" * (len(text) > _SHOWN)
        body = "\n".join(filter(None, (line["note"], text[:_SHOWN] + more)))
        print(escaped(f"{head}\n{body}".replace("\n", "\n    ")))


def _show_rows(worst: Found, lines: Found) -> None:
    rows = [
        [str(each["update"]), escaped(_name(line)), f"{each['loss']:.4g}", f"{each['running']:.4g}"]
        for each, line in zip(worst, lines, strict=True)
    ]
    tables.show(["worst rows: update", "row", "its loss", "its source's running loss"], rows)


def _show_batches(worst: Found, first_lines: Found) -> None:
    rows = [
        [
            str(each["update"]),
            line["rank"],
            f"{each['loss']:.4g}",
            f"{each['running']:.4g}",
            each["stop"] - each["start"],
        ]
        for each, line in zip(worst, first_lines, strict=True)
    ]
    tables.show(["worst batches: update", "rank", "loss", "running loss", "rows"], rows)


def _show_summary(trained: Lines, left_out: Lines) -> None:
    lines = 0
    updates = 0
    last = 0
    for part in filter(len, trained.tables(["update"])):
        numbers = part["update"].to_numpy()
        lines += len(part)
        updates += int(np.count_nonzero(np.diff(numbers, prepend=last)))
        last = numbers[-1]
    print(f"The record has {lines:,} lines in {updates:,} updates.")
    kinds = Counter[str]()
    bad: Found = []
    for part in left_out.tables():
        kinds.update({each["values"]: each["counts"] for each in pc.value_counts(part["kind"]).to_pylist()})
        bad += with_line_numbers(part.filter(pc.field("kind") == BAD)[: _BAD_LISTED - len(bad)]).to_pylist()
    for kind, count in kinds.items():
        print(f"Rows that were left out as {kind!r}, over all epochs: {count:,}.")
    for said in dict.fromkeys(about_a_row(_name(line), line["reason"]) for line in bad):
        tables.say(said)
    print("To see rows, pass --update N, --find FILE:LINE or --worst K.")
