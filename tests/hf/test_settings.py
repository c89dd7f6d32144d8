"""No setting that bears on data, order or resuming is ignored in silence."""

import dataclasses

import datasets
import pyarrow as pa
import pytest
import torch
import transformers as hf
import trl

import raysplit
from raysplit.hf.train.effects import IN_EFFECT, WITHOUT_EFFECT
from tests.files.test_pieces import opened
from tests.helpers import tiny
from tests.helpers.collating import collated
from tests.helpers.commands import write_rows
from tests.hf.test_trainer import ROWS as TOKENS
from tests.hf.test_trainer import assert_same_run, build

# The model, the optimizer, logs and the Hub: `Trainer` acts on these whatever the data is.
NOT_ABOUT_DATA = """
    output_dir learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1
    adam_beta2 adam_epsilon optim_target_modules max_grad_norm label_smoothing_factor bf16 fp16 bf16_full_eval
    fp16_full_eval tf32 activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
    liger_kernel_config use_cache neftune_noise_alpha torch_empty_cache_steps logging_strategy logging_steps
    logging_first_step log_on_each_node logging_nan_inf_filter log_level log_level_replica disable_tqdm report_to
    run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
    eval_on_start push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
    metric_for_best_model greater_is_better use_cpu ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed debug skip_memory_metrics do_train do_eval
    do_predict local_rank predict_with_generate generation_max_length generation_num_beams generation_config
    model_init_kwargs trust_remote_code router_aux_loss_coef loss_type activation_offloading disable_dropout
    loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing beta use_weighting discopop_tau
    sync_ref_model ref_model_mixup_alpha ref_model_sync_steps center_rewards_coefficient
""".split()  # noqa: SIM905
ROWS = [pa.table({"n": range(40)})]


@pytest.mark.parametrize("kind", [hf.Seq2SeqTrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.RewardConfig])
def test_every_field_has_been_classed(kind):
    assert {each.name for each in dataclasses.fields(kind)} - {*IN_EFFECT, *WITHOUT_EFFECT, *NOT_ABOUT_DATA} == set()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, None),
        ({"dataloader_num_workers": 2, "dataloader_prefetch_factor": 4}, "dataloader_prefetch_factor"),
        ({"accelerator_config": {"split_batches": True}}, "accelerator_config's split_batches"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last in evaluation"),
        ({"data_seed": 3}, "data_seed"),
    ],
)
def test_a_setting_that_does_nothing_gets_one_warning(models, tmp_path, caplog, settings, name):
    build(models, tmp_path, True, **settings)
    said = [
        record.getMessage().partition(" has no effect")[0] for record in caplog.records if record.name == "raysplit"
    ]
    assert said == ([name] if name else [])


def test_data_seed_and_not_seed_sets_the_order(tmp_path):
    first, same, other = (
        collated(raysplit.as_dataset(ROWS).shuffle(), tmp_path, seed=seed, data_seed=data_seed)
        for seed, data_seed in ((1, 5), (2, 5), (1, 6))
    )
    assert first == same != other


class TablesInTurn:
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("tables", "shuffled", "strategy", "warned"),
    [
        (TablesInTurn(), False, "random", 1),
        (TablesInTurn(), True, "random", 0),
        (TablesInTurn(), False, "sequential", 0),
        (ROWS, False, "random", 0),  # a list is shuffled throughout
    ],
)
def test_a_training_set_that_gets_only_a_buffer_gets_one_warning(tmp_path, caplog, tables, shuffled, strategy, warned):
    data = raysplit.as_dataset(tables, num_rows=40)
    collated(data.shuffle() if shuffled else data, tmp_path, train_sampling_strategy=strategy, num_train_epochs=2)
    assert caplog.text.count("Nothing shuffles the training set") == warned


def test_resume_from_checkpoint_in_the_arguments_resumes(models, tmp_path):
    unbroken = build(models, tmp_path, True, save_strategy="steps", save_steps=4)
    unbroken.train()
    resumed = build(models, tmp_path, True, resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    resumed.train()
    assert_same_run(resumed, unbroken)
    assert resumed.raysplit_call.run.stats.by_rank[0].rows == len(TOKENS) - 2 * 4  # of the second epoch


class OwnLoaders(hf.Trainer):
    def _get_train_sampler(self, *_):
        raise AssertionError

    get_train_dataloader = get_eval_dataloader = _get_train_sampler


def test_each_override_that_would_never_be_called_is_refused(models, tmp_path):
    with pytest.raises(ValueError, match="get_train_dataloader and OwnLoaders._get_train_sampler would never be"):
        build(models, tmp_path, True, kind=OwnLoaders)


@pytest.mark.slow
def test_sentence_transformers_trains_as_in_memory_and_its_batch_samplers_are_refused(models, tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def trainer(data, **settings):
        model = st.SentenceTransformer(str(models / "bert"), device="cpu")
        args = tiny.arguments(st.SentenceTransformerTrainingArguments, tmp_path, max_steps=2, **settings)
        return st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model))

    rows = [{"anchor": text[::2], "positive": text} for text in tiny.texts(8, shortest=6)]
    write_rows(tmp_path / "a.jsonl", [dict(reversed(row.items())) if n % 2 else row for n, row in enumerate(rows)])
    tables = list(opened(tmp_path / "a.jsonl").tables())
    got, wanted = trainer(raysplit.as_dataset(tables).shuffle(0)), trainer(datasets.Dataset.from_list(rows))
    before = tiny.weights(got.model)
    raysplit.prepare_trainer(got, watchdog=False).train(), wanted.train()
    assert tiny.distance(tiny.weights(got.model), tiny.weights(wanted.model)) < 1e-5
    assert tiny.distance(tiny.weights(got.model), before) > 1e-3
    with pytest.raises(raysplit.RaysplitError, match="batch_sampler='no_duplicates' decides which rows are trained"):
        raysplit.prepare_trainer(trainer(raysplit.as_dataset(tables), batch_sampler="no_duplicates"))


def test_the_useful_share_comes_from_the_rows_where_the_collator_gives_no_mask(models, tmp_path):
    trainer = raysplit.prepare_trainer(build(models, tmp_path, True, num_train_epochs=1), fold=False)

    def collate(rows):
        ids = torch.tensor([row["input_ids"] + [0] * (20 - len(row["input_ids"])) for row in rows])
        return {"input_ids": ids, "labels": ids}

    trainer.data_collator = collate
    real = sum(len(row["input_ids"]) for row in TOKENS)
    assert trainer.train().metrics["stream/useful"] == pytest.approx(real / 20 / len(TOKENS), abs=1e-4)
