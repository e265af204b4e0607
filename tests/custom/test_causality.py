"""A model that sees later tokens is refused, and one that does not is left alone."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, results, tiny_config
from torch import nn

import repro
from repro.cli.main import run
from repro.curves.study import load_study
from repro.custom import dry_run
from repro.custom.causality import check_causal, sees_later_tokens
from repro.errors import UserError
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine


def attend(x, **mask):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, **mask)[:, 0]


def by_fft(net, x):
    spectrum = torch.fft.rfft(x, 32, 1) * torch.fft.rfft(net.inner.weight, 32, 0)
    return torch.fft.irfft(spectrum, 32, 1)[:, :16]


def by_experts(net, x):
    out, chosen = torch.zeros_like(x), x[..., 0] > 0
    for expert, rows in ((net.inner, chosen), (net.other, ~chosen)):
        out[rows] = net.drop(expert(x[rows]))
    return out


LEAKS = {
    "unmasked": lambda net, x: attend(x),
    "next_token": lambda net, x: x.roll(-1, 1).detach(),
    "chunks": lambda net, x: attend(x.reshape(-1, 2, 16)).view_as(x),
    "batch_norm": lambda net, x: net.batch_norm(x.mT).mT,
    "in_training": lambda net, x: net.drop(attend(x, is_causal=not net.training, dropout_p=0.1)),
    "in_validation": lambda net, x: attend(x, is_causal=net.training),
}
CAUSAL = {
    "masked": lambda net, x: attend(x, is_causal=True, dropout_p=0.5),
    "fft": by_fft,
    "experts": by_experts,
}


def behind_a_gate(net, x):
    """Opens only when training has moved a weight far."""
    return attend(x) * F.relu(net.inner.bias.abs().max() - 2) + net.inner(x)


class Net(nn.Module):
    """Its one branch starts at zero."""

    def __init__(self, vocab_size, seq_len, width, depth, heads, mix: str):
        super().__init__()
        self.mix = {**LEAKS, **CAUSAL, "gated": behind_a_gate}[mix]
        self.tokens, self.drop = nn.Embedding(vocab_size, width), nn.Dropout(0.5)
        self.batch_norm = nn.BatchNorm1d(width)
        self.inner, self.other, self.out = (nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, vocab_size)
        nn.init.zeros_(self.out.weight)

    def forward(self, tokens):
        x = self.tokens(tokens)
        return self.head(F.layer_norm(x + self.out(self.mix(self, x)), x.shape[-1:]))


class Pooling(repro.Block):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.alpha = nn.Parameter(torch.zeros(1))

    def forward(self, x, rope, kernel):
        return super().forward(x + self.alpha * x.mean(1, keepdim=True), rope, kernel)


class CenteredKeys(repro.Variant):
    def forward(self, q, k):
        return q, k / k.std(1, keepdim=True)


def custom(mix):
    return "arch=custom", "arch.factory=test_causality.Net", f"arch.mix={mix}"


@pytest.mark.parametrize(
    "overrides",
    [
        *map(custom, LEAKS),
        ["arch.block=test_causality.Pooling"],
        ["norm._target_=test_causality.CenteredKeys"],
    ],
    ids=lambda overrides: overrides[-1],
)
def test_a_leak_is_refused_before_training(overrides):
    with pytest.raises(UserError, match=r"test_causality\.\w+ depend on later tokens"):
        make_cells([tiny_config(*overrides)], this_machine())


@pytest.mark.parametrize("mix", CAUSAL)
def test_neither_dropout_nor_rounding_passes_for_a_leak(mix):
    config = tiny_config(*custom(mix))
    check_causal(config, 256)
    model, tokens = dry_run.sample_model(config, 256), dry_run.sample_tokens(config, 256)
    for size in (1, 1e2, 1e4):  # as a run that blows up
        weights = dry_run.weights_of(model)
        weights |= {name: size * step for name, step in dry_run.random_steps(model).items()}
        assert not sees_later_tokens(model, weights, tokens, 256)


@pytest.mark.slow
def test_a_leak_that_training_opens_leaves_no_loss_or_verdict(tmp_path, capsys):
    sweep = ["train", "-m", *TINY, *custom("gated"), "optim.lr=1e-3,2", "run.workers=1"]
    assert run([*sweep, f"out_dir={tmp_path}"]) == 1
    assert "depend on later tokens" in capsys.readouterr().err
    closed, opened = results(tmp_path).values()
    assert (closed["status"], opened["status"]) == ("finished", "failed")
    assert (opened["final_loss"], opened["verdict"], opened["steps_done"]) == (None, None, 0)
    (refused,) = (judged for judged in load_study([tmp_path]).runs if judged.lr == 2)
    assert (refused.verdict, refused.final_loss, refused.logs.metrics) == (None, None, [])
    assert not list(refused.folder.path.glob("*.npz"))
