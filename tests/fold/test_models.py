"""Each architecture equals its unfolded self, or is declined. So does each kernel, and each kind of loss."""

import copy
from itertools import pairwise

import datasets
import peft
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from torch._subclasses import FakeTensorMode
from transformers import modeling_flash_attention_utils as flash

import raysplit
from raysplit.hf.fold import attention
from tests.fold.test_layout import folded
from tests.helpers import architectures, tiny
from tests.helpers.architectures import DISTINCT, build, computed_tokens, losses_and_gradients, trainer_of
from tests.helpers.jobs import logged

pytestmark = pytest.mark.slow

FOLDED = ("llama", "qwen2", "qwen3", "mistral", "mixtral", "gemma3_text", "gpt2", "deepseek_v3", "hunyuan_v1_dense")
DECLINED = {
    "bloom": "another attention kernel",
    "gpt_oss": "another attention kernel",
    "qwen3_next": "layers of the type linear_attention",
    "llama4_text": "layers of the type chunked_attention",
    "phimoe": "neither causal nor a sliding window",  # its kernel is not told of its window
    "opt": "padded rows gave other outputs",
    "nemotron": "do not pass keywords on",
    "bert": "not causal",
}


def checked(model, folder):
    """Asserts the stock losses and gradients. Returns the tokens that a batch took, and what was logged."""
    stock = list(losses_and_gradients(trainer_of(model, folder)))
    with logged() as messages:
        return architectures.tokens_computed_for(stock, model, folder), messages


@pytest.mark.parametrize("name", FOLDED)
def test_a_usual_model_is_folded_and_equals_itself(name, tmp_path):
    assert checked(build(name), tmp_path) == (DISTINCT, [])


@pytest.mark.parametrize("name", DECLINED)
def test_another_model_trains_as_it_is_and_one_line_says_why(name, tmp_path):
    tokens, (line,) = checked(build(name), tmp_path)
    assert tokens > DISTINCT and DECLINED[name] in line


@pytest.mark.soak
@pytest.mark.parametrize("name", architectures.ALL)
def test_every_architecture_equals_itself_or_is_declined(name, tmp_path):
    try:
        # In fp32, rounding tips one of CTRL's many ReLUs over zero, and that changes a gradient.
        model = build(name).double() if name == "ctrl" else build(name)
        stock = list(losses_and_gradients(trainer_of(model, tmp_path)))
        assert all(gradient.isfinite().all() for _, gradient in stock)
    except Exception as error:
        pytest.skip(f"it does not train at a small size: {error!r:.80}")
    with logged() as messages:
        tokens = architectures.tokens_computed_for(stock, model, tmp_path)
    assert (tokens == DISTINCT) == (not messages)
    in_bf16 = raysplit.prepare_trainer(trainer_of(model.float(), tmp_path, bf16=True)).raysplit.folds
    in_bf16.decide()
    assert bool(in_bf16.decoders) == (tokens == DISTINCT)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "no attention_dropout"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "batch's width"),
        ("phimoe", {"sliding_window": 4096}, "neither causal nor a sliding window"),  # longer than any probe
        ("olmo2", {"is_causal": False}, "not causal"),
    ],
)
def test_what_a_short_row_would_not_show_is_declined(name, settings, reason, tmp_path):
    with logged() as messages:
        raysplit.prepare_trainer(trainer_of(build(name, **settings), tmp_path)).raysplit.folds.decide()
    assert len(messages) == 1 and reason in messages[0]


@pytest.mark.parametrize("bf16", [False, True])
def test_a_faint_leak_between_tokens_is_found_also_among_experts(tmp_path, bf16):
    model = build("mixtral")
    model.model.layers[1].mlp.register_forward_hook(lambda _, given, made: made + 0.003 * given[0].roll(1, dims=1))
    with logged() as messages:
        raysplit.prepare_trainer(trainer_of(model, tmp_path, bf16=bf16)).raysplit.folds.decide()
    assert len(messages) == 1 and "MixtralForCausalLM is not folded" in messages[0]


def test_a_kernel_whose_gradients_are_wrong_is_not_used(tmp_path, monkeypatch):
    right = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *given: 2 * (made := right(*given)) - made.detach())
    assert "gradients were wrong" in checked(build("llama"), tmp_path)[1][0]


