"""The start of an epoch: the ranks compare their settings, and open the sources and their scheduler."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow.tokens import token_counts
from raysplit.errors import InputError
from raysplit.health.agreement import require_agreement
from raysplit.health.logs import warn_once
from raysplit.plan.mix import Mixing
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.stream.findings import Findings
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import Lengths, Options, SourceOptions
from raysplit.stream.position import Position, SourcePosition
from raysplit.stream.resume.catch_up import CatchUp
from raysplit.stream.resume.fixed import fixed_settings
from raysplit.stream.resume.functions import Functions
from raysplit.stream.resume.keys import RowKeys
from raysplit.stream.resume.ledger_parts import LedgerParts
from raysplit.stream.resume.resumed import Resumed
from raysplit.stream.resume.trained import Trained
from raysplit.stream.schedule.scheduler import Scheduler
from raysplit.stream.source.order import choose_order
from raysplit.stream.source.passes import Passes
from raysplit.stream.source.source import Source

_OF_BATCHES = ("batch_size", "drop_last", "steps_multiple_of", "balance", "max_tokens", "step_room", "cost_model")


class Agreed(NamedTuple):
    groups: Groups  # of the ranks that get the same batches
    sources: dict[str, SourceOptions]  # each with rank 0's shuffle and filters


def agree(meeting: Meeting, inputs: Inputs, options: Options, more: Mapping[str, Any]) -> Agreed:
    """Collective. Raises if the ranks differ in a setting, or in one of the `more` values."""
    sources = {name: part.options for name, part in inputs.parts.items()}
    settings = {
        **{name: getattr(options.batches, name) for name in _OF_BATCHES},
        "resumable": options.resumable,
        **fixed_settings(options.batches, sources[inputs.first_name]),
        **(inputs.mix.settings() if inputs.mix else {}),
        "rows to pass over": [each.skip_rules.settings() for each in sources.values()],
        **more,
    }
    mine = {
        "settings": {name: str(value) for name, value in settings.items()},
        "leader": meeting.rank if options.leader is None else options.leader,
        "shuffles": {name: _shuffle_of(each) for name, each in sources.items()},
        "filters": {name: each.transform.filters if each.transform else "" for name, each in sources.items()},
    }
    everyone = meeting.gather_json(mine)
    fix = "Give every rank the same arguments, and load the same state on each."
    require_agreement([each["settings"] for each in everyone], fix)
    leaders = [each["leader"] for each in everyone]
    if any(leaders[leader] != leader for leader in leaders):
        raise InputError("The ranks disagree on their groups. Give each the process group that it belongs to.")
    for name, (size, seed) in everyone[0]["shuffles"].items():
        filters = everyone[0]["filters"][name]  # a filter may hold values of its own rank
        sources[name] = replace(sources[name], shuffle_buffer=size, shuffle_seed=seed, filters=filters)
    return Agreed(Groups(np.array(leaders)), sources)


def _shuffle_of(options: SourceOptions) -> tuple[int | None, int]:
    """Returns the buffer's size and its seed. With no seed it differs from run to run, as Ray's does."""
    size = None if options.shuffle_buffer is None else int(options.shuffle_buffer)
    seed = secrets.randbits(62) if options.is_unseeded else int(options.seed)
    return size, seed


@dataclass(frozen=True)
class Opening:
    inputs: Inputs  # whose shards have been described
    options: Options
    findings: Findings
    ledger_parts: LedgerParts | None = None

    def scheduler(self, meeting: Meeting, agreed: Agreed, start: Position, width: int) -> Scheduler:
        """Collective. Returns a scheduler that plans from `start` on, for `width` data-parallel ranks."""
        if meeting.rank == 0 and self.options.keeps_order:
            for part in self.inputs.parts.values():
                if shortfall := part.shard.facts.shortfall():
                    warn_once(shortfall)
        with meeting.fail_together():
            sources = [
                self._source(meeting, number, name, own, start.sources[name])
                for number, (name, own) in enumerate(agreed.sources.items())
            ]
        return Scheduler(sources, self.options.batches, self._mixing, agreed.groups, width, start)

    @property
    def _mixing(self) -> Mixing:
        return self.inputs.mixing(self.options.is_evaluation)

    def _source(self, meeting: Meeting, number: int, name: str, own: SourceOptions, at: SourcePosition) -> Source:
        """This is the one place that asks whether a source is resumed."""
        options = replace(self.options, lengths=self._lengths(name))
        shard = self.inputs.parts[name].shard
        facts = shard.facts
        functions = Functions(name, facts, own, at, meeting.rank)
        at = functions.what_still_holds(at)
        shard.keep_envelopes(functions.has_envelopes)
        order = choose_order(name, facts, functions.has_envelopes, own, options, meeting)
        keys = RowKeys(functions.id_column, at.key_kind, own.legacy_rows)
        excluded = keys.matcher(own.skip_rules.exclusion.lines_for(name), facts.rows_at)
        trained = Trained(facts, keys, functions, at, self.ledger_parts, meeting)
        catch_up = CatchUp(name, facts, trained, order.has_positions, meeting.rank)
        if at.is_from_a_state:
            catch_up = Resumed(
                name, facts, trained, order.has_positions, own.id_column, at, self.ledger_parts, excluded, meeting
            )
        return Source(
            name=name,
            number=number,
            own=own,
            options=options,
            passes=Passes(name, shard, order, own, options, trained.with_keys, at),
            trained=trained,
            catch_up=catch_up,
            excluded=excluded,
            findings=self.findings,
            at=at,
            meeting=meeting,
        )

    def _lengths(self, source: str) -> Lengths:
        batches = self.options.batches
        if self._mixing.by == "tokens":
            return partial(_naming_the_source, source, self.options.lengths)
        if batches.balance or batches.max_tokens:
            return self.options.lengths
        return token_counts  # for the stats alone, so rows may have none


def _naming_the_source(source: str, lengths: Lengths, table: pa.Table) -> np.ndarray:
    try:
        return lengths(table)
    except InputError as error:
        raise InputError(f"The tokens of source {source!r} cannot be counted. {error}") from error
