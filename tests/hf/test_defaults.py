"""What a trainer does under default settings, where a wrong run would look like a sound one."""

import json
import multiprocessing
import os
import pickle
import random
import signal
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from raysplit.files import estimate
from tests.helpers import tiny
from tests.helpers.jobs import my_part
from tests.helpers.records import file_shard, write_lines
from tests.helpers.tagged import tagged_rows, train_tagged
from tests.helpers.trainers import dpo, packed, sft

pytestmark = pytest.mark.slow


def flat(by_update):
    return [tag for update in sorted(by_update) for tag in by_update[update]]


@pytest.mark.parametrize("source", ["files", "tables", "a loop's batches"])
def test_a_stream_that_nothing_shuffles_is_shuffled_by_data_seed(tmp_path, source):
    path = write_lines(tmp_path / "a.jsonl", tagged_rows(range(600)))

    def order(**settings):
        shard = file_shard(path) if source == "files" else [pa.Table.from_pylist(tagged_rows(range(600)))]
        data = raysplit.as_dataset(shard, num_rows=600)
        if source == "a loop's batches":
            data = raysplit.iter_torch_batches(
                shard, batch_size=100, collate_fn=lambda rows: {"input_ids": torch.tensor(np.stack(rows["input_ids"]))}
            )
        sizes = {"per_device_train_batch_size": 100, "num_train_epochs": 2, "lr_scheduler_type": "constant"}
        return flat(train_tagged(data, tmp_path / "out", **sizes, **settings).tags)

    tags = order(data_seed=1)
    assert sorted(tags[:600]) == sorted(tags[600:]) == list(range(600)) and tags[:600] != tags[600:]
    assert abs(np.corrcoef(tags[:600], range(600))[0, 1]) < 0.15
    assert order(data_seed=1) == tags != order(data_seed=2)
    assert order(train_sampling_strategy="sequential") == list(range(600)) * 2
    if source == "files":
        as_read = train_tagged(
            raysplit.as_dataset(file_shard(path, seed=1)), tmp_path / "out", per_device_train_batch_size=100
        )
        assert flat(as_read.tags) == tags[:600]


