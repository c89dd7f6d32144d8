"""Ranks as threads over real gloo."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import torch.distributed as dist

import raysplit
from raysplit.ranks.comm import Comm

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def each(function, items):
    """Runs `function` on every item at once. Errors come back as values."""

    def attempt(item):
        try:
            return function(item)
        except Exception as error:
            return error

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(attempt, items))


def new_comms(world):
    store = dist.HashStore()
    return each(lambda rank: Comm(store, rank, world, 20), range(world))


shared_comms = functools.cache(new_comms)


def outcomes(shards, body, comms=None, **arguments):
    """`body(stream)` on one rank for each shard."""

    def rank_main(comm):
        stream = raysplit.iter_torch_batches(shards[comm.rank], **{"timeout": 20, **arguments})
        stream._stream._comm = comm
        return body(stream)

    return each(rank_main, comms or shared_comms(len(shards)))


def run(shards, body, **arguments):
    results = outcomes(shards, body, **arguments)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def deal(rows, world, block_sizes):
    """Cuts rows into blocks of the given sizes, over and over, and gives each to the rank that has had fewest."""
    shards, start, turn = [[] for _ in range(world)], 0, 0
    while start < len(rows):
        size = block_sizes[turn % len(block_sizes)]
        min(shards, key=lambda shard: sum(map(len, shard))).append(pa.Table.from_pylist(rows[start : start + size]))
        start, turn = start + size, turn + 1
    return shards


def documents(batch):
    """The token lists in a batch of packs whose padding is token 0."""
    found = []
    for tokens, positions in zip(batch["input_ids"].tolist(), batch["position_ids"].tolist(), strict=True):
        for token, position in zip(tokens, positions, strict=True):
            if token and position == 0:
                found.append([token])
            elif token:
                found[-1].append(token)
    return found
