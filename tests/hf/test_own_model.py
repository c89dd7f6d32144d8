"""A run ends with its own model: its base, its best checkpoint, its folder, and what has changed at a resume."""

import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from huggingface_hub.utils import filter_repo_objects

import raysplit
from raysplit.cluster import reporting
from raysplit.hf.checkpoint import identity
from tests.helpers import tiny
from tests.helpers.records import file_shard, write_lines
from tests.helpers.tagged import SIZES, collate, tagged_rows, train_tagged

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "learning_rate": 0.3, **SAVING}


def llama(seed=0):
    torch.manual_seed(seed)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def with_lora(model, **more):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"), **more)


def trainer_of(model, output, **settings):
    def rows(tag):
        return raysplit.as_dataset([pa.Table.from_pylist(tagged_rows([tag] * 24))])

    args = tiny.arguments(hf.TrainingArguments, output, **{"max_steps": 8, **SAVING, **settings})
    return raysplit.prepare_trainer(hf.Trainer(model, args, collate, rows(1), rows(2)), timeout=60)


def of_the_file(path, rows):
    if path.suffix == ".parquet":
        names = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    else:
        write_lines(path, rows)
    return raysplit.as_dataset(file_shard(path))


def test_a_models_identity_is_that_of_its_layers_in_any_type_and_with_any_adapter():
    def weights(model):
        return identity.of_the_model(model)["weights"]

    other_head, other_value = llama(), llama()
    torch.nn.init.normal_(other_head.lm_head.weight)
    other_value.model.layers[0].self_attn.v_proj.weight.data += 0.01
    assert len({weights(each) for each in (llama(), llama().bfloat16(), with_lora(llama()), other_head)}) == 1
    assert len({weights(each) for each in (llama(), llama(1), other_value)}) == 3


def test_an_adapter_is_resumed_only_onto_its_base_model(tmp_path):
    trainer_of(with_lora(llama()), tmp_path).train()
    assert trainer_of(with_lora(llama()), tmp_path).train(str(tmp_path / "checkpoint-4")).global_step == 8
    with pytest.raises(raysplit.RaysplitError, match="adapter that was trained on another base model"):
        trainer_of(with_lora(llama(1)), tmp_path).train(str(tmp_path / "checkpoint-4"))


def test_an_adapters_base_model_is_not_moved_away(tmp_path):
    trainer_of(llama(), tmp_path / "out").train()
    base = tmp_path / "out" / "checkpoint-8"
    with pytest.raises(raysplit.RaysplitError, match="Choose another output_dir"):
        trainer_of(with_lora(hf.LlamaForCausalLM.from_pretrained(base)), tmp_path / "out").train()
    trainer_of(with_lora(hf.LlamaForCausalLM.from_pretrained(base)), tmp_path / "other").train()
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "other" / "checkpoint-8")


def test_a_second_run_in_a_folder_that_is_being_trained_in_is_refused(tmp_path):
    holds = "import sys, pathlib; from raysplit.hf.checkpoint.folders import locked\n"
    holds += "with locked(pathlib.Path(sys.argv[1]), None): print('held', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", holds, tmp_path], **pipes) as other:
        assert "held\n" in other.stdout
        with pytest.raises(raysplit.RaysplitError, match="Another run is training in"):
            trainer_of(llama(), tmp_path).train()
        other.kill()
    assert trainer_of(llama(), tmp_path).train().global_step == 8


def test_a_resume_on_a_new_disk_ends_with_the_best_model_or_is_refused(tmp_path):
    unbroken = trainer_of(llama(), tmp_path / "old", **BEST)
    unbroken.train()
    best = Path(unbroken.state.best_model_checkpoint).name
    assert best in ("checkpoint-2", "checkpoint-4")
    (tmp_path / "old").rename(tmp_path / "copy")
    resumed = trainer_of(llama(), tmp_path / "new", **BEST)
    resumed.train(str(tmp_path / "copy" / "checkpoint-6"))
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(unbroken.model)) == 0
    shutil.rmtree(tmp_path / "copy" / best)
    with pytest.raises(raysplit.RaysplitError, match=f"best model so far is in {best}, which is gone"):
        trainer_of(llama(), tmp_path / "third", **BEST).train(str(tmp_path / "copy" / "checkpoint-6"))


def on_a_disk_of_its_own(folder):
    trainer_of(llama(), folder / f"node {dist.get_rank()}", **BEST).train()


@pytest.mark.cluster
def test_ranks_that_would_not_all_have_the_best_model_are_refused(ranks, tmp_path):
    assert "Set save_on_each_node=True" in ranks.error(on_a_disk_of_its_own, tmp_path, world=2)
    assert not list(tmp_path.glob("node */checkpoint-*"))


