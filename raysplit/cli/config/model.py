"""The model of a job, as TRL's `ModelConfig` describes it: loading it, with or without an adapter, and merging that."""

import contextlib
import importlib.util
import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysplit.cluster.remote import reaching
from raysplit.errors import InputError
from raysplit.health.logs import logger

_OF_LORA = ("lora_", "use_rslora", "use_dora")
_OF_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention"}
_OF_4_BITS = ("bnb_", "use_bnb_")


@dataclass(frozen=True)
class Model:
    name: str  # on the Hub, or the folder of a model or of an adapter
    given: dict[str, Any]  # fields of `ModelConfig`
    is_reward: bool
    trust_remote_code: bool
    distributed_config: dict[str, Any] | None

    @property
    def settings(self) -> Any:
        import trl

        try:
            return trl.ModelConfig(**{"lora_task_type": "SEQ_CLS" if self.is_reward else "CAUSAL_LM", **self.given})
        except (ValueError, TypeError) as error:
            raise InputError(f"ModelConfig refuses these settings: {error}") from error

    @property
    def is_adapter(self) -> bool:
        return Path(self.name, "adapter_config.json").is_file()

    @property
    def has_adapter(self) -> bool:
        return self.is_adapter or self.settings.use_peft

    @property
    def base(self) -> str:
        if not self.is_adapter:
            return self.name
        with self.errors():
            return json.loads(Path(self.name, "adapter_config.json").read_bytes())["base_model_name_or_path"]

    def check(self, merges: bool, installed_here: bool) -> None:
        """`installed_here` is False where the workers are on other machines."""
        settings = self.settings
        quantised = settings.load_in_4bit or settings.load_in_8bit
        for library, needed, fix in (
            ("peft", self.has_adapter, '".[peft]" in raysplit\'s clone'),
            ("bitsandbytes", quantised, "bitsandbytes"),
        ):
            if needed and installed_here and importlib.util.find_spec(library) is None:
                raise InputError(f"These settings need {library}, which is not installed. Run pip install {fix}.")
        of_lora = [name for name in self.given if name.startswith(_OF_LORA)]
        if not self.has_adapter and (unmet := [*of_lora, *["merge_adapter"] * merges, *["Quantisation"] * quantised]):
            raise InputError(f"{unmet[0]} is for training an adapter. Add --use_peft, or leave it out.")
        if not settings.load_in_4bit and (
            unmet := [name for name, value in self.given.items() if value and name.startswith(_OF_4_BITS)]
        ):
            logger.warning("%s has no effect without load_in_4bit.", unmet[0])
        if self.is_adapter and of_lora:
            logger.warning(
                "%s is an adapter, and keeps its own settings in place of %s.", self.name, ", ".join(of_lora)
            )

    def _finding(self) -> dict[str, Any]:
        return {"revision": self.settings.model_revision, "trust_remote_code": self.trust_remote_code}

    def config(self) -> Any:
        from transformers import AutoConfig

        with self.errors():
            return AutoConfig.from_pretrained(self.base, **self._finding())

    def takes_packs(self) -> bool:
        """False if the config shows that the model cannot keep packed documents apart, or needs more kernels to."""
        try:
            config = self.config().get_text_config()
        except InputError:
            return True  # that is said later, in its turn
        if set(getattr(config, "layer_types", None) or ()) - _OF_ATTENTION:
            return False
        kind = causal_class(config)
        return kind is None or "position_ids" in inspect.signature(kind.forward).parameters

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        has_own = not self.is_adapter or Path(self.name, "tokenizer_config.json").is_file()
        with self.errors():
            return AutoTokenizer.from_pretrained(self.name if has_own else self.base, **self._finding())

    def init_kwargs(self, given: dict[str, Any] | None) -> dict[str, Any]:
        """For `from_pretrained`. The config's own `model_init_kwargs` come first."""
        import trl
        from transformers.distributed import DistributedConfig

        settings = self.settings
        found = self._finding() | {
            "dtype": self.given.get("dtype"),
            "attn_implementation": settings.attn_implementation,
        }
        found["quantization_config"] = trl.get_quantization_config(settings)
        with self.errors():
            found["distributed_config"] = self.distributed_config and DistributedConfig(**self.distributed_config)
        return {name: value for name, value in found.items() if value is not None} | (given or {})

    def teacher_kwargs(self, revision: str | None) -> dict[str, Any]:
        """A teacher is loaded as its student is, but whole and not quantised."""
        shared = {
            name: each for name, each in self.init_kwargs(None).items() if name in ("dtype", "attn_implementation")
        }
        return {**shared, "revision": revision, "trust_remote_code": self.trust_remote_code}

    def for_trainer(self, args: Any) -> dict[str, Any]:
        """The trainer's keywords. TRL loads the model itself, unless there is an adapter to go on from."""
        import trl

        if not self.is_adapter:
            return {"model": self.name, "peft_config": trl.get_peft_config(self.settings)}
        keywords = args.model_init_kwargs
        args.model_init_kwargs = None
        return {"model": self._with_adapter(self.name, keywords, trainable=True), "processing_class": self.tokenizer()}

    def _with_adapter(self, folder: str, keywords: dict[str, Any], trainable: bool) -> Any:
        import peft
        from transformers import AutoModelForSequenceClassification
        from trl.trainer.utils import create_model_from_path

        head = {"architecture": AutoModelForSequenceClassification, "num_labels": 1} if self.is_reward else {}
        with self.errors():
            model = create_model_from_path(self.base, **{"dtype": "float32", "device_map": None, **head, **keywords})
            if (size := saved_vocabulary(folder)) > model.config.get_text_config().vocab_size:
                model.resize_token_embeddings(size)  # a chat template has brought tokens of its own
            return peft.PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device="cpu")

    def save_merged(self, adapter: Path, target: Path, given: dict[str, Any] | None, trainer: Any) -> None:
        """On one rank, in its own memory, from the adapter that has been saved."""
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # or ZeRO-3 would wait for the other ranks to load their shards
        whole = {
            name: value
            for name, value in self.init_kwargs(given).items()
            if name not in ("quantization_config", "distributed_config")
        }
        merged = self._with_adapter(str(adapter), whole, trainable=False).merge_and_unload()
        # Training gave the model the tokenizer's special tokens, and an adapter does not store that.
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(merged.config.get_text_config(), name, getattr(trainer.model.config.get_text_config(), name, None))
        if merged.can_generate():
            merged.generation_config = trainer.model.generation_config
        merged.save_pretrained(target)
        trainer.processing_class.save_pretrained(target)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            with reaching(self.name):
                yield
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"The model {self.name} cannot be loaded. Check its name or folder. {error}") from error


def causal_class(config: Any) -> Any:
    """Returns transformers' own language model for this config, or None."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def saved_vocabulary(adapter: str) -> int:
    """The rows of the embeddings that were saved with an adapter, or 0 if it has none."""
    from safetensors import safe_open

    sizes = [0]
    for path in Path(adapter).glob("adapter_model.safetensors"):
        with safe_open(path, "pt") as file:
            whole = [name for name in file.keys() if name.endswith(("lm_head.weight", "embed_tokens.weight"))]  # noqa: SIM118
            sizes += [file.get_slice(name).get_shape()[0] for name in whole]
    return max(sizes)
