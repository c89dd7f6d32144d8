"""Chats and masks as people write them: the tokens and the labels of each, against TRL in memory on the plain form."""

import json
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl

import raysplit
from raysplit.arrow.convert import to_table
from raysplit.cli.main import main
from raysplit.health.logs import warn_once
from tests.helpers import tiny
from tests.helpers.commands import planned
from tests.helpers.watching import watch_collator

pytestmark = pytest.mark.slow  # each builds a trainer

QWEN = str(Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja")
CALL = {"name": "tide", "arguments": {"port": "north", "days": 2}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"port": {"default": None}}}}]


def turns(*pairs, role="role", content="content"):
    return [{role: pair[0], content: pair[1], **(pair[2] if pair[2:] else {})} for pair in pairs]


def sharegpt(*pairs):
    return {"conversations": turns(*pairs, role="from", content="value")}


def calling(**turn):
    return {"messages": [PLAIN["messages"][1], {"role": "assistant", **turn}, *turns(("tool", "High"))], "tools": TOOLS}


PLAIN = {"messages": turns(("system", "Be brief."), ("user", "Is it deep?"), ("assistant", "Very."))}
CALLING = calling(content="", tool_calls=[{"type": "function", "function": CALL}])
AS_TEXT = {**CALL, "arguments": json.dumps(CALL["arguments"])}
PARTS = [{"type": "text", "text": "Is it "}, {"type": "text", "text": "deep?"}]
FORMS = {
    "ShareGPT": (sharegpt(("system", "Be brief."), ("human", "Is it deep?"), ("gpt", "Very.")), PLAIN),
    "a system column": (sharegpt(("human", "Is it deep?"), ("gpt", "Very.")) | {"system": "Be brief."}, PLAIN),
    "from under messages": (
        {"messages": sharegpt(("system", "Be brief."), ("Human", "Is it deep?"), ("GPT", "Very."))["conversations"]},
        PLAIN,
    ),
    "role under conversations": ({"conversations": PLAIN["messages"]}, PLAIN),
    "capitals and parts": (
        {"messages": turns(("SYSTEM", "Be brief."), ("User", PARTS), ("Assistant", "Very."))},
        PLAIN,
    ),
    "OpenAI's calls": (calling(tool_calls=[{"id": "c", "type": "function", "function": AS_TEXT}]), CALLING),
    "ShareGPT's calls": (
        sharegpt(("human", "Is it deep?"), ("function_call", json.dumps(CALL)), ("observation", "High"))
        | {"tools": json.dumps(TOOLS)},
        CALLING,
    ),
}


@pytest.fixture(autouse=True)
def fresh_warnings():
    warn_once.cache_clear()


def sft(models, folder, data, **settings):
    args = tiny.arguments(trl.SFTConfig, folder, **{"max_steps": 1, "max_length": 4096, **settings})
    return trl.SFTTrainer(str(models / "llama"), args=args, train_dataset=data)


def in_memory(models, folder, row, **settings):
    """The spans of text, by whether they have loss."""
    data = datasets.IterableDataset.from_generator(lambda: iter([json.loads(json.dumps(row))]))
    return marked(next(iter(sft(models, folder, data, **settings).train_dataset)))


def marked(row):
    tokens = zip(tiny.tokenizer().convert_ids_to_tokens(row["input_ids"]), row["labels"], strict=True)
    text = "".join(f"\0{token}\1" if label != -100 else token for token, label in tokens).replace("\1\0", "")
    parts = re.split("[\0\1]", text)
    return [(tiny.tokenizer().convert_tokens_to_string([part]), bool(n % 2)) for n, part in enumerate(parts) if part]


def streamed(models, folder, tables, **settings):
    trainer = sft(models, folder, raysplit.as_dataset(tables), **settings)
    batches = watch_collator(trainer)
    raysplit.prepare_trainer(trainer, watchdog=False).train()
    return [marked(row) for rows in batches for row in rows]


@pytest.fixture
def flags(models, tmp_path):
    def make(*rows, **settings):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        given = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        return [
            "--model",
            str(models / "llama"),
            "--data",
            str(tmp_path / "rows.jsonl"),
            "--max_length",
            "4096",
            *given,
        ]

    return make