def test_a_mix_whose_last_stage_fills_no_update_still_saves_its_last(tmp_path):
    parts = {
        name: of_the_file(tmp_path / f"{name}.jsonl", tagged_rows(tags))
        for name, tags in (("a", range(400)), ("b", range(400, 403)))
    }
    data = raysplit.mix(parts, weights={0: {"a": 1, "b": 0}, 5: {"a": 0, "b": 1}})
    trained = train_tagged(data, tmp_path / "out", dataloader_drop_last=True, save_strategy="steps")
    assert [each.name for each in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-5"]
    assert trained.trainer.state.log_history[-1]["stream/dropped"] == 3


def test_a_file_that_has_grown_is_trained_at_the_rates_of_the_longer_run(tmp_path):
    path = tmp_path / "rows.jsonl"
    train_tagged(of_the_file(path, tagged_rows(range(40))), tmp_path / "out", stop=8)
    resumed = train_tagged(of_the_file(path, tagged_rows(range(120))), tmp_path / "out", True, **SAVING)
    assert resumed.rates == pytest.approx({update: 1e-3 * (31 - update) / 30 for update in range(9, 31)})
    assert not train_tagged(of_the_file(path, tagged_rows(range(120))), tmp_path / "out", True).tags
    with pytest.raises(raysplit.RaysplitError, match="had finished, and its data has changed"):
        train_tagged(of_the_file(path, tagged_rows(range(130))), tmp_path / "out", True)
    more = train_tagged(of_the_file(path, tagged_rows(range(130))), tmp_path / "out", True, num_train_epochs=2)
    assert sorted(sum(more.tags.values(), [])) == list(range(130))


@pytest.mark.parametrize("optim", ["sgd", "adafactor", "rmsprop"])
def test_another_optimizer_is_refused_by_name(tmp_path, optim):
    trainer_of(llama(), tmp_path, optim="adamw_torch").train()
    with pytest.raises(raysplit.RaysplitError, match=f"optim is refused.*adamw_torch.*{optim}"):
        trainer_of(llama(), tmp_path, optim=optim).train(str(tmp_path / "checkpoint-4"))
    assert trainer_of(llama(), tmp_path, optim="adamw_torch_fused").train(str(tmp_path / "checkpoint-4"))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("added", [{"tag": 1}, {"tag": "x", "score": 0.5}])
def test_trained_rows_that_have_gained_a_key_are_not_trained_again(tmp_path, name, added):
    rows, path = tagged_rows(range(40)), tmp_path / name
    first = train_tagged(of_the_file(path, rows), tmp_path / "out", stop=6)
    tagged = [row | added if number % 5 < 2 else row for number, row in enumerate(rows)]
    with pytest.raises(raysplit.RaysplitError, match="have gained .*'tag'.*trained twice"):
        train_tagged(of_the_file(path, tagged), tmp_path / "out", True)
    trained = sum(first.tags.values(), [])
    tagged = [row if number in trained else row | added for number, row in enumerate(rows)]
    rest = train_tagged(of_the_file(path, sorted(tagged, key=len)), tmp_path / "out", True)
    assert sorted(trained + sum(rest.tags.values(), [])) == list(range(40))


class Hub:
    """Applies the Hub's own filter."""

    def __init__(self):
        self.sent = set()

    def upload_folder(self, folder_path, allow_patterns=None, ignore_patterns=None, **_):
        names = reporting.list_files(Path(folder_path))
        self.sent |= set(filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns))
        return self

    def done(self):
        return True


def with_its_own_code(folder, monkeypatch):
    (package := folder / "own_model").mkdir()
    (package / "rotary.py").write_text("BASE = 1\n")
    (package / "net.py").write_text(
        "import transformers\nfrom .rotary import BASE\nclass Net(transformers.LlamaForCausalLM): ...\n"
    )
    monkeypatch.syspath_prepend(folder)
    from own_model.net import Net

    Net.register_for_auto_class("AutoModelForCausalLM")
    return Net(hf.LlamaConfig(**SIZES))


@pytest.mark.parametrize("when", ["at the end", "at a checkpoint"])
@pytest.mark.parametrize("kind", ["a named adapter", "its own code"])
def test_a_push_has_all_that_the_model_saves_and_nothing_else(tmp_path, monkeypatch, kind, when):
    model = with_lora(llama(), adapter_name="sft") if "adapter" in kind else with_its_own_code(tmp_path, monkeypatch)
    model.save_pretrained(tmp_path / "saved")
    hub = Hub()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    trainer = trainer_of(model, tmp_path / "out", max_steps=2)
    trainer.hub_model_id, trainer.push_in_progress = "me/model", None
    for private in ("train.py", "notes/config.json", "model.log"):
        (tmp_path / "out" / private).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / private).write_text("private")
    trainer.args.push_to_hub = when == "at a checkpoint"
    trainer.train() if trainer.args.push_to_hub else trainer.push_to_hub()
    assert hub.sent | {"README.md"} == {*reporting.list_files(tmp_path / "saved"), "README.md"}


def test_a_sharded_checkpoint_is_uploaded_with_its_metadata(tmp_path):
    dcp.save({"w": torch.ones(3)}, checkpoint_id=tmp_path / "checkpoint-1" / "optimizer_0")
    staged = reporting.staged(tmp_path / "checkpoint-1", list(reporting.list_files(tmp_path / "checkpoint-1")), {})
    loaded = {"w": torch.zeros(3)}
    dcp.load(loaded, checkpoint_id=staged / reporting.FOLDER / "optimizer_0")
    assert loaded["w"].tolist() == [1, 1, 1]


def test_a_second_prepare_trainer_takes_its_timeout(tmp_path):
    trainer = raysplit.prepare_trainer(trainer_of(llama(), tmp_path), timeout=7)
    assert trainer.raysplit.at("a meeting").timeout == 7


def test_a_map_that_needs_all_rows_at_once_is_refused(tmp_path):
    with pytest.raises(raysplit.RaysplitError, match="whole data set as one batch"):
        of_the_file(tmp_path / "rows.jsonl", tagged_rows(range(4))).map(dict, batched=True, batch_size=None)
