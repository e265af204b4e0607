"""Sweeps of a user's command. The scripts import no torch, so a trial takes a moment."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from helpers import REPRO, ROOT, read_strict_json, results, tiny_config
from hypothesis import example, given, settings
from hypothesis import strategies as st

from repro.analysis.status import read_status
from repro.cli.main import run
from repro.cli.own_command import as_overrides
from repro.config.command import filled
from repro.config.compose import expand, make_loader
from repro.config.overrides import literal, quote_path
from repro.config.schema import RunConfig
from repro.curves.study import load_study
from repro.errors import UserError
from repro.store.run_folder import METRICS, find_runs
from repro.store.sweep_record import Command, read_commands
from repro.sweep.command_runner import CommandRunner, gpu_slots
from repro.sweep.local import LocalRunner
from repro.sweep.machine import Machine

# The best LR is 1 / size. Thirty times that gives NaN.
SCRIPT = """\
import json, math, os, subprocess, sys, time
given = dict(word[2:].split("=", 1) for word in sys.argv[1:] if word.startswith("--"))
lr, seed, size = float(given["lr"]), int(given.get("seed", 0)), int(given.get("size", 100))
with open("calls", "a") as calls:
    print(json.dumps([sys.argv[1:], os.environ.get("CUDA_VISIBLE_DEVICES")]), file=calls)
final = 2 + 0.1 * math.log(lr * size) ** 2 + 0.002 * seed
def loss(step):
    return math.nan if lr * size >= 30 and step > 20 else final + (6 - final) * 0.9**step
def train(steps=range(100)):
    for step in steps:
        print(f"step {step} loss {loss(step):.4f}")
