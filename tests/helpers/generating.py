"""GRPO, RLOO and distillation whose completions depend only on the prompt and on which copy of it they are."""

import inspect
import random

import torch.distributed as dist
import trl

from tests.helpers import tiny

PROMPTS = [{"prompt": text, "n": n, "goal": ["a", 3, {"x": 1.5}][n % 3]} for n, text in enumerate(tiny.texts(11, 3, 9))]
COPIES = 3

# How many more values GRPO's `_generate_single_turn` returns, which are None without vLLM.
BESIDE_THE_TOKENS = inspect.getsource(trl.GRPOTrainer._generate_single_turn).rpartition("return ")[2].count(",")


def seeded(kind):
    class Seeded(kind):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            first = self.accelerator.process_index * len(prompt_ids)
            rngs = [
                random.Random(str([ids, (first + n) % getattr(self, "num_generations", 1)]))
                for n, ids in enumerate(prompt_ids)
            ]
            made = [[*rng.choices(range(68, 94), k=rng.randint(1, 5)), tiny.EOS] for rng in rngs]
            return (made, *[None] * BESIDE_THE_TOKENS) if kind is trl.GRPOTrainer else made

    return Seeded


class Reward:
    __name__ = "vowels"

    def __init__(self):
        self.seen = []

    def __call__(self, completions, n, goal, trainer_state, **_):
        assert repr(goal) == repr([PROMPTS[each]["goal"] for each in n])
        self.seen += [(trainer_state.global_step, each) for each in n]
        return [sum(map(ord, text)) % 7 * (each != 4) for text, each in zip(completions, n, strict=True)]


def build(kit, method, data, prompts=4, steps=2, own_sampling=False, more=(), **settings):
    """A generation has so many `prompts`, and with no other settings is one update of so many `steps`."""
    world = dist.get_world_size() if kit.streamed and dist.is_initialized() else 1
    copies = 1 if method == "Distillation" else COPIES
    sizes = {"per_device_train_batch_size": prompts * copies // world // steps, "gradient_accumulation_steps": steps}
    sizes |= {"per_device_eval_batch_size": 12 // world} | ({"num_generations": copies} if copies > 1 else {})
    usual = {
        "num_train_epochs": 1,
        "shuffle_dataset": False,
        "max_completion_length": 6,
        "lr_scheduler_type": "constant",
    }
    args = kit.args(getattr(trl, f"{method}Config"), **sizes | usual | settings)
    judge = {"teacher_model": kit.path("teacher")} if method == "Distillation" else {"reward_funcs": Reward()}
    kind = getattr(trl, f"{method}Trainer")
    trainer = (kind if own_sampling else seeded(kind))(kit.path("llama"), args=args, **data(), **judge | dict(more))
    return kit.ready(trainer)


def prompts_for(kit):
    """The prompts whose goals are text, which fit in one Arrow column."""
    return {"train_dataset": kit.data([row for row in PROMPTS if isinstance(row["goal"], str)] * 8)}
