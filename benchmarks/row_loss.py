"""The share of a training step that goes to each row's own loss, with a model of SmolLM2-135M's shape."""

import contextlib
import statistics
import tempfile
import time
from unittest import mock

import pyarrow as pa
import transformers
import trl

import raysplit
from benchmarks import data
from benchmarks.harness import Figure
from raysplit.hf.train import row_loss

STEPS = 5
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


@contextlib.contextmanager
def timing(owner, name, times):
    function = getattr(owner, name)

    def timed(*arguments, **keywords):
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        times.append(time.perf_counter() - began)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def share_of_a_step(trainer):
    steps, finding_rows, summing = [], [], []
    trainer.remove_callback(transformers.PrinterCallback)
    with (
        timing(raysplit.prepare_trainer(trainer), "training_step", steps),
        timing(row_loss.RowLosses, "_measure", finding_rows),
        timing(row_loss, "_of_tokens", summing),
    ):
        trainer.train()
    return statistics.median((a + b) / step for a, b, step in zip(finding_rows, summing, steps, strict=True))


def measure():
    tokenizer, texts = data.tokenizer(), data.gsm8k_texts()[:64]
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=30, **SIZES)
    model = transformers.LlamaForCausalLM(config)
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    usual = {"use_cpu": True, "bf16": False, "optim": "sgd", "max_steps": STEPS, "per_device_train_batch_size": 1}
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as packed:
        tokens = raysplit.as_dataset([pa.table({"input_ids": tokenizer(texts)["input_ids"]})])
        args = transformers.TrainingArguments(plain, **quiet, **usual)
        shares = {"Trainer, from the logits": share_of_a_step(transformers.Trainer(model, args, data.pad, tokens))}
        args = trl.SFTConfig(packed, packing=True, max_length=256, gradient_checkpointing=False, **quiet, **usual)
        rows = raysplit.as_dataset([pa.table({"text": texts})])
        shares["packed SFT"] = share_of_a_step(trl.SFTTrainer(model, args, None, rows, processing_class=tokenizer))
    for name, share in shares.items():
        yield Figure(f"each row's loss, as a share of a step: {name}", f"{share:.2%}", "under 2%", share < 0.02)