def test_sorted_tables_of_many_buffers_are_shuffled_throughout_and_resume(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("raysplit.stream.source.shard._BUFFER_ROWS", 100)
    rows = [{"input_ids": [n // 10] * 2, "n": n if n < 5000 else float(n)} for n in range(10_000)]
    tables = [pa.Table.from_pylist(rows[start : start + 333]) for start in range(0, len(rows), 333)]

    def order(**settings):
        data = raysplit.as_dataset(tables, num_rows=len(rows))
        return flat(train_tagged(data, tmp_path, per_device_train_batch_size=500, **settings).tags)

    tags = order(stop=7) + order(resume=True)
    assert sorted(tags) == [n // 10 for n in range(10_000)] and abs(np.corrcoef(tags, range(10_000))[0, 1]) < 0.1
    assert "gets a buffer" not in caplog.text


def test_the_rates_on_a_folder_of_unlike_files_are_those_of_a_run_that_knew_the_count(tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "SAMPLE_CHARACTERS", 1 << 14)
    (folder := tmp_path / "d").mkdir()
    write_lines(folder / "books.jsonl", [row | {"raw": "x" * 20_000} for row in tagged_rows(range(50))])
    write_lines(folder / "chats.jsonl", tagged_rows(range(50, 900)))
    rates = train_tagged(
        raysplit.as_dataset(file_shard(folder)), tmp_path / "out", per_device_train_batch_size=20
    ).rates
    assert len(rates) == 45 and sum(rates.values()) == pytest.approx(1e-3 * 46 / 2, rel=0.1)


def test_a_run_stops_once_its_rate_has_run_out_long_before_its_rows(tmp_path):
    data = raysplit.as_dataset(my_part(tagged_rows(range(1000)) * 30, (100,)), num_rows=100)
    with pytest.raises(raysplit.RaysplitError, match="was taken to have 100 rows, and has at least"):
        train_tagged(data.map(dict), tmp_path, per_device_train_batch_size=20, train_sampling_strategy="sequential")


def test_a_linear_schedule_falls_evenly_through_a_stage(tmp_path):
    def part(tags):
        return raysplit.as_dataset([pa.Table.from_pylist(tagged_rows(tags))], num_rows=len(tags))

    stages = {0: {"a": 1, "b": 0}, 15: {"a": 0, "b": 1}}
    rates = train_tagged(
        raysplit.mix({"a": part(range(80)), "b": part(range(100, 300))}, weights=stages), tmp_path
    ).rates
    assert list(rates.values()) == pytest.approx([1e-3 * (1 - n / 65) for n in range(65)], rel=0.02)


def test_a_tokenizer_that_sources_and_callbacks_share_cuts_no_row_to_anothers_length(kit):
    tokenizer, seen = tiny.tokenizer(), Counter()

    def tokenise(row):
        lengths = {"input_ids": 64, "labels": 8}
        return {name: tokenizer(row["text"], truncation=True, max_length=n)["input_ids"] for name, n in lengths.items()}

    class Counting(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            seen.update(
                zip(inputs["attention_mask"].sum(1).tolist(), (inputs["labels"] >= 0).sum(1).tolist(), strict=True)
            )
            for _ in range(20):
                assert len(tokenizer("y" * 99)["input_ids"]) == 99
            return model.lm_head.weight.sum() * 0

    shards = {name: [pa.table({"text": [f"{n}{name}" + "x" * 80 for n in range(2000)]})] for name in "ab"}
    data = raysplit.as_dataset(raysplit.mix(shards, weights={"a": 1, "b": 1})).map(tokenise)
    args = kit.args(hf.TrainingArguments, per_device_train_batch_size=20, max_steps=60)
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    kit.ready(Counting(model, args, hf.DataCollatorForSeq2Seq(tokenizer), data)).train()
    assert seen == {(64, 8): 3600}


def test_neftune_gives_each_packed_document_the_noise_that_it_would_get_alone(kit):
    trainer, found = packed(replace(kit, settings={"neftune_noise_alpha": 5.0, "learning_rate": 0.0})), []
    embeddings = trainer.model.get_input_embeddings()

    def note(module, given, keywords):
        if module.training:
            starts = (keywords["position_ids"][0] == 0).nonzero().flatten()[1:]
            found.extend((given[0][0] - embeddings.weight[ids[-1][0]]).tensor_split(starts))

    ids = []
    embeddings.register_forward_pre_hook(lambda _, given: ids.append(given[0]))
    trainer.model.model.layers[0].register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    shares = [noise.abs().max().item() / (5.0 / noise.numel() ** 0.5) for noise in found]
    assert len(shares) == 14 and min(shares) > 0.9 and max(shares) < 1.001


def test_a_packed_batch_as_it_comes_keeps_its_documents_apart(models):
    model = hf.AutoModelForCausalLM.from_pretrained(models / "llama")
    rows = torch.tensor([[3, 4, 5, 6], [7, 8, 9, 10]])
    for settings in ({}, {"collate_fn": lambda batch: {name: torch.tensor(each) for name, each in batch.items()}}):
        for packing in (raysplit.Packing(8), raysplit.Packing(8, flatten=True))[: 2 - len(settings)]:
            (batch,) = raysplit.iter_torch_batches(
                [pa.table({"input_ids": rows.tolist()})], packing=packing, **settings
            )
            assert model(**batch).loss.item() == pytest.approx(model(rows, labels=rows).loss.item(), abs=1e-6)


def first_and_last_eval_loss(kit):
    kit.loading = {"attention_dropout": 0.5}
    kit.settings = {"eval_on_start": True, "eval_strategy": "steps", "max_steps": 1, "learning_rate": 0.0}
    (trainer := packed(kit)).train()
    return [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]


@pytest.mark.cluster
def test_the_first_evaluation_of_packs_has_no_dropout(kept_ranks, kit):
    first, last = kept_ranks(first_and_last_eval_loss, kit, world=2)[0]
    assert first == pytest.approx(last, abs=1e-6)


def grpo_config(folder, **settings):
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 2, "max_steps": 1}
    return tiny.arguments(trl.GRPOConfig, folder, **sizes, **settings)


def generate_with(pickled, model):
    """Returns the completions of the first generation on this rank, and the processes that prepared its prompts."""
    args, seen = raysplit.prepare_arguments(pickle.loads(pickled)), []

    def reward(process, **_):
        seen.append(process)
        return [0.0] * len(process)

    data = raysplit.as_dataset(my_part([{"prompt": "a"}] * 16)).map(lambda _: {"process": os.getpid()})
    raysplit.prepare_trainer(trl.GRPOTrainer(model, reward, args, data)).train()
    return len(seen[0]), args.generation_batch_size, os.getpid() in seen[0]


@pytest.mark.cluster
@pytest.mark.parametrize(
    "settings, size", [({"generation_batch_size": 8}, 8), ({"steps_per_generation": 3}, 12), ({}, 4)]
)
def test_a_config_from_the_driver_generates_what_it_says_with_its_loader_workers(ranks, kit, tmp_path, settings, size):
    pickled = pickle.dumps(grpo_config(tmp_path, dataloader_num_workers=1, **settings))
    assert ranks(generate_with, pickled, kit.path("llama"), world=2) == [(size // 2, size, False)] * 2


def test_arguments_from_another_process_set_tf32_again_or_are_refused(tmp_path, monkeypatch):
    calls, (args, changed) = [], (grpo_config(tmp_path, tf32=False) for _ in range(2))
    changed.steps_per_generation = 5
    monkeypatch.setattr(hf.training_args, "is_torch_tf32_available", lambda: True)
    monkeypatch.setattr(hf.training_args, "enable_tf32", calls.append)
    monkeypatch.setattr(os, "getpid", lambda: 0)
    raysplit.prepare_arguments(args)
    assert calls == [False]
    with pytest.raises(raysplit.RaysplitError, match="changed afterwards"):
        raysplit.prepare_arguments(changed)


def random_tags(folder, seed):
    def draw(_):
        return {"input_ids": [random.randrange(300) + np.random.randint(300) + int(torch.randint(300, ()))]}

    data = raysplit.as_dataset([pa.table({"n": range(8)})], num_rows=16).map(draw)
    return flat(train_tagged(data, folder, dataloader_num_workers=2, seed=seed, data_seed=0).tags)


@pytest.mark.cluster
def test_loader_workers_draw_by_the_seed_and_the_rank(kept_ranks, tmp_path):
    one, again, other = (kept_ranks(random_tags, tmp_path, seed, world=2) for seed in (1, 1, 2))
    assert one == again != other and sorted(one[0]) != sorted(one[1])


def test_a_dead_loader_worker_is_missed_at_once_and_a_hung_one_is_ended(tmp_path):
    for fault, said in ((lambda: os.kill(os.getpid(), signal.SIGKILL), "has died"), (lambda: time.sleep(99), "3 s")):
        before, shard = set(multiprocessing.active_children()), [pa.Table.from_pylist(tagged_rows(range(20)))]
        data = raysplit.as_dataset(shard, num_rows=20, timeout=3 if said == "3 s" else 600)
        data = data.map(lambda row, fault=fault: fault() if row["input_ids"][0] == 9 else row)
        with pytest.raises(raysplit.RaysplitError, match=said):
            train_tagged(data, tmp_path, dataloader_num_workers=2)
        started = [psutil.Process(each.pid) for each in set(multiprocessing.active_children()) - before]
        assert not psutil.wait_procs(started, 10)[1]


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = hf.PreTrainedConfig(hidden_size=4)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))

    def forward(self, task):
        return {"loss": self.heads[int(task[0])](torch.ones(2)).sum()}


def train_two_heads(kit, stage, by_rank):
    args = kit.args(hf.TrainingArguments, deepspeed=tiny.zero(stage), optim="adamw_torch", num_train_epochs=1)
    data = raysplit.as_dataset([pa.table({"task": [dist.get_rank() * by_rank] * 6})], num_rows=12)
    return kit.ready(hf.Trainer(TwoHeads(), args, train_dataset=data)).train().global_step


@pytest.mark.cluster
@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_that_run_different_modules_under_zero_are_stopped(ranks, kit, stage):
    assert ranks(train_two_heads, kit, stage, False, world=2) == [2, 2]
    assert "'heads.0' did not run on rank 1" in ranks.error(train_two_heads, kit, stage, True, world=2)


def with_experts(kit, resume):
    kit.loading, kit.settings = {"distributed_config": {"fsdp_size": 2}}, {"save_strategy": "epoch"}
    kit.settings |= {"save_only_model": True, "num_train_epochs": 1}
    trainer = sft(kit)
    trainer.train(resume)
    return tiny.weights(trainer.model)


@pytest.mark.cluster
def test_an_fsdp2_checkpoint_of_experts_has_the_published_names_and_loads_again(ranks, kit, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_local_experts": 2}
    config = hf.MixtralConfig(vocab_size=tiny.VOCABULARY, num_attention_heads=2, num_key_value_heads=2, **sizes)
    hf.MixtralForCausalLM(config).save_pretrained(published := tmp_path / "models" / "llama")
    tiny.tokenizer().save_pretrained(published)
    kit.models = published.parent
    trained = ranks(with_experts, kit, None, world=2)[0]
    (folder,) = kit.output.glob("checkpoint-*")
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert names.keys() == safetensors.torch.load_file(published / "model.safetensors").keys()
    assert tiny.distance(ranks(with_experts, kit, True, world=2)[0], trained) == 0


def with_a_synced_reference(kit, sharded):
    loading = {"distributed_config": {"fsdp_size": 2}} if sharded else None
    kit.settings = {"sync_ref_model": True, "save_strategy": "epoch", "model_init_kwargs": loading}
    dpo(kit).train()


@pytest.mark.cluster
def test_a_synced_reference_is_not_saved_beside_the_model_and_is_refused_under_fsdp2(ranks, kit):
    ranks(with_a_synced_reference, kit, False, world=2)
    folder = next(kit.output.glob("checkpoint-*"))
    assert [each.name for each in folder.glob("*.safetensors")] == ["model.safetensors"]
    assert list(folder.glob("*/raysplit_reference-00000.safetensors"))
    assert "sync_ref_model" in ranks.error(with_a_synced_reference, kit, True, world=2)


def test_autoep_is_refused(kit):
    config = tiny.zero(2) | {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    with pytest.raises(raysplit.RaysplitError, match="AutoEP"):
        kit.args(hf.TrainingArguments, deepspeed=config)


def test_a_full_disk_is_named(kit, monkeypatch):
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda value, _: save(value, "/dev/full"))
    with pytest.raises(
        raysplit.RaysplitError, match="checkpoint-3 could not be written whole, because its disk is full"
    ):
        sft(kit, save_strategy="epoch").train()
