"""`arch=custom`, and results in Python."""

import signal
import subprocess
import time

import pytest
import torch
from helpers import REPRO, ROOT, TINY, read_strict_json, results, tiny_config
from stacks import loss_and_norm
from torch import nn

import repro
from repro.cli.main import run
from repro.config.identity import settings
from repro.data.batches import training_batch, validation_windows
from repro.errors import UserError
from repro.sweep.assembly import make_stack
from repro.sweep.cells import make_cells
from repro.sweep.costs import kept_bytes
from repro.sweep.machine import this_machine
from repro.training.schedule import learning_rate
from repro.training.signals import pack

EXAMPLE = (
    "train", "-m", "--config-dir", str(ROOT / "examples/own_model"), "experiment=llama_vs_qwen3",
    "run.workers=1", "run.device=cpu",
)  # fmt: skip
CUSTOM = ("arch=custom", "arch.factory=test_own_model.Tiny")


class Layer(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Tiny(nn.Module):
    """With its own initialisation, a tied head and frozen positions."""

    def __init__(self, vocab_size, seq_len, width, depth, heads, dropout=0.0, causal=True, cut=0):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.layers = nn.Sequential(*(Layer(width, heads, causal) for _ in range(depth)))
        self.drop, self.head, self.cut = nn.Dropout(dropout), nn.Linear(width, vocab_size), cut
        self.head.weight = nn.init.uniform_(self.tokens.weight, -0.1, 0.1)
        self.places.requires_grad_(False)

    def forward(self, tokens):
        x = self.drop(self.tokens(tokens) + self.places.weight[: tokens.shape[1]])
        return self.head(self.layers(x))[:, self.cut :]


def validation_loss(model, corpus):
    windows = torch.from_numpy(validation_windows(corpus.val, 8, 16))
    return nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).item()


def test_a_stack_of_a_users_model_equals_torch_adamw_on_it(corpus):
    config = tiny_config(*CUSTOM, "optim=adamw_coupled", "loss.z_loss=0", "seed=3")
    stack = make_stack([tiny_config(*CUSTOM), config], corpus)
    torch.manual_seed(3)
    model = Tiny(256, 16, 16, 2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(1, 7):
        windows = torch.from_numpy(training_batch(corpus.train, 3, step, 4, 16))
        loss = nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])
        model.zero_grad(), loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate(config, step)
        optimizer.step()
        assert loss_and_norm(stack.train_step(), 1) == pytest.approx(
            [loss.item(), norm.item()], 1e-4
        )
    assert torch.equal(stack.weights()["user.places.weight"][1], model.places.weight)
    with repro.watch(model) as seen:
        model(torch.from_numpy(validation_windows(corpus.val, 4, 16))[:, :-1])
    torch.testing.assert_close(torch.tensor(stack.probe()[1]["entropy"]), seen.entropy)
    assert stack.parts.blocks[1] == [
        "user.layers.1.qkv.weight",
        "user.layers.1.out.weight",
    ]


@pytest.mark.slow
def test_a_model_with_dropout_trains_alone_resumes_exactly_and_loads(tmp_path, corpus, caplog):
    overrides = (*CUSTOM, "arch.dropout=0.5", "run.workers=1")
    assert run(["train", "-m", *TINY, *overrides, "seed=0,1", f"out_dir={tmp_path}"]) == 0
    assert "train one at a time" in caplog.text
    name, result = next(iter(results(tmp_path).items()))
    assert result["provenance"]["stack_size"] == 1
    with pytest.raises(UserError, match=r"runs no code.*config_dir"):
        repro.load_model(tmp_path / "runs" / name)
    model = repro.load_model(tmp_path / "runs" / name, config_dir=ROOT / "tests/custom")
    assert type(model) is Tiny
    assert validation_loss(model, corpus) == pytest.approx(result["final_loss"], rel=1e-5)

    first, second = (make_stack([tiny_config(*overrides)], corpus) for _ in range(2))
    first.train_step()
    second.restore(1, [first.export(0)])
    assert torch.equal(pack(first.train_step()), pack(second.train_step()))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("arch.dropuot=0.1", "Did you mean arch.dropout"),
        ("arch.causal=no", "true or false"),
        ("arch.width=3", "passed already"),
        ("arch.cut=1", r"logits \[B, T, V\].*gave \[2, 15, 256\]"),
        ("arch.dropout=2", "failed with ValueError.*line"),
        ("arch.factory=test_own_model.nothing", "cannot import"),
    ],
)
def test_a_bad_factory_gets_one_message(overrides, message):
    with pytest.raises(UserError, match=message):
        make_cells([tiny_config(*CUSTOM, overrides)], this_machine())


