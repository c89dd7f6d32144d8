"""Every text in a row is in its tokens, or is named. And the advice of each message works."""

import json
import logging
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import pyzstd
import tokenizers
import trl

import raysplit
from raysplit.cli.data.split import Split
from raysplit.cli.main import main
from raysplit.cli.train.command import _with_its_first_split
from raysplit.hf.trl import accounting, guards
from tests.helpers import tiny
from tests.helpers.commands import job_of, work, write_rows
from tests.helpers.trainers import chat

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ASKED, ANSWER, THOUGHT, RULE = "Is the tide in?", "It is out.", "The sand is dry.", "Answer as the harbour master."


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


USER, ASSISTANT, SYSTEM = turn("user", ASKED), turn("assistant", ANSWER), turn("system", RULE)
SCHEMA = {"type": "object", "properties": {"pier": {"type": "integer"}}}
GAUGE = {"name": "gauge", "description": "Reads the height of the water."}
TOOLS = [{"type": "function", "function": {**GAUGE, "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "gauge", "arguments": {"pier": 2}}}
WITH_A_TOOL = {
    "messages": [USER, turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"metres": 0.4}'), ASSISTANT],
    "tools": TOOLS,
}


@pytest.fixture
def plan(models, tmp_path, capsys, caplog):
    """Gives the report, or None; and the warnings or the error."""

    def run(rows, *words, template=None, model=models / "llama"):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        words += ("--chat_template_path", TEMPLATES / f"{template}.jinja") if template else ()
        caplog.clear()
        status = main(["plan", "--json", "--show", "4", *map(str, ("--model", model, "--data", path, *words))])
        out, err = capsys.readouterr()
        warnings = [
            each.getMessage() for each in caplog.records if each.name == "raysplit" and each.levelno >= logging.WARNING
        ]
        return (None, err.splitlines()[-1]) if status else (json.loads(out), "\n".join(warnings))

    return run


def shown(report):
    return [
        "".join(f"[[{each['text']}]]" if each["loss"] else each["text"] for each in row["spans"])
        for row in report["shown"]
    ]


def gemini(role, **part):
    return {"role": role, "parts": [part]}


SAME_CHATS = {
    "value parts": (
        {"messages": [turn(each["role"], [{"type": "text", "value": each["content"]}]) for each in (USER, ASSISTANT)]},
        {"messages": [USER, ASSISTANT]},
    ),
    "a list of turns": ([USER, ASSISTANT], {"messages": [USER, ASSISTANT]}),
    "thinking": (
        {
            "messages": [
                USER,
                turn(
                    "assistant",
                    [{"type": "thinking", "thinking": THOUGHT, "signature": "x1"}, {"type": "text", "text": ANSWER}],
                ),
            ]
        },
        {"messages": [USER, {**ASSISTANT, "reasoning_content": THOUGHT}]},
    ),
    "system as parts": (
        {"system": [{"text": RULE}], "messages": [USER, ASSISTANT]},
        {"messages": [SYSTEM, USER, ASSISTANT]},
    ),
    "a result as an object": (
        {**WITH_A_TOOL, "messages": [*WITH_A_TOOL["messages"][:2], turn("tool", {"metres": 0.4}), ASSISTANT]},
        WITH_A_TOOL,
    ),
    "functions": ({"messages": WITH_A_TOOL["messages"], "functions": [TOOLS[0]["function"]]}, WITH_A_TOOL),
    "Anthropic": (
        {
            "tools": [{**GAUGE, "input_schema": SCHEMA}],
            "messages": [
                USER,
                turn("assistant", [{"type": "tool_use", "id": "t1", "name": "gauge", "input": {"pier": 2}}]),
                turn(
                    "user",
                    [
                        {
                            "type": "tool_result",
                            "tool_use_id": "t1",
                            "content": [{"type": "text", "text": '{"metres": 0.4}'}],
                        }
                    ],
                ),
                ASSISTANT,
            ],
        },
        WITH_A_TOOL,
    ),
    "Bedrock": (
        {
            "toolConfig": {"tools": [{"toolSpec": {**GAUGE, "inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                turn("user", [{"text": ASKED}]),
                turn("assistant", [{"toolUse": {"toolUseId": "t1", "name": "gauge", "input": {"pier": 2}}}]),
                turn("user", [{"toolResult": {"toolUseId": "t1", "content": [{"json": {"metres": 0.4}}]}}]),
                ASSISTANT,
            ],
        },
        WITH_A_TOOL,
    ),
    "Gemini": (
        {
            "systemInstruction": gemini("system", text=RULE),
            "tools": [{"functionDeclarations": [TOOLS[0]["function"]]}],
            "contents": [
                gemini("user", text=ASKED),
                gemini("model", functionCall={"name": "gauge", "args": {"pier": 2}}),
                gemini("user", functionResponse={"name": "gauge", "response": {"metres": 0.4}}),
                gemini("model", text=ANSWER),
            ],
        },
        {**WITH_A_TOOL, "messages": [SYSTEM, *WITH_A_TOOL["messages"]]},
    ),
}


def in_a_script(kit, rows, kind=trl.SFTTrainer, config=trl.SFTConfig, **settings):
    data = raysplit.as_dataset([pa.Table.from_pylist([row]) for row in rows], num_rows=len(rows))
    return kit.ready(kind(kit.path("llama"), args=kit.args(config, **settings), train_dataset=data))


@pytest.mark.parametrize("name", SAME_CHATS)
def test_other_ways_to_write_a_chat_give_what_the_template_makes_of_the_plain_one(plan, name):
    row, plain = SAME_CHATS[name]
    template = (TEMPLATES / "qwen3.jinja").read_text()
    wanted = tiny.tokenizer().apply_chat_template(
        plain["messages"], plain.get("tools"), chat_template=template, tokenize=False
    )
    report, said = plan([row], "--max_length", 2000, template="qwen3")
    assert report and shown(report) == [f"[[{wanted}]]"] and not said


def test_a_template_that_writes_results_as_json_gets_the_object(plan):
    report, said = plan([SAME_CHATS["a result as an object"][0]], "--max_length", 4000, template="gptoss")
    assert '<|message|>{"metres": 0.4}<|end|>' in shown(report)[0] and not said


def test_loss_weight_is_weight(plan):
    rows = [{"messages": [USER, turn("assistant", "No idea.", loss_weight=0.0), USER, {**ASSISTANT, "loss_weight": 1}]}]
    assert re.findall(r"\[\[(.*?)]]", shown(plan(rows, "--assistant_only_loss")[0])[0]) == [f"{ANSWER}<eos>"]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ([{"type": "citation", "quote": THOUGHT}], "type 'citation'"),
        ([{"text": ANSWER, "document": {"body": THOUGHT}}], "the keys ['text', 'document']"),
        ({"verdict": ANSWER}, "the keys ['verdict']"),
        ([[ANSWER]], "a value"),
    ],
)
def test_an_unknown_part_is_a_bad_row(plan, content, named):
    rows = [chat("sound"), {"messages": [USER, turn("assistant", content)]}]
    report, said = plan(rows)
    assert report is None and "rows.jsonl, line 2: " in said and named in said
    assert plan(rows, "--max_bad_rows", 1)[0]["rows"] == 1


NOT_PROSE = {
    "id": "a81f-22c0",
    "source": "https://example.org/tides/a b.html",
    "category": "Science and Nature",
    "subject": "high school earth science",
    "score": 4.5,
    "tags": ["sea", "open_qa"],
    "saved": "2024-05-01 12:00:00",
    "meta": {"by": "Coastal Survey Ltd.", "language": "en"},
}
LEFT_OUT = {
    "notes": lambda row: {**row, "notes": [{"author": "x", "body": THOUGHT}]},
    "hint": lambda row: {**row, "hint": "砂は乾いています。"},
    "extra": lambda row: {**row, "extra": json.dumps({"why": THOUGHT})},
    "critique": lambda row: {"messages": [USER, {**ASSISTANT, "critique": THOUGHT}]},
    "reasoning_content": lambda row: {"messages": [USER, {**ASSISTANT, "reasoning_content": "dry"}]},
    "thinking": lambda row: SAME_CHATS["thinking"][0],
    "tools": lambda row: {**row, "tools": TOOLS},
}


def test_a_sound_file_gets_no_warning_and_plan_lists_its_other_values(plan):
    report, said = plan([{"messages": [USER, ASSISTANT], "prompt": ASKED, **NOT_PROSE}] * 2)
    assert not said and {
        key: (each["rows"], each["prose"]) for key, each in report["left_out"].items()
    } == dict.fromkeys(NOT_PROSE, (2, False))


@pytest.mark.parametrize("key", LEFT_OUT)
def test_prose_that_is_left_out_is_named_with_its_count_and_first_place_until_it_is_dropped(plan, key):
    rows = [LEFT_OUT[key](chat("sound")) if n in (70, 71, 90) else chat("sound") for n in range(1, 100)]
    report, said = plan(rows)
    assert re.fullmatch(
        rf"The text under '{key}' is left out of training in 3 of the 99 rows, first at \S+, line 70\..*", said
    )
    assert report["left_out"][key]["rows"] == 3 and report["left_out"][key]["prose"]
    assert plan(rows, *re.search(r"(--drop_columns) (\w+)", said).groups())[1] == ""


def test_a_system_column_beside_a_system_turn_is_refused_until_it_is_dropped(plan):
    rows = [{"system": "Speak like a pirate.", "messages": [SYSTEM, USER, ASSISTANT]}]
    assert "error" in (said := plan(rows)[1]) and "--drop_columns system" in said
    assert plan(rows, "--drop_columns", "system")[1] == ""


def test_a_dropped_key_is_not_trained_though_the_template_has_a_place_for_it(plan):
    report, _ = plan([SAME_CHATS["thinking"][1]], "--drop_columns", "reasoning_content", template="qwen3")
    assert THOUGHT not in shown(report)[0] and ANSWER in shown(report)[0]


def test_reasoning_that_the_template_strips_from_earlier_turns_is_named(plan):
    first = turn("assistant", f"<think>\n{THOUGHT}\n</think>\n\nOut.")
    assert plan([{"messages": [USER, first]}], template="qwen3")[1] == ""
    assert "under 'think'" in plan([{"messages": [USER, first, USER, ASSISTANT]}], template="qwen3")[1]


def test_a_script_is_told_too_and_few_of_its_rows_are_decoded(kit, caplog, monkeypatch):
    check, checked = accounting.Accountant._check, []
    monkeypatch.setattr(accounting.Accountant, "_check", lambda *given: checked.append(1) or check(*given))
    rows = [{"id": n, "text": "ab", "aside": THOUGHT if n >= 250 else ""} for n in range(300)]
    in_a_script(kit, rows, per_device_train_batch_size=50, train_sampling_strategy="sequential").train()
    assert (
        caplog.text.count("under 'aside' is left out of training in 50 of the 300 rows, first at the row {'id': 250")
        == 1
    )
    assert len(checked) < 0.05 * 600


def test_rendered_text_gets_no_second_bos_or_eos_and_plain_text_after_a_chat_gets_its_eos(plan, models, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<unused>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<unused> $A", None, [("<unused>", 3)]
    )
    shutil.copytree(models / "llama", tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    report, _ = plan([{"text": "<unused>out<eos>\n"}, {"text": "out"}], model=tmp_path / "model")
    assert shown(report) == ["[[<unused>out<eos>\n]]", "[[<unused>out<eos>]]"]
    rows = [{"prompt": [USER], "completion": [ASSISTANT]}, {"prompt": "<unused>In? ", "completion": "Out."}]
    assert shown(plan(rows, model=tmp_path / "model")[0])[1] == "<unused>In? [[Out.<eos>]]"
    assert shown(plan(rows[::-1], model=tmp_path / "model")[0])[1] == f"user:{ASKED};assistant:[[{ANSWER}<eos>]]"


@pytest.mark.parametrize("packing", ["true", "false"])
def test_rows_whose_loss_is_cut_away_are_counted_and_named(plan, packing):
    rows = [{"prompt": "a" * (3 if n % 4 == 0 else 30), "completion": "bcd"} for n in range(8)]
    report, said = plan(rows, "--max_length", 6, "--packing", packing, "--chat", "false")
    assert (report["dropped_rows"], report["loss_tokens"], report["trained_tokens"]) == (6, 6, 12)
    assert re.search(r"No token has loss.* 6 of the 8 rows, first at \S+, line 2\.", said)
    assert [each["cut_tokens"] for each in report["shown"]] == [1, 28, 28, 28]
    assert plan(rows, "--max_length", 34, "--packing", packing, "--chat", "false")[1] == ""


ALIKE = [{"prompt": f"Q{n}: ", "chosen": "Let me see. Yes.", "rejected": "Let me see. No."} for n in range(4)]


def test_pairs_that_are_cut_to_the_same_are_named_and_a_run_of_nothing_else_stops(plan, kit):
    report, said = plan(
        [*ALIKE, {"prompt": "Q: ", "chosen": "a", "rejected": "b"}], "--method", "dpo", "--max_length", 10
    )
    assert (report["tokens"], report["truncated_tokens"], report["trained_tokens"], report["equal_pairs"]) == (
        89,
        44,
        45,
        4,
    )
    assert "equal, once cut to max_length, in 4 of the 5 rows" in said
    assert "In all 4 pairs" in plan(ALIKE, "--method", "dpo", "--max_length", 10)[1]
    assert plan(ALIKE, "--method", "dpo", "--max_length", 30)[1] == ""
    with pytest.raises(ValueError, match="In all 4 pairs"):
        in_a_script(kit, ALIKE, trl.DPOTrainer, trl.DPOConfig, max_length=10).train()


OTHER = turn("assistant", "Gulls.")
PAIRS = {
    "a trailing space": ({"chosen": "Row out. ", "rejected": "Stay."}, (), ["[[Row out. <eos>]]", "[[Stay.<eos>]]"]),
    "text twice": (
        {"prompt": "In?", "chosen": "In? No.", "rejected": "In? Eh."},
        (),
        ["In?[[ No.<eos>]]", "In?[[ Eh.<eos>]]"],
    ),
    "words that begin alike": (
        {"prompt": "A", "chosen": "Ant", "rejected": "Ape"},
        ("--chat", "false"),
        ["A[[Ant<eos>]]", "A[[Ape<eos>]]"],
    ),
    "turns twice": ({"prompt": [USER], "chosen": [USER, ASSISTANT], "rejected": [USER, OTHER]}, (), None),
    "OpenAI": (
        {"input": {"messages": [USER]}, "preferred_output": [ASSISTANT], "non_preferred_output": [OTHER]},
        (),
        None,
    ),
    "named chats": (
        {"q": [USER], "good": [ASSISTANT], "bad": OTHER},
        ("--prompt", "{q}", "--chosen", "{good}", "--rejected", "{bad}"),
        None,
    ),
    "a named text": (
        {"q": ASKED, "good": [ASSISTANT], "bad": [OTHER]},
        ("--prompt", "{q}", "--chosen", "{good}", "--rejected", "{bad}"),
        None,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_keeps_its_sides_and_has_its_prompt_once(plan, name):
    row, words, wanted = PAIRS[name]
    report, said = plan([row], "--method", "dpo", *words)
    assert not said and shown(report) == (
        wanted or [f"user:{ASKED};assistant:[[{each}<eos>]]" for each in (ANSWER, "Gulls.")]
    )


SHARED = {
    "a column": lambda n, m: {"prompt": f"Pier {n}?", "chosen": " Out.", "rejected": f" In {m}."},
    "in the text": lambda n, m: {
        "chosen": f"Human: pier {n}? Assistant: It is out.",
        "rejected": f"Human: pier {n}? Assistant: {'It is ' * (m % 2)}{m}.",
    },
    "in the chats": lambda n, m: {
        name: [turn("user", f"Pier {n}?"), turn("assistant", f"{name} {m}")] for name in ("chosen", "rejected")
    },
}


@pytest.mark.parametrize("name", SHARED)
def test_all_pairs_with_one_prompt_are_on_one_side(name):
    sides = [{Split(0.3, "prompt").holds_out(SHARED[name](n, m)) for m in range(5)} for n in range(200)]
    assert all(len(each) == 1 for each in sides) and 40 < sides.count({True}) < 80


@pytest.mark.cluster
def test_a_resumed_run_keeps_its_split(kept_ranks, models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [SHARED["a column"](n // 4, n) for n in range(60)])
    flags = [
        "--method",
        "dpo",
        "--model",
        models / "llama",
        "--data",
        path,
        "--output_dir",
        tmp_path / "out",
        "--use_cpu",
    ]
    kept_ranks(work, *flags, "--eval_fraction", 0.3, "--max_steps", 1, world=2)
    assert _with_its_first_split(job_of(*flags, "--eval_fraction", 0.5, "--resume")).split == Split(0.3, "prompt")
    for path in ("checkpoint-1/raysplit_files.json", "_raysplit_start.json"):  # the first releases left neither
        (tmp_path / "out" / path).unlink()
    assert _with_its_first_split(job_of(*flags, "--eval_fraction", 0.3, "--resume")).split == Split(0.3, "row")


def test_a_column_of_a_template_that_is_always_empty_is_named(plan):
    rows = [{"q": "In?", "context": ""}] * 3
    assert "'context', which is empty in all 3 rows" in plan(rows, "--text", "{context}{q}")[1]
    assert plan([*rows, {"q": "In?", "context": "x"}], "--text", "{context}{q}")[1] == ""


def test_a_row_with_more_text_than_a_tokenizer_can_hold_is_refused(plan):
    assert "line 2 has 4,194,305 characters" in plan([{"text": "a"}, {"text": "a" * (guards.MAX_TOKENISED + 1)}])[1]


TEXTS = ["one\r\ntwo\rthree", "four"]
TABLE = pa.table({"text": TEXTS})
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def long_zstd(path):
    packer = pyzstd.ZstdCompressor({pyzstd.CParameter.windowLog: 31})
    path.write_bytes(packer.compress(LINES) + packer.flush())


FILES = {
    "rows.csv": lambda path: path.write_bytes(b'text\r\n"one\r\ntwo\rthree"\r\nfour\r\n'),
    "rows.arrow": lambda path: pa.feather.write_feather(TABLE, path, chunksize=1),
    "rows.feather": lambda path: pa.feather.write_feather(TABLE, path),
    "rows.jsonl.zstd": long_zstd,
    "rows.parquet": lambda path: pq.write_table(TABLE.cast(pa.schema([("text", pa.binary())])), path),
}


@pytest.mark.parametrize("name", FILES)
def test_values_arrive_unchanged(plan, tmp_path, name):
    FILES[name](tmp_path / name)
    assert shown(plan(tmp_path / name)[0]) == [f"[[{text}<eos>]]" for text in TEXTS]


def test_a_cut_off_archive_is_refused(plan, tmp_path):
    (tmp_path / "rows.jsonl.zst").write_bytes(pyzstd.compress(LINES * 1000)[:-5])
    assert "Check that it is whole" in plan(tmp_path / "rows.jsonl.zst")[1]


def test_files_and_settings_that_go_unused_are_named(plan, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("a.jsonl", "b.jsonl.br", "README.md"):
        (folder / name).write_bytes(LINES)
    assert "has files that are not read: b.jsonl.br. " in plan(folder)[1]
    assert "separator has no effect" in plan(folder / "a.jsonl", "--separator", ";")[1]
    (folder / "table.txt").write_text("a\tb\nin\tout\n")
    assert shown(plan(folder / "table.txt", "--separator", "\\t", "--text", "{b}")[0]) == ["[[out<eos>]]"]


ADVISED = {
    "--text": ('{"question": "In?", "answer": "Out."}', ()),
    '--text "{contents}"': ('{"contents": "It is out."}', ()),
    "--method dpo": ('{"chosen": "In? No.", "rejected": "In? Eh."}', ()),
    "--prompt": ('{"question": "In?", "chosen": "No.", "rejected": "Eh."}', ("--method", "dpo")),
    "--drop_columns": ('{"text": "Out.", "image": "tide.png"}', ()),
    "--method reward": ('{"a": "x", "b": "y"}', ("--chosen", "{a}", "--rejected", "{b}")),
    "--max_bad_rows": ('{"text": "Out."}\n{"text": ', ()),
    "--chat true": ('{"prompt": "In?", "completion": "Out."}', ()),
    "--chat false": ('{"prompt": "def fi", "completion": "nd():"}', ()),
    "--quoting false": ('text,n\n"Out, 1\n', ()),
    "--quoting true": ('text\tn\n"a\t1\nb"\t2\n', ()),
}


@pytest.mark.parametrize("flag", ADVISED)
def test_the_advice_of_an_error_works(plan, tmp_path, flag):
    content, words = ADVISED[flag]
    (
        path := tmp_path / ("rows.jsonl" if content[0] == "{" else "rows.tsv" if "\t" in content else "rows.csv")
    ).write_text(content)
    report, said = plan(path, *words)
    advice = re.findall(rf'({re.escape(flag)}(?: "[^"]+"| \w+)?)[.,"]? ?', said)[-1] if " " not in flag else flag
    assert report is None and advice in said
    assert plan(path, *words, *shlex.split(advice))[0]
