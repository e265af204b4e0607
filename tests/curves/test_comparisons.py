"""A comparison is between like and like."""

import json
import math
from dataclasses import replace

import pytest
from helpers import write_run
from hypothesis import given
from hypothesis import strategies as st

from repro.analysis.runs import Run
from repro.analysis.verdict import decide
from repro.curves.study import load_study, make_study
from repro.errors import UserError
from repro.importers.results_table import TableOptions
from repro.report.style import curve_styles, line_looks
from repro.report.tables import run_rows, summary
from repro.store.records import Facts
from repro.store.run_folder import PROBES


def curve(norm, losses, size=None, /, **settings):
    """`losses` by LR. A setting may be a function of the LR."""
    runs = []
    for lr, loss in losses.items():
        values = {k.replace("__", "."): v(lr) if callable(v) else v for k, v in settings.items()}
        run = Run(
            f"{norm}{lr}",
            "here",
            {"norm.name": norm, **values},
            lr,
            0,
            status="finished",
            init_loss=9,
            final_loss=loss,
        )
        run.facts = Facts(size)
        run.verdict = decide(init_loss=9, final_loss=loss)
        runs.append(run)
    return runs


def pairs(runs):
    return [(d.curve.name, d.baseline.name) for d in make_study(runs).panels[0].differences]


TWO = {0.01: 2.0, 0.1: 3.0}
FOUR = {0.001: 2.5, 0.01: 2.0, 0.1: 3.0, 1.0: 4.5}


def test_a_variant_is_paired_with_the_baseline_of_its_own_settings():
    runs = []
    for warmup in (1, 9):
        runs += curve("none", TWO, w=warmup)
        runs += [r for g in (True, False) for r in curve("ln", TWO, w=warmup, norm__gain=g)]
    assert set(pairs(runs)) == {
        ("no norm, w=9", "no norm, w=1"),
        *(
            (f"ln, w={w}, norm.gain={g}", f"no norm, w={w}")
            for w in (1, 9)
            for g in ("true", "false")
        ),
    }


def test_curves_that_differ_in_two_things_are_not_paired():
    assert pairs(curve("none", TWO, w=1) + curve("ln", TWO, w=9)) == []
    assert pairs(curve("none", TWO, w=1, e=1) + curve("none", TWO, w=9, e=9)) == []
    # A table's baseline leaves the other variants' arguments blank.
    assert pairs(curve("none", TWO, cap="") + curve("soft", TWO, cap="50")) == [
        ("soft, cap=50", "no norm, cap=")
    ]


@pytest.mark.parametrize("label", ["None", "NONE", "Baseline"])
def test_the_baseline_is_found_in_any_letter_case(label):
    study = make_study(curve("A", {0.01: 2.0, 0.1: 2.2}) + curve(label, TWO))
    (difference,) = study.panels[0].differences
    assert (difference.baseline.name, difference.sensitivity.mean) == (label, pytest.approx(-0.4))


def test_names_with_commas_stay_apart_in_a_list():
    runs = [run for w in (1, 9) for run in curve("a", {0.01: 3.0, 0.1: 2.0, 1: 2.1}, w=w)]
    assert any("a, w=1 (91%); a, w=9 (91%)" in note for note in make_study(runs).notes)


def test_size_lines_that_differ_in_budget_look_different():
    runs = [r for n in (1, 2) for s in (5, 9) for r in curve("a", TWO, n, size=n, train__steps=s)]
    study = make_study(runs)
    names, styles = zip(*line_looks(study, curve_styles(study)), strict=True)
    assert (names, len(set(styles))) == (("a, train.steps=5", "a, train.steps=9"), 2)


def test_sizes_are_compared_on_the_lrs_that_they_share():
    three = {lr: FOUR[lr] for lr in (0.001, 0.01, 0.1)}
    sizes = {10: FOUR, 20: three, 30: TWO}
    study = make_study([r for n, own in sizes.items() for r in curve("a", own, n, model__size=n)])
    assert [c.sensitivity_on(study.size_lrs).mean for _, c in study.size_lines[0]] == [0.5] * 3
    assert "sizes have different LR grids" in study.notes[-1]


@pytest.mark.parametrize(
    ("losses", "derived"),
    [
        (TWO, {"low": lambda lr: lr}),
        (TWO, {"low": lambda lr: lr / 3, "decay": lambda lr: 1e-4 / lr}),
        (FOUR, {"low": lambda lr: math.sqrt(lr) + 1}),
    ],
)
def test_a_setting_derived_from_the_lr_does_not_split_a_curve(losses, derived):
    study = make_study(curve("none", losses, **derived) + curve("ln", losses, **derived))
    assert [(c.name, c.lrs) for c in study.curves] == [("none", [*losses]), ("ln", [*losses])]
    assert "follows the LR" in study.notes[0]


