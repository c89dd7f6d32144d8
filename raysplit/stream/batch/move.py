"""Carrying a schedule out: each row goes straight from the rank that prepared it to the ranks that train it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join
from raysplit.arrow.columns import EMPTY, FIRST, ORDER, SOURCE
from raysplit.arrow.units import NO_UNITS, Units, from_bytes, to_bytes
from raysplit.plan.items import are_firsts
from raysplit.plan.schedule import UNIT, Schedule
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.stream.source.pool import Pool


class Delivery(NamedTuple):
    units: Units  # this rank's, in the order of the steps
    filler: Units  # for a step in which it has none
    moved: int  # rows that it sent to another group


def move_units(
    meeting: Meeting, schedule: Schedule, pools: Sequence[Pool], groups: Groups, are_documents: bool
) -> Delivery:
    """Collective. Returns the units that this rank is to train in the round."""
    own = np.flatnonzero(schedule.items["slot"] % meeting.world == meeting.rank)
    own = own[np.lexsort((schedule.order[own], schedule.assignment.rank[own]))]
    bounds = np.searchsorted(schedule.assignment.rank[own], np.arange(groups.width + 1)).tolist()
    dp_rank = groups.dp_rank_of[meeting.rank]
    others = [rank for rank in range(meeting.world) if rank != meeting.rank] if schedule.moves_rows else []

    with meeting.fail_together():
        table = _rows(schedule.items.take(own), schedule.order[own], pools, are_documents)
        staying = _part(table, bounds, dp_rank)
        payloads = {to: to_bytes(_part(table, bounds, to)) for to in set(groups.dp_rank_of[others].tolist())}
        units = NO_UNITS if others else _in_order([staying])
    if others:
        sent = [payloads.get(to, b"") for to in groups.dp_rank_of.tolist()]
        sent[meeting.rank] = b""
        received = meeting.exchange(sent)
        with meeting.fail_together():
            tables = [from_bytes(each) for each in received]
            tables[meeting.rank] = staying
            units = _in_order(tables)
    return Delivery(units, _filler(meeting, units, schedule.sizes), moved=len(own) - len(staying))


def _part(table: pa.Table, bounds: Sequence[int], dp_rank: int) -> pa.Table:
    return table.slice(bounds[dp_rank], bounds[dp_rank + 1] - bounds[dp_rank])


def _rows(items: np.ndarray, order: np.ndarray, pools: Sequence[Pool], are_documents: bool) -> pa.Table:
    """Returns the rows of these items, in the same order, with what their new rank must know of them."""
    if not len(items):
        return EMPTY
    table = pools[0].take(items, are_documents) if len(pools) == 1 else _of_all_sources(items, pools, are_documents)
    if are_documents:
        table = table.append_column(FIRST, pa.array(are_firsts(items)))
    return table.append_column(ORDER, pa.array(order))


def _of_all_sources(items: np.ndarray, pools: Sequence[Pool], are_documents: bool) -> pa.Table:
    by_source = [np.flatnonzero(items["source"] == number) for number in range(len(pools))]
    parts = [pool.take(items.take(own), are_documents) for pool, own in zip(pools, by_source, strict=True) if len(own)]
    as_given = np.argsort(np.concatenate(by_source), kind="stable")
    return columns.select(join.concat(parts), as_given).append_column(SOURCE, pa.array(items["source"]))


def _in_order(tables: list[pa.Table]) -> Units:
    """Returns the rows that have come from all ranks as units, in the order of the steps."""
    table = join.concat(tables)
    if not len(table):
        return NO_UNITS
    order = table[ORDER].to_numpy()
    table = table.drop_columns(ORDER)
    if (np.diff(order) < 0).any():
        rows = np.argsort(order, kind="stable")
        table = columns.select(table, rows)
        order = order[rows]
    starts = np.flatnonzero(np.diff(order // UNIT, prepend=-1))
    return Units(table, np.append(starts, len(order)))


def _filler(meeting: Meeting, units: Units, sizes: np.ndarray) -> Units:
    """Collective. Returns this rank's first unit. A rank that has none in the whole round gets a copy of another's."""
    first = units.slice(0, 1) if len(units) else NO_UNITS
    has_every_rank_a_unit = sizes.any(axis=0).all()
    if not len(sizes) or has_every_rank_a_unit:
        return first
    # A slice would be sent with all the memory that it lies in.
    copy = first.table.take(np.arange(len(first.table))) if len(first) else EMPTY
    lent = from_bytes(max(meeting.gather_bytes(to_bytes(copy))))
    return first if len(first) else Units(lent, np.array([0, len(lent)]))
