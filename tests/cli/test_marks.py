"""What has loss, and which rows are refused, by the text that `plan --show` prints."""

import json
import re
import shlex

import pytest

from raysplit.cli.main import main
from tests.helpers.commands import planned, write_rows

pytestmark = pytest.mark.slow


def user(text, **marks):
    return {"role": "user", "content": text, **marks}


def assistant(text, **marks):
    return {"role": "assistant", "content": text, **marks}


@pytest.fixture
def command(models, tmp_path):
    def words(rows, *more):
        data = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return "--model", models / "llama", "--data", data, *more

    return words


@pytest.fixture
def shown(command, capsys):
    """The first row, or both sides of it, with the text that has loss in brackets."""

    def show(rows, *more):
        report = planned(capsys, *command(rows, "--show", 1, *more))
        spans = (each["spans"] for each in report["shown"])
        return ["".join(f"[{span['text']}]" if span["loss"] else span["text"] for span in own) for own in spans]

    return show


@pytest.fixture
def refusal(command, capsys):
    def refuse(rows, *more):
        """Also follows each piece of advice that is a whole flag."""
        assert main(["plan", *map(str, command(rows, *more))]) == 1
        said = capsys.readouterr().err
        for advice in re.findall(r'--(?:drop_columns|chat|dataset_train_split|prompt(?= ")) (?:\w+|"[^"]+")', said):
            assert main(["plan", *map(str, command(rows, *more)), *shlex.split(advice)]) == 0, advice
            capsys.readouterr()
        return said

    return refuse


OFF = [{"train": False}, {"loss": False}, {"trainable": False}, {"mask": True}, {"masked": True}, {"train": "false"}]


@pytest.mark.parametrize("mark", [*OFF, {"weight": 0}, {"loss_mask": 0}], ids=str)
def test_a_turn_that_is_marked_off_has_no_loss(shown, mark):
    chat = [user("a"), assistant("wrong", **mark), user("b"), assistant("right")]
    assert shown([{"messages": chat}]) == ["user:a;assistant:wrong<eos>user:b;assistant:[right<eos>]"]


@pytest.mark.parametrize(
    "marks, wanted",
    [
        (({}, {"train": True}, {}, {}), "user:a;assistant:[b<eos>]user:c;assistant:d<eos>"),
        (({}, {"weight": 1}, {}, {}), "user:a;assistant:[b<eos>]user:c;assistant:[d<eos>]"),
        (({"loss_weight": 0.0}, {"loss_weight": 1.0}) * 2, "user:a;assistant:[b<eos>]user:c;assistant:[d<eos>]"),
        (({}, {}, {"train": True}, {"train": True}), "user:a;assistant:b<eos>user:[c];assistant:[d<eos>]"),
    ],
)
def test_only_the_text_of_marked_turns_has_loss(shown, marks, wanted):
    chat = [turn(text, **own) for turn, text, own in zip((user, assistant) * 2, "abcd", marks, strict=True)]
    assert shown([{"messages": chat}]) == [wanted]


def test_marks_in_a_pair_move_shared_turns_to_the_prompt_or_are_refused(shown, refusal):
    start = [assistant("wrong", weight=0), user("again")]
    pair = {"prompt": [user("q")], "chosen": [*start, assistant("yes")], "rejected": [*start, assistant("no")]}
    prompt = "user:q;assistant:wrong<eos>user:again;assistant:"
    assert shown([pair], "--method", "dpo") == [f"{prompt}[yes<eos>]", f"{prompt}[no<eos>]"]
    assert "marked as having no loss" in refusal([pair | {"rejected": [assistant("no")]}], "--method", "dpo")


def test_an_unknown_key_that_differs_between_turns_is_refused_until_it_is_dropped(shown, refusal):
    rows = [{"messages": [user("a"), assistant("b", skip=True), user("c"), assistant("d")]}]
    assert "--drop_columns skip" in refusal(rows)
    assert shown(rows, "--drop_columns", "skip") == ["[user:a;assistant:b<eos>user:c;assistant:d<eos>]"]
    assert shown([{"messages": [user("a", seen=True), assistant("b", seen=True)]}]) == ["[user:a;assistant:b<eos>]"]