"""
TRAINS = 'train(); print(f"step 100 val loss {loss(100):.4f}")'
COMMAND = sys.executable, "train.py", "--lr={lr}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("repro.report.figures.render_figures", lambda *_: {})  # they are slow
    script(TRAINS)


def script(body):
    Path("train.py").write_text(f"{SCRIPT}{body}\n")


def configs(*overrides, command=COMMAND):
    arguments = as_overrides(["out_dir=out", *overrides, "--", *command])
    return expand(make_loader(), [*map(quote_path, arguments)])


def sweep(*overrides, command=COMMAND, machine=None):
    cells = CommandRunner(machine).run(configs(*overrides, command=command), Command([]))
    return [cell.folder for cell in cells]


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_a_grid_gives_the_losses_that_were_printed_and_a_forecast(capsys):
    lrs = "optim.lr=1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,1"
    arguments = ["train", "-m", lrs, "+args.size=100,200,400", "out_dir=out", "wandb.mode=disabled"]
    assert run([*arguments, "--", *COMMAND, "--size={size}"]) == 0
    study = load_study([Path("out")])
    assert len(study.panels) == 3 and len(study.runs) == 24
    for each in study.runs:
        scaled = each.lr * each.facts.size
        assert (each.verdict.name == "diverged") == (scaled >= 30) == math.isnan(each.final_loss)
        if scaled < 30:
            assert each.final_loss == pytest.approx(2 + 0.1 * math.log(scaled) ** 2, abs=2e-4)
    capsys.readouterr()
    assert run(["forecast", "out", "--size", "800", "--json"]) == 0
    (forecast,) = json.loads(capsys.readouterr().out)
    assert forecast["best_lr"] == pytest.approx(1 / 800, rel=0.25)


@pytest.mark.slow
def test_the_example_has_the_losses_of_the_same_command_run_by_hand():
    command = [sys.executable, str(ROOT / "examples/own_script/train.py"), "--steps=30"]
    (folder,) = sweep("optim.lr=0.02", command=[*command, "--lr={lr}", "--out={out}"])
    printed = subprocess.check_output([*command, "--lr=0.02"], text=True).splitlines()
    stored = [*(row["loss"] for row in folder.read(METRICS)), folder.result().final_loss]
    assert stored == [float(line.split()[-1]) for line in printed]
    assert (folder.path / "out/weights.pt").exists()


def test_a_search_finds_the_edge_and_repeats_nothing(capsys):
    search = ["search", "seed=0,1", "out_dir=out", "--json", "--", *COMMAND, "--seed={seed}"]
    assert run(search) == 0
    (answer,), count = json.loads(capsys.readouterr().out), len(calls())
    assert answer["best_lr"] == pytest.approx(0.01, rel=0.5)
    assert answer["max_usable_lr"] == pytest.approx(0.01 * math.exp(2**0.5), rel=0.25)
    assert run(search) == 0
    assert len(calls()) == count


def test_slurm_jobs_run_the_command_and_wandb_gets_its_runs():
    options = "optim.lr=0.01", "out_dir=out", "hydra/launcher=slurm_local", "wandb.mode=offline"
    assert run(["train", "-m", *options, "--", *COMMAND, "--note=a ${b} 'c'"]) == 0
    assert calls()[0][0] == ["--lr=0.01", "--note=a ${b} 'c'"]
    (folder,) = find_runs(Path("out"))
    receipt = read_strict_json(folder.path / "wandb.json")["receipt"]
    assert receipt["summary"]["final_loss"] == pytest.approx(2, abs=2e-4)


def test_a_value_stays_one_argument_and_no_shell_reads_it():
    values = ["a b; touch hacked", "$(touch hacked) `touch hacked`", "{lr} ${seed} é\n*", ""]
    swept = "+args.note=" + ",".join(map(literal, values))
    sweep(swept, command=[*COMMAND, "{note}", "> hacked", '{"a": {{lr}}}', "${HOME}"])
    assert [given[1:] for given, _ in calls()] == [
        [value, "> hacked", '{"a": {lr}}', "${HOME}"] for value in values
    ]
    assert not Path("hacked").exists()


@settings(max_examples=10)
@given(st.text("ab $\\'\",[]:=?\n{", max_size=8).filter(lambda text: text != "???"))
@example("true")
@example("1e3")
@example("\\${a\\\n")
def test_hydra_hands_any_argument_on_unchanged(text):
    (config,) = configs(command=["x", "{lr}", text])
    assert filled(config, "")[2] == text


def test_words_and_numbers_arrive_as_a_script_can_parse_them():
    found = configs("optim.lr=1", "+args.x=true,False,0.0,8,null", command=["x", "{lr}", "{x}"])
    assert [filled(config, "")[1:] for config in found] == [
        ["1.0", text] for text in ("true", "False", "0.0", "8", "null")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train -m -- python train.py", "no {lr}"),
        ("search seed=0,1 -- python train.py {lr}", "no {seed}"),
        ("train -- python train.py {lr} {width}", "+args.width="),
        ("search +args.width=1,2 -- python train.py {lr}", "no {width}"),
        ("train -m model=0.3m -- python train.py {lr}", "repro's own trainer"),
        ("train +args.size=big -- python train.py {lr}", "must be a count"),
        ("train +args.seed=1 -- python train.py {lr}", "fills in {seed} itself"),
        ("train -m -- X=1 python train.py {lr}", "no program 'X=1'"),
        ("train -m +args.width=1", "need a command"),
        ("train -m --", "No command follows"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message, capsys):
    assert run(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("outputs/*/runs/*"))


@pytest.mark.parametrize("body", ["print('hello')", "print('hello'); sys.exit(3)"])
def test_a_first_trial_without_a_loss_stops_the_sweep_and_leaves_no_run_missing(body):
    script(body)
    with pytest.raises(UserError, match=r"(?s)printed no loss.*  hello"):
        sweep("optim.lr=0.01,0.1,1")
    assert len(calls()) == 1
    assert not find_runs(Path("out")) and not read_commands(Path("out"))
    assert [path.read_text() for path in Path("out").glob("refused/*/output.log")] == ["hello\n"]


def test_a_pattern_reads_an_odd_log():
    script("[print(f'<{step}, {loss(step):.4f}>') for step in range(100)]")
    (folder,) = sweep("optim.lr=0.01", "--pattern", r"<(?P<step>\d+), (?P<loss>[^>]+)>")
    assert folder.result().final_loss == pytest.approx(2, abs=1e-3)
    assert folder.header().facts.final_loss_is == "training"


def test_runs_that_print_late_or_end_differently_are_made_comparable():
    """At LR 1 the first printed loss is NaN already. Only LR 0.01 prints a validation."""
    script("train(range(30, 100)); lr == 0.01 and print('step 100 val loss 2.15')")
    sweep("optim.lr=0.001,0.01,1")
    low, best, dead = load_study([Path("out")]).runs
    assert best.final_loss == pytest.approx(2, abs=1e-3) and best.facts.final_loss_is == "training"
    assert dead.verdict.name == "diverged" and dead.init_loss == low.init_loss > low.final_loss


def test_a_crash_is_no_divergence_unless_the_loss_says_so():
    script("train(range(50)); raise MemoryError('no room')")
    crashed, diverged = sweep("optim.lr=0.01,1")
    result = crashed.result()
    assert (result.status, result.verdict) == ("failed", None)
    assert result.error == "It exited with code 1: MemoryError: no room"
    assert "step 49 loss" in crashed.traceback_path.read_text()
    assert diverged.result().verdict.name == "diverged"
    sweep("optim.lr=0.01,1")
    assert [given for given, _ in calls()] == [["--lr=0.01"], ["--lr=1.0"], ["--lr=0.01"]]


def test_a_script_that_resumes_from_its_folder_continues_its_log():
    script(
        "saved = given['out'] + '/checkpoint'\n"
        "if not os.path.exists(saved):\n"
        "    os.symlink(os.getcwd(), saved); train(range(60)); sys.exit(1)\n"
        "train(range(50, 100))"
    )
    for status in ("failed", "finished"):
        (folder,) = sweep("optim.lr=0.01", command=[*COMMAND, "--out={out}"])
        assert folder.result().status == status
    assert [row["step"] for row in folder.read(METRICS)] == [*range(100)]
    assert folder.result().init_loss == 6


def test_a_recorder_in_the_command_gives_its_run_heads_and_a_cause():
    script(
        "import repro, torch\n"
        "layer = torch.nn.MultiheadAttention(8, 2, batch_first=True)\n"
        "with repro.Recorder('elsewhere', norm='mine', lr=lr, size=1234) as run:\n"
        "    for step in range(1, 60):\n"
        "        x = torch.randn(2, 16, 8) * (1 if step < 10 else 100)\n"
        "        with repro.watch(layer) as seen: layer(x, x, x)\n"
        "        run.step(step, loss(step)); run.probe(step, seen)\n"
        "    run.finish(loss(step))"
    )
    (folder,) = sweep("optim.lr=1")
    assert folder.result().cause == "attention_logit_growth"
    assert len(folder.logs().probes) == 59 and folder.header().facts.size == 1234
    assert find_runs(Path("out").absolute()) == [folder] and not Path("elsewhere").exists()


def test_a_hopeless_run_is_stopped_on_request():
    script("train(); time.sleep(600)")
    (folder,) = sweep("optim.lr=1", "train.early_stop=true")
    assert folder.result().verdict.name == "diverged"


@pytest.mark.parametrize("edited", ["train.py", "parts/net.py", "parts/norm.py", "settings.txt"])
def test_an_edit_makes_new_runs(edited, caplog):
    script(f"from parts.net import norm\n{TRAINS}")
    Path("parts").mkdir()
    Path("parts/net.py").write_text("from . import norm\n")
    for name in ("parts/norm.py", "settings.txt"):
        Path(name).touch()
    command = [*COMMAND, "--config=settings.txt"]
    first = sweep(command=command)
    assert sweep(command=command) == first
    Path(edited).write_text(Path(edited).read_text() + "# edited\n")
    assert sweep(command=command) != first
    assert len(calls()) == 2 and "names or imports has changed" in caplog.text


def test_a_named_file_that_changes_during_the_sweep_stops_it():
    with pytest.raises(UserError, match=r"calls changed during the sweep.*under \{out\}"):
        sweep("optim.lr=0.01,0.1", command=[*COMMAND, "--log=calls"])
    assert len(calls()) == 1


def test_a_stored_folder_never_runs_its_command(capsys):
    """Not even if its run claims to be our trainer's, which `cure` trains again."""
    (folder,) = sweep("optim.lr=1")
    (ours,) = LocalRunner().run([tiny_config("out_dir=ours", "optim.lr=30")])
    ours.folder.write_config(ours.folder.config() | {"command": {"argv": [*COMMAND]}})
    shutil.copytree("out", "copy")
    assert [run([name, "copy"]) for name in ("report", "status", "diagnose")] == [0, 0, 0]
    assert [run(["cure", str(each.path)]) for each in (folder, ours.folder)] == [2, 2]
    assert len(calls()) == 1


