"""The Triton kernels: run in Triton's interpreter against float64, and compiled for real GPUs."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from repro.gpu.fused_attention import attend, fused
from repro.gpu.kernel_check import find_fault
from repro.model.variants import QKClip, Shape, Variant

pytest.importorskip("triton")
# The interpreter computes with NumPy, which warns of the overflows that a kernel then masks.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def draw(spread, heads=2, kv_heads=2, length=70, head_dim=32, seed=0):
    """q, k, v and the output's gradient, with logits of about `spread`."""
    generator = torch.Generator().manual_seed(seed)
    return [
        gain * torch.randn(1, count, length, head_dim, generator=generator)
        for gain, count in (
            (spread**0.5, heads),
            (spread**0.5, kv_heads),
            (1, kv_heads),
            (1, heads),
        )
    ]


def in_float64(q, k, v, out_grad, cap=None):
    leaves = q, k, v = [x.double().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = torch.einsum("bhtd,bhsd->bhts", q, k) / math.sqrt(q.shape[-1])
    future = torch.ones_like(logits, dtype=torch.bool).triu(1)
    scores = logits if cap is None else cap * torch.tanh(logits / cap)
    weights = scores.masked_fill(future, -math.inf).softmax(-1)
    out = weights @ v
    rows = logits.masked_fill(future, -math.inf).amax(-1), torch.special.entr(weights).sum(-1)
    grads = torch.autograd.grad(out, leaves, out_grad.double())
    return [x.detach() for x in (out, *rows, weights.amax(-1), *grads)]


def in_triton(q, k, v, out_grad, cap=None):
    leaves, seen = [x.clone().requires_grad_() for x in (q, k, v)], []
    out, _ = fused(*leaves, Variant(Shape(q.shape[1], q.shape[3], q.shape[2]), cap), seen)
    return [out.detach(), *seen[0], *torch.autograd.grad(out, leaves, out_grad)]


def assert_matches(inputs, cap, tolerance, floor=1e-5):
    names = "output", "max logit", "entropy", "top weight", "q grad", "k grad", "v grad"
    pairs = zip(names, in_triton(*inputs, cap), in_float64(*inputs, cap), strict=True)
    for name, actual, expected in pairs:
        # A saturated softmax has no entropy, and gives q and k no gradient.
        assert (actual - expected).norm() <= tolerance * expected.norm() + floor, name


@pytest.mark.parametrize("cap", [None, 50.0])
@pytest.mark.parametrize("spread", [1, 1e2, 1e4, 1e5, 1e6, 1e7, 1e8, 1e10, 1e13])
def test_outputs_signals_and_gradients_match_float64_at_any_logit(spread, cap):
    """On a grid of integers times a power of 2, fp32 holds each q @ k exactly."""
    q, k, *rest = draw(1)
    unit = 2.0 ** round(math.log2(spread) / 2) / 64
    assert_matches([(64 * q).round() * unit, (64 * k).round() * unit, *rest], cap, 2e-5)


@pytest.mark.parametrize("spread", [1e7, 1e10, 1e13])
def test_the_backward_pass_rebuilds_the_weights_from_products_that_were_rounded(spread):
    assert_matches(draw(spread, length=130), None, 2e-6)


@settings(max_examples=12)
@given(
    st.sampled_from([(1, 1), (2, 1), (3, 3), (4, 2)]),
    st.sampled_from([2, 17, 63, 64, 65, 129]),
    st.sampled_from([2, 16, 24, 64, 128]),
    st.sampled_from([None, 0.5, 50.0, 1e5]),
)
def test_any_length_head_size_grouping_and_cap(heads, length, head_dim, cap):
    assert_matches(draw(3, *heads, length, head_dim), cap, 1e-5)


def test_any_layout_gives_the_same_result_and_a_wrong_shape_is_refused():
    q, k, v, out_grad = draw(3, length=20, head_dim=16)
    side_by_side = torch.cat([x.transpose(1, 2) for x in (q, v)], -1).transpose(1, 2)
    strided = side_by_side[..., :16], k.mT.contiguous().mT, side_by_side[..., 16:]
    assert torch.equal(attend(*strided, 0.25, None)[0], attend(q, k, v, 0.25, None)[0])
    with pytest.raises(ValueError, match="do not fit together"):
        attend(q, k, out_grad[..., :8], 0.25, None)


@pytest.mark.parametrize("cap", [None, 50.0])
@pytest.mark.parametrize("where", range(3), ids=list("qkv"))
def test_a_nan_comes_out_as_nan_and_stays_in_its_head(where, cap):
    inputs = draw(1)
    clean = in_triton(*inputs, cap)
    inputs[where][0, 1, 66, 0] = math.nan
    out, max_logit, entropy, _, *grads = spoiled = in_triton(*inputs, cap)
    assert out[0, 1, 66].isnan().any()
    assert max_logit[0, 1, 66].isnan() == entropy[0, 1, 66].isnan() == (where < 2)
    assert grads[0][0, 1].isnan().any()
    assert all(torch.equal(a[0, 0], b[0, 0]) for a, b in zip(spoiled, clean, strict=True))


def test_qk_clip_gets_each_heads_largest_logit():
    q, k, v, _ = inputs = draw(100)
    _, max_logit = fused(q, k, v, QKClip(Shape(2, 32, 70), tau=10))
    torch.testing.assert_close(max_logit, in_float64(*inputs)[1].amax((0, 2)).float())


@pytest.fixture
def true_bf16(monkeypatch):
    """The interpreter multiplies bf16's bits as integers, and truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def as_torch(handle):
        tensor = torch.tensor(handle.data)
        return tensor.view(torch.bfloat16).float() if handle.dtype.scalar.is_bf16() else tensor

    def dot(self, a, b, total, *_):
        return TensorHandle((as_torch(a) @ as_torch(b)).numpy() + total.data, tl.float32)

    def narrow(self, source, dtype):
        return TensorHandle(as_torch(source).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_trunc", narrow)


@pytest.mark.parametrize("spread", [1, 1e2, 1e3, 1e13])
def test_bf16_gradients_hold_where_keys_and_values_share_a_large_part(true_bf16, spread):
    """As in a collapsed run. Centring through the output would be off many times over."""
    q, k, v, out_grad = draw(spread)
    inputs = [x.bfloat16() for x in (q, k + 2 * k[:, :, :1], v + 30 * v[:, :, :1], out_grad)]
    # The floor is what fp32 loses of a weight near 1, times these large keys and values.
    assert_matches(inputs, None, 1.5e-2, floor=1e-2)


@pytest.mark.parametrize("cap", [None, 50.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_passes_the_check_before_training(true_bf16, dtype, cap):
    variant = Variant(Shape(2, 32, 70, kv_heads=1), cap)
    assert find_fault(fused, variant, dtype, torch.device("cpu")) is None


# The most shared memory that one block may ask for, from NVIDIA's programming guide.
@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 163), (89, 99), (90, 227)])
def test_the_kernels_compile_for_tensor_cores_within_shared_memory(tmp_path, capability, kilobytes):
    cases = [f"{capability}:{head_dim}:{cap}" for head_dim, cap in ((64, 0), (128, 50))]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, ROOT / "tests/compile_attention.py", *cases]
    compiled = json.loads(subprocess.check_output(command, env=env | {"PYTHONPATH": str(ROOT)}))
    for case in cases:
        assert len(compiled[case]) == 3
        for kernel in compiled[case]:
            assert 0 < kernel["shared"] <= kilobytes * 1024, kernel
            assert kernel["spilled"] <= 256, kernel
        # The same instructions in all three, so that they round q @ k alike.
        (products,) = {tuple(kernel["products"]) for kernel in compiled[case]}
        assert products
