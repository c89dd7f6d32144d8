"""The private seams that raysplit hangs on. An override of a method that has gone would never run, and say nothing.

Ray's are all called by the jobs on real Ray, where one that has moved is an error.
"""

import inspect

import pytest
import torch.distributed as dist
import trl
from accelerate.state import GradientState, PartialState
from transformers import Trainer

from raysplit.hf.trainer import Prepared
from raysplit.hf.training import Training

OVERRIDDEN = {
    "_finalize_training": ["trial", "num_train_samples", "start_time"],
    "_get_num_items_in_batch": ["batch_samples", "device"],
    "_init_training_state": ["max_steps", "num_update_steps_per_epoch", "num_train_epochs", "resume_from_checkpoint"],
    "_prepare_for_training": [],
    "_save_checkpoint": ["model", "trial"],
    "_save_rng_state": ["output_dir"],
    "_track_num_input_tokens": ["inputs"],
}
USED = [
    "_created_lr_scheduler",
    "_get_collator_with_removed_columns",
    "_get_output_dir",
    "_loss_shifts_labels",
    "_prepare_inputs",
    "_set_signature_columns_if_needed",
    "_signature_columns",
    "_tr_loss",
    "_validate_args",
]


@pytest.fixture(scope="module")
def source():
    return inspect.getsource(inspect.getmodule(Trainer))


def test_trainer_still_calls_each_private_method_that_is_overridden(source):
    ours = [kind for kind in {*Prepared.__mro__, *Training.__mro__} if kind.__module__.startswith("raysplit")]
    private = {name for kind in ours for name in vars(kind) if name.startswith("_") and not name.endswith("__")}
    assert private & set(dir(Trainer)) == set(OVERRIDDEN)
    for name, arguments in OVERRIDDEN.items():
        assert list(inspect.signature(getattr(Trainer, name)).parameters)[1 : len(arguments) + 1] == arguments
        assert f"self.{name}(" in source


def test_the_other_private_names_are_there(source):
    assert [name for name in USED if f"self.{name}" not in source] == []
    assert {"_add_dataloader", "_remove_dataloader"} <= set(dir(GradientState))
    assert isinstance(PartialState._shared_state, dict)
    assert hasattr(dist.PrefixStore, "_underlying_non_prefix_store")
    assert {"_devices", "_timeout"} <= set(dir(dist.ProcessGroupGloo._Options))
    assert hasattr(dist.ProcessGroup, "_get_sequence_number_for_group")


def test_trl_still_packs_and_truncates_through_the_functions_that_a_recipe_looks_for():
    packing = inspect.getsource(trl.pack_dataset)
    assert all(name in packing for name in ("_pack_bfd", "_pack_wrapped", "seq_length", "on_seq_length_overflow"))
    assert "def truncate(" in inspect.getsource(trl.SFTTrainer._prepare_dataset)
