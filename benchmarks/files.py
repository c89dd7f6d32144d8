"""The file reader against Arrow's own, in one process."""

import json
import tempfile
from collections import deque
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.data import gsm8k_texts
from benchmarks.harness import Figure, ratio, seconds, take_turns
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet

TURNS, COPIES = 7, 30


def against(path, arrows_reader, seed=None):
    def ours():
        deque(FileSet(find_files([str(path)]), Dialect(), seed).tables(), 0)

    contenders = {"ours": lambda: seconds(ours), "Arrow": lambda: seconds(lambda: arrows_reader(path))}
    return ratio(take_turns(contenders, TURNS), "ours", "Arrow")


def measure():
    texts = [f"{copy} {text}" for copy in range(COPIES) for text in gsm8k_texts()]
    with tempfile.TemporaryDirectory() as folder:
        parquet, lines = Path(folder, "rows.parquet"), Path(folder, "rows.jsonl")
        pq.write_table(pa.table({"text": texts}), parquet, row_group_size=10_000)
        lines.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        cost = against(parquet, pq.read_table)
        yield Figure(f"time to read {len(texts):,} rows of Parquet", f"{cost:.1f}x Arrow's", "within 3x", cost <= 3)
        yield Figure("the same, shuffled", f"{against(parquet, pq.read_table, seed=0):.1f}x")
        cost = against(lines, pyarrow.json.read_json)
        yield Figure("JSON Lines, not yet parsed", f"{cost:.1f}x", "within 4x", cost <= 4)
