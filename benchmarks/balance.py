"""How much of the steps is useful under each strategy, beside transformers' sampler, and what planning costs."""

import statistics
import time

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import BatchRebalanceSampler

from benchmarks.data import t0_lengths
from benchmarks.harness import Figure, seconds
from raysplit.core import binpack
from raysplit.core.balance import CostModel
from raysplit.core.strategy import Strategy

SHARES = [(2, 8, 4, "update", 0.82), (8, 8, 1, "update", 0.70), (8, 4, 4, "update", 0.84), (8, 8, 1, "window", 0.94)]
WIDTH = 2048


def useful(strategy, numbers, world):
    steps = len(numbers) // (world * strategy.batch_size * strategy.update_steps) * strategy.update_steps
    sizes = np.full((steps, world), strategy.batch_size)
    return strategy.useful_share(np.split(numbers[: sizes.sum()], world), sizes)


def samplers_share(lengths, world, batch_size, accumulation):
    size = world * batch_size * accumulation
    ranks = [
        BatchRebalanceSampler(lengths.tolist(), size, world, accumulation, False, rank=rank) for rank in range(world)
    ]
    paid = sum(max(len(batch) * lengths[batch].max() for batch in step) for step in zip(*ranks, strict=True))
    return lengths[: len(lengths) // size * size].sum() / world / paid


def pack_costs(lengths, rng):
    """Packed 1,024 rows at a time and shuffled, as the stream does."""
    model, costs = CostModel(WIDTH), []
    for part in np.array_split(lengths, len(lengths) // 1024):
        packs = [part[group] for group in binpack.assign(part.tolist(), 8192)]
        costs += [model.of(pack).sum() for pack in packs if pack.sum() > 0.99 * 8192]  # the rest wait to be filled up
    return rng.permutation(costs)


def planning_ms(lengths, world, rng):
    """For each update of 8 x 4 rows on a rank, as many at once as the stream plans."""
    strategy = Strategy(balance="update", batch_size=8, update_steps=4, model=CostModel(WIDTH))
    sizes = np.full((strategy.stretch(8 * world)[1], world), 8)
    times = [seconds(lambda: strategy.plan(rng.choice(lengths, sizes.sum()), sizes, rng)) for _ in range(7)]
    return 1000 * statistics.median(times) / (len(sizes) / 4), sizes.sum() * 8


def cost_model_errors():
    """One layer, forward and backward, on 8,192 tokens in documents of one length."""
    width, lengths = 256, np.array([128, 512, 2048, 4096, 8192])
    sizes = {"hidden_size": width, "intermediate_size": 704, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes))

    def step(length):
        model(torch.ones(8192 // length, length, dtype=torch.long), use_cache=False).last_hidden_state.sum().backward()

    turns = [[seconds(lambda n=n: step(n), time.process_time) for n in lengths.tolist()] for _ in range(3)]
    measured, predicted = np.median(turns, axis=0), CostModel(width).of(lengths) / lengths
    return lengths, measured / measured[0], predicted / predicted[0]


def measure():
    rng = np.random.default_rng(0)
    whole = rng.permutation(t0_lengths())
    lengths = whole.clip(max=2048)
    for world, batch_size, accumulation, way, target in SHARES:
        plain, ours = (
            useful(
                Strategy(balance=each, batch_size=batch_size, update_steps=accumulation, model=CostModel(WIDTH)),
                lengths,
                world,
            )
            for each in (None, way)
        )
        theirs = (
            f", transformers {samplers_share(lengths, world, batch_size, accumulation):.1%}" if way == "update" else ""
        )
        name = f"useful share, {world} x {batch_size} x {accumulation}, balance={way}"
        yield Figure(name, f"{ours:.1%} (unbalanced {plain:.1%}{theirs})", f"at least {target:.0%}", ours >= target)
    costs = np.concatenate([pack_costs(rng.permutation(whole).clip(max=8192), rng) for _ in range(4)])
    for way, target in ((None, 1), ("update", 0.06), ("window", 0.02)):
        idle = 1 - useful(Strategy(balance=way, batch_size=1, update_steps=4, packed=True), costs, 32)
        yield Figure(
            f"idle time, packs of 8,192 on 32 ranks, balance={way}",
            f"{idle:.1%}",
            f"under {target:.0%}" * bool(way),
            idle < target,
        )
    for world, target in ((64, 10), (1024, 100)):
        taken, gathered = planning_ms(lengths, world, rng)
        yield Figure(
            f"planning an update on {world:,} ranks",
            f"{taken:.1f} ms, gathering {gathered // 1024} KiB",
            f"under {target} ms",
            taken < target,
        )
    for length, measured, predicted in zip(*cost_model_errors(), strict=True):
        yield Figure(
            f"a step on documents of {length:,} tokens, against 128",
            f"{measured:.2f}x; the cost model says {predicted:.2f}x",
        )
