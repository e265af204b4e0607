"""When the fused kernel is used, and that no crash or NaN of its own can change a result."""

import math

import pytest
import torch
from helpers import TINY, results, tiny_config
from stacks import with_lr

from repro.cli import main as cli
from repro.gpu import kernel_check, stack
from repro.gpu.fused_attention import KernelFault, fused
from repro.gpu.kernel_check import choose_kernel, find_fault
from repro.gpu.tuning import tune
from repro.model.attention import eager
from repro.model.variants import QKClip, Shape, Variant
from repro.sweep.assembly import make_stack
from repro.training.step import Stack
from studies.sweeps import train

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def use_kernel(monkeypatch):
    """Puts a stand-in where the fused kernel would be."""

    def use(kernel, checked=True):
        def choose(*arguments):
            fault = checked and find_fault(kernel, *arguments[0][:1], *arguments[1:3])
            return (eager, fault) if fault else (kernel, None)

        monkeypatch.setattr(stack, "choose_kernel", choose)

    return use


def nan_above(limit):
    """Right going forward. Its gradient is NaN once a logit passes the limit."""

    def stand_in(q, k, v, variant, seen=None):
        output, _ = eager(q, k, v, variant, seen)
        fine = (q @ k.mT).detach().abs().amax() * variant.scale < limit
        zero = (output - output.detach()).square().sum() + fine.float()
        return output + (zero.sqrt() - zero.sqrt().detach()) * 0, None

    return stand_in


def crashes_after(calls):
    count = iter(range(calls))

    def stand_in(*arguments, **options):
        if next(count, None) is None:
            raise KernelFault("raised RuntimeError: no kernel image is available")
        return eager(*arguments, **options)

    return stand_in


def forgets_the_mask(q, k, v, variant, seen):
    eager(q, k, v, variant, seen)
    return (q @ k.mT * variant.scale).softmax(-1) @ v, None


def counts_in_bits(q, k, v, variant, seen):
    attended = eager(q, k, v, variant, seen)
    seen[0] = seen[0]._replace(entropy=seen[0].entropy / math.log(2))
    return attended


def test_cuda_gets_the_fused_kernel_wherever_it_suits(monkeypatch):
    def choice(variant, dtype=torch.bfloat16, device=CUDA, wanted="auto"):
        return choose_kernel([variant], dtype, device, wanted)

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(kernel_check, "find_fault", lambda *_: None)
    shape, by_kernel, written_out = Shape(4, 48, 64, 2), (fused, None), (eager, None)
    usual, learned, wide = Variant(shape), Variant(shape), Variant(Shape(1, 256, 64))
    learned.scale = torch.nn.Parameter(torch.ones(()))
    assert (
        choice(usual) == choice(Variant(shape, cap=50)) == choice(QKClip(shape, 100)) == by_kernel
    )
    assert choice(usual, wanted="written_out") == written_out
    for arguments, reason in {
        (usual, torch.float32): "needs bf16",
        (usual, torch.bfloat16, CPU): "needs a GPU",
        (wide,): "takes at most 128 channels a head",
        (learned,): "needs a scale that is a number above 0",
    }.items():
        assert choice(*arguments) == written_out
        assert choice(*arguments, wanted="fused") == (eager, reason)


@pytest.mark.slow
def test_a_compiled_stack_through_the_kernel_trains_as_an_eager_one(corpus):
    """The GPU's whole step but for the graph: folded, grouped, clipped, joined and compiled."""

    def signals(attention, compiled):
        config = tiny_config(
            "norm=qk_clip", "norm.tau=2", "model.kv_heads=1", "train.batch_size=1",
            "probe.each_step=true", f"run.attention={attention}", f"run.compile={compiled}",
        )  # fmt: skip
        runs = make_stack([config, with_lr(config, 0.02)], corpus, execution=(execution := {}))
        if compiled:
            tune(runs, memory=2**36)
        assert execution["attention"] == attention
        return [runs.train_step() for _ in range(3)]

    counted = torch._dynamo.utils.counters["stats"]
    before = counted["unique_graphs"]
    torch.testing.assert_close(
        signals("fused", True), signals("written_out", False), rtol=1e-3, atol=0
    )
    assert (
        counted["unique_graphs"] - before == 5
    )  # a block, the last norm, the loss, and the update's two


