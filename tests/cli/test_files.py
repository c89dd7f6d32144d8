"""Users' files, as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysplit.cli.data.corpus import Corpus, Reading
from raysplit.files.delimited import Dialect
from raysplit.files.limits import MAX_NESTING, MAX_ROW_SIZE

TEXTS = ["007", "NA", "1.50", "a, b; c", 'say "hi"', "two\nlines", "{braces} {0}", "中文 é 🙂", "=SUM(A1)", " padded "]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def gzipped(data):
    return gzip.compress(data, mtime=0)  # the bytes are in the tests' names, which two processes must agree on


def table(delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return file.getvalue()


def parquet():
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), file)
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "rows.csv": table(),
    "rows.tsv": table("\t"),
    "rows.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "rows.parquet": parquet(),
    "bom.csv": "\ufeff" + table(),
    "bom.jsonl": "\ufeff" + LINES,
    "bom.json": "\ufeff" + json.dumps(ROWS),
    "crlf.csv": table().replace("\n", "\r\n").replace("two\r\n", "two\n"),  # as Excel ends rows, and lines in a cell
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.csv": "\n" + table().replace("NA\n", "NA\n\n") + "\n\n",
    "blank.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "semicolons.csv": table(";"),
    "title.csv": "Training rows, March\n\n" + table(),
    "padded title.csv": "Training rows;\n;\n" + table(";"),
    "prose title.csv": "Training rows, March\n" + table(),
    "title that names a column.csv": "text\n" + table(),
    "two-cell title.csv": "Exported,March\n\n" + table(),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "hint.csv": "sep=;\n" + table(";"),
    "spaced.csv": "id, text\n" + "".join(f'{n}, "' + text.replace('"', '""') + '"\n' for n, text in enumerate(TEXTS)),
    "ROWS.CSV": table(),
    "header.csv": table(header=("ID", "Text ")),
    "header.jsonl": LINES.replace('"text"', '"Text "'),
    "rows [1].csv": table(),
    "rows.jsonl.gz": gzipped(LINES.encode()),
    "rows.csv.bz2": bz2.compress(table().encode()),
    "rows.CSV.XZ": lzma.compress(table().encode()),
    "rows.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "rows.parquet.gz": gzipped(parquet()),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def examples(place, **keywords):
    """None for a row with no text."""
    corpus = Corpus.open([str(place)], Reading(**keywords))
    return [
        next(iter(corpus.examples_in(block.slice(n, 1))[0]), None)
        for block in corpus.shard()
        for n in range(len(block))
    ]


def texts(place, **keywords):
    return [each and each["text"] for each in examples(place, **keywords)]


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_read_the_same_however_they_were_saved(tmp_path, name):
    path = write(tmp_path / "my data" / name, SAVED[name])
    assert texts(path) == TEXTS
    assert texts(path, templates={"text": "{id}\\n{{{text}}}"}) == [f"{row['id']}\n{{{row['text']}}}" for row in ROWS]


def test_plain_text_has_a_row_on_each_line(tmp_path):
    assert texts(write(tmp_path / "a.txt", "\ufeff007\r\n\r\na, b\r\nlast")) == ["007", "a, b", "last"]


def test_a_folder_a_glob_and_a_uri(tmp_path):
    for name in ("b.jsonl", "a.jsonl", "deep/c.jsonl", ".hidden.jsonl", "_SUCCESS", "README.md"):
        write(tmp_path / "set" / name, json.dumps({"text": name}))
    everything = ["a.jsonl", "b.jsonl", "deep/c.jsonl"]
    assert texts(tmp_path / "set") == texts(tmp_path / "set/**/*.jsonl") == everything
    assert texts((tmp_path / "set").as_uri()) == everything
    assert texts(tmp_path / "set/*.jsonl") == everything[:2]


def test_rows_with_empty_text_are_marked_for_counting(tmp_path):
    lines = '{"text": ""}\n{"text": "a"}\n{"text": null}\n{"other": 1}\n{"text": " "}\n{"text": NaN}\n{"text": 1.50}'
    assert texts(write(tmp_path / "a.jsonl", lines)) == [None, "a", None, None, None, None, "1.50"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "completion": " b"},
        {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "add", "limit": 1}]},
        {"input_ids": [4, 5], "labels": [-100, 5]},
    ],
)
def test_trls_other_formats_pass_through(tmp_path, row):
    assert examples(write(tmp_path / "a.jsonl", json.dumps({**row, "id": 7}))) == [row]


def nested(depth):
    return '{"messages": [{"role": "user", "content": ' + "[" * depth + '"a"' + "]" * depth + "}]}"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "text\ncafé\n".encode("cp1252"), "is not UTF-8"),
        ("a.csv", table().encode("utf-16"), "is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "is not UTF-8"),
        ("a.csv", "question,answer\na,b\n", r"no column 'text'. The columns are \['question', 'answer'\]"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "Text,TEXT\na,b\n", "either could be 'text'"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3 has 3 cells, and the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 has a quote that is not closed"),
        ("a.csv", "id,type,content\n1,text,Hi\n2,image,A cat\n", r"The columns are \['id', 'type', 'content'\]"),
        ("a.csv", ",type,content\n0,text,Hi\n", r"The columns are \['', 'type', 'content'\]"),
        ("a.csv", "kind,content\n\ntext,Hi\n\nimage,Oh\n", r"The columns are \['kind', 'content'\].*--header_line"),
        ("a.csv", "kind\ntext\nimage\n", r"The columns are \['kind'\]"),
        ("a.tsv", 'id\ttext\n1\t"So\n2\tOn\n3\t12"\n', "line 2 opens a quote.*--quoting false"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"},', "is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n' * 101 + nested(1), r"line 102: The row has \['messages'\], and the first rows"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "line 1: The row's labels does not have one entry"),
        ("a.csv", "id,text\n", "is empty. It has no rows"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", "", "is empty. It has no rows"),
        ("a.jsonl", '{"text": ""}\n', "All 1 rows have empty text"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"text": ["a"]}', "has a list in column 'text'"),
        ("a.json", '["a", "b"]', "item 1 is not an object"),
        ("a.jsonl.gz", gzipped(LINES.encode())[:-20], "cannot be read as JSON"),
        ("a.parquet", LINES, "cannot be read as Parquet"),
        ("a.xlsx", "", "cannot be told from its name"),
        ("a.jsonl", nested(MAX_NESTING), f"more than {MAX_NESTING} deep"),
        ("a.jsonl", nested(100_000), f"more than {MAX_NESTING} deep"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_file_that_cannot_be_read_for_sure_is_named_with_the_cause(tmp_path, name, content, words):
    with pytest.raises(ValueError, match=words) as caught:
        examples(write(tmp_path / name, content))
    assert str(tmp_path / name) in str(caught.value)


@pytest.mark.parametrize(("name", "form"), [("a.txt", "%s"), ("a.csv", 'text\n"%s"'), ("a.jsonl", '{"text": "%s"}')])
def test_a_row_under_the_limit_reads_and_one_over_it_is_refused(tmp_path, name, form):
    assert texts(write(tmp_path / name, form % ("x" * (1 << 20)))) == ["x" * (1 << 20)]
    with pytest.raises(ValueError, match="over the limit of 16,777,216 characters"):
        examples(write(tmp_path / name, form % ("x" * (MAX_ROW_SIZE + 2))))


def test_a_missing_file_and_a_folder_of_mixed_formats(tmp_path):
    with pytest.raises(ValueError, match="There is no file at .*gone.csv"):
        examples(tmp_path / "gone.csv")
    write(tmp_path / "a.jsonl", LINES), write(tmp_path / "more.txt", "A line")
    with pytest.raises(ValueError, match="several formats.*Choose with a glob"):
        examples(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "dialect", "expected"),
    [
        ("a.csv", 'text\none\n"A list:\ntext, image\nend"\n', {}, ["one", "A list:\ntext, image\nend"]),
        ("a.csv", "text\na; b\ntext; c\n", {}, ["a; b", "text; c"]),
        ("a.tsv", 'id\ttext\n1\t"Go," he said.\n2\tNo.\n', {}, ['"Go," he said.', "No."]),
        ("a.tsv", 'id\ttext\n1\t"So\n2\t12"\n', {"quoting": False}, ['"So', '12"']),
        ("a.tsv", 'id\ttext\n1\t"So\n2\t12"\n', {"quoting": True}, ["So\n2\t12"]),
        ("a.csv", "id|text\n1|a, b\n", {"separator": "|"}, ["a, b"]),
        ("a.csv", "Notes\ntext\none\n", {"header_line": 2}, ["one"]),
        ("a.json", '{\n  "text": "one"\n}', {}, ["one"]),
    ],
)
def test_tables_that_need_a_second_look_or_a_flag(tmp_path, name, content, dialect, expected):
    assert texts(write(tmp_path / name, content), dialect=Dialect(**dialect)) == expected


@pytest.mark.parametrize("names", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/part.jsonl", "gsm_{}.jsonl"])
def test_a_folder_with_splits_gives_one_of_them_and_says_so(tmp_path, caplog, names):
    for split in ("train", "validation", "test"):
        write(tmp_path / names.format(split), json.dumps({"text": split}))
    assert texts(tmp_path) == texts(tmp_path / "**/*.jsonl") == ["train"]
    assert texts(tmp_path, split="validation") == ["validation"] and "only train is read. Left out: " in caplog.text
    assert texts(tmp_path / names.format("test")) == ["test"]


def test_a_file_for_evaluation_among_files_of_no_split_is_refused(tmp_path, caplog):
    for name in ("rows", "validation"):
        write(tmp_path / f"{name}.jsonl", json.dumps({"text": name}))
    assert texts(tmp_path / "validation.jsonl") == ["validation"] and not caplog.text
    with pytest.raises(ValueError, match="suggest splits, but some files belong to none"):
        texts(tmp_path)
