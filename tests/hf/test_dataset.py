"""`as_dataset` against `datasets` in memory: encoded columns, batched calls, and what is refused."""

import io
import shutil
import wave
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch.distributed as dist
from PIL import Image

import raysplit
from tests.helpers.collating import collated
from tests.helpers.records import file_shard, write_lines
from tests.helpers.trainers import causal
from tests.helpers.values import picture


def streamed(dataset):
    return raysplit.as_dataset([dataset.with_format("arrow")[:]])


def photo(row):
    return Image.fromarray(picture(row, (3 + row, 4, 3), "uint8"))


def pixels(rows):
    def shown(value):
        if isinstance(value, Image.Image):
            return value.mode, value.size, value.tobytes()
        return list(map(shown, value)) if isinstance(value, list) else value

    return [{name: shown(value) for name, value in row.items()} for row in rows]


ENCODED = datasets.Dataset.from_list(
    [
        {"image": photo(n), "images": [photo(n)] * (n % 3), "call": {"n": 2} if n % 2 else {"x": 0.5}, "calls": [[n]]}
        for n in range(5)
    ],
    datasets.Features(
        image=datasets.Image(),
        images=datasets.List(datasets.Image()),
        call=datasets.Json(),
        calls=datasets.List(datasets.Json()),
    ),
)
CALLS = {
    "none": lambda data: data,
    "a map that makes pictures": lambda data: data.map(lambda row: {"small": row["image"].resize((2, 2))}),
    "a map that reads": lambda data: data.map(lambda row: {"size": list(row["image"].size), "keys": list(row["call"])}),
    "a filter and a new name": lambda data: data.filter(lambda row: row["images"]).rename_column("image", "photo"),
    "cast_column": lambda data: data.cast_column("image", datasets.Image(mode="L")),
    "cast_column to bytes": lambda data: data.cast_column("image", datasets.Image(decode=False)),
    "cast_column after a map": lambda data: data.map(lambda row: {"n": 1}).cast_column("image", datasets.Image("L")),
}


@pytest.mark.parametrize("case", CALLS)
def test_pictures_and_json_reach_the_collator_as_they_do_in_memory(tmp_path, case):
    assert pixels(collated(CALLS[case](streamed(ENCODED)), tmp_path)) == pixels(CALLS[case](ENCODED))


def test_cast_column_turns_paths_into_pictures_and_names_into_classes(tmp_path):
    photo(1).save(tmp_path / "a.png")
    rows = datasets.Dataset.from_dict({"image": [str(tmp_path / "a.png")], "label": ["dog"]})
    got, wanted = (
        each.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
        for each in (streamed(rows), rows)
    )
    assert pixels(collated(got, tmp_path)) == pixels(wanted)


def test_a_picture_that_cannot_be_decoded_names_its_column(tmp_path):
    data = raysplit.as_dataset([pa.table({"scan": [b"no picture"]})]).cast_column("scan", datasets.Image())
    with pytest.raises(raysplit.RaysplitError, match="column 'scan' cannot be decoded"):
        collated(data, tmp_path)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs FFmpeg")
@pytest.mark.parametrize("mapped", [False, True])
def test_audio_reaches_the_collator_as_it_does_in_memory(tmp_path, mapped):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((np.sin(np.arange(900) / 9) * 9000).astype(np.int16).tobytes())
    rows = datasets.Dataset.from_dict({"audio": [file.getvalue()]}).cast_column("audio", datasets.Audio())
    got, wanted = (each.cast_column("audio", datasets.Audio(sampling_rate=16000)) for each in (streamed(rows), rows))
    (row,) = collated(got.map(lambda row: {"rate": row["audio"]["sampling_rate"]}) if mapped else got, tmp_path)
    assert row["audio"]["sampling_rate"] == row.get("rate", 16000) == 16000
    assert np.array_equal(row["audio"]["array"], wanted[0]["audio"]["array"])


def group_texts(batch):
    tokens = sum(batch["input_ids"], [])
    blocks = [tokens[start : start + 256] for start in range(0, len(tokens) - 255, 256)]
    return {"input_ids": blocks, "seen": [len(batch["input_ids"])] * len(blocks)}


def grouped(data):
    return data.filter(lambda row: row["input_ids"][0] % 7).map(group_texts, False, None, True, 1000)


SHORT_ROWS = datasets.Dataset.from_dict({"input_ids": [[3 * n, 3 * n + 1, 3 * n + 2] for n in range(2900)]})


def test_a_batched_map_gets_the_rows_that_it_asks_for_also_after_a_filter(tmp_path):
    got = collated(grouped(streamed(SHORT_ROWS)), tmp_path)
    assert got == list(grouped(SHORT_ROWS.to_iterable_dataset())) and {row["seen"] for row in got} == {1000, 485}


def test_what_an_opaque_map_made_and_waits_for_a_batched_one_is_in_the_checkpoint(tmp_path):
    def doubled(data):
        made = data.map(lambda rows: {"input_ids": rows["input_ids"] * 2}, batched=True, batch_size=37)
        return made.map(dict, batched=True, batch_size=31)

    rows, saving = SHORT_ROWS.take(150), {"per_device_train_batch_size": 50, "save_strategy": "steps", "save_steps": 1}
    first = collated(doubled(streamed(rows)), tmp_path, **saving)
    for step in (1, 3):
        rest = collated(doubled(streamed(rows)), tmp_path, tmp_path / f"checkpoint-{step}")
        assert Counter(map(str, first[: 50 * step] + rest)) == Counter(map(str, list(rows) * 2))
    with pytest.raises(raysplit.RaysplitError, match="waiting for a batched map"):
        collated(streamed(rows).map(dict), tmp_path, tmp_path / "checkpoint-1")


