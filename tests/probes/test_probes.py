import math

import pytest
import reference
import torch
from helpers import tiny_config
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from repro.data.batches import validation_windows
from repro.probes.activations import measure_residual
from repro.probes.attention import MAX_LOGITS_AT_ONCE, causal_bias, measure_attention
from repro.probes.weights import measure_qk_weights
from repro.sweep.assembly import make_stack


def measure(q, k, **options):
    return measure_attention(q, k, 1.0, causal_bias(k.shape[2], q.device), **options)[0]


@pytest.mark.parametrize("length", [2, 7, 64])
def test_uniform_attention_has_entropy_log_factorial_over_length(length):
    stats = measure(torch.zeros(2, 3, length, 4), torch.ones(2, 3, length, 4))
    expected = [math.lgamma(length + 1) / length] * 3
    assert stats["entropy"].tolist() == pytest.approx(expected, rel=1e-5)
    assert stats["uniform_entropy"].tolist() == pytest.approx(expected, rel=1e-5)
    assert stats["max_logit"].tolist() == stats["saturated"].tolist() == [0, 0, 0]
    assert stats["k_norm"].tolist() == [2, 2, 2]


def test_one_hot_attention_has_no_entropy_and_the_cap_is_reported_apart():
    one_hot = torch.eye(8)[None, None]
    stats = measure(1000 * one_hot, 3 * one_hot, cap=50)
    expected = {"max_logit": 3000, "max_logit_capped": 50, "entropy": 0, "saturated": 1}
    expected |= {"q_norm": 1000, "k_norm": 3, "qk_cosine": 1}
    assert {name: stats[name].item() for name in expected} == pytest.approx(expected, abs=1e-6)


def test_the_max_logit_ignores_the_future():
    q, k = torch.tensor([[[[9.0], [1.0]]]]), torch.tensor([[[[-1.0], [5.0]]]])
    assert measure(q, k)["max_logit"].item() == 5


def test_a_broken_head_reads_as_nan_not_as_collapsed():
    q = torch.ones(1, 2, 4, 2)
    q[0, 0, 2] = math.nan
    stats = measure(q, torch.ones(1, 2, 4, 2))
    for name in ("max_logit", "entropy", "saturated"):
        assert stats[name].isnan().tolist() == [True, False]


@given(st.integers(2, 20), st.integers(1, 400), st.floats(0.01, 30), st.integers(0, 99))
def test_any_chunking_matches_float64(length, budget, size, seed):
    q, k = size * torch.randn(2, 2, 2, length, 4, generator=torch.Generator().manual_seed(seed))
    with torch.autocast("cpu", torch.bfloat16):
        stats = measure(q, k, max_logits=budget)
    logits = q.double() @ k.double().mT + torch.full((length, length), -math.inf).triu(1)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean((0, 2))
    torch.testing.assert_close(stats["entropy"].double(), entropy, atol=1e-4, rtol=0)
    torch.testing.assert_close(stats["max_logit"], logits.amax((0, 2, 3)).float())


def test_no_tensor_outgrows_the_budget_at_length_4096():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    with Largest() as largest:
        stats = measure(torch.zeros(1, 1, 4096, 2), torch.zeros(1, 1, 4096, 2))
    assert largest.size <= MAX_LOGITS_AT_ONCE < 4096**2
    assert stats["entropy"].item() == pytest.approx(math.lgamma(4097) / 4096, rel=1e-5)


@pytest.mark.parametrize("norm", ["softcap", "l2"])
def test_model_probes_match_the_reference(corpus, norm):
    config = tiny_config(f"norm={norm}", "optim.lr=0.1")
    stack = make_stack([config], corpus)
    for _ in range(5):
        stack.train_step()
    probe = stack.probe()[0]
    weights = {name: weight[0].double() for name, weight in stack.weights().items()}
    windows = torch.from_numpy(validation_windows(corpus.val, 4, 16))
    outputs, largest = zip(
        *(reference.logits(weights, w[:-1], config) for w in windows), strict=True
    )
    logits = torch.cat(outputs)
    expected = {
        "max_logit": torch.tensor(largest).amax(0),
        "log_z": logits.logsumexp(1).mean(),
        "log_z_rms": logits.logsumexp(1).norm() / 8,
        "output_logit_mean": logits.mean(),
        "output_logit_max": logits.max(),
        "mean_embedding_norm": weights["head.weight"].mean(0).norm(),
    }
    for name, value in expected.items():
        torch.testing.assert_close(torch.tensor(probe[name]), value.float(), rtol=1e-4, atol=0)
    second_head = weights["blocks.1.attention.k.weight"][8:]
    assert probe["wk_norm"][1][1] == pytest.approx(second_head.norm().item(), rel=1e-5)


@given(st.integers(0, 10**6), st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([0.0, 0.01, 3.0]))
def test_the_top_singular_value_and_stable_rank_match_a_float64_svd(seed, size, spike):
    wq, wk = torch.randn(2, 3, 16, 40, generator=torch.Generator().manual_seed(seed))
    wq, wk = size * (wq + spike * wq[:, :1]), size * (wk + spike * wk[:, :1])
    values = torch.linalg.svdvals(wq.double().mT @ wk.double())
    stats = measure_qk_weights(wq, wk)
    rank = values.square().sum(1) / values[:, 0] ** 2
    torch.testing.assert_close(stats["qk_top_singular"].double(), values[:, 0], rtol=1e-3, atol=0)
    torch.testing.assert_close(stats["qk_stable_rank"].double(), rank, rtol=2e-3, atol=0)


@pytest.mark.parametrize("padding", [0, 3])
def test_attention_on_the_first_token_skips_padding_and_the_query_with_no_choice(padding):
    def bias(rows):
        hidden = torch.where(torch.arange(padding + 4) < padding, -math.inf, 0.0)
        return causal_bias(padding + 4, "cpu")(rows) + hidden

    q = torch.zeros(2, 1, padding + 4, 2)
    stats, _ = measure_attention(q, q, 1.0, bias, max_logits=1)
    assert stats["first_token"].item() == pytest.approx((1 / 2 + 1 / 3 + 1 / 4) / 3)


def test_residual_outliers_have_their_closed_forms():
    even, lone = torch.full((2, 5, 16), -3.0), torch.zeros(2, 5, 16)
    lone[..., 7] = 1e12
    assert [x.item() for x in measure_residual(even).values()] == pytest.approx([3, 3, 1])
    assert [x.item() for x in measure_residual(lone).values()] == pytest.approx([2.5e11, 1e12, 16])


def test_a_wide_stack_is_probed_with_no_more_operations_than_a_narrow_one(corpus):
    class Count(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.names = []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.names.append(str(func))
            return func(*args, **(kwargs or {}))

    def operations(width):
        stack = make_stack(
            [tiny_config("norm=layernorm", f"seed={s}") for s in range(width)], corpus
        )
        stack.train_step()
        with Count() as count:
            records = stack.probe()
        return count.names, records[1]

    (narrow, first), (wide, second) = operations(2), operations(5)
    assert narrow == wide
    assert "aten._local_scalar_dense.default" not in wide
    alone = make_stack([tiny_config("norm=layernorm", "seed=1")], corpus)
    alone.train_step()
    for name, value in alone.probe()[0].items():
        torch.testing.assert_close([first[name], second[name]], [value] * 2, rtol=1e-4, atol=1e-6)
