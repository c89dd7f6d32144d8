"""What a correct run says, and does not say."""

import logging
import warnings

import pytest
import torch
import transformers as hf

from raysplit.health.logs import show_libraries_warnings_once
from raysplit.zero import comm
from tests.helpers import tiny
from tests.helpers.jobs import logged
from tests.helpers.trainers import classifier, sft


def said_by_accelerate(kit):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("accelerate")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    trainer = sft(kit)
    trainer.train()
    trainer.evaluate()
    logger.info("the end")
    return "\n".join(lines)


@pytest.mark.cluster
def test_accelerate_has_nothing_to_warn_of_under_zero_with_accumulation_and_evaluation(ranks, kit):
    kit.settings["deepspeed"] = tiny.zero(2)
    said = ranks(said_by_accelerate, kit, world=2)[0]
    assert "the end" in said and "mismatch" not in said and "remainder" not in said


def test_a_librarys_warning_is_shown_once_and_the_users_every_time():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        show_libraries_warnings_once()
        for _ in range(3):
            warnings.warn_explicit("old", FutureWarning, torch.__file__, 1)
            warnings.warn("mine", stacklevel=1)
    assert [str(each.message) for each in shown] == ["old", "mine", "mine", "mine"]


@pytest.mark.slow
def test_compiling_an_operator_is_announced(tmp_path, monkeypatch):
    comm.start_deepspeed()
    from deepspeed.ops.op_builder.builder import OpBuilder

    source = tmp_path / "empty.cpp"
    source.write_text(
        '#include <Python.h>\nstatic PyModuleDef module = {PyModuleDef_HEAD_INIT, "empty"};\n'
        "PyMODINIT_FUNC PyInit_empty() { return PyModule_Create(&module); }\n"
    )

    class Empty(OpBuilder):
        def absolute_name(self):
            return "empty"

        def sources(self):
            return [str(source)]

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(comm, "_COMPILING_S", 0)
    with logged() as said:
        assert Empty("empty").jit_load(verbose=False).__name__ == "empty"
    assert len(said) == 1 and "is compiling its empty operator" in said[0]


def test_tokens_are_logged_only_where_the_stream_can_count_them(kit):
    counted = classifier(kit)
    tokenizer = tiny.tokenizer()

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.zeros(len(rows), dtype=torch.long)}

    kit.settings["remove_unused_columns"] = False
    data = kit.data([{"text": text} for text in kit.texts])
    in_the_collator = kit.ready(hf.Trainer(counted.model, kit.args(hf.TrainingArguments), collate, data))
    assert counted.train().metrics["stream/tokens"] > 0
    metrics = in_the_collator.train().metrics
    assert metrics["stream/rows"] == 2 * len(kit.texts) and "stream/tokens" not in metrics
