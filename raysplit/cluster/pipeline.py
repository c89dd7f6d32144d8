"""What a Ray data set's plan says of its rows, and making that plan ready for a stream.

These functions run where the data set does: for a split, that is in Ray's actor.
"""

import inspect
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raysplit.cluster import compat, identity
from raysplit.cluster.digest import digest_of
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.steps import RayStep, is_random_sample, is_random_split, step_of
from raysplit.errors import InputError

WINDOWS_AT_ONCE = 4  # read tasks that shuffle. Each takes a few times its window in memory
# Keys in a data set's context.
_FACTS = "raysplit_facts"  # it has them once it is ready
_WHOLE_ROWS = "raysplit_whole_rows"  # the ids of the sources that are to give their rows as a stream takes them
_MARK = "raysplit_mark"  # of the row that its next read starts from
_SEED = "raysplit_seed"  # that its next read shuffles the files by

_ROW_WISE = {"MapRows", "MapBatches", "Filter", "FlatMap", "Project", "Download", "StreamingRepartition"}
_REORDERING = {"RandomizeBlocks", "RandomShuffle", "Repartition", "StreamingRepartition", "ShuffleBatches"}
# The steps that give their rows in one order on any cluster, if Ray is told to preserve it.
_STEADY = {
    *("Read", "ReadFiles", "ListFiles", "InputData", "FromItems", "FromBlocks", "FromNumpy", "FromArrow", "FromPandas"),
    *("Limit", "Zip", *_ROW_WISE),
}
_OF_FILES = ("Parquet", "JSON", "CSV", "Text")  # in the names of Ray's readers that `read_files` can stand in for
_TRIED_ROWS = 1000  # of Parquet files, to see how many rows the steps make of them
_getting_ready = threading.Lock()  # all ranks ask at once


class SourceFacts(NamedTuple):
    """What `read_files` knows of its rows, and Ray's plan has no place for."""

    id: str
    rows: int
    is_counted: bool  # and not estimated
    is_shuffled: bool
    is_seeded: bool
    signature: str | None
    content: str | None  # the same for any shuffle
    rows_at: Any  # reads rows back by their places
    # See `files/steps.py`. The first takes the size of its blocks, and may lower it. The second runs steps on those.
    rows_in_a_parcel: Callable[[Sequence[RayStep], int], int]
    in_parcels: Callable[[Any, Sequence[RayStep], int], Any]


def get_ready(shard: Any, timeout: float) -> ShardFacts:
    """Makes the data set behind a shard ready for a stream, the first time, and returns its facts."""
    is_split = compat.is_split(shard)
    return compat.where_it_runs(shard, lambda dataset, _: _ready(dataset, is_split), timeout)


def _ready(dataset: Any, is_split: bool) -> ShardFacts:
    context = dataset.context
    with _getting_ready:
        if context.get_config(_FACTS) is None:
            context.set_config(_FACTS, _rewrite(dataset, is_split))
            compat.set_reads(context, 0)  # a look at the rows on the driver has counted as a read
    facts = context.get_config(_FACTS)
    own = _own_facts(_steps(compat.plan_of(dataset))[-1])
    rows_at = own.rows_at if own and not facts.other_step else None
    return replace(facts, reads=compat.reads_so_far(context), rows_at=rows_at)


def _rewrite(dataset: Any, is_split: bool) -> ShardFacts:
    whole = compat.plan_of(dataset)
    top = whole.input_dependencies[0] if is_split else whole
    if any(is_random_split(each) and _shuffles(each) for each in _steps(top)):
        raise InputError(
            "streaming_train_test_split draws by a row's position, which a shuffle changes in every epoch. So test "
            'rows would be trained on. Give it split_type="hash" and a hash_column.'
        )
    if dataset.context.max_errored_blocks:
        raise InputError(
            "With max_errored_blocks, one row that fails takes its whole block with it, and none is counted. Set it to "
            "0, and catch the error in your function: flat_map may return no row. For rows that cannot be read, there "
            "is max_bad_rows."
        )
    content = identity.content_of([each for each in _steps(top) if not each.input_dependencies])
    functions = identity.functions_of([each for each in _steps(top) if each.input_dependencies])
    if steps := _followed_steps(top):
        facts, top = _in_parcels(dataset, top, steps)
    else:
        facts = _facts_of(dataset.name, top)
        dataset.context.set_config(_WHOLE_ROWS, _unseen_sources(top))
    # The stream evens out the steps, so the split need not drop rows.
    compat.set_plan(dataset, replace(whole, input_dependencies=[top], equal=False) if is_split else top)
    return replace(facts, content=content, functions=functions)


