"""Jumps in a user's loop, each with one known fault."""

import argparse
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import repro
from repro.store.run_folder import METRICS

TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.half().square().float().mean(-1, keepdim=True) + 1e-5)


class Bigram(nn.Module):
    """Holds every kind of state that a forward pass can change."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(256, 16), Norm(), nn.Linear(16, 256)
        self.register_buffer("passes", torch.zeros(()))
        self.calls, self.size = 0, 1.0

    def forward(self, tokens):
        self.calls += 1
        self.passes += 1
        noise = random.random() + np.random.rand() + self.calls + self.passes
        x = F.dropout(self.table(tokens) + 1e-4 * noise, 0.05)
        return self.head(self.norm(x * self.size))

    def loss(self, batch):
        return F.cross_entropy(self(batch[:, :-1]).mT, batch[:, 1:])


def train(out_dir, fault, examines=True, wrap=lambda model: model.loss, records=True):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model, batch = Bigram(), torch.empty(16, 33, dtype=torch.long)
    optimizer = torch.optim.Adam(model.parameters(), 3e-2, (0.9, 0.999))
    loss_fn, options = wrap(model), {"norm": fault, "lr": 3e-2, "overwrite": True}
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        repro.Recorder(out_dir, **options, loss_fn=loss_fn if examines else None) as run,
    ):
        for step in range(1, 181):
            batch.copy_(TEXT[torch.randint(len(TEXT) - 33, (16, 1)) + torch.arange(33)])
            if fault == "data" and 120 <= step < 126:
                batch.random_(256)
            if fault == "overflow" and step == 120:
                model.size = 1e3
            if fault == "lr" and step == 120:
                optimizer.param_groups[0]["lr"] = 3.0
            for state in optimizer.state.values() if (fault, step) == ("state", 120) else ():
                state["exp_avg_sq"].zero_()
            if fault != "no zero_grad":
                optimizer.zero_grad()
            (loss := loss_fn(batch)).backward()
            optimizer.step()
            if records or step == 1:
                run.step(step, loss, optimizer, batch=batch if examines else None)
        run.finish(loss)
    run.warned = [str(warning.message) for warning in warned]
    return model, run


@pytest.mark.parametrize(
    ("fault", "cause", "unexamined", "words"),
    [
        ("data", "bad_batch", "unknown", "steps 120 to 12"),
        ("overflow", "numerics", "unknown", "square in norm (float16) overflowed"),
        ("state", "optimizer_spike", "optimizer_spike", ""),
        ("lr", "lr_jump", "lr_jump", "from 0.03 to 3"),
    ],
)
def test_a_jump_gets_its_cause_and_training_keeps_every_bit(
    tmp_path, fault, cause, unexamined, words
):
    (model, run), (plain, other) = (train(tmp_path, fault, examines) for examines in (True, False))
    assert (run.result["cause"], run.alerts[0].cause) == (cause, cause)
    assert words in run.result["evidence"][0]["detail"]
    assert other.result["cause"] == unexamined
    assert model.calls == plain.calls
    torch.testing.assert_close(
        model.state_dict(), plain.state_dict(), rtol=0, atol=0, equal_nan=True
    )


def test_a_run_without_a_jump_is_never_examined(tmp_path):
    passes = []
    _, run = train(tmp_path, "", wrap=lambda model: lambda b: passes.append(1) or model.loss(b))
    assert (len(passes), run.result["verdict"], run.warned) == (180, "stable", [])


def test_a_loss_fn_that_fails_costs_only_the_examination(tmp_path):
    def wrap(model):
        return lambda batch: model.loss(batch) if torch.is_grad_enabled() else 1 / 0

    _, run = train(tmp_path, "data", wrap=wrap)
    assert run.result["cause"] == "unknown"
    assert len(run.folder.read(METRICS)) == 180
    assert any("could not examine a jump" in message for message in run.warned)


def test_a_loop_that_never_zeroes_its_gradients_is_told_so(tmp_path):
    _, run = train(tmp_path, "no zero_grad")
    assert run.result["cause"] == "unknown"
    assert "zero_grad" in run.result["evidence"][0]["cure"]


@pytest.mark.parametrize(
    ("dtype", "lr", "eps", "signal"),
    [
        (torch.float16, 1e-2, 1e-8, "eps_in_dtype"),
        (torch.bfloat16, 1e-4, 1e-8, "lost_updates"),
        (torch.float16, 1e-1, 1e-4, None),
        (torch.float32, 1e-4, 1e-8, None),
    ],
)
def test_16_bit_weights_are_blamed_only_if_they_lose_eps_or_updates(
    tmp_path, dtype, lr, eps, signal
):
    torch.manual_seed(0)
    weight = torch.randn(64, dtype=dtype, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr, eps=eps)
    with warnings.catch_warnings(action="ignore"), repro.Recorder(tmp_path, norm="", lr=lr) as run:
        for step in range(1, 121):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
            run.step(step, 5 - step / 100, optimizer)
        found = [(item["cause"], item["signal"]) for item in run.finish(3.8)["evidence"]]
    assert found == ([("numerics", signal)] if signal else [])


def on_a_rank(folder, rank):
    """Only rank 0 records, and its loss_fn is the one that trains."""
    from torch.distributed.fsdp import fully_shard

    dist = torch.distributed
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=2
    )

    def through(wrapped, reduces=False):
        def loss(batch):
            if reduces:
                dist.all_reduce(torch.ones(1))
            return F.cross_entropy(wrapped(batch[:, :-1]).mT, batch[:, 1:])

        return loss

    for wrap in (
        lambda model: through(nn.parallel.DistributedDataParallel(model)),
        lambda model: through(model, reduces=True),
        lambda model: through(fully_shard(model)),
    ):
        print(train(f"{folder}/{rank}", "data", wrap=wrap, records=rank == 0)[1].result["cause"])
    dist.destroy_process_group()


@pytest.mark.slow
def test_an_examination_on_one_rank_never_waits_for_another(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [
        subprocess.Popen([sys.executable, __file__, tmp_path, str(rank)], stdout=subprocess.PIPE)
        for rank in (0, 1)
    ]
    try:
        printed = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert printed[0].split() == [b"bad_batch", b"unknown", b"unknown"]


if __name__ == "__main__":
    on_a_rank(sys.argv[1], int(sys.argv[2]))
