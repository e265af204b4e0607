"""A model that comes trained is swept as it is."""

import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, tiny_config

from repro.cli.main import run
from repro.curves.study import load_study
from repro.store.run_folder import find_runs
from repro.sweep import warm_start
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine

TEXT = "the quick brown fox jumps over the lazy dog\n" * 400


class Bigrams(torch.nn.Module):
    """Knows which byte follows which, as far as `strength` says."""

    def __init__(self, vocab_size, strength):
        super().__init__()
        data, table = np.frombuffer(TEXT.encode(), np.uint8), torch.zeros(vocab_size, vocab_size)
        table[data[:-1].tolist(), data[1:].tolist()] = strength
        self.embedding = torch.nn.Embedding.from_pretrained(table, freeze=False)
        self.blocks = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(vocab_size, 1))])

    def forward(self, tokens):
        logits = self.embedding(tokens)
        return logits + self.blocks[0](logits)


def build(vocab_size, seq_len, width, depth, heads, strength: float = 7.0):
    return Bigrams(vocab_size, strength)


@pytest.fixture
def own(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    data = "data=files", f"data.path={tmp_path}/text.txt", f"out_dir={tmp_path}/sweep"
    return "arch=custom", "arch.factory=test_warm_start.build", *data


def regularisers(*overrides):
    config = make_cells([tiny_config(*overrides)], this_machine())[0].config
    return config.loss.z_loss, config.optim.weight_decay


def test_only_a_trained_model_goes_without_z_loss_and_decay_and_only_by_default(own):
    assert regularisers(*own) == (0, 0)
    assert regularisers(*own, "loss.z_loss=1e-4", "optim=adamw_coupled") == (1e-4, 0.1)
    assert regularisers(*own, "+arch.strength=0") == (1e-4, 1e-4)


@pytest.mark.slow
def test_harmless_lrs_are_stable_and_the_sweep_has_an_edge(own, tmp_path):
    assert run(["train", "-m", *TINY, *own, "optim.lr=1e-7,1e-4,3e-2,30", "run.workers=1"]) == 0
    (panel,) = load_study([tmp_path / "sweep"]).panels
    (curve,) = panel.curves
    assert [r.verdict.name for r in curve.runs[:3]] == ["stable"] * 3
    assert curve.margin < 0.2 and curve.best_lr == 3e-2 <= curve.edge.lr < 30
    assert "width" not in panel.title


@pytest.mark.slow
def test_a_sweep_of_an_earlier_release_keeps_them(own, tmp_path):
    assert run(["train", *TINY, *own, "loss.z_loss=1e-4", "optim.weight_decay=1e-4"]) == 0
    assert regularisers(*own) == (0, 0)
    (folder,) = find_runs(tmp_path / "sweep")
    older = {key: value for key, value in folder.config().items() if key != "command"}
    (folder.path / "config.yaml").write_text(yaml.safe_dump(older))
    warm_start._factories_of_older_runs.cache_clear()
    assert regularisers(*own) == (1e-4, 1e-4)
    assert run(["train", *TINY, *own]) == 0
    warm_start._factories_of_older_runs.cache_clear()
    assert regularisers(*own) == (1e-4, 1e-4)
