"""What the benchmarks read."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import offsets_of

FOLDER = Path(__file__).parents[2] / "shared" / "data"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class MissingData(Exception):
    pass


def _file(name):
    if not (FOLDER / name).exists():
        raise MissingData(f"{name} is not in ../shared/data")
    return FOLDER / name


def gsm8k_texts():
    rows = map(json.loads, _file("gsm8k_train.jsonl").read_text().splitlines())
    return [f"{row['question']}\n{row['answer']}" for row in rows]


def t0_lengths():
    return np.loadtxt(_file("t0_lengths.txt"), np.int64)


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


def token_rows(lengths):
    """Rows of these lengths."""
    lists = pa.LargeListArray.from_arrays(offsets_of(lengths), np.ones(np.sum(lengths), np.int32))
    return pa.table({"input_ids": lists})


def integer_rows(rows, width=128, block_rows=5000):
    """A data set that is made as it is read: an id and `width` 64-bit integers in each row."""
    import ray.data

    def fill(batch):
        return {"id": batch["id"], "tokens": batch["id"][:, None] + np.arange(width)}

    return ray.data.range(rows, override_num_blocks=max(1, rows // block_rows)).map_batches(fill, batch_size=None)


def in_blocks(table, block_rows=1000):
    import ray.data

    starts = range(0, table.num_rows, block_rows)
    return ray.data.from_arrow([table.take(np.arange(i, min(i + block_rows, table.num_rows))) for i in starts])
