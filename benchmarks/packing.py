"""How tight the packs are, against the arithmetic bound and `trl.pack_dataset`, and how fast they are made."""

import math
import statistics
import time

import datasets
import numpy as np
import pyarrow as pa
import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, on_workers, ratio, seconds, stream, take_turns
from raysplit.stream.stats import Stats

WORKERS, TURNS, BATCH = 3, 5, 8
LENGTHS = {"shuffled": 2048, "in file order": 2048, "gsm8k": 512}


def epoch(name):
    packs = stream(name, batch_size=1, packing=raysplit.Packing(LENGTHS[name]))
    for _ in packs:
        pass
    return packs.stats


def pack_all(table):
    """With the cutting, and the padding to tensors."""
    packing = raysplit.Packing(512, flatten=True)
    return list(raysplit.iter_torch_batches([table], batch_size=BATCH, packing=packing, resumable=False))


def trls_tensors(rows):
    """TRL's packs, through its collator, in batches of the same size."""
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    packs = trl.pack_dataset(rows, 512).to_list()
    return [collate(packs[start : start + BATCH]) for start in range(0, len(packs), BATCH)]


def measure():
    datasets.disable_progress_bars()
    lengths, documents = data.t0_lengths(), data.tokenizer()(data.gsm8k_texts())["input_ids"]
    gsm8k = pa.table({"input_ids": [tokens for tokens in documents if len(tokens) <= 512]})
    shuffled = np.random.default_rng(0).permutation(lengths)
    tables = {"shuffled": data.token_rows(shuffled), "in file order": data.token_rows(lengths), "gsm8k": gsm8k}
    sets = {name: data.in_blocks(table) for name, table in tables.items()}
    ranks = on_workers(lambda: {name: epoch(name) for name in tables}, WORKERS, sets, ordered=True)
    totals = {name: Stats.total(rank[name] for rank in ranks) for name in tables}

    bound = math.ceil(lengths.sum() / 2048 / WORKERS)
    for name, target in (("shuffled", 0.995), ("in file order", 0)):
        assert totals[name].tokens == lengths.sum()
        steps = ranks[0][name].steps
        result = f"{bound / steps:.2%} of the bound ({steps:,} steps against {bound:,})"
        yield Figure(f"T0 lengths, {name}", result, f"at least {target:.1%}" * bool(target), bound / steps >= target)

    rows, ours = datasets.Dataset(gsm8k), totals["gsm8k"]
    assert (ours.rows, ours.split, ours.truncated) == (gsm8k.num_rows, 0, 0)
    theirs = ours.tokens / 512 / len(trl.pack_dataset(rows, 512))
    result = f"{ours.fill:.2%} against TRL's {theirs:.2%}"
    yield Figure(f"fill at 512 tokens, {ours.rows:,} GSM8K rows", result, "at least 99.3%", ours.fill >= 0.993)

    contenders = {
        "TRL": lambda: seconds(lambda: trls_tensors(rows), time.process_time),
        "ours": lambda: seconds(lambda: pack_all(gsm8k), time.process_time),
    }
    times = take_turns(contenders, TURNS)
    gain, speed = ratio(times, "TRL", "ours"), {name: len(rows) / statistics.median(times[name]) for name in times}
    result = f"{gain:.1f}x TRL's ({speed['ours']:,.0f} against {speed['TRL']:,.0f})"
    yield Figure("rows to packed tensors in a CPU second", result, "at least 1x", gain >= 1)
