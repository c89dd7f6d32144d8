"""The record of a `train()`, and trainers that meet bad rows."""

import io
import shutil
from dataclasses import replace

import datasets
import duckdb
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from raysplit.errors import BadRowError
from raysplit.hf.train.progress import BatchGeometry, Progress, Update
from raysplit.record import folder
from tests.helpers import tiny
from tests.helpers.places import ROOT
from tests.helpers.records import file_shard, line_numbers, write_lines

pytestmark = pytest.mark.slow

TEXTS = tiny.texts(40, shortest=4, longest=20)


def sft(kit, path, prepare=lambda data: data, skip_rules=(), **settings):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3 // world, "num_train_epochs": 1}
    plain = {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    args = kit.args(trl.SFTConfig, **{**sizes, **plain, **settings})
    data = raysplit.as_dataset(file_shard(path, rank, world), timeout=60, **dict(skip_rules))
    return kit.ready(trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=prepare(data)))


def train(kit, path, resume=None, **settings):
    trainer = sft(kit, path, **settings)
    trainer.train(resume)
    return tiny.weights(trainer.model), trainer.state.log_history


@pytest.fixture
def path(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])


@pytest.mark.cluster
@pytest.mark.parametrize(
    "settings", [{}, {"packing": True, "max_length": 32, "packing_strategy": "bfd_split"}], ids=str
)
def test_each_line_has_its_row_and_the_loss_that_the_model_has_on_its_batch(kept_ranks, kit, path, settings):
    logs = kept_ranks(
        train, replace(kit, settings={"learning_rate": 0, "num_train_epochs": 2, **settings}), path, world=3
    )[0][1]
    lines = raysplit.trained_rows(kit.output).to_pandas()
    lines["text"] = [TEXTS[n - 1] for n in line_numbers(pa.Table.from_pandas(lines))]
    assert list(lines["update"].unique()) == list(range(1, logs[-1]["step"] + 1)) and set(lines["rank"]) == {0, 1, 2}
    assert [sorted(own["text"]) for _, own in lines.groupby("epoch")] == [sorted(TEXTS)] * 2
    assert list(lines["tokens"]) == [len(text) + 1 for text in lines["text"]] and lines["key"].nunique() == len(TEXTS)
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")), tiny.tokenizer()
    for _, batch in lines.groupby(["update", "rank"]):
        rows = [torch.tensor([tokenizer(text + "<eos>")["input_ids"]]) for text in batch["text"]]
        total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
        assert list(batch["loss"]) == pytest.approx(
            [total / sum(ids.numel() - 1 for ids in rows)] * len(batch), abs=1e-4
        )
    parts = [logs[0][f"stream/waiting_{name}"] for name in ("ray", "preparation", "ranks")]
    assert 0 < logs[0]["stream/waiting"] == pytest.approx(sum(parts), abs=1e-3) and sum(parts) <= 1


def test_going_back_to_a_checkpoint_leaves_the_record_of_the_run_as_it_now_stands(kit, path, caplog):
    train(kit, path, save_strategy="steps", save_steps=2)
    first = raysplit.trained_rows(kit.output)
    assert raysplit.trained_rows(kit.output / "checkpoint-2") == first.filter(pc.field("update") <= 2)
    spike = first.filter(pc.field("update") == 4)
    _, logs = train(kit, path, str(kit.output / "checkpoint-2"), skip_rules={"exclude": spike})
    second = raysplit.trained_rows(kit.output)
    assert sorted(line_numbers(second)) == [n for n in range(1, 41) if n not in line_numbers(spike)]
    assert second["update"].to_pylist() == [1 + n // 6 for n in range(34)] and second[:12] == first[:12]
    assert logs[-1]["stream/excluded"] == 6
    assert line_numbers(folder.left_out_rows(kit.output)) == sorted(line_numbers(spike))
    assert len(pd.read_parquet(kit.output / folder.FOLDER)) == 34
    assert duckdb.sql(f"select count(*) from '{kit.output / folder.FOLDER}/*.parquet'").fetchall() == [(34,)]
    assert not any(TEXTS[0].encode() in each.read_bytes() for each in (kit.output / folder.FOLDER).rglob("*.parquet"))


def test_the_rows_of_a_mix_are_known_by_their_sources_and_ids(kit):
    def run(**skip_rules):
        rows = {name: [pa.table({"id": range(12), "text": TEXTS[at : at + 12]})] for name, at in (("a", 0), ("b", 12))}
        data = raysplit.as_dataset(
            raysplit.mix(rows, weights={"a": 1, "b": 1}, stop="all"), id_column="id", **skip_rules
        )
        args = kit.args(trl.SFTConfig, num_train_epochs=1, lr_scheduler_type="constant")
        kit.ready(trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=data)).train()
        return raysplit.trained_rows(kit.output)

    lines = run()
    assert all(
        each["tokens"] == len(TEXTS[each["id"] + 12 * (each["source"] == "b")]) + 1 for each in lines.to_pylist()
    )
    left = run(exclude=lines.filter((pc.field("source") == "b") & (pc.field("id") < 3))).to_pylist()
    assert {(each["source"], each["id"]) for each in left} == {("a", n) for n in range(12)} | {
        ("b", n) for n in range(3, 12)
    }


