import ast
import subprocess
import sys
import tomllib

from helpers import ROOT

# A package may import only from those before it.
ORDER = [
    "errors", "text", "terminal", "iterables", "hashing", "numerics", "files", "config", "data",
    "probes", "model", "training", "store", "tracer", "custom", "gpu", "analysis", "importers",
    "curves", "report", "forecast", "search", "integrations", "tracking", "sweep", "cure", "api",
    "cli",
]  # fmt: skip
WITHOUT_TORCH = {
    "errors", "text", "iterables", "hashing", "files", "config", "data", "store", "analysis",
    "importers", "curves", "report", "forecast", "search", "tracking",
}  # fmt: skip


def imports(package):
    for path in [*ROOT.glob(f"repro/{package}/**/*.py"), *ROOT.glob(f"repro/{package}.py")]:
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
    every = {".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("repro/**/__init__.py")}
    assert every <= set(listed)


def test_the_core_loads_nothing_that_is_built_around_it():
    code = "import sys, repro.training.loop, repro.model.gpt; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    ours = {name.split(".")[1] for name in loaded.split() if name.startswith("repro.")}
    assert ours == {
        "config",
        "data",
        "errors",
        "hashing",
        "model",
        "numerics",
        "probes",
        "training",
    }
    assert "repro.config.user_code" not in loaded
