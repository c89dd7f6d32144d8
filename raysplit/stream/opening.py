"""Opening a stream's sources at a position, with the scheduler that reads them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from raysplit.arrow.tokens import token_counts
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.health.logs import warn_once
from raysplit.stream.agreement import Agreed
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import Lengths, Options
from raysplit.stream.read.findings import Findings
from raysplit.stream.read.source import Source, SourceSetup
from raysplit.stream.resume.ledger_parts import LedgerParts
from raysplit.stream.resume.position import Position
from raysplit.stream.scheduler import Scheduler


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
        sources = []
        with meeting.fail_together():
            for number, (name, part) in enumerate(self.inputs.parts.items()):
                options = replace(self.options, lengths=self._lengths(name))
                setup = SourceSetup(name, number, part.shard, agreed.sources[name], options, self.ledger_parts)
                sources.append(Source(setup, start.sources[name], self.findings, meeting))
        batches = self.options.batches
        is_repeatable = all(source.order.block_rows for source in sources)
        mixing = self.inputs.mixing(self.options.is_evaluation)
        rules = batches.rules(mixing, width, for_any_ranks=is_repeatable, seed=sources[0].setup.own.seed)
        return Scheduler(sources, rules, batches.batching(width), agreed.groups, start)

    def _lengths(self, source: str) -> Lengths:
        batches = self.options.batches
        if self.inputs.mixing(self.options.is_evaluation).by == "tokens":
            return partial(_naming_the_source, source, self.options.lengths)
        if batches.balance or batches.max_tokens:
            return self.options.lengths
        return token_counts  # for the stats alone, so rows may have none


def _naming_the_source(source: str, lengths: Lengths, table: pa.Table) -> np.ndarray:
    try:
        return lengths(table)
    except InputError as error:
        raise InputError(f"The tokens of source {source!r} cannot be counted. {error}") from error
