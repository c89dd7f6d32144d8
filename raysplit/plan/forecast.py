"""How many bundles are still to come, for the learning rate.

It goes by what has been trained and planned, and never by what has merely been read. So where the updates are
repeatable, the learning rates are too.
"""

from collections.abc import Sequence

import numpy as np

from raysplit.plan.backlog import Backlog, Rules, sum_by_source, tallied
from raysplit.plan.items import ROW, joined

_MOST_EPOCHS = 8  # that are followed past the last stage. Later ones are taken to be like the last of those
_SLACK = 1e-6  # of a pass


def forecast(
    backlog: Backlog, rules: Rules, sizes: Sequence[int | None], epochs: int, is_repeatable: bool
) -> list[float] | None:
    """The bundles left in this epoch, and those of some of the `epochs` after it. None if a source's size is unknown.

    `sizes` are the sources' rows, or estimates of them.
    """
    mixing, counter = rules.mixing, backlog.counter
    is_used = (mixing.weights_at(counter) > 0) | mixing.come_later(counter)
    if any(size is None for size, used in zip(sizes, is_used, strict=True) if used):
        return None
    is_settled = rules.bundles_rows or not is_repeatable  # the whole queue, and not only what has been grouped
    ahead = backlog.queue if is_settled else backlog.queue.slice(0, backlog.grouped)
    items = joined([ahead.items, backlog.carry.items])
    tally = tallied(backlog.tally, items, mixing)
    rows = np.array([size or 1 for size in sizes], float)
    reached = tally["pass"] * rows + tally["shuffled_place"] / ROW
    # For each source row that is used up: the amount that the weights count, and the bundles that it makes.
    used_up = np.where(tally["rows"] > 0, reached - tally["from_pass"] * rows - tally["from_place"] / ROW, 0).clip(0)
    amount = _ratios(tally["amount"], used_up)
    bundles = backlog.tallied_bundles + len(ahead) + len(backlog.carry)
    made = tally["length"] * bundles / max(1, tally["length"].sum()) if rules.bundles_rows else tally["rows"] / ROW
    trained_to = reached - sum_by_source(items, mixing.amounts(items), len(rows)) / amount
    found = _follow(
        trained_to / rows, backlog.goals, amount * rows, _ratios(made, used_up) * rows, counter, rules, epochs
    )
    found[0] = max(found[0], backlog.counted)  # a resume may hold rows whose source rows are all used up
    to_stage = rules.updates_to_next_stage(counter)
    is_all = backlog.ended and len(ahead) == len(backlog.queue)
    starts_a_stage = (backlog.weights != mixing.weights_at(counter)).any()  # so the queue is about to be planned anew
    if is_all and not starts_a_stage and (to_stage or np.inf) * rules.shape.size >= len(ahead):
        found[0] = len(ahead) + backlog.counted
    return found


def reached_by_count(tally: np.ndarray, at_the_resume: np.ndarray, has_changed: np.ndarray) -> np.ndarray:
    """In a source that has changed, the trained rows lie anywhere. So how far it is used up goes by their number."""
    first = at_the_resume
    is_counted = has_changed & (tally["pass"] == first["from_pass"]) & (first["rows"] > 0)
    per_row = (first["shuffled_place"] - first["from_place"]) / np.maximum(1, first["rows"])
    tally = tally.copy()
    tally["shuffled_place"][is_counted] = (first["from_place"] + per_row * tally["rows"])[is_counted]
    return tally


def _ratios(counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """By source. One that has not been seen yet is taken to be like the others."""
    is_seen = (rows > 0) & (counts > 0)
    usual = counts[is_seen].sum() / rows[is_seen].sum() if is_seen.any() else 1.0
    return np.where(is_seen, counts / np.where(is_seen, rows, 1), usual)


def _follow(
    passes: np.ndarray,
    goals: np.ndarray,
    amounts: np.ndarray,
    bundles: np.ndarray,
    counter: int,
    rules: Rules,
    epochs: int,
) -> list[float]:
    """Runs the mix's clock through its stages. `amounts` and `bundles` are those of a whole pass over each source."""
    mixing = rules.mixing
    found = [0.0]
    after_the_stages = 0
    while True:
        speeds = mixing.weights_at(counter) / amounts  # passes in a tick
        left = (goals + 1 - passes).clip(0)
        is_live = speeds > 0
        ticks = (min if mixing.stop == "first" else max)(left[is_live] / speeds[is_live])
        if mixing.stop == "all" and (left[mixing.come_later(counter)] > _SLACK).any():
            ticks = np.inf
        to_stage = rules.updates_to_next_stage(counter)
        rate = speeds @ bundles
        if to_stage is not None and ticks * rate > to_stage * rules.shape.size:
            passes = passes + speeds * to_stage * rules.shape.size / rate
            found[-1] += to_stage * rules.shape.size
            counter += to_stage * rules.counts_per_update
            continue
        found[-1] += float(ticks * rate)
        if to_stage is None:
            after_the_stages += 1
        if len(found) > epochs or after_the_stages > _MOST_EPOCHS:
            return found
        passes = passes + speeds * ticks
        counter += max(1, int(np.ceil(ticks * rate / rules.shape.size - _SLACK))) * rules.counts_per_update
        goals = np.ceil(passes - _SLACK) if mixing.stop == "first" else np.floor(passes + _SLACK)
        found.append(0.0)
