"""Ray Tune: ASHA stops a trial that saves no checkpoint, and the recipe in the docs finds the best trial's model."""

import time

import pytest
import ray.train
import ray.tune
import transformers as hf
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback

from tests.end_to_end.test_docs import blocks
from tests.helpers.jobs import deadline
from tests.helpers.places import ROOT
from tests.helpers.trainers import Kit, causal

pytestmark = [pytest.mark.ray, pytest.mark.soak]

STEPS = 6


class Slow(hf.TrainerCallback):
    def on_step_begin(self, *_, **__):
        time.sleep(0.5)


def test_asha_stops_the_trial_that_does_not_learn(cluster, models, tmp_path):
    def train(config):
        settings = {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": config["rate"]}
        settings["max_steps"] = STEPS if config["rate"] else 10**6
        trainer = causal(Kit(models, tmp_path / "out", True, settings))
        trainer.add_callback(Slow())
        trainer.train()

    def trial(config):
        run = ray.train.RunConfig(storage_path=str(tmp_path / "ray"), callbacks=[TuneReportCallback()])
        TorchTrainer(train, train_loop_config=config, run_config=run).fit()

    asha = ray.tune.schedulers.ASHAScheduler("step", max_t=10**7, grace_period=4, reduction_factor=2)
    tuner = ray.tune.Tuner(
        trial,
        param_space={"rate": ray.tune.grid_search([0.1, 0.0])},
        tune_config=ray.tune.TuneConfig(metric="eval_loss", mode="min", scheduler=asha, max_concurrent_trials=1),
        run_config=ray.tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    )
    with deadline(600):
        learns, idle = sorted(tuner.fit(), key=lambda result: -result.config["rate"])
    assert not learns.error and not idle.error
    assert sorted(set(learns.metrics_dataframe["step"])) == [2, 4, STEPS]
    assert list(idle.metrics_dataframe["step"]) == [2, 4] and idle.metrics["eval_loss"] > learns.metrics["eval_loss"]


def test_the_recipe_in_the_docs_finds_the_best_trials_model(cluster, models, tmp_path):
    def train(config):
        settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "learning_rate": config["rate"]}
        causal(Kit(models, tmp_path / config["output_dir"], True, settings | {"num_train_epochs": 1})).train()

    (recipe,) = [code for code in blocks(ROOT / "docs" / "trainer.md", "text") if "Tuner" in code]
    names = {"ray": ray, "TorchTrainer": TorchTrainer, "TuneReportCallback": TuneReportCallback, "train": train}
    names["STORE"] = str(tmp_path / "ray")
    here = "run_config=ray.tune.RunConfig(storage_path=STORE), tune_config=ray.tune.TuneConfig(max_concurrent_trials=1)"
    with deadline(600):
        exec(recipe.replace("Tuner(trial,", f"Tuner(trial, {here},"), names)
    metrics = names["results"].get_best_result("eval_loss", "min").metrics
    assert metrics["config"]["rate"] == 0.1 and metrics["train_loss"] > 0
    assert hf.AutoModelForCausalLM.from_pretrained(f"{names['best']}/checkpoint")