def shown(capsys, words):
    report = planned(capsys, *words, "--show", 9)
    return [[(span["text"], span["loss"]) for span in row["spans"]] for row in report["shown"]]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_chat_gives_the_tokens_and_the_mask_of_the_plain_one(models, tmp_path, flags, capsys, form):
    (row, plain), settings = FORMS[form], {"chat_template_path": QWEN, "assistant_only_loss": True}
    expected = in_memory(models, tmp_path, plain, **settings)
    assert {loss for _, loss in expected} == {True, False}
    assert shown(capsys, flags(row, **settings)) == [expected]
    table = to_table({name: [value] for name, value in row.items()})
    assert streamed(models, tmp_path, [table], **settings) == [expected]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"input_ids": [70, 71, 72], "completion_mask": [0, 0, 1]}, {"completion_only_loss": True}),
        ({"input_ids": [70, 71, 72], "assistant_masks": [0, 1, 0]}, {}),
        ({"text": "other", "input_ids": [70, 71, 72], "labels": [-100, -100, 72]}, {}),
        ({"prompt": "One, ", "completion": "two"}, {}),
    ],
)
def test_masks_reach_trl(models, tmp_path, flags, capsys, row, settings):
    expected = in_memory(models, tmp_path, row, **settings)
    assert shown(capsys, flags(row, **settings)) == [expected] and expected[0][1] is False


@pytest.mark.parametrize("only", [True, False])
def test_a_turn_with_weight_0_has_no_loss(flags, capsys, only):
    chat = turns(
        ("user", "a"), ("assistant", "Wrong", {"weight": 0}), ("user", "b"), ("assistant", "Right", {"weight": 1})
    )
    _, spans = shown(capsys, flags(PLAIN, {"messages": chat}, assistant_only_loss=only))
    assert spans == [("user:a;assistant:Wrong<eos>user:b;assistant:", False), ("Right<eos>", True)]


def test_alpaca_and_templates_put_the_loss_on_the_answer(flags, capsys):
    rows = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Wave.", "input": "", "output": "Hi"},
    ]
    assert shown(capsys, flags(*rows)) == [
        [("user:Add.\n\n1 2;assistant:", False), ("3<eos>", True)],
        [("user:Wave.;assistant:", False), ("Hi<eos>", True)],
    ]
    templates = {"prompt": "Q: {instruction}\\n", "completion": "A: {output}"}
    assert shown(capsys, flags(rows[0], **templates)) == [[("Q: Add.\n", False), ("A: 3<eos>", True)]]


def test_plan_shows_rows_without_colour_and_counts_loss_after_the_cut(flags, capsys):
    words = flags({"prompt": "[red]\x1b[2J", "completion": "abcdef"}, chat=False, max_length=12)
    assert planned(capsys, *words)["loss_tokens"] == 3
    assert main(["plan", *words, "--show", "1"]) == 0
    assert (
        "rows.jsonl, line 1: 12 tokens, with loss on those in [[ ]]\n[red]\\x1b[2J[[abc]]<<cut here: 4 "
        in capsys.readouterr().out
    )


def test_arrow_structs_lose_their_padding_with_one_warning(models, tmp_path, flags, capsys, caplog):
    other = calling(
        content="", tool_calls=[{"type": "function", "function": {"name": "bus", "arguments": {"line": 4}}}]
    )
    rows = [{"messages": row["messages"]} for row in (CALLING, other)]
    expected = [in_memory(models, tmp_path, row, chat_template_path=QWEN) for row in rows]
    assert streamed(models, tmp_path, [pa.Table.from_pylist(rows)], chat_template_path=QWEN) == expected
    assert caplog.text.count("Arrow structs") == 1
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    capsys.readouterr()
    assert shown(capsys, flags(chat_template_path=QWEN, data=tmp_path / "rows.parquet")) == expected


def test_the_users_own_map_gets_a_chat_as_it_was_written(models, tmp_path):
    data = raysplit.as_dataset([pa.Table.from_pylist([FORMS["ShareGPT"][0]])])
    data = data.map(lambda row: {"text": row["conversations"][1]["from"]}, remove_columns=data.column_names)
    assert marked(sft(models, tmp_path, data).train_dataset.head()) == [("human<eos>", True)]


