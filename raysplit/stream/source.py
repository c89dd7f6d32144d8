"""One source of a stream: its reads, one after another, the rows that this rank has of it, and which are done."""

import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raysplit.arrow import join
from raysplit.arrow.columns import EMPTY
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError, RaysplitError
from raysplit.health.logs import logger
from raysplit.plan.items import ITEM, LOOSE, ROW, STARTS_BLOCK, joined
from raysplit.plan.order import Frontier, generator
from raysplit.record.notes import BAD, EMPTY_TEXT, EXCLUDED
from raysplit.stream import state
from raysplit.stream.accounts import Accounts
from raysplit.stream.inputs import ShardInput
from raysplit.stream.jumping import NO_JUMP, NOT_AS_BEFORE, Jumps, Telling
from raysplit.stream.ledger import Ledger, open_ledger
from raysplit.stream.numbering import PASS_SPOTS, KeptRows, NumberedRows
from raysplit.stream.options import Options
from raysplit.stream.pool import Pool
from raysplit.stream.preparer import PreparedRows, RowPreparer, measured
from raysplit.stream.reader import SMALL_BYTES, Reader
from raysplit.stream.row_estimate import SAMPLE, RowEstimate
from raysplit.stream.screening import ASSUMED_ROWS, Findings, Screen
from raysplit.stream.source_pass import FIRST_ROWS, Header, SourcePass
from raysplit.stream.state import SourcePosition
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made
from raysplit.stream.turnout import MOST_HELD_BYTES, Turnout

_KEPT_BLOCK_ROWS = 256


