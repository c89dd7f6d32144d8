"""What a stream reads from. It outlasts the epochs, and gives each its rounds."""

from dataclasses import replace
from typing import Any

from raysplit.cluster import compat
from raysplit.cluster.shard import ShardFacts, check_shard, describe
from raysplit.stream.balancer import Amounts
from raysplit.stream.comm import Comm
from raysplit.stream.reader import Reader
from raysplit.stream.rounds import Dealer, EpochContext, Rounds
from raysplit.stream.state import Position


class Input:
    amounts: Amounts | None = None  # for a mix

    def describe(self, comm: Comm, label: str, timeout: float) -> ShardFacts:
        """Collective."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """What the ranks must agree on."""
        return {}

    def dealer(self, context: EpochContext) -> Dealer:
        """Collective."""
        raise NotImplementedError

    def seek(self, position: Position) -> None:
        """The next epoch starts from a position that was stored."""

    def between_epochs(self, position: Position, comm: Comm, label: str) -> Position:
        """Collective. The position, with whatever one epoch leaves to the next."""
        return position

    def close(self) -> None: ...


class ShardInput(Input):
    def __init__(self, shard: Any, facts: ShardFacts | None = None, reader: Reader | None = None) -> None:
        """The last two are for a shard that has been opened already. The first pass goes on with `reader`."""
        check_shard(shard)
        self.shard, self._facts, self._reader = shard, facts, reader
        self._moved = False  # to a stored position, since the last read began

    def describe(self, comm: Comm, label: str, timeout: float) -> ShardFacts:
        if self._facts is None:
            with comm.fail_together(label, timeout):
                facts = describe(self.shard, comm.world, timeout)
            self._facts = facts
        return self._facts

    def seek(self, position: Position) -> None:
        self._moved = True

    def dealer(self, context: EpochContext) -> Dealer:
        comm, label, timeout, start = context.comm, context.label, context.options.timeout, context.start
        source = start.only_source()
        reader, first_read = self.read(comm, label, timeout, start.epoch, source.first_read)
        with comm.fail_together(label, timeout):
            ordered = self.describe(comm, label, timeout).ordered
            return Rounds(context, reader, replace(source, first_read=first_read), ordered)

    def read(self, comm: Comm, label: str, timeout: float, number: int, first_read: int | None) -> tuple[Reader, int]:
        """Collective. Starts pass `number`. Also gives `first_read`, which is found out if it is not known yet."""
        facts, reader = self.describe(comm, label, timeout), self._reader
        moved, self._moved, self._reader = self._moved and first_read is not None, False, None
        first_read = facts.reads - number if first_read is None else first_read
        # Ray seeds its shuffles by counting reads. A restarted job would get its first epoch's order again.
        if moved and facts.shuffled and not (reader and first_read + number == facts.reads):
            if reader:
                reader.close()
            comm.gather(label, timeout)
            with comm.fail_together(label, timeout):
                if comm.rank == 0:
                    compat.set_reads_so_far(self.shard, first_read + number, timeout)
        return (reader if reader and not reader.closed else Reader(self.shard)), first_read
