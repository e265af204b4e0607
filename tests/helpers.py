import json
import subprocess
import sys
from functools import cache
from pathlib import Path

from repro.config.compose import compose, make_loader, to_config
from repro.store.records import Facts, Header, Result
from repro.store.run_folder import METRICS, RunFolder

ROOT = Path(__file__).parents[1]
NORMS = sorted(path.stem for path in (ROOT / "configs/norm").glob("*.yaml"))
TINY = (
    "model.width=16", "train.steps=12", "train.batch_size=4", "train.seq_len=16",
    "train.eval_tokens=128", "train.precision=fp32", "run.compile=false", "run.device=cpu",
)  # fmt: skip
REPRO = [sys.executable, "-m", "repro"]


@cache
def tiny_config(*overrides):
    return to_config(compose(make_loader(), [*TINY, *overrides]))


def run_repro(*arguments, cwd=None, env=None, code=0):
    """The real command, in a process of its own."""
    command = [*REPRO, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def read_strict_json(path):
    def refuse(constant):
        raise AssertionError(f"{path} holds a bare {constant}")

    return json.loads(Path(path).read_text(), parse_constant=refuse)


def results(out_dir):
    paths = sorted(Path(out_dir).glob("runs/*/result.json"))
    return {path.parent.name: read_strict_json(path) for path in paths}


def write_run(root, norm, lr, final_loss, seed=0, status="finished", size=98304, **settings):
    """A run folder with a calm, made-up loss curve."""
    folder = RunFolder(Path(root, "runs", f"{len(list(Path(root).glob('runs/*'))):04d}"))
    settings = {"norm.name": norm, "optim.lr": lr, "seed": seed, "model.width": size, **settings}
    folder.path.mkdir(parents=True)
    folder.write_config({})
    folder.write_header(Header("recorder", settings, Facts(size), init_loss=6.0))
    folder.append(METRICS, [{"step": step, "loss": 6 - step / 10} for step in range(1, 21)])
    if status != "unfinished":
        folder.write_result(Result(status=status, final_loss=final_loss, steps_done=20))
    return folder
