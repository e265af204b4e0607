"""What scripts/gpu-check checks, most informative first. Each compares a device with the CPU."""

from collections.abc import Sequence
from contextlib import nullcontext
from unittest import mock

import torch

from repro.training import program
from repro.training.stack import Stack
from repro.training.stepper import Stepper
from studies.sweeps import ROOT, cells_for

STEPS, COLLAPSE_STEPS = 8, 150
COLLAPSED_LOGIT = 1e4
SHAPE = "model=0.1m train.batch_size=4 train.seq_len=128 train.eval_tokens=1024 optim.lr=1e-3"
REFERENCE = "run.device=cpu run.compile=false train.precision=fp32"
BF16, FP32 = (f"run.compile=true train.precision={p}" for p in ("bf16", "fp32"))
# Overrides, stack width and relative tolerance. A stack of one is the way to FlexAttention.
PATHS = {
    "eager fp32, stack of 2": ("run.compile=false train.precision=fp32", 2, 1e-3),
    "compiled bf16, stack of 2": (BF16, 2, 5e-2),
    "compiled bf16, stack of 2, as for a large model": (BF16, 2, 5e-2),
    "compiled fp32, stack of 2": (FP32, 2, 1e-3),
    "compiled bf16, stack of 1": (BF16, 1, 5e-2),
}
EAGER, MAIN, LARGE, FULL_PRECISION, ALONE = PATHS
COLLAPSE = "a run that collapses"
# Low enough for the cap and the clip to act within a few steps. Kappa 1000 is chaotic.
ACTIVE = {
    "softcap": "norm.cap=2",
    "layernorm_softcap": "norm.cap=2",
    "qk_clip": "norm.tau=2",
    "kappa": "norm.kappa=2",
}
SWITCHES = (
    "arch=llama model.kv_heads=1",
    "arch=olmo2 norm=rmsnorm_full",
    "arch=gpt2",
    "optim.skip_steps=true optim.zclip=true optim.update_clip=true optim.head_lr_factor=0.5",
    "optim=muon",
    "model.gate=true loss.center=true loss.output_cap=30 train.accumulation=2",
)


def all_checks() -> list[tuple[str, str]]:
    """Pairs of a case and a path."""
    norms = sorted(path.stem for path in (ROOT / "configs/norm").glob("*.yaml"))
    cases = [f"norm={norm} {ACTIVE.get(norm, '')}".strip() for norm in norms] + list(SWITCHES)
    first = [
        *((case, path) for path in (MAIN, LARGE) for case in (COLLAPSE, "norm=layernorm")),
        ("train.seq_len=64", MAIN),
        *((case, path) for case in ("norm=none", COLLAPSE) for path in PATHS),
        ("train.seq_len=64", FULL_PRECISION),
    ]
    rest = [(case, path) for path in (EAGER, MAIN, ALONE) for case in cases]
    return list(dict.fromkeys(first + rest))


def check(case: str, path: str, device: str) -> tuple[bool, str]:
    torch.set_num_threads(1)
    overrides, width, tolerance = PATHS[path]
    # A large model takes no CUDA graph, and compiles block by block.
    graphs = mock.patch.object(program, "CUDA_GRAPH_LIMIT", 0) if path == LARGE else nullcontext()
    compare = _compare_collapse if case == COLLAPSE else _compare_steps
    try:
        with graphs:
            error_size, stack = compare(case, f"run.device={device} {overrides}", width)
    except Exception as error:
        return False, f"{type(error).__name__}: {str(error)[:300]}"
    tolerance = max(tolerance, 5e-2) if case == COLLAPSE else tolerance  # rounding grows with steps
    figure = f"relative error {error_size:.1e} (tolerance {tolerance:g})"
    notes = [f"{figure}, on {stack.execution['attention']}.", *stack.execution["fallbacks"]]
    return error_size <= tolerance, " ".join(notes)


def _train(runs: Sequence[str], steps: int) -> tuple[torch.Tensor, Stack]:
    """For each run: every step's loss and gradient norm, and last the validation loss."""
    cells = [cell for run in runs for cell in cells_for(*SHAPE.split(), *run.split())]
    stack = Stack([cell.config for cell in cells], cells[0].corpus)
    stepper = Stepper(stack)
    for _ in range(steps):
        stepper.step()
    signals = torch.tensor(stepper.read())[..., :2].flatten(1)
    return torch.cat([signals, torch.tensor(stepper.evaluate())[:, None]], 1), stack


def _compare_steps(case: str, overrides: str, width: int) -> tuple[float, Stack]:
    def trajectory(runs: list[str]) -> tuple[torch.Tensor, Stack]:
        values, stack = _train(runs, STEPS)
        logits = torch.tensor(stack.probe_all()[-1]["max_logit"]).flatten()
        return torch.cat([values[-1], logits]), stack

    expected, _ = trajectory([f"{case} {REFERENCE}"])
    # The neighbour differs, so that mixing up the runs of a stack shows.
    neighbours = [f"{case} {overrides} seed=1 optim.lr=1e-2"] * (width - 1)
    actual, stack = trajectory([*neighbours, f"{case} {overrides}"])
    return (actual / expected - 1).abs().max().item(), stack


def _compare_collapse(case: str, overrides: str, width: int) -> tuple[float, Stack]:
    """Its logits must explode while its loss stays finite, and ends where the CPU's does."""
    runs = [f"train.steps={COLLAPSE_STEPS} optim.lr={lr}" for lr in (0.3, 3e-3)][:width]
    expected, _ = _train([f"{run} {REFERENCE}" for run in runs], COLLAPSE_STEPS)
    actual, stack = _train([f"{run} {overrides}" for run in runs], COLLAPSE_STEPS)
    logit = torch.tensor(stack.probe_all()[0]["max_logit"]).max().item()
    if not (actual.isfinite().all() and logit > COLLAPSED_LOGIT):
        finite = "finite" if actual.isfinite().all() else "not finite"
        raise ArithmeticError(f"the max logit was {logit:.3g}, and the losses were {finite}")
    return (actual / expected - 1)[:, -1].abs().max().item(), stack