def _followed_steps(top: Any) -> list[RayStep]:
    """Returns the steps after `read_files`, in their order, if rows can be followed through them all."""
    *later, source = _steps(top)
    if _own_facts(source) is None:
        return []
    steps = [step_of(each) for each in reversed(later[:-1])]
    return [each for each in steps if each] if all(steps) else []


def _in_parcels(dataset: Any, top: Any, steps: list[RayStep]) -> tuple[ShardFacts, Any]:
    """Returns the facts, and the top of a plan in which raysplit runs the steps."""
    *_, cut, source = _steps(top)
    own = _own_facts(source)
    assert own is not None
    digest = digest_of(steps)  # before any of them has run here
    block_rows = own.rows_in_a_parcel(steps, cut.target_num_rows_per_block)
    cut = replace(cut, target_num_rows_per_block=block_rows)
    has_state = any(step.is_a_class for step in steps)
    facts = replace(
        _facts_of(dataset.name, cut),
        followed_steps=digest,
        keeps_the_count=all(step.keeps_the_count for step in steps),
        has_fixed_blocks=any(step.kind == "map_batches" for step in steps),
        is_seeded=own.is_seeded and not any(step.is_unseeded for step in steps),
        signature=None if has_state else own.signature,  # a class must see the trained rows again
        can_be_shuffled=_can_be_shuffled(top),
        files=own.signature and f"{own.signature} {[step.batch_size for step in steps if step.batch_size]}",
        is_tied=has_state,
    )
    dataset.context.set_config(_WHOLE_ROWS, [own.id])
    return facts, compat.plan_of(own.in_parcels(compat.with_plan(dataset, cut), steps, block_rows))


def _unseen_sources(operator: Any) -> list[str]:
    """Returns the ids of the `read_files` sources whose values no step looks at."""
    if own := _own_facts(operator):
        return [own.id]
    if type(operator).__name__ not in ("Limit", "Union", "Mix", *_REORDERING) or getattr(operator, "keys", None):
        return []
    return [found for each in operator.input_dependencies for found in _unseen_sources(each)]


def _facts_of(name: str | None, top: Any) -> ShardFacts:
    rows = top.infer_metadata().num_rows
    estimate = None
    if rows is None and (own := _own_facts(_counted_below(top))):
        rows = own.rows if own.is_counted else None
        estimate = None if own.is_counted else own.rows
    *cuts, source = _steps(top)
    files = _own_facts(source) if all(map(_block_rows, cuts)) else None
    own_sources = list(filter(None, map(_own_facts, _steps(top))))
    depends_on_the_order = any(type(each).__name__ == "Limit" or _sees_other_rows(each) for each in _steps(top))
    is_drawn = any(map(_draws_rows_by_chance, _steps(top)))
    unsteady_steps = tuple(dict.fromkeys(filter(None, map(_unsteady_name, _steps(top)))))
    signatures = [each.signature or "" for each in own_sources]
    return ShardFacts(
        files=secrets.token_hex(8) if is_drawn else " ".join(signatures) if signatures and all(signatures) else None,
        is_tied=is_drawn or (depends_on_the_order and bool(own_sources)),
        name=name,
        rows=rows,
        estimate=estimate,
        shuffled=_shuffles(top),
        metadata=_metadata(top),
        block_rows=_block_rows(top),
        unsteady_steps=unsteady_steps,
        is_seeded=all(each.is_seeded for each in own_sources),
        signature=files.signature if files else None,
        can_be_shuffled=_can_be_shuffled(top),
        has_shares=estimate is not None and not unsteady_steps,
        other_step=None if files else _other_step(top),
    )


def _sees_other_rows(operator: Any) -> bool:
    """Whether what the user's step makes of a row may depend on those before it, or beside it."""
    function = getattr(operator, "fn", None)
    is_users = not (is_random_sample(operator) or function is _unchanged)
    return inspect.isclass(function) or (type(operator).__name__ == "MapBatches" and is_users)


