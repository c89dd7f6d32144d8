"""Storing the planner's backlog in a state, and taking it up again after a resume.

A stored plan holds only numbers. Its rows are read again, and it goes on only if they are found as they were.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raysplit.arrow.columns import offsets_of
from raysplit.plan import order
from raysplit.plan.backlog import TALLY, Backlog, Rules
from raysplit.plan.items import NO_ITEMS, ROW, Bundles
from raysplit.stream.position import Position, SourcePosition, StoredPlan
from raysplit.stream.resume import state


def without_bundles(backlog: Backlog, signature: str) -> StoredPlan:
    """Returns a plan that keeps only the tally of what has been trained."""
    tally = state.store_tally(backlog.tally)
    return StoredPlan(signature=signature, tally=tally, tallied_bundles=backlog.tallied_bundles, longest=backlog.widest)


def with_bundles(plan: StoredPlan, backlog: Backlog, longest: int) -> StoredPlan:
    """Returns the plan with the backlog's bundles too. `longest` is the longest row of an update that has begun."""
    return replace(
        _holding(plan, backlog.queue + backlog.carry),
        taken=backlog.taken,
        carried=len(backlog.carry),
        grouped=backlog.grouped,
        begun=backlog.begun,
        longest=longest,
        ended=backlog.ended,
    )


def _holding(plan: StoredPlan, bundles: Bundles) -> StoredPlan:
    sizes = np.diff(bundles.bounds).astype("<i4").tobytes()
    return replace(plan, items=state.store_items(bundles.items), sizes=sizes)


def bundles_of(plan: StoredPlan) -> Bundles:
    return Bundles(state.read_items(plan.items), offsets_of(np.frombuffer(plan.sizes, "<i4")))


def first_backlog(start: Position, sources: Sequence[SourcePosition], rules: Rules, plan: StoredPlan | None) -> Backlog:
    """Returns the backlog before any row has been read. `plan` is the stored one, if it still holds."""
    counts_the_same = start.by == rules.mixing.by
    return Backlog(
        waiting=(NO_ITEMS,) * len(sources),
        reading=np.array([each.reading for each in sources]),
        goals=np.array([each.goal if start.step else -1 for each in sources]),
        weights=np.array([each.weight for each in sources]),
        served=np.array([each.served if counts_the_same else 0 for each in sources]),
        tally=state.read_tally(plan.tally) if plan else _new_tally(sources),
        tallied_bundles=plan.tallied_bundles if plan else 0,
        counter=start.counter,
        epoch=start.epoch,
        has_steps=start.step > 0,
        widest=plan.widest if plan else 0,
    )


def _new_tally(sources: Sequence[SourcePosition]) -> np.ndarray:
    """Returns a tally that counts from where each source stands."""
    tally = np.zeros(len(sources), TALLY)
    for own, source in zip(tally, sources, strict=True):
        record = source.records.get(source.reading)
        place = record.rows * ROW if record else 0
        own["pass"] = own["from_pass"] = source.reading
        own["shuffled_place"] = place
        own["from_place"] = 0 if source.untraced else place  # those rows were made of some of the recorded ones
    return tally


def keeping_items(plan: StoredPlan, is_kept: np.ndarray) -> StoredPlan:
    """Returns the plan with only those of its items that the mask marks."""
    if is_kept.all():
        return plan
    bundles = bundles_of(plan)
    stays = bundles.sums(is_kept) > 0
    return replace(
        _holding(plan, bundles.keeping(is_kept)),
        carried=int(stays[len(bundles) - plan.carried :].sum()),
        grouped=int(stays[: plan.grouped].sum()),
        begun=int(stays[: plan.begun].sum()),
    )


def taken_up(backlog: Backlog, rules: Rules, plan: StoredPlan, known_by: tuple[str, ...]) -> Backlog | None:
    """Returns the backlog with the stored bundles taken out of its waiting rows. None if a row is not among those.

    A waiting row is taken for a stored one if they are equal in the fields `known_by`.
    """
    bundles = bundles_of(plan)
    waiting = []
    for source, candidates in enumerate(backlog.waiting):
        own = np.flatnonzero(bundles.items["source"] == source)
        slots = order.find_slots(candidates, bundles.items[own], known_by)
        if (slots < 0).any():
            return None
        by_slot = np.argsort(candidates["slot"])
        found = candidates.take(by_slot[np.searchsorted(candidates["slot"], slots, sorter=by_slot)])
        for name in ("slot", "computed", "padded"):
            bundles.items[name][own] = found[name]
        rest = order.without_pieces(candidates, bundles.items[own])
        tokens_taken_out = candidates["length"].sum() - rest["length"].sum()
        if tokens_taken_out != bundles.items["length"][own].sum():
            return None  # of two equal rows, the one that was begun has been taken for the other
        waiting.append(rest)
    queued = len(bundles) - plan.carried
    return replace(
        backlog,
        waiting=tuple(waiting),
        served=backlog.served_after(bundles.items, rules),
        queue=bundles.slice(0, queued),
        carry=bundles.slice(queued),
        taken=plan.taken,
        grouped=plan.grouped,
        begun=plan.begun,
        ended=plan.ended,
    )
