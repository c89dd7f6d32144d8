"""Three workers on a stream against the stock trainer in one process on rows in memory."""

import functools
from dataclasses import replace

import pytest
import torch

import raysplit
from tests.helpers import replay, tiny
from tests.helpers.trainers import RECIPES, TEXTS, Kit, encode, masked, outcome

pytestmark = pytest.mark.cluster

ENGINES = {"ddp": {}, "zero2": {"deepspeed": tiny.zero(2)}, "zero3": {"deepspeed": tiny.zero(3)}}
UNDER_ZERO = ("causal", "classifier", "seq2seq", "one_row_unmasked_own_loss", "sft_packed", "dpo", "reward")
BY_TWOS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
ENGINES |= {f"{engine}_by_twos": {**settings, **BY_TWOS} for engine, settings in ENGINES.items()}
CASES = [
    *((engine, name) for engine in ("ddp", "ddp_by_twos") for name in RECIPES),
    *((engine, name) for engine in ("zero2", "zero3") for name in UNDER_ZERO),
    *((engine, "causal") for engine in ("zero2_by_twos", "zero3_by_twos")),
]


# What each kind of trainer must report, so that a metric that upstream renames fails here and is not passed over.
COUNTS = dict.fromkeys(("causal", "gpt2", "own_loss"), "num_input_tokens_seen")
COUNTS |= {name: "num_tokens" for name in RECIPES if name.startswith(("sft", "lora", "dpo", "reward"))}
COUNTS = {name: count for name, count in COUNTS.items() if "packed" not in name}  # TRL counts the padding of packs
METRICS = {"classifier": ("eval_rows", "eval_accuracy"), "seq2seq": ("eval_rows", "eval_tokens")}


def streamed(name, kit, engine="ddp"):
    return outcome(RECIPES[name](replace(kit, settings=ENGINES[engine])))


def all_masked(kit):
    trainer = masked(kit, lambda text: False)
    before = tiny.weights(trainer.model)
    with pytest.raises(raysplit.RaysplitError, match="No token has had loss in 1 updates"):
        trainer.train()
    return tiny.distance(before, tiny.weights(trainer.model)), trainer.evaluate()["eval_loss"]


def masked_at_first(kit):
    texts = [*tiny.texts(59, longest=30), "the one row that has labels, at the end"]
    settings = {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    return outcome(masked(replace(kit, texts=texts, settings=settings), lambda text: text == texts[-1]))


@pytest.fixture(scope="module")
def reference(models, tmp_path_factory):
    kit = Kit(models, tmp_path_factory.mktemp("reference"), False)
    return functools.cache(lambda name: outcome(RECIPES[name](kit)))


@pytest.mark.parametrize(("engine", "name"), CASES)
def test_weights_losses_and_metrics_equal_one_process(kept_ranks, kit, reference, engine, name):
    expected, by_rank = reference(name), kept_ranks(streamed, name, kit, engine)
    assert expected["moved"] > 1e-3
    for got in by_rank:
        assert tiny.distance(got["weights"], expected["weights"]) < 1e-5
        assert len(got["updates"]) == 2
        for update, wanted in zip(got["updates"], expected["updates"], strict=True):
            assert update["loss"] == pytest.approx(wanted["loss"], abs=1e-4)
            assert update["epoch"] == wanted["epoch"]
            assert update["learning_rate"] == pytest.approx(wanted["learning_rate"])
            if name in COUNTS:
                assert update[COUNTS[name]] == wanted[COUNTS[name]]
        assert got["train"]["train_loss"] == pytest.approx(expected["train"]["train_loss"], abs=1e-4)
        assert got["eval"]["eval_loss"] == pytest.approx(expected["eval"]["eval_loss"], abs=1e-4)
        assert got["eval"]["eval_loss"] == by_rank[0]["eval"]["eval_loss"]
        for metric in METRICS.get(name, ()):
            assert got["eval"][metric] == expected["eval"][metric]


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *(("ddp_by_twos", name) for name in ("causal", "classifier", "sft_packed", "dpo", "reward")),
        *(("zero3", name) for name in ("causal", "sft_packed", "dpo")),
        ("zero2_by_twos", "causal"),
    ],
)
def test_epochs_of_several_updates_equal_one_process_given_the_same_rows(kept_ranks, kit, alone, engine, name):
    many = tiny.texts(31 if "packed" not in name else 70, shortest=6)
    by_rank = kept_ranks(replay.recorded, name, replace(kit, settings=ENGINES[engine], texts=many))
    expected = replay.in_one_process(name, replace(alone, texts=many), by_rank)
    assert len(expected["updates"]) >= 6 and expected["moved"] > 1e-3
    for got in by_rank:
        assert tiny.distance(got["weights"], expected["weights"]) < 1e-5
        losses = [[update["loss"] for update in each["updates"]] for each in (got, expected)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def balanced_and_not(name, kit):
    strategies = ({}, {"train_sampling_strategy": "batch_rebalance"})
    return [replay.recorded(name, replace(kit, settings={**kit.settings, **each})) for each in strategies]


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *(("ddp_by_twos", name) for name in ("classifier", "seq2seq", "sft_completion", "dpo", "reward")),
        *(("zero3_by_twos", name) for name in ("causal", "dpo")),
    ],
)
def test_batch_rebalance_gives_the_weights_of_the_unbalanced_run(kept_ranks, kit, engine, name):
    many = [text * (1 if number % 4 else 4) for number, text in enumerate(tiny.texts(31, shortest=6, longest=20))]
    by_rank = kept_ranks(balanced_and_not, name, replace(kit, settings=ENGINES[engine], texts=many, fold=False))
    plain, balanced = by_rank[0]
    assert tiny.distance(balanced["weights"], plain["weights"]) < 1e-5 < plain["moved"] / 100
    assert max(len(step) for _, each in by_rank for step in each["steps"]) > 2
    assert balanced["train"]["stream/useful"] > 1.2 * plain["train"]["stream/useful"]


