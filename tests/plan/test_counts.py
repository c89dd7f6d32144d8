"""The plan from counts alone."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raysplit.plan.counts import Holding, plan_round
from raysplit.plan.deal import Batching


@given(
    world=st.sampled_from([1, 2, 3, 7, 64, 1024]),
    most=st.sampled_from([1, 2, 5, 60]),
    batch_size=st.integers(1, 8),
    multiple=st.integers(1, 3),
    last=st.booleans(),
    drop_last=st.booleans(),
    seed=st.integers(0, 99),
)
def test_plans_are_fair_and_lose_nothing(world, most, batch_size, multiple, last, drop_last, seed):
    rng = np.random.default_rng(seed)
    units = rng.integers(0, most + 1, world) * rng.integers(0, 2, world)
    rows = units * rng.integers(1, 3, world)
    batching = Batching(width=world, batch_size=batch_size, update_steps=multiple, multiple=multiple)
    plan = plan_round(
        [Holding(u, r, last) for u, r in zip(units, rows, strict=True)], batching, np.arange(world), drop_last
    )
    held, needs = units + plan.opens, plan.sizes.sum(axis=0)
    assert (held <= rows).all() and len(plan.sizes) % multiple == 0 and (plan.sizes <= batch_size).all()
    assert sum(move.units for move in plan.moves) == np.maximum(needs - held, 0).sum()
    for move in plan.moves:
        held[move.source] -= move.units
        held[move.target] += move.units
    assert (held >= needs).all()
    routes = [plan.route(rank, np.arange(world))[0] for rank in range(world if world < 100 else 0)]
    assert not routes or (sum(each.sizes(len(plan.sizes), world) for each in routes) == plan.sizes).all()
    if last and not drop_last:
        assert (held == needs).all()
        assert (plan.sizes == 0).sum() == max(0, plan.sizes.size - rows.sum())
        assert not len(plan.sizes) or plan.sizes[-1].any()
    else:
        assert (plan.sizes == batch_size).all()
        assert (held - needs).sum() < world * batch_size * multiple * (1 if last else 2)