def test_a_row_with_weight_0_is_dropped_and_another_weight_is_refused(command, capsys, refusal):
    rows = [{"text": "x" * length, "weight": weight} for length, weight in ((3, 1), (10, 0), (5, None))]
    report = planned(capsys, *command(rows))
    assert (report["trained_tokens"], report["dropped_rows"]) == (4 + 6, 1)
    assert "has weight 0.5" in refusal([{"text": "x", "weight": 0.5}])


@pytest.mark.parametrize("packing", ["true", "false"])
@pytest.mark.parametrize(
    "row, wanted",
    [
        ({"completion_mask": [0, 0, 0, 1]}, "abc[d]"),
        ({"loss_mask": [0, 0, 1, 1]}, "ab[cd]"),
        ({"loss_mask": [True, True, False, True], "attention_mask": [0, 1, 1, 1]}, "[b]c[d]"),
        ({"attention_mask": [0, 1, 1, 0]}, "[bc]"),
        ({"attention_mask": [1.0, 1.0, 1.0, 0.0], "labels": [-100, 69, 70, 71]}, "a[bc]"),
        ({"completion_mask": [0, 0, 1, 1], "labels": [68, 69, 70, -100]}, "ab[c]d"),
    ],
)
def test_masks_beside_tokens_take_effect(shown, row, wanted, packing):
    assert shown([{"input_ids": [68, 69, 70, 71], **row}], "--packing", packing) == [wanted]


CHAT = [user("q"), assistant("a")]


@pytest.mark.parametrize(
    "row, more",
    [
        ({"messages": json.dumps(CHAT)}, []),
        ({"talk": json.dumps(CHAT)}, ["--text", "{talk}"]),
        ({"conversation": [{"human": "q", "assistant": "a"}]}, []),
        ({"messages": CHAT, "prompt": "q", "answer": "a"}, []),
    ],
)
def test_a_chat_is_a_chat_however_it_is_wrapped(shown, row, more):
    assert shown([row], *more) == ["[user:q;assistant:a<eos>]"]


def test_whole_chats_serve_as_sides_and_as_labelled_rows(shown):
    pair = {"chosen": {"messages": CHAT}, "rejected": {"messages": [user("q"), assistant("b")]}}
    assert shown([pair], "--method", "dpo") == ["user:q;assistant:[a<eos>]", "user:q;assistant:[b<eos>]"]
    labelled = [{"messages": CHAT, "label": label} for label in (True, False)]
    assert shown(labelled, "--method", "kto") == ["user:q;assistant:[a<eos>]"]


def test_calls_as_parts_and_as_roles_are_the_calls_of_openai():
    from raysplit.hf.trl.chats import plain_chats

    call = {"name": "tide", "arguments": {"port": "north"}}
    wanted = [assistant("", tool_calls=[{"type": "function", "function": call}]), {"role": "tool", "content": "3 m"}]
    as_part = [assistant([{"type": "tool_call", "value": json.dumps(call)}]), wanted[1]]
    as_role = [{"role": "tool_call", "content": json.dumps(call)}, {"role": "tool_response", "content": "3 m"}]
    assert plain_chats({"messages": as_part}) == plain_chats({"messages": as_role}) == {"messages": wanted}


