"""The job's trainer on the driver, with the real tokenizer and a tiny model. TRL decides how rows become tokens."""

import logging
import tempfile
from typing import Any

import transformers

from raysplit.cli.config.job import Job
from raysplit.cli.data.corpus import Corpus
from raysplit.errors import InputError
from raysplit.hf.train.learning_rate import check_schedule
from raysplit.hf.train.support import check_trainer

_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_labels": 1}


def weightless_trainer(job: Job, corpora: dict[str, Corpus]) -> Any:
    tokenizer = job.loader.tokenizer()
    parts = {name: corpus.examples.dataset([corpus.first_table()]) for name, corpus in corpora.items()}
    kind = transformers.LlamaForSequenceClassification if job.method == "reward" else transformers.LlamaForCausalLM
    vocabulary = getattr(job.loader.config().get_text_config(), "vocab_size", len(tokenizer))
    model, reference = (kind(transformers.LlamaConfig(vocab_size=vocabulary, **_SIZES)) for _ in range(2))
    packing = job.packing_for(corpus.examples for corpus in corpora.values())
    with tempfile.TemporaryDirectory() as folder:
        off: dict[str, Any] = {
            "eval_strategy": "no",
            "push_to_hub": False,
            "load_best_model_at_end": False,
            "save_strategy": "no",
        }
        others: dict[str, Any] = {"ref_model": reference} if job.kind.has_reference else {}
        if job.method == "distill":
            others = {"teacher_model": reference}
            off = off | {"use_vllm": False, "teacher_model_init_kwargs": None}
        elif job.kind.generates:  # with a KL term, TRL would load a reference
            others = {"reward_funcs": len}
            off = off | {"use_vllm": False, "beta": 0, "reward_weights": None, "sync_ref_model": False}
        off |= {"log_completions": False, "log_completions_hub_repo": None} if job.method == "grpo" else {}
        try:
            trainer = job.trl_class("Trainer")(
                model,
                **others,
                args=job.driver_config(output_dir=folder, **packing, **off),
                train_dataset=parts.get("") or job.mixed(parts),
                processing_class=tokenizer,
            )
            check_trainer(trainer, job.kind)
        except InputError:
            raise
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{job.kind.prefix}Trainer cannot use these rows with {job.model}: {error}") from error
    if trainer.args.max_steps <= 0 and "scheduler" not in (job.training.get("deepspeed") or {}):
        check_schedule(trainer, uncounted=None, steps_known=False)
    return trainer


def rehearse(job: Job, corpora: dict[str, Corpus]) -> None:
    """Meets the workers' errors before they start. Warnings are left to them, so that each is printed once."""
    if hasattr(job.loader.config(), "vision_config"):  # its template may be its processor's, and not its tokenizer's
        return
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        weightless_trainer(job, corpora)
    finally:
        logging.disable(before)
