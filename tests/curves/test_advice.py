"""The advice is right, and ends in something to do."""

import math
import re

import numpy as np
import pytest

from repro.analysis.runs import Run
from repro.analysis.verdict import decide
from repro.curves.advice import advice
from repro.curves.study import load_study, make_study
from repro.importers.results_table import TableOptions
from repro.report.tables import summary
from repro.store.records import Facts

GRID = [1e-4 * 2**power for power in range(9)]
NAN = math.nan


def curve(norm, *seeds, lrs=None, init=9.0, first_seed=0, torch=None, **settings):
    """Each seed is a list of losses, by rising LR. None is a run that was never made."""
    runs = []
    for seed, losses in enumerate(seeds, first_seed):
        for lr, loss in zip(lrs or [10.0**p for p in range(-3, 3)], losses, strict=False):
            if loss is not None:
                labels = {"norm.name": norm, **settings}
                run = Run(
                    f"{norm}{lr}{seed}",
                    "",
                    labels,
                    lr,
                    seed,
                    status="finished",
                    init_loss=init,
                    final_loss=loss,
                )
                run.verdict, run.torch = decide(init_loss=init, final_loss=loss), torch
                run.facts = Facts(settings.get("size"))
                runs.append(run)
    return runs


def chosen(runs):
    (found,) = summary(make_study(runs))["advice"]
    return found["curve"], found["lr"]


def numbers(runs):
    return {found["name"]: found for found in summary(make_study(runs))["curves"]}


def test_the_lower_loss_wins_over_the_lower_sensitivity():
    runs = curve("plain", [2.76, 2.55, 2.69, 3.07]) + curve("wide", [3.4, 2.72, 2.4, 2.42])
    assert numbers(runs)["plain"]["sensitivity"] < numbers(runs)["wide"]["sensitivity"]
    assert chosen(runs) == ("wide", 0.1)


def test_between_equal_losses_more_room_wins():
    runs = curve("fragile", [2.5, 2.0, 4.0, 5.0]) + curve("robust", [2.5, 2.01, 2.1, 2.5])
    assert chosen(runs) == ("robust", 0.01)


def test_a_flat_valley_does_not_pass_for_room():
    runs = curve("a", [2.5, 2.0, 2.001, 2.5]) + curve("b", [2.5, 2.001, 2.0, 2.5])
    assert chosen(runs) == (None, None)


@pytest.mark.parametrize("init", [None, 9.0])
@pytest.mark.parametrize("loss", [3.0, 2.89])
def test_a_curve_that_blows_up_beside_its_best_lr_does_not_win_a_tie(init, loss):
    runs = curve("blows", [3.3, loss, NAN, NAN], init=init)
    runs += curve("safe", [3.3, 2.9, 2.95, 3], init=init)
    assert chosen(runs) == ("safe", 0.01)
    assert (numbers(runs)["blows"]["sensitivity"] is None) == (init is None)


def test_a_curve_that_never_trained_has_no_sensitivity():
    runs = curve("dead", [NAN] * 3) + curve("flat", [9.0] * 3) + curve("a", [3.0, 2.0, 4.0])
    assert (chosen(runs), numbers(runs)["dead"]["sensitivity"]) == (("a", 0.01), None)


def test_a_shifted_curve_ties():
    losses = [3.0, 2.3, 2.2, 2.3, 2.6, 4.0]
    runs = curve("a", losses) + curve("b", losses, lrs=[10.0**p for p in range(-4, 2)])
    assert chosen(runs) == (None, None)
    # Each side crosses 2.4 after one whole decade: a seventh and a third of the way into the next.
    assert [c["usable_decades"] for c in numbers(runs).values()] == pytest.approx([2 + 10 / 21] * 2)


def test_a_loss_that_is_still_falling_at_the_end_of_the_grid_has_not_lost():
    runs = curve("a", [2.6, 2.2, 2.3, 3.0]) + curve("late", [4.0, 3.2, 2.6, 2.3])
    headline, late, *_ = advice(make_study(runs))
    assert headline.startswith("Use the variant a with a learning rate of 0.01.")
    assert late.endswith("but may do better: try LRs above 1.")
    assert chosen(runs) == (None, None)


