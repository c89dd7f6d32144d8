"""The table of seams: it is complete, it holds for these releases, and a seam that moves is an error."""

import ast
import inspect
import re
from functools import partial
from importlib import metadata
from pathlib import Path

import pyarrow as pa
import pytest
import transformers
import trl
from packaging.requirements import Requirement
from packaging.version import Version

import raysplit
from raysplit.cli import doctor
from raysplit.health import seams
from raysplit.health.logs import warn_once
from tests.helpers import generating
from tests.helpers.places import ROOT
from tests.helpers.trainers import classifier, sft

SUFFIXES = {
    "_dataset",
    "_ids",
    "_loss",
    "_ray",
    "_raysplit_ledger",
    "_raysplit_parts",
    "_raysplit_rows",
    "_reward",
    "_strategy",
}
PYTHONS = {"_actions", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}
# The first is used only in old releases of DeepSpeed. A Ray that lacks the second has no checkpointing of its own to
# refuse, and a TRL that lacks the third cannot have it overridden. The others are raysplit's own.
OPTIONAL = {
    "_allgather_params_coalesced",
    "_checkpointer",
    "_compute_loss",
    "_raysplit_earlier",
    "_raysplit_max_tokens",
    "_raysplit_given",
    "_raysplit_sizes",
    "_raysplit_process",
    "_raysplit_reference",
}


def test_every_seam_is_there_but_for_what_old_releases_are_known_to_lack():
    lacking = {"pre-emption notices": "ray 2.5", "each row's loss under SFT's default loss_type": "trl 1.14"}
    lacking |= {"FSDP2": "transformers 5.17", "Ulysses": "accelerate 1.12"}
    assert all(release.startswith(lacking.get(name, "?")) for name, release in seams.lost_features().items())


def test_a_sharded_model_is_refused_by_a_trainer_that_would_wrap_it_again(kit, monkeypatch):
    monkeypatch.setitem(seams.SEAMS, "FSDP2", (seams.Seam("transformers.trainer:Trainer", uses="a_later_name"),))
    model = transformers.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    trainer = transformers.Trainer(model, kit.args(transformers.TrainingArguments))
    model.config.distributed_config = {"fsdp_size": 2}
    with pytest.raises(raysplit.RaysplitError, match="lacks what this run relies on: Trainer.a_later_name"):
        raysplit.prepare_trainer(trainer)


def test_a_name_of_one_feature_stops_only_that_feature(kit, monkeypatch):
    monkeypatch.delattr(trl.GRPOTrainer, "_calculate_rewards")
    assert sft(kit).train().global_step == 6
    assert "GRPO (trl" in doctor.check_features().detail
    with pytest.raises(raysplit.RaysplitError, match="GRPOTrainer._calculate_rewards"):
        generating.build(kit, "GRPO", partial(generating.prompts_for, kit))


def test_rows_and_batches_in_each_others_place_are_told_where_they_go(kit):
    shard = [pa.table({"text": ["a", "b"]})]
    with pytest.raises(raysplit.RaysplitError, match=r"SFTTrainer needs rows.*as_dataset\(shard\)"):
        trl.SFTTrainer(kit.path("llama"), kit.args(trl.SFTConfig), train_dataset=raysplit.iter_torch_batches(shard))
    with pytest.raises(raysplit.RaysplitError, match="In a torch loop, use raysplit.iter_torch_batches"):
        list(raysplit.as_dataset(shard))
    with pytest.raises(raysplit.RaysplitError, match="Pass the shard itself"):
        raysplit.iter_torch_batches(raysplit.as_dataset(shard))


def test_every_private_name_of_another_library_is_in_the_table():
    mentioned, own = set(), set()
    for path in Path(raysplit.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "seams.py" else ():
            if isinstance(node, ast.Attribute):
                (own if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self" else mentioned).add(
                    node.attr
                )
            elif isinstance(node, ast.AnnAssign) and node.value and isinstance(node.target, ast.Name):
                own.add(node.target.id)
            elif isinstance(node, ast.FunctionDef):
                (mentioned if hasattr(transformers.Trainer, node.name) else own).add(node.name)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value not in SUFFIXES:
                mentioned.add(node.value)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("raysplit"):
                mentioned.update(alias.name for alias in node.names)
    private = {name for name in mentioned - own if re.fullmatch(r"_[A-Za-z]\w+", name)}
    listed = {name for own in seams.SEAMS.values() for seam in own for name in " ".join(seam[1:]).split()}
    assert len(private) > 30 and private - listed - PYTHONS - OPTIONAL == set()


def test_a_field_that_is_renamed_stops_prepare_trainer(kit, monkeypatch):
    step = inspect.unwrap(transformers.Trainer.training_step)
    names = tuple(name.replace("current_gradient_accumulation_steps", "micro_steps") for name in step.__code__.co_names)
    monkeypatch.setattr(step, "__code__", step.__code__.replace(co_names=names))
    words = rf"transformers {transformers.__version__} .*training_step.current_gradient_accumulation_steps.* 5.17.0 to"
    with pytest.raises(raysplit.RaysplitError, match=words):
        classifier(kit)


def test_a_method_that_has_gone_is_named(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(raysplit.RaysplitError, match="Trainer._save_rng_state"):
        seams.check_seams(imported_only=True)


def test_a_method_that_a_script_has_wrapped_is_checked_as_itself(monkeypatch):
    step = transformers.Trainer.training_step
    monkeypatch.setattr(transformers.Trainer, "training_step", lambda *arguments: step(*arguments))
    seams.check_seams(imported_only=True)
    monkeypatch.setattr(transformers.Trainer, "training_step", lambda *arguments: None)
    with pytest.raises(raysplit.RaysplitError, match="training_step.current_gradient_accumulation_steps"):
        seams.check_seams(imported_only=True)


def test_a_newer_release_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(seams.TESTED, "transformers", ("5.0.0", "5.1.0"))
    warn_once.cache_clear()
    seams.check_seams(imported_only=True), seams.check_seams(imported_only=True)
    assert caplog.text.count("is newer than raysplit has been tested with (5.0.0 to 5.1.0)") == 1


def test_the_floors_are_the_oldest_releases_that_the_matrix_runs():
    oldest = dict(re.findall(r"(\w+)==(\S+)", (ROOT / "constraints-oldest.txt").read_text()))
    ranges = {
        each.name: each.specifier
        for each in map(Requirement, metadata.requires("raysplit"))
        if "dev" not in str(each.marker)
    }
    for library, tested in seams.TESTED.items():
        (floor,) = (each.version for each in ranges[library] if each.operator == ">=")
        assert oldest[library] == tested[0] and Version(floor).release[:2] == Version(tested[0]).release[:2]


def test_a_function_that_ray_has_renamed_inside_a_step_is_an_error(monkeypatch):
    import ray.data

    def streaming_train_test_split(self):
        def split_at_random(batch): ...

    monkeypatch.setattr(ray.data.Dataset, "streaming_train_test_split", streaming_train_test_split)
    with pytest.raises(raysplit.RaysplitError, match="streaming_train_test_split.random_split"):
        seams.check_seams()
