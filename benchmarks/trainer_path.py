"""Rows to batches through `as_dataset`, TRL's maps, packing and its collator, against TRL's own streaming path."""

import statistics
import tempfile
import time
from functools import partial

import datasets
import pyarrow as pa
import transformers
import trl

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, ratio, seconds, spread, take_turns

ROWS, TURNS = 4000, 5
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TARGETS = {("text", True): 1.5, ("chats", True): 1.4, ("text", False): 1.3}  # by the rows, and whether they are packed


def tables():
    texts = data.gsm8k_texts()[:ROWS]
    pairs = (text.split("\n", 1) for text in texts)
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]
    return {"text": pa.table({"text": texts}), "chats": pa.table({"messages": chats})}


def loader_of(table, tokenizer, packing, is_ours, folder):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZES))
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "max_steps": 1, "dataloader_pin_memory": False}
    args = trl.SFTConfig(folder, packing=packing, max_length=1024, **settings)
    rows = raysplit.as_dataset([table]) if is_ours else datasets.Dataset(table).to_iterable_dataset()
    trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    return (raysplit.prepare_trainer(trainer) if is_ours else trainer).get_train_dataloader()


def epoch(*settings):
    with tempfile.TemporaryDirectory() as folder:
        loader = loader_of(*settings, folder)
        return seconds(lambda: sum(1 for _ in loader), time.process_time)


def measure():
    rows, tokenizer = tables(), data.tokenizer()
    for (kind, packing), target in TARGETS.items():
        one = partial(epoch, rows[kind], tokenizer, packing)
        times = take_turns({"ours": partial(one, True), "TRL": partial(one, False)}, TURNS)
        gain, speed = ratio(times, "TRL", "ours"), ROWS / statistics.median(times["ours"])
        result = f"{gain:.2f}x TRL's ({speed:,.0f} rows a CPU second), {spread(times, 'TRL', 'ours')}"
        yield Figure(f"{kind} to batches, packing={packing}", result, f"at least {target}x", gain >= target)
