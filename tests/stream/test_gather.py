import pyarrow as pa
import pytest
import torch

import raysplit
from tests.helpers.threads import run


@pytest.mark.parametrize("rows", [1, 7, 13, 24])
def test_gather_gives_every_row_once_whatever_the_last_batches_hold(rows):
    def body(stream):
        found = []
        for batch in stream:
            ids = batch["id"]
            found.append(stream.gather({"ids": ids, "more": (ids[:, None].repeat(1, 2).bfloat16(), ids.sum())}))
        return found

    shards = [[pa.table({"id": range(rows)})], [], []]
    for found in run(shards, body, batch_size=4):
        ids = torch.cat([each["ids"] for each in found])
        assert sorted(ids.tolist()) == list(range(rows))
        assert torch.equal(torch.cat([each["more"][0] for each in found]), ids[:, None].repeat(1, 2).bfloat16())
        assert sum(each["more"][1].sum() for each in found) == ids.sum()


def test_gather_says_what_it_cannot_join():
    stream = raysplit.iter_torch_batches([pa.table({"id": [1]})])
    with pytest.raises(ValueError, match="Call it in the loop"):
        stream.gather(torch.ones(1))
    for _ in stream:
        with pytest.raises(ValueError, match="not a str"):
            stream.gather(["text"])

    def ragged(stream):
        return [stream.gather(torch.ones(1, int(batch["id"][0]))) for batch in stream]

    with pytest.raises(ValueError, match="Pad them to one shape"):
        run([[pa.table({"id": [1]})], [pa.table({"id": [2]})]], ragged, batch_size=1)


def with_accelerate(rows):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    batches = raysplit.iter_torch_batches(
        [pa.table({"id": range(rows)})] * (accelerator.process_index == 0), batch_size=4
    )
    found, own = [], []
    for batch in batches:
        ids, doubled = accelerator.gather_for_metrics((batch["id"], 2 * batch["id"]))
        assert torch.equal(2 * ids, doubled) and len(accelerator.gather(torch.tensor(1.0))) == 2
        found += ids.tolist()
        own += batch["id"].tolist() * 2
    if rows > 1:
        with pytest.raises(ValueError, match=r"batches.gather\(values\)"):
            accelerator.gather(torch.tensor(own))
    return sorted(found)


@pytest.mark.cluster
@pytest.mark.parametrize("rows", [15, 1])
def test_accelerates_gather_takes_uneven_batches_and_fillers_or_names_the_fix(kept_ranks, rows):
    assert kept_ranks(with_accelerate, rows, world=2) == [list(range(rows))] * 2
