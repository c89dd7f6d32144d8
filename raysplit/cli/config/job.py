"""What `train` and `plan` are asked to do, checked before anything loads."""

import math
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xxhash import xxh3_64_hexdigest

from raysplit.cli.config import rewards
from raysplit.cli.config.model import Model
from raysplit.cli.config.settings import Settings
from raysplit.cli.data.corpus import Corpus, Examples, Reading
from raysplit.cli.data.entries import TEMPLATES, Entry, read_entries, weights_of
from raysplit.cli.data.layout import ALPACA
from raysplit.cli.data.split import Split
from raysplit.cluster.storage import is_uri, join
from raysplit.errors import InputError
from raysplit.files.delimited import Dialect
from raysplit.files.find import File
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.train import global_batch
from raysplit.hf.trl.trainers import BY_METHOD, Kind
from raysplit.ranks.comm import DEFAULT_TIMEOUT_S
from raysplit.stream.mix import mix
from raysplit.stream.options import SkipRules, StoredExclusions, keeping_exclusions
from raysplit.zero.config import batch_sizes

_COPIES = ("num_generations", "num_generations_eval")
_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_OF_TABLES = ("separator", "quoting", "header_line", "column_names")


@dataclass(frozen=True, kw_only=True)
class Job(Settings):
    training: dict[str, Any] = field(default_factory=dict)  # the fields of the method's config that were given
    loading: dict[str, Any] = field(default_factory=dict)  # those of TRL's `ModelConfig`
    packed_rewards: bytes | None = None  # `reward_funcs`, for workers that may not have their files
    # The names in `training` that the user gave, and the command has not chosen.
    typed: tuple[str, ...] = field(default=(), compare=False)
    kept_split_by: str = "prompt"  # what `eval_fraction` keeps together. A resume takes its checkpoint's
    kept: tuple[str, ...] = ()  # those that a resume has taken from its checkpoint
    kept_exclusions: StoredExclusions = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction and self.eval_data:
            raise InputError("eval_fraction holds out rows of the data, and eval_data names others. Give one of them.")
        if self.dataset_test_split and self.eval_fraction:
            raise InputError("eval_fraction and dataset_test_split both say what to evaluate on. Give one of them.")
        if self.distributed_config and self.fewest_workers != self.most_workers:
            raise InputError("distributed_config fixes the number of workers. Give workers one number, or use ZeRO-3.")
        if not self.is_mixed and (self.mix_by or self.mix_stop):
            raise InputError("mix_by and mix_stop are for a mix. In the config, give data as entries with weights.")
        if (self.method in ("grpo", "rloo")) != bool(self.reward_funcs or self.reward_model_name_or_path):
            raise InputError(
                "--method grpo and rloo need --reward_funcs or --reward_model_name_or_path, and no other does."
            )
        if self.method == "distill" and not self.training.get("teacher_model_name_or_path"):
            raise InputError("--method distill needs a teacher. Pass --teacher_model_name_or_path.")
        read_entries("eval_data", self.eval_data)
        self.mixed({each.name: [] for each in self.sources})  # bad weights are refused before any row is read

    @property
    def fewest_workers(self) -> int | None:
        return self.workers[0] if isinstance(self.workers, list) else self.workers

    @property
    def most_workers(self) -> int | None:
        return self.workers[-1] if isinstance(self.workers, list) else self.workers

    @property
    def kind(self) -> Kind:
        return BY_METHOD[self.method]

    def judges(self, args: Any) -> dict[str, Any]:
        """The trainer's keywords for what scores its completions."""
        if self.method == "distill":
            found = self.loader.teacher_kwargs(args.teacher_model_revision)
            given = args.teacher_model_init_kwargs or {}
            teacher = args.teacher_model_name_or_path
            by_name = isinstance(teacher, dict) and {name: found | given.get(name, {}) for name in teacher}
            args.teacher_model_init_kwargs = by_name or found | given
            return {"teacher_model": teacher}
        if not self.kind.generates:
            return {}
        own = rewards.unpacked(self.packed_rewards) if self.packed_rewards else rewards.load(self.reward_funcs or ())
        return {"reward_funcs": [*filter(None, [self.reward_model_name_or_path]), *own]}

    @property
    def sources(self) -> list[Entry]:
        return read_entries("data", self.data)

    @property
    def is_mixed(self) -> bool:
        return bool(self.sources[0].name)

    @property
    def split(self) -> Split | None:
        return Split(self.eval_fraction, self.kept_split_by) if self.eval_fraction else None

    def mixed(self, parts: dict[str, Any]) -> Any:
        """The one data set, or the mix of them."""
        if not self.is_mixed:
            return parts[""]
        return mix(parts, weights=weights_of(self.sources), by=self.mix_by or "rows", stop=self.mix_stop or "first")  # type: ignore[arg-type]

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism.of(self.training.get("deepspeed"), self.training.get("parallelism_config"))

    @property
    def loader(self) -> Model:
        trusted = self.training.get("trust_remote_code", False)
        return Model(self.model, self.loading, self.method == "reward", trusted, self.distributed_config)

    @property
    def collective_timeout_s(self) -> float:
        """Above the watchdog's limits, so that it is the watchdog that names a stall."""
        return max(DEFAULT_TIMEOUT_S, self.timeout_s + 300, self.startup_timeout_s + 300)

    @property
    def ddp_timeout_s(self) -> int:
        """The deadline of torch's own collectives."""
        return int(self.training.get("ddp_timeout") or self.collective_timeout_s)

    @property
    def workers_folder(self) -> str:
        """What `Trainer` has for its output_dir. For a URI, each node writes to a temporary folder first."""
        output = self.training["output_dir"]
        return os.path.join(tempfile.gettempdir(), self.folder_name) if is_uri(output) else output

    @property
    def folder_name(self) -> str:
        """What tells this run's stored checkpoints from others. It is the same on every node."""
        output = self.training["output_dir"]
        return f"raysplit-output-{xxh3_64_hexdigest(output.encode())}" if is_uri(output) else output

    @property
    def rays_storage(self) -> str:
        """Where Ray keeps checkpoints. In a folder, the underscore keeps them from being pushed to the Hub."""
        output = self.training["output_dir"]
        return self.storage_path or join(output, "ray" if is_uri(output) else "_ray")

    def batch_sizes(self, workers: int) -> dict[str, Any]:
        """DeepSpeed's three, for the data-parallel size that this many workers have."""
        args = replace(self, workers=workers).driver_config()
        width = self.parallelism.data_parallel_size(workers)
        sharded = self.distributed_config or {"fsdp_size": workers}
        if (
            not isinstance(sharded, dict)
            or sharded.get("fsdp_size", 1) * sharded.get("dp_replicate_size", 1) != workers
        ):
            raise InputError(f"distributed_config is {sharded}, and there are {workers} workers. Make fsdp_size that.")
        return batch_sizes(
            self.training.get("deepspeed") or {},
            width,
            args.per_device_train_batch_size // (workers if self.kind.generates else 1),
            args.gradient_accumulation_steps,
        )

    def corpora(self, any_bad_rows: bool = False) -> tuple[dict[str, Corpus], dict[str, Corpus]]:
        """Those to train on and those to evaluate on, by name."""
        most = sys.maxsize if any_bad_rows else self.max_bad_rows
        skip_rules = SkipRules.of(self.exclude, most)
        for_evaluation = SkipRules.of(None, most)
        names = [each.name for each in self.sources]
        skip_rules = keeping_exclusions(dict.fromkeys(names, skip_rules), self.kept_exclusions)[names[0]]
        if self.split:
            trained = {each.name: self._corpus(each, skip_rules, training=True) for each in self.sources}
            halves = {name: corpus.hold_out(self.split, for_evaluation) for name, corpus in trained.items()}
            return {name: pair[0] for name, pair in halves.items()}, {name: pair[1] for name, pair in halves.items()}
        entries = read_entries("eval_data", self.eval_data)
        if self.dataset_test_split and not entries:
            entries = [replace(each, split=None) for each in self.sources]
        evaluated = {each.name: self._corpus(each, for_evaluation, training=False) for each in entries}
        held_out = [file for corpus in evaluated.values() for file in corpus.files.files]
        return {each.name: self._corpus(each, skip_rules, True, held_out) for each in self.sources}, evaluated

    def packing_for(self, sources: Iterable[Examples]) -> dict[str, str]:
        """The setting that splits long documents, where TRL's default would cut them short, unless the user has one."""
        splits = self.chooses_packing and any(each.are_documents for each in sources)
        return {"packing_strategy": "bfd_split"} if splits else {}

    @property
    def chooses_packing(self) -> bool:
        return bool(self.training.get("packing")) and "packing_strategy" not in self.training

    def _corpus(self, entry: Entry, skip_rules: SkipRules, training: bool, held_out: Sequence[File] = ()) -> Corpus:
        def setting(name: str) -> Any:
            return getattr(self, name) if getattr(entry, name) is None else getattr(entry, name)

        given = self.training
        seed = given.get("seed", 42) if given.get("data_seed") is None else given["data_seed"]
        own, shared = ({name: text for name in TEMPLATES if (text := getattr(each, name))} for each in (entry, self))
        split = (self.dataset_train_split or "train") if training else (self.dataset_test_split or "validation")
        reading = Reading(
            templates=own or shared,
            text_column=given.get("dataset_text_field"),
            dialect=Dialect.of_flags(setting),
            chat=setting("chat"),
            as_chat=bool(setting("chat")),
            drop_columns=setting("drop_columns") or (),
            method=self.method,
            split=None if (entry.split or split) == "all" else entry.split or split,
            passed_over=held_out,
            splits_only_documents=self.chooses_packing,
            subset=setting("dataset_config"),
            seed=seed if training and self.shuffle_dataset else None,
            skip_rules=skip_rules,
        )
        corpus = Corpus.open(entry.path, reading)
        if training and (not self.is_mixed or any(getattr(entry, name) is not None for name in _OF_TABLES)):
            reading.dialect.warn_if_unused(corpus.files.files)
        is_left_to_the_model = corpus.examples.layout == ALPACA and reading.chat is None
        if is_left_to_the_model and (given.get("chat_template_path") or self.loader.tokenizer().chat_template):
            return Corpus.open(entry.path, replace(reading, as_chat=True))
        return corpus

    def trl_class(self, kind: str) -> Any:
        """The method's "Trainer" or "Config"."""
        import trl

        return getattr(trl, self.kind.prefix + kind)

    def config(self, **overrides: Any) -> Any:
        from accelerate import ParallelismConfig

        given = {**self.training, "output_dir": self.workers_folder, **overrides}
        given |= {"dataset_text_field": "text"} if self.method == "sft" else {}
        given |= {"shuffle_dataset": self.shuffle_dataset} if self.method == "sft" or self.kind.generates else {}
        try:
            if isinstance(given.get("parallelism_config"), dict):
                given["parallelism_config"] = ParallelismConfig(**given["parallelism_config"])
            if not (self.global_batch_size and self.method in ("grpo", "rloo")):
                return self.trl_class("Config")(**given)
            # The config checks a generation's size before the accumulation has been chosen.
            copies = given.get("num_generations") or self.trl_class("Config").num_generations
            args = self.trl_class("Config")(**{**given, "gradient_accumulation_steps": copies})
            args.gradient_accumulation_steps = given.get("gradient_accumulation_steps", 1)
            return args
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.kind.prefix}Config refuses these settings: {error}") from error

    def driver_config(self, **overrides: Any) -> Any:
        """The settings without what needs the workers' devices. If the method generates, batches are those of all."""
        off = ["bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "enable_jit_checkpoint"]
        off += ["activation_offloading"] * ("activation_offloading" in self.training)
        unset = ("deepspeed", "tf32", "ddp_backend", "parallelism_config", "fsdp", "model_init_kwargs")
        if self.kind.generates:  # its config checks the sizes of all workers together
            usual = self.trl_class("Config")
            copies = (self.training.get(name) or getattr(usual, name, None) or 1 for name in _COPIES)
            workers = self.most_workers or (1 if self.training.get("generation_batch_size") else math.lcm(*copies))
            overrides = {name: workers * self.training.get(name, getattr(usual, name)) for name in _SIZES} | overrides
        args = self.config(
            use_cpu=True, report_to="none", **dict.fromkeys(off, False), **dict.fromkeys(unset), **overrides
        )
        if self.global_batch_size and self.most_workers:
            self._fit_global_batch(args, self.most_workers)
        if self.max_tokens:
            global_batch.ask_for_max_tokens(args, self.max_tokens)
        return args

    def _fit_global_batch(self, args: Any, workers: int) -> None:
        sharing = workers if self.kind.generates else 1  # the workers whose batches the driver's arguments have
        args.per_device_train_batch_size //= sharing
        global_batch.ask_for(args, self.global_batch_size, self.parallelism, workers)
        args.per_device_train_batch_size *= sharing
