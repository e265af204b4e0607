"""A user's model computes the same alone and in a stack, with its attention logits in fp32."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, tiny_config
from stacks import loss_and_norm
from torch import nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from repro.custom.autocast import CastCalls
from repro.custom.summary import summarise
from repro.sweep.assembly import make_stack

LENGTH = 16
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def weigh(logits, v):
    return logits.masked_fill(FUTURE, -torch.inf).softmax(-1) @ v


def by_matmul(q, k, v):
    return weigh(q @ k.mT * q.shape[-1] ** -0.5, v)


def by_einsum(q, k, v):
    return weigh(torch.einsum("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5, v)


def by_baddbmm(q, k, v):
    mask = torch.zeros(LENGTH, LENGTH).masked_fill(FUTURE, -torch.inf)
    logits = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[-1] ** -0.5)
    return logits.softmax(-1).unflatten(0, q.shape[:2]) @ v


def by_module(q, k, v):
    """What nn.MultiheadAttention calls, with projections that change nothing."""
    (heads, width), (q, k, v) = q.shape[1::2], (x.permute(2, 0, 1, 3).flatten(2) for x in (q, k, v))
    same = torch.eye(heads * width)
    mixed, _ = F.multi_head_attention_forward(
        q, k, v, len(same), heads, same.repeat(3, 1), None, None, None, False, 0.0, same, None,
        attn_mask=FUTURE,
    )  # fmt: skip
    return mixed.unflatten(2, (heads, width)).permute(1, 2, 0, 3)


FORMS = sdpa, by_matmul, by_einsum, by_baddbmm, by_module


@pytest.mark.parametrize("attend", FORMS)
@pytest.mark.parametrize("is_stacked", [False, True])
def test_huge_logits_give_the_attention_of_float64(attend, is_stacked):
    """The keys share a large part, so bf16 logits could not tell them apart."""
    draw = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 1, 2, LENGTH, 4, generator=draw).bfloat16().float()
    q[..., 0] = k[..., 0] = 64

    def error(casts):
        with sdpa_kernel(SDPBackend.MATH), casts, torch.autocast("cpu", torch.bfloat16):
            found = vmap(attend)(q, k, v) if is_stacked else attend(q[0], k[0], v[0])[None]
        return (found - by_matmul(q.double(), k.double(), v.double()))[0].abs().max()

    assert error(CastCalls("cpu", LENGTH)) < 0.02
    if is_stacked:
        assert error(nullcontext()) > 0.5


CALLS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "matmul": lambda x, w: x @ w,
    "addmm": lambda x, w: torch.addmm(w[0], x[0], w),
    "conv1d": lambda x, w: F.conv1d(x.mT, w[:, :3, None].mT, w[0], groups=8),
    "prelu": lambda x, w: F.prelu(x, w[0, :1]),
    "vecdot": lambda x, w: torch.linalg.vecdot(x, w[0]),
    "tensordot": lambda x, w: torch.tensordot(x.float(), w, 1),
    "softmax": lambda x, w: x.softmax(-1),
    "log_softmax": lambda x, w: F.log_softmax(x, -1),
    "logsumexp": lambda x, w: x.logsumexp(-1),
    "layer_norm": lambda x, w: F.layer_norm(x, [8], w[0], w[1]),
    "rms_norm": lambda x, w: F.rms_norm(x, [8], w[0]),
    "group_norm": lambda x, w: F.group_norm(x.mT, 2, w[0], w[1]),
    "normalize": lambda x, w: F.normalize(x, dim=-1),
    "cosine": lambda x, w: F.cosine_similarity(x, w[0], -1),
    "cross_entropy": lambda x, w: F.cross_entropy(x[0], (x[0, :, 0] > 0).long()),
    "mse": lambda x, w: F.mse_loss(x[0, :8], w),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_gives_the_same_dtype_and_values_under_vmap(call):
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, LENGTH, 8, generator=draw).bfloat16()
    w = torch.randn(2, 8, 8, generator=draw)
    with CastCalls("cpu", LENGTH), torch.autocast("cpu", torch.bfloat16):
        alone, stacked = call(x[1], w[1]), vmap(call)(x, w)[1]
    rounding = {"atol": 0.03, "rtol": 0.01} if alone.dtype == torch.bfloat16 else {}
    torch.testing.assert_close(stacked, alone, **rounding)


def test_a_part_that_turns_autocast_off_stays_in_fp32():
    x = torch.randn(2, LENGTH, 8)
    with CastCalls("cpu", LENGTH), torch.autocast("cpu", torch.bfloat16):
        assert (x @ x[0].mT).dtype == torch.bfloat16  # as large as logits, but with a weight
        with torch.autocast("cpu", enabled=False):
            inner = x @ x.mT
    assert torch.equal(inner, x @ x.mT)


class Net(nn.Module):
    """With biases, a norm on the queries, and logits that start in the hundreds."""

    def __init__(self, vocab_size, seq_len, width, depth, heads, form="sdpa", how="plainly"):
        super().__init__()
        self.heads, self.attend, self.how = heads, globals()[form], how
        self.tokens, self.qkv = nn.Embedding(vocab_size, width), nn.Linear(width, 3 * width)
        self.q_norm, self.head = nn.LayerNorm(width // heads), nn.Linear(width, vocab_size)

    def mix(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(self.q_norm(q) + 8, k + 8, v).transpose(1, 2).flatten(2)

    def forward(self, tokens):
        x = self.tokens(tokens)
        if self.how == "checkpointed":
            return self.head(x + checkpoint(self.mix, x, use_reentrant=False))
        with torch.autocast("cpu", torch.bfloat16) if self.how == "autocast" else nullcontext():
            return self.head(x + self.mix(x))


class Softmaxes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "softmax" in str(op):
            self.dtypes.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def first_steps(config, corpus, runs):
    """The loss and the gradient norm of the last run of a stack."""
    stack = make_stack([*[replace(config, seed=1)] * (runs - 1), config], corpus)
    return torch.tensor([loss_and_norm(stack.train_step(), -1) for _ in range(2)])


def net(*overrides):
    return tiny_config("arch=custom", "arch.factory=test_autocast.Net", *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"train.precision=bf16 arch.form={form.__name__}" for form in FORMS),
        "train.precision=fp32",
        "train.precision=fp32 arch.how=autocast",
        "train.precision=bf16 arch.factory=hf_models.build arch.family=llama",
        "train.precision=bf16 arch.factory=hf_models.build arch.family=qwen3",
    ],
)
def test_a_model_trains_alike_alone_and_in_a_stack(corpus, monkeypatch, overrides):
    monkeypatch.syspath_prepend(ROOT / "examples/own_model")
    config = net(*overrides.split())
    assert summarise(config, 256).behaviour.cannot_stack is None
    with Softmaxes() as seen:
        alone, stacked = (first_steps(config, corpus, runs) for runs in (1, 2))
    assert seen.dtypes == {torch.float32}
    torch.testing.assert_close(stacked, alone, atol=0, rtol=1e-3)


@pytest.mark.parametrize("form", ["sdpa", "by_matmul"])
def test_activation_checkpointing_changes_nothing(corpus, form):
    plain, checkpointed = (
        first_steps(net("train.precision=bf16", f"arch.form={form}", f"arch.how={how}"), corpus, 1)
        for how in ("plainly", "checkpointed")
    )
    assert torch.equal(checkpointed, plain)
    assert summarise(net(f"arch.form={form}", "arch.how=checkpointed"), 256).behaviour.cannot_stack


class StacksInFp32(Net):
    def mix(self, x):
        mixed = super().mix(x)
        return mixed / mixed.abs().max().item() if mixed.dtype == torch.bfloat16 else mixed


def test_whether_a_model_stacks_is_tried_in_each_precision():
    factory = "arch.factory=test_autocast.StacksInFp32"
    fp32, bf16 = (summarise(net(factory, f"train.precision={p}"), 256) for p in ("fp32", "bf16"))
    assert fp32.behaviour.cannot_stack is None
    assert "item()" in bf16.behaviour.cannot_stack
