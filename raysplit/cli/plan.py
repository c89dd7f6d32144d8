"""`raysplit plan`: what a run would do."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from raysplit.cli import plan_view
from raysplit.cli.config import read_job
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.job import Job
from raysplit.cli.showing import first_rows
from raysplit.cli.simulate import Steps, simulate, strategy_of
from raysplit.cli.simulate_mix import simulate_mix
from raysplit.cli.weightless import weightless_trainer
from raysplit.core.balance import CostModel
from raysplit.core.errors import InputError
from raysplit.core.packing import Packer, Packing, token_counts
from raysplit.core.stats import Stats
from raysplit.health.logs import logger
from raysplit.hf.lengths import STRATEGIES
from raysplit.hf.loader import open_stream
from raysplit.hf.run import NO_LOSS_FIX
from raysplit.hf.ulysses import check_ulysses
from raysplit.stream.options import Options
from raysplit.zero.config import hidden_size

MAX_WORKERS = 1024
_MANY_PASSES = 4
_TRL_BATCH = 1000  # the rows that TRL packs at a time


def run(flags: argparse.Namespace) -> int:
    if flags.plot and not Path(flags.plot).parent.is_dir():
        raise InputError(f"The folder of {flags.plot} does not exist. Make it, or choose another --plot.")
    if flags.show < 0:
        raise InputError(f"--show takes a number of rows, not {flags.show}.")
    with contextlib.redirect_stdout(sys.stderr):
        report, lengths = plan(read_job(flags), flags.show)
        if flags.plot:
            plan_view.plot(report, lengths, flags.plot)
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        plan_view.show(report)
    return 0


def plan(job: Job, show: int = 0) -> tuple[dict[str, Any], np.ndarray]:
    """The report on the first epoch, and the length of every row."""
    corpora, held_out = job.corpora()
    world = job.workers or (job.distributed_config or {}).get("fsdp_size") or torch.cuda.device_count() or 2
    if world > MAX_WORKERS:
        raise InputError(f"plan follows up to {MAX_WORKERS:,} workers. Ask for fewer than {world:,}.")
    deepspeed, takers = job.batch_sizes(world), np.arange(0, world, job.parallelism.group_size)
    job.loader.check(job.merge_adapter, installed_here=False)
    trainer, counted = weightless_trainer(job, corpora)
    args, parts = trainer.args, trainer.train_dataset.parts
    options = open_stream(trainer, trainer.train_dataset, training=True).options
    options = replace(options, cost_model=CostModel(hidden_size(job.loader.config())))
    if job.parallelism.sequence > 1:
        check_ulysses(options)
    shown = [
        row for name in parts for row in first_rows(corpora[name], parts[name].recipe, trainer.processing_class, show)
    ]
    # The sources of a mix are first read one by one, as rows.
    own = (
        (replace(options, packing=None, drop_last=False, padding_free=False), takers[:1], 1)
        if job.is_mixed
        else (options, takers, world)
    )
    measured, steps = {}, {}
    for name, corpus in corpora.items():
        counted[name].empty = 0  # the first rows have been looked at already
        measured[name], steps[name] = simulate(_with_progress(corpus), parts[name].recipe, *own)
        if not measured[name].any_loss:
            plan_view.show_rows(shown)
            raise InputError(
                f"No token has loss in the {corpus.files.rows:,} rows{f' of {name}' * bool(name)}. {NO_LOSS_FIX}"
            )
    by_source = {
        name: np.concatenate([np.array(part, np.int64) for part in each.lengths]) for name, each in measured.items()
    }
    lengths, epoch = np.concatenate(list(by_source.values())), steps.get("")
    if epoch is None:
        epoch = simulate_mix(job, {name: each.numbers[0] for name, each in steps.items()}, options, len(takers))
    total, empty = (
        Stats.total([epoch.stats, *(each.stats for name, each in steps.items() if name)]),
        sum(each.empty for each in counted.values()),
    )
    if not epoch.stats.steps:
        raise InputError("There are no batches: dataloader_drop_last drops every row. Use smaller batches.")
    updates = math.ceil(epoch.stats.steps / args.gradient_accumulation_steps)
    total_updates = args.max_steps if args.max_steps > 0 else math.ceil(updates * args.num_train_epochs)
    shares = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    read = np.array_split(lengths, world) if job.is_mixed else measured[""].lengths
    report = {
        "rows": len(lengths),
        "tokens": int(lengths.sum()),
        "loss_tokens": sum(each.loss_tokens for each in measured.values()),
        "steps": epoch.stats.steps,
        "updates": updates,
        "total_updates": total_updates,
        "method": job.method,
        "workers": world,
        "data_parallel_size": len(takers),
        "max_length": args.max_length,
        "packing": args.packing_strategy if options.packing else None,
        "strategy": args.train_sampling_strategy,
        "lengths": {name: round(np.percentile(lengths, share)) for name, share in shares.items()},
        "empty_rows": empty,
        "dropped_rows": total.dropped - empty,
        "rows_over_max_length": int((lengths > (args.max_length or math.inf)).sum()),
        "split_rows": total.split,
        "truncated_tokens": total.truncated,
        "trained_tokens": epoch.stats.tokens if job.method == "sft" else int(sum(map(np.sum, epoch.numbers))),
        "fill": epoch.stats.fill,
        "filler_batches": epoch.stats.filler,
        "useful_share": _useful_shares(epoch, options),
        "sources": _sources(job, by_source, steps, epoch.stats, total_updates / updates),
        "eval_rows": {name or "eval": sum(map(len, each.files.in_file_order())) for name, each in held_out.items()},
        "deepspeed": deepspeed,
        "per_worker": per_worker([list(each) for each in read], options.packing, args.per_device_train_batch_size),
        "shown": shown,
    }
    return report, lengths


def _useful_shares(epoch: Steps, options: Options) -> dict[str, float]:
    ways: dict[str, Any] = {"unbalanced": None, **STRATEGIES}
    return {
        name: replace(strategy_of(options), balance=way).useful_share(epoch.numbers, epoch.sizes)
        for name, way in ways.items()
    }


def _sources(
    job: Job, lengths: dict[str, np.ndarray], alone: dict[str, Steps], epoch: Stats, epochs: float
) -> dict[str, Any]:
    found, by = {}, job.mix_by or "rows"
    for name, own in epoch.sources.items():
        passes = own.rows / max(1, len(alone[name].numbers[0]))
        found[name] = {
            "rows": len(lengths[name]),
            "tokens": int(lengths[name].sum()),
            "trained_rows": own.rows,
            "trained_tokens": own.tokens,
            "share": getattr(own, by) / sum(getattr(each, by) for each in epoch.sources.values()),
            "passes": passes,
            "total_passes": passes * epochs,
        }
        if passes * epochs > _MANY_PASSES:
            logger.warning(
                "Source %r would be trained on %.1f times over, and the model may learn it by heart. "
                "Lower its weight, or train for less long.",
                name,
                passes * epochs,
            )
    return found


def _with_progress(corpus: Corpus) -> Iterator[pa.Table]:
    with tqdm(total=corpus.files.rows, unit=" rows", desc="Tokenising", delay=2, leave=False) as bar:
        for block in corpus.blocks():
            bar.total = max(bar.total, bar.n + block.num_rows)
            yield block
            bar.update(block.num_rows)


def per_worker(read: list[list[int]], packing: Packing | None, batch_size: int) -> dict[str, Any]:
    """What happens if Ray gives every worker the same number of rows, and each packs its own."""
    each = sum(map(len, read)) // len(read)
    spare = [length for lengths in read for length in lengths[each:]]
    shards = [lengths[:each] + [spare.pop() for _ in range(each - len(lengths))] for lengths in read]
    units = [_pack_sizes(shard, packing) if packing else shard for shard in shards]
    steps = [math.ceil(len(sizes) / batch_size) for sizes in units]
    lost = int(sum(sum(sizes[min(steps) * batch_size :]) for sizes in units))
    return {
        "steps": steps,
        "drift": max(steps) - min(steps),
        "lost_tokens": lost,
        "lost_share": lost / max(1, int(sum(map(sum, units)))),
        "rows_dropped_by_equal_split": len(spare),
    }


def _pack_sizes(lengths: list[int], packing: Packing) -> list[int]:
    sizes: list[int] = []
    for start in range(0, len(lengths), _TRL_BATCH):
        offsets = np.cumsum([0, *lengths[start : start + _TRL_BATCH]])
        rows = pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))})
        packs = Packer(packing).pack(rows, Stats(), flush=True)
        sizes += np.add.reduceat(token_counts(packs.table), packs.bounds[:-1]).tolist() if len(packs) else []
    return sizes
