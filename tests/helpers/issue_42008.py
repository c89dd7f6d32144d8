"""The jobs that ray-project/ray#42008 describes, on the stock stack and on raysplit."""

from datetime import timedelta

import datasets as hf_datasets
import ray
import ray.train
import torch.distributed as dist
import transformers as hf
import trl
from ray.train.huggingface.transformers import RayTrainReportCallback

import raysplit
from tests.helpers import tiny

TRAINING_ROWS = 23


def datasets(folder):
    lines = [
        "编号,内容",
        *(f"{number},第{number}条：{'很好' * (1 + number % 5)}" for number in range(TRAINING_ROWS + 7)),
    ]
    (folder / "评论.csv").write_text("\n".join(lines), encoding="utf-8")
    train, validation = ray.data.read_csv(str(folder / "评论.csv")).train_test_split(7)
    texts = ["short"] * 20 + ["a long row " * 5] * 40
    uneven = ray.data.from_items([{"text": text} for text in texts], override_num_blocks=3)
    return {"train": train, "validation": validation, "raysplit": uneven, "stock": uneven}


def second_script(kit, batch_size=2, **settings):
    """Plain `Trainer`, with nothing of raysplit's but `iter_torch_batches` and `prepare_trainer`."""
    tokenizer = tiny.tokenizer()

    def tokenize(batch):
        encoded = tokenizer(list(batch["内容"]), padding="longest", return_tensors="np")
        return {**encoded, "labels": encoded["input_ids"].copy()}

    def batches(name, **arguments):
        shard = ray.train.get_dataset_shard(name)
        return raysplit.iter_torch_batches(shard, batch_size=batch_size, collate_fn=tokenize, **arguments)

    hf.integrations.deepspeed.unset_hf_deepspeed_config()
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("gpt2"))
    config = {
        **tiny.zero(2, offload_optimizer={"device": "cpu"}),
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {
            "type": "WarmupLR",
            "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
        },
    }
    args = hf.TrainingArguments(
        str(kit.output / "second"),
        per_device_train_batch_size=2,
        num_train_epochs=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        warmup_steps=2,
        disable_tqdm=True,
        deepspeed=config,
        **settings,
    )
    train, validation = batches("train", local_shuffle_buffer_size=8), batches("validation")
    trainer = hf.Trainer(model, args, train_dataset=train, eval_dataset=validation)
    trainer.add_callback(RayTrainReportCallback())
    raysplit.prepare_trainer(trainer).train()
    return trainer.state, sum(isinstance(each, RayTrainReportCallback) for each in trainer.callback_handler.callbacks)


def stock_zero3(kit):
    """Must run before anything in its process has started DeepSpeed's comm layer."""
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    args = tiny.arguments(hf.TrainingArguments, kit.output, deepspeed=tiny.zero(3), **sizes)
    return hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")), args


def packed_epoch(kit, stack):
    """Equal rows on each worker, short on one and long on the others."""
    shard = ray.train.get_dataset_shard(stack)
    settings = {"packing": True, "max_length": 64, "per_device_train_batch_size": 1}
    if stack == "raysplit":
        args = raysplit.prepare_arguments(tiny.arguments(trl.SFTConfig, kit.output, num_train_epochs=1, **settings))
        trainer = trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=raysplit.as_dataset(shard))
        return raysplit.prepare_trainer(trainer).train().metrics["stream/rows"]
    # The deadline. Ray's default is 30 minutes.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
    data = hf_datasets.IterableDataset.from_generator(lambda: iter(shard.iter_rows()))
    args = tiny.arguments(trl.SFTConfig, kit.output, max_steps=20, **settings)
    trainer = trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=data)
    return ray.train.huggingface.transformers.prepare_trainer(trainer).train().global_step
