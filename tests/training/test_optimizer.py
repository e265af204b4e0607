import math

import pytest
import torch
from helpers import tiny_config
from stacks import loss_and_norm

from repro.data.batches import training_batch
from repro.model.build import build_model
from repro.sweep.assembly import make_stack
from repro.training.schedule import learning_rate


def train_with_torch(config, corpus, steps):
    """The textbook loop, with torch's own optimisers and clipping."""
    optim = config.optim
    model = build_model(config, corpus.vocab_size)
    model.initialise(config.seed)
    decay = optim.weight_decay / (optim.lr if optim.decay == "independent" else 1)
    named = dict(model.named_parameters())
    hidden = [n for n, p in named.items() if n.startswith("blocks") and p.ndim == 2]
    by_muon = hidden if optim.name == "muon" else []
    ratio = (optim.mup_base_width or config.model.width) / config.model.width
    groups = []
    for name in named.keys() - by_muon:
        scale = ratio if name.endswith(".weight") else 1.0
        own_decay = decay / scale if optim.decay == "independent" else decay
        groups.append({"params": [named[name]], "scale": scale, "weight_decay": own_decay})
    optimizers = [torch.optim.AdamW(groups, betas=(optim.beta1, optim.beta2), eps=optim.eps)]
    if by_muon:
        group = {"params": [named[name] for name in by_muon], "scale": 1.0}
        muon = torch.optim.Muon([group], weight_decay=decay, adjust_lr_fn="match_rms_adamw")
        optimizers.append(muon)
    history = []
    for step in range(1, steps + 1):
        windows = torch.from_numpy(training_batch(corpus.train, config.seed, step, 4, 16))
        logits = model.head(model(windows[:, :-1])[0])
        loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:])
        model.zero_grad()
        (loss + config.loss.z_loss * logits.logsumexp(-1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or math.inf)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step) * group["scale"]
            optimizer.step()
        history.append([loss.item(), norm.item()])
    return named, torch.tensor(history)


