"""Prompts for the trainers that generate: checking each row, and sharing a generation's prompts among the ranks."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError
from raysplit.hf.trl import chats, guards, parts
from raysplit.hf.trl.left_out import MAY_BELONG_TO_A_PROMPT, Choice, RenderingCheck, check_prompt

_OF_BATCHES = ("packing", "batch_rebalance", "group_by_length")
EQUAL_SLICES = (
    "every rank needs an equal slice of each generation, and the lengths that count are known only once the "
    "completions are sampled. Remove it."
)


@dataclass(frozen=True)
class Generations:
    """Their sizes. A generation has `copies` completions of each of its `prompts`, on all ranks together."""

    prompts: int
    copies: int
    steps: int = 1  # that train on one generation, its iterations included
    accumulation: int = 1

    @staticmethod
    def of(args: Any, world: int, training: bool = True) -> "Generations":
        copies = getattr(args, "num_generations", 1)
        accumulation = args.gradient_accumulation_steps
        if not training:
            copies = getattr(args, "num_generations_eval", None) or copies
            fewest = world // math.gcd(world, copies)  # that give all ranks equal slices
            return Generations(math.ceil(args.per_device_eval_batch_size * world / copies / fewest) * fewest, copies)
        steps = getattr(args, "steps_per_generation", accumulation)
        prompts = args.per_device_train_batch_size * world * steps // copies
        return Generations(prompts, copies, steps * getattr(args, "num_iterations", 1), accumulation)

    @property
    def cycle_steps(self) -> int:
        """A cycle is the shortest run of steps that ends both a generation and an update."""
        return math.lcm(self.steps, self.accumulation)

    @property
    def in_a_cycle(self) -> int:
        return self.cycle_steps // self.steps

    @property
    def cycle_updates(self) -> int:
        return self.cycle_steps // self.accumulation


class Slice(list[Row]):
    """One rank's part of a generation. Fillers make a short generation up to its size, and come last."""

    real: int  # of these rows
    real_in_all: int  # on all ranks
    fillers_in_all: int


class Slicer:
    """Every rank gets all of a generation's rows, and takes its slice of their copies."""

    def __init__(self, sizes: Generations, rank: int, world: int, names: Iterable[str]) -> None:
        self._sizes = sizes
        self._rank = rank
        self._world = world
        self._names = dict.fromkeys(names)

    def __call__(self, rows: list[Row]) -> Slice:
        # TRL takes the columns of the first row for those of all, and a reward function may need one that few have.
        self._names |= dict.fromkeys(name for row in rows for name in row)
        copies = self._sizes.copies
        slots = self._sizes.prompts * self._sizes.copies
        start, stop = (slots // self._world * rank for rank in (self._rank, self._rank + 1))
        own = Slice(copy.deepcopy(self._names | rows[slot // copies % len(rows)]) for slot in range(start, stop))
        own.real_in_all = len(rows) * copies
        own.real = max(0, min(stop, own.real_in_all) - start)
        own.fillers_in_all = slots - own.real_in_all
        return own


class Prompting:
    """Gives a row's prompt its plain form, and renders it once, so that a bad row is found before it is sampled."""

    def __init__(self, trainer: Any, are_chats: bool) -> None:
        """The trainer's own tokenizer is in use on another thread."""
        self.processor = copy.deepcopy(trainer.processing_class)
        self._are_chats = are_chats
        self._check_rendering = RenderingCheck()
        self._is_optional = getattr(trainer, "environment_factories", None) is not None
        self._settings = {
            "chat_template": getattr(trainer, "chat_template", None),
            **(trainer.chat_template_kwargs or {}),
        }
        self._settings["tools"] = None if self._is_optional else getattr(trainer, "tools", None) or None

    def __call__(self, choice: Choice, row: Row) -> Row:
        if not parts.is_given(prompt := row.get("prompt")):
            if self._is_optional:
                return {**row, "prompt_ids": [0]}
            raise InputError(f"The row has no 'prompt'. Its columns are {list(row)}.")
        prompt = chats.plain_chats({"prompt": prompt, "system": row.get("system")})["prompt"]
        if chats.is_chat(prompt) != self._are_chats:
            forms = ("a chat", "plain text")[:: 1 if self._are_chats else -1]
            raise InputError("The first row's prompt is {}, and this one's is {}. Give all one form.".format(*forms))
        prompt = prompt if self._are_chats else parts.decoded(prompt)
        ids = self._ids(prompt)
        if not row.keys().isdisjoint(MAY_BELONG_TO_A_PROMPT) and not self._is_optional:
            check_prompt(row, prompt, self.tokenizer.decode(ids), self._settings, choice)
        return {**row, "prompt": prompt, "prompt_ids": ids}

    def _ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            guards.check_size(len(prompt))
            return self.tokenizer(prompt)["input_ids"]
        guards.check_size(len(str(prompt)))
        if self.tokenizer is not self.processor:  # its pictures are left to TRL
            return self.tokenizer(str([turn["content"] for turn in prompt]))["input_ids"]
        for turn in prompt:
            guards.check_turn(turn, str(self._settings["chat_template"] or self.processor.chat_template))
        render = partial(self.processor.apply_chat_template, add_generation_prompt=True, **self._settings)
        self._check_rendering(prompt, partial(render, tokenize=False))
        return render(prompt, return_dict=True)["input_ids"]

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)


def check_settings(trainer: Any) -> None:
    args, name = trainer.args, type(trainer).__name__
    setting = "packing" if getattr(args, "packing", False) else args.train_sampling_strategy
    if setting in _OF_BATCHES:
        raise InputError(f"{setting} cannot work with {name}: {EQUAL_SLICES}")
    if trainer.get_tp_size() * trainer.get_sp_size() > 1:
        raise InputError(f"{name} gives each rank a slice of its own, so ranks cannot share a batch. Use ZeRO-3.")
    updates = Generations.of(args, args.world_size).cycle_updates
    saves_the_best = args.load_best_model_at_end or args.save_strategy == "best"
    if saves_the_best and updates > 1 and args.eval_strategy == "steps" and (args.eval_steps or 0) % updates:
        raise InputError(
            f"A generation lasts {updates} updates, and a checkpoint is saved only at its end. To keep the best model, "
            f"make eval_steps a multiple of {updates}."
        )
