"""Columns of tensors: each row's bytes, beside a short text that gives its dtype and shape.

One Arrow type serves every rank, shape and dtype. So blocks always join, and choosing rows copies whole buffers.
Nested fixed-size lists would do neither, and pyarrow's `take` reads the wrong memory in a slice of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns

TYPE = pa.struct([("__raysplit_bytes", pa.large_binary()), ("__raysplit_layout", pa.large_string())])


class TensorForm(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    as_lists: bool = False  # as a Python value the row is nested lists, and not an array

    def text(self) -> str:
        return " ".join(["lists" if self.as_lists else "array", self.dtype.str, *map(str, self.shape)])

    @staticmethod
    def read(text: str) -> "TensorForm":
        form, dtype, *shape = text.split()
        return TensorForm(np.dtype(dtype), tuple(map(int, shape)), form == "lists")


def can_hold(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufcmMSU"


def from_dense(rows: np.ndarray, as_lists: bool = False) -> pa.Array:
    """A row for each index of the first axis. It shares their memory where it can."""
    rows = _native(rows)
    size = rows[0].nbytes if rows.ndim > 1 and len(rows) else rows.itemsize
    layout = pa.scalar(TensorForm(rows.dtype, rows.shape[1:], as_lists).text(), pa.large_string())
    return _build(rows.reshape(-1), np.arange(len(rows) + 1) * size, pa.repeat(layout, len(rows)))


def from_rows(rows: Sequence[np.ndarray | None], as_lists: bool = False) -> pa.Array:
    arrays = [_native(row) for row in rows if row is not None]
    data = np.concatenate([np.empty(0, np.uint8), *(each.reshape(-1).view(np.uint8) for each in arrays)])
    layouts = pa.array([TensorForm(each.dtype, each.shape, as_lists).text() for each in arrays], pa.large_string())
    built = _build(data, columns.offsets_of([each.nbytes for each in arrays]), layouts)
    return columns.spread(built, np.array([row is not None for row in rows], bool))


def _native(array: np.ndarray) -> np.ndarray:
    return np.require(array, array.dtype.newbyteorder("="), "C")


def _build(data: np.ndarray, offsets: np.ndarray, layouts: pa.Array) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data.view(np.uint8))]
    rows = pa.Array.from_buffers(pa.large_binary(), len(layouts), buffers)
    return pa.StructArray.from_arrays([rows, layouts], fields=list(TYPE))


def bytes_of(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All rows' bytes with no copy, and where each row starts in them."""
    rows = array.field(0)
    _, offsets, data = rows.buffers()
    edges = np.frombuffer(offsets, np.int64, len(rows) + 1, rows.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def layouts_of(array: pa.Array) -> list[TensorForm]:
    """The distinct layouts of the rows that are not null."""
    return [TensorForm.read(text) for text in pc.unique(array.flatten()[1]).drop_null().to_pylist()]


def to_dense(array: pa.Array) -> np.ndarray | None:
    """One read-only array, if all rows have one layout."""
    if array.null_count or len(layouts := layouts_of(array)) != 1:
        return None
    return bytes_of(array)[0].view(layouts[0].dtype).reshape(len(array), *layouts[0].shape)


def to_rows(array: pa.Array, python: bool = False) -> list[Any]:
    """A writable array for each row. With `python`, rows that were given as nested lists are lists again."""
    data, edges = bytes_of(array)
    rows: list[Any] = []
    for text, start, stop in zip(array.flatten()[1].to_pylist(), edges.tolist(), edges[1:].tolist(), strict=False):
        if text is None:
            rows.append(None)
            continue
        layout = TensorForm.read(text)
        row = data[start:stop].view(layout.dtype).reshape(layout.shape)
        rows.append(row.tolist() if python and layout.as_lists else row.copy())
    return rows


def to_lists(array: pa.Array, nested: bool = False) -> pa.Array:
    """Each row's values as one flat Arrow list, or as lists `nested` by its shape. All rows must have one rank."""
    present = array.drop_null()
    layouts = layouts_of(present)
    if not layouts:
        return pa.nulls(len(array), pa.large_list(pa.null()))
    data, edges = bytes_of(present)
    if len({layout.dtype for layout in layouts}) == 1:
        values = data.view(layouts[0].dtype)
        edges = edges // layouts[0].dtype.itemsize
    else:
        rows = to_rows(present)
        values = np.concatenate(rows, axis=None)
        edges = columns.offsets_of([row.size for row in rows])
    if values.dtype.kind in "biufmM":
        lists = pa.array(values)
    else:
        lists = pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, pa.py_buffer(values)])
    if nested and layouts[0].shape:
        shapes = np.array([TensorForm.read(text).shape for text in present.field(1).to_pylist()], np.int64)
        for axis in reversed(range(1, shapes.shape[1])):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            lists = pa.LargeListArray.from_arrays(columns.offsets_of(lengths), lists)
        edges = columns.offsets_of(shapes[:, 0])
    return columns.spread(pa.LargeListArray.from_arrays(edges, lists), columns.present_in(array))


def _are_vectors(layouts: list[TensorForm]) -> bool:
    """Of types that one Arrow list can hold without rounding."""
    return all(len(each.shape) == 1 for each in layouts) and len({each.dtype.kind for each in layouts}) <= 1


def number_lists(column: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    """The column as plain lists if each row is a list or a vector of numbers, otherwise None."""
    array = columns.whole(column)
    if array.type == TYPE and _are_vectors(layouts_of(array)):
        array = to_lists(array)
    return array if columns.is_list(array.type) and columns.is_number(array.type.value_type) else None
