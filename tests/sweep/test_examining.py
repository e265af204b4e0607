"""Jumps in our own trainer."""

import numpy as np
import pytest
from helpers import TINY, results

from repro.cli import main as cli
from repro.curves.study import load_study
from repro.data.batches import training_batch
from repro.store.run_folder import METRICS, find_runs
from repro.sweep import stack_training
from repro.sweep.examining import Examined

pytestmark = pytest.mark.slow

RUN = *TINY, "run.workers=1", "train.batch_size=16", "train.steps=140", "norm=layernorm"


def test_bad_batches_are_named_with_their_text_and_training_keeps_every_bit(
    tmp_path, corpus, monkeypatch
):
    tokens = np.array(corpus.train[:60_000])
    for step in range(103, 107):
        tokens[training_batch(np.arange(len(tokens)), 0, step, 16, 16)[:, 1:-1]] = [*b"~$^" * 5]
    np.save(tmp_path / "train.npy", tokens)
    np.save(tmp_path / "val.npy", corpus.val[:2000])
    data = "data=files", f"data.path={tmp_path}/train.npy", f"data.val_path={tmp_path}/val.npy"

    def train(name):
        assert cli.run(["train", *RUN, *data, "optim.lr=3e-2", f"out_dir={tmp_path / name}"]) == 0
        return find_runs(tmp_path / name)[0]

    examined = train("examined")
    (evidence,) = examined.result().evidence
    assert (examined.result().cause, evidence.step) == ("bad_batch", 103)
    assert "steps 103 to 106" in str(evidence)
    assert "126 36 94 126 36 94" in str(evidence) or "~$^~$^" in str(evidence)

    def as_on_a_gpu(stack, logs):
        late = Examined(stack, logs)
        late.looks_each_step = False
        return late

    monkeypatch.setattr(stack_training, "Examined", as_on_a_gpu)
    assert train("late").result().cause == "bad_batch"

    monkeypatch.setattr(stack_training, "Examined", lambda stack, logs: stack)
    plain, rows = train("plain"), examined.read(METRICS)
    assert [{k: v for k, v in row.items() if k != "exam"} for row in rows] == plain.read(METRICS)
    assert plain.result().cause == "unknown"


def test_fp16_overflows_in_a_named_module_and_competes_in_one_panel(tmp_path):
    grid = "train.precision=fp32,fp16", "optim.lr=1e-2,1", f"out_dir={tmp_path}"
    assert cli.run(["train", "-m", *(x for x in RUN if "precision" not in x), *grid]) == 0
    failed = {r["cause"]: r for r in results(tmp_path).values() if r["lr"] == 1}
    assert set(failed) == {"residual_growth", "numerics"}
    (blamed,) = (item for item in failed["numerics"]["evidence"] if not item["doubt"])
    assert " in blocks." in blamed["detail"]
    assert "(float16) overflowed" in blamed["detail"]
    assert blamed["cure"] == "train.precision=fp32"
    assert [len(panel.curves) for panel in load_study([tmp_path]).panels] == [2]
