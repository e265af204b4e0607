"""What a CUDA graph needs of a step, and that no graph is trusted unchecked."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from helpers import NORMS, tiny_config
from stacks import MemoryLog, run, with_lr
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from repro.config.schema import Config
from repro.gpu import cuda_graph, stack
from repro.gpu.fused_attention import fused
from repro.gpu.tuning import tune
from repro.model.attention import eager
from repro.sweep.assembly import make_stack
from repro.sweep.local import OneStackRunner
from repro.training.loop import train

GUARDS = "optim.skip_steps=true optim.zclip=true optim.update_clip=true"
SWITCHES = (
    GUARDS,
    "optim=muon optim.mup_base_width=8 optim.qk_lr_factor=0.5",
    "arch=llama model.kv_heads=1 train.accumulation=2 loss.center=true",
    "arch=gpt2 plant.grad_spike=10 run.attention=written_out",
)


class Recording(TorchDispatchMode):
    """Keeps every operation with its very tensors and numbers, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        held = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
        self.calls.append((function, *held))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            if not (function.is_view or torch.Tag.inplace_view in function.tags):
                again = tree_leaves(function(*args, **kwargs))
                for old, new in zip(tree_leaves(result), again, strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def described(self):
        """With each tensor reduced to its layout, so that only its values may differ."""
        layout = lambda x: (x.shape, x.stride(), x.dtype, x.device)  # noqa: E731
        return [repr(tree_map_only(torch.Tensor, layout, call)) for call in self.calls]


@pytest.fixture
def gpu_stack(corpus, monkeypatch):
    """A stack as a GPU gets it, but on the meta device, where reading any value raises.

    The compiler is left out, because a recording cannot see into its kernels.
    """

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)

    def make(overrides, runs):
        on_gpu = "run.compile=true train.precision=bf16 probe.each_step=true train.steps=300"
        config = tiny_config("model.depth=1", *on_gpu.split(), *overrides.split())
        config = replace(config, run=replace(config.run, device="meta"))
        made = make_stack([config] * runs, replace(corpus, vocab_size=300))
        tune(made, memory=2**36)
        made.kernel = eager if "written_out" in overrides else fused
        return made

    return make


def record_step(runs, step):
    runs.load_inputs(step)
    with Recording() as recording:
        runs.compute_step()
    return recording


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "runs"),
    [*((f"norm={norm}", 2) for norm in NORMS), *((s, n) for s in SWITCHES for n in (1, 2))],
)
def test_any_two_steps_are_the_same_operations_and_never_leave_the_device(
    gpu_stack, overrides, runs
):
    """Step 2 is in every warm-up. Step 155 is in the spike, and past the guards' window."""
    made = gpu_stack(overrides, runs)
    early, late = record_step(made, 2), record_step(made, 155)
    assert early.described() == late.described()
    tensors = [x for x in tree_leaves(early.calls) if isinstance(x, torch.Tensor)]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    launches = [str(function) for function, *_ in early.calls]
    expected = 0 if "written_out" in overrides else made.configs[0].train.accumulation
    for name in ("repro.attend.default", "repro.attend_backward.default"):
        assert launches.count(name) == expected
    assert made.train_step()["loss"].dtype == torch.float32
    probes = made.model.probe(made.weights(), torch.zeros(2, 16, dtype=int, device="meta"), None)
    assert {(x.device.type, x.dtype) for x in probes.values() if x.is_floating_point()} == {
        ("meta", torch.float32)
    }


def scale_loss_by(runs, factor):
    losses = runs.forward

    def scaled(*arguments):
        objective, *rest = losses(*arguments)
        return objective * factor(objective), *rest

    runs.forward = scaled


def test_that_recording_notices_a_changing_number_and_a_wait(gpu_stack):
    made = gpu_stack("", 2)
    scale_loss_by(made, lambda _: made.step)
    assert record_step(made, 2).described() != record_step(made, 155).described()
    scale_loss_by(made, lambda objective: objective.sum().item())
    with pytest.raises(RuntimeError, match="meta"):
        record_step(made, 2)


@pytest.fixture
def use_graphs(monkeypatch):
    """Replays a recording on the CPU where a GPU would replay its graph. Lists the replays."""
    replays = []

    def record(step):
        with Recording() as recording:
            outputs = step()
        return lambda: (replays.append(recording.replay()), outputs)[1]

    def use(record=record):
        monkeypatch.setattr(Config, "tries_graph", True)
        monkeypatch.setattr(cuda_graph, "record", record)
        monkeypatch.setattr(stack, "choose_kernel", lambda *_: (eager, None))
        for name in ("on_side_stream", "_forbidding_waits"):
            monkeypatch.setattr(cuda_graph, name, nullcontext)
        return replays

    return use


def graphed(configs, corpus):
    """Asking for the fused kernel gets a GpuStack on the CPU."""
    return make_stack([replace(c, run=replace(c.run, attention="fused")) for c in configs], corpus)


