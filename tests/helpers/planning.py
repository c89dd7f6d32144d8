"""The pure planner, run on lengths."""

import numpy as np

from raysplit.plan import deal, pack, planner
from raysplit.plan.backlog import TALLY, Backlog
from raysplit.plan.items import ITEM, NO_ITEMS, ROW
from raysplit.plan.mix import ONE_SOURCE
from raysplit.stream.options import BatchOptions


def items_of(lengths):
    items = np.zeros(len(lengths), ITEM)
    items["slot"], items["length"], items["total"] = np.arange(len(lengths)), lengths, lengths
    items["computed"] = items["padded"] = lengths
    items["place"] = items["shuffled_place"] = (items["slot"] + 1) * ROW
    return items


def plan_epoch(lengths, width=1, at_once=4096, any_ranks=True, **settings):
    """Each round's updates and how they are dealt, where the rows arrive `at_once` at a time."""
    options, items, step = BatchOptions(**settings), items_of(lengths), 0
    rules, batching = options.rules(ONE_SOURCE, width, any_ranks), options.batching(width)
    numbers = dict.fromkeys(("reading", "goals", "weights", "served"), np.zeros(1, np.int64))
    backlog = Backlog(waiting=(NO_ITEMS,), tally=np.zeros(1, TALLY), **numbers)
    while True:
        backlog, updates, _ = planner.plan(backlog, rules)
        if updates is None:
            arrived, items = np.split(items, [at_once])
            arrived = pack.cut_to_fit(arrived, options.packing) if options.packing else arrived
            backlog = backlog.with_arrivals(0, arrived, int(not len(items)))
            continue
        yield updates, (dealt := deal.deal(updates, rules, batching, step, widest=backlog.widest))
        if updates.is_last:
            return
        step += len(dealt.sizes)
        backlog = backlog.after_updates(updates.number, len(updates.bundles.items), rules)
