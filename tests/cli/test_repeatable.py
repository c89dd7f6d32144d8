"""`raysplit train` on any number of workers, with and without a stop, and what `raysplit plan` says of it."""

import pytest
import yaml

from raysplit.cli.plan.command import rehearsal_of
from raysplit.cli.plan.weightless import weightless_trainer
from tests.helpers import tiny
from tests.helpers.commands import build, job_of, write_rows

pytestmark = pytest.mark.cluster

SIZES = {1: (6, 1), 2: (1, 3), 3: (2, 1)}  # by workers: the batch size and the accumulation
JOBS = {
    "a packed mix in stages": {
        "max_length": 32,
        "packing_strategy": "bfd_split",
        "mix_by": "tokens",
        "mix_stop": "all",
    },
    "rows grouped by length": {"packing": False, "train_sampling_strategy": "group_by_length", "data": "a.jsonl"},
}


@pytest.fixture(params=JOBS)
def config(request, models, tmp_path):
    for name, count, seed in (("a", 39, 0), ("b", 9, 1)):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in tiny.texts(count, 4, 45, seed=seed)])
    entries = [
        {"path": str(tmp_path / "a.jsonl"), "weight": 1},
        {"path": str(tmp_path / "b.jsonl"), "weight": {0: 0, 2: 1}},
    ]
    exact = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, **tiny.NO_CHECKPOINTING}
    given = {"model": str(models / "llama"), "data": entries, "num_train_epochs": 2, "logging_steps": 1, **exact}
    given |= {"save_steps": 3, "report_to": "none", **JOBS[request.param]}
    given["data"] = given["data"] if "mix_by" in given else str(tmp_path / given["data"])
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(given))
    return tmp_path / "job.yaml"


def flags(config, workers, name):
    batch_size, accumulation = SIZES[workers]
    sizes = ["--per_device_train_batch_size", batch_size, "--gradient_accumulation_steps", accumulation]
    return [config, *sizes, "--output_dir", config.parent / name]


def trained(*words):
    """The weights, the learning rates, and the lengths of the documents in each of this rank's real batches."""
    job, trainer = build(*words)
    step, batches = trainer.training_step, []

    def noting(model, inputs, *rest):
        if inputs:
            stream = trainer.raysplit_call.run.stream
            is_real = trainer.raysplit_call.run._to_run[0][0].sizes[stream._comm.rank]
            ids = inputs["input_ids"]
            starts = (inputs["position_ids"].flatten() == 0).nonzero().flatten() if "position_ids" in inputs else None
            documents = ids if starts is None else ids.flatten().tensor_split(starts)
            lengths = filter(None, (int((each != trainer.processing_class.pad_token_id).sum()) for each in documents))
            batches.append(sorted(lengths) if is_real else [])
        return step(model, inputs, *rest)

    trainer.training_step = noting
    trainer.train(job.resume)
    assert trainer.raysplit_call.run.stream.repeatable
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    return tiny.weights(trainer.model), rates, batches


def test_any_number_of_workers_trains_the_same_run_and_plan_knows_its_batches(kept_ranks, config, models):
    by_workers = {
        workers: kept_ranks(trained, *flags(config, workers, str(workers)), world=workers) for workers in SIZES
    }
    weights, rates, _ = by_workers[2][0]
    assert len(rates) > 9 and rates == sorted(rates, reverse=True) and rates[-1] < 0.2 * rates[0]
    for (own_weights, own_rates, _), *_ in by_workers.values():
        assert own_rates == rates and tiny.distance(own_weights, weights) < 1e-5
    for workers, step, most in ((2, 3, 0), (2, 9, 0), (3, 3, 1e-5)):
        saved = config.parent / "2" / f"checkpoint-{step}"
        own_weights, own_rates, _ = kept_ranks(
            trained, *flags(config, workers, "more"), "--resume", saved, world=workers
        )[0]
        assert own_rates == rates and tiny.distance(own_weights, weights) <= most

    job = job_of(*flags(config, 3, "plan"))
    corpora, planned = job.corpora()[0], []
    rehearsal = rehearsal_of(job, weightless_trainer(job, corpora), corpora, 3)
    for _, schedule, *_ in rehearsal.rounds(rehearsal.options.batches.balance or "update"):
        steps, ranks = schedule.assignment
        for step in range(len(schedule.sizes)):
            planned.append([sorted(schedule.items["length"][(steps == step) & (ranks == n)]) for n in range(3)])
    assert (
        len(planned) > 4
        and planned == list(map(list, zip(*(each[2] for each in by_workers[3]), strict=True)))[: len(planned)]
    )