def assert_trains_as(runs, expected):
    logs = [MemoryLog() for _ in expected]
    train(runs, logs, lambda: False)
    # As text, in which NaN equals NaN.
    for log, wanted in zip(logs, expected, strict=True):
        assert repr((log.rows, log.probes, log.final_loss)) == repr(
            (wanted.rows, wanted.probes, wanted.final_loss)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{GUARDS} train.steps=72 plant.grad_spike=30 plant.grad_spike_at=0.9",
        "norm=qk_clip norm.tau=2 optim=muon train.accumulation=2 train.eval_every=5",
        "norm=sigma_reparam optim.schedule=wsd",
    ],
)
def test_replays_of_one_recorded_step_train_exactly_as_plain_steps(corpus, use_graphs, overrides):
    config = tiny_config("model.depth=1", "probe.each_step=true", *overrides.split())
    configs = [config, replace(with_lr(config, 0.1), seed=1)]
    expected, replays = run(configs, corpus), use_graphs()
    runs = graphed(configs, corpus)
    assert_trains_as(runs, expected)
    assert len(replays) == config.train.steps  # one for the check, and none for the first step
    assert (runs.execution["cuda_graph"], runs.execution["fallbacks"]) == (True, [])
    if config.optim.skip_steps:
        assert all(any(row[key] for row in expected[0].rows) for key in ("skipped", "z_clipped"))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dies_at", [0.0, 0.12])
def test_a_stack_is_captured_again_when_it_narrows(tmp_path, use_graphs, dies_at):
    def sweep(name, *overrides):
        config = tiny_config(
            "model.depth=1", "train.steps=25", f"out_dir={tmp_path / name}", *overrides
        )
        doomed = replace(
            config, plant=replace(config.plant, grad_spike=1e39, grad_spike_at=dies_at)
        )
        cells = OneStackRunner().run([doomed, config, with_lr(config, 1e-2)])
        assert cells[1].folder.result().provenance["fallbacks"] == []
        return [repr(cell.folder.logs()) for cell in cells]

    expected, replays = sweep("plain"), use_graphs()
    assert sweep("graphed", "run.attention=fused") == expected
    assert len(replays) == 25  # each of the two stacks has a check in place of its first step


def refuses(step):
    step()
    raise RuntimeError("operation not permitted when stream is capturing")


def does_nothing(step):
    outputs = step()
    return lambda: outputs


@pytest.mark.parametrize(
    ("record", "fault"),
    [(refuses, "raised RuntimeError: operation not"), (does_nothing, "gave another result")],
)
def test_a_graph_that_fails_or_differs_changes_nothing_and_is_reported(
    corpus, use_graphs, caplog, record, fault
):
    configs = [tiny_config(*GUARDS.split())] * 2
    expected = run(configs, corpus)
    use_graphs(record)
    runs = graphed(configs, corpus)
    assert_trains_as(runs, expected)
    (note,) = runs.execution["fallbacks"]
    assert note.startswith(f"The CUDA graph {fault}")
    assert note in caplog.text
    assert runs.execution["cuda_graph"] is False


def test_a_number_frozen_into_the_graph_is_caught_in_a_run_with_a_tiny_lr(corpus, use_graphs):
    """Only the weights' change shows it, and the neighbour's change is 10,000 times as large."""
    use_graphs()
    runs = graphed([with_lr(tiny_config(), lr) for lr in (1e-4, 1.0)], corpus)
    step = runs.optimizer.step

    def leaky(grads, loss, hyper):
        lr = torch.cat([hyper.lr[:1] * runs.step, hyper.lr[1:]])
        return step(grads, loss, hyper._replace(lr=lr))

    runs.optimizer.step = leaky
    runs.train_step(), runs.train_step()
    assert "gave another result" in runs.execution["fallbacks"][0]


class RunsShort(TorchDispatchMode):
    """Raises at one allocation of those made while a graph is being tried or held."""

    def __init__(self, runs, at):
        super().__init__()
        self.runs, self.left, self.is_capturing = runs, at, False
        capture = runs._capture

        def capturing():
            self.is_capturing = True
            capture()
            self.is_capturing = False

        runs._capture = capturing

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_new = not (function.is_view or function._schema.is_mutable or "lift" in str(function))
        if is_new and (self.is_capturing or self.runs._replay):
            self.left -= 1
            if self.left == 0:
                raise torch.OutOfMemoryError("planted")
        return function(*args, **(kwargs or {}))


@pytest.mark.slow
def test_running_short_of_memory_at_any_point_costs_only_the_graph(corpus, use_graphs):
    def record(step):
        """A real replay allocates nothing, so this one hides from RunsShort."""

        def replay():
            with _disable_current_modes():
                return step()

        step()
        return replay

    def train_short_at(at):
        runs = graphed(configs, corpus)
        with RunsShort(runs, at) as mode:
            assert_trains_as(runs, expected)
        return at - mode.left, runs.execution["fallbacks"]

    settings = "model.depth=1 train.steps=6 train.eval_every=4 train.eval_tokens=16 probe.every=5"
    configs = [tiny_config(*settings.split())]
    expected = run(configs, corpus)
    use_graphs(record)
    allocations, notes = train_short_at(10**9)
    assert allocations > 500 and notes == []
    seen = {(*train_short_at(at)[1],) for at in [1, 3, *range(5, allocations, allocations // 40)]}
    # After the last step, nothing is lost with the graph.
    assert seen == {
        (),
        ("The CUDA graph needed too much memory, so the stack went on without it.",),
    }


@pytest.mark.parametrize(
    ("overrides", "is_captured"),
    [
        (f"{GUARDS} optim=muon", True),
        ("run.device=cpu", False),
        ("run.compile=false", False),
        ("run.cuda_graph=false", False),
        ("optim.name=test_recipes.Sign", False),
        ("arch=custom arch.factory=a.b run.compile=true", False),
    ],
)
def test_which_steps_are_captured(overrides, is_captured):
    config = tiny_config("run.device=cuda", "run.compile=true", *overrides.split())
    assert config.tries_graph == is_captured
