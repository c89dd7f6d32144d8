"""`raysplit rows`: which rows a run trained when, and why it left others out."""

import argparse
import json
import math
import os
import re
from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raysplit.cli import tables
from raysplit.cli.rows import spikes, worst_rows
from raysplit.cli.rows.texts import add_texts
from raysplit.errors import InputError
from raysplit.record.folder import left_out_rows, trained_rows
from raysplit.record.notes import BAD, about_a_row
from raysplit.record.origins import read_place
from raysplit.safe_text import escaped

_WORST = 5  # unless another number is asked for
_BAD_LISTED = 20
_SHOWN = 2000  # characters of a row

Lines = list[dict[str, Any]]


def run(flags: argparse.Namespace) -> int:
    if flags.worst is not None and flags.worst < 1:
        raise InputError(f"--worst takes a number from 1, not {flags.worst}.")
    asks = bool(flags.update or flags.find or flags.worst)
    if flags.json and not asks:
        raise InputError("Say which rows to print, with --update, --find or --worst.")
    trained = trained_rows(flags.output_dir)
    left_out = left_out_rows(flags.output_dir)
    among = _of_updates(trained, flags.update) if flags.update else trained
    lines = among.to_pylist() if flags.update and not (flags.worst or flags.find) else []
    for place in flags.find:
        lines += _found(place, among, left_out)
    if len(trained) and (flags.worst or flags.plot or not asks):
        has_row_losses = trained["row_loss"].null_count < len(trained)
        find_worst = _worst_rows if has_row_losses else _worst_batches
        worst = find_worst(
            trained, among["update"].unique(), flags, shows=not flags.json and bool(flags.worst or not asks)
        )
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


def _worst_rows(trained: pa.Table, updates: pa.Array, flags: argparse.Namespace, shows: bool) -> Lines:
    rows = worst_rows.with_running_loss(trained)
    worst = spikes.worst(rows.filter(pc.is_in(rows["update"], updates)), flags.worst or _WORST, "row_loss")
    if flags.plot:
        worst_rows.plot(rows, worst, flags.plot)
    if shows:
        _show_rows(worst)
    return worst.drop_columns("running").to_pylist()


def _worst_batches(trained: pa.Table, updates: pa.Array, flags: argparse.Namespace, shows: bool) -> Lines:
    """For a record in which no row has a loss of its own."""
    batches = spikes.batches_of(trained)
    worst = spikes.worst(batches.filter(pc.is_in(batches["update"], updates)), flags.worst or _WORST)
    if flags.plot:
        spikes.plot(batches, worst, flags.plot)
    if shows:
        _show_batches(worst)
    return [line for each in worst.to_pylist() for line in trained[each["start"] : each["stop"]].to_pylist()]


def _of_updates(trained: pa.Table, ranges: list[str]) -> pa.Table:
    last = pc.max(trained["update"]).as_py() or 0
    is_among = pc.scalar(False)
    for words in (words for each in ranges for words in each.split(",")):
        found = re.fullmatch(r"(\d+)(?:-(\d+))?", words)
        if not found or not 1 <= (start := int(found[1])) <= (stop := int(found[2] or start)):
            raise InputError(f"--update takes a number from 1, or a range such as 10-12, not {words!r}.")
        if stop > last:
            raise InputError(f"The record ends at update {last}, so it has no update {stop}.")
        is_among |= (pc.field("update") >= start) & (pc.field("update") <= stop)
    return trained.filter(is_among)


def _found(words: str, trained: pa.Table, left_out: pa.Table) -> Lines:
    """The file may be named by its path from here, or by the end of its path."""
    if (asked := read_place(words)) is None:
        raise InputError(f"--find takes a file and a line, as in data.jsonl:12, not {words!r}.")
    by_file: dict[str, Lines] = {}
    for table in (trained, left_out):
        for line in table.filter(pc.ends_with(table["place"], f" {asked.number}")).to_pylist():
            by_file.setdefault(line["place"].rpartition(", ")[0], []).append({"update": None, **line})
    whole = [name for name in by_file if name in (asked.file, os.path.abspath(asked.file))]
    names = whole or [name for name in by_file if name.endswith(f"/{asked.file}") and not os.path.exists(asked.file)]
    names = names or [name for name in by_file if os.path.realpath(name) == os.path.realpath(asked.file)]
    if len(names) > 1:
        raise InputError(f"{asked.file} could be {names[0]} or {names[1]}. Give more of its path.")
    if not names:
        raise InputError(
            f"The record has no row at {words}. The run had not come to it, it was held out to evaluate on, or no row "
            "of the run's files starts there."
        )
    return by_file[names[0]]


def _for_json(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    losses = {name: line.get(name) for name in ("loss", "row_loss")}
    return line | {name: loss if loss is None or math.isfinite(loss) else str(loss) for name, loss in losses.items()}


def _name(line: dict[str, Any]) -> str:
    name = line["place"] or (f"id {line['id']}" if line["id"] is not None else f"key {line['key'] or 'unknown'}")
    return f"{name} of {line['source']}" if line["source"] and not line["place"] else name


def _show_lines(lines: Lines) -> None:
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


def _show_rows(worst: pa.Table) -> None:
    rows = [
        [str(each["update"]), escaped(_name(each)), f"{each['row_loss']:.4g}", f"{each['running']:.4g}"]
        for each in worst.to_pylist()
    ]
    tables.show(["worst rows: update", "row", "its loss", "its source's running loss"], rows)


def _show_batches(worst: pa.Table) -> None:
    rows = [
        [
            str(each["update"]),
            each["rank"],
            f"{each['loss']:.4g}",
            f"{each['running']:.4g}",
            each["stop"] - each["start"],
        ]
        for each in worst.to_pylist()
    ]
    tables.show(["worst batches: update", "rank", "loss", "running loss", "rows"], rows)


def _show_summary(trained: pa.Table, left_out: pa.Table) -> None:
    print(f"The record has {len(trained):,} lines in {len(trained['update'].unique()):,} updates.")
    for kind, count in Counter(left_out["kind"].to_pylist()).items():
        print(f"Rows that were left out as {kind!r}, over all epochs: {count:,}.")
    bad = left_out.filter(pc.field("kind") == BAD)[:_BAD_LISTED].to_pylist()
    for said in dict.fromkeys(about_a_row(_name(line), line["reason"]) for line in bad):
        tables.say(said)
    print("To see rows, pass --update N, --find FILE:LINE or --worst K.")
