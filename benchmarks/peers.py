"""From JSON Lines, shuffled and tokenised, to packs: against Zephon and Grain, in CPU time.

Install them with `pip install -e ".[bench]"`. Each is set up in the way that was fastest of those that its docs give.
"""

import importlib.util
import itertools
import json
import os
import statistics
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, ratio, seconds, spread, take_turns
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet

PACK, COPIES, TURNS, OPEN_PACKS = 2048, 2, 3, 64
PAD = 0  # no text has this token


def ids_of(backend, texts):
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


class Ours:
    def __init__(self, path, backend, on_ray=False):
        if on_ray:
            shard = raysplit.read_files(path, shuffle=True, seed=0)
        else:
            shard = FileSet(find_files([str(path)]), Dialect(), 0).shard()
        self._stream = raysplit.iter_torch_batches(
            shard,
            batch_size=1,
            transform=lambda rows: {"input_ids": ids_of(backend, rows["text"].tolist())},
            packing=raysplit.Packing(PACK, pad_token_id=PAD),
        )
        self.state, self.restore = self._stream.state_dict, self._stream.load_state_dict

    def __iter__(self):
        return (batch["input_ids"][0] for batch in self._stream)


class Zephon:
    def __init__(self, path, backend):
        from zephon import Pipeline
        from zephon.io import Dataset
        from zephon.work import StaticMixtureWorkSource

        rows = sum(1 for _ in path.open())  # it drops a last chunk that is not full
        source = StaticMixtureWorkSource([Dataset.from_path("rows", str(path.parent))], {"rows": 1.0}, rows // 6)
        self._pipeline = (
            Pipeline(source)
            .fetch(max_batch=1024)
            .shuffle(4096, seed=0)
            .map_transform(lambda row: {"input_ids": np.array(ids_of(backend, [row["text"]])[0])})
            .pack_flat(PACK, num_bins=OPEN_PACKS, pad_token_id=PAD, tokens_field="input_ids")
            .options(runner="inline")
        )
        self.state, self.restore = self._pipeline.checkpoint, self._pipeline.restore

    def __iter__(self):
        return (torch.as_tensor(pack.payload["input_ids"]) for pack in self._pipeline)


class Grain:
    def __init__(self, path, backend):
        """It has no source for JSON Lines, so the lines are read into memory."""
        import grain

        rows = (
            grain.MapDataset.source(path.read_bytes().splitlines())
            .shuffle(seed=0)
            .map(lambda line: {"input_ids": np.array(ids_of(backend, [json.loads(line)["text"]])[0])})
            .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        )
        pack = grain.experimental.FirstFitPackIterDataset
        self._packs = iter(pack(rows, length_struct={"input_ids": PACK}, num_packing_bins=OPEN_PACKS))
        self.state, self.restore = self._packs.get_state, self._packs.set_state

    def __iter__(self):
        return (torch.as_tensor(pack["input_ids"]) for pack in self._packs)


def cpu_with_ray():
    """The CPU seconds of this process and of all that it has started."""
    times = [each.cpu_times() for each in psutil.Process().children(recursive=True) if each.is_running()]
    return time.process_time() + sum(sum(each[:4]) for each in times)


def epoch(loader, clock=time.process_time):
    return seconds(lambda: deque(loader(), 0), clock)


def checked(loader, expected):
    """Returns the fill, and a state at 90%. Every token must have come once."""
    packs = torch.stack(list(loader()))
    counts = np.bincount(packs[packs != PAD].numpy(), minlength=len(expected))
    assert np.array_equal(counts, expected), "a loader has lost or repeated tokens"
    stopped = loader()
    deque(itertools.islice(under_way := iter(stopped), len(packs) * 9 // 10), 0)
    state = stopped.state()
    under_way.close()
    return counts.sum() / packs.numel(), state


def resume(loader, state):
    resumed = loader()
    resumed.restore(state)
    next(iter(resumed))


def measure():
    if not all(map(importlib.util.find_spec, ("zephon", "grain"))):
        raise data.MissingData('zephon and grain are not installed. Run pip install -e ".[bench]"')
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    backend, texts = data.tokenizer().backend_tokenizer, data.gsm8k_texts() * COPIES
    expected = np.bincount(np.concatenate(ids_of(backend, texts)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps({"n": n, "text": text}) + "\n" for n, text in enumerate(texts)))
        kinds = {"raysplit": Ours, "zephon": Zephon, "grain": Grain}
        loaders = {name: partial(kind, path, backend) for name, kind in kinds.items()}
        found = {name: checked(loader, expected) for name, loader in loaders.items()}
        on_ray = partial(Ours, path, backend, on_ray=True)
        epoch(on_ray)  # the first epoch starts Ray's processes
        contenders = {name: partial(epoch, loader) for name, loader in loaders.items()}
        times = take_turns(contenders | {"with Ray": partial(epoch, on_ray, cpu_with_ray)}, TURNS)
        for name, (fill, state) in found.items():
            wait = statistics.median(seconds(partial(resume, loaders[name], state)) for _ in range(3))
            speed = expected.sum() / statistics.median(times[name])
            yield Figure(name, f"{speed:,.0f} tokens a CPU second, {fill:.2%} full, resumes at 90% in {wait:.2f} s")
    peer = min(("zephon", "grain"), key=lambda name: statistics.median(times[name]))
    gain = ratio(times, peer, "raysplit")
    yield Figure(f"against {peer}", f"{gain:.2f}x, {spread(times, peer, 'raysplit')}", "at least 1.15x", gain >= 1.15)
    result = f"{ratio(times, peer, 'with Ray'):.2f}x, {spread(times, peer, 'with Ray')}"
    yield Figure("the same, with all of Ray's processes counted", result)
