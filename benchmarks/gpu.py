"""`python -m benchmarks.gpu`: real training on one device, with no Ray. raysplit with no setting, against stock TRL.

The peers are TRL with its defaults, and TRL at its best by hand: no padding, a variable-length kernel, and one batch
for each update. They get their rows tokenised in advance. With no GPU, a tiny model trains on the same rows.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from typing import NamedTuple

import datasets
import pyarrow as pa
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import trl

import raysplit
from benchmarks import gpu_rows
from benchmarks.harness import Figure, ratio, spread, take_turns

HAS_GPU = torch.cuda.is_available()
OURS, DEFAULTS, BY_HAND = "raysplit", "the defaults", "the best by hand"
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_ZERO3 = os.path.join(os.path.dirname(__file__), "..", "configs", "zero3.json")


class Setup(NamedTuple):
    sizes: tuple  # of a Llama with random weights
    has_lora: bool = False  # and is then in bf16, with activation checkpointing
    deepspeed: str | None = None


_1B = (49152, 2048, 8192, 16, 32, 8)
SETUPS = {
    "8b-lora": Setup((49152, 4096, 14336, 32, 32, 8), has_lora=True),
    "1b-ddp": Setup(_1B),
    "1b-zero3": Setup(_1B, deepspeed=_ZERO3),
    "tiny": Setup((gpu_rows.VOCABULARY, 96, 384, 3, 2, 1)),
    "tiny-lora": Setup((gpu_rows.VOCABULARY, 96, 384, 3, 2, 1), has_lora=True),
    "tiny-zero3": Setup((gpu_rows.VOCABULARY, 96, 384, 3, 2, 1), deepspeed=_ZERO3),
}
# For the 8B model. Against the best by hand, any other kind of rows has 0.97.
TARGETS = {
    ("t0", DEFAULTS): 3.5,
    ("chats", DEFAULTS): 1.9,
    ("long-pairs", DEFAULTS): 2.7,
    ("shots", BY_HAND): 3.5,
    ("packs-8192", DEFAULTS): 1.45,
}


def _variable_length(module, query, key, value, attention_mask, scaling=None, **keywords):
    """What a user would register, who has no flash-attn."""
    bounds = keywords["cu_seq_lens_q"]
    groups = query.shape[1] // key.shape[1]
    by_token = [each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value)]
    if HAS_GPU:
        from torch.nn.attention.varlen import varlen_attn

        grouped = {"enable_gqa": groups > 1} if "enable_gqa" in varlen_attn.__kwdefaults__ else {}
        longest = keywords["max_length_q"]
        output = varlen_attn(*by_token, bounds, bounds, longest, longest, scale=scaling, window_size=(-1, 0), **grouped)
    else:
        lengths = [stop - start for start, stop in pairwise(bounds.tolist()) if stop > start]
        documents = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in by_token), strict=True)
        parts = [
            F.scaled_dot_product_attention(*each, is_causal=True, scale=scaling, enable_gqa=True) for each in documents
        ]
        output = torch.cat(parts, 2)[0].transpose(0, 1)
    return output.unflatten(0, (query.shape[0], -1)), None


hf.AttentionInterface.register("variable_length", _variable_length)


def model_of(setup, attention):
    config = hf.LlamaConfig(**dict(zip(_SIZES, setup.sizes, strict=True)), max_position_embeddings=8192, **gpu_rows.IDS)
    dtype = torch.bfloat16 if setup.has_lora and HAS_GPU else torch.float32
    torch.manual_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)


def trainer_of(setup, work, way, folder):
    settings = dict(work.settings)
    is_by_hand = way == BY_HAND
    if is_by_hand:
        settings["per_device_train_batch_size"] *= settings.pop("gradient_accumulation_steps", 1)
    if is_by_hand and work.method == "SFT":  # DPO has no such settings
        settings |= {"padding_free": True} if settings.get("packing") else {"padding_free": True, "max_length": None}
    checkpointing = "activation" if hasattr(hf.TrainingArguments, "activation_checkpointing") else "gradient"
    settings |= {f"{checkpointing}_checkpointing": setup.has_lora, "bf16": HAS_GPU, "use_cpu": not HAS_GPU}
    settings |= {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    settings |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    args = getattr(trl, f"{work.method}Config")(folder, learning_rate=1e-4, deepspeed=setup.deepspeed, **settings)
    if way == OURS:
        raysplit.prepare_arguments(args)
        blocks = [pa.Table.from_pylist(work.rows[start : start + 256]) for start in range(0, len(work.rows), 256)]
        rows = raysplit.as_dataset(blocks, num_rows=len(work.rows))
    else:
        rows = datasets.Dataset.from_list(work.rows)
    attention = "variable_length" if is_by_hand and work.method == "SFT" else "sdpa"
    more = {}
    if setup.has_lora:
        import peft

        more["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    elif work.method == "DPO":
        more["ref_model"] = model_of(setup, attention)
    kind = getattr(trl, f"{work.method}Trainer")
    trainer = kind(model_of(setup, attention), args=args, train_dataset=rows, processing_class=work.tokenizer, **more)
    trainer.remove_callback(hf.PrinterCallback)
    return raysplit.prepare_trainer(trainer) if way == OURS else trainer


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    steps: float  # in an update
    computed: int  # tokens, by the trained model's layers
    loss: float  # over the whole run


class Clock(hf.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.began = self._now()

    def on_train_end(self, *_, **__):
        self.seconds = self._now() - self.began

    def _now(self):
        if HAS_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()


def train(setup, work, way):
    gc.collect()
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    computed = []

    def count(module, given):
        if torch.is_grad_enabled():
            computed.append(given[0].numel())

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(setup, work, way, folder)
        trainer.add_callback(clock := Clock())
        trainer.model.get_input_embeddings().register_forward_pre_hook(count)
        output = trainer.train()
    if setup.deepspeed:
        trainer.deepspeed.destroy()
    peak = torch.cuda.max_memory_allocated() if HAS_GPU else 0
    return Result(clock.seconds, peak, len(computed) / output.global_step, sum(computed), output.training_loss)


def compare(name, kind, work, turns):
    setup = SETUPS[name]
    ways = []
    for way in (OURS, DEFAULTS, BY_HAND):
        try:
            train(setup, work if HAS_GPU else work._replace(rows=work.rows[:2]), way)  # each new shape costs at first
            ways.append(way)
        except torch.OutOfMemoryError:
            yield Figure(f"{name}, {kind}: {way}", "does not fit", met=way != OURS)
    results = take_turns({way: lambda way=way: train(setup, work, way) for way in ways}, turns)
    medians = {way: Result(*map(statistics.median, zip(*each, strict=True))) for way, each in results.items()}
    tokens = work.tokens()
    for way, each in medians.items():
        memory = f"{each.peak_bytes / 2**30:.1f} GiB, " * HAS_GPU
        counts = f"{each.steps:.2f} steps an update, computes {each.computed / tokens:.2f} of the tokens"
        # TRL packs other documents together, so its updates differ a little.
        tolerance = 1e-2 if HAS_GPU or work.settings.get("packing") else 1e-4
        is_same = abs(each.loss / medians[ways[0]].loss - 1) < tolerance
        result = f"{tokens / each.seconds:,.0f} tokens/s, {memory}{counts}, loss {each.loss:.4f}"
        yield Figure(f"{name}, {kind}: {way}", result, "the same loss", is_same)
    times = {way: [each.seconds for each in own] for way, own in results.items()}
    for peer in ways[1:] if OURS in ways else ():
        gain = ratio(times, peer, OURS)
        target = TARGETS.get((kind, peer)) if name == "8b-lora" else None
        target = target or (0.97 if peer == BY_HAND and HAS_GPU else None)
        result = f"{gain:.2f}x, {spread(times, peer, OURS)}"
        yield Figure(f"{name}, {kind}: against {peer}", result, f"{target}x" if target else "", gain >= (target or 0))


def join_a_group():
    """With one, `Trainer` takes DDP's path also on a single GPU."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("nccl" if HAS_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--setup", choices=SETUPS, help="by default the three large ones, or with no GPU the tiny one")
    parser.add_argument("--rows", nargs="+", choices=gpu_rows.KINDS, default=list(gpu_rows.KINDS))
    parser.add_argument("--updates", type=int, default=12 if HAS_GPU else 3)
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()
    if HAS_GPU and not flags.setup:  # DeepSpeed changes its process for good
        words = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--setup"]
        return max(subprocess.call([*words, name]) for name in SETUPS if "tiny" not in name)
    datasets.disable_progress_bars()
    hf.logging.set_verbosity_error()
    join_a_group()
    print(f"\n## {torch.cuda.get_device_name() if HAS_GPU else 'CPU'}\n\n| measure | result | target |\n|---|---|---|")
    missed = False
    for kind in flags.rows:
        for figure in compare(flags.setup or "tiny", kind, gpu_rows.KINDS[kind](flags.updates), flags.turns):
            print(figure, flush=True)
            missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
