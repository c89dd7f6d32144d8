"""The planner's backlog in a stream's state, and the way back."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from raysplit.arrow.columns import offsets_of
from raysplit.plan import order, planner
from raysplit.plan.backlog import TALLY, Backlog, Rules
from raysplit.plan.items import ITEM, NO_BUNDLES, ROW, Bundles
from raysplit.stream.source import Source
from raysplit.stream.state import Position, StoredPlan, read_numbers, store_numbers


def signature(rules: Rules, sources: Sequence[Source]) -> str:
    """All that a plan depends on but the rows and the weights."""
    shuffles = {each.name: each.has_positions and each.options.local_shuffle_buffer_size for each in sources}
    bundling = [rules.packing and rules.packing.max_length, rules.max_tokens, rules.max_rows, rules.groups_by_length]
    return json.dumps([shuffles, rules.mixing.by, rules.mixing.stop, asdict(rules.shape), bundling, asdict(rules.cost)])


def worth_keeping(backlog: Backlog, rules: Rules, in_order: bool) -> Backlog | None:
    """The backlog with the bundles that a resume can go on with, if there are such.

    Rows with no positions may come again anywhere, so their plan is kept only once their one source has been read.
    """
    if in_order and not rules.bundles_rows:  # plain rows that only wait their turn will come in the same order again
        queue = backlog.queue.slice(0, max(backlog.grouped, backlog.begun))
        return replace(backlog, queue=queue, ended=backlog.ended and len(queue) == len(backlog.queue))
    if in_order:
        return backlog
    if len(backlog.waiting) > 1 or not 0 <= backlog.goals[0] < backlog.reading[0]:
        return None
    planned: Backlog | None = backlog
    while planned is not None and not planned.ended:
        planned, _ = planner.take(planned, rules)
    return planned


def store(backlog: Backlog, signed: str, kept: Backlog | None, longest: int) -> StoredPlan:
    plan = StoredPlan(signature=signed, tally=store_numbers(backlog.tally), tallied_bundles=backlog.tallied_bundles)
    if kept is None:
        return plan
    bundles = kept.queue + kept.carry
    return replace(
        plan,
        taken=kept.taken,
        items=store_numbers(bundles.items),
        sizes=np.diff(bundles.bounds).astype("<i4").tobytes(),
        carried=len(kept.carry),
        grouped=kept.grouped,
        begun=kept.begun,
        longest=longest,
        ended=kept.ended,
    )


def fresh_backlog(start: Position, rules: Rules, sources: Sequence[Source], plan: StoredPlan | None) -> Backlog:
    """The backlog before any row has been read. `plan` is the stored one, if its signature fits."""
    stored = [start.sources[each.name] for each in sources]
    tally = read_numbers(plan.tally, TALLY) if plan else np.zeros(len(sources), TALLY)
    if plan is None:
        tally["pass"] = tally["from_pass"] = [each.reading for each in stored]
        tally["reach"] = [each.accounts.earlier(each.frontier.of_pass) * ROW for each in sources]
        # Stored rows were made of some of those.
        tally["from_reach"] = [0 if at.loose else reach for at, reach in zip(stored, tally["reach"], strict=True)]
    return Backlog(
        waiting=(NO_BUNDLES.items,) * len(sources),
        reading=np.array([each.reading for each in stored]),
        goals=np.array([each.goal if start.step else -1 for each in stored]),
        weights=np.array([each.weight for each in stored]),
        served=np.array([each.served * (start.by == rules.mixing.by) for each in stored]),
        tally=tally,
        tallied_bundles=plan.tallied_bundles if plan else 0,
        counter=start.counter,
        epoch=start.epoch,
        has_steps=start.step > 0,
    )


def stored_bundles(plan: StoredPlan) -> Bundles:
    return Bundles(read_numbers(plan.items, ITEM), offsets_of(np.frombuffer(plan.sizes, "<i4")))


def less_excluded(plan: StoredPlan, sources: Sequence[Source]) -> StoredPlan:
    """The plan without the rows that have been excluded since it was stored."""
    bundles = stored_bundles(plan)
    is_kept = ~np.any([source.are_excluded(bundles.items) for source in sources], axis=0)
    if is_kept.all():
        return plan
    left, stays = bundles.keeping(is_kept), bundles.sums(is_kept) > 0
    return replace(
        plan,
        items=store_numbers(left.items),
        sizes=np.diff(left.bounds).astype("<i4").tobytes(),
        carried=int(stays[len(bundles) - plan.carried :].sum()),
        grouped=int(stays[: plan.grouped].sum()),
        begun=int(stays[: plan.begun].sum()),
    )


def adopted(backlog: Backlog, rules: Rules, plan: StoredPlan, in_order: bool) -> Backlog | None:
    """The backlog with the stored bundles taken out of its waiting rows. None if a row is not as it was."""
    bundles, waiting = stored_bundles(plan), []
    for number, own in enumerate(backlog.waiting):
        these = np.flatnonzero(bundles.items["source"] == number)
        rows = order.find_rows(own, bundles.items[these], ("pass", "key", "total", *["place"] * in_order))
        if (rows < 0).any():
            return None
        bundles.items["row"][these] = rows
        waiting.append(order.without_pieces(own, bundles.items[these]))
        if own["length"].sum() - waiting[-1]["length"].sum() != bundles.items["length"][these].sum():
            return None  # of two equal rows, the one that was begun has been taken for the other
    count = len(bundles) - plan.carried
    return replace(
        backlog,
        waiting=tuple(waiting),
        served=backlog.served_after(bundles.items, rules),
        queue=bundles.slice(0, count),
        carry=bundles.slice(count),
        taken=plan.taken,
        grouped=plan.grouped,
        begun=plan.begun,
        ended=plan.ended,
    )
