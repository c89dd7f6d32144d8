"""Pipelines drawn at random, through envelopes and a stream with no Ray, against the same functions in plain Python.

`tests/end_to_end/test_pipelines.py` draws from the same catalogue, and compares with Ray itself.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import raysplit
from raysplit.cluster.digest import digest_of
from raysplit.cluster.shard import BlocksInTurn
from raysplit.cluster.steps import RayStep
from raysplit.files import following, parcels, steps
from tests.helpers import pipelines as own
from tests.helpers.records import file_shard, write_lines
from tests.helpers.threads import run
from tests.helpers.values import through_a_file

pytestmark = pytest.mark.slow

NAMES = st.lists(
    st.sampled_from([name for name in own.CATALOGUE if name not in ("raise", "join many")]), min_size=1, max_size=3
)


def steps_of(names):
    return [
        RayStep(kind, name, function, {}, batch_size=size, batch_format="numpy")
        for name in names
        for kind, function, size in [own.CATALOGUE[name]]
    ]


@dataclass(frozen=True)
class ThroughSteps(BlocksInTurn):
    """Every rank runs the steps on all blocks, as one actor would, and keeps those of its turn."""

    steps: tuple = ()

    def _dealt(self, tables, block_rows):
        functions = [each.function() if each.is_a_class else each.function for each in self.steps]
        for turn, block in enumerate(BlocksInTurn(None, self.facts)._dealt(tables, block_rows)):
            parcel = parcels.sealed(block)
            for step, function in zip(self.steps, functions, strict=True):
                parcel = steps.run(steps.Task(step, {}), function, parcel)
            if turn % self.world == self.rank:
                yield parcel


def shards(path, found, world, seed):
    files = file_shard(path, 0, 1, seed=seed)
    has_state = any(each.is_a_class for each in found)
    facts = replace(
        files.facts, followed_steps=digest_of(found), files=files.facts.signature, is_tied=has_state, block_rows=64
    )
    facts = replace(facts, signature=None if has_state else facts.signature, rows_at=None)
    return [ThroughSteps(files.tables, facts, rank, world, files.marked, steps=tuple(found)) for rank in range(world)]


def in_plain_python(path, found, seed):
    stream = raysplit.iter_torch_batches(file_shard(path, 0, 1, seed=seed), batch_size=64)
    blocks = [[{"n": n, "text": f"t{n}"} for n in batch["n"].tolist()] for batch in stream]
    if len(blocks) > 1:  # the stream evens out its last two batches
        rest = blocks.pop(-2) + blocks.pop()
        blocks += [rest[:64], rest[64:]]
    for step in found:
        function = step.function() if step.is_a_class else step.function
        blocks = [made_of(step, function, block) for block in blocks]
    return Counter(own.plain(row) for block in blocks for row in block)


def made_of(step, function, rows):
    if step.kind != "map_batches":
        by_kind = {
            "filter": lambda row: [row] * bool(function(row)),
            "map": lambda row: [function(row)],
            "flat_map": function,
        }
        return [made for row in rows for made in by_kind[step.kind](row)]
    size = step.batch_size or len(rows) or 1
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    results = [function({name: np.array([row[name] for row in batch]) for name in ("n", "text")}) for batch in batches]
    return [{"n": n, "text": text} for each in results for n, text in zip(each["n"], each["text"], strict=True)]


def leg(path, found, world=1, state=None, stop=None, seed=0):
    """The rows, each with its place, and the state."""

    def body(stream):
        if state:
            stream.load_state_dict(state)
        rows = []
        for batch in stream:
            values = [dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True)]
            rows += zip(map(own.plain, values), stream.step.rows["place"].to_pylist(), strict=False)
            if stream.step.index + 1 == stop:
                break
        return rows, stream.state_dict()

    rows, states = zip(
        *run(shards(path, found, world, seed), body, batch_size=12 // world, collate_fn=dict), strict=True
    )
    return sum(rows, []), through_a_file(states[0])


def counted(*legs):
    return Counter(row for rows in legs for row, _ in rows)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for count in (400, 410):
        write_lines(folder / f"{count}.jsonl", own.catalogue_rows(count, has_a_rare_key=False))
    pq.write_table(pa.Table.from_pylist(own.catalogue_rows(400, has_a_rare_key=False)), folder / "400.parquet")
    return folder


@given(
    NAMES,
    st.sampled_from(["400.jsonl", "400.parquet"]),
    st.sampled_from([None, 0]),
    st.integers(1, 20),
    st.integers(1, 2),
)
def test_the_rows_are_those_of_the_functions_also_across_a_resume_and_no_place_is_wrong(
    folder, names, name, seed, stop, world
):
    found, path = steps_of(names), folder / name
    wanted = in_plain_python(path, found, seed)
    if not wanted:
        return
    first, state = leg(path, found, world, stop=stop, seed=seed)
    rest = [] if state["epoch"] else leg(path, found, 3 - world, state, seed=seed)[0]
    assert counted(first, rest) == wanted
    for (_, text, _), place in first + rest:
        assert place is None or int(place.split()[-1]) - 1 in map(int, re.findall(r"[tT](\d+)", text))
        assert place is None or "+" not in text


@given(NAMES, st.sampled_from(["appended", "another seed"]), st.integers(1, 8))
def test_after_a_change_each_row_is_trained_once_or_the_resume_is_refused(folder, names, change, stop):
    found = steps_of(names)
    path, seed = (folder / "410.jsonl", 0) if change == "appended" else (folder / "400.jsonl", 1)
    wanted = in_plain_python(path, found, seed)
    if not (wanted and in_plain_python(folder / "400.jsonl", found, 0)):
        return
    first, state = leg(folder / "400.jsonl", found, stop=stop)
    try:
        rest, _ = leg(path, found, state=state, seed=seed)
    except Exception as error:
        assert "depend on their order" in str(error)
        assert set(names) & {"join", "join a block", "sort", "count", "state", "counting class"}
    else:
        assert state["finished"] or state["epoch"] or counted(first, rest) == wanted


def kept_by(pattern):
    compiled = re.compile(pattern)
    return [RayStep("filter", "filter", lambda row: bool(compiled.search(row["text"])), {})]


@pytest.mark.parametrize("seed", [None, 0])
def test_a_changed_filter_gets_the_rows_that_the_one_before_took_out(folder, seed, caplog):
    path = folder / "400.jsonl"
    first, state = leg(path, kept_by("[01]$"), 2, stop=4, seed=seed)
    second, state = leg(path, kept_by("[0-7]$"), 1, state, stop=9, seed=seed)
    third, state = leg(path, kept_by("[0-7]$"), 2, state, stop=11, seed=seed)
    rest, _ = leg(path, kept_by("t"), 1, state, seed=seed)
    assert sorted(n for (n, _, _), _ in first + second + third + rest) == list(range(400))
    assert "never turned up" not in caplog.text


def test_steps_that_only_seem_changed_lose_nothing_and_raise_no_alarm(folder, caplog):
    path, same = folder / "400.jsonl", kept_by("[0-3]$")
    first, state = leg(path, kept_by("[0123]$"), stop=6)
    assert first + leg(path, same, state=state)[0] == leg(path, same)[0]
    assert "cannot be repeated" not in caplog.text and "changed" not in caplog.text


def test_the_hash_of_a_step_sees_the_values_and_the_helpers_that_it_uses():
    def digest(function):
        return digest_of([RayStep("filter", "filter", function, {})])

    def using(value):
        return lambda row: [each for each in row if each == value]

    values = [1, 2, re.compile("a"), re.compile("b"), np.arange(3), np.arange(4), own.is_kept, own.is_rare, own]
    assert len({digest(using(each)) for each in values}) == len(values)
    assert digest(using(re.compile("a"))) == digest(using(re.compile("a")))


@given(st.integers(2, 70), st.integers(2, 64), st.randoms())
def test_rows_that_a_sort_has_moved_never_get_a_place_however_few(count, size, random):
    lengths = sorted(random.choices(range(1, 6), k=count))
    one, other = random.sample(range(count), 2)
    lengths[one], lengths[other] = lengths[other], lengths[one]
    rows = pa.table({"text": ["x" * length for length in lengths]})

    def sorting(batch):
        return pa.table({"length": sorted(map(len, batch["text"].to_pylist()))})

    calls = [
        following.Called(batch, sorting(batch))
        for start in range(0, count, size)
        for batch in [rows.slice(start, size)]
    ]
    found = following.rows_behind(calls, sorting, following.gives_the_same_backwards)
    made = [length for each in calls for length in each.made["length"].to_pylist()]
    assert found is None or [lengths[row] for row in found] == made


@pytest.mark.parametrize(("keeps_ids", "most_rows", "most_calls"), [(True, 400, 25), (False, 660, 46)])
def test_a_function_is_tried_on_half_its_rows_unless_it_passes_on_an_id(folder, keeps_ids, most_rows, most_calls):
    sizes = []

    def noting(batch):
        sizes.append(len(batch["n"]))
        return {**own.upper(batch), "n": batch["n"]} if keeps_ids else own.upper(batch)

    found = [RayStep("map_batches", "noting", noting, {}, batch_size=16, batch_format="numpy")]
    rows, _ = leg(folder / "400.jsonl", found)
    assert all(place for _, place in rows) and max(sizes) == 16
    assert sum(sizes) <= most_rows and len(sizes) <= most_calls


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_hives_folders_give_columns_and_are_no_part_of_a_rows_key(tmp_path, extension):
    def write(folder, text):
        folder.mkdir(parents=True)
        path = folder / f"rows.{extension}"
        pq.write_table(pa.table({"text": [text]}), path) if extension == "parquet" else write_lines(
            path, [{"text": text}]
        )

    write(tmp_path / "hive/topic=sea%20fish/year=2020", "cod")
    write(tmp_path / "hive/topic=birds/year=2021", "tern")
    write(tmp_path / "plain", "cod")
    found = {}
    for name in ("hive", "plain"):
        stream = raysplit.iter_torch_batches(file_shard(tmp_path / name, 0, 1), batch_size=1)
        found[name] = [(batch, stream.step.rows["key"][0]) for batch in stream]
    birds, fish = found["hive"]
    assert birds[0] == {"text": ["tern"], "topic": ["birds"], "year": ["2021"]} and fish[0]["topic"] == ["sea fish"]
    assert fish[1] == found["plain"][0][1]
    assert raysplit.as_dataset(file_shard(tmp_path / "hive", 0, 1)).head() == {
        "text": "tern",
        "topic": "birds",
        "year": "2021",
    }


@pytest.mark.parametrize(("count", "size"), [(2, 2), (4, 4), (8, 2), (64, 16), (300, 300)])
def test_rows_of_a_batch_that_was_reversed_get_no_place(count, size):
    def reversing(batch):
        return pa.table({"twice": [2 * n for n in batch["n"].to_pylist()[::-1]]})

    batches = [pa.table({"n": range(start, start + size)}) for start in range(0, count, size)]
    calls = [following.Called(each, reversing(each)) for each in batches]
    assert following.rows_behind(calls, reversing, following.gives_the_same_backwards) is None


RARE = st.dictionaries(st.integers(1, 7), st.sampled_from(["drop", "split", "join"]), max_size=4)


@given(st.integers(8, 200), st.integers(2, 100), st.booleans(), RARE)
@example(60, 60, False, {2: "drop", 5: "split"})
@example(60, 60, True, {3: "drop", 4: "join"})
@example(60, 60, True, {4: "drop", 5: "join"})
def test_a_rare_drop_split_or_join_never_gives_a_result_another_rows_place(count, size, keeps_ids, kinds):
    def cutting(batch):
        made = []
        for n in batch["n"].to_pylist():
            if kinds.get(n) == "join" and made:
                made[-1]["of"].append(n)
            else:
                made += [{"of": [n], "part": part} for part in range({"drop": 0, "split": 2}.get(kinds.get(n), 1))]
        return pa.Table.from_pylist([{**row, "n": row["of"][0]} if keeps_ids else row for row in made])

    batches = [pa.table({"n": range(start, min(count, start + size))}) for start in range(0, count, size)]
    calls = [following.Called(each, cutting(each)) for each in batches]
    found = following.rows_behind(calls, cutting, following.gives_the_same_apart)
    if found is None:
        assert kinds
    else:
        assert [[row] for row in found] == [row["of"] for each in calls for row in each.made.to_pylist()]


def test_a_function_that_drops_rows_and_must_be_left_with_one_keeps_their_places():
    def dropping(batch):
        return pa.table({"n": np.stack([n for n in batch["n"].to_pylist() if n % 10 != 4])})

    rows = pa.table({"n": range(100)})
    found = following.rows_behind([following.Called(rows, dropping(rows))], dropping, following.gives_the_same_apart)
    assert found.tolist() == dropping(rows)["n"].to_pylist()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_drop_and_a_split_that_cancel_out_do_not_mislead_a_resume_with_another_seed(folder, seed):
    path = folder / "400.jsonl"
    order = [n for (n, _, _), _ in leg(path, kept_by("t"))[0]]
    counts = {order[4]: 0, order[18]: 2}

    def cutting(batch):
        made = [n + 1000 * (part + 1) for n in batch["n"].tolist() for part in range(counts.get(n, 1))]
        return {"n": made, "text": ["cut"] * len(made)}

    found = [RayStep("map_batches", "cutting", cutting, {}, batch_size=64, batch_format="numpy")]
    first, state = leg(path, found, stop=1)
    assert counted(first, leg(path, found, state=state)[0]) == in_plain_python(path, found, 0)
    with pytest.raises(Exception, match="depend on their order"):
        leg(path, found, state=state, seed=seed)
