"""The stream: its epochs, and its position between them."""

import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raysplit.cluster.shard import ShardFacts
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats
from raysplit.health.agreement import require_agreement
from raysplit.health.unprepared import refuse_length
from raysplit.stream import state
from raysplit.stream.balancer import Balancer
from raysplit.stream.collate import Collator
from raysplit.stream.comm import Comm, shared_comm
from raysplit.stream.device import Placement
from raysplit.stream.epoch import Epoch, Step
from raysplit.stream.groups import Groups
from raysplit.stream.inputs import Input, ShardInput
from raysplit.stream.options import Options
from raysplit.stream.rounds import EpochContext
from raysplit.stream.state import Position

_AGREED = ("batch_size", "drop_last", "steps_multiple_of", "resumable", "balance", "max_tokens", "cost_model")


class Stream:
    """Each `iter()` is one epoch. All ranks must iterate, break and save at the same steps."""

    is_raysplit_stream = True

    def __init__(
        self,
        source: Any,
        options: Options,
        collator: Collator,
        placement: Placement,
        name: str = "the stream",
        comm: Comm | None = None,
    ) -> None:
        """`source` is an `Input` or a shard."""
        self.input = source if isinstance(source, Input) else ShardInput(source)
        self.options, self.collator, self.placement, self.name, self.comm = options, collator, placement, name, comm
        self.current: Epoch | None = None
        self._position = Position()
        self._batches: weakref.ref[Generator[Any, None, None]] | None = None
        self._under_way = False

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

    @property
    def facts(self) -> ShardFacts:
        """Collective, the first time."""
        return self.input.describe(self._connect(), f"the start of {self.name}", self.options.timeout)

    def __iter__(self) -> Iterator[Any]:
        self._leave_epoch()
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
        self._leave_epoch()
        self.input.close()

    def _leave_epoch(self) -> None:
        if self._batches and (batches := self._batches()):
            batches.close()

    def _connect(self) -> Comm:
        self.comm = self.comm or shared_comm(self.options.timeout)
        return self.comm

    def _run(self) -> Generator[Any, None, None]:
        comm, options, start = self._connect(), self.options, self._position
        groups, self.current = self._agree(comm), None
        if not start.finished:
            context = EpochContext(comm, groups, options, start, Stats(), f"epoch {start.epoch} of {self.name}")
            dealer = self.input.dealer(context)
            if strategy := options.strategy():
                dealer = Balancer(context, dealer, strategy, self.input.amounts)
            self.current, self._under_way = Epoch(context, dealer), True
            yield from self.current.run(self.collator, self.placement)
        self._advance()

    def _advance(self) -> None:
        end = self.current.end() if self.current else self._position
        self._position, self._under_way = end.next_epoch(self.options.accumulation or 1), False

    def _agree(self, comm: Comm) -> Groups:
        options = self.options
        mine = {
            **{name: getattr(options, name) for name in _AGREED},
            **options.resume_settings(),
            **self.input.settings(),
            "seed of the steps' order": options.balance == "window" and options.local_shuffle_seed,
            "collate window": self.collator.window,
            "epoch and step to start from": (self._position.epoch, self._position.step),
        }
        label, leader = f"the start of an epoch of {self.name}", comm.rank if options.leader is None else options.leader
        told = comm.gather_json(label, options.timeout, [{name: str(value) for name, value in mine.items()}, leader])
        everyone, leaders = zip(*told, strict=True)
        require_agreement(everyone, "Give every rank the same arguments, and load the same state on each.")
        if any(leaders[each] != each for each in leaders):
            raise InputError("The ranks disagree on their groups. Give each the process group that it belongs to.")
        return Groups(np.array(leaders))

    def state_dict(self) -> dict[str, Any]:
        """Collective. The position after the batch just yielded: one value, the same on every rank."""
        self._need_ledger()
        under_way = self.current is not None and self._under_way
        position = self.current.position() if self.current and under_way else self._position
        if self.comm is not None and (position.finished or not under_way):
            position = self.input.between_epochs(position, self.comm, f"state_dict() between epochs of {self.name}")
        return state.encode(position, self.options.resume_settings())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call on every rank. The next `iter()` yields the rest of the saved epoch."""
        self._need_ledger()
        self.seek(state.decode(state_dict, self.options.resume_settings()))

    def seek(self, position: Position) -> None:
        self._leave_epoch()
        self.input.seek(position)
        self._position, self.current, self._under_way = position, None, False

    def join_group(self, leader: int) -> None:
        """From the next epoch on, this rank gets the batches of `leader`."""
        self.options = replace(self.options, leader=leader)

    def pass_finished_epoch(self) -> None:
        """After a resume from an epoch's last batch, the next `iter()` would otherwise yield nothing."""
        if self._position.finished:
            self._advance()

    def _need_ledger(self) -> None:
        if not self.options.resumable:
            raise InputError("This stream has resumable=False, so it has no state. Remove that argument.")
