"""The package's shape: what it imports, and which way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import raysplit

PACKAGE = Path(raysplit.__file__).parent
# Each may import only those before it.
LAYERS = ["arrow", "plan", "cluster", "health", "dist", "files", "record", "zero", "legacy", "stream", "hf", "cli"]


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
            needs = {"cli"} if path.name == "command_rows.py" else set()  # it hashes the command line's examples
            assert used <= {"errors", "background", "safe_text", "turns", *needs, *LAYERS[: height + 1]}, path


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {
        name: {each if each in paths else each.rpartition(".")[0] for each in imports(path)}
        for name, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(paths)


def test_every_change_to_another_library_is_listed():
    from raysplit.hf.patches import PATCHES

    listed = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    for name, module in PATCHES.items():
        assert name in listed
        assert (PACKAGE / f"{module.replace('.', '/')}.py").read_text().count(name) > (module == "hf.patches")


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
