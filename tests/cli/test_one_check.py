"""The command and a script, under every trainer, stop for the same rows. And every chat teaches the model to stop."""

from functools import partial

import pyarrow as pa
import pytest
import trl

import raysplit
from raysplit.errors import JobError
from raysplit.hf.trl import guards, stopping
from tests.cli.test_accounting import ANSWER, ASKED, ASSISTANT, RULE, SYSTEM, TEMPLATES, TOOLS, USER, plan, shown, turn  # noqa: F401
from tests.helpers import tiny
from tests.helpers.watching import watch_gradients

pytestmark = pytest.mark.slow

GRPO = ("--method", "grpo", "--reward_funcs", "think_format_reward")
OTHER = turn("assistant", "Gulls.")
STOPPED = {
    "an answer": ("sft", {"text": ASKED, "answer": ANSWER}, "'answer'"),
    "a verdict": ("sft", {"messages": [USER, ASSISTANT], "label": "poor"}, "'label'"),
    "a pair's question": ("dpo", {"question": ASKED, "chosen": " No.", "rejected": " Eh."}, "'question'"),
    "a context": ("kto", {"prompt": "In? ", "completion": "No.", "label": True, "context": RULE}, "'context'"),
    "a prompt's tools": ("grpo", {"prompt": [USER], "tools": TOOLS}, "'tools'"),
    "a prompt's settings": ("grpo", {"prompt": [USER], "chat_template_kwargs": {"enable_thinking": False}}, "kwargs'"),
    "a second prompt": ("grpo", {"prompt": ASKED, "messages": [SYSTEM, USER]}, "'messages'"),
    "a prompt's rule": ("grpo", {"prompt": ASKED, "system": RULE}, "'system'"),
}


def script(kit, method, rows, prepare=lambda data: data, **keywords):
    data = prepare(raysplit.as_dataset([pa.Table.from_pylist(rows)], num_rows=len(rows)))
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 2}
    if method == "grpo":
        settings |= {"num_generations": 2, "max_completion_length": 2}
        keywords["reward_funcs"] = lambda prompts, **_: [0.0] * len(prompts)
    args = kit.args(getattr(trl, f"{method.upper()}Config"), **settings)
    kind = getattr(trl, f"{method.upper()}Trainer")
    return kit.ready(kind(kit.path("llama"), args=args, train_dataset=data, **keywords))


@pytest.mark.parametrize("case", STOPPED)
def test_the_command_and_a_script_stop_alike_until_the_column_is_dropped(plan, kit, case):  # noqa: F811
    method, row, named = STOPPED[case]
    words = GRPO if method == "grpo" else ("--method", method)
    report, said = plan([row] * 8, *words)
    assert report is None and f"{named}, which training on" in said
    assert plan([row] * 8, *words, "--drop_columns", said.partition("--drop_columns ")[2].partition(",")[0])[0]
    with pytest.raises(raysplit.RaysplitError, match=f"{named}, which training on"):
        script(kit, method, [row] * 8).train()


@pytest.fixture
def model_with(models, tmp_path):
    def with_template(name):
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
        tokenizer.save_pretrained(tmp_path / name)
        (tmp_path / name / "config.json").write_bytes((models / "llama" / "config.json").read_bytes())
        return tmp_path / name

    return with_template


def test_a_role_that_the_template_drops_stops_a_trainer_that_generates(plan, model_with):  # noqa: F811
    rows = [{"prompt": [turn("developer", RULE), USER], "answer": "9"}] * 8
    assert "leaves out the text of the 'developer' turns" in plan(rows, *GRPO, model=model_with("qwen2_5"))[1]
    report, said = plan([{"prompt": [SYSTEM, USER], "answer": "9"}] * 8, *GRPO, model=model_with("qwen2_5"))
    assert report and not said


def describe(row):
    return f"{row['name']}: {row['weight']} kg"


@pytest.mark.parametrize("how", ["formatting_func", "map"])
def test_a_scripts_own_function_chooses_the_text_and_a_weight_that_it_prints_is_no_mark(kit, how):
    rows = [{"name": name, "weight": weight, "answer": "left out"} for name, weight in (("down", 0.0), ("bag", 2.5))]
    own = {"formatting_func": describe}
    if how == "map":
        own = {"prepare": lambda data: data.map(lambda row: {"text": describe(row)})}
    trainer = script(kit, "sft", rows, **own)
    batches = watch_gradients(trainer)
    trainer.train()
    assert sorted(text for batch in batches for text in batch.texts) == ["bag: 2.5 kg", "down: 0.0 kg"]


def test_a_weight_that_a_map_sets_is_a_mark(kit):
    def marked(data):
        return data.map(lambda row: {"text": row["name"], "weight": row["good"]})

    trainer = script(kit, "sft", [{"name": "no", "good": 0}, {"name": "yes", "good": 1}], marked)
    batches = watch_gradients(trainer)
    trainer.train()
    assert [text for batch in batches for text in batch.texts] == ["yes"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"instruction": ASKED, "output": ANSWER}], ()),
        ([{"messages": [USER, ASSISTANT]}], ()),
        ([{"messages": [USER, {**ASSISTANT, "weight": 1}, USER, {**OTHER, "weight": 0}]}], ()),
        ([{"prompt": [USER], "chosen": [ASSISTANT], "rejected": [OTHER]}], ("--method", "dpo")),
    ],
)
def test_under_glms_template_the_token_that_ends_an_answer_has_loss(plan, model_with, rows, words):  # noqa: F811
    assert f"{ANSWER}<|user|>]]" in shown(plan(rows, *words, model=model_with("glm4moe"))[0])[0]


def test_every_template_that_trl_ships_ends_an_answer_or_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<unused>"
    verdicts = {}
    for path in sorted(TEMPLATES.glob("*.jinja")):
        tokenizer.chat_template = path.read_text()

        def render(chat, template):
            return guards._render(tokenizer, {}, {"chat_template": template}, chat)

        try:
            rendered = partial(render, [USER, ASSISTANT])(stopping.template_that_stops(tokenizer, render))
        except JobError:
            verdicts[path.stem] = "refused"
        except Exception:  # it needs pictures, or content in parts
            continue
        else:
            verdicts[path.stem] = "ends" if rendered.rpartition(ANSWER)[2].strip() else "runs on"
    assert len(verdicts) > 20 and set(verdicts.values()) <= {"ends", "refused"}
    assert {verdicts[name] for name in ("glm4moe", "qwen3", "llama3")} == {"ends"}


def test_a_template_that_never_ends_an_answer_is_refused(plan, tmp_path):  # noqa: F811
    (path := tmp_path / "open.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    assert "never learn to stop" in plan([{"messages": [USER, ASSISTANT]}], "--chat_template_path", path)[1]


def test_plan_names_what_is_left_out_and_nothing_that_is_trained(plan):  # noqa: F811
    assert "under 'tools'" in plan([{"messages": [USER, ASSISTANT], "tools": [{"name": "gauge"}]}])[1]
    rows = [{"q": "Add.", "a": '[{"left": 20, "right": 0.25}]'}]
    assert plan(rows, "--prompt", "{q} ", "--completion", "{a}")[0]["left_out"] == {}
    pairs = [{"prompt": "In? ", "chosen": "No.", "rejected": other} for other in ("No.", "Eh.")]
    said = plan(pairs, "--method", "dpo")[1]
    assert "equal in the file, in 1 of" in said and "max_length" not in said
    assert "equal in the file" in plan(pairs[:1], "--method", "dpo")[1]
