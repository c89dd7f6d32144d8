"""What matters on machines with GPUs, as far as it can be checked with none."""

import collections
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import raysplit
from raysplit.ranks.comm import shared_comm
from raysplit.stream.batch.device import Placement
from tests.helpers import tiny
from tests.helpers.commands import planned
from tests.helpers.trainers import RECIPES, lora, packed

pytestmark = pytest.mark.slow

Pair = collections.namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Boxed:
    inside: object


def test_every_tensor_reaches_the_device_and_its_containers_keep_their_types():
    with FakeTensorMode():
        one = torch.ones(1)
        batch = hf.BatchEncoding({"pair": Pair(one, [Boxed(one), "text"]), "ids": one})
        moved = Placement("cuda:1").move(batch)
    assert (type(moved), type(moved["pair"]), moved["pair"].right[1]) == (hf.BatchEncoding, Pair, "text")
    assert {str(each.device) for each in (moved["ids"], moved["pair"].left, moved["pair"].right[0].inside)} == {
        "cuda:1"
    }
    assert batch["ids"].device.type == "cpu"


class DeviceReads(TorchFunctionMode):
    """Takes the parameters, and all that is made from them, to be on a device. Counts who reads such a value."""

    READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"}

    def __init__(self, model):
        super().__init__()
        self.by_file, self.counting = collections.Counter(), False
        for each in model.parameters():
            each.on_device = True
        model.register_forward_hook(lambda module, given, result: self._mark(result))  # a fused head hides its work

    def _mark(self, result):
        for each in filter(torch.is_tensor, tree_leaves(result)):
            each.on_device = True

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if any(getattr(each, "on_device", False) for each in tree_leaves((arguments, keywords))):
            if getattr(function, "__name__", "") in self.READS:
                self.by_file[sys._getframe(1).f_code.co_filename] += self.counting
            self._mark(result)
        return result


@pytest.mark.parametrize("name", ["causal", "sft_packed", "dpo"])
def test_raysplit_adds_no_read_of_a_device_value_to_a_step(kit, name):
    trainer = RECIPES[name](replace(kit, settings={"gradient_accumulation_steps": 2, "logging_strategy": "no"}))
    reads = DeviceReads(trainer.model)

    class FromTheSecondUpdate(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            reads.counting = not control.should_training_stop

    trainer.add_callback(FromTheSecondUpdate())
    with reads:
        trainer.train()
    readers = {Path(file) for file in +reads.by_file}
    assert Path(hf.trainer.__file__) in readers  # its check for NaN
    assert not [file for file in readers if file.is_relative_to(Path(raysplit.__file__).parent)]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_passes_the_probe_and_trains_on_packs(kit, tmp_path, bits):
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    model.model.layers[0].input_layernorm.weight.data *= 3  # so that some tokens have outliers, and others none
    model.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    loading = {"quantization_config": hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})}
    args = kit.args(trl.SFTConfig, packing=True, max_length=48, model_init_kwargs=loading)
    adapter = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(str(tmp_path), args=args, peft_config=adapter, **kit.sets(lambda text: {"text": text}))
    assert kit.ready(trainer).train().metrics["stream/rows"] == 14
    assert all(each.any() for name, each in trainer.model.named_parameters() if "lora_B" in name)
    layer = trainer.model.base_model.model.model.layers[0].mlp.up_proj
    assert f"{bits}bit" in type(layer).__name__ and (bits == 4 or layer.state.threshold == 6)


def test_the_probe_shows_a_compiled_model_no_shape_of_its_own(kit):
    trainer, widths = packed(replace(kit, settings={"max_steps": 1})), []
    mlp = trainer.model.model.layers[0].mlp
    mlp.forward = torch.compile(mlp.forward, backend=lambda graph, given: widths.append(mlp.training) or graph.forward)
    trainer.train()
    assert widths and all(widths)


def test_an_adapter_is_resumed_through_the_host(kit, monkeypatch):
    kit.settings = {"save_strategy": "epoch", "num_train_epochs": 1}
    lora(kit).train()
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cuda")  # as where there is one
    assert lora(replace(kit, settings={"num_train_epochs": 2})).train(True).global_step == 6


def test_plan_takes_activation_offloading_with_no_gpu(settings, capsys):
    assert planned(capsys, *settings, "--activation_offloading")["rows"] == 600


def with_a_short_deadline(kit):
    kit.args(hf.TrainingArguments, ddp_timeout=1, deepspeed=tiny.zero(2))
    dist.barrier = lambda: shared_comm(30).at("the end", 30).gather()  # a group is of no use after a timeout
    dist.barrier()
    if dist.get_rank():
        return time.sleep(2)
    with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
        dist.all_reduce(torch.ones(1))
    return os.environ["DS_ACCELERATOR"]


def with_a_broken_network(kit):
    dist.all_reduce = lambda *_, **__: dist.group.WORLD.allreduce([])  # which gloo refuses
    kit.args(hf.TrainingArguments, deepspeed=tiny.zero(3))


@pytest.mark.cluster
def test_prepare_arguments_sets_the_deadline_and_the_accelerator_and_checks_the_network(ranks, kit):
    assert ranks(with_a_short_deadline, kit, world=2)[0] == "cpu"
    assert "Check that the nodes reach each other" in ranks.error(with_a_broken_network, kit, world=2)
