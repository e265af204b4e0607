"""What scripts/gpu-check checks, most informative first: the kernel, the graph, then training."""

import math
from collections.abc import Sequence

import torch

from repro.model.kernels import eager, fused
from repro.model.variants import Shape, Variant
from repro.training.kernel_check import attention_outcome, relative_errors
from repro.training.loop import SCALARS
from repro.training.stack import Stack
from studies.sweeps import ROOT, cells_for

KERNEL, GRAPH = "the kernel against float64", "the graph against plain steps"
KERNEL_CASES = {
    "4 heads of 64, length 512": (Shape(4, 64, 512), None),
    "4 heads of 32 that share 2, length 100, cap 50": (Shape(4, 32, 100, 2), 50.0),
    "2 heads of 16, length 64": (Shape(2, 16, 64), None),
    "2 heads of 128 that share 1, length 129": (Shape(2, 128, 129, 1), None),
    "2 heads of 24, length 130, cap 50": (Shape(2, 24, 130), 50.0),
}
LOGITS = (1, 1e2, 1e4, 1e6, 1e8, 1e10, 1e13)
KERNEL_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1.5e-2}
GUARDS = "optim.skip_steps=true optim.zclip=true optim.update_clip=true optim.head_lr_factor=0.5"
# Past both guards' warm-ups.
GRAPH_STEPS, GRAPH_TOLERANCE = 70, 1e-2

STEPS, COLLAPSE_STEPS = 8, 150
COLLAPSED_LOGIT = 1e4
SHAPE = (
    "model=0.1m train.batch_size=4 train.seq_len=128 train.eval_tokens=1024 optim.lr=1e-3 "
    "probe.each_step=true"
)
REFERENCE = "run.device=cpu run.compile=false train.precision=fp32"
BF16, FP32 = (f"run.compile=true train.precision={p}" for p in ("bf16", "fp32"))
# Overrides, stack width and relative tolerance, against the CPU's eager fp32.
PATHS = {
    "eager fp32, stack of 2": ("run.compile=false train.precision=fp32", 2, 1e-3),
    "compiled bf16, stack of 2": (BF16, 2, 5e-2),
    "compiled bf16, stack of 1": (BF16, 1, 5e-2),
    "compiled bf16, stack of 2, eager attention": (f"{BF16} run.attention=written_out", 2, 5e-2),
    "compiled fp32, stack of 2": (FP32, 2, 1e-3),
}
EAGER, MAIN, ALONE, *_ = PATHS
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
    GUARDS,
    "optim=muon",
    "model.gate=true loss.center=true loss.output_cap=30 train.accumulation=2",
)


def all_checks() -> list[tuple[str, str]]:
    """Pairs of a case and a path."""
    norms = sorted(path.stem for path in (ROOT / "configs/norm").glob("*.yaml"))
    cases = [f"norm={norm} {ACTIVE.get(norm, '')}".strip() for norm in norms] + list(SWITCHES)
    first = [
        *((case, KERNEL) for case in KERNEL_CASES),
        *((case, GRAPH) for case in ("norm=layernorm", f"norm=qk_clip norm.tau=2 {GUARDS}")),
        *((case, path) for path in PATHS for case in (COLLAPSE, "norm=none")),
        ("train.seq_len=64", MAIN),
    ]
    rest = [(case, path) for path in (MAIN, EAGER, ALONE) for case in cases]
    return list(dict.fromkeys(first + rest))


def check(case: str, path: str, device: str) -> tuple[bool, str]:
    """A fallback fails the check: training would be right, but not by the path that was tried."""
    torch.set_num_threads(1)
    try:
        if path == KERNEL:
            return _check_kernel(*KERNEL_CASES[case], torch.device(device))
        if path == GRAPH:
            (error_size, stack), tolerance = _compare_graph(case, device), GRAPH_TOLERANCE
        else:
            overrides, width, tolerance = PATHS[path]
            compare = _compare_collapse if case == COLLAPSE else _compare_steps
            error_size, stack = compare(case, f"run.device={device} {overrides}", width)
    except Exception as error:
        return False, f"{type(error).__name__}: {str(error)[:300]}"
    tolerance = max(tolerance, 5e-2) if case == COLLAPSE else tolerance  # rounding grows with steps
    how, fallbacks = stack.execution, stack.execution["fallbacks"]
    figure = (
        f"relative error {error_size:.1e} (tolerance {tolerance:g}), with {how['attention']} "
        f"attention and {'a' if how['cuda_graph'] else 'no'} graph."
    )
    is_as_asked = not fallbacks and (how["cuda_graph"] or path != GRAPH)
    return error_size <= tolerance and is_as_asked, " ".join([figure, *fallbacks])


def _check_kernel(shape: Shape, cap: float | None, device: torch.device) -> tuple[bool, str]:
    """In bf16 on a GPU, and in fp32 in Triton's interpreter."""
    dtype, variant = torch.bfloat16 if device.type == "cuda" else torch.float32, Variant(shape, cap)
    draw, shared = torch.Generator().manual_seed(0), shape.kv_heads or shape.heads
    q, k, v, out_grad = (
        torch.randn(2, 1, heads, shape.seq_len, shape.head_dim, generator=draw).to(device)
        for heads in (shape.heads, shared, shared, shape.heads)
    )
    errors: dict[str, float] = {}
    for logit in LOGITS:
        # Small integers times a power of 2 multiply exactly, so float64 sees the same logits. The
        # largest ones are left to round, which the backward pass must repeat to the last bit.
        is_exact, unit = logit < 1e10 or cap is not None, 2.0 ** round(math.log2(logit) / 2) / 32
        scaled = [((32 * x).round() if is_exact else 32 * x) * unit for x in (q, k)]
        inputs = [x.to(dtype) for x in (*scaled, v, out_grad)]
        expected = attention_outcome(eager, variant, *(x.double() for x in inputs))
        found = relative_errors(attention_outcome(fused, variant, *inputs), expected)
        errors |= {f"{name} at logits of {logit:g}": size for name, size in found.items()}
    inputs[0][0, 0, 0, -1, 0] = math.nan
    if not all(x.isnan().any() for x in attention_outcome(fused, variant, *inputs).values()):
        return False, "a NaN in a query did not reach every result."
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    tolerance = KERNEL_TOLERANCE[dtype]
    figure = f"relative error {errors[worst]:.1e} (tolerance {tolerance:g}), in the {worst}."
    return errors[worst] <= tolerance, figure


def _train(runs: Sequence[str], steps: int) -> tuple[torch.Tensor, Stack]:
    """For each run: every step's loss, gradient norm and heads, and last the validation loss."""
    cells = [cell for run in runs for cell in cells_for(*SHAPE.split(), *run.split())]
    stack = Stack([cell.config for cell in cells], cells[0].corpus)
    signals = torch.from_numpy(stack.read([stack.train_step() for _ in range(steps)]))
    max_logit_and_entropy = signals[..., len(SCALARS) :].unflatten(-1, (-1, 3))[..., :2]
    parts = signals[..., :2], max_logit_and_entropy, torch.tensor(stack.evaluate())[:, None]
    return torch.cat([part.flatten(1) for part in parts], 1), stack


def _compare_graph(case: str, device: str) -> tuple[float, Stack]:
    runs = [f"{case} run.device={device} {BF16} seed={seed}" for seed in (0, 1)]
    expected, _ = _train([f"{run} run.cuda_graph=false" for run in runs], GRAPH_STEPS)
    actual, stack = _train(runs, GRAPH_STEPS)
    # Not the worst single value: atomic additions make two plain runs drift apart too.
    return (actual / expected - 1).abs().mean().item(), stack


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