def _draws_rows_by_chance(operator: Any) -> bool:
    if is_random_sample(operator):
        return _has_no_seed(operator.fn_args[0])
    return type(operator).__name__ == "Limit" and any(map(_shuffles_with_no_seed, _steps(operator)))


def _shuffles_with_no_seed(operator: Any) -> bool:
    if shuffle := compat.shuffle_of_files(operator):
        return getattr(shuffle, "seed", None) is None
    is_a_shuffle = type(operator).__name__ in ("RandomShuffle", "RandomizeBlocks")
    return is_a_shuffle and _has_no_seed(getattr(operator, "seed_config", getattr(operator, "seed", None)))


def _has_no_seed(seeding: Any) -> bool:
    """Ray keeps a seed as a number, or inside its settings."""
    return getattr(seeding, "seed", seeding) is None


def _other_step(top: Any) -> str | None:
    """Returns None for rows that come from no files, where `read_files` would be of no use."""
    steps = _steps(top)
    if any(map(_own_facts, steps)):
        others = [each for each in steps if each.input_dependencies and not step_of(each)]
        worst = next((each for each in others if not _block_rows(each)), others[0])
        return type(worst).__name__ if type(worst).__name__ not in _ROW_WISE else worst.name
    readers = (each.name for each in steps if each.name.startswith("Read"))
    return next((name for name in readers if any(kind in name for kind in _OF_FILES)), None)


def needs_equal_blocks(dataset: Any) -> bool:
    """Whether the data set must be cut into equal blocks, for its rows to have positions."""
    top = compat.plan_of(dataset)
    if _followed_steps(top):
        return False
    return not _block_rows(top) or type(top.input_dependencies[0]).__name__ == "MapBatches"


def in_equal_blocks(dataset: Any, rows: int) -> Any:
    if type(compat.plan_of(dataset)).__name__ == "MapBatches":
        # Ray would fuse the two steps, and a function that drops rows would then leave the blocks unequal.
        dataset = dataset.map_batches(_unchanged, batch_format="pyarrow", udf_modifying_row_count=False)
    return dataset.repartition(target_num_rows_per_block=rows, strict=True)


def _unchanged(block: Any) -> Any:
    return block


def known_size(dataset: Any) -> tuple[int | None, int | None]:
    """Returns the rows and the bytes of the data set's first source, where its metadata has them."""
    first = next(each for each in _steps(compat.plan_of(dataset)) if not each.input_dependencies)
    return first.infer_metadata().num_rows, first.infer_metadata().size_bytes


class NextRead(NamedTuple):
    """What a `read_files` source is asked for."""

    reads: int = 0  # so far
    mark: int = 0  # of the row to start from
    seed: int | None = None  # to shuffle by, in place of its own
    whole_rows: bool = False  # as a stream takes them, and not in columns


def next_read(context: Any, source_id: str) -> NextRead:
    whole_rows = source_id in context.get_config(_WHOLE_ROWS, ())
    return NextRead(compat.reads_so_far(context), context.get_config(_MARK, 0), context.get_config(_SEED), whole_rows)


def prepare_read(shard: Any, reads: int, block_rows: int | None, mark: int, seed: int | None, timeout: float) -> None:
    """Makes the next read shuffle as after so many `reads`, in such blocks, from `mark` on. No rank may be reading.

    With a `seed`, the files of `read_files` are shuffled as if it had been given that.
    """

    def change(dataset: Any, executor: Any) -> None:
        import ray.data

        if executor is not None:
            executor.shutdown(force=True)  # the read before counts itself as it ends
        compat.set_reads(dataset.context, reads)
        dataset.context.set_config(_MARK, mark)
        dataset.context.set_config(_SEED, seed)
        steps = _steps(compat.plan_of(dataset))
        if seed is not None:
            object.__setattr__(steps[-1], "compute", ray.data.TaskPoolStrategy(size=WINDOWS_AT_ONCE))
        if block_rows:  # never below a map_batches, whose batches would change
            cuts = list(filter(_block_rows, steps))
            is_followed = dataset.context.get_config(_FACTS).followed_steps  # a later cut then counts parcels
            object.__setattr__(cuts[-1 if is_followed else 0], "target_num_rows_per_block", block_rows)

    compat.where_it_runs(shard, change, timeout)


