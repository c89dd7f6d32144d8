"""`iter_torch_batches`, and the object that it gives a torch loop."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch.distributed as dist

from raysplit.arrow.tokens import column_lengths
from raysplit.errors import InputError
from raysplit.health.unprepared import refuse_length
from raysplit.plan.pack import Packing
from raysplit.ranks.comm import DEFAULT_TIMEOUT_S
from raysplit.stream.batch.collate import Collator, TensorCollator, UserCollator
from raysplit.stream.batch.device import Placement
from raysplit.stream.batch.step import Step
from raysplit.stream.inputs import Inputs
from raysplit.stream.mix import Mix
from raysplit.stream.options import Balance, BatchOptions, Options, SkipRules, SourceOptions
from raysplit.stream.stats import Stats
from raysplit.stream.stream import Stream
from raysplit.stream.transform import ColumnTransform


class _Default(int):
    """A number that the caller did not give."""


_BATCH_SIZE = _Default(256)


class BatchStream:
    """Each `iter()` is one epoch. All ranks must iterate, break and save at the same steps."""

    is_raysplit_stream = True

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stream)

    def __len__(self) -> int:
        return refuse_length(self)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one that the next `iter()` starts or resumes. It counts from 0."""
        return self._stream.epoch

    @property
    def step(self) -> Step | None:
        """The batch just yielded."""
        return self._stream.step

    @property
    def stats(self) -> Stats:
        """This rank's counts for the latest `iter()`."""
        return self._stream.stats

    @property
    def bad_rows(self) -> pa.Table:
        """Those that this rank has passed over in the latest `iter()`, each with its `reason`."""
        return self._stream.bad_rows

    @property
    def repeatable(self) -> bool:
        """Collective, the first time. Whether the seed and the global batch alone decide the rows of each update."""
        return self._stream.repeatable

    def gather(self, values: Any) -> Any:
        """Collective. All ranks' values for the batch just yielded, joined along the first dimension.

        Fillers are left out. It takes a tensor, or a tuple or dict of them.
        """
        return self._stream.gather(values)

    def close(self) -> None:
        """Stops reading. `state_dict()` still works afterwards."""
        self._stream.close()

    def state_dict(self) -> dict[str, Any]:
        """Collective. The position after the batch just yielded: one value, the same on every rank."""
        return self._stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call on every rank. The next `iter()` yields the rest of the saved epoch."""
        self._stream.load_state_dict(state_dict)


def stream_behind(batches: BatchStream) -> Stream:
    """For a trainer that has been given these batches."""
    return batches._stream


def iter_torch_batches(
    shard: Any,
    *,
    prefetch_batches: int = 1,
    batch_size: int | None = _BATCH_SIZE,
    dtypes: Any = None,
    device: Any = "auto",
    collate_fn: Callable[[Any], Any] | None = None,
    drop_last: bool = False,
    local_shuffle_buffer_size: int | None = None,
    local_shuffle_seed: int | None = None,
    pin_memory: bool = False,
    transform: Callable[[dict[str, np.ndarray]], Mapping[str, Any]] | None = None,
    packing: Packing | None = None,
    steps_multiple_of: int = 1,
    id_column: str | None = None,
    resumable: bool = True,
    timeout: float = DEFAULT_TIMEOUT_S,
    balance: Balance | None = None,
    max_tokens: int | None = None,
    length_column: str | None = None,
    group: Any = None,
    exclude: Any = None,
    max_bad_rows: float = 0,
) -> BatchStream:
    """Replaces `shard.iter_torch_batches`. Every rank gets the same number of batches, and every row comes once.

    The arguments up to `pin_memory` are Ray's, with Ray's meanings and defaults.

    Args:
        shard: From `ray.train.get_dataset_shard` or `Dataset.streaming_split`; a list of Arrow tables; or a `mix`.
        transform: Takes a dict of numpy columns and returns a dict of columns, with any number of rows.
        packing: Packs `input_ids`. `batch_size` then counts packs.
        steps_multiple_of: Makes each epoch's step count a multiple of this, for gradient accumulation.
        id_column: A column of unique ids, which makes the resume ledger far smaller.
        resumable: False turns the ledger off, and `state_dict()` with it.
        timeout: Seconds to wait for data or for another rank.
        balance: "update" deals the rows of each `steps_multiple_of` steps by cost, in batches of unequal size.
            "window" groups rows of like length across many steps.
        max_tokens: A batch holds as many rows as fit this many padded tokens, up to `batch_size` if that is given.
        length_column: Holds each row's tokens or its length, after `transform`. By default it is `input_ids`.
        group: The process group of the ranks that need the same batches as this one, as in tensor parallelism.
        exclude: Lines from `trained_rows` or `stream.step.rows`, as a table or a file. Their rows are left out.
        max_bad_rows: How many rows that cannot be parsed or transformed to pass over in an epoch, or what share.
    """
    if collate_fn is not None and dtypes is not None:
        raise InputError("dtypes cannot be used with collate_fn. Convert the types in collate_fn.")
    counts_tokens = isinstance(shard, Mix) and shard.by == "tokens"
    if length_column is not None and (packing or not (balance or max_tokens or counts_tokens)):
        raise InputError(
            "length_column would have no effect. It needs balance, max_tokens or a mix by tokens, and no packing."
        )
    batches = BatchOptions(
        batch_size=None if max_tokens and batch_size is _BATCH_SIZE else batch_size,
        drop_last=drop_last,
        packing=packing,
        max_tokens=max_tokens,
        balance=balance,
        steps_multiple_of=steps_multiple_of,
    )
    if batches.whole_blocks and local_shuffle_buffer_size is not None:
        raise InputError("batch_size=None gives whole blocks, which cannot be shuffled. Set batch_size.")
    source = SourceOptions(
        transform=None if transform is None else ColumnTransform(transform),
        id_column=id_column,
        shuffle_buffer=local_shuffle_buffer_size,
        shuffle_seed=local_shuffle_seed,
        skip_rules=SkipRules.of(exclude, max_bad_rows),
    )
    options = Options(
        batches=batches,
        lengths=partial(column_lengths, length_column or "input_ids"),
        prefetch_batches=prefetch_batches,
        resumable=resumable,
        timeout=timeout,
        leader=None if group is None else min(dist.get_process_group_ranks(group)),
    )
    collator: Collator
    if collate_fn is None:
        collator = TensorCollator(dtypes, packing)
    else:
        collator = UserCollator(collate_fn, packing, prefetch_batches)
    return BatchStream(Stream(Inputs.of(shard, source), options, collator, Placement(device, pin_memory)))
