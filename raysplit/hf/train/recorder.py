"""Keeping the record of a run: the rows of each batch with its loss, and the rows that were left out."""

import shutil
import time
from concurrent.futures import Future
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from raysplit.arrow import columns
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.background import BackgroundThread
from raysplit.dist.meeting import Meeting
from raysplit.record import origins
from raysplit.record.folder import FOLDER, LEFT_OUT, TRAINED_LINES, Parts, joined, replace_folder
from raysplit.stream import shelf
from raysplit.stream.screening import Findings
from raysplit.stream.step import Span

_PAUSE_S = 10.0  # between two writes, at least, unless a checkpoint needs one
MOST_UPDATES = 1000  # that wait to be written


class _Batch(NamedTuple):
    update: int
    span: Span
    loss: torch.Tensor  # still on the device, and multiplied by `scale`
    scale: float


class Recorder:
    """Each rank holds on to its batches. Now and then all hand theirs to rank 0, whose thread writes them."""

    def __init__(self, output_dir: Path, findings: Findings, rank: int, group_size: int) -> None:
        """`group_size` neighbouring ranks share each batch."""
        self._output_dir, self._findings, self._rank, self._group_size = output_dir, findings, rank, group_size
        self._batches: list[_Batch] = []
        self._left_out: list[pa.Table] = []
        self._written_at = -np.inf
        self._thread: BackgroundThread | None = None
        self._writing: Future[None] | None = None
        findings.keep_all()

    def begin(self, meeting: Meeting, checkpoint: Path | None) -> None:
        """Collective. The record becomes that of the checkpoint, so that no update is in it twice."""
        with meeting.fail_together():
            if self._rank == 0:
                _copy(checkpoint, self._output_dir)
                self._parts = Parts(self._output_dir / FOLDER), Parts(self._output_dir / FOLDER / LEFT_OUT)
                self._thread = BackgroundThread("raysplit-record")

    @property
    def has_paused(self) -> bool:
        return time.monotonic() - self._written_at > _PAUSE_S

    def add(self, update: int, span: Span, loss: torch.Tensor, scale: float) -> None:
        self._batches.append(_Batch(update, span, loss.detach(), scale))

    def take_notes(self, epoch: int) -> None:
        if self._findings.notes:
            self._left_out.append(self._findings.lines(epoch))
            self._findings.notes = []

    def write(self, meeting: Meeting, wait: bool = False) -> None:
        """Collective. It reads the losses from the device, so it is for the steps on which `Trainer` does that too."""
        batches, left_out, self._batches, self._left_out = self._batches, self._left_out, [], []
        with meeting.fail_together():
            self._finish_writing()
            losses = torch.stack([each.loss.reshape(()) for each in batches]).float().tolist() if batches else []
            weighed = np.array([losses, [each.scale for each in batches]], np.float64).tobytes()
            lines = _lines(batches) if self._rank % self._group_size == 0 else []
            mine = [weighed, *(to_bytes(joined(each)) if each else b"" for each in (lines, left_out))]
        parts = [meeting.exchange([each, *[b""] * (meeting.world - 1)]) for each in mine]
        if self._thread:
            self._writing = self._thread.submit(self._store, *parts)
        self._written_at = time.monotonic()
        if wait:
            with meeting.fail_together():
                self._finish_writing()

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _store(self, weighed: list[bytes], lines: list[bytes], left_out: list[bytes]) -> None:
        by_rank = np.array([np.frombuffer(each) for each in weighed])
        sums = by_rank.reshape(len(weighed) // self._group_size, self._group_size, 2, by_rank.shape[1] // 2).sum(1)
        tables = []
        for (losses, scales), table in zip(sums, lines[:: self._group_size], strict=True):
            if table:
                batch = (own := from_bytes(table))["batch"].to_numpy()
                loss = pa.array(losses[batch] / np.where(scales, scales, 1)[batch], mask=scales[batch] == 0)
                tables.append(own.append_column("loss", loss))
        if tables:
            self._parts[0].add(joined(tables).sort_by("batch").select(TRAINED_LINES.names))
        if tables := [from_bytes(each) for each in left_out if each]:
            self._parts[1].add(joined(tables))

    def copy_into(self, checkpoint: Path) -> None:
        if self._rank == 0:
            _copy(self._output_dir, checkpoint)

    def close(self) -> None:
        if self._thread:
            self._thread.stop()
            shutil.rmtree(self._output_dir / shelf.FOLDER, ignore_errors=True)  # the checkpoints have what they need
        self._thread = None


def _copy(source: Path | None, target: Path) -> None:
    """The shelved parts of the ledger go with the record, and in the same way."""
    replace_folder(FOLDER, source, target)
    if source and (source / shelf.FOLDER).is_dir():
        replace_folder(shelf.FOLDER, source, target)


def _lines(batches: list[_Batch]) -> list[pa.Table]:
    """Those of each round. In place of its loss, a line has the number of its `batch`."""
    tables = []
    for _, of_round in groupby(enumerate(batches), lambda each: id(each[1].span[0])):
        numbers, own = zip(*of_round, strict=True)
        (table, sources, epoch, rank), starts = own[0].span[0], np.array([each.span[1] for each in own])
        sizes = np.array([each.span[2] for each in own]) - starts
        if count := sizes.sum():
            labels = table.take(columns.ranges(starts, sizes))
            where = {"update": np.repeat([each.update for each in own], sizes), "epoch": np.full(count, epoch)}
            what = {"tokens": labels["tokens"].cast(pa.int64()), "batch": np.repeat(numbers, sizes)}
            tables.append(
                pa.table({**where, "rank": np.full(count, rank), **origins.as_lines(labels, sources), **what})
            )
    return tables
