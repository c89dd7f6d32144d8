"""The planner: mix, bundle, group by length, and cut into updates.

The next update is a function of the untrained rows, in their order, and of the backlog's few other numbers. Each step
below waits until more rows could not change its result, so nothing depends on how far the ranks happen to have read.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raysplit.plan import mix, pack, updates
from raysplit.plan.backlog import Backlog, Rules
from raysplit.plan.items import NO_BUNDLES, Bundles, joined
from raysplit.plan.order import generator
from raysplit.plan.pack import Wrapping
from raysplit.plan.updates import Updates

# Documents are packed a window at a time. Windows start small and grow, so that the first step comes early.
FIRST_WINDOW = 64
WINDOW = 4096
_WINDOW_TOKENS = 1 << 22  # a window of long documents has fewer
_SORTED_AT_ONCE = 1 << 14  # rows, where batches of `max_tokens` are grouped by length
_MOST_HELD = 64  # packs of a mix that wait for others which even out their shares


class Planned(NamedTuple):
    backlog: Backlog
    updates: Updates | None  # None if a source must be read first
    short: int = 0  # that source


def plan(backlog: Backlog, rules: Rules, is_over_memory_limit: bool = False) -> Planned:
    """Returns the next updates, if enough has been read. Over the memory limit it groups less than a whole window."""
    planned = _plan_the_stage(backlog, rules, is_over_memory_limit)
    backlog, ready, _ = planned
    if ready is None or ready.is_last or not rules.shape.drop_last:
        return planned
    if ready.number != rules.updates_to_next_stage(backlog.counter):
        return planned
    # The next stage may not fill one update, and the epoch then ends with this one.
    after = backlog.after_updates(ready.number, len(ready.bundles.items), rules)
    _, later, short = _plan_the_stage(after, rules, is_over_memory_limit)
    if later is None:
        return Planned(backlog, None, short)
    if later.number:
        return planned
    return Planned(backlog, ready._replace(is_last=True, dropped=later.dropped, drops_the_next_stage=True))


def _plan_the_stage(backlog: Backlog, rules: Rules, is_over_memory_limit: bool) -> Planned:
    weights = rules.mixing.weights_at(backlog.counter)
    if (weights != backlog.weights).any():
        # The shares follow the new weights from here on, and make up for nothing that came before.
        backlog = replace(backlog.unplanned(rules), weights=weights, served=0 * weights)
    while True:
        if rules.groups_by_length and not backlog.grouped:
            backlog = _group(backlog, rules, is_over_memory_limit)
        ready = _ready_updates(backlog, rules)
        if ready.number or ready.is_last:
            return Planned(backlog, ready)
        taken, short = take(backlog, rules)
        if taken is None:
            return Planned(backlog, None, short)
        backlog = taken


def window_size(backlog: Backlog, rules: Rules) -> int | None:
    """The items that are bundled next. None where they are not bundled, and any number will do."""
    if rules.max_tokens and rules.groups_by_length:
        return _SORTED_AT_ONCE
    return int(np.clip(backlog.taken, FIRST_WINDOW, WINDOW)) if rules.bundles_rows else None


def take(backlog: Backlog, rules: Rules) -> tuple[Backlog | None, int]:
    """Mixes the next window of items and bundles them. Gives None, and the source to read, if it is not all there."""
    items, ends, short = _mixed(backlog, rules)
    if (size := window_size(backlog, rules)) is not None:
        filled = int(np.searchsorted(np.cumsum(items["length"]), _WINDOW_TOKENS)) + FIRST_WINDOW
        size = min(size, filled) if rules.packing else size
        if rules.max_tokens and rules.groups_by_length and len(items):
            size = max(FIRST_WINDOW, min(size, updates.before_a_new_pass(Bundles.singly(items))))
        # Rows that fall due with a source's last one go with it, so a window never ends among them.
        if len(items) > size + len(backlog.waiting):
            items = items[:size]
            ends = False
        elif not ends:
            return None, short
    if not len(items) and not ends:
        return None, short
    counts = np.bincount(items["source"], minlength=len(backlog.waiting))
    backlog = replace(
        backlog,
        waiting=tuple(own[count:] for own, count in zip(backlog.waiting, counts, strict=True)),
        served=backlog.served_after(items, rules),
        taken=backlog.taken + len(items),
        ended=ends,
    )
    bundles, carry = _bundled(joined([backlog.carry.items, items]), backlog, rules)
    return replace(backlog, queue=backlog.queue + bundles, carry=carry), short


def _mixed(backlog: Backlog, rules: Rules) -> tuple[np.ndarray, bool, int]:
    """The waiting items in the mix's order, as far as that is known; whether the epoch ends there; who is short."""
    mixing = rules.mixing
    live = np.flatnonzero(backlog.weights)
    to_goal = [
        int(np.searchsorted(own["pass"], goal, "right")) if reading > goal else None
        for own, reading, goal in zip(backlog.waiting, backlog.reading, backlog.goals, strict=True)
    ]
    is_awaited = any(to_goal[source] != 0 for source in np.flatnonzero(mixing.come_later(backlog.counter)))
    # An epoch must end on a batch that is known to be its last, also when new weights or a resume leave it nothing
    # to do. If an update has been begun, the rest of that will do.
    fewest = 0
    if backlog.has_steps and not backlog.ended:
        needed = backlog.begun or rules.shape.kept_back
        fewest = needed - len(backlog.queue.items) - len(backlog.carry.items)
    order, ends, short = mix.choose(
        [mix.Waiting(mixing.amounts(backlog.waiting[source]), to_goal[source]) for source in live],
        backlog.served[live],
        backlog.weights[live],
        mixing.stop,
        may_end=not (mixing.stop == "all" and is_awaited),
        fewest=fewest,
    )
    counts = np.bincount(order, minlength=len(live))
    by_source = joined(backlog.waiting[source][:count] for source, count in zip(live, counts, strict=True))
    index_by_source = np.empty_like(order)
    index_by_source[np.argsort(order, kind="stable")] = np.arange(len(order))
    return by_source.take(index_by_source) if len(live) > 1 else by_source, ends, int(live[short])


