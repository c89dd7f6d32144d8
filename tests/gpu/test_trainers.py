"""TRL's trainers on GPUs, against the stock trainers on rows in memory. With no GPU they run on CPUs."""

import collections
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf

import raysplit
from tests.helpers import tiny
from tests.helpers.devices import DEVICE, HAS_GPU

trl = pytest.importorskip("trl")
from tests.helpers.trainers import RECIPES, Kit, outcome  # noqa: E402

pytestmark = pytest.mark.usefixtures("group")


def trainer_of(name, folder, output, streamed=True, **settings):
    """Seven rows make an update: three uneven batches on a stream, and one batch in memory."""
    sizes = {"per_device_train_batch_size": 3} if streamed else {}
    return RECIPES[name](Kit(folder, output, streamed, {"use_cpu": not HAS_GPU, **sizes, **settings}))


@pytest.mark.parametrize("name", RECIPES)
def test_a_trainer_equals_the_stock_one(folder, tmp_path, name):
    got = outcome(trainer_of(name, folder, tmp_path / "stream"))
    wanted = outcome(trainer_of(name, folder, tmp_path / "memory", streamed=False))
    assert all(each.device.type == DEVICE for each in got["weights"].values()) and got["moved"] > 1e-3
    assert tiny.distance(got["weights"], wanted["weights"]) < 1e-5
    assert got["eval"]["eval_loss"] == pytest.approx(wanted["eval"]["eval_loss"], abs=1e-4)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU. tests/hf/test_devices.py counts the same on CPUs")
@pytest.mark.parametrize("name", ["causal", "sft_packed", "dpo"])
def test_raysplit_never_waits_for_the_gpu_in_a_step(folder, tmp_path, name):
    trainer = trainer_of(name, folder, tmp_path, logging_strategy="no", num_train_epochs=4, bf16=True)

    class FromTheSecondUpdate(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("default" if control.should_training_stop else "warn")

    trainer.add_callback(FromTheSecondUpdate())
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train()
    waits = collections.Counter((each.filename, each.lineno) for each in caught if "synchronizing" in str(each.message))
    assert hf.trainer.__file__ in [file for file, _ in waits]  # its check for NaN
    assert not [place for place in waits if Path(place[0]).is_relative_to(Path(raysplit.__file__).parent)]


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_trainer_that_generates_trains_each_prompt_once(folder, tmp_path, name):
    kit, prompts, seen = Kit(folder, tmp_path, True, {"use_cpu": not HAS_GPU}), tiny.texts(7, 3, 9), []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return [float(sum(map(ord, each)) % 7) for each in completions]

    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    args = kit.args(getattr(trl, f"{name}Config"), num_generations=2, max_completion_length=4, bf16=True, **sizes)
    data = kit.data([{"prompt": each} for each in prompts])
    trainer = kit.ready(getattr(trl, f"{name}Trainer")(kit.path("llama"), reward, args, data))
    before = tiny.weights(trainer.model)
    trainer.train()
    assert sorted(seen) == sorted(prompts * 2) and tiny.distance(before, tiny.weights(trainer.model)) > 1e-3


def test_loader_workers_start_after_cuda_has(folder, tmp_path):
    got = outcome(trainer_of("sft_packed", folder, tmp_path / "workers", dataloader_num_workers=2))
    assert tiny.distance(got["weights"], outcome(trainer_of("sft_packed", folder, tmp_path / "none"))["weights"]) < 1e-6
