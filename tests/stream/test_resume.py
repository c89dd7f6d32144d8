"""Stopping and resuming a stream, with ranks as threads."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

import raysplit
from raysplit import Packing
from raysplit.cluster.storage import Folder
from raysplit.record.parts import PartFolder
from tests.helpers.places import SAMPLES
from tests.helpers.threads import deal, documents, outcomes, run
from tests.helpers.values import through_a_file


def leg(rows, world, state, steps, seed=0, **arguments):
    """Up to `steps` steps from `state`, with the rows in a new order. Returns what was yielded and the new state."""
    rows = random.Random(seed).sample(rows, len(rows))

    def body(stream):
        if state is not None:
            stream.load_state_dict(state)
        seen = []
        for count, batch in enumerate(stream, 1):
            if not stream.step.is_filler:
                seen += sum(documents(batch), []) if "packing" in arguments else batch["value"].tolist()
            if count == steps:
                break
        return seen, stream.state_dict()

    results = run(deal(rows, world, [1, 11]), body, **arguments)
    assert len({state["checksum"] for _, state in results}) == 1
    return Counter(value for seen, _ in results for value in seen), through_a_file(results[0][1])


VALUES = [{"id": index, "value": index % 29} for index in range(41)]
DUPLICATES = [{"value": row["value"]} for row in VALUES]
TOKENS = [{"id": f"row {i}", "input_ids": list(range(100 * i + 1, 100 * i + 2 + i * 7 % 23))} for i in range(25)]


def uneven(rows):
    return {"value": np.repeat(rows["value"], rows["value"] % 3)}


CASES = {
    "duplicates": (DUPLICATES, {}, [row["value"] for row in VALUES]),
    "ids": (VALUES, {"id_column": "id", "local_shuffle_buffer_size": 9}, [row["value"] for row in VALUES]),
    "transform": (
        DUPLICATES,
        {"transform": uneven, "local_shuffle_buffer_size": 5, "prefetch_batches": 0},
        [row["value"] for row in VALUES for _ in range(row["value"] % 3)],
    ),
    "packing": (
        TOKENS[:20] + TOKENS[:5],
        {"packing": Packing(16)},
        [t for r in TOKENS[:20] + TOKENS[:5] for t in r["input_ids"]],
    ),
    "packing with ids": (
        TOKENS,
        {"packing": Packing(16), "id_column": "id"},
        [t for r in TOKENS for t in r["input_ids"]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("worlds", [(2, 2, 2), (3, 1, 2)])
def test_a_stop_at_every_step_and_a_second_stop(case, worlds):
    rows, arguments, expected = CASES[case]
    for stop in range(1, 100):
        first, state = leg(rows, worlds[0], None, stop, batch_size=2, **arguments)
        at_last_step = state["finished"]
        second, state = leg(rows, worlds[1], state, 2, seed=1, batch_size=2, **arguments)
        third = Counter()
        if state["epoch"] == 0:
            third, state = leg(rows, worlds[2], state, None, seed=2, batch_size=3, **arguments)
        assert first + second + third == Counter(expected), f"stopped after step {stop}"
        assert (state["epoch"], state["step"]) == (1, 0)
        if at_last_step:
            break
    assert 3 <= stop < 99
    assert leg(rows, 3, state, None, batch_size=2, **arguments)[0] == Counter(expected)


@pytest.mark.parametrize("arguments", [{}, {"balance": "window"}, {"transform": dict}], ids=str)
def test_packs_stay_as_they_were_if_every_row_had_been_read(arguments):
    def packs(seed, state=None):
        def body(stream):
            stream.load_state_dict(state) if state else None
            return [(documents(batch), stream.state_dict()) for batch in stream]

        rows = random.Random(seed).sample(TOKENS, len(TOKENS))
        return list(zip(*run(deal(rows, 2, [3]), body, batch_size=1, packing=Packing(16), **arguments), strict=True))

    unbroken = packs(0)
    resumed = packs(1, unbroken[2][0][1])
    assert [[pack for pack, _ in step] for step in resumed] == [[pack for pack, _ in step] for step in unbroken[3:]]


def test_skipped_rows_are_not_transformed_again():
    transformed = []

    def spy(rows):
        transformed.extend(rows["id"].tolist())
        return rows

    rows = [{"id": index, "value": index} for index in range(200)]
    first, state = leg(rows, 2, None, 12, batch_size=4, transform=spy, prefetch_batches=0)
    leg(rows, 3, state, None, batch_size=4, transform=spy)
    assert len(first) == 96 and sorted(transformed) == list(range(200))


def test_rows_that_never_turn_up_are_reported(caplog):
    first, state = leg(VALUES[:29], 2, None, 3, batch_size=2)
    gone = list(first)[:5]
    rest, _ = leg([row for row in VALUES[:29] if row["value"] not in gone], 2, state, None, batch_size=2)
    assert first + rest == Counter(range(29))
    assert caplog.text.count("5 rows that were trained before the resume never turned up") == 1


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[1, 2, 1], [3]], "repeats an id"), ([[1, 2], [3, 1]], "repeats an id"), ([["a"], ["b", None]], "holds a null")],
)
def test_bad_ids_are_errors(ids, message):
    for error in outcomes([[pa.table({"id": part})] for part in ids], list, id_column="id"):
        assert message in str(error)


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda state: {**state, "data": state["data"][:-9]}, {}, "truncated or damaged"),
        (lambda state: {name: state[name] for name in ("version", "epoch")}, {}, "truncated or damaged"),
        (lambda state: {**state, "step": 1}, {}, "truncated or damaged"),
        (lambda state: {**state, "version": 99}, {}, "format version 99.*Upgrade"),
        (lambda state: {"model": 1}, {}, "not a raysplit"),
        (dict, {"id_column": "id"}, "id_column: None, and now it is 'id'"),
        (dict, {"packing": Packing(32)}, "'max_length': 16.*'max_length': 32"),
        (dict, {"transform": dict}, "transform: False"),
        (dict, {"resumable": False}, "resumable=False"),
    ],
)
def test_state_that_cannot_be_trusted_is_refused(spoil, arguments, message):
    _, state = leg(TOKENS, 1, None, 2, batch_size=1, packing=Packing(16))
    with pytest.raises(ValueError, match=message):
        raysplit.iter_torch_batches([], **{"packing": Packing(16), **arguments}).load_state_dict(spoil(state))


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("case", CASES)
def test_stored_states_resume(case, version):
    sample = torch.load(SAMPLES / f"stream_states_v{version}.pt", weights_only=True)[case]
    rows, arguments, expected = CASES[case]
    rest, _ = leg(rows, 2, sample["state"], None, batch_size=2, **arguments)
    assert sample["state"]["version"] == version
    assert rest and Counter(sample["yielded"]) + rest == Counter(expected)


@pytest.mark.parametrize(("version", "checkpoint"), [(1, "."), (2, "checkpoint")])
def test_stored_parts_of_a_ledger_resume(tmp_path, version, checkpoint):
    """The first 25 rows were trained. Version 2 has its parts uploaded beside the checkpoint, which has their index."""
    run_folder = SAMPLES / f"ledger_v{version}"
    ledger = PartFolder(tmp_path, "_raysplit_ledger")
    assert not ledger.start_from(run_folder / checkpoint, [Folder.at(run_folder)], will_upload=False)
    stream = raysplit.iter_torch_batches([pa.table({"value": list(range(41))[::-1]})], batch_size=5)
    stream._stream.keep_ledger_in(ledger)
    stream.load_state_dict(torch.load(run_folder / "stream.pt", weights_only=True))
    assert sorted(value for batch in stream for value in batch["value"].tolist()) == list(range(25, 41))