@pytest.mark.parametrize(
    "rows, said",
    [
        ([{"messages": [user("q")], "ground_truth": "4"}], "line 1: The chat has no assistant turn"),
        ([{"input_ids": [5, 6]}, {"input_ids": [5, 260]}], "line 2: The row's input_ids hold 260"),
        ([{"text": "Pick A) red or B) blue.", "answer": "B"}], "--drop_columns answer"),
        ([{"instruction": "Who?", "context": "Red won.", "output": "Blue."}], "--drop_columns context"),
        ([{"system": "Be brief.", "prompt": "Hi.", "completion": " Yo."}], "--drop_columns system"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_are_refused(refusal, rows, said):
    assert said in refusal(rows)


def test_a_row_without_a_cell_that_all_others_have_is_bad_unless_it_is_optional(command, capsys, refusal, tmp_path):
    (path := tmp_path / "sheet.csv").write_text("q,a,never\nWhy?,Fog.,\nWhen?,Now.,\nTotal,,\n")
    assert "line 4 has no a, which the other rows have" in refusal(path, "--text", "{q} {a}")
    assert planned(capsys, *command(path, "--text", "{q} {a:optional}"))["rows"] == 3
    assert "'never', which is empty in all 3 rows" in refusal(path, "--text", "{q} {never}")


def test_rows_under_a_key_are_rows(command, capsys, refusal, tmp_path):
    rows, path = [{"text": "ab"}, {"text": "cde"}], tmp_path / "rows.json"
    for indent in (None, 2):
        path.write_text(json.dumps({"version": "1.0", "data": rows}, indent=indent))
        assert planned(capsys, *command(path))["tokens"] == 3 + 4
    path.write_text(json.dumps({"data": rows, "test": rows}))
    assert "more than its one array of rows" in refusal(path)


def test_long_documents_are_split_by_default_and_chats_beside_them_are_cut(command, capsys, models, tmp_path):
    documents = [{"text": "x" * 99}] * 2
    report = planned(capsys, *command(documents, "--max_length", 40))
    assert (report["trained_tokens"], report["truncated_tokens"]) == (200, 0)
    assert planned(capsys, *command(documents, "--max_length", 40, "--packing_strategy", "bfd"))["trained_tokens"] == 80

    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": [user("q"), assistant("a" * 99)]}] * 2)
    sources = [{"path": str(path), "weight": 1} for path in (tmp_path / "rows.jsonl", chats)]
    (config := tmp_path / "mix.yaml").write_text(json.dumps({"data": sources, "model": str(models / "llama")}))
    by_source = planned(capsys, config, "--max_length", 40, "--mix_stop", "all")["sources"]
    assert {name: each["trained_tokens"] / each["trained_rows"] for name, each in by_source.items()} == {
        "rows": 100,
        "chats": 40,
    }


def folder_of(tmp_path, **counts):
    (folder := tmp_path / "d").mkdir()
    for name, count in counts.items():
        write_rows(folder / f"{name}.jsonl", [{"text": f"{name} {n}"} for n in range(count)])
    return folder


def test_an_evaluation_file_is_never_trained_on(command, capsys, refusal, tmp_path):
    folder = folder_of(tmp_path, data=7, other=5, holdout=3)
    (link := tmp_path / "link.jsonl").symlink_to(folder / "holdout.jsonl")
    report = planned(capsys, *command(folder, "--eval_data", link))
    assert (report["rows"], report["eval_rows"]) == (12, {"eval": 3})
    assert "is also evaluated on" in refusal(folder, "--eval_data", folder)


def test_files_that_belong_to_no_split_are_refused_with_the_list(command, capsys, refusal, tmp_path):
    folder = folder_of(tmp_path, dog_training=2, web_dev=3, math=4)
    assert "none: math.jsonl" in refusal(folder)
    assert "named like an evaluation set" in refusal(folder / "math.jsonl", folder / "web_dev.jsonl")
    assert planned(capsys, *command(folder, "--dataset_train_split", "all"))["rows"] == 9


def test_every_file_that_is_passed_over_is_named(command, capsys, caplog, tmp_path):
    folder = folder_of(tmp_path, boats=2, _more=3)
    (folder / "dataset_info.json").write_text('{"description": ""}')
    assert planned(capsys, *command(folder))["rows"] == 2
    assert "not read: _more.jsonl, dataset_info.json" in caplog.text


def test_all_unknown_keys_are_named_at_once_and_numbers_may_be_in_quotes(command, capsys, tmp_path):
    (config := tmp_path / "job.yaml").write_text("torch_dtype: x\nwarmup_ratio: 0.1\ncolour: red\n")
    assert main(["plan", str(config), *map(str, command([{"text": "a"}]))]) == 1
    advice = [line.rpartition(". ")[2] for line in capsys.readouterr().err.splitlines()[-3:]]
    assert advice == ["Did you mean dtype?", "Did you mean warmup_steps?", "See `raysplit train --help`."]
    config.write_text('workers: "3"\n')
    assert planned(capsys, config, *command([{"text": "a"}]))["workers"] == 3


def with_answers(*marks):
    return [{"messages": [turn for own in marks for turn in (user("q"), assistant("a", **own))]}]


def in_parts(*marks):
    return [{"messages": [user("q"), assistant([{"type": "text", "text": "a", **own} for own in marks])]}]


@pytest.mark.parametrize(
    "rows",
    [
        with_answers({"loss_scale": 0.0}, {"loss_scale": 2.0}),
        with_answers({"step_loss_mask": 0}),
        with_answers({"isMasked": "true"}),
        with_answers({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}),
        with_answers({"loss": False}, {}, {"loss": True}),
        with_answers({"mask": False}, {}),
        with_answers({"train": False}, {}, {"train": True}),
        in_parts({"train": False}, {"train": True}),
        in_parts({"weight": 0}),
        [{"input_ids": [68, 69, 70], "response_flags": [0, 1, 1]}],
    ],
    ids=str,
)
def test_what_says_which_text_has_loss_and_is_not_understood_is_refused_with_no_advice_to_train_it(refusal, rows):
    assert "loss" in (said := refusal(rows)) and "--" not in said


@pytest.mark.parametrize(
    ("rows", "key"),
    [
        (with_answers({"keep": 0}, {"keep": 1}), "keep"),
        (in_parts({"hidden": True}, {}), "hidden"),
        ([{"text": "a", "do_train": False}], "do_train"),
    ],
)
def test_what_may_be_a_mark_is_refused_until_it_is_dropped(refusal, rows, key):
    assert f"--drop_columns {key}" in refusal(rows)


def test_times_ids_scores_and_columns_that_a_template_reads_are_no_marks(shown):
    on_turns = [
        {"turn_id": n, "timestamp": n, "score": 1.0 * n, "constraint": 3, "training_set": "v2"} for n in range(2)
    ]
    assert shown(with_answers(*on_turns)) == ["[user:q;assistant:a<eos>user:q;assistant:a<eos>]"]
    assert shown([{"input_ids": [68, 69], "token_type_ids": [0, 0], "position_ids": [0, 1]}]) == ["[ab]"]
    assert shown([{"name": "down", "weight": 0}], "--text", "{name}: {weight} kg") == ["[down: 0 kg<eos>]"]


def test_calls_that_follow_words_or_each_other_are_one_turn():
    from raysplit.hf.trl.chats import plain_chats

    calls = [{"type": "function", "function": {"name": "tide", "arguments": {"port": port}}} for port in "ns"]
    as_roles = [{"role": "tool_call", "content": json.dumps(each["function"])} for each in calls]
    as_turns = [assistant(None, tool_calls=[each]) for each in calls]
    for apart in (as_roles, as_turns):
        assert plain_chats({"messages": apart})["messages"] == [assistant("", tool_calls=calls)]
        assert plain_chats({"messages": [assistant("Wait."), *apart]})["messages"] == [
            assistant("Wait.", tool_calls=calls)
        ]


def test_two_columns_make_a_chat_or_are_joined_as_the_user_says(shown, refusal):
    rows, named = [{"q": "In?", "a": "Out.", "system": "Be brief."}], ("--prompt", "{q}", "--completion", "{a}")
    assert "as in 'In?Out.'" in refusal(rows, *named)
    assert shown(rows, *named, "--chat", "true") == ["system:Be brief.;user:In?;assistant:[Out.<eos>]"]
    assert shown(rows, *named, "--chat", "false") == ["In?[Out.<eos>]"]
    assert shown([{"prompt": "潮は？", "completion": "干潮です。"}]) == ["潮は？[干潮です。<eos>]"]
    pair = [{"prompt": "In?", "chosen": "No.", "rejected": "Eh."}]
    assert shown(pair, "--method", "dpo", "--chat", "true") == [
        f"user:In?;assistant:[{each}<eos>]" for each in ("No.", "Eh.")
    ]


def test_a_text_beside_a_whole_chat_is_its_other_last_answer(shown):
    rows = [{"messages": CHAT, "worse": "b"}]
    found = shown(rows, "--method", "dpo", "--chosen", "{messages}", "--rejected", "{worse}")
    assert found == ["user:q;assistant:[a<eos>]", "user:q;assistant:[b<eos>]"]


def test_a_table_with_no_header_or_blank_headers_loses_nothing(command, shown, refusal, capsys, tmp_path):
    (path := tmp_path / "sheet.csv").write_text('In?;"No; out."\nFog?;Yes.\n')
    assert "--column_names" in refusal(path, "--text", "{q} {a}")
    named = "--text", "{q} {a}", "--shuffle_dataset", "false", "--column_names", "q", "a"
    assert shown(path, *named) == ["[In? No; out.<eos>]"] and planned(capsys, *command(path, *named))["rows"] == 2
    assert "has 3 names" in refusal(path, *named, "b")
    path.write_text("Tides;\nIn?;No.\n")
    assert "line 1 may be a title" in refusal(path, *named)
    path.write_text("text,,\na,b,c\n")
    assert shown(path, "--text", "{text} {column_2}") == ["[a b<eos>]"]
