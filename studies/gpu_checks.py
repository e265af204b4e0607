"""What scripts/gpu-check checks, most informative first: the kernel, the graph, then training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from repro.gpu.fused_attention import fused
from repro.gpu.kernel_check import attention_outcome, relative_errors
from repro.model.attention import eager
from repro.model.variants import Shape, Variant
from repro.store.records import Record
from repro.sweep.assembly import make_stack
from repro.sweep.cells import Cell
from repro.training.step import Stack
from studies.sweeps import ROOT, cells_for

# Each is five times beyond the worst that rounding gave. results/gpu_limits/ has the method.
LIMITS = {
    (KERNEL_ERROR := "The kernel's error"): 2e-2,
    (GRAPH_ERROR := "The graph's mean error"): 5e-3,
    (FP32_ERROR := "The largest error in fp32"): 1e-4,
    (BF16_ERROR := "The largest error in bf16"): 9e-2,
    (COLLAPSED_LOGIT := "The collapsed run's max logit"): 1e4,
    (COLLAPSED_LOSS := "Its loss above the healthy run's"): 0.07,
    (NEIGHBOURS_LOSS := "The error of the healthy run's loss"): 5e-3,
}
FLOORS = COLLAPSED_LOGIT, COLLAPSED_LOSS

KERNEL, GRAPH = "the kernel against float64", "the graph against plain steps"
KERNEL_CASES = {
    "4 heads of 64, length 512": (Shape(4, 64, 512), None),
    "4 heads of 32 that share 2, length 100, cap 50": (Shape(4, 32, 100, 2), 50.0),
    "2 heads of 16, length 64": (Shape(2, 16, 64), None),
    "2 heads of 128 that share 1, length 129": (Shape(2, 128, 129, 1), None),
    "2 heads of 24, length 130, cap 50": (Shape(2, 24, 130), 50.0),
}
LOGITS = (1, 1e2, 1e4, 1e6, 1e8, 1e10, 1e13)
GUARDS = "optim.skip_steps=true optim.zclip=true optim.update_clip=true optim.head_lr_factor=0.5"
# Past both guards' warm-ups.
GRAPH_STEPS = 70

COMPARED = "loss", "grad_norm", "head_max_logit", "head_entropy"
STEPS, COLLAPSE_STEPS = 8, 150
COLLAPSE_LRS = 0.3, 3e-3
SHAPE = (
    "model=0.1m train.batch_size=4 train.seq_len=128 train.eval_tokens=1024 optim.lr=1e-3 "
    "probe.each_step=true"
)
REFERENCE = "run.compile=false train.precision=fp32"
BF16, FP32 = (f"run.compile=true train.precision={p}" for p in ("bf16", "fp32"))
# Overrides and stack width. Each is compared with the CPU's eager fp32.
PATHS = {
    "eager fp32, stack of 2": ("run.compile=false train.precision=fp32", 2),
    "compiled bf16, stack of 2": (BF16, 2),
    "compiled bf16, stack of 1": (BF16, 1),
    "compiled bf16, stack of 2, eager attention": (f"{BF16} run.attention=written_out", 2),
    "compiled fp32, stack of 2": (FP32, 2),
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


class Figure(NamedTuple):
    """One measurement of a check, by its name in LIMITS."""

    name: str
    value: float
    where: str = ""

    @property
    def passes(self) -> bool:
        """A NaN never does."""
        limit = LIMITS[self.name]
        return self.value >= limit if self.name in FLOORS else self.value <= limit

    def __str__(self) -> str:
        bound = f"at {'least' if self.name in FLOORS else 'most'} {LIMITS[self.name]:g}"
        return f"{self.name}{self.where}: {self.value:.2g} ({bound})."


class Trained(NamedTuple):
    """What a stack's runs gave."""

    steps: Tensor
    """Every step's loss and gradient norm, and its heads' max logit and entropy, as [N, ...]."""
    final_loss: Tensor
    max_logit: Tensor
    """From the last probe, as [N, heads of all layers]."""


@dataclass
class Device:
    """Where a check computes."""

    name: str
    draw: int = 0
    """Chooses the kernel's inputs and the training batches."""
    executions: list[Record] = field(default_factory=list)
    """How each stack trained."""

    @property
    def kernel_dtype(self) -> torch.dtype:
        """Triton's interpreter multiplies bf16 wrongly."""
        return torch.bfloat16 if self.name == "cuda" else torch.float32

    def attend(self, variant: Variant, *inputs: Tensor) -> dict[str, Tensor]:
        return attention_outcome(fused, variant, *inputs)

    def make_stack(self, runs: Sequence[str]) -> Stack:
        cells = [_cell(f"{SHAPE} run.device={self.name} {run}") for run in runs]
        train = replace(cells[0].config.train, skip_batches=1000 * self.draw)
        configs = [replace(cell.config, train=train) for cell in cells]
        self.executions.append({})
        return make_stack(configs, cells[0].corpus, execution=self.executions[-1])

    def train(self, runs: Sequence[str], steps: int) -> Trained:
        stack = self.make_stack(runs)
        by_run = stack.read([stack.train_step() for _ in range(steps)])
        signals = [torch.tensor([[row[x] for row in rows] for rows in by_run]) for x in COMPARED]
        return Trained(
            torch.cat([values.flatten(1) for values in signals], 1),
            torch.tensor(stack.evaluate()),
            torch.tensor([probe["max_logit"] for probe in stack.probe()]).flatten(1),
        )


