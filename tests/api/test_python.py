"""The commands as functions, in a notebook and in a plain script."""

import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import ROOT, TINY, results, write_run

import repro
from repro.api.overrides import as_overrides
from repro.cli.main import run
from repro.config.compose import expand, make_loader
from repro.store.run_folder import PROBES


@pytest.mark.slow
def test_the_notebook_goes_from_a_sweep_to_a_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples/sweep.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=500)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    study, table, figure, findings, layers = (cell.outputs[-1].data for cell in code)
    assert "<table" in study["text/html"] and "data:image/png" in study["text/html"]
    assert "layernorm" in table["text/plain"] and figure["image/png"].startswith("iVBOR")
    assert "attention_logit_growth" in findings["text/plain"] and "0.05" in layers["text/plain"]
    assert (tmp_path / "outputs/notebook/figure.pdf").read_bytes().startswith(b"%PDF")
    assert len(results(tmp_path / "outputs/notebook")) == 6


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_is_told_of_an_edit_that_it_cannot_see(tmp_path):
    (tmp_path / "mine.py").write_text("import repro\nclass Block(repro.Block): pass\n")
    (tmp_path / "go.py").write_text(
        "import repro\n"
        "print('began')\n"
        f"sweep = [*{TINY}, 'seed=0,1', 'run.workers=2', 'run.stack_size=1', 'out_dir=out']\n"
        "print(len(repro.run_sweep(sweep, 'arch.block=mine.Block').runs))\n"
        "open('mine.py', 'a').write('# edited')\n"
        "repro.run_sweep(sweep, 'arch.block=mine.Block')\n"
    )
    done = subprocess.run([sys.executable, "go.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "began\n2\n", done.stderr
    assert done.stderr.endswith("mine.py has changed since Python read it. Start Python again.\n")


def test_python_values_become_the_settings_that_they_say():
    values = ["a, b", "true", "it's ${x}"]
    mapping = {"optim.lr": (1e-5, 1), "args": {"note": values}}
    texts = as_overrides([mapping], "x {lr} '{note} y'", {"out_dir": Path("a, b")})
    configs = expand(make_loader(), texts)
    assert [(c.optim.lr, c.args["note"]) for c in configs] == [
        (lr, value) for lr in (1e-5, 1) for value in values
    ]
    assert (configs[0].out_dir, configs[0].command.argv) == ("a, b", ("x", "{lr}", "{note} y"))


def test_mistakes_and_crashes_are_raised(tmp_path):
    for mistake in ("optim.lrr=1", "optim.lr=[", "experiment=nothing"):
        with pytest.raises(repro.UserError):
            repro.run_sweep(mistake, out_dir=tmp_path)
    with pytest.raises(repro.UserError, match="tolerance"):
        repro.run_search(tolerance=0.5, out_dir=tmp_path)
    with pytest.raises(repro.UserError, match="does not exist"):
        repro.load_study(tmp_path / "nothing")
    crashes = "[print('step', at, 'loss', 5 - at / 9) for at in range(9)]; {lr} / 0"
    with pytest.raises(repro.RunsFailed, match="ZeroDivisionError"):
        repro.run_sweep(command=[sys.executable, "-c", crashes], out_dir=tmp_path)
    assert list(repro.load_study(tmp_path).runs.status) == ["failed"]


def test_a_study_gives_what_the_commands_give(tmp_path, capsys):
    path = tmp_path / "table.csv"
    rows = [
        f"<b>,{size},{lr},{2 + 0.1 * math.log(lr * size / 1e4) ** 2}"
        for size in (10**6, 2 * 10**6, 4 * 10**6)
        for lr in (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
    ]
    path.write_text("\n".join(["norm,size,rate,final_loss", *rows]))
    study = repro.load_study(path, lr_column="rate", init_loss=9)
    assert (
        run(["forecast", str(path), "--lr-column=rate", "--init-loss=9", "--size=8m", "--json"])
        == 0
    )
    (printed,), (forecast,) = json.loads(capsys.readouterr().out), study.forecast(size="8m")
    assert forecast.best_lr == printed["best_lr"] == pytest.approx(1e4 / 8e6, rel=0.2)
    assert forecast.safe_lr == printed["safe_lr"]
    with (study.report(tmp_path / "report").parent / "summary.csv").open() as stream:
        assert [float(row["best_loss"]) for row in csv.DictReader(stream)] == [
            *study.table.best_loss
        ]
    assert len(study.runs) == 21 and study.advice in repr(study)
    assert "<b>" not in study._repr_html_()
    with pytest.raises(repro.UserError, match="Give any of size"):
        study.forecast(sise=3)


def test_load_runs_gives_each_layers_signals_and_still_unpacks_in_three(tmp_path):
    probe = {"step": 7, "activation_rms": [1.5, None], "max_logit": [[1, 2], [3, 4]]}
    write_run(tmp_path, "none", 0.01, 3.0).append(PROBES, [probe | {"entropy": [[1, 1]] * 2}])
    _, _, heads = frames = repro.load_runs(tmp_path)
    assert frames.layers[["step", "layer", "activation_rms"]].fillna(-1).values.tolist() == [
        [7, 0, 1.5],
        [7, 1, -1],
    ]
    assert list(heads.max_logit) == [1, 2, 3, 4]
