"""`raysplit rows` on a record of 100 million lines, against reading the same record's columns with Arrow."""

import contextlib
import io
import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Figure, ratio, seconds, take_turns
from raysplit.cli.main import main
from raysplit.record import folder
from raysplit.record.parts import PartFolder

LINES, AT_ONCE, UPDATE_LINES, TURNS = 100_000_000, 100_000, 512, 3


def write_record(path):
    writer = folder.PartWriter(PartFolder(path, folder.FOLDER))
    losses = np.random.default_rng(0)
    for first in range(0, LINES, AT_ONCE):
        ids = np.arange(first, first + AT_ONCE)
        given = {"update": ids // UPDATE_LINES + 1, "rank": ids % 8, "id": ids, "row_loss": losses.random(AT_ONCE)}
        columns = {name: given.get(name, pa.nulls(AT_ONCE)) for name in folder.TRAINED_LINES.names}
        writer.add(pa.table(columns).cast(folder.TRAINED_LINES))


def race(path):
    """In a new process, so that its peak memory is that of the command."""

    def command(*words):
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds(lambda: main(["rows", str(path), *words, "--json"]))

    def arrow():
        return seconds(lambda: [len(pq.read_table(part)) for part in path.glob(f"{folder.FOLDER}/*.parquet")])

    contenders = {
        "Arrow": arrow,
        "--worst": lambda: command("--worst", "6"),
        "--update": lambda: command("--update", "9"),
    }
    times = take_turns(contenders, TURNS)
    return times, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure():
    with tempfile.TemporaryDirectory() as path, multiprocessing.get_context("spawn").Pool(1) as pool:
        write_record(Path(path))
        times, peak_mb = pool.apply(race, [Path(path)])
    for flag in ("--worst", "--update"):
        result = f"{np.median(times[flag]):.1f} s, {ratio(times, flag, 'Arrow'):.2f}x Arrow's time for one reading"
        yield Figure(f"raysplit rows {flag}, on {LINES:,} lines", result)
    yield Figure("their peak memory", f"{peak_mb:.0f} MB", "under 8 bytes a line", peak_mb * 1e6 < 8 * LINES)