def test_grouping_by_length_equals_one_process_given_the_same_rows(kept_ranks, kit, alone):
    many, settings = tiny.texts(31, shortest=6), {**BY_TWOS, "train_sampling_strategy": "group_by_length"}
    by_rank = kept_ranks(replay.recorded, "sft", replace(kit, settings=settings, texts=many))
    expected = replay.in_one_process("sft", replace(alone, texts=many), by_rank)
    assert tiny.distance(by_rank[0]["weights"], expected["weights"]) < 1e-5
    assert by_rank[0]["train"]["stream/useful"] > 0.75


def test_the_reference_itself_equals_plain_torch(reference, models):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
    for rate in (0.1, 0.05):
        rows = [torch.tensor(encode(text)) for text in TEXTS]
        summed = sum(
            torch.nn.functional.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="sum") for row in rows
        )
        model.zero_grad()
        (summed / sum(len(row) - 1 for row in rows)).backward()
        torch.optim.SGD(model.parameters(), rate).step()
    assert tiny.distance(tiny.weights(model), reference("causal")["weights"]) < 1e-5


def test_an_update_with_labels_masked_on_every_rank_gives_no_nan_and_no_change(kept_ranks, kit):
    for got in kept_ranks(masked_at_first, kit):
        assert [(update["loss"], update["grad_norm"]) for update in got["updates"][:3]] == [(0, 0)] * 3
        assert 0 < got["moved"] < 1 and got["eval"]["eval_loss"] == 0


def test_a_run_in_which_no_token_has_loss_stops_on_every_rank(kept_ranks, kit):
    assert kept_ranks(all_masked, kit) == [(0, 0)] * 3


def test_logs_count_real_rows_and_hold_the_streams_stats(kept_ranks, kit):
    final = kept_ranks(streamed, "causal", replace(kit, fold=False))[1]["train"]
    assert final["train_samples_per_second"] == pytest.approx(14 / final["train_runtime"], rel=1e-2)
    assert (final["stream/rows"], final["stream/filler"]) == (14, 4)
    assert final["stream/tokens"] == 2 * sum(map(len, TEXTS))


@pytest.mark.parametrize(("name", "limit"), [("sft_truncated", 16), ("sft_packed_truncated", 32)])
def test_truncated_tokens_are_counted(kept_ranks, kit, name, limit):
    cut = sum(max(0, len(text) + 1 - limit) for text in TEXTS)
    assert kept_ranks(streamed, name, kit)[0]["train"]["stream/truncated"] == 2 * cut
