"""`raysplit plan`: what a run would do."""

import argparse
import contextlib
import itertools
import json
import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raysplit.cli.config import rewards
from raysplit.cli.config.job import Job
from raysplit.cli.config.reading import read_job
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.plan import view
from raysplit.cli.plan.epoch import Rehearsal
from raysplit.cli.plan.folding import why_not_folded
from raysplit.cli.plan.measure import Measured, measure
from raysplit.cli.plan.showing import first_rows
from raysplit.cli.plan.weightless import weightless_trainer
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.hf.data.finishing import for_the_trainer
from raysplit.hf.data.opening import TRAINING, open_stream
from raysplit.hf.data.steps import RowFootprints, fitted_steps
from raysplit.hf.parallel.ulysses import check_ulysses
from raysplit.hf.train.run import NO_LOSS_FIX
from raysplit.hf.trl.accounting import Cut
from raysplit.hf.trl.prompts import Generations
from raysplit.plan.balance import CostModel
from raysplit.plan.items import ITEM
from raysplit.plan.pack import Packing, cut_to_fit, pack
from raysplit.record.notes import (
    EMPTY_TEXT,
    EQUAL_SIDES,
    EXCLUDED,
    NO_LOSS,
    PROSE_MISSING,
    SAME_SIDES,
    TOO_LONG,
    VALUE_MISSING,
    Note,
)
from raysplit.stream.findings import all_the_same
from raysplit.stream.options import Options, SkipRules
from raysplit.stream.stats import Stats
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
        report, lengths = plan(job := read_job(flags), flags.show)
        if flags.plot:
            view.plot(report, lengths, flags.plot)
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        view.show(report)
    for of_set, found in itertools.groupby(report["bad_rows"], lambda each: each.get("eval_set")):
        bad = list(found)
        rows = report["rows_read"] if of_set is None else report["eval_rows"][of_set]
        if not SkipRules.of(None, job.max_bad_rows).allows(len(bad), rows):
            first = view.bad_row(bad[0]).rstrip(".")
            count = f"{len(bad):,} bad row{'s' * (len(bad) > 1)}"
            raise InputError(
                f"{first}. That is the first of {count}, and max_bad_rows is {job.max_bad_rows:g}. "
                f"To pass over them, pass --max_bad_rows {len(bad)}."
            )
    if report["equal_pairs"] == report["rows"] - report["too_long_rows"]:
        raise all_the_same(report["equal_pairs"], report["equal_once_cut"])
    return 0


def plan(job: Job, show: int = 0) -> tuple[dict[str, Any], np.ndarray]:
    """The report on the first epoch, and the length of every row."""
    corpora, held_out = job.corpora(any_bad_rows=True)
    world = job.most_workers or (job.distributed_config or {}).get("fsdp_size") or torch.cuda.device_count() or 2
    if world > MAX_WORKERS:
        raise InputError(f"plan follows up to {MAX_WORKERS:,} workers. Ask for fewer than {world:,}.")
    job, deepspeed = replace(job, workers=world), job.batch_sizes(world)
    rewards.load(job.reward_funcs or ())
    job.loader.check(job.merge_adapter, installed_here=False)
    trainer = weightless_trainer(job, corpora)
    args, parts = trainer.args, for_the_trainer(trainer, job.kind, trainer.train_dataset).parts
    max_length = getattr(args, "max_length", None)
    cut = Cut.of(args, trainer.train_dataset.recipe.packing)
    tokenizer = trainer.processing_class
    shown = [row for name in parts for row in first_rows(corpora[name], parts[name].recipe, cut, tokenizer, show)]
    rehearsal = rehearsal_of(job, trainer, corpora, world)
    options, measured = rehearsal.options, rehearsal.measured
    kinds = sum((each.kinds for each in measured.values()), Counter[str]())
    evaluated = _evaluated(job, held_out, options, cut)
    for name, each in [*measured.items(), *evaluated.items()]:
        for warning in each.remarks.untold(f"the {each.read:,} rows{f' of {name}' * bool(name)}"):
            logger.warning("%s", warning)
    for name, each in measured.items():
        if not (each.lengths if job.kind.generates else each.any_loss):
            view.show_rows(shown)
            if bad := measured[name].bad:
                raise InputError(str(bad[0]))
            rows = f"{corpora[name].files.rows:,} rows{f' of {name}' * bool(name)}"
            raise InputError(f"No token has loss in the {rows}. {NO_LOSS_FIX}")
    stats, updates, useful_share = rehearsal.outcome()
    if not stats.steps:
        raise InputError("There are no batches: dataloader_drop_last drops every row. Use smaller batches.")
    of_generations = {}
    if job.kind.generates:
        sizes = Generations.of(args, 1)
        of_generations = {"prompts": stats.rows, "generations": stats.steps, "prompts_per_generation": sizes.prompts}
        stats.steps = stats.steps * sizes.steps
        stats.filler = 0
        updates = math.ceil(stats.steps / sizes.accumulation)
    lengths = np.concatenate([each.lengths for each in measured.values()])
    total_updates = args.max_steps if args.max_steps > 0 else math.ceil(updates * args.num_train_epochs)
    shares = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    turns = np.arange(len(lengths)) // next(iter(corpora.values())).files.block_rows % world
    report = {
        "rows": len(lengths),
        "tokens": int(lengths.sum()),
        "loss_tokens": sum(each.loss_tokens for each in measured.values()),
        "steps": stats.steps,
        "updates": updates,
        "total_updates": total_updates,
        **of_generations,
        "method": job.method,
        "workers": world,
        "data_parallel_size": job.parallelism.data_parallel_size(world),
        "global_batch": job.global_batch_size or deepspeed["train_batch_size"],
        "max_length": max_length,
        "packing": args.packing_strategy if options.batches.packing else None,
        "strategy": args.train_sampling_strategy,
        "lengths": {name: round(np.percentile(lengths, share)) for name, share in shares.items()},
        "rows_read": sum(each.read for each in measured.values()),
        "empty_rows": kinds[EMPTY_TEXT],
        "excluded_rows": kinds[EXCLUDED],
        "bad_rows": [
            *(_bad_row(note) for each in measured.values() for note in each.bad),
            *({**_bad_row(note), "eval_set": name} for name, each in evaluated.items() for note in each.bad),
        ],
        "dropped_rows": stats.dropped + sum(each.stats.dropped for each in measured.values()) - kinds[EMPTY_TEXT],
        "rows_over_max_length": int((lengths > (max_length or math.inf)).sum()),
        "no_loss_rows": kinds[NO_LOSS],
        "too_long_rows": kinds[TOO_LONG],
        "equal_pairs": kinds[SAME_SIDES] + kinds[EQUAL_SIDES],
        "equal_once_cut": kinds[SAME_SIDES],
        "left_out": _left_out(measured),
        "split_rows": stats.split,
        "truncated_tokens": stats.truncated,
        "trained_tokens": stats.tokens,
        "fill": stats.fill,
        "filler_batches": stats.filler,
        "useful_share": useful_share,
        "folded": rehearsal.is_folded,
        "why_not_folded": why_not_folded(job),
        "sources": _sources(job, measured, stats, total_updates / updates),
        "eval_rows": {name: each.read for name, each in evaluated.items()},
        "deepspeed": deepspeed,
        "per_worker": per_worker(
            [lengths[turns == rank].tolist() for rank in range(world)],
            options.batches.packing,
            deepspeed["train_micro_batch_size_per_gpu"],
        ),
        "shown": shown,
    }
    return report, lengths


