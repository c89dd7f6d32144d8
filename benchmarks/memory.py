"""A worker's peak memory and time as the data grows tenfold, with small rows and with rows of 1 MB."""

import threading
from collections import deque

import psutil

from benchmarks.data import integer_rows
from benchmarks.harness import Figure, on_workers, seconds, stream

MB = 1_000_000
SHAPES = {  # rows in the smaller run, integers in a row, rows in a block, batch size
    "1 kB": (200_000, 128, 5000, 256),
    "1 MB": (400, MB // 8, 10, 2),
}


def private_bytes():
    """Resident memory without Ray's object store, which is shared and has a size of its own."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def epoch(batch_size):
    deque(stream("warm", batch_size=batch_size), 0)  # starts Ray's processes
    samples, done = [private_bytes()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(private_bytes())

    threading.Thread(target=sample).start()
    taken = seconds(lambda: deque(stream("rows", batch_size=batch_size), 0))
    done.set()
    return taken, samples[0], max(samples)


def job(rows, width, block_rows, batch_size):
    """Each size gets new workers, which have no freed memory to hide growth in."""
    sets = {"warm": integer_rows(16, block_rows=1), "rows": integer_rows(rows, width, block_rows)}
    return max(on_workers(lambda: epoch(batch_size), 2, sets), key=lambda each: each[-1])


def measure():
    for name, (rows, *shape) in SHAPES.items():
        (short, _, low), (long, start, high) = (job(count, *shape) for count in (rows, 10 * rows))
        sizes = f"{10 * rows:,} rows of {name} against {rows:,}"
        result = f"{high / low:.2f}x ({high / MB:.0f} MB, of which {start / MB:.0f} before the first row)"
        yield Figure(f"peak memory, {sizes}", result, "within 1.2x", high / low <= 1.2)
        yield Figure(f"time, {sizes}", f"{long / short:.1f}x", "within 11x", long / short <= 11)
