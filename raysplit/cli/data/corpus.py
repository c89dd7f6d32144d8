"""Users' files as blocks of examples, read here or by Ray Data.

A block has one column, each example as JSON, so that files need not agree on Arrow's types. A row with no text is
an empty string: it travels to a worker, which counts it.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raysplit.cli.data.files import File, find_files
from raysplit.cli.data.formats import MAX_ROW_SIZE, NO_ROW, Records, too_big
from raysplit.cli.data.layout import Layout, candidates
from raysplit.core.errors import InputError, missing_column

COLUMN = "example"
BLOCK_ROWS = 256
_SAMPLE_CHARACTERS = 8 << 20
_ROWS_TO_NAME_COLUMNS = 100  # JSON rows may leave keys out
_FILES_CHECKED_EARLY = 64


@dataclass(frozen=True)
class Corpus:
    files: Sequence[File]
    layout: Layout
    rows: int = 0  # counted if the sample reached the end, and otherwise estimated from it
    first: str = ""  # the first example that has text

    @staticmethod
    def open(places: Sequence[str], template: str | None = None, text_column: str | None = None) -> "Corpus":
        """Reads a sample, so that most faults show before a cluster starts."""
        files, layouts = find_files(places), candidates(template, text_column)
        found = [_choose_layout(file, layouts) for file in files[:_FILES_CHECKED_EARLY]]
        layout = next(filter(None, found), layouts[0])
        for file, other in zip(files, found, strict=False):
            if other not in (None, layout):
                _choose_layout(file, [layout])
        rows, first = Corpus(files, layout)._sample()
        if not first:
            cause = f"All {rows} rows have empty text" if rows else "It has no rows"
            raise InputError(f"The data set {', '.join(places)} is empty. {cause}. Check the path and the columns.")
        return Corpus(files, layout, rows, first)

    def _sample(self) -> tuple[int, str]:
        rows = characters = done = 0
        first = ""
        for file in self.files:
            records = self._records(file)
            for example in self._examples(file, records):
                rows, characters, first = rows + 1, characters + len(example) + 16, first or example
                if first and characters > _SAMPLE_CHARACTERS and (share := records.share_read()):
                    return round(rows * sum(each.size for each in self.files) / (done + share * file.size)), first
            done += file.size
        return rows, first

    def _records(self, file: File) -> Records:
        return Records(file, self.layout.fits, numbers_as_text=bool(self.layout.parts))

    def _examples(self, file: File, records: Records) -> Iterator[str]:
        for place, record in records:
            if NO_ROW in record.values():
                continue
            where = f"{file.path}, {place}"
            example = self.layout.example(record, where)
            text = json.dumps(example, ensure_ascii=False, default=str) if example else ""
            if len(text) > MAX_ROW_SIZE:
                raise too_big(where)
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise InputError(
                    f"{where} has half of a \\u surrogate pair, which is no character. Remove it."
                ) from error
            yield text

    def read(self, file: File) -> Iterator[str]:
        _choose_layout(file, [self.layout])
        return self._examples(file, self._records(file))

    def blocks(self, files: Sequence[File] | None = None) -> Iterator[pa.Table]:
        examples = itertools.chain.from_iterable(map(self.read, self.files if files is None else files))
        while block := list(itertools.islice(examples, BLOCK_ROWS)):
            yield pa.table({COLUMN: pa.array(block, pa.large_string())})

    def to_ray(self) -> Any:
        """A data set that gives the same blocks as `blocks()`, in the same order."""
        import ray.data

        def read(batch: dict[str, Any]) -> Iterator[pa.Table]:
            yield from self.blocks([self.files[index] for index in batch["id"]])

        dataset = ray.data.range(len(self.files), override_num_blocks=len(self.files))
        dataset.context.target_max_block_size = 4 << 20  # Ray holds a task's output back until it has this much
        dataset = dataset.map_batches(read, batch_size=None)
        return dataset.repartition(target_num_rows_per_block=BLOCK_ROWS, strict=True)


def _choose_layout(file: File, layouts: Sequence[Layout]) -> Layout | None:
    """None for a file with nothing in it."""
    records = iter(Records(file, lambda names: any(layout.fits(names) for layout in layouts)))
    found: dict[str, None] = {}
    for _, record in itertools.islice(records, _ROWS_TO_NAME_COLUMNS):
        found |= dict.fromkeys(record)
        if NO_ROW in record.values():
            break
    if layout := next((layout for layout in layouts if layout.fits(found)), None):
        return layout
    if not found:
        return None
    wanted = layouts[0].columns if len(layouts) == 1 else ["text"]
    name = next(name for name in wanted if not Layout((name,)).fits(found))
    fix = 'Name the columns with --text, as in --text "{question}\\n{answer}".'
    raise InputError(f"{file.path}: {missing_column(name, list(found), fix)}")
