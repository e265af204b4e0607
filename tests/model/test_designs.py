"""Block designs, against the models of `transformers` on the same weights."""

import pytest
import torch
import transformers
from helpers import NORMS, tiny_config
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import run, with_lr
from torch.utils.flop_counter import FlopCounterMode

from repro import Block, Variant
from repro.custom.summary import summarise
from repro.errors import UserError
from repro.model.attention import eager
from repro.model.build import build_model
from repro.sweep.assembly import make_stack
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine

VOCAB, WIDTH, HEADS = 256, 32, 4
SHAPE = (f"model.width={WIDTH}", f"model.heads={HEADS}")
LLAMA_NAMES = {
    "embedding": "model.embed_tokens.weight", "head": "lm_head", "final_norm": "model.norm",
    "blocks": "model.layers", ".gain": ".weight", "variant.": "",
    "attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm",
    "attention_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm",
    ".attention.": ".self_attn.", ".out.": ".o_proj.",
    **{f".{name}.": f".{name}_proj." for name in "qkv"},
    **{f".{name}.": f".mlp.{name}_proj." for name in ("up", "down", "gate")},
}  # fmt: skip
GPT2_NAMES = {
    "embedding": "transformer.wte.weight", "positions": "transformer.wpe.weight",
    "head": "lm_head", "final_norm": "transformer.ln_f", "blocks": "transformer.h",
    ".gain": ".weight", "_bias": ".bias", "attention_norm": "ln_1", "mlp_norm": "ln_2",
    "attention.out": "attn.c_proj", ".up.": ".mlp.c_fc.", ".down.": ".mlp.c_proj.",
    **{f"attention.{name}.": "attn.c_attn." for name in "qkv"},
}  # fmt: skip


def their_tensor(tensors, name, family):
    """The view of their tensors that corresponds to our parameter."""
    theirs = name
    for old, new in (GPT2_NAMES if family == "gpt2" else LLAMA_NAMES).items():
        theirs = theirs.replace(old, new)
    tensor = tensors[theirs]
    if "c_attn" in theirs:
        tensor = tensor.chunk(3, -1)["qkv".index(name.split(".")[3][0])]
    return tensor.T if ".c_" in theirs and tensor.ndim == 2 else tensor


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("family", "overrides", "kv_heads"),
    [
        ("llama", "arch=llama", 2),
        ("qwen3", "arch=llama norm=rmsnorm", 2),
        ("olmo2", "arch=olmo2 norm=rmsnorm_full", 1),
        ("gpt2", "arch=gpt2", HEADS),
    ],
)
def test_logits_and_gradients_match_transformers(family, overrides, kv_heads, tied):
    switches = (f"model.kv_heads={kv_heads}", f"model.tie_embeddings={tied}")
    ours = build_model(tiny_config(*SHAPE, *overrides.split(), *switches), VOCAB)
    shape = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    if family != "gpt2":
        shape |= {"intermediate_size": 88, "num_key_value_heads": kv_heads, "head_dim": 8}
        shape |= {"rms_norm_eps": 1e-6, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, max_position_embeddings=16, tie_word_embeddings=tied, **shape
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    weights, random = dict(theirs.named_parameters()), torch.Generator().manual_seed(0)
    assert sum(w.numel() for w in ours.parameters()) == sum(w.numel() for w in weights.values())
    with torch.no_grad():
        for weight in weights.values():
            weight.normal_(float(weight.ndim == 1), 0.2, generator=random)
        for name, weight in ours.named_parameters():
            weight.copy_(their_tensor(weights, name, family))

    tokens = torch.randint(VOCAB, (3, 17), generator=random)
    both = ours(tokens[:, :-1])[0] @ ours.head_weight.T, theirs(tokens[:, :-1]).logits
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)
    for logits in both:
        torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
    grads = {name: weight.grad for name, weight in weights.items()}
    for name, weight in ours.named_parameters():
        expected = their_tensor(grads, name, family)
        torch.testing.assert_close(weight.grad, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("place", ["post", "both"])
def test_the_other_places_of_the_norm_follow_their_definitions(place):
    model = build_model(tiny_config(f"arch.norm_place={place}"), VOCAB)
    model.initialise(0)
    block, x = model.blocks[0], torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    actual, _ = block(x, model.rope, eager)

    def norm(x):
        return torch.nn.functional.layer_norm(x, [16], eps=1e-6)

    for sublayer in (lambda x: block.attention(x, model.rope, eager)[0], block.mlp):
        x = norm(x + sublayer(x)) if place == "post" else x + norm(sublayer(norm(x)))
    torch.testing.assert_close(actual, x)


@pytest.mark.slow
@settings(max_examples=14)
@given(
    st.sampled_from(["llama", "olmo2", "gpt2"]),
    st.sampled_from([norm for norm in NORMS if norm != "kappa"]),
    st.sampled_from(["pre", "post", "after", "both"]),
    st.sampled_from(["optim=adamw", "optim=muon", "model.gate=true", "loss.center=true"]),
)
def test_designs_combine_with_variants_optimisers_and_probes_in_stacks(
    corpus, arch, norm, place, switch
):
    config = tiny_config(
        f"arch={arch}", f"norm={norm}", f"arch.norm_place={place}", switch, "model.kv_heads=1",
        "train.steps=3", "model.depth=1",
    )  # fmt: skip
    (alone,), (_, stacked) = run([config], corpus), run([with_lr(config, 0.1), config], corpus)
    assert stacked.final_loss == pytest.approx(alone.final_loss, rel=1e-4)
    assert stacked.final_loss < stacked.init_loss
    assert torch.tensor(stacked.probes[-1]["qk_top_singular"]).shape == (1, 2)


@pytest.mark.parametrize("overrides", ["arch=gpt2", "arch=llama model.kv_heads=1"])
def test_qk_clip_brings_each_head_to_tau_with_biases_and_shared_keys(overrides):
    model = build_model(tiny_config("norm=qk_clip", "norm.tau=0.5", *overrides.split()), VOCAB)
    model.initialise(0)
    tokens = torch.arange(16)[None]
    with torch.no_grad():
        for weight in (w for name, w in model.named_parameters() if name.endswith("_bias")):
            weight.fill_(0.3)
        before = model(tokens)[1]["after_step_logit"]
        for name, new in model.after_step(before).items():
            model.get_parameter(name).copy_(new)
    assert before[0].min() > 1
    torch.testing.assert_close(model(tokens)[1]["after_step_logit"][0], torch.tensor([0.5, 0.5]))


def test_size_and_flops_are_those_that_torch_counts():
    config = tiny_config("arch=llama", "model.kv_heads=1", "model.tie_embeddings=true")
    model = build_model(config, VOCAB)
    with FlopCounterMode(display=False) as counter:
        (model(torch.zeros(1, 16, dtype=torch.long))[0] @ model.head_weight.T).sum().backward()
    counted = summarise(config, VOCAB)
    assert 16 * counted.flops_per_token == counter.get_total_flops()
    assert counted.size == 2 * (2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 40)


class Parallel(Block):
    def forward(self, x, rope, kernel):
        attended, max_logit = self.attention(self.attention_norm(x), rope, kernel)
        return x + attended + self.mlp(self.mlp_norm(x)), max_logit


class TorchLinear(Variant):
    def linear(self, fan_in, fan_out):
        return torch.nn.Linear(fan_in, fan_out)


class FrozenGain(Variant):
    def __init__(self, shape):
        super().__init__(shape)
        self.gain = torch.nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, q, k):
        return self.gain * q, k


