"""Runs that are stopped, edited, told other settings and taken back, drawn at random, and their oracle."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc
from hypothesis import strategies as st

import raysplit
from tests.helpers.records import file_shard
from tests.helpers.tagged import tagged_rows, train_tagged

EDITS = {
    None: lambda tags, _: tags,
    "delete": lambda tags, leg: tags[: 7 * leg] + tags[7 * leg + 1 :],
    "add": lambda tags, leg: [*tags[:5], *range(200 + 10 * leg, 205 + 10 * leg), *tags[5:]],
    "reverse": lambda tags, _: tags[::-1],
}


@dataclass(frozen=True)
class Leg:
    updates: int  # after which it stops
    batch_size: int
    rate: float
    edit: str | None
    is_compact: bool  # the file's spelling
    goes_back: int  # by so many updates
    excludes: bool  # the rows of the last update before it


def check(legs, strategy, seed, has_ids):
    with tempfile.TemporaryDirectory() as folder:
        _check(Path(folder), legs, strategy, seed, has_ids)


def _check(folder, legs, strategy, seed, has_ids):
    path, output = folder / "rows.jsonl", folder / "out"
    tags = list(range(100, 190))
    history = []  # the tags of each update that the model holds
    exclusions = []  # each the updates before it, and its tags
    for number, leg in enumerate(legs):
        tags = EDITS[leg.edit](tags, number)
        rows = [{"id": row["input_ids"][0], **row} for row in tagged_rows(tags)]
        spelling = {"separators": (",", ":"), "sort_keys": True} if leg.is_compact else {}
        path.write_text("".join(json.dumps(row, **spelling) + "\n" for row in rows))

        at = max(1, len(history) - leg.goes_back) if history else 0
        resume = output / f"checkpoint-{at}" if at < len(history) else bool(at)
        exclusions = [each for each in exclusions if each[0] < at]  # a checkpoint holds those that came before it
        exclude = None
        if leg.excludes and history:
            exclude = raysplit.trained_rows(output).filter(pc.field("update") == len(history))
            exclusions.append((at, history[-1]))

        data = raysplit.as_dataset(file_shard(path, seed=seed), exclude=exclude, id_column="id" if has_ids else None)
        settings = {"per_device_train_batch_size": leg.batch_size, "train_sampling_strategy": strategy}
        settings |= {"learning_rate": leg.rate, "lr_scheduler_type": "constant", "length_column_name": "id"}
        stop = at + leg.updates if number < len(legs) - 1 else None
        trained = train_tagged(data, output, resume, stop, save_strategy="steps", save_steps=1, **settings)
        assert min(trained.tags) == at + 1 and set(trained.rates.values()) == {leg.rate}
        history = history[:at] + list(trained.tags.values())

    seen = Counter(tag for update in history for tag in update)
    excluded = {tag for _, own in exclusions for tag in own}
    assert set(seen.values()) == {1} and set(tags) - excluded <= seen.keys()
    assert not any(set(own) & set(update) for at, own in exclusions for update in history[at:])
    assert Counter(raysplit.trained_rows(output)["update"].to_pylist()) == dict(enumerate(map(len, history), 1))


LEGS = st.builds(
    Leg,
    updates=st.integers(1, 4),
    batch_size=st.sampled_from([3, 6]),
    rate=st.sampled_from([1e-3, 1e-4]),
    edit=st.sampled_from(list(EDITS)),
    is_compact=st.booleans(),
    goes_back=st.sampled_from([0, 0, 1, 3]),
    excludes=st.booleans(),
)
CYCLES = {
    "legs": st.lists(LEGS, min_size=3, max_size=4),
    "strategy": st.sampled_from(["sequential", "random", "group_by_length"]),
    "seed": st.sampled_from([None, 1]),
    "has_ids": st.booleans(),
}
