"""`deepspeed_config` as a world of one, and the batch arithmetic for any world. `test_jobs.py` trains with it."""

import copy
import json

import pytest
import transformers as hf

import raysplit
from raysplit.zero.config import batch_sizes
from tests.helpers.places import ROOT

ZERO3 = ROOT / "configs" / "zero3.json"


def test_auto_values_equal_those_that_trainer_picks(tmp_path):
    from transformers.integrations import deepspeed as integration

    given = json.loads(ZERO3.read_text()) | {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {"params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")},
    }
    values = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 3e-4}
    values |= {"weight_decay": 0.1, "adam_epsilon": 1e-7, "max_grad_norm": 0.5, "warmup_steps": 5, "max_steps": 50}
    model = hf.LlamaModel(hf.LlamaConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=0, vocab_size=8))
    before = copy.deepcopy(given)
    got = raysplit.deepspeed_config(given, model=model, adam_betas=(0.9, 0.999), **values)
    args, wanted = hf.TrainingArguments(tmp_path, use_cpu=True, **values), integration.HfTrainerDeepSpeedConfig(given)
    integration.unset_hf_deepspeed_config()
    wanted.trainer_config_process(args)
    wanted.trainer_config_finalize(args, model, 50)
    assert got == wanted.config
    assert given == before


def test_every_auto_that_is_left_is_listed_with_its_fix():
    with pytest.raises(raysplit.RaysplitError) as caught:
        raysplit.deepspeed_config(json.loads(ZERO3.read_text()) | {"new": {"knob": "auto"}}, bf16=True)
    for line in (
        "train_batch_size: pass per_device_train_batch_size=",
        "gradient_clipping: pass max_grad_norm=",
        "zero_optimization.reduce_bucket_size: pass model=",
        "new.knob: write a value in the config",
    ):
        assert line in str(caught.value)
    assert "16" not in str(caught.value)


def test_a_total_that_does_not_fit_shows_the_sum_and_the_values_that_would():
    with pytest.raises(ValueError, match=r"4 x accumulation 2 x 3 workers = 24.*1 x 4, 2 x 2, 4 x 1\."):
        batch_sizes({"train_batch_size": 12}, 3, 4, 2)
    assert batch_sizes({"train_batch_size": 12}, 3, 2, None)["gradient_accumulation_steps"] == 2


def test_a_config_saved_with_a_byte_order_mark_reads_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "zero.json").write_text('{"train_batch_size": 2}', encoding="utf-8-sig")
    assert raysplit.deepspeed_config(tmp_path / "zero.json")["train_micro_batch_size_per_gpu"] == 2
    with pytest.raises(ValueError, match="gone.json.*cannot be read"):
        raysplit.deepspeed_config(tmp_path / "gone.json")