@pytest.mark.parametrize(("dropped", "split"), [(151, 170), (170, 151), (160, 161)])
def test_a_drop_and_a_split_that_first_cancel_out_in_a_later_batch_lose_no_row_at_a_resume(tmp_path, dropped, split):
    def cut(rows):
        pieces = {3 * dropped: [], 3 * split: [[1], [2]]}
        return {"input_ids": [piece for row in rows["input_ids"] for piece in pieces.get(row[0], [row])]}

    rows = SHORT_ROWS.take(600)
    wanted = rows.map(cut, batched=True, batch_size=150)
    data = streamed(rows).map(cut, batched=True, batch_size=150)
    first = collated(data, tmp_path, save_strategy="steps", save_steps=1, per_device_train_batch_size=161)
    rest = collated(data, tmp_path, tmp_path / "checkpoint-1", per_device_train_batch_size=161)
    assert Counter(map(str, first[:161] + rest)) == Counter(map(str, wanted))


def test_a_data_set_in_memory_and_interleaving_are_told_what_to_do():
    with pytest.raises(raysplit.RaysplitError, match=r"datasets.Dataset is not a shard.*from_huggingface"):
        raysplit.as_dataset(SHORT_ROWS)
    for join in (datasets.interleave_datasets, datasets.concatenate_datasets):
        with pytest.raises(raysplit.RaysplitError, match="cannot join streams"):
            join([streamed(SHORT_ROWS), streamed(SHORT_ROWS)])


def test_as_dataset_under_torchrun_before_the_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(raysplit.RaysplitError, match="before the process group existed"):
        streamed(SHORT_ROWS)


def with_data_from_before_the_group(kit):
    trainer, group = causal(kit), dist.group.WORLD
    dist.GroupMember.WORLD = None
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WORLD_SIZE")
        trainer.train_dataset = streamed(SHORT_ROWS)
    dist.GroupMember.WORLD = group
    trainer.train()


@pytest.mark.cluster
def test_so_is_one_whose_launcher_sets_no_variables(ranks, kit):
    assert "before the process group existed" in ranks.error(with_data_from_before_the_group, kit, world=2)


def padded_to_the_batch(rows):
    longest = max(image.height for image in rows["image"])
    return {"below": [longest - image.height for image in rows["image"]]}


@pytest.mark.parametrize("keywords", [{}, {"columns": ["image"], "output_all_columns": True}])
def test_with_transform_and_set_transform_get_each_batch_as_they_do_in_memory(tmp_path, keywords):
    held, changed = ENCODED.with_transform(padded_to_the_batch, **keywords), streamed(ENCODED)
    wanted = held.__getitems__([0, 1, 2]) + held.__getitems__([3, 4])
    changed.set_transform(padded_to_the_batch, **keywords)
    for data in (changed, streamed(ENCODED).with_transform(padded_to_the_batch, **keywords)):
        assert pixels(collated(data, tmp_path, per_device_train_batch_size=3)) == pixels(wanted)


def test_features_are_those_of_the_source_as_the_calls_leave_them():
    tags = datasets.List(datasets.ClassLabel(names=["O", "PLACE"]))
    rows = datasets.Dataset.from_dict({"tags": [[0, 1]], "n": [1]}).cast_column("tags", tags)
    for change in (
        lambda data: data,
        lambda data: data.filter(bool).shuffle().rename_column("tags", "labels").remove_columns("n"),
        lambda data: data.cast_column("n", datasets.ClassLabel(names=["a", "b"])),
    ):
        assert change(streamed(rows)).features == change(rows).features
    assert streamed(rows).map(dict).features is raysplit.as_dataset([pa.table({"n": [1]})]).features is None


def test_a_changed_filter_trains_the_rows_that_now_pass_and_the_same_one_still_seeks(tmp_path, caplog):
    path = write_lines(tmp_path / "rows.jsonl", [{"n": n} for n in range(3000)])
    saving = {"per_device_train_batch_size": 100, "save_strategy": "steps", "save_steps": 4}

    def trained(below, folder, resume=None, **keywords):
        data = raysplit.as_dataset(file_shard(path, 0, 1), **keywords).filter(lambda row: row["n"] % 10 < below)
        return [row["n"] for row in collated(data, tmp_path / folder, resume and tmp_path / resume, **saving)]

    first = trained(3, "a")
    assert trained(3, "same", "a/checkpoint-8") == first[800:] and "changed" not in caplog.text
    second = trained(6, "b", "a/checkpoint-8")
    assert sorted(first[:800] + second) == [n for n in range(3000) if n % 10 < 6]
    assert sorted(trained(6, "c", "b/checkpoint-12")) == sorted(second[400:])
    assert sorted(first[:800] + second[:400] + trained(10, "d", "b/checkpoint-12")) == list(range(3000))
    trained(3, "ids", id_column="n")
    with pytest.raises(raysplit.RaysplitError, match="filters on the data set have changed"):
        trained(6, "other ids", "ids/checkpoint-8", id_column="n")
