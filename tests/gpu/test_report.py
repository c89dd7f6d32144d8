from types import SimpleNamespace

from tests.gpu import report


def test_the_table_counts_the_outcomes_of_each_check():
    def reports(*names):
        return [SimpleNamespace(nodeid=f"tests/gpu/test_a.py::test_{name}") for name in names]

    table = report.table({"passed": reports("it_packs[a]", "it_packs[b]"), "failed": reports("it_packs[c]", "it_pins")})
    assert table.endswith("| it packs | 2 passed, 1 failed |\n| it pins | 1 failed |") and "torch " in table


def test_a_library_with_two_copies_is_listed_once_as_the_one_that_is_imported(tmp_path, monkeypatch):
    (tmp_path / "torch-9.9.dist-info").mkdir()
    (tmp_path / "torch-9.9.dist-info" / "METADATA").write_text("Name: torch\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    table = report.table({})
    assert table.count("torch ") == 1 and "torch 9.9" in table