def forget_preparations(shard: Any, timeout: float) -> None:
    """Makes later reads start from the first row, and in the data set's own order."""

    def forget(dataset: Any, _: Any) -> None:
        dataset.context.set_config(_MARK, 0)
        dataset.context.set_config(_SEED, None)

    if compat.is_ray_running():
        compat.where_it_runs(shard, forget, timeout)


def rows_by_footers(shard: Any, timeout: float) -> tuple[int, bool] | None:
    """Returns the rows of a data set that Ray reads from Parquet, and whether they are counted. It takes seconds."""
    is_split = compat.is_split(shard)
    return compat.where_it_runs(shard, lambda dataset, _: _by_footers(dataset, is_split), timeout)


def _by_footers(dataset: Any, is_split: bool) -> tuple[int, bool] | None:
    whole = compat.plan_of(dataset)
    below = _counted_below(whole.input_dependencies[0] if is_split else whole)
    changing = []  # from the top down
    while type(below).__name__ in _ROW_WISE:
        changing.append(below)
        below = below.input_dependencies[0]
    read = _counted_below(below)
    if read.name not in ("ReadParquet", "ReadFilesParquetV2"):
        return None
    files = compat.own_copy(compat.with_plan(dataset, read))
    rows = files.count()  # from the footers
    if not changing:
        return rows, True
    # A trial of a class would wait for the resources that the read itself holds. So it is taken to keep the count.
    changing = [each for each in changing if type(each.compute).__name__ != "ActorPoolStrategy"]
    trial = compat.plan_of(files.limit(_TRIED_ROWS).materialize())
    for operator in reversed(changing):
        trial = replace(operator, input_dependencies=[trial])
    try:
        made = compat.with_plan(files, trial).count()
    except Exception:  # a later step needs what a class would have made. Any other error comes again in the read
        made = 0
    return (round(rows * made / min(rows, _TRIED_ROWS)) or rows), False


def _steps(operator: Any) -> list[Any]:
    """Returns the operator and all below it."""
    return [operator, *(step for each in operator.input_dependencies for step in _steps(each))]


def _own_facts(operator: Any) -> SourceFacts | None:
    return getattr(getattr(operator, "datasource", None), "raysplit_facts", None)


def _block_rows(operator: Any) -> int | None:
    is_strict = type(operator).__name__ == "StreamingRepartition" and operator.strict
    return operator.target_num_rows_per_block if is_strict else None


def _unsteady_name(operator: Any) -> str | None:
    kind = type(operator).__name__
    if shuffle := compat.shuffle_of_files(operator):
        return "shuffle of files with no seed" if getattr(shuffle, "seed", None) is None else None
    if is_random_sample(operator) or is_random_split(operator):
        return operator.fn.__name__
    return None if kind in _STEADY or (kind == "Repartition" and not operator.shuffle) else kind


def _can_be_shuffled(top: Any) -> bool:
    *later, source = _steps(top)
    own = _own_facts(source)
    are_row_wise = all(type(each).__name__ in _ROW_WISE and not is_random_split(each) for each in later)
    return own is not None and not own.is_shuffled and are_row_wise and not any(map(_sees_other_rows, later))


def _metadata(operator: Any) -> dict[bytes, bytes]:
    if type(operator).__name__ == "ReadFiles" or not operator.input_dependencies:
        return getattr(operator.infer_schema(), "metadata", None) or {}
    return {key: value for each in operator.input_dependencies for key, value in _metadata(each).items()}


def _shuffles(operator: Any) -> bool:
    own = _own_facts(operator)
    return (
        type(operator).__name__ in ("RandomShuffle", "RandomizeBlocks", "ShuffleBatches")
        or getattr(operator, "shuffle", None) is True
        or compat.shuffle_of_files(operator) is not None
        or bool(own and own.is_shuffled)
        or any(map(_shuffles, operator.input_dependencies))
    )


def _counted_below(operator: Any) -> Any:
    """Returns the lowest step that has as many rows as this one."""
    while type(operator).__name__ in ("Sort", *_REORDERING) or not getattr(operator, "can_modify_num_rows", True):
        operator = operator.input_dependencies[0]
    return operator
