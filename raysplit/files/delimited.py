"""CSV and TSV: finding the separator and the header, and reading the rows under it."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raysplit.errors import InputError
from raysplit.files.find import File
from raysplit.files.limits import MAX_ROW_SIZE, SAMPLE_SIZE, too_big
from raysplit.health.logs import logger

_MOST_TITLE_LINES = 50
_SAMPLE_LINES = 200

IsHeader = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Dialect:
    """What the user has said of the files. What is None is worked out for each."""

    separator: str | None = None
    quoting: bool | None = None
    header_line: int | None = None
    has_columns: IsHeader | None = None  # whether these cells name the columns that are wanted
    column_names: Sequence[str] | None = field(default=None, repr=False)  # where no line does

    @staticmethod
    def of_flags(flag: Callable[[str], Any]) -> "Dialect":
        """On a command line a tab is typed as two characters."""
        separator = "\t" if flag("separator") == "\\t" else flag("separator")
        return Dialect(separator, flag("quoting"), flag("header_line"), column_names=flag("column_names"))

    def applied_to(self, files: Sequence[File]) -> list[File]:
        """With a separator, a text file is a table."""
        return [replace(each, is_table=True) if self.separator and each.format == "text" else each for each in files]

    def warn_if_unused(self, files: Sequence[File]) -> None:
        given = [
            name for name in ("separator", "quoting", "header_line", "column_names") if getattr(self, name) is not None
        ]
        if given and not any(each.format == "CSV" for each in files):
            logger.warning("%s has no effect on %s, which is not read as a table.", " and ".join(given), files[0].name)

    def __post_init__(self) -> None:
        if self.separator is not None and (not isinstance(self.separator, str) or len(self.separator) != 1):
            raise InputError(f'separator must be one character, such as "," or "\\t", not {self.separator!r}.')
        if not isinstance(self.quoting, bool | None):
            raise InputError(f"quoting must be true or false, not {self.quoting!r}.")
        if self.header_line is not None and (type(self.header_line) is not int or self.header_line < 1):
            raise InputError(f"header_line must be a whole number of at least 1, not {self.header_line!r}.")
        if (names := self.column_names) is None:
            return
        if not isinstance(names, list | tuple) or not names or len({*map(str, names)} & {*names}) != len(names):
            raise InputError(f"column_names must be a list of different names, not {names!r}.")
        if self.header_line is not None:
            raise InputError("column_names is for files with no header, and header_line names one. Give one of them.")


class ParsedLine(NamedTuple):
    above: int  # lines before it
    separator: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def spaced(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


class Misfit(NamedTuple):
    """A row whose cells do not fit the header."""

    reason: str
    cells: list[str]


class Header(NamedTuple):
    """A table's columns, and how its rows are written."""

    names: list[str]
    lines: int  # from the top of the file to the header's last
    separator: str
    quoting: bool
    spaced: bool  # a space follows each separator, and is no part of the cell


def names_for_blanks(header: Sequence[str]) -> dict[int, str]:
    """Returns names for a header's blank cells, by index. The last one has the empty text for its name."""
    blank = [index for index, name in enumerate(header) if not name]
    return {index: f"column_{index + 1}" for index in blank[:-1]}


def read_header(name: str, lines: Iterator[str], tabs_first: bool, dialect: Dialect) -> tuple[Header | None, Any]:
    """Returns the header, or None for a file with nothing in it, and the lines that follow."""
    csv.field_size_limit(MAX_ROW_SIZE)
    skipped = sum(1 for _ in itertools.islice(lines, (dialect.header_line or 1) - 1))
    top, is_all = _top(lines)
    if not any(map(str.strip, top)):
        return None, iter(())
    separators = dialect.separator or ("\t,;" if tabs_first else ",;\t")
    found = (_first_row if dialect.column_names else _find_header)(name, top, separators, dialect)
    quoting = _uses_quotes(top[found.above :], found, is_all) if dialect.quoting is None else dialect.quoting
    rest = itertools.chain(top[found.above :], lines)
    above = skipped + found.above
    if dialect.column_names:
        return Header(list(dialect.column_names), above, found.separator, quoting, found.spaced), rest
    reader = _reader(rest, found.separator, quoting, skipinitialspace=found.spaced, strict=True)
    with _naming_quotes(name, lambda: above + 1):
        names = next(reader)
    for column, count in Counter(names).items():
        if count > 1 and _is_needed(column, names, dialect):
            raise InputError(f"{name} has two columns named {column!r}. Rename one.")
    return Header(names, above + reader.line_num, found.separator, quoting, found.spaced), rest


def _is_needed(column: str, names: list[str], dialect: Dialect) -> bool:
    """Where nobody has said which columns are wanted, any that has a name is."""
    if dialect.has_columns is None:
        return bool(column)
    others = [other for other in names if other != column]
    return dialect.has_columns(names) and not dialect.has_columns(others)


def _top(lines: Iterator[str]) -> tuple[list[str], bool]:
    """Returns the first lines, and whether they are all."""
    top = []
    size = 0
    for line in lines:
        top.append(line)
        size += len(line)
        if len(top) == _SAMPLE_LINES or (size > SAMPLE_SIZE and len(top) > 2):
            return top, False
    return top, True


