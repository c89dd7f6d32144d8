"""Rows to batches through `as_dataset`, TRL's maps, packing and its collator, against TRL's own streaming path."""

import statistics
import tempfile
import time

import datasets
import pyarrow as pa
import transformers
import trl

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, ratio, seconds, spread, take_turns

ROWS, TURNS = 4000, 5
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def measure():
    table, tokenizer = pa.table({"text": data.gsm8k_texts()[:ROWS]}), data.tokenizer()
    with tempfile.TemporaryDirectory() as folder:

        def epoch(packing, ours):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZES))
            settings = {
                "use_cpu": True,
                "bf16": False,
                "report_to": "none",
                "max_steps": 1,
                "dataloader_pin_memory": False,
            }
            args = trl.SFTConfig(folder, packing=packing, max_length=1024, **settings)
            rows = raysplit.as_dataset([table]) if ours else datasets.Dataset(table).to_iterable_dataset()
            trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
            loader = (raysplit.prepare_trainer(trainer) if ours else trainer).get_train_dataloader()
            return seconds(lambda: sum(1 for _ in loader), time.process_time)

        for packing in (True, False):
            times = take_turns(
                {"ours": lambda on=packing: epoch(on, True), "TRL": lambda on=packing: epoch(on, False)}, TURNS
            )
            gain, speed = ratio(times, "TRL", "ours"), ROWS / statistics.median(times["ours"])
            result = f"{gain:.2f}x TRL's ({speed:,.0f} rows a CPU second), {spread(times, 'TRL', 'ours')}"
            yield Figure(f"text to batches, packing={packing}", result, "at least 1x", gain >= 1)
