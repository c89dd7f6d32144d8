"""The stream: it runs one epoch after another, and knows where it stands. All other code goes through it."""

import math
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raysplit.cluster.facts import ShardFacts
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.plan.mix import Mixing
from raysplit.ranks.comm import Comm, shared_comm
from raysplit.ranks.meeting import Meeting
from raysplit.record.parts import PartFolder
from raysplit.stream.batch.collate import Collator
from raysplit.stream.batch.device import Placement
from raysplit.stream.batch.epoch import Epoch
from raysplit.stream.batch.step import Step
from raysplit.stream.findings import Findings
from raysplit.stream.inputs import Inputs
from raysplit.stream.opening import Agreed, Opening, agree
from raysplit.stream.options import BatchOptions, FittedSteps, Options, SourceOptions, StoredExclusions
from raysplit.stream.position import Position, SourcePosition
from raysplit.stream.resume import fixed, state
from raysplit.stream.resume.ledger_parts import LedgerParts
from raysplit.stream.schedule.scheduler import Scheduler
from raysplit.stream.source.size import SourceSize
from raysplit.stream.stats import Stats, WaitWatch


class Stream:
    """A torch loop holds one inside a `BatchStream`. A trainer takes one for its data loader."""

    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        collator: Collator,
        placement: Placement,
        name: str = "the stream",
        comm: Comm | None = None,
    ) -> None:
        """By default `comm` is the group that all of the job's ranks share."""
        self.options = replace(options, batches=replace(options.batches, is_mixed=inputs.mix is not None))
        self.collator = collator
        self._inputs = inputs
        self._placement = placement
        self._name = name
        self._comm = comm
        self._is_a_loops = comm is None  # and not a trainer's
        self._findings = Findings(list(inputs.parts), options.is_evaluation)
        self._wait_watch = WaitWatch()
        self._ledger_parts: LedgerParts | None = None  # without them, a state holds every key
        self._position = Position()  # at which the epoch under way began, or the next one will
        self._epoch: Epoch | None = None  # the latest
        self._is_in_epoch = False  # that epoch has not been left behind yet
        self._batches: weakref.ref[Generator[Any, None, None]] | None = None
        self._mix_scheduler: Scheduler | None = None  # a mix's sources go on from one epoch to the next
        self._absent: Mapping[str, SourcePosition] = {}  # the sources that have left the mix

    # What `BatchStream` offers to users. It has the docstrings.

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def step(self) -> Step | None:
        return self._epoch.step if self._epoch else None

    @property
    def stats(self) -> Stats:
        return self._epoch.stats if self._epoch else Stats()

    @property
    def bad_rows(self) -> pa.Table:
        has_ended = self._epoch is not None and not self._is_in_epoch
        return self._findings.left_out.lines(self.epoch - 1 if has_ended else self.epoch)

    @property
    def repeatable(self) -> bool:
        if not self.has_one_order or not all(each.is_repeatable for each in self.facts):
            return False
        is_unseeded = any(each.is_unseeded for each in self.sources.values())
        has_lost_order = self._epoch is not None and not all(each.catch_up.is_in_order for each in self._epoch.sources)
        return not (is_unseeded or has_lost_order)

    def __iter__(self) -> Iterator[Any]:
        self._stop_iterating()
        if self._is_in_epoch:
            self._go_to_next_epoch()
        batches = self._epochs_batches()
        self._batches = weakref.ref(batches)  # weak, so that a `break` frees Ray's pipeline at once
        return batches

    def gather(self, values: Any) -> Any:
        if self._epoch is None or self._epoch.step is None:
            raise InputError("gather is for the batch just yielded, and there has been none. Call it in the loop.")
        return self._epoch.gathering.gather(values)

    def close(self) -> None:
        self._stop_iterating()
        self._findings.warn(self._comm.rank if self._comm else 0)
        self._close_mix()
        for source in self.sources.values():
            if source.transform:
                source.transform.close()

    def state_dict(self) -> dict[str, Any]:
        self._check_resumable()
        position = self._present_position()
        if self._ledger_parts:
            records = [record for source in position.sources.values() for record in source.records.values()]
            needed = {name for record in records for name in record.ledger_parts}
            self._ledger_parts.keep_only(self._at("state_dict()").rank, needed)
        changeable = {fixed.MULTIPLE: self.batches.steps_multiple_of, fixed.EXCLUDED: self.exclusions}
        return state.encode(position, self._fixed_settings() | changeable)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        position, stored = self._decoded(state_dict)
        self._seek(position)
        self.keep_out(stored[fixed.EXCLUDED])

    # What a trainer asks about the stream.

    @property
    def batches(self) -> BatchOptions:
        return self.options.batches

    @property
    def sources(self) -> dict[str, SourceOptions]:
        """Each source's settings, by name. A data set that is no mix has the name ""."""
        return {name: part.options for name, part in self._inputs.parts.items()}

    @property
    def first_source(self) -> SourceOptions:
        return self.sources[self._inputs.first_name]

    @property
    def mixing(self) -> Mixing:
        return self._inputs.mixing(self.options.is_evaluation)

    @property
    def exclusions(self) -> StoredExclusions:
        return self._inputs.exclusions

    @property
    def facts(self) -> list[ShardFacts]:
        """Collective, the first time. What is known of each source before it is read."""
        meeting = self._at(f"the start of {self._name}")
        return [part.shard.describe(meeting) for part in self._inputs.parts.values()]

    @property
    def has_one_order(self) -> bool:
        """Collective, the first time. Whether all rows are placed by their positions."""
        return all(each.block_rows for each in self.facts) and self.options.keeps_order

    def sizes(self, footers: bool) -> dict[str, SourceSize]:
        """Collective. Returns each source's size before it is read. Asking Parquet's `footers` takes seconds."""
        sizes = {}
        for (name, part), facts in zip(self._inputs.parts.items(), self.facts, strict=True):
            size = SourceSize(facts, part.options.expected_rows)
            if footers and not size.at_the_start:
                size.at_the_start, size.is_exact = part.shard.count_in_footers(
                    self._at("reading the files' row counts")
                )
            sizes[name] = size
        return sizes

    def sizes_as_read(self) -> list[SourceSize]:
        return [source.size for source in self._latest_epoch().sources]

    def forecast(self, expected: Sequence[int | None], epochs: int) -> list[float] | None:
        """Returns the rows or packs left in this epoch, and those of some of the `epochs` after it. None if unknown.

        `expected` are the sources' numbers of rows, as far as they were known at the start.
        """
        return self._latest_epoch().forecast(expected, epochs)

    @property
    def is_planned_to_its_end(self) -> bool:
        """Whether the number of this epoch's steps is certain."""
        return self._epoch is not None and self._epoch.is_planned_to_its_end

    def rows_of_batch(self) -> pa.Table:
        """Returns the rows that the batch just yielded was made of. A filler has none."""
        return self._latest_epoch().rows_of_batch()

    def take_left_out(self, epoch: int) -> pa.Table | None:
        """Returns lines for this rank's rows that were left out since the last call. See `keep_left_out`."""
        return self._findings.left_out.take(epoch)

    def check_pairs_differ(self) -> None:
        """Raises if every preference pair so far has had two equal sides."""
        self._findings.check_pairs_differ()

    # What a trainer tells it.

    def for_evaluation(self, name: str) -> "Stream":
        """Returns a stream of the same rows, in which each comes once, whatever a mix's weights are."""
        options = replace(self.options, is_evaluation=True, resumable=False)
        return Stream(self._inputs, options, self.collator, self._placement, name, self._comm)

    def join_group(self, leader: int) -> None:
        """From the next epoch on, this rank gets the batches of `leader`."""
        self.options = replace(self.options, leader=leader)

    def fit_steps(self, fitted: FittedSteps) -> None:
        """From the next epoch on, each update is cut into as few steps as fit."""
        batches = replace(self.batches, step_room=fitted.room)
        self.options = replace(self.options, batches=batches, footprints=fitted.footprints)

    def serve_a_trainer(self) -> None:
        """It sends each batch to its device itself, once it has laid it out. And it gathers for itself."""
        self._is_a_loops = False
        self._placement = Placement(pin_memory=self._placement.pin_memory)

    def keep_left_out(self) -> None:
        """From now on, it keeps a note on every row that is left out, until `take_left_out` is called."""
        self._findings.left_out.keep_until_taken()

    def keep_ledger_in(self, folder: PartFolder) -> None:
        """From the next epoch on, the older keys of a large ledger are files in this folder, and not in the state."""
        self._ledger_parts = LedgerParts(folder, len(self.sources))

    def keep_out(self, earlier: StoredExclusions) -> None:
        """Adds the exclusions that the run had before a resume."""
        self._inputs = self._inputs.keeping_out(earlier)

    def shuffle(self, seed: int) -> list[str]:
        """Collective. From the next epoch on, shuffles each source that nothing shuffles yet.

        Returns the names of those that get only a buffer, and may be larger than it.
        """
        all_facts = self.facts
        before = self.sources
        self._inputs = self._inputs.shuffled(seed)
        partly = []
        for (name, source), facts in zip(self.sources.items(), all_facts, strict=True):
            size = source.shuffle_buffer
            is_new = size != before[name].shuffle_buffer
            if size and is_new and size < (facts.rows or math.inf) and not facts.can_be_shuffled:
                partly.append(name)
        return partly

    def rewind(self) -> None:
        """Goes back to the first epoch, if the stream has been read."""
        if self._epoch is not None:
            self._seek(Position())

    def resume(self, state_dict: Mapping[str, Any], counter: int | None) -> None:
        """As `load_state_dict`, but the exclusions stay as they are. A mix's stages go on from `counter`, if given."""
        position, _ = self._decoded(state_dict)
        self._seek(position if counter is None else replace(position, counter=counter))

    def restart_epoch(self, epoch: int, counter: int) -> None:
        """Goes to the first row of this epoch. A mix's stages go on from `counter`."""
        self._seek(Position(epoch=epoch, counter=counter, sources={"": SourcePosition(first_read=0)}))

    def pass_finished_epoch(self) -> None:
        """After a resume from an epoch's last batch, goes on to the next. `iter()` would otherwise yield nothing."""
        if self._position.finished:
            self._go_to_next_epoch()

    def take_back(self, steps: int) -> bool:
        """After an error, makes the state that of so many steps earlier. Returns whether that could be done."""
        return self._epoch is None or self._epoch.take_back(steps)

    # Going from epoch to epoch.

    def _at(self, label: str) -> Meeting:
        if self._comm is None:
            self._comm = shared_comm(self.options.timeout)
        return self._comm.at(label, self.options.timeout)

    def _latest_epoch(self) -> Epoch:
        assert self._epoch is not None
        return self._epoch

    def _epochs_batches(self) -> Generator[Any, None, None]:
        start = (self._position.epoch, self._position.step)
        more = {"collate window": self.collator.window, "epoch and step to start from": start}
        agreed = agree(self._at(f"the start of an epoch of {self._name}"), self._inputs, self.options, more)
        self._epoch = None
        if not self._position.finished:
            meeting = self._at(f"epoch {self.epoch} of {self._name}")
            scheduler = self._open_scheduler(meeting, agreed)
            left_out = self._findings.left_out
            left_out.begin_epoch()
            self._epoch = Epoch(
                scheduler, self.options, agreed.groups, self._position, meeting, left_out, self._is_a_loops
            )
            self._is_in_epoch = True
            yield from self._epoch.run(self.collator, self._placement, self._wait_watch)
        self._go_to_next_epoch()

    def _open_scheduler(self, meeting: Meeting, agreed: Agreed) -> Scheduler:
        """Collective."""
        if self._mix_scheduler and any(source.is_closed for source in self._mix_scheduler.sources):
            self._go_to(self._with_mix_sources(self._position, meeting))  # the stream was closed, and goes on after all
        if self._mix_scheduler:
            self._mix_scheduler.begin_epoch(self.epoch)
            return self._mix_scheduler
        for part in self._inputs.parts.values():
            part.shard.describe(self._at(f"the start of {self._name}"))
        start, news = self._inputs.fitted(self._position)
        if news and meeting.rank == 0:
            logger.warning("%s", " ".join(news))
        self._absent = {name: each for name, each in start.sources.items() if name not in self._inputs.parts}
        opening = Opening(self._inputs, self.options, self._findings, self._ledger_parts)
        scheduler = opening.scheduler(meeting, agreed, start, agreed.groups.width)
        if scheduler.outlasts_epochs:
            self._mix_scheduler = scheduler
        return scheduler

    def _go_to_next_epoch(self) -> None:
        end = self._epoch.end() if self._epoch and self._is_in_epoch else self._position
        if self.options.is_evaluation and self._inputs.mix:  # each evaluation starts at every source's first row
            self._go_to(Position(epoch=end.epoch + 1))
        else:
            self._position = replace(end, epoch=end.epoch + 1, step=0, finished=False)
            self._is_in_epoch = False

    def _stop_iterating(self) -> None:
        if self._batches and (batches := self._batches()):
            batches.close()

    def _close_mix(self) -> None:
        if self._mix_scheduler:
            self._mix_scheduler.close()

    def _seek(self, position: Position) -> None:
        self._stop_iterating()
        self._go_to(position)
        self._epoch = None

    def _go_to(self, position: Position) -> None:
        self._close_mix()
        self._mix_scheduler = None
        for part in self._inputs.parts.values():
            part.shard.note_move()
        self._position = position
        self._is_in_epoch = False

    # The state.

    def _present_position(self) -> Position:
        """Collective."""
        epoch = self._epoch if self._is_in_epoch else None
        if epoch and epoch.step and not epoch.step.is_last:
            position = epoch.position()
            return replace(position, sources={**position.sources, **self._absent})
        if epoch and not epoch.step and self._position.step:  # it has been resumed, and has yielded nothing since
            return self._position
        position = epoch.end() if epoch and epoch.step else self._position
        if self._mix_scheduler is None:
            return position
        return self._with_mix_sources(position, self._at(f"state_dict() between epochs of {self._name}"))

    def _with_mix_sources(self, position: Position, meeting: Meeting) -> Position:
        """Collective. Returns a position between two epochs with all that a mix's sources carry into the next."""
        assert self._mix_scheduler is not None
        of_mix = self._mix_scheduler.position(meeting, 0)
        sources = {**of_mix.sources, **self._absent}
        return replace(of_mix, sources=sources, epoch=position.epoch, step=position.step, finished=position.finished)

    def _fixed_settings(self) -> dict[str, Any]:
        return fixed.fixed_settings(self.batches, self.first_source)

    def _decoded(self, state_dict: Mapping[str, Any]) -> tuple[Position, dict[str, Any]]:
        """Returns the position and the settings of a state, or raises if this stream cannot go on from it."""
        self._check_resumable()
        position, stored = state.decode(state_dict, has_transform=self.first_source.transform is not None)
        fixed.check_unchanged(position, stored, self._fixed_settings(), self.batches.is_mixed)
        self._inputs.check_ids(position)
        return fixed.in_todays_steps(position, stored[fixed.MULTIPLE], self.batches.steps_multiple_of), stored

    def _check_resumable(self) -> None:
        if not self.options.resumable:
            raise InputError("This stream has resumable=False, so it has no state. Remove that argument.")