QUESTION = sharegpt(("human", "Is it deep?"))
FAULTS = {
    "an unknown role": ({"messages": turns(("user", "a"), ("narrator", "b"))}, {}, "unknown role 'narrator'"),
    "a call that is not rendered": (CALLING, {}, "cannot render the call of 'tide'"),
    "a role that is not rendered": (
        {"messages": turns(("user", "a"), ("ipython", "Forty-two"), ("assistant", "b"))},
        {"chat_template_path": QWEN},
        "leaves out the text of the 'ipython' turns",
    ),
    "no answer": ({"messages": turns(("user", "a"))}, {}, "The chat has no"),
    "another key": ({"messages": [{"role": "user", "text": "a"}]}, {}, "has no content. Its keys are ['role', 'text']"),
    "half a weight": ({"messages": turns(("user", "a"), ("assistant", "b", {"weight": 0.5}))}, {}, "weight 0.5"),
    "pictures": (PLAIN | {"images": ["a.jpg"]}, {}, "'images'"),
    "a picture in a turn": ({"messages": turns(("user", [{"type": "image_url", "text": None}]))}, {}, "image_url"),
    "preferences": ({"messages": QUESTION["conversations"], "chosen": {"from": "gpt", "value": "Yes"}}, {}, "'chosen'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_row_that_would_be_trained_as_something_else_is_named(models, tmp_path, flags, capsys, fault):
    row, settings, words = FAULTS[fault]
    assert main(["plan", *flags(PLAIN, PLAIN, row, PLAIN, **settings)]) == 1
    said = capsys.readouterr().err
    assert (
        words in said and "rows.jsonl, line 3: " in said and len(said[said.index("raysplit plan") :].splitlines()) == 1
    )
    tables = [to_table({name: [value] for name, value in each.items()}) for each in (PLAIN, row)]
    with pytest.raises(raysplit.RaysplitError, match=re.escape(words)):
        streamed(models, tmp_path, tables, **settings)


@pytest.mark.parametrize("form", ["ShareGPT", "a system column"])
def test_a_system_prompt_that_the_template_leaves_out_stops_the_run(models, tmp_path, flags, capsys, form):
    template = tmp_path / "no_system.jinja"
    template.write_text(tiny.CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'"))
    row, _ = FORMS[form]
    assert main(["plan", *flags(row, chat_template_path=str(template), max_bad_rows=5)]) == 1
    assert "leaves out the text of the 'system' turns" in capsys.readouterr().err
    with pytest.raises(raysplit.RaysplitError, match="leaves out the text of the 'system' turns"):
        streamed(models, tmp_path, [pa.Table.from_pylist([row])], chat_template_path=str(template))


def test_a_label_beside_a_chat_is_refused_until_it_is_dropped_and_beside_text_is_its_class(flags, capsys, caplog):
    assert main(["plan", *flags(PLAIN | {"label": False})]) == 1
    assert "--drop_columns label" in capsys.readouterr().err
    assert planned(capsys, *flags(PLAIN | {"label": False}, drop_columns="label"))["rows"] == 1 and not caplog.text
    assert planned(capsys, *flags({"text": "a", "label": 1}))["rows"] == 1


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (PLAIN | {"weight": 0.5}, "--drop_columns weight"),
        ({"instruction": "Sum up.", "context": "A tide.", "output": "Wet."}, "--drop_columns context"),
        ({"prompt": "Sum up: A tide.", "context": "A tide.", "completion": " Wet."}, None),
        ({"messages": turns(("user", "a", {"train": False}), ("assistant", "b", {"train": True}))}, None),
    ],
)
def test_what_would_change_a_sound_example_is_refused(flags, capsys, caplog, row, words):
    assert main(["plan", *flags(row)]) == bool(words)
    assert words in capsys.readouterr().err if words else not caplog.text


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"text": "abc"}, {"completion_only_loss": True}, "the rows have no completion"),
        ({"prompt": "a long question", "completion": " b"}, {"max_length": 8}, "No token has"),
        ({"prompt": "a long question", "completion": " b"}, {"max_length": 8, "packing": True}, "No token has"),
    ],
)
def test_a_run_that_would_learn_nothing_or_the_wrong_part_is_refused(
    models, tmp_path, flags, capsys, row, settings, words
):
    assert main(["plan", *flags(row, **{"packing": False, **settings})]) == 1
    assert words in capsys.readouterr().err
    with pytest.raises(raysplit.RaysplitError, match=f"{words}|All 1 rows were dropped"):
        streamed(models, tmp_path, [pa.Table.from_pylist([row])], **settings)
