"""The advice is right, or it says that the runs cannot tell."""

import math

import numpy as np
import pytest
from scipy import stats

from repro.analysis.runs import Run
from repro.analysis.verdict import decide
from repro.curves.advice import advice
from repro.curves.curve import Estimate
from repro.curves.study import load_study, make_study
from repro.importers.results_table import TableOptions
from repro.report.tables import printed, summary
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
    runs = curve("plain", [2.76, 2.55, 2.69, 3.07]) + curve("wide", [3.4, 2.72, 2.5, 2.52])
    assert numbers(runs)["plain"]["sensitivity"] < numbers(runs)["wide"]["sensitivity"]
    assert chosen(runs) == ("wide", 0.1)


def test_between_equal_losses_more_room_wins():
    runs = curve("fragile", [2.5, 2.0, 4.0, 5.0]) + curve("robust", [2.5, 2.01, 2.1, 2.5])
    assert chosen(runs) == ("robust", 0.01)


def test_a_flat_valley_does_not_pass_for_room():
    runs = curve("a", [2.5, 2.0, 2.001, 2.5]) + curve("b", [2.5, 2.001, 2.0, 2.5])
    assert chosen(runs) == (None, None)


@pytest.mark.parametrize("init", [None, 9.0])
@pytest.mark.parametrize("loss", [3.0, 2.8])
def test_a_curve_that_blows_up_beside_its_best_lr_does_not_win(init, loss):
    runs = curve("blows", [loss, NAN, NAN], init=init) + curve("safe", [3.05, 2.9, 3], init=init)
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
    headline = advice(make_study(runs))[0]
    assert headline.startswith("Cannot tell yet")
    assert "higher LRs for late" in headline


def test_a_difference_within_the_noise_is_called_one_with_its_interval():
    a, b = [2.0, 2.2, 2.1], [2.15, 2.18, 2.2]
    runs = [r for n, own in (("a", a), ("b", b)) for r in curve(n, *([3, x, 3] for x in own))]
    low, high = stats.ttest_rel(b, a).confidence_interval()
    text = printed(make_study(runs))
    assert "Cannot tell yet" in text
    assert f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f} over 3 paired seeds" in text
    assert "more seeds (6 in all)" in text


def test_one_variant_is_compared_with_nothing():
    assert advice(make_study(curve("a", [3.0, 2.0, 3.0]))) == [
        "For a, use a learning rate of 0.01. Its loss stays within 0.2 nats of its best up to an "
        "LR of about 0.016."
    ]


def test_each_size_gets_its_own_lr():
    runs = curve("a", [3.0, 2.0, 3.0], size=1) + curve("a", [3.0, 2.5, 2.0, 3.0], size=2)
    large, small = advice(make_study(runs))
    assert large.startswith("size=2: For a, use a learning rate of 0.1.")
    assert small.startswith("size=1: For a, use a learning rate of 0.01.")


def test_every_finished_run_counts_toward_the_edge():
    partial = [None, 2.0, 2.6]
    runs = curve("a", [2.5, 2.0, 2.0, 3.0], partial, partial)
    assert numbers(runs)["a"]["max_usable_lr"] == pytest.approx(0.01 * 10**0.5)
    barely = [None, 2.0, 2.25]
    one_is_lucky = curve("a", [2.5, 2.0, 2.0, 3.0], barely, barely)
    assert numbers(one_is_lucky)["a"]["max_usable_lr"] == pytest.approx(0.01 * 10**0.8)


def test_an_lr_at_which_a_seed_failed_is_not_advised_and_is_owned_up_to():
    assert chosen(curve("a", [2.1, 1.9], [2.1, NAN], init=2.2)) == ("a", 0.001)
    headline = advice(make_study(curve("a", [2.0, 2.05], [2.0, 2.3])))[0]
    assert "but 1 of 2 seeds failed at 0.01" in headline


def test_seeds_of_different_torch_versions_are_not_paired():
    a, b = [2.0, 2.2, 2.1], [2.05, 2.25, 2.15]

    def runs(version):
        first = curve("none", *([3, x, 3] for x in a), torch="2.13")
        return first + curve("b", *([3, x, 3] for x in b), torch=version)

    assert [chosen(runs(version))[0] for version in ("2.13", "2.11")] == ["none", None]
    assert make_study(runs("2.11")).panels[0].differences == []
    welch = stats.ttest_ind(b, [*a, 2.9], equal_var=False).confidence_interval()
    assert Estimate.unpaired(b, [*a, 2.9]).interval == pytest.approx(tuple(welch))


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
def test_a_pilot_a_shift_and_the_order_of_rows_change_nothing_else(report, seed):
    generator = np.random.default_rng(seed)
    rows, init = random_rows(generator, ["none", "b", "c"]), [None, 9.0][seed % 2]
    curves, differences, (said,) = before = report(rows, init)

    assert report([rows[at] for at in generator.permutation(len(rows))], init) == before

    start, count = generator.integers(5), generator.integers(1, 5)
    pilot = random_rows(generator, ["baseline"], GRID[start : start + count])
    with_pilot, *rest = report(rows + [(*row[:3], row[3] - 1) for row in pilot], init)
    assert not with_pilot.pop("baseline")["ranked"]
    assert (with_pilot, *rest) == before

    shifted, moved, (told,) = report([(n, lr * 16, s, loss) for n, lr, s, loss in rows], init)
    assert (told["curve"], told["leaders"]) == (said["curve"], said["leaders"])
    assert [d["sensitivity"] for d in moved] == [d["sensitivity"] for d in differences]
    for name, own in curves.items():
        for key, factor in (("sensitivity", 1), ("usable_decades", 1), ("max_usable_lr", 16)):
            assert shifted[name][key] == pytest.approx(own[key] and own[key] * factor)
