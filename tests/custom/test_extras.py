"""Auxiliary losses, scalars and routers."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, TINY, tiny_config
from test_page import CHROMIUM, browser, opened  # noqa: F401
from test_trainer import DATA, record
from torch import nn

import repro
from repro.cli.main import run
from repro.config.schema import Config
from repro.custom.build import make_model
from repro.custom.summary import summarise
from repro.data.batches import training_batch, validation_windows
from repro.errors import UserError
from repro.store.metric_names import flatten_probe
from repro.store.run_folder import PROBES
from repro.sweep.assembly import make_stack
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine
from repro.sweep.registration import register

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
HF = ("arch=custom", "arch.factory=test_extras.mixture", "loss.z_loss=0")
NET = ("arch=custom", "arch.factory=test_extras.Net")
BLOCK = ("arch.block=test_extras.Routed", "loss.z_loss=0")


def mixture(vocab_size, seq_len, width, depth, heads, family="mixtral", weight=0.5, wrap=False):
    sizes = {"vocab_size": vocab_size, "hidden_size": width, "intermediate_size": width}
    sizes |= {"num_hidden_layers": depth, "num_attention_heads": heads, "num_experts_per_tok": 2}
    sizes |= {"num_key_value_heads": heads, "use_cache": False, "initializer_range": 0.3}
    own = {"num_local_experts": 4, "router_aux_loss_coef": weight}
    if family == "deepseek_v3":
        own = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
        own |= {"moe_intermediate_size": 8, "q_lora_rank": 8, "kv_lora_rank": 8}
    config = transformers.AutoConfig.for_model(family, **sizes, **own)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias[0] = -1.0
    return LogitsAlone(model) if wrap else model


class LogitsAlone(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens).logits


class Net(nn.Module):
    def __init__(self, vocab_size, seq_len, width, depth, heads, form="right"):
        super().__init__()
        self.form, self.tokens = form, nn.Embedding(vocab_size, width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, vocab_size)

    def forward(self, tokens):
        x = self.mix(self.tokens(tokens))
        self.aux_loss = loss = x.square().mean()
        forms = {"right": loss, "detached": loss.detach(), "vector": x[0, 0], "kept": None}
        return SimpleNamespace(logits=self.head(x), aux_loss=forms[self.form])


class Routed(repro.Block):
    """Takes two of four experts, and repeats a choice for its balancing loss."""

    def __init__(self, config, variant, arch):
        super().__init__(config, variant, arch)
        self.router = nn.Linear(config.width, 4)
        self.experts = nn.Parameter(torch.randn(4, config.width, config.width) / 4)

    def forward(self, x, rope, kernel):
        x, max_logit = super().forward(x, rope, kernel)
        logits = self.router(x)
        top, self.chosen = logits.softmax(-1).topk(2)
        gates = torch.zeros_like(logits).scatter(-1, self.chosen, top)
        x = x + torch.einsum("bte,ecd,btd->btc", gates, self.experts, x)
        extras = {"aux_loss": logits.softmax(-1).topk(2)[0].mean(), "router_logits": logits}
        return x, max_logit, extras | {"scalars": {"size": x.abs().mean()}}


def first_step(stack, run_index):
    """Returns a run's signals by name, and its gradients."""
    (row,) = stack.read([stack.train_step()])[run_index]
    return row, stack.layout.views(stack.grads[run_index])


def shares(chosen):
    return (torch.bincount(chosen.flatten(), minlength=4) / chosen.numel()).tolist()


