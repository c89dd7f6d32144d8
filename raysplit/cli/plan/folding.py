"""Whether a job will be folded, as far as that can be told without the model's weights or the workers' devices."""

import torch
import transformers

from raysplit.cli.config.job import Job
from raysplit.hf.fold import models
from raysplit.hf.fold.layout import NotFoldable

_OF_COMPILING = ("torch_compile", "torch_compile_backend", "torch_compile_mode")


def why_not_folded(job: Job) -> str | None:
    if not job.fold:
        return "fold is false"
    config = job.loader.config()
    loading = job.loading | (job.training.get("model_init_kwargs") or {})
    config._attn_implementation = loading.get("attn_implementation")
    is_half = job.training.get("bf16") is not False or job.training.get("fp16") or "16" in str(loading.get("dtype"))
    try:
        models.check_settings(
            device="cuda" if job.use_gpu or torch.cuda.is_available() else "cpu",
            is_half=bool(is_half),
            is_compiled=any(job.training.get(name) for name in _OF_COMPILING),
            is_sliced=job.parallelism.sequence > 1,
            is_int8=bool(loading.get("load_in_8bit")),
        )
        decoder = transformers.MODEL_MAPPING.get(type(config), None)
        models.check_config(config, decoder if isinstance(decoder, type) else object)
    except NotFoldable as reason:
        return str(reason)
    return None
