"""The manual's commands run, and what it names exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_strict_json, results

from repro.config.identity import flatten
from repro.config.schema import Config
from repro.curves.study import load_study


def run_page(name, folder):
    """Runs a page's fenced commands in order, and returns what each printed."""
    for shared in ("examples", "docs"):
        (folder / shared).symlink_to(ROOT / shared)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = []
    for language, code in re.findall(
        r"```(sh|python)\n(.*?)```", (ROOT / name).read_text(), re.DOTALL
    ):
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout)
    return printed


def test_the_tutorial_reaches_its_four_answers(tmp_path):
    """The bounds leave room for another processor's rounding."""
    sweep, diagnosis, cure, forecast = run_page("docs/tutorial.md", tmp_path)
    assert "Use the variant rmsnorm with a learning rate of 0.01." in sweep
    curves = read_strict_json(tmp_path / "outputs/tutorial/report/summary.json")["curves"]
    edges = {c["name"]: c["max_usable_lr"] for c in curves if "width 64" in c["panel"]}
    assert 0.01 < edges["none"] < 0.03 < edges["rmsnorm"] < 0.07
    assert "sign of attention logit growth" in diagnosis
    assert "confirms attention logit growth" in cure
    safe, best = re.search(r"stay below ([\d.]+)\..*?Best LR: ([\d.]+) ", forecast, re.S).groups()
    assert 0.001 < float(best) < 0.006 and 0.001 < float(safe) < 0.03


def test_the_commands_for_your_own_work_run(tmp_path):
    run_page("docs/extending.md", tmp_path)
    outputs = tmp_path / "outputs"
    causes = {result["lr"]: result["cause"] for result in results(outputs / "own_loop").values()}
    assert causes == {3e-3: "", 3e-1: "attention_logit_growth"}
    assert load_study([outputs / "own_loop"]).runs[-1].verdict.name in ("degraded", "diverged")
    top = {r["norm"]: r for r in results(outputs / "own_norm").values() if r["lr"] == 0.3}
    assert top["tanh"]["max_attn_logit"] < top["none"]["max_attn_logit"] / 10
    assert top["tanh"]["provenance"]["stack_size"] == 2
    (curve,) = read_strict_json(outputs / "own_results/summary.json")["curves"]
    assert curve["sensitivity"] == pytest.approx((0.2 + 7.5) / 3)
    assert len(read_strict_json(outputs / "both/summary.json")["curves"]) == 4


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = [key for key in flatten(Config().sections) if not key.startswith("norm.")]
    assert [key for key in keys if f"`{key}`" not in page] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_results_stay_small():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)
    assert sum(path.stat().st_size for path in (ROOT / "results").rglob("*")) < 10**7


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 30
    assert [n for n in names if not ((ROOT / n).exists() or (ROOT / "repro" / n).exists())] == []
