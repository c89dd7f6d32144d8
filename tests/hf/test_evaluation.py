"""Evaluation and predictions on three ranks, against one process."""

from dataclasses import replace

import datasets
import pytest
import torch
import transformers as hf

from tests.helpers.trainers import HELD_OUT, RECIPES, Kit, accuracy, classifier, encode


def evaluations(kit):
    """Sets of 11 and 2 rows, evaluated at every step, and then predictions with their ids."""
    rows = [{"key": f"row {n}", "input_ids": encode(text), "label": len(text) % 3} for n, text in enumerate(HELD_OUT)]
    trainer = classifier(Kit(kit.models, kit.output, kit.streamed, {"eval_strategy": "steps", "eval_steps": 1}))
    trainer.eval_dataset = {"many": kit.data(rows), "few": kit.data(rows[:2])}
    trainer.train()
    output = trainer.predict(kit.data(rows, id_column="key"))
    keys = trainer.row_ids if kit.streamed else [row["key"] for row in rows]
    history = [entry for entry in trainer.state.log_history if any(name.startswith("eval_") for name in entry)]
    return history, dict(zip(keys, output.predictions.tolist(), strict=True)), len(output.predictions)


def batched_metrics(kit):
    seen = []

    def running(outputs, compute_result):
        seen.append((outputs.predictions, outputs.label_ids, outputs.losses))
        if compute_result:
            logits, labels, losses = (torch.cat(each).numpy() for each in zip(*seen, strict=True))
            return {**accuracy(hf.EvalPrediction(logits, labels)), "losses": len(losses)}
        return None

    settings = {"batch_eval_metrics": True, "include_for_metrics": ["loss"]}
    settings |= {"per_device_eval_batch_size": 2} if kit.streamed else {}
    return classifier(Kit(kit.models, kit.output, kit.streamed, settings), compute_metrics=running).evaluate()


@pytest.mark.cluster
def test_evaluation_scores_each_row_once_and_matches_predictions_to_rows(ranks, kit, alone):
    history, predictions, _ = evaluations(alone)
    assert [entry.get("eval_many_rows", entry.get("eval_few_rows")) for entry in history] == [11, 2, 11, 2]
    for got_history, got_predictions, count in ranks(evaluations, kit):
        for got, wanted in zip(got_history, history, strict=True):
            names = [name for name in wanted if name.endswith(("_loss", "_rows", "_accuracy"))]
            assert [got[name] for name in names] == pytest.approx([wanted[name] for name in names], abs=1e-4)
        assert count == 11
        torch.testing.assert_close(got_predictions, predictions, atol=1e-4, rtol=0)


@pytest.mark.cluster
def test_batch_eval_metrics(ranks, kit, alone):
    wanted = batched_metrics(alone)
    for got in ranks(batched_metrics, kit):
        assert (got["eval_rows"], got["eval_losses"], got["eval_accuracy"]) == (11, 11, wanted["eval_accuracy"])


def test_rows_are_grouped_by_length_only_when_the_loss_alone_is_kept(kit):
    def evaluated(**keywords):
        trainer = classifier(Kit(kit.models, kit.output, True, {"per_device_eval_batch_size": 3}), **keywords)
        collate, lengths = trainer.data_collator, []
        trainer.data_collator = lambda rows: lengths.append([len(row["input_ids"]) for row in rows]) or collate(rows)
        return trainer.evaluate()["eval_loss"], lengths

    (plain_loss, plain), (loss, grouped) = evaluated(), evaluated(compute_metrics=None)
    assert sum(plain, []) == list(map(len, HELD_OUT)) and loss == pytest.approx(plain_loss, abs=1e-5)
    assert sum(sorted(map(sorted, grouped)), []) == sorted(map(len, HELD_OUT))


def scored_in_memory(kit, name, settings):
    trainer = RECIPES[name](replace(kit, settings=settings if kit.streamed else {}))
    rows = [{"input_ids": encode(text), "label": len(text) % 3} for text in HELD_OUT]
    rows = rows if name == "classifier" else [{"input_ids": row["input_ids"]} for row in rows]
    held = datasets.Dataset.from_list(rows)
    losses = [trainer.evaluate(each)["eval_loss"] for each in (held, held.to_iterable_dataset(), held.take(2))]
    return losses, trainer.predict(held).predictions if name == "classifier" else None


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "settings"),
    [("classifier", {"train_sampling_strategy": "group_by_length"}), ("causal", {"dataloader_drop_last": True})],
)
def test_a_set_in_memory_is_scored_once_exactly_and_in_its_order(ranks, kit, alone, name, settings):
    losses, predictions = scored_in_memory(alone, name, {})
    for got_losses, got in ranks(scored_in_memory, kit, name, {"per_device_eval_batch_size": 2, **settings}):
        assert got_losses == pytest.approx(losses, abs=1e-5) and got == pytest.approx(predictions, abs=1e-5)