def test_a_new_block_is_one_class(corpus):
    usual, parallel = (
        run([tiny_config(*overrides)] * 2, corpus)[1]
        for overrides in ([], ["arch.block=test_designs.Parallel"])
    )
    assert usual.init_loss != parallel.init_loss > parallel.final_loss
    assert usual.probes[0]["entropy"][0] == parallel.probes[0]["entropy"][0]


def test_a_variants_frozen_parameter_neither_trains_nor_decays(corpus):
    decay = "optim.weight_decay=0.1"
    frozen = make_stack([tiny_config("norm._target_=test_designs.FrozenGain", decay)] * 2, corpus)
    plain = make_stack([tiny_config(decay)] * 2, corpus)
    for _ in range(3):
        torch.testing.assert_close(frozen.train_step(), plain.train_step())
    assert frozen.weights()["blocks.0.attention.variant.gain"].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.kv_heads=3", "kv_heads=3 must divide"),
        ("arch=gpt2 model.norm_after_rope=true", "needs RoPE"),
        ("arch=gpt2 optim.head_lr_factor=0.1", "tied to the embedding"),
        ("arch.mpl=swiglu", "Did you mean arch.mlp"),
        ("arch.factory=a.b", "Use arch=custom"),
        ("arch=custom", "needs arch.factory"),
        ("arch=custom arch.factory=a.b norm=l2", "norm=l2 cannot change the model"),
        ("arch.block=torch.nn.Linear", "subclass of repro.Block"),
        ("optim.schedule=wds", "one of cosine, wsd"),
        ("optim.schedule=wsd optim.warmup=0.9", "more than all the steps"),
        ("norm._target_=test_designs.TorchLinear", "Return a repro.model.layers.Linear"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        make_cells([tiny_config(*overrides.split())], this_machine())


class WithTorchLinear(Block):
    def __init__(self, config, *rest):
        super().__init__(config, *rest)
        self.extra = torch.nn.Linear(config.width, config.width, bias=False)
        self.scale = torch.nn.Parameter(torch.ones(1, config.width))

    def forward(self, x, rope, kernel):
        x, max_logit = super().forward(x, rope, kernel)
        return x + self.scale * self.extra(x), max_logit


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_torch_linear_in_a_block_counts_like_any_matrix(corpus, precision):
    config = tiny_config(
        "arch.block=test_designs.WithTorchLinear", "optim.mup_base_width=2", "optim.warmup=0",
        "optim.weight_decay=0", "optim.schedule=constant", f"train.precision={precision}",
    )  # fmt: skip
    assert summarise(config, VOCAB).size == 2 * (12 + 1) * 16 * 16
    stack = make_stack([config], corpus)
    before = {name: weight.clone() for name, weight in stack.weights().items()}
    stack.train_step()
    # Adam's first step is the LR.
    for name, factor in (("up.weight", 2 / 16), ("extra.weight", 2 / 16), ("scale", 1)):
        step = stack.weights()[f"blocks.0.{name}"] - before[f"blocks.0.{name}"]
        assert step.abs().max().item() == pytest.approx(factor * config.optim.lr, rel=1e-3)
    assert "blocks.1.extra.weight" in stack.probe()[0]["relative_step"]


class Dropping(Block):
    def mlp(self, x):
        return torch.nn.functional.dropout(super().mlp(x), 0.5, self.training)


def test_a_blocks_dropout_follows_the_seed_also_after_resuming(corpus):
    config = tiny_config("arch.block=test_designs.Dropping")
    assert "random" in summarise(config, 256).behaviour.cannot_stack
    whole, resumed = make_stack([config], corpus), make_stack([config], corpus)
    whole.train_step()
    resumed.restore(1, [whole.export(0)])
    expected = whole.train_step()["loss"]
    torch.rand(1)
    assert resumed.train_step()["loss"] == expected
