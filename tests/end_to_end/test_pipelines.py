"""Ray Data's own steps after `read_files`, on real Ray, with ranks as threads."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import torch
from ray.data.expressions import col

import raysplit
from raysplit.cluster import compat, pipeline
from raysplit.cluster.shard import checked
from raysplit.cluster.steps import step_of
from raysplit.files.steps import in_parcels
from raysplit.health.logs import warn_once
from raysplit.hf.data.sizes import Size
from tests.helpers import pipelines as own
from tests.helpers.places import SAMPLES
from tests.helpers.records import line_numbers, write_lines
from tests.helpers.threads import run
from tests.helpers.values import through_a_file

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

ROWS = [own.row(n) for n in range(own.ROWS)]
GOOD = [row for row in ROWS if own.is_good(row)]
GLOBAL_BATCH = 12


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("pipelines") / "rows.jsonl", ROWS)


def shuffled(path):
    return raysplit.read_files(path, shuffle=True, seed=0)


def usual(path):
    return shuffled(path).filter(own.is_good).map(own.clean).map_batches(own.tokenise)


def leg(dataset, world=1, state=None, stop=None, **arguments):
    """Each step's rows over all ranks, the lines that name them, the stats and the state."""
    shards = [each["rows"] for each in raysplit.DataConfig().configure({"rows": dataset}, world, None, None)]

    def body(stream):
        if state:
            stream.load_state_dict(state)
        steps, lines = [], []
        for batch in stream:
            steps.append([list(map(int, each)) for each in batch["input_ids"]][: stream.step.size])
            lines += stream.step.rows.to_pylist()
            if len(steps) == stop:
                break
        return steps, lines, stream.stats, stream.state_dict()

    steps, lines, stats, states = zip(
        *run(shards, body, batch_size=GLOBAL_BATCH // world, timeout=120, **arguments), strict=True
    )
    named = [
        (row, line)
        for own_steps, own_lines in zip(steps, lines, strict=True)
        for row, line in zip(sum(own_steps, []), own_lines, strict=True)
    ]
    together = [sorted(sum(step, [])) for step in zip(*steps, strict=True)]
    return together, named, stats[0].total(stats), through_a_file(states[0])


def tokens(steps):
    return Counter(token for step in steps for row in step for token in row)


def wanted(rows):
    return Counter(token for row in rows for token in own.tokens_of(row["text"]))


def test_rays_own_calls_see_real_columns_with_their_values_unchanged(path, tmp_path):
    rows = raysplit.read_files(path)
    assert rows.schema().names == list(ROWS[0]) and repr(rows.take(4)) == repr(ROWS[:4])
    assert rows.filter(own.is_good).count() == rows.filter(expr=col("quality") > 0).count() == len(GOOD)

    def describe(batch):
        calls = batch["call"].to_pylist() if isinstance(batch, pa.Table) else list(batch["call"])
        return {"call": [json.dumps(call) for call in calls]}

    for batch_format in ("numpy", "pandas", "pyarrow"):
        found = rows.limit(6).map_batches(describe, batch_format=batch_format).take_all()
        assert [each["call"] for each in found] == [json.dumps(row["call"]) for row in ROWS[:6]]
    rows.write_parquet(str(tmp_path / "out"))
    assert repr(sorted(raysplit.read_files(tmp_path / "out").take_all(), key=lambda row: row["n"])) == repr(ROWS)
    (tmp_path / "codes.csv").write_text("code,text\n007,a\n")
    assert raysplit.read_files(tmp_path / "codes.csv").take() == [{"code": "007", "text": "a"}]


def test_a_value_that_comes_after_the_sample_is_not_changed_either(tmp_path):
    rows = [{"text": "x" * 4000, "meta": {"a": 1} if n < 400 else {"b": 2.0}} for n in range(700)]
    found = raysplit.read_files(write_lines(tmp_path / "late.jsonl", rows)).take_all()
    assert repr([row["meta"] for row in found]) == repr([row["meta"] for row in rows])


def test_the_updates_are_the_same_on_any_ranks_after_a_look_and_through_a_resume(path):
    steps, named, stats, _ = leg(usual(path))
    assert tokens(steps) == wanted(GOOD) and stats.dropped == len(ROWS) - len(GOOD)
    assert all(line["place"].endswith(f"rows.jsonl, line {row[0]}") for row, line in named)
    in_order = raysplit.iter_torch_batches(shuffled(path), batch_size=50)
    order = [n + 1 for batch in in_order for n in batch["n"].tolist() if n % 3]
    assert [row[0] for row, _ in named] == order
    looked_at = usual(path)
    assert len(looked_at.take(2)) == 2
    first, _, _, state = leg(looked_at, 3, stop=31)
    assert first + leg(usual(path), 2, state)[0] == steps


def test_a_resume_gives_the_functions_little_more_than_the_rest(path, tmp_path):
    def noted():
        return shuffled(path).map(own.noting, fn_args=[tmp_path]).map_batches(own.tokenise)

    def calls():
        return sum(len(each.read_text().splitlines()) for each in tmp_path.iterdir())

    first, _, _, state = leg(noted(), stop=len(ROWS) * 9 // 10 // GLOBAL_BATCH)
    before = calls()
    rest = leg(noted(), 2, state)[0]
    seen = calls() - before
    assert tokens(first + rest) == wanted(ROWS) and seen <= len(ROWS) // 10 + 2 * 256


def test_bad_and_excluded_rows_ids_and_the_forecast(tmp_path):
    lines = [*ROWS[:700], "{broken", *ROWS[700:]]
    path = write_lines(tmp_path / "rows.jsonl", lines)
    rows = raysplit.read_files(path).filter(expr=col("n") >= 600).rename_columns({"n": "id"}).drop_columns(["call"])
    rows = rows.with_column("double", col("quality") * 2)
    with pytest.raises(ValueError, match="line 701 is not valid JSON"):
        list(raysplit.iter_torch_batches(rows))
    exclude = [{"id": 601}, {"place": f"{path}:603"}]
    data = raysplit.as_dataset(rows, id_column="id", max_bad_rows=1)
    assert repr(data.head()) == repr({"id": 600, "text": "row 600", "quality": 0, "amount": 2, "double": 0.0})
    stream = raysplit.iter_torch_batches(rows, batch_size=10, id_column="id", max_bad_rows=1, exclude=exclude)
    assert [n for batch in stream for n in batch["id"].tolist()] == [600, *range(603, len(ROWS))]
    assert line_numbers(stream.bad_rows) == [701] and stream.stats.excluded == 2

    stream = raysplit.iter_torch_batches(shuffled(path).filter(own.is_good), batch_size=10, max_bad_rows=1)
    totals = [10 * (stream.step.index + 1) + stream._stream.forecast([len(lines)], 0)[0] for _ in stream]
    assert totals[30:] == pytest.approx([len(GOOD)] * len(totals[30:]), rel=0.1)


STEPS = {
    "sorts": (lambda rows: rows.map_batches(own.by_length, batch_size=100), wanted(ROWS), False),
    "joins": (lambda rows: rows.map_batches(own.in_pairs, batch_format="pandas"), wanted(ROWS), False),
    "flat_map": (
        lambda rows: rows.flat_map(own.twice),
        Counter(each["input_ids"][0] for row in ROWS for each in own.twice(row)),
        True,
    ),
    "actors": (
        lambda rows: rows.map_batches(
            own.Scaled, fn_constructor_args=[1], batch_size=512, compute=ray.data.ActorPoolStrategy(size=1)
        ),
        Counter(range(1, len(ROWS) + 1)),
        False,
    ),
}


@pytest.mark.parametrize("case", STEPS)
def test_every_row_comes_once_through_a_resume_and_has_its_own_place_or_none(path, case):
    step, expected, is_followed = STEPS[case]
    first, named, _, state = leg(step(shuffled(path)), 2, stop=45)
    rest = leg(step(shuffled(path)), 1, state)[0]
    assert tokens(first + rest) == expected
    assert all(line["place"] == (f"{path}, line {row[0]}" if is_followed else None) for row, line in named)
    if case == "flat_map":
        assert first + rest == leg(step(shuffled(path)))[0]


def test_a_changed_filter_trains_the_rows_that_now_pass(path):
    first, _, _, state = leg(usual(path), stop=40)
    rest = leg(shuffled(path).filter(lambda row: row["quality"] < 2).map_batches(own.tokenise), 1, state)[0]
    assert tokens(first + rest) == wanted(ROWS)


def drawn(folder, names, reader="read_files", seed=0, **for_actors):
    if reader == "read_parquet":
        rows = ray.data.read_parquet(str(folder / "rows.parquet"))
    else:
        shuffle = {"shuffle": seed is not None, "seed": seed}
        rows = raysplit.read_files(folder / ("rows.jsonl" if reader == "read_files" else reader), **shuffle)
    for method, function, size in map(own.CATALOGUE.get, names):
        more = {"batch_size": size, "zero_copy_batch": False} if method == "map_batches" else {}
        more |= {"compute": ray.data.ActorPoolStrategy(size=1), **for_actors} if isinstance(function, type) else {}
        rows = getattr(rows, method)(function, **more)
    return rows


def rows_of(dataset, world=1, state=None, stop=None):
    shards = [each["rows"] for each in raysplit.DataConfig().configure({"rows": dataset}, world, None, None)]

    def body(stream):
        if state:
            stream.load_state_dict(state)
        rows = Counter()
        for batch in stream:
            values = [dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True)]
            rows.update(map(own.plain, values[: stream.step.size]))
            if stream.step.index + 1 == stop:
                break
        return rows, stream.state_dict()

    rows, states = zip(*run(shards, body, batch_size=12 // world, collate_fn=dict, timeout=120), strict=True)
    return sum(rows, Counter()), through_a_file(states[0])


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogue")
    write_lines(folder / "rows.jsonl", own.catalogue_rows(1500))
    pq.write_table(pa.Table.from_pylist(own.catalogue_rows(1500, False)), folder / "rows.parquet")
    return folder


def at_random(number):
    rng = random.Random(number)
    names = rng.choices([name for name in own.CATALOGUE if name != "raise"], k=rng.randint(1, 3))
    draw = names, rng.choice(["read_files", "rows.parquet"]), rng.choice([None, 0])
    return pytest.param(*draw, marks=pytest.mark.soak, id=f"draw {number}")


@pytest.mark.parametrize(
    ("names", "reader", "seed"),
    [
        (["few", "join"], "read_files", 0),
        (["filter", "in place", "join many"], "rows.parquet", None),
        (["few", "counting class", "picture"], "read_files", None),
        (["state", "rare key"], "read_files", 0),
        (["drop", "upper"], "read_parquet", None),
        (["count", "join many"], "read_files", 0),
        *map(at_random, range(60)),
    ],
)
def test_a_stream_gives_the_rows_of_take_all_also_across_a_resume(catalogue, names, reader, seed):
    reference = drawn(catalogue, names, reader, seed, allow_out_of_order_execution=False)
    reference.context.execution_options.preserve_order = True  # some of the steps depend on their rows' order
    expected = Counter(map(own.plain, reference.take_all()))
    if not expected:
        pytest.skip("these steps leave no rows")
    first, state = rows_of(drawn(catalogue, names, reader, seed), 2, stop=max(1, expected.total() // 25))
    assert first + rows_of(drawn(catalogue, names, reader, seed), 1, state)[0] == expected


def test_the_steps_that_raysplit_adds_draw_no_warning_from_ray(catalogue, recwarn):
    rows = drawn(catalogue, ["flat_map", "counting class"])
    recwarn.clear()
    assert list(raysplit.iter_torch_batches(rows, batch_size=100, collate_fn=dict))
    of_ray = [
        each for each in recwarn if each.category.__name__ == "RayDeprecationWarning" or "ray/data" in each.filename
    ]
    assert [str(each.message) for each in of_ray if each.category is not ResourceWarning] == []


@pytest.mark.parametrize(
    ("given", "is_allowed"),
    [({}, False), ({"allow_out_of_order_execution": True}, True), ({"max_concurrency": 2}, None)],
)
def test_an_actor_takes_its_blocks_in_order_unless_the_user_has_said_otherwise(catalogue, given, is_allowed):
    step = step_of(compat.plan_of(drawn(catalogue, ["counting class"], **given)))
    operator = compat.plan_of(in_parcels(ray.data.range(1), [step], {}, 64))
    while not isinstance(operator.fn, type):
        [operator] = operator.input_dependencies
    assert operator.ray_remote_args.get("allow_out_of_order_execution") is is_allowed


def test_what_ray_would_lose_or_draw_again_is_refused(catalogue):
    with pytest.raises(Exception, match="ZeroDivisionError: row 301"):
        list(raysplit.iter_torch_batches(drawn(catalogue, ["raise"])))
    forgiving = drawn(catalogue, ["raise"])
    forgiving.context.max_errored_blocks = -1
    with pytest.raises(ValueError, match="one row that fails takes its whole block"):
        list(raysplit.iter_torch_batches(forgiving))
    path = catalogue / "rows.parquet"
    for limited in (
        lambda: raysplit.read_files(path, shuffle=True).limit(100),
        lambda: ray.data.from_items(own.catalogue_rows(200, False)).random_shuffle().limit(100),
    ):
        stream = raysplit.iter_torch_batches(limited(), batch_size=10)
        next(iter(stream))
        resumed = raysplit.iter_torch_batches(limited(), batch_size=10)
        resumed.load_state_dict(stream.state_dict())
        with pytest.raises(ValueError, match="depend on their order.*no seed"):
            list(resumed)


def test_a_shuffle_that_was_not_asked_for_comes_after_a_step_that_sees_neighbours(catalogue):
    def shuffled_rows(names):
        stream = raysplit.iter_torch_batches(drawn(catalogue, names, seed=None), batch_size=100)
        stream._stream.shuffle(0)
        return [text for batch in stream for text in batch["text"]]

    passages = [row["text"] for row in drawn(catalogue, ["join"], seed=None).take_all()]
    found = shuffled_rows(["join"])
    assert found != passages and sorted(found) == sorted(passages)


def test_a_second_stream_on_a_shard_gets_the_order_of_the_first(path):
    (shard,) = shuffled(path).streaming_split(1)

    def two_epochs():
        stream = raysplit.iter_torch_batches(shard, batch_size=500)
        return [[n for batch in stream for n in batch["n"].tolist()] for _ in range(2)]

    first = two_epochs()
    assert first[0] != first[1] and two_epochs() == first


def test_a_key_that_few_rows_have_is_none_in_every_block(catalogue):
    rows = raysplit.read_files(catalogue / "rows.jsonl").filter(lambda row: row["rare"] != "?")
    rows = rows.select_columns(["n", "rare"]).map(lambda row: {"rare": row["rare"] or "-"})
    found = [each for batch in raysplit.iter_torch_batches(rows) for each in batch["rare"]]
    assert found == ["-", "-", "*", *["-"] * 1497]


def test_pictures_come_in_small_blocks_and_two_classes_are_told_apart(catalogue):
    def load(row):
        return {"picture": np.zeros((224, 224, 3), np.uint8)}

    facts = pipeline.get_ready(checked(raysplit.read_files(catalogue / "rows.parquet").map(load)), 60)
    assert 2 << 20 < facts.block_rows * 224 * 224 * 3 <= 8 << 20
    two = checked(drawn(catalogue, ["state", "counting class", "counting class"]))
    pipeline.get_ready(two, 60)
    classes = [each.fn for each in pipeline._steps(compat.plan_of(two)) if isinstance(getattr(each, "fn", None), type)]
    assert len({each.__qualname__ for each in classes}) == 3


def test_a_chat_is_still_one_after_rays_numpy_format_and_a_mix_gets_its_rows(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    pq.write_table(pa.Table.from_pylist([{"n": n, "messages": chat} for n in range(2000)]), tmp_path / "rows.parquet")
    for read in (ray.data.read_parquet, raysplit.read_files):
        rows = read(str(tmp_path / "rows.parquet")).map_batches(lambda batch: batch)
        assert repr(raysplit.as_dataset(rows).head()["messages"]) == repr(chat)

    class Same:
        def __call__(self, batch):
            return batch

    rows = ray.data.read_parquet(str(tmp_path / "rows.parquet"))
    pool = {"compute": ray.data.ActorPoolStrategy(size=1)}
    parts = {
        "a": rows.filter(own.is_rare),
        "b": rows.filter(own.is_rare).map_batches(Same, **pool),
        "c": rows.filter(expr=col("n") < 9),
    }
    shards = raysplit.DataConfig(repeatable=True).configure(parts, 1, None, None)[0]
    stream = raysplit.iter_torch_batches(raysplit.mix(shards, weights=dict.fromkeys(parts, 1)))
    size = Size(stream._stream, footers=True)
    assert size.by_source[:2] == [200, 200] and size.rows


def test_a_seeded_sample_is_the_same_in_any_order(path):
    def sample(rows):
        return {
            n for batch in raysplit.iter_torch_batches(rows.random_sample(0.2, seed=1)) for n in batch["n"].tolist()
        }

    found = sample(shuffled(path))
    assert found == sample(raysplit.read_files(path)) and len(found) == pytest.approx(0.2 * len(ROWS), rel=0.2)


def test_other_pipelines_train_each_row_once_and_say_what_they_give_up(path, tmp_path, caplog):
    warn_once.cache_clear()
    assert tokens(leg(usual(path).random_shuffle(seed=0))[0]) == wanted(GOOD)
    assert caplog.text.count("because of Ray Data's RandomShuffle") == 1 and "shuffle=True, seed=0" in caplog.text
    pq.write_table(pa.table({"n": range(4000), "quality": [0, 1, 1, 1] * 1000}), tmp_path / "rows.parquet")
    rows = ray.data.read_parquet(str(tmp_path / "rows.parquet"))
    assert pipeline.rows_by_footers(checked(rows.map(own.is_good)), 60) == (4000, True)
    assert pipeline.rows_by_footers(checked(rows.filter(own.is_good).map_batches(lambda batch: batch)), 60) == (
        3000,
        False,
    )
    with pytest.raises(ValueError, match="test rows would be trained on"):
        raysplit.as_dataset(shuffled(path).streaming_train_test_split(0.1, seed=0)[0])


def test_a_map_batches_that_drops_rows_is_not_fused_into_unequal_blocks():
    def thinned(batch):
        return {"input_ids": batch["id"][batch["id"] % 7 > 0][:, None]}

    rows = ray.data.range(1200, override_num_blocks=3).map_batches(thinned, batch_size=256)
    shards = [each["rows"] for each in raysplit.DataConfig(repeatable=True).configure({"rows": rows}, 2, None, None)]
    results = run(shards, lambda stream: (len(list(stream)), stream.repeatable), batch_size=64, timeout=120)
    assert results == [(9, True)] * 2


def test_a_state_whose_keys_are_those_of_the_steps_rows_still_resumes(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"text": row["text"]} for row in ROWS]), path := tmp_path / "rows.parquet")
    sample = torch.load(SAMPLES / "parquet_steps_state_v3.pt")
    rest = leg(shuffled(path).map_batches(own.tokenise), 2, sample["state"], stop=9)
    last = leg(shuffled(path).map_batches(own.tokenise), 1, rest[3])
    assert Counter(sample["yielded"]) + tokens(rest[0] + last[0]) == wanted(ROWS)


def test_data_sets_are_told_apart_by_what_they_are_read_from_and_by_their_steps(catalogue, path):
    makers = [
        lambda: ray.data.from_items([{"n": 1}]),
        lambda: ray.data.from_items([{"n": 2}]),
        lambda: ray.data.range(5),
        lambda: ray.data.range(6),
        lambda: ray.data.read_parquet(str(catalogue / "rows.parquet")),
        lambda: ray.data.read_parquet(str(catalogue / "rows.parquet")).filter(own.is_rare),
        lambda: raysplit.read_files(path, shuffle=True),
    ]
    first, second = ([pipeline.get_ready(checked(make()), 60) for make in makers] for _ in range(2))
    hashes = [(each.content, each.functions) for each in first]
    assert hashes == [(each.content, each.functions) for each in second]
    assert all(content for content, _ in hashes) and len(set(hashes)) == len(makers)