def test_a_mixtrals_gradients_are_those_of_transformers_own_loss(corpus):
    stack = make_stack([tiny_config(*HF, "seed=1"), tiny_config(*HF)], corpus)
    signals, grads = first_step(stack, 1)
    torch.manual_seed(0)
    model = mixture(256, 16, 16, 2, 2)
    windows = torch.from_numpy(training_batch(corpus.train, 0, 1, 4, 16))
    targets = windows[:, 1:].contiguous()
    output = model(windows[:, :-1], labels=targets, shift_labels=targets, output_router_logits=True)
    output.loss.backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(grads[f"user.{name}"], weight.grad, rtol=1e-4, atol=1e-6)
    assert signals["loss"] == pytest.approx(F.cross_entropy(output.logits.mT, targets).item())
    assert signals["aux_loss"] == pytest.approx(0.5 * output.aux_loss.item())
    counted = summarise(tiny_config(*HF), 256)
    assert counted.size - counted.active_size == 2 * 2 * 3 * 16 * 16


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_the_load_is_what_the_experts_were_given_even_with_a_bias(corpus, family):
    (probe,) = make_stack([tiny_config(*HF, f"arch.family={family}")], corpus).probe()
    torch.manual_seed(0)
    model, given = mixture(256, 16, 16, 2, 2, family), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: given.append(inputs[1]))
    tokens = torch.from_numpy(validation_windows(corpus.val, 4, 16))[:, :-1]
    logits = torch.stack(model(tokens, output_router_logits=True).router_logits)
    assert probe["expert_load"] == [*map(shares, given)]
    assert probe["idle_experts"] == [sum(x < 0.01 for x in shares(each)) for each in given]
    assert family == "mixtral" or min(probe["idle_experts"]) >= 1
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean(1)
    assert probe["router_entropy"] == pytest.approx(entropy.tolist(), rel=1e-4)
    assert probe["max_router_logit"] == pytest.approx(logits.amax((1, 2)).tolist(), rel=1e-4)
    assert flatten_probe(probe)["expert_load/L1E3"] == probe["expert_load"][1][3]


def test_a_blocks_losses_scalars_and_routers_are_those_of_a_plain_pass(corpus):
    plain = tiny_config(*BLOCK, "train.accumulation=2")
    stack = make_stack(
        [plain, tiny_config(*BLOCK, "train.accumulation=2", "loss.router_z=0.3")], corpus
    )
    model, given = make_model(plain, 256), []
    model.initialise(0)
    model(torch.from_numpy(validation_windows(corpus.val, 4, 16))[:, :-1])
    assert stack.probe()[1]["expert_load"] == [shares(block.chosen) for block in model.blocks]

    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, outputs: given.append(outputs[2]))
    windows = torch.from_numpy(training_batch(corpus.train, 0, 1, 4, 16))
    loss = F.cross_entropy((model(windows[:, :-1])[0] @ model.head_weight.T).mT, windows[:, 1:])
    z_loss = torch.stack([each["router_logits"] for each in given]).logsumexp(-1).square().mean()
    (loss + sum(each["aux_loss"] for each in given) + 0.3 * z_loss).backward()
    signals, grads = first_step(stack, 1)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(grads[name], weight.grad, rtol=1e-3, atol=1e-5)
    assert signals["loss"] == pytest.approx(loss.item())
    assert signals["scalars/size/L1"] == pytest.approx(given[1]["scalars"]["size"].item())
    assert summarise(plain, 256).size - summarise(plain, 256).active_size == 2 * 2 * 16 * 16


@pytest.mark.slow
@pytest.mark.parametrize(("block", "captures"), [("test_extras.Routed", 0), ("repro.Block", 1)])
def test_a_block_with_extras_never_enters_a_cuda_graph(corpus, monkeypatch, block, captures):
    monkeypatch.setattr(Config, "tries_graph", True)
    tried = []
    monkeypatch.setattr("repro.gpu.stack.checked_replay", lambda *given: tried.append(given))
    stack = make_stack(
        [tiny_config(f"arch.block={block}", "run.attention=fused", "train.batch_size=1")], corpus
    )
    for _ in range(3):
        stack.train_step()
    assert len(tried) == captures


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*NET, "arch.form=detached"), "no gradient"),
        ((*NET, "arch.form=vector"), r"one number, but is of shape \[16\]"),
        ((*NET, "arch.form=kept"), "aux_loss would be dropped"),
        ((*HF, "arch.wrap=true"), "balancing loss, which its output drops"),
        (("loss.router_z=1e-3",), "loss.router_z needs router_logits"),
    ],
)
def test_a_loss_that_would_not_train_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        make_cells([tiny_config(*overrides)], this_machine())


