"""Each row's own loss, against the row scored alone."""

import json
import random
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from raysplit.cli.main import main
from tests.helpers import tiny
from tests.helpers.records import file_shard, line_numbers, write_lines
from tests.helpers.trainers import OwnLoss, encode

pytestmark = pytest.mark.cluster

ROWS = [{"input_ids": encode(text)} for text in tiny.texts(41, shortest=3, longest=30)]
FROZEN = {"learning_rate": 0.0, "num_train_epochs": 1, "per_device_train_batch_size": 3}


def shard(path):
    return file_shard(path, dist.get_rank(), dist.get_world_size(), seed=0)


def sft(models, path, **settings):
    args = raysplit.prepare_arguments(tiny.arguments(trl.SFTConfig, path.parent / "out", **FROZEN | settings))
    sources = {name: raysplit.as_dataset(shard(path)) for name in "ab"}
    return trl.SFTTrainer(str(models / "llama"), args, train_dataset=raysplit.mix(sources, weights={"a": 1, "b": 2}))


def causal(models, path, kind=hf.Trainer, packing=None, collator=None):
    args = raysplit.prepare_arguments(tiny.arguments(hf.TrainingArguments, path.parent / "out", **FROZEN))
    model = hf.AutoModelForCausalLM.from_pretrained(models / "llama")
    if packing:
        return kind(model, args, train_dataset=raysplit.iter_torch_batches(shard(path), batch_size=3, packing=packing))
    pad = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    return kind(model, args, lambda rows: pad(collator(rows) if collator else rows), raysplit.as_dataset(shard(path)))


def classifier(models, path):
    args = raysplit.prepare_arguments(tiny.arguments(hf.TrainingArguments, path.parent / "out", **FROZEN))
    model = hf.AutoModelForSequenceClassification.from_pretrained(models / "bert")
    rows = raysplit.as_dataset(shard(path)).map(lambda row: {"label": len(row["input_ids"]) % 3})
    return hf.Trainer(model, args, hf.DataCollatorWithPadding(tiny.tokenizer()), rows)


BUILDERS = {
    "sft": sft,
    "sft packed": lambda *given: sft(*given, packing=True, max_length=64, logging_steps=2),
    "sft zero3": lambda *given: sft(*given, padding_free=True, max_length=None, deepspeed=tiny.zero(3)),
    "causal": causal,
    "own packs": lambda *given: causal(*given, packing=raysplit.Packing(64)),
    "classifier": classifier,
    "own loss": lambda *given: causal(*given, kind=OwnLoss),
    "sorting collator": lambda *given: causal(
        *given, collator=lambda rows: sorted(rows, key=lambda row: len(row["input_ids"]))
    ),
}


def train(case, models, path):
    trainer = raysplit.prepare_trainer(BUILDERS[case](models, path))
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@torch.no_grad()
def scored_alone(models, case):
    ids = [torch.tensor([row["input_ids"]]) for row in ROWS]
    if case == "classifier":
        model = hf.AutoModelForSequenceClassification.from_pretrained(models / "bert")
        return [model(each, labels=torch.tensor([each.numel() % 3])).loss.item() for each in ids]
    model = hf.AutoModelForCausalLM.from_pretrained(models / "llama")
    return [model(each, labels=each).loss.item() for each in ids]


@pytest.mark.parametrize("case", BUILDERS)
def test_a_rows_loss_is_what_it_gives_alone_or_null(kept_ranks, models, tmp_path, case):
    logs = kept_ranks(train, case, models, write_lines(tmp_path / "rows.jsonl", ROWS), world=2)[0]
    lines = raysplit.trained_rows(tmp_path / "out")
    alone = scored_alone(models, case)
    wanted = [alone[number - 1] for number in line_numbers(lines)]
    found = lines["row_loss"].to_pylist()
    if case == "own loss":
        assert set(found) == {None}
    elif case == "sorting collator":
        assert None in found
        assert all(
            own is None or own == pytest.approx(right, abs=1e-4) for own, right in zip(found, wanted, strict=True)
        )
    else:
        assert len(found) >= len(ROWS) and found == pytest.approx(wanted, abs=1e-4)
    if not case.startswith("sft"):
        return
    for earlier, entry in zip([{"step": 0}, *logs], logs, strict=False):
        sums = defaultdict(lambda: torch.zeros(2))
        for line, loss in zip(lines.to_pylist(), wanted, strict=True):
            if earlier["step"] < line["update"] <= entry["step"]:
                sums[f"stream/{line['source']}/loss"] += torch.tensor([loss, 1]) * (line["tokens"] - 1)
        logged = {name: value for name, value in entry.items() if name.startswith("stream/") and name.endswith("/loss")}
        assert logged == pytest.approx({name: float(loss / tokens) for name, (loss, tokens) in sums.items()}, abs=1e-4)


def train_on_a_mix(models, folder):
    settings = {"packing": True, "max_length": 128, "optim": "adamw_torch", "learning_rate": 2e-2}
    args = tiny.arguments(trl.SFTConfig, folder / "out", per_device_train_batch_size=1, num_train_epochs=1, **settings)
    sources = {name: raysplit.as_dataset(file_shard(folder / f"{name}.jsonl")) for name in ("easy", "hard")}
    rows = raysplit.mix(sources, weights={"easy": 1, "hard": 1})
    trainer = trl.SFTTrainer(str(models / "llama"), raysplit.prepare_arguments(args), train_dataset=rows)
    trainer.args.train_sampling_strategy = "sequential"
    raysplit.prepare_trainer(trainer).train()


def test_six_rows_of_noise_in_a_packed_mix_are_the_six_worst(kept_ranks, models, tmp_path, capsys):

    rng = random.Random(0)
    easy = ["ab" * 12] * 300
    planted = [120, 150, 190, 220, 250, 280]
    for number in planted:
        easy[number - 1] = "".join(rng.choices("ab", k=24))
    write_lines(tmp_path / "easy.jsonl", [{"text": text} for text in easy])
    write_lines(
        tmp_path / "hard.jsonl", [{"text": "".join(rng.choices("cdefghijklmnopqrstuvwxyz", k=24))} for _ in easy]
    )
    kept_ranks(train_on_a_mix, models, tmp_path, world=1)
    assert main(["rows", str(tmp_path / "out"), "--worst", "6", "--json", "--plot", str(tmp_path / "loss.png")]) == 0
    worst = json.loads(capsys.readouterr().out)
    assert sorted(line["place"] for line in worst) == [f"{tmp_path}/easy.jsonl, line {number}" for number in planted]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
