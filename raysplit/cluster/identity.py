"""Hashes that tell one Ray data set from another, so that a run takes no other run's checkpoint for its own."""

from collections.abc import Sequence
from typing import Any

from raysplit.cluster.digest import digest_of_value

_FIRST_ROWS = 64
_OF_A_STEP = ("fn", "fn_args", "fn_kwargs", "fn_constructor_args", "predicate_expr", "exprs", "limit")


def content_of(sources: Sequence[Any]) -> str | None:
    """Takes the operators that a plan starts from. Returns None if one of them cannot be told from others."""
    try:
        described = list(map(_described, sources))
    except Exception:  # a fault of the source's own comes again in the read
        return None
    return digest_of_value(described) if all(described) else None


def _described(source: Any) -> Any:
    import ray
    from ray.data.block import BlockAccessor

    if own := getattr(getattr(source, "datasource", None), "raysplit_facts", None):
        return own.content
    known = source.infer_metadata()
    if bundles := getattr(source, "input_data", None):
        first = BlockAccessor.for_block(ray.get(bundles[0].block_refs[0]))
        rows = BlockAccessor.for_block(first.slice(0, min(_FIRST_ROWS, first.num_rows()), False)).to_arrow()
        return known.num_rows, known.size_bytes, repr(rows.to_pylist())
    files = known.input_files or getattr(source, "paths", None)
    return (sorted(files or ()), known.num_rows, known.size_bytes) if files or source.name == "ReadRange" else None


def functions_of(steps: Sequence[Any]) -> str:
    """Takes a plan's other operators. Those that only cut or shuffle rows do not count."""
    described = [[getattr(step, name, None) for name in _OF_A_STEP] for step in steps]
    return digest_of_value([each for each in described if any(part is not None for part in each)])