def test_a_derived_setting_and_a_fixed_one_keep_their_own_curves():
    runs = curve("a", FOUR, low=lambda lr: lr / 10) + curve("a", FOUR, low=1e-5)
    assert {c.name: len(c.lrs) for c in make_study(runs).curves} == {
        "a, low=0.1 x LR": 4,
        "a, low=1e-05": 4,
    }


DECADES = st.sets(st.sampled_from([1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]), min_size=1)


@given(DECADES, DECADES)
def test_a_full_grid_is_never_taken_for_a_derived_setting(lrs, values):
    runs = [r for v in values for r in curve("a", dict.fromkeys(lrs, 2.0), low=v)]
    found = [(c.runs[0].settings["low"], c.lrs) for c in make_study(runs).curves]
    assert found == [(value, sorted(lrs)) for value in sorted(values)]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [(0.0004883, 0.000488, True), (0.03125, 0.0313, True), (0.03125, 0.0312, True),
     (0.00316228, 0.0032, True), (0.012, 0.01, False), (0.0151, 0.0152, False)],
)  # fmt: skip
def test_lrs_that_differ_by_rounding_are_one(one, other, is_same):
    runs = curve("a", {one: 2.0, 1.0: 3.0}) + curve("b", {other: 2.0, 1.0: 2.5})
    assert make_study(runs).panels[0].differences[0].lrs == ([one, 1.0] if is_same else [1.0])
    assert len(make_study(curve("a", {one: 2.0, other: 2.0})).curves[0].lrs) == 2


def test_each_curve_has_its_own_size():
    runs = [
        run
        for gate, size in ((False, 24576), (True, 26624))
        for run in curve("a", TWO, size, model__gate=gate, model__width=32, model__depth=2,
                         model__heads=2)
    ]  # fmt: skip
    study = make_study(runs)
    assert [c["size"] for c in summary(study)["curves"]] == [24576, 26624]
    assert [row["size"] for row in run_rows(study)] == [24576, 24576, 26624, 26624]
    assert study.panels[0].title.startswith("25k to 27k")


def test_other_probe_settings_give_one_curve_from_the_probed_runs(tmp_path):
    for every in (None, 5):
        for lr, loss in TWO.items():
            folder = write_run(tmp_path, "a", lr, loss, **{"probe.every": every})
            if every:
                folder.append(PROBES, [{"step": 20, "max_logit": [[7.0]], "entropy": [[1]]}])
    (only,) = load_study([tmp_path]).curves
    assert (only.name, [run.max_attn_logit for run in only.runs]) == ("a", [7.0, 7.0])


def test_any_setting_of_a_folder_can_split_panels(tmp_path):
    for eps in (1, 2):
        write_run(tmp_path, "a", 0.1, 2.0, **{"optim.eps": eps})
    study = load_study([tmp_path], options=TableOptions(panel_by=["optim.eps"]))
    assert [(p.title, p.curves[0].name) for p in study.panels] == [
        ("optim.eps=1", "a"),
        ("optim.eps=2", "a"),
    ]
    with pytest.raises(UserError, match=r"no setting 'eps'.*optim\.eps"):
        load_study([tmp_path], options=TableOptions(panel_by=["eps"]))


def test_fallbacks_in_training_are_noted_once_each(tmp_path):
    for lr, fallbacks in ((0.1, ["It split."]), (0.2, ["It split.", "Other kernel."]), (0.3, None)):
        folder = write_run(tmp_path, "a", lr, 2.0)
        folder.write_result(replace(folder.result(), provenance={"fallbacks": fallbacks}))
    notes = summary(load_study([tmp_path]))["notes"]
    assert notes[-2:] == ["In 2 run(s): It split.", "In 1 run(s): Other kernel."]


def test_a_random_search_gives_a_summary_that_grows_with_its_rows():
    def size_of(count):
        runs = curve("a", {(1 + row) / 1024: 3.0 for row in range(count)})
        for seed, run in enumerate(runs):
            run.seed = seed
        found = summary(make_study(runs))
        assert found["curves"][0]["missing_count"] == count * (count - 1)
        assert "--seed-column ''" in found["notes"][0]
        return len(json.dumps(found))

    assert size_of(500) < 10 * size_of(50)