def varlen(query, key, value, query_bounds, key_bounds, window, scale):
    """What flash attention is documented to do."""
    parts = []
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        is_seen = (behind >= 0) & (behind <= (window[0] if window[0] >= 0 else d))
        own = (each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d]))
        parts.append(F.scaled_dot_product_attention(*own, is_seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def test_flash_attention_stays_the_kernel_of_a_user_who_chose_it(tmp_path, monkeypatch):
    calls = []

    def in_flash(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size=None
    ):
        assert causal and (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        calls.append(len(q))
        return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size or (-1, 0), softmax_scale)

    model = build("mistral").bfloat16()
    stock = list(losses_and_gradients(trainer_of(model, tmp_path)))
    monkeypatch.setattr(
        flash, "_lazy_imports", lambda *_, **__: (None, in_flash, None, flash._pad_input, flash._unpad_input)
    )
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    model.config._attn_implementation = "flash_attention_2"
    got = list(losses_and_gradients(raysplit.prepare_trainer(trainer_of(model, tmp_path))))
    assert calls[-8:] == [DISTINCT] * 8 and model.config._attn_implementation == "flash_attention_2"
    assert all((one - other).norm() < 0.05 * other.norm() for (_, one), (_, other) in zip(got, stock, strict=True))


@pytest.mark.parametrize("window", [None, 2])
def test_the_gpus_kernel_gets_arguments_that_torch_takes_and_that_mean_the_same(monkeypatch, window):
    layout, mask = folded([[1, 2, 3, 4], [1, 2, 5], [6]])
    fold = attention.Fold(layout, torch.Size(mask.shape), torch.device("cpu"), "sdpa")
    given = [torch.randn(6, 4, 8), torch.randn(8, 2, 8), torch.randn(8, 2, 8)]
    module = pytest.importorskip("torch.nn.attention.varlen")
    if "window_size" not in module.varlen_attn.__kwdefaults__:
        pytest.skip("this torch's kernel has no window, and the probe declines it")
    with FakeTensorMode(allow_non_fake_inputs=True):
        on_a_gpu = [torch.empty(each.shape, dtype=torch.bfloat16, device="cuda") for each in given]
        assert attention._by_varlen(fold, *on_a_gpu, 0.3, window).shape == (6, 4, 8)

    def documented(query, key, value, query_bounds, key_bounds, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (max_q, max_k, query_bounds.dtype, key_bounds.dtype) == (4, 4, torch.int32, torch.int32)
        return varlen(query, key, value, query_bounds, key_bounds, window_size, scale)

    monkeypatch.setattr(module, "varlen_attn", documented)
    kernels = attention._by_varlen, attention.by_segment
    torch.testing.assert_close(*(kernel(fold, *given, 0.3, window) for kernel in kernels))


ROWS = [{"input_ids": [9, 8, 7, *(4 + byte for byte in text.encode())]} for text in tiny.texts(12, 2, 12)]


def both_runs(model, folder, collator, kind=hf.Trainer, rows=ROWS, set_up=lambda trainer: None, **settings):
    """Asserts that rows in memory give the stock weights. Returns the share of tokens computed, and the log."""
    weights, counts = [], []
    for is_prepared in (False, True):
        args = tiny.arguments(hf.TrainingArguments, folder, per_device_train_batch_size=4, **settings)
        trainer = kind(copy.deepcopy(model), args, collator, datasets.Dataset.from_list(rows))
        set_up(trainer)
        with logged() as messages, computed_tokens(trainer.model) as tokens:
            (raysplit.prepare_trainer(trainer) if is_prepared else trainer).train()
        weights.append(tiny.weights(trainer.model))
        counts.append(sum(tokens))
    assert tiny.distance(*weights) < 1e-5 < tiny.distance(tiny.weights(model), weights[0]) / 100
    return counts[1] / counts[0], " ".join(messages)


def collator_of(side="right"):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    return hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_padding_on_the_left_still_predicts_each_first_token(tmp_path, name):
    share, said = both_runs(build(name), tmp_path, collator_of("left"))
    assert share < 0.85 and not said


def test_padding_that_a_loss_reads_is_computed(tmp_path):
    def with_labels_on_padding(rows):
        batch = collator_of()(rows)
        return {**batch, "labels": batch["input_ids"]}

    eager = build("llama", attn_implementation="eager")  # which lets padding on the left see everything
    classifier = hf.LlamaForSequenceClassification(build("llama", pad_token_id=3, num_labels=2).config)
    labelled = [{**row, "label": number % 2} for number, row in enumerate(ROWS)]
    for share, said in (
        both_runs(build("llama"), tmp_path, with_labels_on_padding),
        both_runs(eager, tmp_path, collator_of("left")),
        both_runs(classifier, tmp_path, hf.DataCollatorWithPadding(tiny.tokenizer()), rows=labelled),
    ):
        assert share == 1 and said.count("its loss is taken on padding too") == 1


class OwnLoss(hf.Trainer):
    penalty = 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        of_a_layer = outputs.hidden_states[1][inputs["attention_mask"] > 0].square().mean()
        return outputs.loss + of_a_layer + self.penalty * outputs.logits.square().mean()


def test_a_users_own_loss_is_folded_only_if_it_passes_over_the_padding_and_has_no_hooks(tmp_path):
    def run(set_up):
        return both_runs(build("llama"), tmp_path, collator_of(), OwnLoss, set_up=set_up)

    share, said = run(lambda trainer: None)
    assert share < 0.7 and not said
    share, said = run(lambda trainer: setattr(trainer, "penalty", 0.1))
    assert share == 1 and "taken on padding" in said
    share, said = run(lambda trainer: trainer.model.model.layers[0].register_forward_hook(lambda *_: None))
    assert share == 1 and "a hook inside the decoder" in said


def test_the_auxiliary_loss_of_experts_is_the_same(tmp_path):
    model = build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    assert both_runs(model, tmp_path, collator_of())[0] < 0.7


def test_a_batch_with_another_input_is_left_as_it_is(tmp_path):
    def with_types(rows):
        batch = collator_of()(rows)
        return {**batch, "token_type_ids": batch["input_ids"] % 2}

    share, said = both_runs(build("gpt2"), tmp_path, with_types)
    assert share == 1 and said.count("it has token_type_ids") == 1


def test_an_adapter_that_adds_tokens_is_declined(tmp_path):
    adapter = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    share, said = both_runs(peft.get_peft_model(build("llama"), adapter), tmp_path, collator_of())
    assert share == 1 and "no plain LoRA" in said


def test_neftune_has_the_noise_of_the_padded_batch_and_shares_nothing(tmp_path):
    model, noises = build("llama"), []
    clean = model.get_input_embeddings().weight.detach().clone()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: noises.append(-clean[given[0]]))

    def add_embeddings(module, given):
        noises[-1] += given[0].detach()

    model.model.layers[0].register_forward_pre_hook(add_embeddings)
    settings = {"neftune_noise_alpha": 5.0, "per_device_train_batch_size": 12, "max_steps": 1}
    args = tiny.arguments(hf.TrainingArguments, tmp_path, **settings)
    raysplit.prepare_trainer(hf.Trainer(model, args, collator_of(), datasets.Dataset.from_list(ROWS))).train()
    lengths = [len(row["input_ids"]) for row in ROWS]
    assert noises[-1].shape == (1, sum(lengths), 32)
    assert noises[-1].abs().max() == pytest.approx(5 / (max(lengths) * 32) ** 0.5, rel=0.01)


def test_the_probe_draws_no_random_numbers_and_generating_or_saving_shows_no_trace(tmp_path):
    def run(fold):
        model, texts = build("llama"), []

        class Generate(hf.TrainerCallback):
            def on_step_end(self, *_, **__):
                prompts = collator_of("left")(ROWS[:3])
                del prompts["labels"]
                texts.append(model.generate(**prompts, max_new_tokens=4, do_sample=True, use_cache=True).tolist())

        args = tiny.arguments(trl.SFTConfig, tmp_path / str(fold), save_strategy="epoch", num_train_epochs=1)
        data = raysplit.as_dataset([pa.Table.from_pylist(ROWS)], num_rows=len(ROWS))
        trainer = trl.SFTTrainer(model, args, None, data, processing_class=tiny.tokenizer(), callbacks=[Generate()])
        shared = raysplit.prepare_trainer(trainer, fold=fold).train().metrics["stream/shared"]
        hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()]
        saved = (tmp_path / str(fold) / "checkpoint-2" / "config.json").read_text()
        return shared, (texts, hooks, saved, model.config._attn_implementation)

    (shared, got), (not_shared, wanted) = run(True), run(False)
    assert got == wanted and shared > 0.2 and not_shared == 0


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("by_trl", [False, True])
def test_rows_that_are_joined_and_not_packed_are_probed_too(models, tmp_path, is_streamed, by_trl):
    rows = raysplit.as_dataset([pa.Table.from_pylist(ROWS)]) if is_streamed else datasets.Dataset.from_list(ROWS)
    if by_trl:
        args = tiny.arguments(trl.SFTConfig, tmp_path, padding_free=True, max_length=None, max_steps=1)
        trainer = trl.SFTTrainer(str(models / "bloom"), args, train_dataset=rows)
    else:
        args = tiny.arguments(hf.TrainingArguments, tmp_path, max_steps=1)
        trainer = hf.Trainer(build("bloom"), args, hf.DataCollatorWithFlattening(), rows)
    with pytest.raises(raysplit.RaysplitError, match="would attend to each other.*Turn padding_free off"):
        raysplit.prepare_trainer(trainer).train()


@pytest.mark.parametrize("name", ["lfm2_moe", "mixtral"])
def test_in_bf16_packs_are_refused_for_experts_that_leak_and_only_for_those(tmp_path, name):
    settings = {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1} if name == "lfm2_moe" else {}
    packs = raysplit.iter_torch_batches([pa.Table.from_pylist(ROWS)], batch_size=2, packing=raysplit.Packing(32))
    args = tiny.arguments(hf.TrainingArguments, tmp_path, bf16=True, max_steps=1, per_device_train_batch_size=2)
    model = build(name, initializer_range=0.02, **settings)
    trainer = raysplit.prepare_trainer(hf.Trainer(model, args, train_dataset=packs))
    if name == "mixtral":
        assert trainer.train().global_step == 1
    else:
        with pytest.raises(raysplit.RaysplitError, match="would attend to each other"):
            trainer.train()
