"""The package's shape: what it imports, and which way."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import raysplit

PACKAGE = Path(raysplit.__file__).parent
# Each may import only those before it.
LAYERS = ["arrow", "plan", "cluster", "health", "ranks", "files", "record", "zero", "legacy", "stream", "hf", "cli"]
STREAM_LAYERS = ["values", "resume", "prepare", "source", "schedule", "batch", "top"]
STREAM_VALUES = ["findings", "mix", "options", "position", "reports", "stats", "transform"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    assert sorted(LAYERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    for height, layer in enumerate(LAYERS):
        for path in (PACKAGE / layer).rglob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("raysplit.")}
            assert used <= {"errors", "background", "safe_text", "turns", "legacy", *LAYERS[: height + 1]}, path


def part_of_the_stream(module):
    """A module's folder in `stream/`. Those beside the folders are shared values, or else come above them all."""
    name = module.split(".")[2]
    return name if name in STREAM_LAYERS else "values" if name in STREAM_VALUES else "top"


def test_the_folders_of_the_stream_import_one_way():
    assert {path.parent.name for path in PACKAGE.glob("stream/*/__init__.py")} == set(STREAM_LAYERS[1:-1])
    for path in (PACKAGE / "stream").rglob("*.py"):
        own = part_of_the_stream(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        used = {part_of_the_stream(name) for name in imports(path) if name.startswith("raysplit.stream.")}
        assert used <= set(STREAM_LAYERS[: STREAM_LAYERS.index(own) + 1]), path


def test_the_trainers_code_uses_the_stream_through_one_module():
    used = {name.rpartition(".")[0] for path in (PACKAGE / "hf").rglob("*.py") for name in imports(path)}
    assert {name for name in used if name.startswith("raysplit.stream")} == {"raysplit.stream.interface"}


def test_users_see_only_the_documented_members_of_a_stream():
    reference = (PACKAGE.parent / "docs" / "reference.md").read_text()
    members = {name for name in dir(raysplit.iter_torch_batches([])) if not name.startswith(("_", "is_raysplit"))}
    assert "state_dict" in members and not {name for name in members if not re.search(rf"[`.]{name}\b", reference)}


def test_nothing_that_reads_or_prepares_rows_knows_how_a_resume_finds_them():
    paths = [*PACKAGE.glob("stream/source/*.py"), *PACKAGE.glob("stream/prepare/*.py")]
    assert paths and not [
        path.name for path in paths if re.search("claim|seek|ledger", path.read_text(), re.IGNORECASE)
    ]


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {
        name: {each if each in paths else each.rpartition(".")[0] for each in imports(path)}
        for name, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(paths)


MEANT_TO_BE_SET = ("args", "self.args", "state", "self.state", "control", "self.control", "dataset.context")
# Of objects that raysplit has made itself: pictures, flags, bars, errors, log records and options.
PLAIN_VALUES = """
    format info default type rest bar_format __cause__ args msg rank_marked preserve_order _devices generation_config
    model_init_kwargs __name__ __qualname__
""".split()  # noqa: SIM905


def own_fields(trees):
    """The fields of raysplit's own classes. Those that go in front of a trainer's class share its fields."""
    for kind in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        if not is_a_trainers(kind):
            yield from (node.target.id for node in kind.body if isinstance(node, ast.AnnAssign))
            yield from (node.attr for node in ast.walk(kind) if is_stored(node) and ast.unparse(node.value) == "self")


def is_a_trainers(kind):
    return any(ast.unparse(base) in ("TrainerMixin", "Weighting", "Evaluation", "Calling") for base in kind.bases)


def is_stored(node):
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)


def changes(tree):
    """The attributes that the code sets by their names."""
    for node in ast.walk(tree):
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
        if is_stored(node) and ast.unparse(node.value) not in MEANT_TO_BE_SET:
            yield node.attr
        elif called in ("setattr", "__setattr__") and isinstance(node.args[1], ast.Constant):
            yield node.args[1].value
        elif called == "replacing" and not ast.unparse(node.args[0]).endswith("args"):
            yield from (each.arg for each in node.keywords if each.arg)
        elif called == "addFilter":
            yield called


def changes_to_other_libraries(sources):
    trees = {module: ast.parse(source) for module, source in sources.items()}
    own = {
        *own_fields(trees.values()),
        *PLAIN_VALUES,
        "raysplit",
        "raysplit_call",
        "raysplit_slice",
        "raysplit_surplus",
        "_eval_loader",
    }
    return {(module, name) for module, tree in trees.items() for name in changes(tree) if name not in own}


def test_every_change_to_another_library_is_listed():
    from raysplit.hf.patches import PATCHES

    sources = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text() for path in PACKAGE.rglob("*.py")
    }
    found = changes_to_other_libraries(sources)
    listed = {(patch.module, name) for patch in PATCHES for name in patch.names.split(", ")}
    assert found <= listed
    assert all(name in sources[module] for module, name in listed - found)
    planted = changes_to_other_libraries({**sources, "new": "trainer.accelerator.backward = print"})
    assert planted - found == {("new", "backward")}


def test_only_compat_imports_rays_private_modules():
    private = {
        path.name
        for path in PACKAGE.rglob("*.py")
        for name in imports(path)
        if name.startswith("ray.") and "._" in name
    }
    assert private == {"compat.py"}


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    )


def test_the_import_and_the_help_load_no_heavy_library():
    code = "import contextlib, raysplit.cli.main as cli\nwith contextlib.suppress(SystemExit): cli.main(['--help'])"
    assert not loaded_after(code) & {"ray", "torch", "transformers", "trl", "deepspeed", "numpy", "pyarrow"}


@pytest.mark.slow
def test_a_stream_runs_without_ray_or_transformers():
    code = "import pyarrow, raysplit\nassert len([*raysplit.iter_torch_batches([pyarrow.table({'a': [1]})])]) == 1"
    assert not loaded_after(code) & {"ray", "transformers", "trl", "deepspeed"}


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (PACKAGE.parent / "docs" / "reference.md").read_text()
    for name in raysplit.__all__:
        assert getattr(raysplit, name).__doc__ and f"`{name}" in reference


@pytest.mark.slow
def test_a_script_that_ends_while_rows_are_being_prepared_ends_cleanly():
    code = """
import time, pyarrow, raysplit, torch
def busy(rows):
    began = time.monotonic()
    while time.monotonic() < began + 1:
        torch.ones(200, 200) @ torch.ones(200, 200)
    return rows
batches = iter(raysplit.iter_torch_batches([pyarrow.table({"a": range(99)})], batch_size=8, transform=busy))
next(batches)
"""
    assert "torch" in loaded_after(code)
