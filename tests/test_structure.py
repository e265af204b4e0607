import ast
import re
import tomllib

from helpers import ROOT

# A package may import only from those before it.
ORDER = [
    "errors", "text", "terminal", "iterables", "numerics", "files", "config", "data", "probes",
    "tracer", "model", "training", "store", "analysis", "importers", "curves", "report", "forecast",
    "search", "integrations", "tracking", "sweep", "cure", "cli",
]  # fmt: skip
WITHOUT_TORCH = {
    "errors", "text", "iterables", "files", "config", "data", "store", "analysis", "importers",
    "curves", "report", "forecast", "search", "tracking",
}  # fmt: skip


def imports(package):
    for path in [*ROOT.glob(f"repro/{package}/*.py"), *ROOT.glob(f"repro/{package}.py")]:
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
            assert ours <= WITHOUT_TORCH, package
            assert "torch" not in {parts[0] for parts in imports(package)}, package


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {path.parent.name for path in ROOT.glob("repro/*/__init__.py")}
    assert packages | {path.stem for path in ROOT.glob("repro/[a-z]*.py")} == set(ORDER)
    assert {f"repro.{name}" for name in packages} <= set(listed)


def sources():
    return {
        path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.glob("repro/**/*.py")
    }


def test_no_module_relays_a_name_or_imports_a_mock():
    for name, text in sources().items():
        assert not re.search(r"import (\w+) as \1\b|\bunittest\b", text), name


def test_only_the_store_opens_a_runs_files():
    opens = re.compile(r"(folder|run)\.path / (?!TRIALS)")
    assert [n for n, text in sources().items() if opens.search(text) and "store/" not in n] == []


def test_only_the_tracer_uses_private_names_of_torch_and_not_when_it_is_imported():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)")
    for name, text in sources().items():
        for node in ast.parse(text).body:
            code = re.sub(r"'[^']*'", "", ast.unparse(node))
            if private.search(code):
                assert "tracer/" in name and isinstance(node, ast.FunctionDef), (name, code)
