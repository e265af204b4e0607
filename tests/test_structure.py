import ast
import tomllib

from helpers import ROOT

# A package may import only from those before it.
ORDER = [
    "errors", "config", "data", "model", "probes", "training", "store", "analysis", "report",
    "external", "tracking", "sweep", "cure", "commands",
]  # fmt: skip
WITHOUT_TORCH = {"config", "data", "store", "analysis", "report", "tracking"}


def imports(package):
    for path in (ROOT / "repro" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield node.module.split(".")
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


def test_imports_go_one_way():
    for position, package in enumerate(ORDER):
        ours = {parts[1] for parts in imports(package) if parts[0] == "repro"}
        assert ours <= set(ORDER[: position + 1]), package
        if package in WITHOUT_TORCH:
            assert ours <= WITHOUT_TORCH | {"errors"}, package
            assert "torch" not in {parts[0] for parts in imports(package)}, package


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {path.parent.name for path in ROOT.glob("repro/*/__init__.py")}
    assert found == set(ORDER[1:])
    assert {f"repro.{name}" for name in found} <= set(listed)


def test_modules_that_moved_import_under_their_old_names():
    from repro.store.tables import escape_cell

    from repro.data import delimited, tables

    assert tables is delimited
    assert escape_cell("=1") == "'=1"
