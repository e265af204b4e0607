import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_strict_json, results

from repro.config.identity import flatten, folder_name, settings
from repro.config.schema import Config
from repro.curves.study import load_study
from repro.report.tables import summary
from studies import cures, searches
from studies.benchmark_tables import render
from studies.claims import CLAIMS
from studies.scorecard import tally
from studies.sweeps import sweep_configs

README = (ROOT / "README.md").read_text()
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Of Python 3.11.7's standard library, which the published runs trained on.
PUBLISHED_CORPUS = "28d6b811e6db"


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def rows_of(name):
    with (ROOT / "results" / name).open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def run_page(name, folder):
    """Runs a page's fenced commands in order, and returns what each printed."""
    for shared in ("examples", "docs"):
        (folder / shared).symlink_to(ROOT / shared)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text_of(name), re.DOTALL):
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
    assert 0.01 < edges["none"] < 0.025 and 0.03 < edges["rmsnorm"] < 0.07
    assert "sign of attention logit growth" in diagnosis
    assert "confirms attention logit growth" in cure
    best, safe = re.search(r"Best LR: ([\d.]+) .*stay below ([\d.]+)\.", forecast, re.S).groups()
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
        forms = {"max_usable_lr": ".2g", "sensitivity": ".3f"}
        expected = [format(c[key], form) for key, form in forms.items() for c in pair]
        assert [re.search(r"[\d.]+", cell)[0] for cell in cells] == expected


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
    assert f"false alarm in {alarms} of {len(healthy)} healthy" in README
    assert cures.render(rows_of("cures/trials.csv"))["cures-score"] in README
    planted = [r for r in rows_of("diagnosis/trials.csv") if r["arm"] == "planted"]
    named = sum(r["cause"] == r["planted"] for r in planted)
    assert f"{named} of {len(planted)} injected" in text_of("results/diagnosis/README.md")


def test_the_benchmarks_tables_are_those_measured():
    tables = render(read_strict_json(ROOT / "results/benchmark/benchmark.json"))
    assert len(tables) == 6
    assert all(table in text_of("results/benchmark/README.md") for table in tables.values())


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


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_a_term_is_linked_where_a_page_first_uses_it(page):
    terms = re.findall(r"^### (.*)", text_of("docs/glossary.md"), re.MULTILINE)
    prose = page.read_text()
    if page.name == "glossary.md":  # where a heading defines its term
        prose = re.sub(r"### (.*)", r"[\1]()", prose)
    prose = re.sub(r"(?s:```.*?```|<!--.*?-->)|`.*?`|^#.*|!\[.*", "", prose, flags=re.MULTILINE)
    prose = " ".join(prose.split())
    links = [link.span() for link in re.finditer(r"\[[^\]]*\]\([^)]*\)", prose)]
    firsts = [re.search(rf"(?<![#/])\b{term}s?\b", prose, re.IGNORECASE) for term in terms]
    bare = [use[0] for use in firsts if use and not any(a <= use.start() < b for a, b in links)]
    assert len(terms) > 20 and bare == []


@pytest.mark.parametrize(
    ("table", "experiments"),
    [
        ("lr_sensitivity/runs.csv", "lr_sensitivity lr_sensitivity_2.4m"),
        ("league/runs.csv", "league"),
        ("designs/runs.csv", "designs"),
        ("transfer/runs.csv", "transfer"),
        ("forecast_errors/llama.csv", "forecast_llama forecast_llama_0.8m"),
    ],
)
def test_a_published_name_asks_for_exactly_the_published_runs(table, experiments):
    """A run's name is a hash of all its settings."""
    configs = [config for name in experiments.split() for config in sweep_configs(name)]
    names = {folder_name(settings(config, PUBLISHED_CORPUS)) for config in configs}
    assert names == {row["run"] for row in rows_of(table)}


def test_a_cure_is_scored_on_a_seed_that_did_not_choose_it():
    """Each seed has its own lucky remedy, which does nothing on the other."""
    rows = [
        {"recipe": "r", "model": "m", "seed": seed, "overrides": overrides, "share": share}
        for seed, ranked in enumerate([("a=1", "b=1"), ("b=2", "a=2")])
        for overrides, share in zip(ranked, (1, 0.1), strict=True)
    ]
    pairs = cures.on_another_seed(rows)
    assert [(own["overrides"], other["overrides"]) for own, other in pairs] == [
        ("a=1", "b=1"), ("b=2", "a=2"),
    ]  # fmt: skip
    assert cures.on_another_seed(rows[:2]) == []


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 30
    assert [n for n in names if not ((ROOT / n).exists() or (ROOT / "repro" / n).exists())] == []


def test_the_searchs_score_follows_from_its_published_trials():
    blocks = searches.render(rows_of("search/trials.csv"))
    assert blocks["search-score"] in README
    assert blocks["search"] in text_of("results/search/README.md")