def test_a_short_grid_with_the_lowest_loss_wins_and_is_sent_higher():
    runs = curve("long", [3.6, 3.5, 3.55, 8, 8]) + curve("short", [None, None, 3.4, 3.35, 3.3])
    headline = advice(make_study(runs))[0]
    assert headline.startswith("Use the variant short") and "try higher ones" in headline


def noisy(name, means, seeds=3, noise=0.01, **more):
    generator = np.random.default_rng(list(name.encode()))
    return curve(name, *generator.normal(means, noise, (seeds, len(means))).tolist(), **more)


WIDE, NARROW = [2.5, 2.0, 2.05, 2.15, 2.6], [2.5, 2.0, 2.6, 4.0, 5.0]


def test_a_tie_says_to_use_any_at_which_lr_and_whether_seeds_would_help():
    runs = [run for name in "abc" for run in noisy(name, WIDE)] + noisy("none", NARROW)
    (said,) = summary(make_study(runs))["advice"]
    assert (said["curve"], said["lr"], sorted(said["leaders"])) == (None, 0.01, [*"abc"])
    assert re.match(r"Use any of the variants ., ., ., with a learning rate of 0.01", said["text"])
    assert "seeds" in said["text"] and "The variant none" in said["text"]


def test_identical_curves_ask_for_no_seeds():
    same = [[2.5, 2.0, 2.6], [2.52, 2.03, 2.7]]
    assert "seeds cannot help" in advice(make_study(curve("a", *same) + curve("b", *same)))[0]


def test_one_seed_names_the_leader_and_the_noise_which_a_user_can_state():
    runs = curve("a", WIDE) + curve("b", [loss - 0.03 for loss in WIDE])
    text = " ".join(advice(make_study(runs)))
    assert "The variant b leads" in text and "0.025 nats is assumed" in text
    (said,) = summary(make_study(runs, noise=0.002))["advice"]
    assert (said["curve"], said["assumed_noise"]) == ("b", 0.002)


def test_in_a_flat_valley_the_advised_lr_keeps_away_from_the_cliff():
    flat = [2.5, 2.02, 2.01, 2.0, 3.5]
    assert chosen(curve("a", flat, lrs=GRID)) == ("a", GRID[2])
    assert chosen(curve("a", [2.5, 2.2, 2.1, 2.0, 3.5], lrs=GRID)) == ("a", GRID[3])


def test_one_variant_is_compared_with_nothing():
    assert advice(make_study(curve("a", [3.0, 2.0, 3.0])))[0].startswith(
        "Use a learning rate of 0.01. Its loss stays within 0.2 nats of its best up to an LR of "
        "about 0.016 (95% interval"
    )


@pytest.mark.parametrize("moves", [False, True])
def test_several_sizes_say_what_to_use_for_a_larger_model(moves):
    runs = []
    for at, size in enumerate((10**4, 10**5, 10**6)):
        means = [2 + 0.1 * (lr - 5 + moves * at) ** 2 for lr in range(9)]
        runs += curve("a", means, lrs=GRID, size=size)
    largest, larger, *_, small, _ = advice(make_study(runs))
    assert largest.startswith(f"size=1000000: Use a learning rate of {GRID[5 - 2 * moves]:g}.")
    assert small.startswith("size=10000: Use a learning rate of 0.0032.")
    assert larger.startswith("For a larger model, use a")
    assert ("repro forecast" if moves else "0.0032: its best LR holds at every size") in larger


def test_a_loser_is_not_advised_for_a_larger_model_just_because_it_alone_was_scaled_up():
    runs = curve("none", NARROW, size=10**4) + curve("qk", WIDE, size=10**4)
    study = make_study(runs + curve("none", NARROW, size=10**5))
    assert not [line for line in advice(study) if "larger model" in line]