@pytest.mark.slow
def test_a_stack_collapses_through_the_kernel_and_gets_eager_attentions_verdicts(tmp_path):
    tiny = "model.depth=1", "model.heads=1", "train.batch_size=1", "train.seq_len=64"
    sweep = *TINY, *tiny, "train.steps=60", "optim.lr=1e-2,1", "run.workers=1", "run.stack_size=2"
    outcomes, losses = [], []
    for attention in ("fused", "written_out"):
        options = f"run.attention={attention}", f"out_dir={tmp_path / attention}"
        assert cli.run(["train", "-m", *sweep, "probe.each_step=true", *options]) == 0
        healthy, collapsed = results(tmp_path / attention).values()
        origin = collapsed["provenance"]
        assert (origin["attention"], origin["stack_size"], origin["fallbacks"]) == (
            attention,
            2,
            [],
        )
        assert collapsed["max_attn_logit"] > 1e4
        judged = [(result["verdict"], result["cause"]) for result in (healthy, collapsed)]
        outcomes.append([*judged, collapsed["evidence"][0]["step"]])
        losses.append(healthy["final_loss"])
    assert outcomes[0] == outcomes[1]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert healthy["verdict"] == "stable" != collapsed["verdict"]
    assert collapsed["cause"] == "attention_logit_growth"


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (nan_above(math.inf), None),
        (nan_above(1e5), "gave gradients that were not finite at logits of 1e+10"),
        (forgets_the_mask, "gave outputs that were off by"),
        (counts_in_bits, "gave entropies that were off by"),
        (crashes_after(0), "raised RuntimeError: no kernel image"),
    ],
)
def test_the_check_finds_a_kernels_fault_and_passes_a_sound_one(kernel, fault):
    found = find_fault(kernel, Variant(Shape(2, 8, 16)), torch.float32, CPU)
    assert found is None if fault is None else found.startswith(fault)


def sweep(out_dir, *overrides):
    """Each run's logs and its result."""
    settings = "train.steps=30", "probe.every=10", "probe.each_step=true", "run.workers=1"
    train(
        [
            tiny_config(*settings, *overrides, f"optim.lr={lr}", f"out_dir={out_dir}")
            for lr in (3e-3, 1)
        ]
    )
    names = "metrics.jsonl", "attention.jsonl", "heads.bin"
    return [
        ([(out_dir / "runs" / run / name).read_bytes() for name in names], result)
        for run, result in results(out_dir).items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "checked", "when", "resumed"),
    [
        (nan_above(1e5), True, "at logits of 1e+10", False),
        (nan_above(300), False, "not finite by step", True),
        (crashes_after(0), False, "no kernel image", False),
        (crashes_after(31), False, "no kernel image", True),
        (crashes_after(65), False, "no kernel image", True),
    ],
)
def test_a_kernel_that_crashes_or_gives_nan_changes_nothing(
    tmp_path, use_kernel, kernel, checked, when, resumed
):
    expected = sweep(tmp_path / "eager")
    use_kernel(kernel, checked)
    found = sweep(tmp_path / "fused", "run.attention=fused", "run.checkpoint_seconds=0")
    for (logs, result), (wanted_logs, wanted) in zip(found, expected, strict=True):
        assert (logs, result["final_loss"]) == (wanted_logs, wanted["final_loss"])
        origin = result["provenance"]
        (note,) = origin["fallbacks"]
        assert note.startswith("The fused kernel") and when in note
        assert (origin["attention"], origin["stack_size"]) == ("written_out", 2)
        assert bool(origin["resumed_at"]) == resumed


def test_a_run_that_is_not_finite_under_eager_attention_too_has_diverged(tmp_path, use_kernel):
    use_kernel(nan_above(math.inf))
    for _, result in sweep(
        tmp_path, "run.attention=fused", "plant.grad_spike=3e38", "plant.logit_push=1e3"
    ):
        assert (result["verdict"], result["steps_done"]) == ("diverged", 16)
        assert result["provenance"]["attention"] == "written_out"


def test_only_the_kernels_own_errors_are_blamed_on_it(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("planted")

    monkeypatch.setattr(kernel_check, "find_fault", lambda *_: None)
    command = ["train", *TINY, "run.attention=fused"]
    with monkeypatch.context() as patch:
        patch.setattr(Stack, "probe", refuse)
        patch.setattr(Stack, "evaluate", lambda self: [5.0])
        assert cli.run([*command, f"out_dir={tmp_path}"]) == 1
    assert "kernel" not in caplog.text
    monkeypatch.setattr("repro.gpu.triton_attention.launch", refuse)
    assert cli.run([*command, f"out_dir={tmp_path}"]) == 0
    assert "The fused kernel raised RuntimeError: planted." in caplog.text
