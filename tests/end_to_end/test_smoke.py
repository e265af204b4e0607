"""The smoke sweep, through the real command."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import read_strict_json, results, run_repro

from repro.cli.main import run
from repro.tracking import launch
from repro.tracking.workspace import build_workspace

SMOKE = ("train", "-m", "experiment=smoke")
# Short and gentle: at a high LR, rounding differences grow without bound.
SHORT = (*SMOKE, "train.steps=20", "optim.lr=1e-3,1e-2", "train.eval_tokens=256")


def wandb_runs(out_dir):
    runs = {}
    for path in sorted(out_dir.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(path)]
        found = {"history": [], "summary": {}}
        for record in map(json.loads, subprocess.check_output(command, text=True).splitlines()):
            body = record[record["type"]]
            if record["type"] == "history":
                found["history"].append(body["item"])
            elif record["type"] == "summary":
                found["summary"] |= body.get("update", {})
            else:
                found.setdefault(record["type"], body)
        runs[found["run"]["display_name"]] = found
    return runs


def test_the_smoke_sweep_shows_the_effect_and_mirrors_it_to_wandb(tmp_path):
    done = run_repro(*SMOKE, "wandb.mode=offline", "probe.each_step=true", cwd=tmp_path)
    out_dir = tmp_path / "outputs/smoke"
    stored = results(out_dir)
    top = {result["norm"]: result for result in stored.values() if result["lr"] == 0.3}
    assert top["none"]["max_attn_logit"] > 100 * top["layernorm"]["max_attn_logit"]
    assert top["none"]["min_attn_entropy"] < 0.01 < top["layernorm"]["min_attn_entropy"]
    assert top["none"]["cause"] == "attention_logit_growth"
    none, layernorm = read_strict_json(out_dir / "report/summary.json")["curves"]
    assert none["labels"] == {"norm": "none"}
    assert layernorm["sensitivity"] < none["sensitivity"]
    assert f"{none['sensitivity']:.3f}" in done.stdout
    assert "\r" not in done.stderr
    with (out_dir / "report/runs.csv").open() as stream:
        assert [row["verdict"] for row in csv.DictReader(stream)][:2] == ["stable", "degraded"]

    mirrored = wandb_runs(out_dir)
    assert set(mirrored) == {*stored, "summary"}
    for name, result in stored.items():
        sent = mirrored[name]
        assert (sent["run"]["run_group"], sent["exit"]["exit_code"]) == ("smoke", 0)
        assert sent["run"]["config"]["update"]["optim"]["lr"] == result["lr"]
        assert all(
            sent["summary"][key] == result[key] for key in ("verdict", "cause", "final_loss")
        )
        lines = (out_dir / "runs" / name / "metrics.jsonl").read_text().splitlines()
        for key in ("loss", "max_logit", "min_entropy", "max_logit_head"):
            expected = [json.loads(line)[key] for line in lines]
            assert [row[key] for row in sent["history"][1:]] == expected
        assert ("alert" in sent) >= (result["cause"] == "attention_logit_growth")
    assert "degraded" in {sent["summary"].get("verdict") for sent in mirrored.values()}
    assert len(list(out_dir.glob("wandb/offline-run-*"))) == len(mirrored)
    assert_every_panel_has_data(mirrored.values())

    before = (out_dir / "report/summary.json").read_bytes()
    shutil.rmtree(out_dir / "report")
    code = (
        "import sys; from repro.cli.main import run; run(['report', sys.argv[1]]); assert "
        "'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, out_dir], check=True)
    assert (out_dir / "report/summary.json").read_bytes() == before


def assert_every_panel_has_data(runs):
    keys = {key for sent in runs for row in sent["history"] for key in row}
    keys |= {f"summary:{key}" for sent in runs for key in sent["summary"]}
    keys |= {f"config:{key}.value" for sent in runs for key in sent["run"]["config"]["update"]}
    spec = (
        build_workspace("e", "p", "smoke")
        ._to_model()
        .spec.model_dump(by_alias=True, exclude_none=True)
    )
    panels = [
        p["config"] for s in spec["section"]["panelBankConfig"]["sections"] for p in s["panels"]
    ]
    assert len(panels) > 10
    for panel in panels:
        wanted = [*panel.get("metrics", []), *panel.get("mediaKeys", [])]
        wanted += [panel[axis] for axis in ("xAxis", "yAxis") if axis in panel]
        wanted += [column["accessor"] for column in panel.get("columns", [])]
        assert wanted
        for key in wanted:
            assert key in keys or f"{key}.path" in keys, key
        assert any(re.search(panel.get("metricRegex", ""), key) for key in keys)


@pytest.mark.parametrize("mirror", ["import time; time.sleep(600)", "raise SystemExit(3)"])
def test_wandb_hanging_or_crashing_costs_no_run(tmp_path, monkeypatch, caplog, mirror):
    monkeypatch.setattr(launch, "MIRROR_COMMAND", [sys.executable, "-c", mirror])
    overrides = ["norm=none", "run.workers=1", "wandb.mode=offline", "wandb.timeout_seconds=0.2"]
    assert run([*SHORT, *overrides, f"out_dir={tmp_path}"]) == 0
    assert [result["status"] for result in results(tmp_path).values()] == ["finished"] * 2
    assert "repro sync" in caplog.text
    assert all(name in caplog.text for name in results(tmp_path))


def test_a_crash_is_listed_spares_the_others_and_reaches_wandb_afterwards(tmp_path):
    (tmp_path / "norm").mkdir()
    (tmp_path / "faulty.py").write_text(
        "import os, psutil, repro\n"
        "class Raises(repro.Variant):\n"
        "    def forward(self, q, k):\n"
        "        if 'MENDED' not in os.environ: raise RuntimeError('injected crash')\n"
        "        return q, k\n"
        "class Dies(repro.Variant):\n"
        "    def forward(self, q, k):\n"
        # As if killed for memory, whenever the worker holds the run at the higher LR.
        "        if any('dies-lr0.01-' in f.path for f in psutil.Process().open_files()):\n"
        "            os.kill(os.getpid(), 9)\n"
        "        return q, k\n"
    )
    for name in ("Raises", "Dies"):
        (tmp_path / f"norm/{name.lower()}.yaml").write_text(f"_target_: faulty.{name}\n")
    sweep = (*SHORT, "out_dir=out", "run.workers=2", "run.stack_size=2", "--config-dir", tmp_path)
    done = run_repro(*sweep, "norm=dies,raises,none", cwd=tmp_path, code=1)
    assert "3 runs failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert "exit code -9" in done.stderr
    stored = results(tmp_path / "out")
    by_cell = {(result["norm"], result["lr"]): result for result in stored.values()}
    halved, whole = by_cell["dies", 1e-3], by_cell["none", 1e-3]
    assert halved["final_loss"] == pytest.approx(whole["final_loss"], rel=1e-5)
    assert "out of memory" in halved["provenance"]["fallbacks"][0]
    for name, result in stored.items():
        is_spared = result["norm"] == "none" or result is halved
        assert result["status"] == ("finished" if is_spared else "failed")
        if result["norm"] == "raises":
            assert "injected crash" in (tmp_path / "out/runs" / name / "traceback.txt").read_text()

    for _ in range(2):
        run_repro("sync", "out", "--mode", "offline", cwd=tmp_path)
    codes = {name: sent["exit"]["exit_code"] for name, sent in wandb_runs(tmp_path / "out").items()}
    assert codes == {
        "summary": 0,
        **{name: int(r["status"] == "failed") for name, r in stored.items()},
    }
    assert len(list(tmp_path.glob("out/wandb/offline-run-*"))) == 7 + 4

    run_repro(*sweep, "norm=raises", cwd=tmp_path, env={**os.environ, "MENDED": "1"})
    assert len(list(tmp_path.glob("out/runs/*/traceback.txt"))) == 1
