"""Carrying a schedule out: each row goes straight from the rank that prepared it to the ranks that train it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join
from raysplit.arrow.columns import EMPTY, FIRST, ORDER, SOURCE
from raysplit.arrow.units import NO_UNITS, Units, from_bytes, to_bytes
from raysplit.dist.groups import Groups
from raysplit.dist.meeting import Meeting
from raysplit.plan.items import are_firsts
from raysplit.plan.schedule import UNIT, Schedule
from raysplit.stream.pool import Pool


class Delivery(NamedTuple):
    units: Units  # this rank's, in the order of the steps
    filler: Units  # for a step in which it has none
    moved: int  # rows that it sent to another group


def move_units(
    meeting: Meeting, schedule: Schedule, pools: Sequence[Pool], groups: Groups, are_documents: bool
) -> Delivery:
    """Collective."""
    own, dp_rank = (
        np.flatnonzero(schedule.items["row"] % meeting.world == meeting.rank),
        groups.dp_rank_of[meeting.rank],
    )
    own = own[np.argsort(schedule.order[own], kind="stable")]
    own = own[np.argsort(schedule.assignment.rank[own], kind="stable")]
    edges = np.searchsorted(schedule.assignment.rank[own], np.arange(groups.width + 1)).tolist()
    is_alone = meeting.world == 1 or not schedule.moves_rows
    with meeting.fail_together():
        table = _rows(schedule.items.take(own), schedule.order[own], pools, are_documents)
        staying = table.slice(edges[dp_rank], edges[dp_rank + 1] - edges[dp_rank])
        if is_alone:
            units = _in_order([staying])
        else:
            is_sent = np.bincount(np.delete(groups.dp_rank_of, meeting.rank), minlength=groups.width) > 0
            spans = zip(edges, edges[1:], is_sent, strict=False)
            payloads = [to_bytes(table.slice(start, stop - start)) if sent else b"" for start, stop, sent in spans]
    if not is_alone:
        received = meeting.exchange(
            [payloads[to] * (rank != meeting.rank) for rank, to in enumerate(groups.dp_rank_of)]
        )
        with meeting.fail_together():
            units = _in_order(
                [staying if rank == meeting.rank else from_bytes(data) for rank, data in enumerate(received)]
            )
    return Delivery(units, _filler(meeting, units, schedule.sizes), len(own) - len(staying))


def _rows(items: np.ndarray, order: np.ndarray, pools: Sequence[Pool], are_documents: bool) -> pa.Table:
    """The rows of these items, in the same order, with what their new rank must know of them."""
    if not len(items):
        return EMPTY
    if len(pools) == 1:
        table = pools[0].take(items, are_documents)
    else:
        by_source = [np.flatnonzero(items["source"] == number) for number in range(len(pools))]
        parts = (
            pool.take(items.take(own), are_documents) for pool, own in zip(pools, by_source, strict=True) if len(own)
        )
        table = columns.select(join.concat(list(parts)), np.argsort(np.concatenate(by_source), kind="stable"))
    table = table.append_column(SOURCE, pa.array(items["source"])) if len(pools) > 1 else table
    table = table.append_column(FIRST, pa.array(are_firsts(items))) if are_documents else table
    return table.append_column(ORDER, pa.array(order))


def _in_order(tables: list[pa.Table]) -> Units:
    if not (table := join.concat(tables)).num_rows:
        return NO_UNITS
    order = table[ORDER].to_numpy()
    table = table.drop_columns(ORDER)
    if (np.diff(order) < 0).any():
        rows = np.argsort(order, kind="stable")
        table, order = columns.select(table, rows), order[rows]
    return Units(table, np.append(np.flatnonzero(np.diff(order // UNIT, prepend=-1)), len(order)))


def _filler(meeting: Meeting, units: Units, sizes: np.ndarray) -> Units:
    """Collective. A rank that has no unit in the whole round gets a copy of another's."""
    first = units.slice(0, 1) if len(units) else NO_UNITS
    if not len(sizes) or sizes.any(axis=0).all():
        return first
    lent = from_bytes(
        max(meeting.gather_bytes(to_bytes(first.table.take(np.arange(len(first.table))) if len(first) else EMPTY)))
    )
    return first if len(first) else Units(lent, np.array([0, len(lent)]))
