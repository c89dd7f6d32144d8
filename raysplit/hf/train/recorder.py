"""Keeping the record of a run: the rows of each batch with its loss, and the rows that were left out."""

import math
import time
from concurrent.futures import Future
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from raysplit.arrow import columns
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.background import BackgroundThread
from raysplit.ranks.meeting import Meeting
from raysplit.record import origins
from raysplit.record.folder import LEFT_OUT, TRAINED_LINES, PartWriter, joined
from raysplit.record.parts import PartFolder
from raysplit.stream.interface import Span, Stream

_PAUSE_S = 10.0  # between two writes, at least, unless a checkpoint needs one
MOST_UPDATES = 1000  # that wait to be written


class _Batch(NamedTuple):
    update: int
    span: Span
    loss: torch.Tensor  # still on the device, and multiplied by `scale`
    scale: float
    row_losses: torch.Tensor | None  # there too: each row's summed loss, and the tokens that it is over


class _Handed(NamedTuple):
    """What a rank hands to rank 0."""

    losses: bytes  # each batch's loss, and then each one's scale
    row_losses: bytes  # each line's summed loss, and then each one's tokens. Both are 0 where they are not known
    lines: bytes
    left_out: bytes


class Recorder:
    """Each rank holds on to its batches. Now and then all hand theirs to rank 0, whose thread writes them."""

    def __init__(self, stream: Stream, rank: int, group_size: int) -> None:
        """`group_size` neighbouring ranks share each batch."""
        self._stream = stream
        self._rank = rank
        self._group_size = group_size
        self._batches: list[_Batch] = []
        self._left_out: list[pa.Table] = []
        self._written_at = -math.inf
        self._writer: _Writer | None = None  # on rank 0
        stream.keep_left_out()

    def begin(self, record: PartFolder) -> None:
        """New lines follow those that the `record` has."""
        if self._rank == 0:
            self._writer = _Writer(record, self._group_size)

    @property
    def has_paused(self) -> bool:
        return time.monotonic() - self._written_at > _PAUSE_S

    def add(
        self, update: int, span: Span, loss: torch.Tensor, scale: float, row_losses: torch.Tensor | None = None
    ) -> None:
        self._batches.append(_Batch(update, span, loss.detach(), scale, row_losses))

    def take_left_out(self, epoch: int) -> None:
        if (lines := self._stream.take_left_out(epoch)) is not None:
            self._left_out.append(lines)

    def write(self, meeting: Meeting, wait: bool = False) -> None:
        """Collective. It reads the losses from the device, so it is for the steps on which `Trainer` does that too."""
        with meeting.fail_together():
            self._wait_for_the_writer()
            mine = self._hand_over()
        by_field = [meeting.exchange([part] + [b""] * (meeting.world - 1)) for part in mine]
        if self._writer:
            self._writer.start([_Handed(*own) for own in zip(*by_field, strict=True)])
        self._written_at = time.monotonic()
        if wait:
            with meeting.fail_together():
                self._wait_for_the_writer()

    def _hand_over(self) -> _Handed:
        batches = self._batches
        left_out = self._left_out
        self._batches = []
        self._left_out = []
        losses = torch.stack([each.loss.reshape(()) for each in batches]).float().tolist() if batches else []
        scales = [each.scale for each in batches]
        lines = _lines(batches) if self._rank % self._group_size == 0 else []
        of_batches = np.array([losses, scales], np.float64)
        return _Handed(of_batches.tobytes(), _row_losses(batches).tobytes(), _as_bytes(lines), _as_bytes(left_out))

    def _wait_for_the_writer(self) -> None:
        if self._writer:
            self._writer.wait()

    def close(self) -> None:
        if self._writer:
            self._writer.stop()
        self._writer = None


class _Writer:
    """Writes all ranks' lines, on a thread of its own."""

    def __init__(self, record: PartFolder, group_size: int) -> None:
        self._trained = PartWriter(record)
        self._left_out = PartWriter(record, LEFT_OUT)
        self._group_size = group_size
        self._thread = BackgroundThread("raysplit-record")
        self._writing: Future[None] | None = None

    def start(self, by_rank: list[_Handed]) -> None:
        self._writing = self._thread.submit(self._write, by_rank)

    def wait(self) -> None:
        """Raises the write's error, if it had one."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def stop(self) -> None:
        self._thread.stop()

    def _write(self, by_rank: list[_Handed]) -> None:
        groups = [by_rank[first : first + self._group_size] for first in range(0, len(by_rank), self._group_size)]
        if trained := [_with_losses(group) for group in groups if group[0].lines]:
            self._trained.add(joined(trained).sort_by("batch").select(TRAINED_LINES.names))
        if left_out := [from_bytes(each.left_out) for each in by_rank if each.left_out]:
            self._left_out.add(joined(left_out))


def _with_losses(group: list[_Handed]) -> pa.Table:
    """Returns the lines of the ranks that share their batches. Each has had a part of every loss."""
    losses, scales = np.sum([np.frombuffer(each.losses).reshape(2, -1) for each in group], axis=0)
    lines = from_bytes(group[0].lines)
    batch = lines["batch"].to_numpy()
    means = losses / np.where(scales, scales, 1)
    lines = lines.append_column("loss", pa.array(means[batch], mask=scales[batch] == 0))
    sums, tokens = np.sum([np.frombuffer(each.row_losses).reshape(2, -1) for each in group], axis=0)
    return lines.append_column("row_loss", pa.array((sums / tokens.clip(min=1)).astype(np.float32), mask=tokens == 0))


def _row_losses(batches: list[_Batch]) -> np.ndarray:
    sizes = [each.span.stop - each.span.start for each in batches]
    values = np.zeros((2, sum(sizes)))
    if known := [each.row_losses for each in batches if each.row_losses is not None]:
        is_known = np.repeat([each.row_losses is not None for each in batches], sizes)
        values[:, is_known] = torch.cat(known, dim=1).tolist()
    return values


def _as_bytes(tables: list[pa.Table]) -> bytes:
    return to_bytes(joined(tables)) if tables else b""


def _lines(batches: list[_Batch]) -> list[pa.Table]:
    """Returns those of each round. In place of its loss, a line has the number of its `batch`."""
    by_round = groupby(range(len(batches)), lambda number: id(batches[number].span.round))
    tables = [_lines_of_one_round(batches, list(numbers)) for _, numbers in by_round]
    return [table for table in tables if table is not None]


def _lines_of_one_round(batches: list[_Batch], numbers: list[int]) -> pa.Table | None:
    own = [batches[number] for number in numbers]
    starts = np.array([each.span.start for each in own])
    sizes = np.array([each.span.stop for each in own]) - starts
    if not sizes.any():
        return None
    table, sources, epoch, rank, _ = own[0].span.round
    labels = table.take(columns.ranges(starts, sizes))
    return pa.table(
        {
            "update": np.repeat([each.update for each in own], sizes),
            "epoch": np.full(len(labels), epoch),
            "rank": np.full(len(labels), rank),
            **origins.as_lines(labels, sources),
            "tokens": labels["tokens"].cast(pa.int64()),
            "batch": np.repeat(numbers, sizes),
        }
    )
