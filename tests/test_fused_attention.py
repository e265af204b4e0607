"""No fused kernel can change a result: not through vmap, a crash or a NaN."""

import math

import pytest
import torch
from helpers import tiny_config
from test_stack import run, with_lr
from torch.nn.attention import SDPBackend

from repro.model import folded, kernels
from repro.model.variants import Shape, Variant
from repro.training import program, stack
from repro.training.kernel_check import find_fault
from repro.training.loop import train
from repro.training.stack import Stack

CPU = torch.device("cpu")


@pytest.fixture
def use_kernel(monkeypatch):
    """Puts a stand-in where the fused kernel would be."""

    def use(kernel, checked=True):
        def choose(*arguments):
            return kernels.written_out if arguments[-1] == "written_out" else kernel

        stack._program_slot.cache_clear()
        monkeypatch.setattr(program, "choose_kernel", choose)
        if not checked:
            monkeypatch.setattr(program, "find_fault", lambda *_: None)

    yield use
    stack._program_slot.cache_clear()


def nan_above(limit):
    """Right going forward. Its gradient is NaN once a logit passes the limit."""

    def stand_in(q, k, v, variant):
        output, _ = kernels.written_out(q, k, v, variant)
        fine = (q @ k.mT).detach().abs().amax() * variant.scale < limit
        zero = (output - output.detach()).square().sum() + fine.float()
        return output + (zero.sqrt() - zero.sqrt().detach()) * 0, None

    return stand_in


def crashes_after(calls):
    count = iter(range(calls))

    def stand_in(q, k, v, variant):
        if next(count, None) is None:
            raise RuntimeError("no kernel image is available")
        return kernels.written_out(q, k, v, variant)

    return stand_in


def forgets_the_mask(q, k, v, variant):
    return (q @ k.mT * variant.scale).softmax(-1) @ v, None


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stack_reaches_one_named_backend_folded_and_needing_gradients(
    corpus, monkeypatch, use_kernel, compiled
):
    """CUDA's backends save their logsumexp if, and only if, an input requires a gradient."""
    calls, real = [], torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, **options):
        allowed = torch.nn.attention._cur_sdpa_kernel_backends()
        calls.append((torch._C._functorch.is_batchedtensor(q), len(q), q.requires_grad, allowed))
        return real(q, k, v, **options)

    use_kernel(kernels.fused, checked=False)
    runs = Stack([tiny_config("run.attention=fused", "model.depth=1")] * 3, corpus)
    monkeypatch.setattr(folded.F, "scaled_dot_product_attention", spy)
    if compiled:
        torch.compiler.reset()
        losses = torch.compile(runs.program.losses, fullgraph=True, backend="aot_eager")
        monkeypatch.setattr(runs.program, "losses", losses)
    assert runs.train_step().isfinite().all()
    assert calls
    assert all(call == (False, 12, True, [SDPBackend.FLASH_ATTENTION]) for call in calls)


def test_cuda_backends_are_named_by_dtype_and_short_sequences_are_written_out():
    cuda = torch.device("cuda")
    assert kernels.kernel_name(kernels.fused, torch.bfloat16, cuda) == "flash_attention"
    assert kernels.kernel_name(kernels.fused, torch.float32, cuda) == "efficient_attention"
    assert kernels.choose_kernel(Variant(Shape(2, 64, 64)), 7, True, cuda) is kernels.written_out


def test_a_folded_stack_trains_as_a_written_out_one(corpus, use_kernel):
    def rows(attention):
        config = tiny_config(f"run.attention={attention}")
        logs = run([config, with_lr(config, 0.02)], corpus)
        return [[row[key] for row in log.rows] for log in logs for key in ("loss", "grad_norm")]

    expected = rows("written_out")
    use_kernel(kernels.fused, checked=False)
    torch.testing.assert_close(rows("fused"), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (nan_above(math.inf), None),
        (nan_above(1e5), "gave gradients that were not finite at logits of 1e+07"),
        (forgets_the_mask, "gave outputs that were off by"),
        (crashes_after(0), "raised RuntimeError: no kernel image"),
    ],
)
def test_the_check_finds_a_kernels_fault_and_passes_a_sound_one(kernel, fault, stacked):
    found = find_fault(kernel, Variant(Shape(2, 8, 16)), torch.float32, CPU, stacked)
    assert found is None if fault is None else found.startswith(fault)


@pytest.mark.parametrize(
    ("kernel", "checked", "when"),
    [
        (nan_above(1e5), True, "at logits of 1e+07"),
        (nan_above(300), False, "not finite by step"),
        (crashes_after(0), False, "by step 0"),
        (crashes_after(31), False, "by step 14"),
        (crashes_after(65), False, "by step 30"),
    ],
)
def test_a_kernel_that_crashes_or_gives_nan_changes_nothing(
    corpus, use_kernel, kernel, checked, when
):
    config = tiny_config("train.steps=30", "probe.every=10")
    configs = [config, with_lr(config, 1.0)]
    expected = run(configs, corpus)
    use_kernel(kernel, checked)
    runs, logs = Stack(configs, corpus), [type(log)() for log in expected]
    train(runs, logs, lambda: False)
    for log, wanted in zip(logs, expected, strict=True):
        assert (log.rows, log.probes) == (wanted.rows, wanted.probes)
        assert log.final_loss == wanted.final_loss
    (note,) = runs.execution["fallbacks"]
    assert when in note
    assert runs.execution["attention"] == "written_out"


def test_a_run_that_is_not_finite_written_out_too_has_diverged(corpus, use_kernel):
    use_kernel(nan_above(math.inf))
    (log,) = run([tiny_config("plant.grad_spike=3e38", "plant.logit_push=1e3")], corpus)
    assert math.isnan(log.final_loss)
    assert log.rows[-1]["step"] == 7
