"""`make gpu-test`. These need torch, transformers, accelerate and datasets, and no Ray, TRL or DeepSpeed.

On a machine with no GPU, those that can run on the CPU do, so that they are known to work when one is found.
"""

import datasets
import pyarrow as pa
import pytest
import torch
import transformers as hf

import raysplit
from tests.helpers import architectures, tiny
from tests.helpers.devices import DEVICE, HAS_GPU

FLASH = {
    "flash_attention_2": hf.utils.is_flash_attn_2_available,
    "flash_attention_3": hf.utils.is_flash_attn_3_available,
}
GPU_KERNELS = ["flex_attention", *(name for name, is_installed in FLASH.items() if is_installed())] if HAS_GPU else []
ROWS = [{"input_ids": [4 + byte for byte in text.encode()]} for text in tiny.texts(21, shortest=4, longest=12)]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_batches_reach_the_gpu_through_pinned_memory():
    shard = [pa.table({"id": range(10), "text": ["a"] * 10})]
    assert all(batch["id"].is_pinned() for batch in raysplit.iter_torch_batches(shard, pin_memory=True))
    (batch,) = raysplit.iter_torch_batches(shard, pin_memory=True, device="cuda")
    assert batch["id"].is_cuda and batch["id"].tolist() == list(range(10)) and batch["text"] == ["a"] * 10


@pytest.mark.parametrize("kernel", ["sdpa", "eager", *GPU_KERNELS])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_documents_give_the_logits_that_they_give_alone(folder, flatten, dtype, kernel):
    if kernel.startswith("flash") and not (flatten and dtype == torch.bfloat16):
        pytest.skip("flash attention takes flattened packs in half precision")
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "llama", dtype=dtype, attn_implementation=kernel)
    plain = hf.AutoModelForCausalLM.from_pretrained(folder / "llama", dtype=dtype, attn_implementation="eager")
    model, plain = model.to(DEVICE), plain.to(DEVICE)
    packing, seen = raysplit.Packing(40, flatten=flatten), 0
    for batch in raysplit.iter_torch_batches(
        [pa.Table.from_pylist(ROWS)], batch_size=2, packing=packing, device=DEVICE
    ):
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:].cpu()
        logits = model(**batch).logits.flatten(0, 1)
        for tokens, packed in zip(
            *(each.tensor_split(starts) for each in (batch["input_ids"].flatten(), logits)), strict=True
        ):
            if tokens.any():
                seen += 1
                tolerance = 1e-4 if dtype == torch.float32 else 5e-2
                torch.testing.assert_close(packed, plain(tokens[None]).logits[0], atol=tolerance, rtol=0)
    assert seen == len(ROWS)


def trainer_for(folder, output, data, name="llama", collator=None, **settings):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings = {**sizes, "use_cpu": not HAS_GPU, "train_sampling_strategy": "sequential", **settings}
    args = raysplit.prepare_arguments(tiny.arguments(hf.TrainingArguments, output, **settings))
    return hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(folder / name), args, collator, data)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_trainer_in_a_process_group_equals_the_stock_one(folder, tmp_path, group, bf16):
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    sets = raysplit.as_dataset([pa.Table.from_pylist(ROWS)], num_rows=len(ROWS)), datasets.Dataset.from_list(ROWS)
    got, wanted = (trainer_for(folder, tmp_path, data, collator=collator, bf16=bf16) for data in sets)
    before = tiny.weights(got.model)
    raysplit.prepare_trainer(got).train(), wanted.train()
    after = tiny.weights(got.model)
    assert got.model.device.type == DEVICE and tiny.distance(before, after) > 2e-2
    assert tiny.distance(after, tiny.weights(wanted.model)) < (5e-3 if bf16 else 1e-5)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_in_bf16_the_probe_passes_a_clean_model_and_refuses_bloom(folder, tmp_path, name):
    packs = raysplit.iter_torch_batches([pa.Table.from_pylist(ROWS)], batch_size=2, packing=raysplit.Packing(40))
    trainer = raysplit.prepare_trainer(trainer_for(folder, tmp_path, packs, name, bf16=True, max_steps=1))
    if name == "llama":
        assert trainer.train().global_step == 1
    else:
        with pytest.raises(raysplit.RaysplitError, match="would attend to each other"):
            trainer.train()


@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral"])  # all with grouped keys, and the last with a window
@pytest.mark.parametrize("checkpointing", [False, True])
def test_in_bf16_a_fold_gives_gradients_as_near_to_those_of_fp32_as_the_stock_ones(tmp_path, name, checkpointing):
    def gradients(bf16, fold):
        model = architectures.build(name, hidden_size=256, head_dim=64, initializer_range=0.05)
        if checkpointing:
            model.gradient_checkpointing_enable()
        trainer = architectures.trainer_of(model, tmp_path, use_cpu=not HAS_GPU, bf16=bf16)
        trainer = raysplit.prepare_trainer(trainer, fold=fold)
        trainer.model = trainer.model_wrapped = trainer.accelerator.prepare_model(model)
        with architectures.computed_tokens(model) as counts:
            found = torch.cat([gradient for _, gradient in architectures.losses_and_gradients(trainer)])
        assert (counts == [architectures.DISTINCT] * 2) == fold
        return found

    exact = gradients(False, False)
    stock, folded = ((gradients(True, fold) - exact).norm() / exact.norm() for fold in (False, True))
    assert 0 < folded < 1.3 * stock < 0.1