def rehearsal_of(job: Job, trainer: Any, corpora: dict[str, Corpus], world: int) -> Rehearsal:
    stream = open_stream(trainer, job.kind, trainer.train_dataset, TRAINING)
    config = job.loader.config()
    is_folded = why_not_folded(job) is None
    if fitted := fitted_steps(trainer, job.kind, stream, config, is_folded):
        stream.fit_steps(fitted)
    batches = replace(stream.batches, cost_model=CostModel(hidden_size(config)))
    options = replace(stream.options, batches=batches)
    if not (fitted or batches.packing or job.kind.generates or job.kind.row == "labelled"):
        options = replace(options, footprints=RowFootprints.of(trainer, is_folded))
    if job.parallelism.sequence > 1:
        check_ulysses(batches)
    cut = Cut.of(trainer.args, batches.packing)
    measured = {
        name: measure(corpora[name], part.recipe, options, cut, part.source.skip_rules.exclusion.lines_for(name))
        for name, part in for_the_trainer(trainer, job.kind, trainer.train_dataset).parts.items()
    }
    width = 1 if job.kind.generates else job.parallelism.data_parallel_size(world)
    return Rehearsal(stream.sources, trainer.train_dataset.mix, corpora, measured, options, width, is_folded)


def _evaluated(job: Job, held_out: Mapping[str, Corpus], options: Options, cut: Cut) -> dict[str, Measured]:
    """A bad row would stop the run at its first evaluation, so these are read through too."""
    found = {}
    for name, corpus in held_out.items():
        trainer = weightless_trainer(job, {"": corpus})
        recipe = for_the_trainer(trainer, job.kind, trainer.train_dataset).recipe
        found[name or "eval"] = measure(corpus, recipe, options, cut, ())
    return found


def _left_out(measured: Mapping[str, Measured]) -> dict[str, Any]:
    """By column, or key of a turn. The place is that of the first row with prose there, if any has."""
    found: dict[str, Any] = {}
    for kind in (PROSE_MISSING, VALUE_MISSING):
        for each in measured.values():
            for (own, key), remark in each.remarks.found.items():
                if own == kind:
                    entry = found.setdefault(key, {"rows": 0, "place": remark.first, "prose": kind == PROSE_MISSING})
                    entry["rows"] += remark.rows
    return found


def _bad_row(note: Note) -> dict[str, Any]:
    return {"place": note.row_name, "reason": note.reason}


def _sources(job: Job, measured: Mapping[str, Measured], epoch: Stats, epochs: float) -> dict[str, Any]:
    found = {}
    by = job.mix_by or "rows"
    for name, own in epoch.sources.items():
        passes = own.rows / max(1, len(measured[name].items))
        found[name] = {
            "rows": len(measured[name].lengths),
            "tokens": sum(measured[name].lengths),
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
        rows = np.zeros(len(lengths[start : start + _TRL_BATCH]), ITEM)
        rows["length"] = np.clip(
            lengths[start : start + _TRL_BATCH], 0, packing.max_length if packing.overflow == "truncate" else None
        )
        packs, _ = pack(cut_to_fit(rows[rows["length"] > 0], packing), packing, in_order=False, is_last=True)
        sizes += packs.sums(packs.items["length"]).tolist()
    return sizes
