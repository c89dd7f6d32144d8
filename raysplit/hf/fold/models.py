"""What a model's config says about folding it. These are the things that a short probe could not see."""

from typing import Any

from raysplit.hf.fold.layout import NotFoldable

_LAYERS = {"full_attention", "sliding_attention"}
_KERNELS = ("eager", "sdpa", "flex_attention")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn", "proportional")  # the others go by a batch's last position
# Their outputs and gradients are the same wherever a row's positions start. So each row may start at 0, and rows that
# are padded on the left share more. No probe can show that: a norm after the rotation changes only the gradients.
SEE_ONLY_DISTANCES = (
    *("llama", "mistral", "mixtral", "ministral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma3_text"),
    *("phi3", "olmo2", "olmo3", "olmoe", "granite", "granitemoe", "smollm3", "glm4", "glm4_moe", "deepseek_v3"),
)
_HEADS = ("ForCausalLM", "LMHeadModel", "ForSequenceClassification")


def check_settings(device: str, is_half: bool, is_compiled: bool, is_sliced: bool, is_int8: bool) -> None:
    """Raises if the way in which a model is run rules folding out."""
    reasons = {
        f"there is no kernel for {device}": device not in ("cpu", "cuda"),
        "the GPU's kernel needs bf16 or fp16": device == "cuda" and not is_half,
        "it is compiled, and each fold would have a new shape": is_compiled,
        "each batch is split over several devices": is_sliced,
        "LLM.int8 rounds each token by the others of its batch": is_int8,
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise NotFoldable(found[0])


def check_config(config: Any, decoder_class: type[Any]) -> None:
    """Raises unless every layer is plain causal attention, full or sliding, through `AttentionInterface`."""
    if not decoder_class.__module__.startswith("transformers.models."):
        raise NotFoldable("its layers are not transformers' own")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise NotFoldable("it attends to an encoder")
    if config.sub_configs:
        raise NotFoldable(f"it has further parts ({', '.join(config.sub_configs)})")
    if other := set(getattr(config, "layer_types", None) or ()) - _LAYERS:
        raise NotFoldable(f"it has layers of the type {min(other)}")
    if not (decoder_class._supports_attention_backend and decoder_class._supports_sdpa):
        raise NotFoldable("transformers cannot give it another attention kernel")
    if config.output_attentions:
        raise NotFoldable("output_attentions is set")
    for name in ("attention_dropout", "attn_pdrop", "attn_logit_softcapping"):
        if getattr(config, name, None):
            raise NotFoldable(f"the kernel has no {name}")
    for rotation in _rotations(config):
        if rotation["rope_type"] not in _FIXED_ROTATIONS:
            raise NotFoldable(f"its {rotation['rope_type']} rotary embedding may depend on the batch's width")
    kernel = config._attn_implementation or "sdpa"
    if kernel not in _KERNELS and "flash" not in kernel:
        raise NotFoldable(f"it has the attention {kernel}")


def check_model(model: Any, trainer: Any) -> None:
    """Both checks, for one of the trainer's models, with its adapters."""
    kinds = [each for each in type(without_adapters(model)).__mro__ if each.__module__.startswith("transformers")]
    if not any(each.__name__.endswith(_HEADS) for each in kinds):
        raise NotFoldable("it is no causal language model of transformers', nor a classifier on one")
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            raise NotFoldable("its adapter is no plain LoRA")
    args, modules = trainer.args, list(model.modules())
    check_settings(
        device=args.device.type,
        is_half=trainer.accelerator.mixed_precision != "no" or model.dtype.itemsize == 2,
        is_compiled=args.torch_compile or any(map(_is_compiled, modules)),
        is_sliced=trainer.get_sp_size() * trainer.get_cp_size() > 1 or args.n_gpu > 1,
        is_int8=any(type(each).__name__ == "Linear8bitLt" for each in modules),
    )
    decoder = without_adapters(model).base_model
    check_config(decoder.config, _own_class(decoder))


def _is_compiled(module: Any) -> bool:
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


def without_adapters(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _own_class(module: Any) -> type:
    """FSDP2 puts a class of its own in front."""
    return next(each for each in type(module).__mro__ if not each.__module__.startswith("torch.distributed."))


def _rotations(config: Any) -> list[dict[str, Any]]:
    """Returns the settings of its rotary embedding, or of one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return [each for each in (given, *given.values()) if isinstance(each, dict) and "rope_type" in each]