def read_rows(
    name: str, lines: Iterator[str], header: Header, above: int, dialect: Dialect
) -> Iterator[tuple[int, dict[str, str] | Misfit]]:
    """Gives each row of these lines with the number of its first line. So many lines are `above` them."""
    number = above + 1
    size = 0
    names = header.names
    unnamed = names_for_blanks(names)

    def within_the_limit() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_SIZE + 2:
                raise too_big(f"{name}, line {number}")
            yield line

    csv.field_size_limit(MAX_ROW_SIZE)
    reader = _reader(within_the_limit(), header.separator, header.quoting, skipinitialspace=header.spaced, strict=True)
    with _naming_quotes(name, lambda: number):
        while True:
            number = above + reader.line_num + 1
            size = 0
            if (cells := next(reader, None)) is None:
                return
            if not cells or (len(cells) == 1 and cells[0].isspace()):  # a blank line
                continue
            if any(map(str.strip, names[len(cells) :])) or any(cells[len(names) :]):
                reason = (
                    f"has {len(cells)} cells, and the header has {len(names)}. Put double quotes round cells that "
                    f"hold {header.separator!r} or a line break, or name another --separator."
                )
                yield number, Misfit(reason, cells)
                continue
            if dialect.quoting is None and _is_several_rows(cells, header.separator):
                raise InputError(
                    f"{name}, line {number} opens a quote that ends on a later line, and each of those lines could be "
                    "a row by itself. Pass --quoting false if quotes are plain text here, or else --quoting true."
                )
            more = {name: cells[index] for index, name in unnamed.items() if any(cells[index : index + 1])}
            yield number, dict(zip(names, cells, strict=False)) | more


@contextlib.contextmanager
def _naming_quotes(name: str, line: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        number = line()
        if "field limit" in str(error):
            raise too_big(f"{name}, line {number}") from error
        raise InputError(
            f"{name}, line {number} has a quote that is not closed or not doubled ({error}). Put double quotes round "
            'the cell and write "" for each one inside it, or pass --quoting false if quotes are plain text here.'
        ) from error


def _reader(lines: Any, separator: str, quoting: bool, **settings: Any) -> Any:
    return csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE, **settings)


def _uses_quotes(top: list[str], header: ParsedLine, is_all: bool) -> bool:
    """Most TSV has no quoting. It shows where quotes cannot be read as such, and every line is a row without them."""
    is_each_line_a_row = all(line.count("\t") == len(header.cells) - 1 for line in top if line.strip())
    if header.separator != "\t" or not is_each_line_a_row:
        return True
    try:
        list(_reader(top, "\t", quoting=True, strict=True))
    except csv.Error as error:
        return "end of data" in str(error) and not is_all
    return True


def _is_several_rows(cells: list[str], separator: str) -> bool:
    if separator != "\t" or len(cells) == 1:
        return False
    text = "\t".join(cells)
    if "\n" not in text:
        return False
    return all(line.count("\t") == len(cells) - 1 for line in text.split("\n") if line.strip("\r"))


def _first_row(name: str, top: list[str], separators: str, dialect: Dialect) -> ParsedLine:
    """Of a table with no header."""
    wanted = len(dialect.column_names or ())
    tables = [list(itertools.islice(_parsed(top, each, dialect.quoting is not False), 2)) for each in separators]
    fitting = [
        table for table in tables if table and len(table[0].cells) >= wanted and not any(table[0].cells[wanted:])
    ]
    if not fitting:
        cells = max((len(table[0].cells) for table in tables if table), default=0)
        raise InputError(
            f"column_names has {wanted} names, and the first row of {name} has {cells} cells. Give each one."
        )
    first, *below = fitting[0]
    if first.filled == 1 and any(line.filled > 1 for line in below):
        raise InputError(f"{name}, line {first.above + 1} may be a title. Remove it, or if it is a row, move it down.")
    return first


def _find_header(name: str, top: list[str], separators: str, dialect: Dialect) -> ParsedLine:
    """The first line that names the wanted columns. Failing that, the first that starts a table."""
    tables = [list(_parsed(top, separator, dialect.quoting is not False)) for separator in separators]
    wanted = dialect.has_columns or (lambda cells: "text" in cells)
    named = []
    starts = []
    for table in tables:
        for index, line in enumerate(table[: 1 if dialect.header_line else _MOST_TITLE_LINES + 1]):
            below = table[index + 1 : index + 2]
            if any(_is_row_above(each, line, below) for each in table[:index]):
                continue
            if wanted([*line.cells, *names_for_blanks(line.cells).values()]):
                named.append(line)
            if line.filled > 1 and all(len(each.cells) == len(line.cells) for each in below):
                starts.append(line)
    ranked = sorted(named or starts or tables[0][:1], key=lambda line: (line.above, -line.filled))
    # A title can be the name of a column, and then the header is the line under it, with more names.
    under = next((line.above for line in tables[0] if line.above > ranked[0].above), None)
    wider = [line for line in ranked if line.above == under and line.filled > ranked[0].filled == 1 and line in starts]
    header = (wider or ranked)[0]
    if not named and not dialect.has_columns and any(map(str.strip, top[: header.above])):
        logger.warning("%s: line %d is taken for the header. If it is not, set header_line.", name, header.above + 1)
    return header


def _parsed(top: list[str], separator: str, quoting: bool) -> Iterator[ParsedLine]:
    reader = _reader(top, separator, quoting)
    above = 0
    for cells in reader:
        if (line := ParsedLine(above, separator, cells)).filled:
            yield line
        above = reader.line_num


def _is_row_above(upper: ParsedLine, line: ParsedLine, below: list[ParsedLine]) -> bool:
    """Whether `upper` is a whole row of the table that `line` is in. Then `line` is not its header."""
    if len(upper.cells) != len(line.cells) or upper.filled < min(2, line.filled):
        return False
    is_prose = upper.spaced and not line.spaced
    stands_apart = line.above > upper.above + 1 and all(each.above == line.above + 1 for each in below)
    return not is_prose and (not stands_apart or any(cell.strip().isdigit() for cell in line.cells))
