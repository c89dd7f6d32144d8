"""How much of the steps is useful under each strategy, beside transformers' sampler, and what planning costs."""

import statistics
import time

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import BatchRebalanceSampler

from benchmarks.data import t0_lengths
from benchmarks.harness import Figure, seconds
from raysplit import Packing
from raysplit.hf.fold import layout
from raysplit.plan import deal
from raysplit.plan.balance import CostModel
from raysplit.plan.deal import StepRoom
from tests.helpers.planning import plan_epoch

SHARES = [(2, 8, 4, "update", 0.82), (8, 8, 1, "update", 0.70), (8, 4, 4, "update", 0.84), (8, 8, 1, "window", 0.94)]
FOLDED_SHARES = [(2, 8, 4, 0.98), (8, 8, 1, 0.95), (8, 4, 4, 0.98)]
MODEL = CostModel(2048)


def useful(lengths, world, **settings):
    """Of all updates but the epoch's last, which may be short."""
    real = paid = 0
    is_padded = not settings.keys() & {"packing", "step_room"}
    for updates, dealt in plan_epoch(lengths, world, cost_model=MODEL, drop_last=True, **settings):
        own = updates.bundles.items["length"]
        costs = MODEL.of(own) if "packing" in settings else own
        real, paid = real + costs.sum(), paid + deal.paid(costs, dealt.items, world, is_padded)
    return real / paid


def samplers_share(lengths, world, batch_size, accumulation):
    size = world * batch_size * accumulation
    ranks = [
        BatchRebalanceSampler(lengths.tolist(), size, world, accumulation, False, rank=rank) for rank in range(world)
    ]
    paid = sum(max(len(batch) * lengths[batch].max() for batch in step) for step in zip(*ranks, strict=True))
    return lengths[: len(lengths) // size * size].sum() / world / paid


def planning_ms(lengths, world, **settings):
    """For each update of an epoch, from the rows' numbers to their ranks."""

    def once():
        began = time.perf_counter()
        updates = sum(each.number for each, _ in plan_epoch(lengths, world, 1 << 15, cost_model=MODEL, **settings))
        return (time.perf_counter() - began) / updates

    return 1000 * statistics.median(once() for _ in range(5))


def layout_ms(rows):
    """For a batch of 16,000 tokens in so many rows, of which half begin alike."""
    rng = np.random.default_rng(0)
    lengths = 1 + rng.multinomial(16_000 - rows, rng.dirichlet([2] * rows))
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = rng.integers(0, 50_000, mask.shape)
    tokens[::2, : lengths.mean().astype(int) // 2] = 7

    def once():
        found = layout.padded_rows(mask)
        layout.lay_out(tokens.ravel(), layout.from_zero(found, mask.size), found, True, np.zeros(0, np.int64))

    return 1000 * statistics.median(seconds(once) for _ in range(101))


def folded_figures(lengths, rng):
    for rows in (8, 100, 1000):
        taken = layout_ms(rows)
        yield Figure(f"the layout of 16,000 tokens in {rows} rows", f"{taken:.1f} ms", "under 2 ms", taken < 2)
    untuned = rng.lognormal(5.8, 0.7, len(lengths)).astype(int).clip(1, 4096)
    fused, with_logits = StepRoom(padded_factor=4), StepRoom()
    for world, batch_size, accumulation, target in FOLDED_SHARES:
        sizes = {"batch_size": batch_size, "accumulation": accumulation}
        cases = (lengths, fused), (lengths, with_logits), (untuned, fused)
        ours, plain, other = (useful(own, world, step_room=room, **sizes) for own, room in cases)
        plan = list(plan_epoch(lengths, world, step_room=fused, **sizes))
        steps = sum(len(dealt.sizes) for _, dealt in plan) / sum(updates.number for updates, _ in plan)
        result = f"{ours:.1%} in {steps:.2f} steps (with logits {plain:.1%}, log-normal lengths {other:.1%})"
        name = f"useful share, {world} x {batch_size} x {accumulation}, folded"
        yield Figure(name, result, f"at least {target:.0%}", ours >= target)
    for name, own, room in (
        ("T0", lengths, fused),
        ("T0, with logits", lengths, with_logits),
        ("log-normal", untuned, fused),
    ):
        taken = planning_ms(rng.choice(own, 12 * 32 * 1024), 1024, step_room=room, batch_size=8, accumulation=4)
        yield Figure(f"planning a folded update on 1,024 ranks, {name}", f"{taken:.1f} ms", "under 20 ms", taken < 20)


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
    yield from folded_figures(lengths, np.random.default_rng(1))
    for world, batch_size, accumulation, way, target in SHARES:
        sizes = {"batch_size": batch_size, "accumulation": accumulation}
        plain, ours = (useful(lengths, world, balance=each, **sizes) for each in (None, way))
        theirs = (
            f", transformers {samplers_share(lengths, world, batch_size, accumulation):.1%}" if way == "update" else ""
        )
        name = f"useful share, {world} x {batch_size} x {accumulation}, balance={way}"
        yield Figure(name, f"{ours:.1%} (unbalanced {plain:.1%}{theirs})", f"at least {target:.0%}", ours >= target)
    documents = np.concatenate([rng.permutation(whole).clip(max=8192) for _ in range(4)])
    for way, target in ((None, 1), ("update", 0.06), ("window", 0.02)):
        idle = 1 - useful(documents, 32, packing=Packing(8192), batch_size=1, balance=way, accumulation=way and 4)
        yield Figure(
            f"idle time, packs of 8,192 on 32 ranks, balance={way}",
            f"{idle:.1%}",
            f"under {target:.0%}" * bool(way),
            idle < target,
        )
    for world, target in ((64, 10), (1024, 100)):
        taken = planning_ms(rng.choice(lengths, 12 * 32 * world), world, balance="update", batch_size=8, accumulation=4)
        yield Figure(f"planning an update on {world:,} ranks", f"{taken:.1f} ms", f"under {target} ms", taken < target)
    rows = rng.choice(documents, int(12 * 1024 * 8192 / documents.mean()))
    taken = planning_ms(rows, 1024, packing=Packing(8192), batch_size=1, accumulation=1)
    yield Figure("planning and packing an update of 1,024 packs", f"{taken:.0f} ms", "under 100 ms", taken < 100)
    for length, measured, predicted in zip(*cost_model_errors(), strict=True):
        yield Figure(
            f"a step on documents of {length:,} tokens, against 128",
            f"{measured:.2f}x; the cost model says {predicted:.2f}x",
        )
