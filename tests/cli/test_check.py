"""The gate passes what has not changed, and fails what is worse."""

import math
import shutil

import numpy as np
import pytest
from helpers import write_run

from repro.cli.main import run
from repro.store.sweep_record import Command, Request, add_command

LRS = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)
NORMED, PLAIN = [1.6, 1.5, 1.48, 1.54, 1.61, 1.9], [1.6, 1.5, 1.48, 1.86, 2.7, math.nan]


def table(path, curves, seed=0):
    generator = np.random.default_rng(seed)
    rows = [
        f"{name},{lr},{3 * seed + own},{generator.normal(mean, 0.01)},6"
        for name, means in curves.items()
        for own in range(3)
        for lr, mean in zip(LRS, means, strict=True)
    ]
    path.write_text("\n".join(["norm,lr,seed,final_loss,init_loss", *rows]))
    return str(path)


@pytest.mark.parametrize(
    ("last", "code", "words"),
    [
        ({"final_loss": 2.1}, 0, "2 runs finished"),
        ({"final_loss": 2.5}, 1, "LR 0.1, seed 0: degraded"),
        ({"final_loss": math.nan}, 1, "diverged"),
        ({"final_loss": None, "status": "failed"}, 1, "crashed"),
        ({"final_loss": None, "status": "unfinished"}, 1, "has no result"),
    ],
)
def test_a_run_that_failed_fails_the_check(tmp_path, capsys, last, code, words):
    write_run(tmp_path, "a", 0.01, 2.0)
    write_run(tmp_path, "a", 0.1, last.pop("final_loss"), **last)
    assert run(["check", str(tmp_path)]) == code
    assert words in capsys.readouterr().out


def test_a_run_whose_folder_is_gone_fails_the_check(tmp_path, capsys):
    folders = [write_run(tmp_path, "a", lr, 2.0) for lr in (0.01, 0.1)]
    add_command(tmp_path, Command([], runs={f.path.name: Request() for f in folders}))
    assert run(["check", str(tmp_path)]) == 0
    shutil.rmtree(folders[1].path)
    assert run(["check", str(tmp_path)]) == 1
    assert "is lost" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        ({"qk": NORMED}, 0, "No best loss"),
        ({"qk": np.subtract(NORMED, 0.1)}, 0, "No best loss"),
        ({"qk": np.add(NORMED, 0.06)}, 1, "the best loss rose"),
        ({"none": PLAIN}, 1, "the largest usable LR fell"),
        ({"qk": [math.nan] * 6}, 1, "no LR trains"),
        ({"qk": NORMED, "none": PLAIN}, 0, "No best loss"),
        ({"a": NORMED, "b": NORMED}, 2, "Compare sweeps that have the same curves"),
    ],
)
def test_only_what_is_clearly_worse_than_the_baseline_fails(tmp_path, capsys, new, code, words):
    baseline = table(tmp_path / "old.csv", {"qk": NORMED})
    assert run(["check", table(tmp_path / "new.csv", new, 1), "--against", baseline]) == code
    assert words in "".join(capsys.readouterr())


def test_a_curve_that_is_missing_fails_and_a_missing_folder_is_bad_input(tmp_path):
    baseline = table(tmp_path / "old.csv", {"qk": NORMED, "none": PLAIN})
    assert run(["check", table(tmp_path / "new.csv", {"none": PLAIN}), "--against", baseline]) == 1
    assert run(["check", str(tmp_path / "nothing")]) == 2