def check(case: str, path: str, device: str) -> tuple[bool, str]:
    """A fallback fails the check: training would be right, but not by the path that was tried."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    tested = Device(device)
    try:
        figures = measure(case, path, tested)
    except Exception as error:
        return False, f"{type(error).__name__}: {str(error)[:300]}"
    passed, words = all(figure.passes for figure in figures), list(map(str, figures))
    for how in tested.executions[-1:]:
        graph = "a" if how["cuda_graph"] else "no"
        words += [f"With {how['attention']} attention and {graph} graph.", *how["fallbacks"]]
        passed &= not how["fallbacks"] and (how["cuda_graph"] or path != GRAPH)
    return passed, " ".join(words)


def measure(case: str, path: str, tested: Device) -> list[Figure]:
    if path == KERNEL:
        return [_compare_kernel(*KERNEL_CASES[case], tested)]
    if path == GRAPH:
        return [_compare_graph(case, tested)]
    if case == COLLAPSE:
        return _collapse(*PATHS[path], tested)
    return [_compare_steps(case, *PATHS[path], tested)]


def _compare_kernel(shape: Shape, cap: float | None, tested: Device) -> Figure:
    variant, shared = Variant(shape, cap), shape.kv_heads or shape.heads
    draw = torch.Generator().manual_seed(tested.draw)
    q, k, v, out_grad = (
        torch.randn(2, 1, heads, shape.seq_len, shape.head_dim, generator=draw).to(tested.name)
        for heads in (shape.heads, shared, shared, shape.heads)
    )
    errors: dict[str, float] = {}
    for logit in LOGITS:
        # Small integers times a power of 2 multiply exactly, so float64 sees the same logits. The
        # largest ones are left to round, which the backward pass must repeat to the last bit.
        is_exact, unit = logit < 1e10 or cap is not None, 2.0 ** round(math.log2(logit) / 2) / 32
        scaled = [((32 * x).round() if is_exact else 32 * x) * unit for x in (q, k)]
        inputs = [x.to(tested.kernel_dtype) for x in (*scaled, v, out_grad)]
        expected = attention_outcome(eager, variant, *(x.double() for x in inputs))
        found = relative_errors(tested.attend(variant, *inputs), expected)
        errors |= {f", in the {name} at logits of {logit:g}": x for name, x in found.items()}
    inputs[0][0, 0, 0, -1, 0] = math.nan
    if not all(x.isnan().any() for x in tested.attend(variant, *inputs).values()):
        errors[", where a query's NaN did not reach every result"] = math.inf
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    return Figure(KERNEL_ERROR, errors[worst], worst)


def _compare_graph(case: str, tested: Device) -> Figure:
    runs = [f"{case} {BF16} seed={seed}" for seed in (0, 1)]
    plain = tested.train([f"{run} run.cuda_graph=false" for run in runs], GRAPH_STEPS)
    # Not the worst single value: atomic additions make two plain runs drift apart too.
    return Figure(GRAPH_ERROR, _errors(tested.train(runs, GRAPH_STEPS), plain).mean().item())


def _compare_steps(case: str, overrides: str, width: int, tested: Device) -> Figure:
    # The neighbour differs, so that mixing up the runs of a stack shows.
    neighbours = [f"{case} {overrides} seed=1 optim.lr=1e-2"] * (width - 1)
    actual = tested.train([*neighbours, f"{case} {overrides}"], STEPS)
    errors = _errors(actual, _reference(case, STEPS, tested.draw))[-1]
    return Figure(BF16_ERROR if "bf16" in overrides else FP32_ERROR, errors.max().item())


def _collapse(overrides: str, width: int, tested: Device) -> list[Figure]:
    """Rounding sends a collapsed run's loss anywhere, so it is compared only with a healthy one."""
    failing, healthy = (f"train.steps={COLLAPSE_STEPS} optim.lr={lr}" for lr in COLLAPSE_LRS)
    runs = [f"{run} {overrides}" for run in (failing, healthy)[:width]]
    actual = tested.train(runs, COLLAPSE_STEPS)
    if not all(part.isfinite().all() for part in actual):
        raise ArithmeticError("a loss or a signal was not finite")
    excess = actual.final_loss - _reference(healthy, COLLAPSE_STEPS, tested.draw).final_loss
    return [
        Figure(COLLAPSED_LOGIT, actual.max_logit[0].max().item()),
        Figure(COLLAPSED_LOSS, excess[0].item()),
        *(Figure(NEIGHBOURS_LOSS, abs(value)) for value in excess[1:].tolist()),
    ]


@cache
def _cell(overrides: str) -> Cell:
    return cells_for(*overrides.split())[0]


@cache
def _reference(run: str, steps: int, draw: int) -> Trained:
    return Device("cpu", draw).train([f"{run} {REFERENCE}"], steps)


def _errors(actual: Trained, expected: Trained) -> Tensor:
    """Returns the relative error of every value, as [N, ...]."""
    return (torch.column_stack(actual) / torch.column_stack(expected) - 1).abs()