def _bundled(items: np.ndarray, backlog: Backlog, rules: Rules) -> tuple[Bundles, Bundles]:
    """The window's bundles in the order in which to train them, and those that wait for the next window."""
    if not rules.bundles_rows or not len(items):
        return Bundles.singly(items), NO_BUNDLES
    rng = generator("bundles", rules.seed, backlog.epoch, backlog.taken)
    is_mix = len(backlog.waiting) > 1
    if rules.packing:
        packs, carry = pack.pack(items, rules.packing, is_mix, backlog.ended)
        if isinstance(rules.packing, Wrapping) or not len(packs):
            return packs, carry
        if is_mix:
            return _in_even_shares(packs, carry, backlog, rules)
        return packs.take(rng.permutation(len(packs))), carry  # the packer's order is by length, which would bias
    assert rules.max_tokens is not None
    if rules.groups_by_length:
        items = items.take(np.argsort(-items["length"], kind="stable"))
    batches = Bundles(items, pack.fill_batches(items["length"], rules.max_tokens, rules.max_rows))
    if rules.groups_by_length:
        return batches.take(rng.permutation(len(batches))), NO_BUNDLES
    full = len(batches) if backlog.ended else len(batches) - 1
    return batches.slice(0, full), batches.slice(full)


def _in_even_shares(packs: Bundles, carry: Bundles, backlog: Backlog, rules: Rules) -> tuple[Bundles, Bundles]:
    """Orders a mix's packs so that the shares hold after each. The last ones wait if they would put the shares off."""
    items, mixing = packs.items, rules.mixing
    amounts = mix.amounts_by_source(items["source"], mixing.amounts(items), packs.numbers(), len(backlog.waiting))
    before = backlog.served_before(joined([items, carry.items]), rules)
    order = np.empty(len(packs), np.int64)
    errors = np.empty(len(packs))
    for start, stop in pairwise(pack.run_bounds(packs).tolist()):
        own, errors[start:stop] = mix.even_order(amounts[start:stop], before, backlog.weights / backlog.weights.sum())
        order[start:stop] = start + own
        before = before + amounts[start:stop].sum(axis=0)
    is_even = errors <= amounts.sum(axis=1).max() / 2
    count = len(order)
    if not backlog.ended:
        count = max(np.flatnonzero(is_even).max(initial=-1) + 1, len(order) - _MOST_HELD)
    held = packs.take(np.sort(order[count:]))
    has_several_runs = len(pack.run_bounds(packs + carry)) > 2
    return packs.take(order[:count]), held + carry if has_several_runs else carry + held


def _group(backlog: Backlog, rules: Rules, is_over_memory_limit: bool) -> Backlog:
    """Groups a window at the front of the queue by length. It ends where a stage or a pass over a source does."""
    shape = rules.shape
    rest = backlog.queue.slice(0, backlog.begun)
    queue = backlog.queue
    if len(rest):
        return replace(backlog, grouped=len(rest))
    is_all = len(queue) < shape.window + shape.kept_back
    must_go_on = is_over_memory_limit and len(queue) >= shape.size + shape.kept_back
    waits_for_more = is_all and not backlog.ended and not must_go_on
    if not len(queue) or waits_for_more:
        return backlog
    size = len(queue) if is_all else shape.window
    size = min(size, (rules.updates_to_next_stage(backlog.counter) or size) * shape.size)
    size = max(min(size, shape.size), updates.before_a_new_pass(queue.slice(0, size)))
    # The cheapest bundles make the short last update, unless that is dropped.
    if size < len(queue) or not backlog.ended or shape.drop_last:
        size = min(size, len(queue) - (0 if backlog.ended else shape.kept_back)) // shape.size * shape.size
    # The counter will not do for a seed: in a torch loop it counts steps, which depend on the number of ranks.
    window = queue.slice(0, size)
    rng = generator("groups", rules.seed, backlog.epoch, backlog.tallied_bundles // shape.size)
    if size:
        window = updates.group_by_length(window, _costs(window, rules), shape.size, rules.mixing, rng)
    return replace(backlog, queue=window + queue.slice(size), grouped=size or len(queue))


def _costs(bundles: Bundles, rules: Rules) -> np.ndarray:
    """What bundles are compared by: a pack's cost, or the length that a batch is padded to."""
    lengths = bundles.items["length"]
    return (
        bundles.sums(rules.cost.of_documents(lengths))
        if rules.packing
        else np.maximum.reduceat(lengths, bundles.bounds[:-1])
    )


def _ready_updates(backlog: Backlog, rules: Rules) -> Updates:
    """The updates that the queue settles, up to the end of the stage and of what has been grouped."""
    cut = updates.cut_updates(backlog.queue, rules.shape, backlog.begun, backlog.ended, backlog.has_steps)
    count = min(cut.number, rules.updates_to_next_stage(backlog.counter) or cut.number)
    if rules.groups_by_length and backlog.grouped < len(backlog.queue):
        count = min(count, int(np.searchsorted(cut.edges[:-1], backlog.grouped)))
    return cut if count == cut.number else Updates(cut.bundles.slice(0, cut.edges[count]), cut.edges[: count + 1])
