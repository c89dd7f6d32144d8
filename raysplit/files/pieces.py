"""A set of files in pieces, and the read tasks that the pieces are dealt to.

To shuffle, each task reads a window's worth of pieces and gives their rows in a random order. Neighbouring pieces are
dealt to different tasks at random, so every window draws evenly on all of the data. Data that fits one window is
shuffled whole. The order depends on the seed and the epoch, and not on the cluster.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from raysplit.arrow import columns
from raysplit.arrow.canonical import canonical
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.shard import BlocksInTurn, rows_in_a_block
from raysplit.files import contents, cutting, estimate, parquet
from raysplit.files.contents import FileContent
from raysplit.files.cutting import WHOLE, Piece
from raysplit.files.delimited import Dialect
from raysplit.files.estimate import RowCurve
from raysplit.files.find import File
from raysplit.files.piece_reader import SIDE_BY_SIDE, TABLE_CHARACTERS, PieceReader
from raysplit.files.ranges import REQUEST_BYTES, head_size

WINDOW = 128 << 20
_TASK_BYTES = 16 << 20  # without a shuffle
_PIECES_IN_A_WINDOW = 512
_MOST_PIECES = 1 << 20
_FEWEST_PIECES = 16  # in a window, over HTTP
_STRIDES = 16  # the most tasks that share a large row group. With as many groups, no task need share one
# The release that last changed where a row lies in a read. A later one must go here if it does so again.
_SAME_ORDER_SINCE = "0.2.0"
_TASK_ROWS = 1 << 40  # a mark is a task's number times this, plus a row's number in that task
_COUNTED_BYTES = 1 << 30  # in larger data, counting the lines would hold up the start. Rows are then placed by byte
_MOST_BLOCK_BYTES = 16 << 20  # where the rows are longest

Task = Callable[[], Iterator[pa.Table]]


class FileSet:
    def __init__(
        self,
        files: Sequence[File],
        dialect: Dialect,
        seed: int | None = None,
        window: int = WINDOW,
        check: Callable[[File], object] | None = None,
        counts_lines: bool = False,
    ) -> None:
        """A set of files in pieces. With no `seed`, rows keep the order of the files.

        With `counts_lines`, rows are placed by their lines however large or remote the files are.
        """
        self.seed = seed
        self._window = window
        self._dialect = dialect
        self._share = 1.0  # of the rows, that are kept
        is_local = all(file.is_local for file in files)
        self._is_small = is_local and sum(file.size for file in files) <= _COUNTED_BYTES
        self._counts_lines = counts_lines or self._is_small
        with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
            self.files = files = dialect.applied_to(contents.with_versions(files, pool))
            columnar = [file for file in files if file.is_columnar]
            footers = pool.map(parquet.read_footer, columnar)
            self._footers = dict(zip((file.path for file in columnar), footers, strict=True))
            others = [file for file in files if not file.is_columnar]
            self._curves = estimate.estimate_rows(others, dialect, self._counts_lines, pool)
            self._contents = contents.contents_of(files, self._is_small, pool)
        self._pieces = self._cut()

        schemas = [footer.schema for footer in self._footers.values()]
        alike = len(schemas) == len(files) and all(schema == schemas[0] for schema in schemas)
        self._reader = PieceReader(dialect, not alike, check)

        held = [(each.digest, each.file.size, each.file.extension) for each in self._contents.values()]
        known = _SAME_ORDER_SINCE, held, replace(dialect, has_columns=None), window, self._counts_lines
        described = f"{known!r}{dialect.column_names or ''}"
        self.content = xxh3_64_hexdigest(described.encode()) if all(digest for digest, *_ in held) else None

        self.size = sum(piece.size for piece in self._pieces)
        self.rows = round(sum(map(self._expected_rows, self._pieces)))  # an estimate unless `is_counted`
        self.is_counted = all(curve.is_counted for curve in self._curves.values())
        self._shares_text = any(piece.stop == WHOLE for piece in self._few_large_pieces().values())
        self._most_block_rows = self._rows_where_longest()

    def _cut(self) -> list[Piece]:
        total = sum(file.size for file in self.files)
        size = _TASK_BYTES if self.seed is None else max(self._window // _PIECES_IN_A_WINDOW, total // _MOST_PIECES, 1)
        over_http = max(size, min(REQUEST_BYTES, self._window // _FEWEST_PIECES))
        needs_pieces = self.seed is not None and total > self._window

        def cut(file: File) -> list[Piece]:
            own_size = over_http if file.is_over_http else size
            if file.is_columnar:
                return cutting.by_row_groups(file, self._footers[file.path], own_size)
            may_scan = needs_pieces and file.size > self._window // SIDE_BY_SIDE
            return cutting.by_bytes(file, self._dialect, own_size, self._counts_lines, may_scan)

        with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
            return list(itertools.chain.from_iterable(pool.map(cut, self.files)))

    def _expected_rows(self, piece: Piece) -> float:
        if piece.file.is_columnar:
            rows: float = sum(self._footers[piece.file.path].rows[piece.start : piece.stop])
        else:
            curve = self._curves[piece.file.path]
            rows = curve.total if piece.stop == WHOLE else curve.before(piece.stop) - curve.before(piece.start)
        return rows / piece.stride[1] if piece.stride else rows

    def _rows_where_longest(self) -> float | None:
        """Returns the fewest rows that fill a block to its limit anywhere in the files, or None if none do."""
        first = next((file for file in self.files if file.is_columnar), None)
        growth = parquet.growth(first, self._footers[first.path]) if first else 1
        curves = []
        for file in self.files:
            if footer := self._footers.get(file.path):
                offsets = columns.offsets_of(footer.sizes) * growth
                rows = columns.offsets_of(footer.rows)
                curves.append(RowCurve(offsets.tolist(), rows.tolist()))
            else:
                curve = self._curves[file.path]
                own_growth = cutting.COMPRESSION if file.compression else 1
                curves.append(curve._replace(offsets=[each * own_growth for each in curve.offsets]))
        return estimate.fewest_rows_in(_MOST_BLOCK_BYTES, curves)

    @property
    def signature(self) -> str | None:
        """While this stays the same, so do the rows and their order. None if that cannot be known."""
        # Such files had another order in 0.2.0, and the places in its checkpoints do not hold for them.
        order = " shared" if self._shares_text else ""
        return self.content and f"{self.content} {self.seed}{order}"

    def shuffled(self, seed: int) -> "FileSet":
        """Returns the same rows, as they would have come with this seed."""
        other = copy.copy(self)
        other.seed = seed
        other._pieces = other._cut()
        return other

    def part(self, select: Callable[[pa.Table], pa.Table], share: float, shuffled: bool, rule: str) -> "FileSet":
        """Only the rows that `select` keeps, which are about `share` of them. `rule` tells it from other choices."""
        part = copy.copy(self)
        part.content = self.content and xxh3_64_hexdigest(f"{self.content} {rule}".encode())
        part._reader = replace(self._reader, select=select)
        part.seed = self.seed if shuffled else None
        part.rows = max(1, round(self.rows * share))
        part._share = self._share * share
        part.size = round(self.size * share)
        part.is_counted = False
        return part

    @property
    def block_rows(self) -> int:
        usual = rows_in_a_block(self.rows, self.size)
        return usual if self._most_block_rows is None else max(1, min(usual, int(self._most_block_rows)))

    def _dealt(self, epoch: int) -> list[list[Piece]]:
        """Returns the pieces of each read task of one epoch. The number of tasks is the same in every epoch."""
        large = {} if self.seed is None else self._few_large_pieces()
        shared = list(large.values())
        pieces = [piece for index, piece in enumerate(self._pieces) if index not in large]
        limit, most = (_TASK_BYTES,) * 2 if self.seed is None else (self._window, self._window // SIDE_BY_SIDE)
        sizes = np.array([min(piece.size, most) for piece in pieces], np.int64)
        strides = min(_STRIDES, -(-sum(piece.size for piece in shared) // limit))
        count = max(1, strides, -(-int(sizes.sum()) // limit))

        order = np.arange(len(pieces))
        if self.seed is not None:
            order = _spread_neighbours(len(pieces), count, np.random.default_rng([self.seed, epoch]))
        ends = columns.offsets_of(sizes[order])
        groups = np.split(order, np.searchsorted(ends[:-1], np.arange(1, count) * ends[-1] / count))
        dealt = [[pieces[index] for index in group] for group in groups]
        for part in range(strides):
            stride = (part + epoch) % strides, strides
            dealt[part * count // strides] += [piece._replace(stride=stride) for piece in shared]
        return dealt

    def _few_large_pieces(self) -> dict[int, Piece]:
        """Returns, by their indices, the pieces that are too large and too few for a shuffle.

        They are row groups or compressed files. Several tasks each read all of them, and keep a part of their rows.
        """
        sizes = list(map(self._size_when_read, self._pieces))
        if sum(sizes) * self._share <= self._window:
            return {}
        large = {
            index: piece._replace(size=size)
            for index, (piece, size) in enumerate(zip(self._pieces, sizes, strict=True))
            if (piece.groups or piece.file.compression) and size > self._window // SIDE_BY_SIDE
        }
        return large if len(large) < _STRIDES else {}

    def _size_when_read(self, piece: Piece) -> int:
        """A compressed file's own size is a guess, and text may be far more repetitive than that."""
        if piece.groups or not piece.file.compression:
            return piece.size
        return round(piece.file.size * self._curves[piece.file.path].growth)

    def _task(self, reader: PieceReader, pieces: list[Piece], epoch: int, number: int, tasks: int) -> Task:
        if self.seed is None:
            task = partial(reader.in_order, pieces)
        else:
            task = partial(reader.shuffled, pieces, self._window, [self.seed, epoch, number])
        own = [self._contents[path] for path in dict.fromkeys(piece.file.path for piece in pieces)]
        # Not every answer of a store shows an edit, so no pass ends before the store has been asked.
        remote = [file for file in self.files if not file.is_local] if number == tasks - 1 else []
        return partial(_while_unchanged, task, own, remote)

    def tasks(self, epoch: int) -> list[Task]:
        """The read tasks of one epoch."""
        dealt = self._dealt(epoch)
        return [self._task(self._reader, pieces, epoch, number, len(dealt)) for number, pieces in enumerate(dealt)]

    def marked_tasks(self, epoch: int, mark: int = 0) -> list[Task]:
        """The tasks from the row with this mark on. Each row that they give has its own."""
        first, skipped = divmod(mark, _TASK_ROWS)
        dealt = self._dealt(epoch)
        tasks = list[Task]()
        expected = np.cumsum([0, *(sum(map(self._expected_rows, pieces)) for pieces in dealt)]).tolist()
        for number, pieces in list(enumerate(dealt))[first:]:
            paths = {piece.file.path for piece in pieces} & self._curves.keys()
            curves = None if self.is_counted else {path: self._curves[path] for path in paths}
            task = self._task(replace(self._reader, curves=curves), pieces, epoch, number, len(dealt))
            task = partial(_with_shares, task, expected[number], expected[-1])
            tasks.append(partial(_marked, task, number, skipped if number == first else 0))
        if mark:  # the rows before it are passed over unseen
            tasks[0] = partial(_if_all_are_unchanged, tasks[0], list(self._contents.values()))
        return tasks

    def marked_tables(self, epoch: int, mark: int) -> Iterator[pa.Table]:
        return (table for task in self.marked_tasks(epoch, mark) for table in task())

    def shard(self, rank: int = 0, world: int = 1) -> BlocksInTurn:
        """The blocks that Ray Data would give this rank."""
        facts = ShardFacts(
            rows=self.rows if self.is_counted else None,
            estimate=self.rows,
            shuffled=self.seed is not None,
            block_rows=self.block_rows,
            signature=self.signature,
            files=self.signature,
            content=self.content,
            can_be_shuffled=self.seed is None,
            has_shares=not self.is_counted,
            rows_at=self.rows_at,
        )
        return BlocksInTurn(
            self.tables, facts, rank, world, self.marked_tables, lambda seed: self.shuffled(seed).marked_tables
        )

    def in_file_order(self) -> Iterator[pa.Table]:
        return self._reader.in_order(self._pieces)

    def rows_at(self, name: str, numbers: Sequence[int]) -> Iterator[pa.Table]:
        """The rows at these places in one of the files. It gives none if they would take long to find."""
        pieces = [piece for piece in self._pieces if piece.file.name == name and self._is_small]
        for table in filter(len, self._reader.in_order(pieces)):
            yield canonical(table.filter(pc.is_in(table[columns.AT], pa.array(numbers))))

    def from_the_start(self) -> Iterator[pa.Table]:
        """Gives the rows in the files' order, for a look at the first few. It reads little more than is taken."""
        for file, pieces in itertools.groupby(self._pieces, lambda piece: piece.file):
            if file.is_columnar:
                yield from self._reader.in_order(list(pieces))
            else:
                characters = head_size(file.size) // 2 if file.is_over_http else TABLE_CHARACTERS
                looking = replace(self._reader, table_characters=characters, ahead=None)
                yield from looking.tables(Piece(file, 0, WHOLE, file.size))

    def tables(self, epoch: int = 0) -> Iterator[pa.Table]:
        """What the tasks give, one after another."""
        for task in self.tasks(epoch):
            yield from task()


