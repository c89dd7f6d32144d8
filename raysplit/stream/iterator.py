"""`iter_torch_batches` and the stream that it returns."""

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raysplit.cluster import compat
from raysplit.cluster.shard import ShardFacts, check_shard, describe
from raysplit.core.errors import InputError
from raysplit.core.packing import Packing
from raysplit.core.stats import Stats
from raysplit.health.agreement import require_agreement
from raysplit.health.unprepared import refuse_length
from raysplit.stream import state
from raysplit.stream.collate import Collator, TensorCollator, UserCollator
from raysplit.stream.comm import Comm, shared_comm
from raysplit.stream.device import Placement
from raysplit.stream.epoch import Epoch, Step
from raysplit.stream.options import DEFAULT_TIMEOUT_S, Options
from raysplit.stream.reader import Reader
from raysplit.stream.state import Position
from raysplit.stream.transform import ColumnTransform


def iter_torch_batches(
    shard: Any,
    *,
    prefetch_batches: int = 1,
    batch_size: int | None = 256,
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
) -> "Stream":
    """Replaces `shard.iter_torch_batches`. Every rank gets the same number of batches, and every row comes once.

    The arguments up to `pin_memory` are Ray's, with Ray's meanings and defaults.

    Args:
        shard: From `ray.train.get_dataset_shard` or `Dataset.streaming_split`, or a collection of Arrow tables.
        transform: Takes a dict of numpy columns and returns a dict of columns, with any number of rows.
        packing: Packs `input_ids`. `batch_size` then counts packs.
        steps_multiple_of: Makes each epoch's step count a multiple of this, for gradient accumulation.
        id_column: A column of unique ids, which makes the resume ledger far smaller.
        resumable: False turns the ledger off, and `state_dict()` with it.
        timeout: Seconds to wait for data or for another rank.
    """
    if collate_fn is not None and dtypes is not None:
        raise InputError("dtypes cannot be used with collate_fn. Convert the types in collate_fn.")
    options = Options(
        batch_size=batch_size,
        prefetch_batches=prefetch_batches,
        drop_last=drop_last,
        local_shuffle_buffer_size=local_shuffle_buffer_size,
        local_shuffle_seed=local_shuffle_seed,
        transform=None if transform is None else ColumnTransform(transform),
        packing=packing,
        steps_multiple_of=steps_multiple_of,
        id_column=id_column,
        resumable=resumable,
        timeout=timeout,
    )
    collator = (
        TensorCollator(dtypes, packing) if collate_fn is None else UserCollator(collate_fn, packing, prefetch_batches)
    )
    return Stream(shard, options, collator, Placement(device, pin_memory))


class Stream:
    """Each `iter()` is one epoch. All ranks must iterate, break and save at the same steps."""

    def __init__(
        self,
        shard: Any,
        options: Options,
        collator: Collator,
        placement: Placement,
        name: str = "the stream",
        comm: Comm | None = None,
        facts: ShardFacts | None = None,
        reader: Reader | None = None,
    ) -> None:
        """The last three are for a shard that has been opened already. The first epoch goes on with `reader`."""
        check_shard(shard)
        self.shard, self.options, self.collator, self.placement = shard, options, collator, placement
        self.name, self.comm, self.facts, self.reader = name, comm, facts, reader
        self.current: Epoch | None = None
        self._position = Position()
        self._batches: weakref.ref[Generator[Any, None, None]] | None = None
        self._under_way = False
        self._moved = False  # to a stored position, since the last read began

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one that the next `iter()` starts or resumes. It counts from 0."""
        return self._position.epoch

    @property
    def step(self) -> Step | None:
        """The batch just yielded."""
        return self.current.step if self.current else None

    @property
    def stats(self) -> Stats:
        """This rank's counts for the latest `iter()`."""
        return self.current.stats if self.current else Stats()

    def __iter__(self) -> Iterator[Any]:
        self.close()
        if self._under_way:
            self._advance()
        batches = self._run()
        self._batches = weakref.ref(batches)  # weak, so that a `break` frees Ray's pipeline at once
        return batches

    def __len__(self) -> int:
        return refuse_length(self)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stops reading. `state_dict()` still works afterwards."""
        if self._batches and (batches := self._batches()):
            batches.close()

    def connect(self) -> tuple[Comm, ShardFacts]:
        """Collective. Joins the other ranks and checks the shard."""
        self.comm = self.comm or shared_comm(self.options.timeout)
        if self.facts is None:
            with self.comm.fail_together(f"the start of {self.name}", self.options.timeout):
                facts = describe(self.shard, self.comm.world, self.options.timeout)
            self.facts = facts
        return self.comm, self.facts

    def _run(self) -> Generator[Any, None, None]:
        comm, facts = self.connect()
        self._check_agreement(comm)
        self.current = None
        if self._position.first_read is None:
            self._position = replace(self._position, first_read=facts.reads - self.epoch)
        if not self._position.finished:
            self._restore_order(comm, facts)
            reader = self.reader if self.reader and not self.reader.closed else Reader(self.shard)
            self.current = Epoch(reader, self.options, comm, self._position, self.name, facts.ordered)
            self.reader, self._under_way = None, True
            yield from self.current.run(self.collator, self.placement)
        self._advance()

    def _restore_order(self, comm: Comm, facts: ShardFacts) -> None:
        """Ray seeds its shuffles by counting reads. A restarted job would get its first epoch's order again."""
        moved, self._moved = self._moved, False
        reads = (self._position.first_read or 0) + self.epoch
        if not (moved and facts.shuffled) or (self.reader and reads == facts.reads):
            return
        label, timeout = f"restoring the order of {self.name}", self.options.timeout
        if self.reader:
            self.reader.close()
        comm.gather(label, timeout)
        with comm.fail_together(label, timeout):
            if comm.rank == 0:
                compat.set_reads_so_far(self.shard, reads, timeout)

    def _advance(self) -> None:
        usage = self.current.usage if self.current else self._position.usage
        self._position, self._under_way = self._position.next_epoch(usage), False

    def _check_agreement(self, comm: Comm) -> None:
        mine = {
            **{
                name: getattr(self.options, name)
                for name in ("batch_size", "drop_last", "steps_multiple_of", "resumable")
            },
            **self.options.resume_settings(),
            "collate window": self.collator.window,
            "epoch and step to start from": (self._position.epoch, self._position.step),
        }
        label = f"the start of an epoch of {self.name}"
        everyone = comm.gather_json(label, self.options.timeout, {name: str(value) for name, value in mine.items()})
        require_agreement(everyone, "Give every rank the same arguments, and load the same state on each.")

    def state_dict(self) -> dict[str, Any]:
        """Collective. The position after the batch just yielded: one value, the same on every rank."""
        self._need_ledger()
        position = self.current.position() if self.current and self._under_way else self._position
        return state.encode(position, self.options.resume_settings())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call on every rank. The next `iter()` yields the rest of the saved epoch."""
        self._need_ledger()
        position = state.decode(state_dict, self.options.resume_settings())
        self.seek(position)

    def seek(self, position: Position) -> None:
        self.close()
        self._position, self.current, self._under_way = position, None, False
        self._moved = position.first_read is not None

    @property
    def position(self) -> Position:
        """Where the latest `iter()` started, or the next will."""
        return self._position

    def _need_ledger(self) -> None:
        if not self.options.resumable:
            raise InputError("This stream has resumable=False, so it has no state. Remove that argument.")