def test_a_run_that_dropped_its_auxiliary_loss_is_not_reused(tmp_path):
    def cell():
        cells = make_cells([tiny_config(*NET, f"out_dir={tmp_path}")], this_machine())
        register(cells)
        return cells[0]

    first = cell()
    assert cell().folder == first.folder
    (first.folder.path / "fingerprint.json").unlink()  # as 0.2.0 left it
    second = cell()
    assert second.folder != first.folder and cell().folder == second.folder


def test_the_callback_counts_the_real_tokens_of_every_micro_batch(tmp_path):
    torch.manual_seed(0)
    model, given, masks = mixture(256, 32, 16, 1, 2), [], []
    model.config.output_router_logits = True
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, inputs: given.append(inputs[1]))
    model.register_forward_pre_hook(
        lambda _, args, named: masks.append(named["attention_mask"]), with_kwargs=True
    )
    arguments = {"max_steps": 1, "gradient_accumulation_steps": 2}
    recorder = record(tmp_path, model=model, given={"train_dataset": DATA[:8]}, **arguments)
    (probe,) = recorder.folder.read(PROBES)
    real = torch.cat(given)[torch.cat(masks).flatten().bool()]
    assert len(real) < 8 * 32 and probe["expert_load"][0] == pytest.approx(shares(real))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    out_dir, folder = tmp_path_factory.mktemp("balancing"), ROOT / "examples/own_mixture"
    command = ["train", "-m", "--config-dir", str(folder), "experiment=balancing", "optim.lr=3e-2"]
    assert run([*command, *TINY[-1:], "train.steps=40", "run.workers=1", f"out_dir={out_dir}"]) == 0
    return out_dir


@pytest.mark.slow
def test_in_the_example_balancing_leaves_fewer_experts_idle(example):
    runs, steps, heads = repro.load_runs(example)
    last = (
        steps[steps.step == 40]
        .set_index("run")
        .loc[runs.sort_values("arch.arguments.balancing").run]
    )
    without, balanced = last.filter(like="idle_experts").sum(axis=1)
    assert balanced < without
    assert np.allclose(last.filter(like="expert_load/L1").sum(axis=1), 1)
    assert math.isnan(last.aux_loss.iloc[0])
    assert last.aux_loss.iloc[1] == pytest.approx(0.1 * last["scalars/balancing_loss"].iloc[1])
    assert "expert_load" not in heads and (runs.active_size < runs["size"]).all()


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_the_page_maps_the_load_and_plots_the_scalars(example, browser):  # noqa: F811
    folder = next((example / "runs").iterdir())
    probes = [json.loads(line) for line in (folder / PROBES).read_text().splitlines()]
    with opened(browser, example / "report/index.html") as page:
        page.evaluate(f"location.hash = '#run={folder.name}'")
        load = page.wait_for_selector(".expert-load.js-plotly-plot")
        shown = load.evaluate("node => node.data[0].customdata.map((row) => row.at(-1))")
        assert shown == pytest.approx(np.ravel(probes[-1]["expert_load"]), rel=1e-3)
        text = page.inner_text("#run")
        assert "balancing_loss" in text and "max_router_logit" in text and "A token uses" in text


def test_a_mixture_that_is_too_shallow_for_a_router_trains(corpus):
    """DeepSeek-V4's first three layers route by a hash."""
    stack = make_stack([tiny_config("arch=custom", "arch.factory=test_extras.shallow")], corpus)
    signals = stack.train_step()
    assert signals["loss"].isfinite() and "aux_loss" not in signals


def shallow(vocab_size, seq_len, width, depth, heads):
    config = transformers.AutoConfig.for_model(
        "deepseek_v4", vocab_size=vocab_size, hidden_size=32, moe_intermediate_size=16,
        num_hidden_layers=depth, num_attention_heads=2, num_key_value_heads=2, head_dim=16,
        n_routed_experts=4, num_experts_per_tok=2, max_position_embeddings=64, use_cache=False,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)
