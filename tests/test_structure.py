import ast
import tomllib

from helpers import ROOT

# A package may import only from those before it.
ORDER = [
    "errors", "text", "iterables", "numerics", "files", "config", "data", "probes", "tracer",
    "model", "training", "store", "analysis", "importers", "curves", "report", "forecast",
    "integrations", "tracking", "sweep", "cure", "cli",
]  # fmt: skip
WITHOUT_TORCH = {
    "errors", "text", "iterables", "files", "config", "data", "store", "analysis", "importers",
    "curves", "report", "forecast", "tracking",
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
