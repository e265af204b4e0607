import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_config
from torch import nn

from repro.data.batches import training_batch
from repro.sweep.assembly import make_stack
from repro.training import formats
from repro.training.schedule import learning_rate

OWN = "arch=custom", "arch.factory=test_formats.Plain", "loss.z_loss=0", "optim.weight_decay=0"


class Plain(nn.Module):
    """Its last factor makes the gradients overflow fp16 under the first loss scales."""

    def __init__(self, vocab_size, seq_len, width, depth, heads):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.up, self.down = nn.Linear(width, 32, bias=False), nn.Linear(32, width, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return F.linear((x + self.down(F.gelu(self.up(x)))) / 256, self.head.weight) * 256


def plain_loop(stack, run, corpus, steps, dtype):
    """Returns each step's loss and loss scale, and the last weights."""
    config, model = stack.configs[run], Plain(256, 16, 16, 2, 2)
    model.load_state_dict({n.removeprefix("user."): w[run] for n, w in stack.weights().items()})
    is_mixed = dtype == torch.float16
    model = model if is_mixed else model.to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1, (0.9, 0.95), weight_decay=0, fused=True)
    scaler, rows = torch.amp.GradScaler("cpu", growth_interval=5, enabled=is_mixed), []
    for step in range(1, steps + 1):
        batch = torch.from_numpy(training_batch(corpus.train, config.seed, step, 4, 16))
        optimizer.param_groups[0]["lr"] = learning_rate(config, step)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=is_mixed):
            logits = model(batch[:, :-1])
        loss = F.cross_entropy(logits.float().mT, batch[:, 1:])
        rows.append((loss.item(), scaler.get_scale()))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return *zip(*rows, strict=True), dict(model.named_parameters())


def stack_of(corpus, *overrides, lrs=(1e-3, 3e-2)):
    lines = [
        (*overrides, "train.steps=40", f"optim.lr={lr}", f"seed={i}") for i, lr in enumerate(lrs)
    ]
    return make_stack([tiny_config(*line) for line in lines], corpus)


def rows_of(stack, steps):
    return stack.read([stack.train_step() for _ in range(steps)])


def test_fp16_skips_and_scales_as_autocast_and_a_grad_scaler_do(corpus, monkeypatch):
    monkeypatch.setattr(formats, "GROWTH_INTERVAL", 5)
    stack = stack_of(corpus, *OWN, "train.precision=fp16")
    expected = [plain_loop(stack, run, corpus, 40, torch.float16) for run in (0, 1)]
    for rows, (losses, scales, _) in zip(rows_of(stack, 40), expected, strict=True):
        assert [row["loss_scale"] for row in rows] == list(scales)
        assert [row["loss"] for row in rows] == pytest.approx(losses, abs=2e-3)
        assert 3 < sum(row["overflowed"] for row in rows) < 20
    assert expected[0][1] != expected[1][1]


def test_bf16_true_loses_the_updates_that_a_bf16_model_loses(corpus):
    stack = stack_of(corpus, *OWN, "train.precision=bf16_true")
    start = stack.weights()["user.embedding.weight"][0].clone()
    expected = [plain_loop(stack, run, corpus, 40, torch.bfloat16) for run in (0, 1)]
    slow, fast = rows_of(stack, 40)
    for rows, (losses, *_) in zip((slow, fast), expected, strict=True):
        assert [row["loss"] for row in rows] == pytest.approx(losses, abs=1e-2)
    ours, theirs = stack.weights()["user.embedding.weight"][0], expected[0][2]["embedding.weight"]
    assert (ours != theirs).sum() < 0.2 * (theirs != start).sum()
    assert slow[5]["lost_updates"] > 3 * fast[5]["lost_updates"] > 0


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "torch.optim.AdamW"])
def test_bf16_true_holds_weights_gradients_and_moments_in_bf16(corpus, optimizer):
    stack = stack_of(corpus, "train.precision=bf16_true", f"optim.name={optimizer}")
    rows_of(stack, 3)
    tensors = [stack.params, stack.grads, *stack.optimizer.moments()]
    assert len(tensors) > 3
    assert all(x.any() and torch.equal(x, x.bfloat16().float()) for x in tensors)


@pytest.mark.parametrize("precision", ["fp16", "bf16_true"])
@pytest.mark.parametrize("model", [OWN, ("arch=gpt2", "arch.norm_place=both", "optim.zclip=true")])
def test_a_narrow_format_resumes_bit_for_bit(corpus, precision, model, monkeypatch):
    monkeypatch.setattr(formats, "GROWTH_INTERVAL", 5)
    whole, resumed = (stack_of(corpus, *model, f"train.precision={precision}") for _ in range(2))
    rows_of(whole, 13)
    resumed.restore(13, [{k: x.copy() for k, x in whole.export(run).items()} for run in (0, 1)])
    assert rows_of(resumed, 12) == rows_of(whole, 12)
    assert torch.equal(resumed.params, whole.params)