def shout(row):
    if row["text"] == "fail":
        raise ValueError("no shouting")
    return {"text": row["text"].upper()}


async def shout_later(row):
    return shout(row)


CALLS = {
    "map": lambda data: data.map(shout),
    "async": lambda data: data.map(shout_later),
    "batched": lambda data: data.map(
        lambda rows: {"text": [shout({"text": each})["text"] for each in rows["text"]]}, batched=True, batch_size=4
    ),
    "filter": lambda data: data.filter(shout).map(shout),
}


def with_bad_rows(kit, path, call):
    return train(kit, path, prepare=CALLS[call], skip_rules={"max_bad_rows": 4})


@pytest.mark.cluster
@pytest.mark.parametrize("call", CALLS)
def test_with_bad_rows_the_maths_is_that_of_one_process_on_the_good_rows(kept_ranks, kit, alone, tmp_path, call):
    rows = [{"text": text} for text in TEXTS[:18]]
    args = alone.args(
        trl.SFTConfig,
        per_device_train_batch_size=6,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
    )
    wanted = trl.SFTTrainer(alone.path("llama"), args=args, train_dataset=alone.data(rows).map(shout))
    wanted.train()
    for line, row in {1: '{"text": "cut', 6: {"text": "fail"}, 7: {"other": 1}, 22: {"text": None}}.items():
        rows.insert(line - 1, row)
    weights, logs = kept_ranks(with_bad_rows, kit, write_lines(tmp_path / "rows.jsonl", rows), call, world=3)[0]
    assert tiny.distance(weights, tiny.weights(wanted.model)) < 1e-5 and logs[-1]["stream/bad"] == 4
    bad = folder.left_out_rows(kit.output)
    reasons = dict(zip(line_numbers(bad), bad["reason"].to_pylist(), strict=True))
    assert (
        sorted(reasons) == [1, 6, 7, 22] and reasons[6] == "ValueError: no shouting" and "not valid JSON" in reasons[1]
    )


def stopped(kit, path, **settings):
    with pytest.raises(BadRowError) as caught:
        train(kit, path, **settings)
    return str(caught.value)


@pytest.mark.cluster
def test_a_run_that_stops_on_a_row_saves_and_goes_on_as_if_the_row_were_not_there(kept_ranks, kit, tmp_path):
    rows, kit = (
        [{"text": text} for text in tiny.texts(700, 3, 6)],
        replace(kit, settings={"per_device_train_batch_size": 8}),
    )
    path = write_lines(tmp_path / "rows.jsonl", [*rows[:690], '{"text": "cut', *rows[690:]])
    errors = kept_ranks(stopped, kit, path, world=3)
    (saved,) = kit.output.glob("checkpoint-*")
    assert len(set(errors)) == 1 and "rows.jsonl, line 691 is not valid JSON" in errors[0] and saved.name in errors[0]
    resumed = train(kit, path, True, skip_rules={"max_bad_rows": 1})[0]
    assert sorted(line_numbers(raysplit.trained_rows(kit.output))) == [n for n in range(1, 702) if n != 691]
    assert tiny.distance(resumed, train(kit, write_lines(tmp_path / "clean.jsonl", rows))[0]) < 1e-5


