"""The figures in the README and in results/ follow from the published runs."""

import csv
import re

import pytest
from helpers import ROOT, read_strict_json

from repro.config.identity import folder_name, settings
from repro.curves.study import load_study
from repro.report.tables import summary
from studies import cures, diagnosis, searches
from studies.benchmark_tables import render
from studies.claims import CLAIMS
from studies.scorecard import tally
from studies.sweeps import sweep_configs

README = (ROOT / "README.md").read_text()
# Of Python 3.11.7's standard library, which the published runs trained on.
PUBLISHED_CORPUS = "28d6b811e6db"


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def rows_of(name):
    with (ROOT / "results" / name).open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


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
    assert tally(scorecard) in text_of("results/claims/README.md")
    assert cures.render(rows_of("cures/trials.csv"))["cures"] in text_of("results/cures/README.md")
    blocks = diagnosis.render(rows_of("diagnosis/runs.csv"))
    assert blocks["diagnosis-score"] in README
    assert blocks["diagnosis"] in text_of("results/diagnosis/README.md")


def test_the_benchmarks_tables_are_those_measured():
    tables = render(read_strict_json(ROOT / "results/benchmark/benchmark.json"))
    assert len(tables) == 6
    assert all(table in text_of("results/benchmark/README.md") for table in tables.values())


@pytest.mark.slow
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


def test_the_searchs_score_follows_from_its_published_trials():
    blocks = searches.render(rows_of("search/trials.csv"))
    assert blocks["search"] in text_of("results/search/README.md")
