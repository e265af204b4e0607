import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import ROOT, TINY, results, run_repro, tiny_config
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from repro.cli.main import run
from repro.config.compose import compose, expand, make_loader, to_config
from repro.config.identity import folder_name, program_key, settings
from repro.config.overrides import quote_path
from repro.sweep.assembly import make_stack
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine

BAD_INPUT = {
    "optim.lr=-1": "optim.lr must be above 0",
    "optim.lr=nan": "optim.lr must be a finite number",
    "optim.lr=fast": "optim.lr must be a finite number",
    "train.steps=0": "train.steps must be at least 1",
    "train.steps=2.5": "whole number",
    "model.heads=3": "does not divide model.width",
    "model.heads=16": "even head dimension",
    "train.accumulation=3": "does not divide train.batch_size",
    "norm=layrnorm": "layrnorm.*layernorm",
    "norm=softcap norm.cap=-1": "norm.cap must be above 0",
    "norm=l2 +norm.colour=red": "colour",
    "optim.lrr=1": r"optim.lrr. Did you mean optim.lr\?[^+]*$",
    "+optim.lrr=1": r"no setting optim.lrr. Did you mean optim.lr\?",
    "norm=l2 norm.gian=false": r"Did you mean norm.gain\?",
    "norm=layernorm norm.gain=no": "norm.gain must be true or false",
    "train.precision=fp8": "one of auto, fp32, bf16",
    "train.batch_size=1e9": "GB.*train.accumulation",
    "data=files": "needs data.path",
    "data.path=a.txt": "Add data=files",
    "data=files data.path=short.txt train.batch_size=64": "short.txt is too small",
    "out_dir=short.txt/out": "Cannot write to .*out_dir=",
    "run.cache_dir=short.txt/cache": "run.cache_dir=",
}