def test_editing_the_factory_or_a_file_that_it_imports_makes_new_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    config = tiny_config("arch=custom", "arch.factory=edited.build")
    seen = []
    for factory, layers in ("12", "13", "23", "23"):
        (tmp_path / "edited.py").write_text(f"import torch, edited_layers\nx = {factory}")
        (tmp_path / "edited_layers.py").write_text(f"x = {layers}")
        seen.append(settings(config, "")["arch.source"])
    assert len(set(seen)) == 3


@pytest.mark.slow
def test_our_own_runs_load_as_frames_and_as_a_model(tmp_path, corpus):
    sweep = ["train", "-m", *TINY, "arch=wortsman,gpt2", "norm=sigma_reparam", "run.workers=1"]
    assert run([*sweep, f"out_dir={tmp_path}"]) == 0
    runs, steps, heads = repro.load_runs(tmp_path)
    assert sorted(runs.curve) == ["sigma_reparam, arch=gpt2", "sigma_reparam, arch=wortsman"]
    assert (len(steps), len(heads)) == (2 * 12, 2 * 2 * 2 * 2)
    for row in runs.itertuples():
        last = heads[(heads.run == row.run) & (heads.step == 12)]
        assert last.max_logit.max() == results(tmp_path)[row.run]["max_attn_logit"]
        loss = validation_loss(repro.load_model(row.path), corpus)
        assert loss == pytest.approx(row.final_loss, rel=1e-5)
    assert not list(tmp_path.glob("runs/*/checkpoint-*"))


@pytest.mark.slow
def test_final_weights_take_what_plan_counts_and_a_setting_drops_them(tmp_path):
    def train(name, *overrides):
        assert (
            run(["train", *TINY, "model.width=128", *overrides, f"out_dir={tmp_path / name}"]) == 0
        )
        return next((tmp_path / name).glob("runs/*"))

    kept = train("kept")
    model = repro.load_model(kept)
    size = (kept / "weights.npz").stat().st_size
    assert size == pytest.approx(4 * sum(w.numel() for w in model.parameters()), rel=0.01)
    assert kept_bytes(tiny_config("model.width=128"), 256) == pytest.approx(size, rel=0.01)
    assert kept_bytes(tiny_config("run.keep_weights=false"), 256) == 0
    with pytest.raises(UserError, match=r"run\.keep_weights=true"):
        repro.load_model(train("dropped", "run.keep_weights=false"))
    # As earlier releases kept them.
    in_checkpoint = train("old", "run.keep_weights=false", "run.keep_checkpoints=true")
    assert torch.equal(repro.load_model(in_checkpoint).embedding, model.embedding)
    (kept / "weights.npz").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"weights\.npz is damaged"):
        repro.load_model(kept)


def test_a_config_that_is_cut_anywhere_or_edited_is_refused_or_loads_the_same_model(tmp_path):
    assert run(["train", *TINY, "arch=llama", "loss.output_cap=5", f"out_dir={tmp_path}"]) == 0
    (path,) = tmp_path.glob("runs/*/config.yaml")
    whole, tokens = path.read_text(), torch.arange(8)[None]
    logits = repro.load_model(path.parent)(tokens)
    for length in range(0, len(whole), 13):
        path.write_text(whole[:length])
        try:
            assert torch.equal(repro.load_model(path.parent)(tokens), logits)
            assert length > whole.index("swiglu")
        except UserError as error:
            assert "config.yaml" in str(error)
    path.write_text(whole.replace("output_cap: 5", "output_cap: 6"))
    with pytest.raises(UserError, match=r"config\.yaml was edited.* loss\.output_cap"):
        repro.load_model(path.parent)


@pytest.mark.slow
def test_the_example_shows_qwen3_as_the_less_sensitive_and_survives_a_kill(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert run([*EXAMPLE, f"out_dir={whole}"]) == 0
    llama, qwen3 = read_strict_json(whole / "report/summary.json")["curves"]
    assert (llama["name"], qwen3["name"]) == ("arch.family=llama", "arch.family=qwen3")
    assert qwen3["sensitivity"] < llama["sensitivity"]
    worst = max(results(whole).values(), key=lambda result: result["max_attn_logit"])
    assert (worst["cause"], worst["provenance"]["stack_size"]) == ("attention_logit_growth", 3)
    assert "QK-norm" in worst["evidence"][0]["cure"]

    again = [*EXAMPLE, "arch.family=qwen3", "run.checkpoint_seconds=0.3", f"out_dir={killed}"]
    with subprocess.Popen([*REPRO, *again]) as process:
        while process.poll() is None and len(list(killed.glob("runs/*/checkpoint-*"))) < 3:
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert run(again) == 0
    assert len(results(killed)) == 3
    for name, result in results(killed).items():
        assert result["provenance"]["resumed_at"]
        logs = [
            (folder / "runs" / name / "metrics.jsonl").read_text() for folder in (whole, killed)
        ]
        assert logs[0] == logs[1]