def test_every_finished_run_counts_toward_the_edge():
    partial = [None, 2.0, 2.6]
    runs = curve("a", [2.5, 2.0, 2.0, 3.0], partial, partial)
    assert numbers(runs)["a"]["max_usable_lr"] == pytest.approx(0.01 * 10 ** (1 / 3))
    barely = [None, 2.0, 2.25]
    one_is_lucky = curve("a", [2.5, 2.0, 2.0, 3.0], barely, barely)
    assert numbers(one_is_lucky)["a"]["max_usable_lr"] == pytest.approx(0.01 * 10**0.8)


def test_a_lone_survivor_does_not_hide_the_seeds_that_measure_the_noise():
    (found,) = make_study(curve("a", [2.5, 2.2, 1.9], [2.51, 2.21, NAN], [2.5, 2.19, NAN])).curves
    assert (found.best_lr, found.noise.level) == (0.01, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_any_ragged_table_gets_advice_and_sound_numbers(seed):
    generator, runs = np.random.default_rng(seed), []
    init = [None, 9.0, 2.3][seed % 3]
    for name in "abc"[: generator.integers(1, 4)]:
        size = generator.integers(1, 4), generator.integers(1, 7)
        losses = (2 + generator.exponential(generator.choice([0, 0.05, 1]), size)).astype(object)
        losses[generator.random(size) < 0.15] = NAN
        losses[generator.random(size) < 0.1] = None
        runs += curve(name, *losses.tolist(), init=init)
    if runs:
        found = summary(make_study(runs))
        assert re.match("Use |Nothing is usable|No curve is complete", found["advice"][0]["text"])
        assert "nan" not in found["advice"][0]["text"]
        for own in (own for own in found["curves"] if own["max_usable_lr"]):
            low, high = own["max_usable_lr_interval"]
            assert low <= own["max_usable_lr"] <= (high or math.inf)


def test_a_lucky_seed_does_not_flatter_the_lrs_that_it_alone_tried():
    unlucky, lucky = [2.6, 2.1, 2.1, 2.15, 2.6], [None, 1.9, None, 1.95]
    (found,) = make_study(curve("a", unlucky, lucky)).curves
    assert [*found.means.values()] == pytest.approx([2.5, 2.0, 2.0, 2.05, 2.5])


def test_an_lr_at_which_a_seed_failed_is_not_advised_and_is_owned_up_to():
    assert chosen(curve("a", [2.1, 1.9], [2.1, NAN], init=2.2)) == ("a", 0.001)
    headline = advice(make_study(curve("a", [2.0, 2.05, 3], [2.0, 2.3, 3])))[0]
    assert "but 1 of 2 seeds failed at 0.01" in headline


def test_seeds_of_different_torch_versions_are_not_paired():
    a, b = [2.0, 2.2, 2.1], [2.05, 2.25, 2.15]

    def runs(version):
        first = curve("none", *([x + 0.3, x, x + 0.3] for x in a), torch="2.13")
        return first + curve("b", *([x + 0.3, x, x + 0.3] for x in b), torch=version)

    assert [chosen(runs(version))[0] for version in ("2.13", "2.11")] == ["none", None]
    assert make_study(runs("2.11")).panels[0].differences == []


def test_a_fine_tuning_sweep_gets_a_margin_from_what_it_gains():
    losses = [3.0001, 2.999, 2.97, 2.9, 2.98, 3.4]
    study = make_study(curve("a", losses, init=3.0))
    (found,) = summary(study)["curves"]
    assert (found["margin"], found["best_lr"]) == (pytest.approx(0.05), 1)
    assert found["max_usable_lr"] == pytest.approx(10 ** (5 / 8))
    assert [run.verdict.name for run in study.runs] == ["stable"] * 4 + ["degraded", "diverged"]
    assert make_study(curve("a", losses, init=3.0), margin=0.09).margin == 0.09


@pytest.mark.parametrize(("init", "losses"), [(9.0, [8.99, 8.95, 9.0]), (3.0, [3.0, 2.998, 3.01])])
def test_a_curve_that_never_learned_has_no_edge(init, losses):
    study = make_study(curve("a", losses, init=init))
    assert study.curves[0].edge is None
    assert advice(study)[0].startswith("Nothing is usable: no LR lowered the loss.")


def random_rows(generator, names, lrs=GRID):
    """Valleys with noise, of which some end in a cliff."""
    rows, seeds = [], range(generator.integers(1, 4))
    for name in names:
        floor, middle = 2 + generator.choice([0, 0, 0.1]), generator.uniform(2, 6)
        bend, cliff = generator.uniform(0.02, 0.1), generator.integers(5, 12)
        for at, lr in ((GRID.index(lr), lr) for lr in lrs):
            mean = floor + bend * (at - middle) ** 2 if at < cliff else NAN
            rows += [(name, lr, seed, mean + generator.normal(0, 0.01)) for seed in seeds]
    return rows


@pytest.fixture
def report(tmp_path):
    def read(rows, init_loss):
        lines = [f"{name},{lr!r},{seed},{float(loss)!r}" for name, lr, seed, loss in rows]
        (tmp_path / "t.csv").write_text("\n".join(["norm,lr,seed,final_loss", *lines]))
        found = summary(load_study([tmp_path / "t.csv"], options=TableOptions(init_loss=init_loss)))
        return {c["name"]: c for c in found["curves"]}, found["differences"], found["advice"]

    return read


@pytest.mark.parametrize("seed", range(30))
def test_another_curve_a_shift_and_the_order_of_rows_change_no_estimate(report, seed):
    generator = np.random.default_rng(seed)
    rows, init = random_rows(generator, ["none", "b", "c"]), [None, 9.0][seed % 2]
    curves, differences, (said,) = before = report(rows, init)

    assert report([rows[at] for at in generator.permutation(len(rows))], init) == before

    start, count = generator.integers(5), generator.integers(1, 5)
    other = random_rows(generator, ["other"], GRID[start : start + count])
    beside, *_ = report(rows + [(*row[:3], row[3] - 1) for row in other], init)
    for name, own in curves.items():
        # Only the intervals rest on the whole panel.
        estimates = [key for key in own if not key.endswith("_interval")]
        assert [beside[name][key] for key in estimates] == [own[key] for key in estimates]

    shifted, moved, (told,) = report([(n, lr * 16, s, loss) for n, lr, s, loss in rows], init)
    assert (told["curve"], told["leaders"]) == (said["curve"], said["leaders"])
    assert [d["sensitivity"] for d in moved] == [d["sensitivity"] for d in differences]
    for name, own in curves.items():
        for key, factor in (("sensitivity", 1), ("usable_decades", 1), ("max_usable_lr", 16)):
            assert shifted[name][key] == pytest.approx(own[key] and own[key] * factor)


@pytest.mark.parametrize("seed", range(40))
def test_the_edge_obeys_its_rules_on_any_runs(seed):
    generator = np.random.default_rng(seed)
    losses = 2 + generator.exponential(0.15, (generator.integers(1, 5), len(GRID)))
    losses[generator.random(losses.shape) < 0.08] = NAN
    runs, before = curve("a", *losses.tolist(), lrs=GRID), 0.0
    diverged = [lr for lr, own in zip(GRID, losses.T, strict=True) if np.isnan(own).any()]
    for margin in (0.01, 0.05, 0.1, 0.18, 0.2, 0.21, 0.3, 0.5, 2.0):
        (found,) = make_study(runs, margin=margin).curves
        edge = found.edge
        assert found.best_lr not in diverged
        assert found.best_lr <= edge.lr >= before
        assert edge.low <= edge.lr <= (edge.high or math.inf)
        assert not [lr for lr in diverged if found.best_lr < lr <= edge.lr]
        for lr, own in zip(GRID, losses.T, strict=True):
            if found.best_lr <= lr <= edge.lr:
                assert own.mean() <= found.best_loss.mean + margin + 1e-9
        before = edge.lr


def test_an_lr_at_which_most_seeds_fail_is_not_usable():
    (found,) = make_study(curve("a", [2.0, 2.05], [2.0, 2.22], [2.0, 2.25])).curves
    assert found.edge.lr == pytest.approx(0.001 * 10 ** (0.2 / 0.22))
