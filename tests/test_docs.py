import csv
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import median

import pytest
from helpers import ROOT, read_strict_json, results

from repro.config.identity import flatten
from repro.config.schema import Config
from repro.curves.study import load_study
from repro.report.tables import summary
from studies import searches
from studies.benchmark_tables import render
from studies.claims import CLAIMS
from studies.scorecard import tally

README = (ROOT / "README.md").read_text()


def rows_of(name):
    with (ROOT / "results" / name).open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_the_commands_for_your_own_work_run(tmp_path):
    for name in ("examples", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    blocks = re.findall(
        r"```(sh|python)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    for language, code in blocks:
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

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


def test_the_readmes_table_follows_from_the_published_runs():
    assert len(rows_of("lr_sensitivity/runs.csv")) == 3 * 42 + 14
    curves = summary(load_study([ROOT / "results/lr_sensitivity/runs.csv"]))["curves"]
    stored = read_strict_json(ROOT / "results/lr_sensitivity/summary.json")["curves"]
    assert [c["sensitivity"] for c in curves] == [c["sensitivity"] for c in stored]
    table = [
        line.split("|")[1:-1] for line in README.splitlines() if re.match(r"\| [\d.]+[kM] ", line)
    ]
    assert len(table) == 4
    for size, _, *cells in table:
        found = {c["name"]: c for c in curves if c["panel"].startswith(size.strip())}
        pair = [found["none"], found["layernorm"]]
        forms = {"sensitivity": ".3f", "sensitivity_high": ".3f", "max_usable_lr": ".2g"}
        expected = [format(c[key], form) for key, form in forms.items() for c in pair]
        assert [re.search(r"[\d.]+", cell)[0] for cell in cells] == expected
    verdicts = Counter((r["norm"], r["verdict"]) for r in rows_of("lr_sensitivity/runs.csv"))
    for norm in ("none", "layernorm"):
        assert f"{verdicts[norm, 'diverged']} diverged and {verdicts[norm, 'degraded']} " in README


def test_the_readmes_counts_follow_from_the_published_tables():
    scorecard = rows_of("claims/scorecard.csv")
    assert [row["test"] for row in scorecard] == [claim.rule for claim in CLAIMS]
    assert tally(scorecard) in README
    natural = rows_of("diagnosis/natural.csv")
    failures = [r for r in natural if r["truth"] == r["recipe"]]
    healthy = [r for r in natural if r["truth"] == "healthy"]
    right = [r for r in failures if r["cause"] == r["truth"]]
    alarms = sum((r["verdict"], r["cause"]) != ("stable", "") for r in healthy)
    assert f"{len(right)} of {len(failures)} failures" in README
    assert f"lead of {median(int(r['lead']) for r in right if r['lead']):g} steps" in README
    assert f"false alarm in {alarms} of {len(healthy)} healthy" in README
    best = [float(r["share"]) for r in rows_of("cures/trials.csv") if r["rank"] == "1"]
    assert f"gap in {sum(share >= 0.7 for share in best)} of {len(best)} natural" in README
    planted = [r for r in rows_of("diagnosis/trials.csv") if r["arm"] == "planted"]
    named = sum(r["cause"] == r["planted"] for r in planted)
    assert f"{named} of {len(planted)} planted" in (ROOT / "docs/diagnosis.md").read_text()


def test_the_benchmarks_tables_are_those_measured():
    tables = render(read_strict_json(ROOT / "results/benchmark/benchmark.json"))
    assert len(tables) == 6
    assert all(table in (ROOT / "docs/performance.md").read_text() for table in tables.values())


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = [key for key in flatten(Config().sections) if not key.startswith("norm.")]
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_links_lead_somewhere_and_results_stay_small():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/*/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    assert sum(path.stat().st_size for path in (ROOT / "results").rglob("*")) < 10**7


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 30
    assert [n for n in names if not ((ROOT / n).exists() or (ROOT / "repro" / n).exists())] == []


def test_the_searchs_score_follows_from_its_published_trials():
    blocks = searches.render(rows_of("search/trials.csv"))
    assert blocks["search-score"] in README
    assert blocks["search"] in (ROOT / "docs/search.md").read_text()
