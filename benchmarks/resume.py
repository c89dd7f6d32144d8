"""The wait for the first batch after a resume at 90% of an epoch of `read_files`, against that of a fresh start."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import raysplit
from benchmarks.data import gsm8k_texts
from benchmarks.harness import Figure, on_workers, ratio, seconds, spread, stream, take_turns

TURNS, BATCH = 3, 256
# The megabytes of the file and of a shuffle's window. The last two differ only in the size of the data.
CASES = {"600 MB": (600, 128), "60 MB in windows of 12": (60, 12), "600 MB in windows of 12": (600, 12)}
THROUGH_STEPS = "60 MB through a filter and a map"


def write(path, megabytes):
    """Gives the number of rows."""
    texts, rows = gsm8k_texts(), 0
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.writelines(json.dumps({"n": rows + n, "text": text}) + "\n" for n, text in enumerate(texts))
            rows += len(texts)
    return rows


def race(name, rows):
    whole = stream(name, batch_size=BATCH)
    for _ in whole:
        if whole.step.index == rows * 9 // 10 // (2 * BATCH):
            state = whole.state_dict()
            break
    whole.close()

    def first_batch(state):
        batches = stream(name, batch_size=BATCH)

        def start():
            if state:
                batches.load_state_dict(state)
            next(iter(batches))

        taken = seconds(start)
        batches.close()
        time.sleep(2 * taken)  # the tasks that Ray has started run on
        return taken

    return take_turns({"resumed": lambda: first_batch(state), "fresh": lambda: first_batch(None)}, TURNS)


def measure():
    with tempfile.TemporaryDirectory() as folder:
        rows = {size: write(Path(folder, f"{size}.jsonl"), size) for size in (60, 600)}
        sets = {
            name: raysplit.read_files(Path(folder, f"{size}.jsonl"), shuffle=True, seed=0, shuffle_window=window << 20)
            for name, (size, window) in CASES.items()
        }
        sets[THROUGH_STEPS] = sets["60 MB in windows of 12"].filter(lambda row: row["n"] % 2).map(lambda row: row)
        counts = {name: rows[size] for name, (size, _) in CASES.items()} | {THROUGH_STEPS: rows[60] // 2}
        results = on_workers(lambda: {name: race(name, count) for name, count in counts.items()}, 2, sets)[0]
    for name, times in results.items():
        cost, wait = ratio(times, "resumed", "fresh"), statistics.median(times["resumed"])
        result = f"{cost:.2f}x a fresh start ({wait:.1f} s), {spread(times, 'resumed', 'fresh')}"
        yield Figure(f"first batch after a resume at 90% of {name}", result, "within 2x", cost <= 2)
