"""Files with bad rows in them, and shards of those with no Ray."""

import json
from dataclasses import replace

from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet


def write_lines(path, rows):
    """A row that is text is written as it is."""
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def file_shard(path, rank=0, world=1, seed=None, block_rows=4, window=1 << 20):
    """What `read_files` would give this rank. With no `block_rows` it is not repeatable."""
    files = FileSet(find_files([str(path)]), Dialect(), seed, window)
    if not block_rows:
        return [table.take(list(range(rank, len(table), world))) for table in files.tables()]
    shard = files.shard(rank, world)
    return replace(shard, facts=replace(shard.facts, block_rows=block_rows))


def line_numbers(lines):
    return [int(place.rpartition(" ")[2]) for place in lines["place"].to_pylist()]
