"""`raysplit plan`: what a run would do."""

import argparse
import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from raysplit.cli import plan_view
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.job import Job, read_job
from raysplit.cli.showing import first_rows
from raysplit.core.errors import InputError
from raysplit.core.packing import Packer, Packing, token_counts
from raysplit.core.stats import Stats
from raysplit.zero.config import batch_sizes

MAX_WORKERS = 1024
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
    corpus = job.corpus(job.data)
    world = job.workers or torch.cuda.device_count() or 2
    if world > MAX_WORKERS:
        raise InputError(f"plan follows up to {MAX_WORKERS:,} workers. Ask for fewer than {world:,}.")
    args = job.driver_config()
    batch_size, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    deepspeed = batch_sizes(job.sft.get("deepspeed") or {}, world, batch_size, accumulation)

    from raysplit.cli.simulate import simulate
    from raysplit.cli.worker import Counted
    from raysplit.hf.loader import open_stream
    from raysplit.hf.run import NO_LOSS_FIX

    examples = Counted(corpus.examples, [next(corpus.files.in_file_order())])
    trainer = _weightless_trainer(job, examples.dataset)
    recipe, options = trainer.train_dataset.recipe, open_stream(trainer, trainer.train_dataset, training=True).options
    shown = first_rows(corpus, recipe, trainer.processing_class, show)
    examples.empty = 0  # the first rows have been looked at already
    run = simulate(_with_progress(corpus), recipe, options, world)
    total, steps = run.stats, run.stats.steps
    if not run.any_loss:
        plan_view.show_rows(shown)
        raise InputError(f"No token has loss in the {corpus.files.rows:,} rows. {NO_LOSS_FIX}")
    if not steps:
        raise InputError("There are no batches: dataloader_drop_last drops every row. Use smaller batches.")
    lengths = np.concatenate([np.array(each, np.int64) for each in run.lengths])
    updates = math.ceil(steps / accumulation)
    shares = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    report = {
        "rows": len(lengths),
        "tokens": int(lengths.sum()),
        "loss_tokens": run.loss_tokens,
        "steps": steps,
        "updates": updates,
        "total_updates": args.max_steps if args.max_steps > 0 else math.ceil(updates * args.num_train_epochs),
        "workers": world,
        "max_length": args.max_length,
        "packing": args.packing_strategy if args.packing else None,
        "lengths": {name: round(np.percentile(lengths, share)) for name, share in shares.items()},
        "empty_rows": examples.empty,
        "dropped_rows": total.dropped - examples.empty,
        "rows_over_max_length": int((lengths > (args.max_length or math.inf)).sum()),
        "split_rows": total.split,
        "truncated_tokens": total.truncated,
        "trained_tokens": total.tokens,
        "fill": total.fill,
        "filler_batches": total.filler,
        "deepspeed": deepspeed,
        "per_worker": per_worker(run.lengths, options.packing, batch_size),
        "shown": shown,
    }
    return report, lengths


def _weightless_trainer(job: Job, dataset: Any) -> Any:
    """TRL decides how rows become tokens. It needs the real tokenizer for that, and any model."""
    import transformers
    import trl

    from raysplit.hf.support import check_trainer

    tokenizer = job.tokenizer()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    with tempfile.TemporaryDirectory() as folder:
        args = replace(job, sft={**job.sft, "output_dir": folder, "eval_strategy": "no", "push_to_hub": False})
        try:
            trainer = trl.SFTTrainer(model, args.driver_config(), train_dataset=dataset, processing_class=tokenizer)
            check_trainer(trainer)
        except InputError:
            raise
        except (ValueError, RuntimeError) as error:
            raise InputError(f"SFTTrainer cannot use these rows with {job.model}: {error}") from error
    return trainer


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
    lost = sum(sum(sizes[min(steps) * batch_size :]) for sizes in units)
    return {
        "steps": steps,
        "drift": max(steps) - min(steps),
        "lost_tokens": lost,
        "lost_share": lost / max(1, sum(map(sum, units))),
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
