"""The command's workers against TRL's own trainers in one process: each method, adapters, and published configs."""

import json

import datasets
import peft
import pytest
import transformers as hf
import trl
import yaml

from tests.helpers import tiny
from tests.helpers.commands import job_of, work, write_rows
from tests.helpers.trainers import TEXTS, chat, pair

pytestmark = pytest.mark.cluster

# Seven rows are one update on two workers, so the order of the rows does not matter.
EXACT = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "num_train_epochs": 2, "logging_steps": 1}
SIZES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no", "report_to": "none"}
LORA = {
    "use_peft": True,
    "lora_r": 2,
    "lora_dropout": 0.0,
    "lora_target_modules": ["q_proj", "v_proj"],
    "merge_adapter": True,
}
KINDS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
}


def chat_pair(text):
    question, answer = chat(text)["messages"]
    return {"prompt": [question], "chosen": [answer], "rejected": [{**answer, "content": text[::-2]}]}


def sharegpt_pair(text):
    turns = {name: {"from": "gpt", "value": each[0]["content"]} for name, each in chat_pair(text).items()}
    return {"conversations": [{**turns.pop("prompt"), "from": "human"}], **turns}


def with_margin(text):
    return {**pair(text), "margin": len(text) / 10}


def config_file(folder, models, rows, **settings):
    given = {
        "model_name_or_path": str(models / "llama"),
        "chat": False,
        "data": str(write_rows(folder / "rows.jsonl", rows)),
    }
    (folder / "job.yaml").write_text(
        yaml.safe_dump({**given, "output_dir": str(folder / "out"), **EXACT, **SIZES, **settings})
    )
    return folder / "job.yaml"


def stock(method, model, folder, rows, **keywords):
    trainer, config = KINDS[method]
    args = tiny.arguments(config, folder / "stock", per_device_train_batch_size=7, num_train_epochs=2)
    made = trainer(model, args=args, train_dataset=datasets.Dataset.from_list(rows), **keywords)
    made.train()
    return made.model


def saved(method, folder):
    return tiny.weights(
        (hf.AutoModelForSequenceClassification if method == "reward" else hf.AutoModelForCausalLM).from_pretrained(
            folder
        )
    )


@pytest.mark.parametrize(
    ("method", "written", "plain", "settings"),
    [
        ("sft", chat, chat, {"packing": False}),
        ("dpo", pair, pair, {"deepspeed": tiny.zero(3, stage3_gather_16bit_weights_on_model_save=False)}),
        ("dpo", sharegpt_pair, chat_pair, {}),
        ("reward", with_margin, with_margin, {}),
        ("sft", chat, chat, {"distributed_config": {"fsdp_size": 2}}),
        (
            "sft",
            chat,
            chat,
            {"parallelism_config": {"sp_size": 2}, "deepspeed": tiny.zero(2), "per_device_train_batch_size": 4},
        ),
    ],
    ids=["sft", "dpo, with ZeRO-3 not gathering", "dpo on ShareGPT", "reward", "FSDP2", "Ulysses"],
)
def test_the_saved_weights_equal_the_stock_trainers(ranks, models, tmp_path, method, written, plain, settings):
    config = config_file(tmp_path, models, map(written, TEXTS), method=method, **settings)
    results = ranks(work, config, world=2)[0]
    expected = tiny.weights(stock(method, str(models / "llama"), tmp_path, list(map(plain, TEXTS))))
    start = tiny.weights(hf.AutoModel.from_pretrained(models / "llama"))["layers.0.mlp.up_proj.weight"]
    assert tiny.distance(saved(method, tmp_path / "out"), expected) < 1e-5
    assert (expected["model.layers.0.mlp.up_proj.weight"] - start).abs().max() > 1e-4
    assert json.loads((tmp_path / "out" / "raysplit_results.json").read_text())["updates"] == results["updates"] == 2
    assert job_of(tmp_path / "out" / "raysplit_config.yaml") == job_of(config)


@pytest.mark.parametrize(("method", "row", "dora"), [("sft", chat, True), ("reward", pair, False)])
def test_an_adapter_is_trained_merged_and_trained_further(ranks, models, tmp_path, method, row, dora):
    rows, base = list(map(row, TEXTS)), str(models / "llama")
    config = config_file(tmp_path, models, rows, method=method, use_dora=dora, **LORA)
    ranks(work, config, world=2)
    task = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
    lora = peft.LoraConfig(task_type=task, r=2, lora_alpha=32, target_modules=["q_proj", "v_proj"], use_dora=dora)
    model = stock(method, base, tmp_path, rows, peft_config=lora)
    ranks(work, config, "--model", tmp_path / "out", "--output_dir", tmp_path / "more", world=2)
    further = tiny.weights(stock(method, model, tmp_path, rows, processing_class=tiny.tokenizer()).merge_and_unload())
    first = tiny.weights(stock(method, base, tmp_path, rows, peft_config=lora).merge_and_unload())
    assert tiny.distance(saved(method, tmp_path / "out" / "merged"), first) < 1e-5
    assert (
        tiny.distance(saved(method, tmp_path / "more" / "merged"), further) < 1e-5 < tiny.distance(first, further) / 10
    )


def test_deepspeeds_own_decay_follows_a_run_of_unknown_length_and_dtype_takes_effect(ranks, models, tmp_path):
    params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    deepspeed = {**tiny.zero(2), "scheduler": {"type": "WarmupDecayLR", "params": params}}
    rows = [{"text": text} for text in tiny.texts(150)]
    settings = {"max_length": 64, "num_train_epochs": 1, "gradient_accumulation_steps": 1, "warmup_steps": 0.25}
    config = config_file(
        tmp_path, models, rows, deepspeed=deepspeed, dtype="bfloat16", attn_implementation="eager", **settings
    )
    rates = [
        entry["learning_rate"] for entry in ranks(work, config, world=2)[0]["log_history"] if "learning_rate" in entry
    ]
    top = rates.index(max(rates))
    assert len(rates) > 10 and 2 <= top <= len(rates) // 2 and max(rates) == pytest.approx(0.1)
    assert rates[top:] == sorted(rates[top:], reverse=True) and 0 < rates[-1] < 0.02
    assert job_of(config).loader.init_kwargs(None) == {
        "trust_remote_code": False,
        "dtype": "bfloat16",
        "attn_implementation": "eager",
    }


def test_a_merged_model_stops_at_the_token_that_it_was_trained_to(ranks, models, tmp_path):
    config, found = config_file(tmp_path, models, map(chat, TEXTS), eos_token="<unused>", **LORA), []
    (tmp_path / "plain").mkdir()
    plain = config_file(
        tmp_path / "plain", models, map(chat, TEXTS), eos_token="<unused>", output_dir=str(tmp_path / "all")
    )
    for job, folder in ((config, "out/merged"), (plain, "all")):
        ranks(work, job, world=1)
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        found.append((model.config.eos_token_id, model.generation_config.eos_token_id))
    assert found[0] == found[1] and 3 in found[0][1]