@pytest.mark.parametrize("mode", [[], ["-m"]], ids=["single", "sweep"])
@pytest.mark.parametrize("overrides", BAD_INPUT)
def test_bad_input_gets_one_message_before_any_training(
    tmp_path, monkeypatch, capsys, overrides, mode
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("word " * 100)
    assert run(["train", *mode, *TINY, *overrides.split()]) == 2
    assert re.search(f"error: .*{BAD_INPUT[overrides]}", capsys.readouterr().err, re.DOTALL)
    assert not list(tmp_path.rglob("metrics.jsonl"))


@pytest.mark.parametrize("launcher", ["stack", "basic"])
def test_one_bad_cell_stops_the_whole_sweep_first(tmp_path, launcher):
    assert (
        run(
            [
                "train",
                "-m",
                *TINY,
                "optim.lr=1e-3,-1",
                f"hydra/launcher={launcher}",
                f"out_dir={tmp_path}",
            ]
        )
        == 2
    )
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_a_study_is_written_to_a_folder_of_its_own_name(tmp_path):
    run_repro("train", "-m", "experiment=claim02_logit_source", *TINY, "seed=0", cwd=tmp_path)
    assert len(results(tmp_path / "outputs/claim02_logit_source")) == 1


def test_an_unreachable_hub_is_one_message(tmp_path):
    env = {**os.environ, "HF_ENDPOINT": "http://127.0.0.1:9", "no_proxy": "127.0.0.1"}
    done = run_repro("train", "data=c4", cwd=tmp_path, env=env, code=2)
    assert re.fullmatch(
        "error: Cannot stream the data set allenai/c4.*\n.*data=stdlib.*\n", done.stderr
    )


def test_help_and_cfg_need_no_heavy_library():
    code = (
        "import sys; from repro.cli.main import run; run(['train', 'train.steps=1e4', "
        "'--cfg', 'job']);assert not {'torch', 'wandb', 'datasets', 'matplotlib'} & "
        "set(sys.modules)"
    )
    assert "steps: 10000" in subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "norm: " in run_repro("train", "--help").stdout


def test_a_single_run_diverges_with_exit_code_0_and_needs_no_compiler_wandb_or_datasets(tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['wandb', 'datasets', 'matplotlib', "
        "'scipy']));from repro.cli.main import run; sys.exit(run(sys.argv[1:]))"
    )
    command = [
        sys.executable,
        "-c",
        code,
        "train",
        *TINY,
        "run.compile=true",
        "optim.lr=1e30",
        "train.steps=1e1",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "CXX": "none"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "no C++ compiler" in done.stderr
    (result,) = results(tmp_path / "outputs/default").values()
    assert (result["status"], result["verdict"], result["final_loss"]) == (
        "finished",
        "diverged",
        None,
    )


def test_early_stop_gives_up_on_a_blow_up_which_gets_its_own_probe(tmp_path):
    blow_up = ["optim.lr=30", "train.steps=400", "probe.every=1000", "train.early_stop=true"]
    assert run(["train", *TINY, *blow_up, f"out_dir={tmp_path}"]) == 0
    ((name, result),) = results(tmp_path).items()
    assert (result["verdict"], result["steps_done"]) == ("diverged", 60)
    probes = (tmp_path / "runs" / name / "attention.jsonl").read_text()
    assert re.findall(r'"step":(\d+)', probes) == ["0", "10", "60"]


def test_plan_trains_nothing_and_warns_of_repeated_data(tmp_path, capsys, caplog):
    assert run(["plan", *TINY, "train.steps=1e6", "seed=0,1", f"out_dir={tmp_path}/out"]) == 0
    printed, notes = capsys.readouterr()
    assert notes.splitlines()[-1].startswith("note: Runs will repeat data")
    assert re.search(r"runs +2, of which 0(?s:.*)time +[\d.]+ (min|h)", printed)
    assert "0.1 MB of final weights" in printed  # two runs of 14,416 parameters
    assert "repeat data" in caplog.text
    assert not (tmp_path / "out").exists()


def test_the_command_line_replaces_an_experiments_grid_for_that_key():
    configs = expand(make_loader(), ["experiment=quick", "optim.lr=0.5"])
    assert [(c.norm["name"], c.optim.lr) for c in configs] == [
        (n, 0.5) for n in ("none", "layernorm", "rmsnorm", "l2")
    ]


def test_identity_follows_values_and_ignores_how_a_run_is_executed():
    def name(*overrides, corpus="a"):
        return folder_name(settings(tiny_config("norm=softcap", *overrides), corpus))

    same = ["optim.lr=0.003", "norm.cap=50.0", "out_dir=x", "run.workers=3", "wandb.mode=offline"]
    assert {name(override) for override in same} == {name()}
    other = ["optim.eps=1e-9", "norm.cap=51", "train.precision=bf16", "loss.center=true", "seed=1"]
    assert len({name(), name(corpus="b"), *map(name, other)}) == 7
    keys = [
        program_key(tiny_config(o), "a")
        for o in ("seed=1", "optim.eps=1", "optim.weight_decay=0", "norm=l2")
    ]
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_released_settings_keep_their_folder_name():
    """If it changed, users' finished sweeps would train again."""
    name = folder_name(settings(tiny_config("norm=softcap"), "a"))
    assert name == "softcap-lr0.003-seed0-0eaf8277456d"


@given(st.text("a1 é[]()'\\:=.#/", min_size=1).filter(lambda text: not text.startswith("'")))
def test_any_path_reaches_hydra_unchanged(path):
    assert OverridesParser.create().parse_override(quote_path(f"data.path={path}")).value() == path


SHIPPED = sorted(
    f"{path.parent.name}={path.stem}"
    for group in ("experiment", "model", "data", "optim", "norm")
    for path in (ROOT / "configs" / group).glob("*.yaml")
)


@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_config_composes_and_steps(corpus, choice):
    """With each value of its grid, but shrunk, and on the default corpus."""
    loader, base = (
        make_loader(),
        [choice, *["data.path=x"] * (choice in ("data=files", "data=hub"))],
    )
    grid = {
        key: str(v).split(",")
        for key, v in (compose(loader, base, True).hydra.sweeper.params or {}).items()
    }
    grid = {
        key: values[-1:] if key in ("seed", "optim.lr") else values for key, values in grid.items()
    }
    for index in range(max(map(len, grid.values()), default=1)):
        cell = [f"{key}={values[index % len(values)]}" for key, values in grid.items()]
        config, tiny = to_config(compose(loader, [*base, *cell])), tiny_config()
        model = replace(
            config.model, width=4 * config.model.heads, depth=min(config.model.depth, 2)
        )
        train = replace(config.train, batch_size=config.train.accumulation, seq_len=8)
        (small,) = make_cells(
            [replace(config, model=model, train=train, data=tiny.data, run=tiny.run)],
            this_machine(),
        )
        stack = make_stack([small.config], corpus)
        before = stack.params.clone()
        assert stack.train_step()["grad_norm"].isfinite().all()
        assert (stack.params != before).any()