def test_each_gpu_has_one_trial_at_a_time(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,GPU-a")
    machine = Machine(2, 2**30, False, False, gpus=3, gpu_free={0: 1, 1: 1, 3: 1})
    assert gpu_slots(RunConfig(), machine) == ["4", "5", "GPU-a"]
    assert gpu_slots(RunConfig(workers=4), machine) == ["4", "5", "GPU-a", "4"]
    assert gpu_slots(RunConfig(gpus=2), machine) == ["4,5"]
    assert gpu_slots(RunConfig("cpu"), machine) == [""]
    assert gpu_slots(RunConfig(), replace(machine, gpus=0)) == [None]
    # A second trial on one GPU would find its folder taken.
    script(
        "os.mkdir(gpu := os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(0.2); os.rmdir(gpu)\n"
        + TRAINS
    )
    folders = sweep("optim.lr=range(1,8)", machine=machine)
    assert all(folder.result().is_finished for folder in folders)
    assert {gpu for _, gpu in calls()} == {"4", "5", "GPU-a"}


# A child, and a daemon that leaves its parent and its session and ignores SIGTERM.
HANGS = """\
if lr > 0.01 and not os.path.exists("pids"):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    child, (reader, writer) = subprocess.Popen(sleeper), os.pipe()
    if not os.fork():
        os.setsid()
        import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(writer, str(subprocess.Popen(sleeper).pid).encode()); os._exit(0)
    open("pids", "w").write(f"{os.getpid()} {child.pid} {os.read(reader, 20).decode()}")
    train(range(30)); time.sleep(600)
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_resumes(number):
    script(HANGS + TRAINS)
    command = [*REPRO, "train", "-m", "optim.lr=0.01,0.02", "out_dir=out", "--", *COMMAND]
    process = subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        until(lambda: [r.step for r in read_status(find_runs(Path("out"))).runs] == [99, 28])
        started = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
        started += psutil.Process(process.pid).children(recursive=True)
    finally:
        os.killpg(process.pid, number)
    assert process.wait() == (130 if number == signal.SIGINT else -number)
    until(lambda: not any(map(is_alive, started)))
    assert [run.state for run in read_status(find_runs(Path("out"))).runs] == [
        "finished",
        "stopped",
    ]
    sweep("optim.lr=0.01,0.02")
    assert [given for given, _ in calls()] == [["--lr=0.01"], ["--lr=0.02"], ["--lr=0.02"]]
    assert [result["status"] for result in results("out").values()] == ["finished"] * 2


def test_a_command_dies_with_its_keeper():
    script(
        "open('pid', 'w').write(str(os.getpid())); train()\n"
        "os.kill(os.getppid(), 9); time.sleep(600)"
    )
    (folder,) = sweep("optim.lr=0.01")
    assert folder.result().error.startswith("It was ended by SIGKILL")
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(Path("pid").read_text()))
        until(lambda: not is_alive(process))
