"""The stream: its epochs, and its position between them."""

import math
import secrets
import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.cluster.shard import ShardFacts
from raysplit.dist.comm import Comm, shared_comm
from raysplit.dist.groups import Groups
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.health.agreement import require_agreement
from raysplit.health.logs import warn_once
from raysplit.health.unprepared import refuse_length
from raysplit.record.notes import BAD
from raysplit.stream import state
from raysplit.stream.collate import Collator
from raysplit.stream.counted import CountedRounds
from raysplit.stream.device import Placement
from raysplit.stream.epoch import Epoch
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import Options
from raysplit.stream.planned import PlannedRounds
from raysplit.stream.rounds import Rounds
from raysplit.stream.screening import Findings
from raysplit.stream.source import Source
from raysplit.stream.state import Position, SourcePosition
from raysplit.stream.stats import Stats
from raysplit.stream.step import Step
from raysplit.stream.waiting import WaitWatch

_AGREED = ("batch_size", "drop_last", "steps_multiple_of", "resumable", "balance", "max_tokens", "cost_model")

_MULTIPLE, _EXCLUDED = "steps_multiple_of", "exclude"  # among a state's settings, from version 4
Shuffles = dict[str, tuple[int | None, int]]  # by source: the size of the buffer, and the seed


class Stream:
    """Each `iter()` is one epoch. All ranks must iterate, break and save at the same steps."""

    is_raysplit_stream = True

    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        collator: Collator,
        placement: Placement,
        name: str = "the stream",
        comm: Comm | None = None,
    ) -> None:
        self.inputs, self.options = inputs, replace(options, is_mixed=inputs.mix is not None)
        self.collator, self.placement, self.name, self.comm = collator, placement, name, comm
        self.current: Epoch | None = None
        self.findings, self._watch = Findings(list(inputs.parts), options.is_evaluation), WaitWatch()
        self._position = Position()
        self._mixing: PlannedRounds | None = None  # a mix's sources go on from one epoch to the next
        self._idle: Mapping[str, SourcePosition] = {}  # the state of sources that have left the mix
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
    def bad_rows(self) -> pa.Table:
        """Those that this rank has passed over in the latest `iter()`, each with its `reason`."""
        return self.findings.lines(self.epoch - (self.current is not None and not self._under_way))

    @property
    def facts(self) -> list[ShardFacts]:
        """Collective, the first time. What is known of each source."""
        return [part.shard.describe(self._at(f"the start of {self.name}")) for part in self.inputs.parts.values()]

    @property
    def repeatable(self) -> bool:
        """Collective, the first time. Whether the seed and the global batch alone decide the rows of each update."""
        sources = self.current.rounds.sources if self.current else []
        is_seeded = not any(_is_unseeded(part.options) for part in self.inputs.parts.values())
        is_steady = all(each.is_repeatable for each in self.facts) and all(each.is_in_order for each in sources)
        return self.has_one_order and is_seeded and is_steady

    @property
    def has_one_order(self) -> bool:
        """Collective, the first time. Whether all rows are placed by their positions."""
        return all(each.block_rows for each in self.facts) and self.options.keeps_order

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
        self.findings.tell(self.comm.rank if self.comm else 0)
        for source in self._mixing.sources if self._mixing else ():
            source.close()
        for transform in filter(None, (part.options.transform for part in self.inputs.parts.values())):
            transform.close()

    def _leave_epoch(self) -> None:
        if self._batches and (batches := self._batches()):
            batches.close()

    def _at(self, label: str) -> Meeting:
        self.comm = self.comm or shared_comm(self.options.timeout)
        return self.comm.at(label, self.options.timeout)

    def _run(self) -> Generator[Any, None, None]:
        groups, shuffles = self.agree(self._at(f"the start of an epoch of {self.name}"))
        self.current, meeting = None, self._at(f"epoch {self.epoch} of {self.name}")
        if not self._position.finished:
            rounds = self.open_rounds(meeting, groups, shuffles)
            self.current = Epoch(rounds, self.options, groups, self._position, meeting, self.findings, self._watch)
            self._under_way, self.findings.notes = (
                True,
                [] if self.findings.kept_kinds == (BAD,) else self.findings.notes,
            )
            yield from self.current.run(self.collator, self.placement)
        self._advance()

    def open_rounds(self, meeting: Meeting, groups: Groups, shuffles: Shuffles, width: int | None = None) -> Rounds:
        """Collective. The rounds of the epoch that comes next. `width` plans them for another data-parallel size."""
        if self._mixing and any(each.is_closed for each in self._mixing.sources):
            self._go_to(self._between_epochs(self._position, meeting))  # the stream was closed, and goes on after all
        if self._mixing:
            self._mixing.begin_epoch(self.epoch)
            return self._mixing
        in_order, inputs, width = self.has_one_order, self.inputs, width or groups.width
        start = inputs.fitted(self._position, meeting.rank == 0)
        self._idle = {name: each for name, each in start.sources.items() if name not in inputs.parts}
        for facts in self.facts if self.options.keeps_order and meeting.rank == 0 else ():
            if facts.unsteady_steps:
                warn_once(facts.unsteady_warning())
        with meeting.fail_together():
            sources = [
                Source(
                    name,
                    part.shard,
                    inputs.options_of(name, self.options, shuffles[name]),
                    start.sources[name],
                    self.findings,
                    meeting,
                )
                for name, part in inputs.parts.items()
            ]
        options = replace(self.options, local_shuffle_seed=sources[0].options.shuffle_seed)
        rules, batching = options.rules(inputs.mixing(options), width, in_order), options.batching(width)
        if not (in_order or options.needs_items):
            return CountedRounds(sources[0], rules, batching, groups, start, meeting)
        rounds = PlannedRounds(sources, rules, batching, groups, start, in_order)
        self._mixing = rounds if inputs.mix else None
        return rounds

    def _advance(self) -> None:
        end = self.current.end() if self.current and self._under_way else self._position
        if self.options.is_evaluation and self.inputs.mix:
            self._go_to(Position(epoch=end.epoch + 1))
        else:
            self._position, self._under_way = replace(end, epoch=end.epoch + 1, step=0, finished=False), False

    def agree(self, meeting: Meeting) -> tuple[Groups, Shuffles]:
        """Collective. Checks that the ranks have the same settings. All shuffle as rank 0 was told to."""
        options, mix = self.options, self.inputs.mix
        settings = {
            **{name: getattr(options, name) for name in _AGREED},
            **options.resume_settings(),
            **(mix.settings() if mix else {}),
            "screening": [part.options.screening.settings() for part in self.inputs.parts.values()],
            "collate window": self.collator.window,
            "epoch and step to start from": (self._position.epoch, self._position.step),
        }
        shuffles = {name: _shuffle_of(part.options) for name, part in self.inputs.parts.items()}
        leader = meeting.rank if options.leader is None else options.leader
        told = meeting.gather_json([{name: str(value) for name, value in settings.items()}, leader, shuffles])
        everyone, leaders, by_rank = zip(*told, strict=True)
        require_agreement(everyone, "Give every rank the same arguments, and load the same state on each.")
        if any(leaders[each] != each for each in leaders):
            raise InputError("The ranks disagree on their groups. Give each the process group that it belongs to.")
        return Groups(np.array(leaders)), by_rank[0]

    def state_dict(self) -> dict[str, Any]:
        """Collective. The position after the batch just yielded: one value, the same on every rank."""
        self._need_ledger()
        position, current = self._position, self.current if self._under_way else None
        if current and current.step and not current.step.is_last:
            position = current.position()
            position = replace(position, sources={**position.sources, **self._idle})
        elif current is None or current.step or not position.step:
            position = current.end() if current and current.step else position
            if self._mixing:
                position = self._between_epochs(position, self._at(f"state_dict() between epochs of {self.name}"))
        if shelf := self.options.shelf:
            records = (record for each in position.sources.values() for record in each.records.values())
            shelf.keep_only(self._at("state_dict()"), {name for record in records for name in record.shelved})
        settings = self.options.resume_settings() | {_MULTIPLE: self.options.steps_multiple_of}
        return state.encode(position, settings | {_EXCLUDED: self.inputs.exclusions})

    def _between_epochs(self, position: Position, meeting: Meeting) -> Position:
        """Collective. The position with all that a mix's sources carry into the next epoch."""
        assert self._mixing is not None
        whole = self._mixing.position(meeting, 0)
        place: dict[str, Any] = {"epoch": position.epoch, "step": position.step, "finished": position.finished}
        return replace(whole, sources={**whole.sources, **self._idle}, **place)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call on every rank. The next `iter()` yields the rest of the saved epoch."""
        self.seek(self.decode(state_dict))
        self.inputs = self.inputs.keeping_out(state_dict["settings"].get(_EXCLUDED, {}))

    def decode(self, state_dict: Mapping[str, Any]) -> Position:
        self._need_ledger()
        position = state.decode(state_dict, self.options.resume_settings(), self.options.is_mixed)
        self.inputs.check_ids(position)
        # A loop ends an update on every so many steps, so the step's number must be that of today's updates.
        multiple = self.options.steps_multiple_of
        updates, further = divmod(position.step, state_dict["settings"].get(_MULTIPLE, multiple))
        return position if further else replace(position, step=updates * multiple)

    def seek(self, position: Position) -> None:
        self._leave_epoch()
        self._go_to(position)
        self.current = None

    def _go_to(self, position: Position) -> None:
        for source in self._mixing.sources if self._mixing else ():
            source.close()
        for part in self.inputs.parts.values():
            part.shard.seek()
        self._position, self._mixing, self._under_way = position, None, False

    def shuffle(self, seed: int) -> list[str]:
        """Collective. From the next epoch on, shuffles each source that nothing shuffles yet.

        Returns the names of those that get only a buffer, and may be larger than it.
        """
        all_facts, before = self.facts, self.inputs.parts
        self.inputs = self.inputs.shuffled(seed)
        partly = []
        for (name, part), facts in zip(self.inputs.parts.items(), all_facts, strict=True):
            size = part.options.local_shuffle_buffer_size
            if size and size != before[name].options.local_shuffle_buffer_size and size < (facts.rows or math.inf):
                partly.append(name)
        return partly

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


def _is_unseeded(options: Options) -> bool:
    return options.local_shuffle_buffer_size is not None and options.local_shuffle_seed is None


def _shuffle_of(options: Options) -> tuple[int | None, int]:
    """A shuffle buffer with no seed differs from run to run, as Ray's does. The order of packs alone never does."""
    size = options.local_shuffle_buffer_size
    return None if size is None else int(size), secrets.randbits(62) if _is_unseeded(options) else int(
        options.shuffle_seed
    )
