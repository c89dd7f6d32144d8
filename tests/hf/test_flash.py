"""Packed batches through transformers' own flash-attention dispatch, with a plain reference in place of the kernel."""

from itertools import pairwise

import pyarrow as pa
import pytest
import torch
import transformers as hf
from transformers import modeling_flash_attention_utils as flash

import raysplit
from tests.helpers import tiny
from tests.hf.test_trainer import ROWS


def attend(q, k, v, causal=True, softmax_scale=None, **_):
    heads_first = (each.transpose(-3, -2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=causal, scale=softmax_scale
    ).transpose(-3, -2)


def attend_within(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    return torch.cat(
        [attend(q[a:b], k[a:b], v[a:b], causal, softmax_scale) for a, b in pairwise(cu_seqlens_q.tolist())]
    )


@pytest.fixture
def model(models, monkeypatch):
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: (attend, attend_within, None, None, None))
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    model = hf.AutoModelForCausalLM.from_pretrained(models / "llama", dtype=torch.bfloat16)
    model.config._attn_implementation = "flash_attention_2"
    return model


def packs(flatten):
    packing = raysplit.Packing(40, flatten=flatten)
    return raysplit.iter_torch_batches([pa.Table.from_pylist(ROWS)], batch_size=2, packing=packing)


def test_a_flattened_batch_is_what_transformers_own_collator_makes_and_keeps_its_documents_apart(model):
    theirs, seen = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True), []
    for batch in packs(flatten=True):
        documents = batch["input_ids"][0].tensor_split(batch["cu_seq_lens_q"][1:-1].long())
        wanted = theirs([{"input_ids": each.tolist()} for each in documents])
        torch.testing.assert_close(batch, wanted | {"use_cache": False})
        alone = torch.cat([model(each[None]).logits for each in documents], dim=1)
        torch.testing.assert_close(model(**batch).logits, alone, atol=2e-2, rtol=0)
        seen += [each.tolist() for each in documents]
    assert sorted(seen) == sorted(row["input_ids"] for row in ROWS)


def test_the_probe_finds_that_a_batch_of_two_packs_needs_flatten(model, tmp_path):
    args = tiny.arguments(hf.TrainingArguments, tmp_path, per_device_train_batch_size=2, max_steps=1)
    with pytest.raises(raysplit.RaysplitError, match=r"Packing\(flatten=True\)"):
        raysplit.prepare_trainer(hf.Trainer(model, args, train_dataset=packs(flatten=False))).train()
    assert raysplit.prepare_trainer(hf.Trainer(model, args, train_dataset=packs(flatten=True))).train().global_step == 1