def test_a_stack_of_different_settings_equals_torch_adamw_on_each(corpus):
    settings = [
        "optim.lr=1e-2",
        "optim.lr=3e-3 optim.weight_decay=0.02 optim.warmup=0.5 seed=1",
        "optim=adamw_coupled optim.lr=2e-2 optim.weight_decay=0.5 optim.clip=null",
        "optim.eps=1e-3 optim.beta1=0.5 optim.beta2=0.999 optim.clip=0.1 loss.z_loss=0.05",
    ]
    configs = [tiny_config("norm=layernorm", *line.split()) for line in settings]
    stack = make_stack(configs, corpus)
    signals = [stack.train_step() for _ in range(12)]
    for run, config in enumerate(configs):
        expected, history = train_with_torch(config, corpus, 12)
        torch.testing.assert_close(
            torch.tensor([loss_and_norm(x, run) for x in signals]), history, rtol=1e-4, atol=0
        )
        # 2% of a step: Adam magnifies the CPU's own rounding where a gradient is near zero.
        tolerance = 0.02 * config.optim.lr
        for name, weight in stack.weights().items():
            torch.testing.assert_close(weight[run], expected[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize("decay", ["independent", "coupled"])
def test_mup_equals_adamw_with_scaled_groups(corpus, decay):
    config = tiny_config(
        "optim.mup_base_width=4", f"optim.decay={decay}", "optim.weight_decay=0.05"
    )
    stack = make_stack([config] * 2, corpus)
    for _ in range(6):
        stack.train_step()
    expected, _ = train_with_torch(config, corpus, 6)
    for name, weight in stack.weights().items():
        torch.testing.assert_close(weight[1], expected[name], atol=1e-5, rtol=0)


def test_muon_equals_torch_muon_up_to_its_bf16(corpus):
    config = tiny_config("optim=muon", "optim.weight_decay=0.001")
    stack = make_stack([config] * 2, corpus)
    start = {name: weight[1].clone() for name, weight in stack.weights().items()}
    for _ in range(5):
        stack.train_step()
    expected, _ = train_with_torch(config, corpus, 5)
    for name, weight in stack.weights().items():
        assert (weight[1] - expected[name]).norm() < 0.06 * (expected[name] - start[name]).norm(), (
            name
        )


def test_mup_passes_the_coordinate_check(corpus):
    """A few steps should move the logits equally far at any width; without muParam they do not."""

    def logit_change(width, *overrides):
        shape = (f"model.width={width}", f"model.heads={width // 16}", "optim.lr=1e-4")
        stack = make_stack([tiny_config("norm=layernorm", *shape, *overrides)], corpus)
        tokens = torch.from_numpy(training_batch(corpus.train, 0, 1, 4, 16))[:, :-1]

        def logits():
            weights = {name: weight[0] for name, weight in stack.weights().items()}
            hidden, _ = torch.func.functional_call(stack.model, weights, (tokens,))
            return hidden @ weights["head.weight"].T

        before = logits()
        for _ in range(3):
            stack.train_step()
        return (logits() - before).square().mean().sqrt().item()

    base = logit_change(32)
    assert logit_change(256) / base > 4
    assert 0.5 < logit_change(256, "optim.mup_base_width=32") / base < 1.5


def test_the_schedule_matches_torchs_warm_up_and_cosine():
    config = tiny_config("train.steps=200", "optim.lr=0.1")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 190, eta_min=1e-5)
    assert [learning_rate(config, step) for step in (1, 5, 10)] == pytest.approx([0.01, 0.05, 0.1])
    for step in range(11, 201):
        optimizer.step()
        cosine.step()
        assert learning_rate(config, step) == pytest.approx(cosine.get_last_lr()[0])


def test_first_step_signals_have_their_closed_forms(corpus):
    """Adam's first update is the gradient's sign, and its second moment is the squared gradient."""
    stack = make_stack([tiny_config("optim.eps=1e-20", "optim.clip=null")], corpus)
    signals = stack.train_step()
    grad_norm, update_rms, grad_over_v = (
        signals[x].item() for x in ("grad_norm", "update_rms", "grad_over_v")
    )
    probe = stack.probe()[0]
    assert probe["update_rms"] == pytest.approx([1, 1], rel=1e-4)
    assert probe["grad_over_v"] == pytest.approx([1, 1], rel=1e-4)
    grads = stack.layout.views(stack.optimizer.state["first_moment"][0] / 0.1)
    block = torch.cat([g.flatten() for n, g in grads.items() if "blocks.1" in n and g.ndim == 2])
    assert probe["grad_rms"][1] == pytest.approx(block.square().mean().sqrt().item(), rel=1e-4)
    assert probe["grad_over_eps"][1] == pytest.approx(probe["grad_rms"][1] / 1e-20, rel=1e-4)
    every = torch.cat([grad.flatten() for grad in grads.values()])
    assert grad_norm == pytest.approx(every.norm().item(), rel=1e-4)
    assert update_rms**2 == pytest.approx((every != 0).float().mean().item(), rel=1e-4)
    assert grad_over_v == pytest.approx(update_rms**2, rel=1e-4)


def test_each_matrixs_staleness_and_relative_step_follow_from_the_weights(corpus):
    stack = make_stack([tiny_config("optim.weight_decay=0", "optim.lr=0.01")] * 2, corpus)
    for _ in range(4):
        before = [
            stack.layout.views(t[1].double())
            for t in (stack.params, *stack.optimizer.state.values())
        ]
        signals = stack.train_step()
    after = [
        stack.layout.views(t[1].double()) for t in (stack.params, *stack.optimizer.state.values())
    ]
    probe, staleness = stack.probe()[1], {}
    for name in (name for name, weight in after[0].items() if weight.ndim == 2):
        grad = (after[1][name] - 0.9 * before[1][name]) / 0.1
        staleness[name] = (grad**2 / (after[2][name] / (1 - 0.95**4) + 1e-37)).mean().item()
        step = (after[0][name] - before[0][name]).norm() / after[0][name].norm()
        assert probe["relative_step"][name] == pytest.approx(step.item(), rel=1e-3)
    assert probe["matrix_grad_over_v"] == pytest.approx(staleness, rel=1e-3)
    (row,) = stack.read([signals])[1]
    assert row["stalest"] == max(staleness, key=staleness.get)
    assert row["max_grad_over_v"] == pytest.approx(max(staleness.values()), rel=1e-3)