def _while_unchanged(task: Task, own: list[FileContent], remote: list[File]) -> Iterator[pa.Table]:
    contents.check_local(own)
    yield from task()
    contents.check_local(own)
    contents.check_remote(remote)


def _if_all_are_unchanged(task: Task, every: list[FileContent]) -> Iterator[pa.Table]:
    contents.check_local(every, distrusts_dates=True)
    contents.check_remote(each.file for each in every)
    yield from task()


def _with_shares(task: Task, before: float, total: float) -> Iterator[pa.Table]:
    """Turns the rows that each row was expected to be into the share of the whole pass that has been read with it."""
    for table in task():
        if len(table) and columns.SHARE in table.column_names:
            so_far = before + np.cumsum(table[columns.SHARE].to_numpy())
            before = so_far[-1]
            table = table.drop_columns(columns.SHARE).append_column(columns.SHARE, pa.array(so_far / total))
        yield table


def _marked(task: Task, number: int, skipped: int) -> Iterator[pa.Table]:
    end = 0
    for table in task():
        start = end
        end = end + len(table)
        if end > skipped:
            marks = number * _TASK_ROWS + np.arange(max(start, skipped), end)
            yield table.slice(len(table) - len(marks)).append_column(columns.MARK, pa.array(marks))


def _spread_neighbours(pieces: int, windows: int, rng: np.random.Generator) -> np.ndarray:
    """A random order of the pieces, each of whose `windows` parts has one of every `windows` neighbours."""
    runs = -(-pieces // windows)
    window_of = rng.permuted(np.tile(np.arange(windows), (runs, 1)), axis=1).ravel()[:pieces]
    return np.argsort(window_of + rng.random(pieces))