def picture(n):
    PIL.Image.new("L", (1, 1), n).save(data := io.BytesIO(), "png")
    return {"bytes": data.getvalue()[: 20 if n == 45 else None], "path": None}


def test_a_corrupt_image_that_only_the_collator_decodes_is_named_or_passed_over(kit):
    table = pa.table({"id": range(60), "image": list(map(picture, range(60)))})

    def collate(rows):
        ids = torch.tensor([[4 + row["image"].getpixel((0, 0))] * 2 for row in rows])
        return {"input_ids": ids, "labels": ids}

    def run(resume=None, **skip_rules):
        data = raysplit.as_dataset([table], id_column="id", num_rows=60, **skip_rules).cast_column(
            "image", datasets.Image()
        )
        args = kit.args(hf.TrainingArguments, remove_unused_columns=False, num_train_epochs=1)
        kit.ready(hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")), args, collate, data)).train(
            resume
        )

    with pytest.raises(
        BadRowError, match=r"The row with id 45: A value in column 'image' cannot be decoded.*is saved as checkpoint-"
    ):
        run()
    run(True, max_bad_rows=1)
    assert raysplit.trained_rows(kit.output)["id"].sort().to_pylist() == [n for n in range(60) if n != 45]


@pytest.mark.parametrize(
    ("prepare", "said"),
    [
        (lambda data: data.map(lambda row: {"text": row["txt"]}), "There is no column 'txt'"),
        (lambda data: data.filter(lambda row: row["txt"]), "There is no column 'txt'"),
        (
            lambda data: data.map(
                lambda row: {"messages": [{"role": who, "content": row["text"]} for who in ("user", "assistant")]}
            ),
            "none of this chat's text",
        ),
    ],
)
def test_what_is_wrong_with_the_job_stays_fatal(kit, tmp_path, prepare, said):
    (template := tmp_path / "template.jinja").write_text("{% for each in messages %}{{ each.role }}{% endfor %}")
    data = raysplit.as_dataset([pa.table({"text": TEXTS})], num_rows=40, max_bad_rows=1000)
    with pytest.raises(ValueError, match=said):
        args = kit.args(trl.SFTConfig, chat_template_path=str(template))
        kit.ready(trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=prepare(data))).train()


def test_a_record_of_version_2_opens(tmp_path):
    shutil.copytree(ROOT / "tests/samples/record_v2", tmp_path / folder.FOLDER)
    lines = raysplit.trained_rows(tmp_path)
    assert lines["id"].to_pylist() == list(range(16)) and lines["update"].to_pylist() == sorted([1, 2, 3, 4] * 4)


def test_a_stored_record_opens_and_a_newer_one_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests/samples/record_v1", tmp_path / folder.FOLDER)
    lines = raysplit.trained_rows(tmp_path)
    assert lines.schema == folder.TRAINED_LINES and line_numbers(lines) == [1, 3, 4]
    assert folder.left_out_rows(tmp_path).select(["place", "kind"]).to_pylist() == [
        {"place": "/data/rows.jsonl, line 2", "kind": "bad"}
    ]
    pq.write_table(
        lines.replace_schema_metadata({"raysplit_rows_version": "99"}), tmp_path / folder.FOLDER / "part-000001.parquet"
    )
    with pytest.raises(ValueError, match="format version 99"):
        raysplit.trained_rows(tmp_path)


def test_the_total_that_is_shown_stays_steady_and_survives_a_resume():
    progress, shown = Progress(1), []
    for estimate in (81, 106, 79, 99, 102, 112):
        progress.advance(BatchGeometry(1, 1, 1), Update(1, 1, False), estimate - progress.updates - 1)
        shown.append((progress.total, progress.steady_total))
    assert shown == [(total, 81) for total in (81, 106, 79, 99, 102, 112)]
    (resumed := Progress(1)).restore(progress.state())
    assert resumed.steady_total == 81