class Source:
    """One source on one rank. Apart from `pool` and `stats`, its public fields are the same on all."""

    def __init__(
        self, name: str, shard: ShardInput, options: Options, at: SourcePosition, findings: Findings, meeting: Meeting
    ) -> None:
        """`name` is "" for a data set that is no part of a mix. `at` is where to go on from."""
        self.name, self.options, self._shard, self._at = name, options, shard, at
        self._rank, self._world, self._pulse = meeting.rank, meeting.world, meeting.comm.pulse
        self.facts = shard.facts
        self.has_positions = bool(options.keeps_order and self.facts.block_rows)
        self.accounts, self.pool = (
            Accounts(options.id_column, at.records, options.shelf, at.keys_by_text),
            Pool(findings.sources.index(name), self._rank, self._world),
        )
        self.frontier = Frontier(at.reading, 0)  # all rows up to here are in the ranks' pools, or done
        self.rows, self.kept_from, self.first_read = at.rows, at.kept_from, at.first_read
        self.used = self.pulled = 0  # source rows of this read, over all ranks
        self.rows_used = 0  # of all reads
        self.row_bytes, self.pool_bytes = 1, 0  # the most on any rank
        self.is_in_order = self.has_positions and self.accounts.can_check_order  # as it was before the resume
        self.stats = Stats()  # since they were last taken
        self._read: SourcePass | None = None
        self._reader: Reader | None = None
        self._jumps, self._jump = Jumps(self.facts.signature, at.records, may_be_kept=bool(name)), NO_JUMP
        self._telling = Telling(name, self._jumps.files_have_changed)
        self._small: pa.Table | None = None
        self._estimate = RowEstimate()
        self._shares_told = 0  # of the reader's
        self._held: pa.Table | InputError = state.held_rows(at, self._rank, self._world)
        stored = Made(*state.loose_rows(at, self._rank, self._world))
        self._has_made = bool(at.loose or at.held or self.accounts.earlier(at.reading))
        matcher = self.accounts.keys.matcher(options.screening.exclusion.lines_for(name), self.facts.rows_at)
        self.screen = Screen(name, options.screening, matcher, findings, at.bad, self._has_made)
        self.is_in_doubt = False  # the rows that were trained before the resume may have come back changed
        excluded = np.flatnonzero(self.screen.matcher.matches(stored.table)).tolist()
        stored = stored.without(dict.fromkeys(excluded, (EXCLUDED, "It is in exclude.")))
        self.stats.excluded += len(excluded)
        self._new = [self.pool.add(*measured(stored, options, Stats())[:2])]
        # A delivery that may yet stop the run leaves no trace in the state, so that a resume meets its rows again.
        self._unjudged: PreparedRows | None = None

    @property
    def is_kept(self) -> bool:
        return self.kept_from is not None and self.frontier.of_pass >= self.kept_from

    @property
    def is_closed(self) -> bool:
        return self._reader is not None and self._reader.closed

    def open(self, meeting: Meeting) -> None:
        """Collective. Starts the next read, unless one is under way."""
        if self._read is not None:
            return
        number, transform, options = self.frontier.of_pass, self.options.transform, self.options
        batch_rows = transform.batch_rows if transform else 0
        if self.is_kept and self._small is None:
            self._read_whole(meeting)
        rows: NumberedRows | KeptRows
        ledger: Ledger | None = None
        self._jump = NO_JUMP
        if self.is_kept and self._small is not None:
            self.accounts.open_ledgers(meeting)
            self._reader = Reader([])
            is_shuffled = self.facts.shuffled or options.local_shuffle_buffer_size is not None
            seed = [options.shuffle_seed, zlib.crc32(self.name.encode())] if is_shuffled else None
            rows = KeptRows(
                self._small, number, _in_batches(_KEPT_BLOCK_ROWS, batch_rows), seed, self._rank, self._world
            )
        else:
            block_rows = (
                _in_batches(self.facts.block_rows, batch_rows) if self.facts.block_rows and self.has_positions else None
            )
            self._jump = jump = self._jumps.into(number, block_rows if self.is_in_order else None)
            if jump.signature:
                self.accounts.trust(number)
                self.stats.skipped += jump.position * (self._rank == 0)
            self.accounts.open_ledgers(meeting)
            self._reader, self.first_read = self._shard.read(meeting, number, self.first_read, block_rows, jump.mark)
            rows = NumberedRows(self._reader, number, block_rows, self._rank, self._world, jump.position)
            if options.resumable:
                self._jumps.follow(number, self._reader, rows)
                ledger = self.accounts.begin(number, self.has_positions)
            elif self.screen.matcher.lines:
                ledger = open_ledger(options.id_column)
        with meeting.fail_together():
            assert isinstance(self._held, pa.Table)
            rng = generator(f"buffer of {self.name}", options.shuffle_seed, number, self._rank)
            # Rows with positions come in the batches that they were in before.
            begun = () if self.is_in_order else set(state.read_numbers(self._at.pieces, ITEM)["key"].tolist())
            started = transform and transform.start(self._held, number, begun)
            preparer = RowPreparer(rows, options, started, self.accounts, ledger, rng, self.screen.matcher)
        first_rows = max(FIRST_ROWS, options.update_rows)
        # A slow transform must keep up with the steps of the round before.
        growth = 2 if transform else 8
        self._read = SourcePass(rows, preparer, self._reader.worker, self.accounts, first_rows, growth)
        self.used, self.pulled, self._shares_told = 0, self._jump.position, 0
        self.is_in_doubt = not (self.is_kept or self._turnout().is_convincing)

    def _turnout(self) -> Turnout:
        number, facts = self.frontier.of_pass, self.facts
        rows = self.rows or facts.rows or self.options.expected_rows or facts.estimate
        return Turnout(self.accounts.earlier(number), self.accounts.found(number), self.pulled, rows, facts.shuffled)

    def _check_turnout(self, is_at_the_end: bool) -> None:
        """Raises if most of the recorded rows are missing. Until that is known, the source `is_in_doubt`."""
        turnout = self._turnout()
        if is_at_the_end:
            is_short, self.is_in_doubt = turnout.is_short, False
        else:
            self.is_in_doubt &= not turnout.is_convincing
            is_full = self.pool_bytes > MOST_HELD_BYTES
            is_short = self.is_in_doubt and is_full and turnout.is_far_behind
            self.is_in_doubt &= not is_full
        if is_short:
            raise turnout.error(self.name, self.options.id_column)

    def estimated_rows(self, trained: int) -> int | None:
        """Returns the rows of its files, going by the bytes that the first `trained` rows of the first pass took."""
        return self._estimate.at(trained)

    def _correct_estimate(self, meeting: Meeting) -> None:
        """Collective. Tells all ranks how much of the files the blocks that have come since the last call took."""
        assert self._read is not None and self._reader is not None
        rows, facts = self._read.rows, self.facts
        is_estimated = facts.estimate and not (facts.rows or self.options.expected_rows or self.options.is_evaluation)
        if not (is_estimated and facts.has_shares) or self.frontier.of_pass or not isinstance(rows, NumberedRows):
            return
        samples = np.array(self._reader.shares[self._shares_told :], SAMPLE)
        self._shares_told += len(samples)
        before = rows.positions(samples["rows"]) if rows.block_rows else samples["rows"] * self._world
        samples["rows"] = before + 1
        self._estimate.add(meeting, samples)

    def _read_whole(self, meeting: Meeting) -> None:
        """Collective. After a resume, fetches a small source's rows again. One that has grown is no longer kept."""
        reader, _ = self._shard.read(meeting, self.frontier.of_pass, None, None)
        try:
            meeting.transfer(lambda: reader.take(SMALL_BYTES, SMALL_BYTES + 1, whole_blocks=True))
            self.kept_from = self.kept_from if self._keep_if_small(meeting, reader) else None
        finally:
            reader.close()

    def _keep_if_small(self, meeting: Meeting, reader: Reader) -> bool:
        """Collective. Gives every rank all rows of a read that has ended, in the order in which they were dealt."""
        if meeting.gather([reader.size if reader.exhausted else SMALL_BYTES + 1]).sum() > SMALL_BYTES:
            return False
        with meeting.fail_together():
            # Ids are compared within a block here. The read itself has compared them all.
            blocks = list(map(self.accounts.keys.added_to, reader.first_blocks))
            mine = to_bytes(join.concat(blocks))
        sizes, tables = meeting.gather_json(list(map(len, blocks))), list(map(from_bytes, meeting.gather_bytes(mine)))
        turns = np.concatenate([np.arange(len(own)).repeat(own) for own in sizes])
        self._small = join.concat(tables).take(np.argsort(turns, kind="stable")) if len(turns) else None
        return self._small is not None

    def request(self, rows: int, size: int) -> None:
        if self._read is not None and self._reader is not None:
            self._reader.check_open()
            self._read.request(rows, size)

    def receive(self, until: float) -> Header:
        """From here on, what the preparer has made is this rank's to answer for: trained, or left to be read again."""
        assert self._read is not None
        if prepared := self._read.receive(until, self._pulse, self.stats):
            self._new.append(self.pool.add(prepared.made.table, prepared.made.items))
            self._unjudged = prepared
        rows = len(self.pool.items)
        units = np.count_nonzero(self.pool.items["flags"] & STARTS_BLOCK) if self.options.whole_blocks else rows
        notes = len(self._unjudged.made.notes) if self._unjudged else 0
        return self._read.header()._replace(units=int(units), rows=rows, pool_bytes=self.pool.table.nbytes, notes=notes)

    def _judge(self, meeting: Meeting, headers: np.recarray) -> None:
        """Collective. Stops the run if there are too many bad rows, and else answers for the latest delivery."""
        prepared, pulled = self._unjudged, self._jump.position + int(headers.pulled.sum())
        notes = prepared.made.notes if prepared else ()
        size = self.rows or self.facts.rows or self.options.expected_rows or self.facts.estimate or ASSUMED_ROWS
        size = size if self.is_kept else pulled if headers.pulled_all.all() else max(size, pulled)
        self.screen.judge(meeting, notes, bool(headers.notes.any()), int(headers.used.sum()) - self.used, size)
        if prepared:
            kinds, self._held, self._unjudged = Counter(note.kind for note in notes), prepared.held, None
            self._record(prepared.made.spent)
            self.stats.add(replace(prepared.stats, bad=kinds[BAD], excluded=kinds[EXCLUDED], empty=kinds[EMPTY_TEXT]))

    def agree(self, meeting: Meeting, headers: np.recarray) -> None:
        """Collective. Acts on all ranks' headers, and ends the read if it is over."""
        assert self._read is not None
        if (
            self._jump.signature
            and self.pulled == self._jump.position
            and self._reader
            and (headers.pulled[0] or headers.pulled_all[0])
        ):
            self._shard.forget_preparations(meeting.timeout)
            self._jumps.check(meeting, self._jump, self._reader)
        self._judge(meeting, headers)
        self._correct_estimate(meeting)
        self.stats.skipped += self._read.agree(meeting, headers)
        if self._rank == 0 and headers.doubtful.any() and (total := self.accounts.earlier(self.frontier.of_pass)):
            self._telling.note(max(0, total - self.accounts.unclaimed), total)
        self.rows_used += int(headers.used.sum()) - self.used
        number, self.used = self.frontier.of_pass, int(headers.used.sum())
        self.pulled = self._jump.position + int(headers.pulled.sum())
        self.row_bytes, self.pool_bytes = int(headers.row_bytes.max()), int(headers.pool_bytes.max())
        self._has_made |= bool(headers.rows.any())
        if not self.is_kept:
            self._check_turnout(bool(headers.exhausted.all()))
        of_pass, position = divmod(int(headers.prepared_to.min()), PASS_SPOTS)
        if self.is_kept:
            self.frontier = Frontier(of_pass, position * ROW)
        elif headers.exhausted.all():
            self._finish_read(meeting, headers)
        elif self.has_positions and of_pass == number:  # a rank may not know yet that its next block will never come
            self.frontier = Frontier(number, min(position, self.pulled) * ROW)
        elif not self.has_positions:
            self.frontier = Frontier(number, (self.accounts.earlier(number) + self.used) * ROW)
        if headers.is_irregular.any():
            self._lose_positions()
        if self.accounts.has_changed:
            self.lose_order()
        if self.name and self.frontier.of_pass > number and not self._has_made:
            cause = f"All its {self.rows} rows were dropped" if self.rows else "It has no rows"
            raise InputError(f"Source {self.name!r} of the mix is empty. {cause}. Check its path and its filters.")

    def _finish_read(self, meeting: Meeting, headers: np.recarray) -> None:
        assert self._reader is not None and self._read is not None
        number, self.rows = self.frontier.of_pass, self.pulled
        self.screen.finish_read(meeting, self.rows, saw_all=not self._jump.signature)
        if self.options.resumable and (missing := self.accounts.finish_read(meeting, number)):
            self.stats.missing += missing
            self.lose_order()
        if (block_rows := self._read.rows.block_rows) and (
            (np.diff(headers.pulled) > 0).any() or np.ptp(headers.pulled) > block_rows
        ):
            self._lose_positions()
        if (
            self.name
            and not (self.options.is_evaluation or self._jump.signature)
            and self._keep_if_small(meeting, self._reader)
        ):
            self.kept_from = number + 1
        self._reader.close()
        self.frontier, self._read, self._reader = Frontier(number + 1, 0), None, None

    def _lose_positions(self) -> None:
        if self._jump.signature:  # the resume has gone by them alone
            raise RaysplitError(NOT_AS_BEFORE)
        self.lose_order("does not come in equal blocks, dealt to the ranks in turn")

    def lose_order(self, why: str = "does not come in the order that it had before the resume") -> None:
        if self.is_in_order and self._rank == 0 and self.facts.is_repeatable:
            logger.warning(
                "%s %s, so this epoch's updates cannot be repeated. No row is lost or trained twice.",
                f"Source {self.name!r}" if self.name else "The data set",
                why,
            )
        self.is_in_order = False
        self.accounts.note_change()

    def are_excluded(self, items: np.ndarray) -> np.ndarray:
        """Of stored items, which may be those of any source."""
        is_own = (items["source"] == self.pool.source) & (items["flags"] & LOOSE == 0)
        return is_own & np.isin(items["key"], self.screen.matcher.keys.view(np.int64))

    def take_new_items(self) -> np.ndarray:
        """The items of the rows that have joined the pool since the last call."""
        new, self._new = self._new, []
        return new[0] if len(new) == 1 else joined(new)

    def take_stats(self) -> Stats:
        stats, self.stats = self.stats, Stats()
        return stats

    def finish(self, rows: np.ndarray, first_open_pass: int) -> None:
        """These rows are done, of which some may be other ranks'. No earlier pass has any left."""
        self.accounts.close_before(first_open_pass)
        self._jumps.close_before(first_open_pass)
        self._record(self.pool.remove(rows[rows % self._world == self._rank]))

    def _record(self, items: np.ndarray) -> None:
        if self.options.resumable and len(items):
            self.accounts.record(items)

    def outline(self) -> SourcePosition:
        """The part of its position that needs no message."""
        return SourcePosition(
            first_read=self.first_read, id_column=self.options.id_column, rows=self.rows, kept_from=self.kept_from
        )

    def position(self, meeting: Meeting) -> SourcePosition:
        """Collective. Which rows are done, and those that cannot be read again."""
        with meeting.fail_together():
            if isinstance(self._held, InputError):
                raise self._held
            judged = len(self.pool.items) - (len(self._unjudged.made.items) if self._unjudged else 0)
            loose = np.flatnonzero(self.pool.items["flags"][:judged] & LOOSE)
            table = state.with_items(self.pool.table.take(loose), self.pool.items.take(loose)) if len(loose) else EMPTY
            parts = [to_bytes(each, "zstd") for each in (table, self._held)]
        loose_parts, held = ([each for each in meeting.gather_bytes(part) if each] for part in parts)
        bad = list(self.screen.bad.items())
        records = self.accounts.stored(meeting)
        # Until all earlier rows have turned up at them, the stored positions may be those of other files.
        unconfirmed = {each for each in records if self.accounts.found(each) < self.accounts.earlier(each)}
        records = self._jumps.added_to(meeting, records, unconfirmed)
        by_text = self.accounts.keys.by_text
        return replace(self.outline(), records=records, loose=loose_parts, held=held, bad=bad, keys_by_text=by_text)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._shard.forget_preparations(self.options.timeout)


def _in_batches(block_rows: int, batch_rows: int) -> int:
    """A size for blocks that holds whole batches of the transform's, since none may span two ranks."""
    return batch_rows * max(1, block_rows // batch_rows) if batch_rows else block_rows
