from types import SimpleNamespace

import pytest
import reference
import torch
from helpers import NORMS, ROOT, tiny_config
from stacks import first_hyper

from repro.gpu.tuning import JoinedAttention, tune
from repro.model.attention import eager
from repro.model.build import build_model
from repro.model.gelu import rational_gelu
from repro.model.layers import rope_table
from repro.model.loss import Loss
from repro.sweep.assembly import make_stack

VOCAB = 23
SWITCHES = [
    "norm=layernorm model.norm_after_rope=true",
    "norm=layernorm norm.gain=false",
    "norm=l2 norm.gain=false",
    "model.gate=true",
    "loss.output_cap=2",
    "loss.z_loss=0.1 loss.mu_loss=0.5 plant.logit_push=0.2",
]


def random_model(config, qk_scale=1.0):
    """Gains are moved off 1, where a misplaced one would go unnoticed."""
    model = build_model(config, VOCAB)
    model.initialise(0)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.mul_(0.5 + torch.rand(parameter.shape, generator=generator))
            if name.endswith((".q.weight", ".k.weight")):
                parameter.mul_(qk_scale)
    return model


def stack_of(config, model):
    """Two runs with the model's weights, and a leaf over them."""
    stack = make_stack([config] * 2, SimpleNamespace(vocab_size=VOCAB))
    stack.buffers = {name: buffer.repeat(2, 1) for name, buffer in model.named_buffers()}
    return stack, stack.layout.flatten(dict(model.named_parameters())).repeat(2, 1).requires_grad_()


def tokens(*shape):
    return torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize("qk_scale", [1.0, 30.0], ids=["ordinary", "huge-logits"])
@pytest.mark.parametrize("overrides", [f"norm={name}" for name in NORMS] + SWITCHES)
def test_loss_and_gradients_of_a_stack_match_the_float64_reference(overrides, qk_scale):
    config = tiny_config(*overrides.split())
    model, windows = random_model(config, qk_scale), tokens(2, 2, 17)
    stack, flat = stack_of(config, model)
    objective, cross_entropy, _ = stack.forward(flat, windows, first_hyper(stack.configs))
    grads = stack.layout.views(torch.autograd.grad(objective.sum(), flat)[0])

    weights = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
    expected, expected_cross_entropy = reference.objective(weights, windows[1], config)
    expected.backward()
    # Rounding a logit of 1e3 to fp32 moves its softmax weight by 1e-4.
    saturated = qk_scale > 1 or "kappa" in overrides
    assert cross_entropy[1].mean().item() == pytest.approx(expected_cross_entropy.item(), rel=2e-5)
    total = torch.cat([weight.grad.flatten() for weight in weights.values()]).norm()
    for name, weight in weights.items():
        error = (grads[name][1] - weight.grad).norm()
        assert error <= (2e-2 if saturated else 1e-4) * weight.grad.norm() + 1e-6 * total, name


@pytest.mark.parametrize("norm", NORMS)
def test_outputs_match_the_reference_in_float64_with_logits_of_a_million(norm):
    config = tiny_config(f"norm={norm}")
    model, sequence = random_model(config, qk_scale=1e3).double(), tokens(16)
    for linear in model.linears().values():
        linear.after_init()
    expected, max_logits = reference.logits(dict(model.named_parameters()), sequence, config)
    torch.testing.assert_close(model.head(model(sequence[None])[0])[0], expected, atol=2e-4, rtol=0)
    if norm in ("none", "softcap"):
        assert max(max_logits[0]) > 1e6


@pytest.mark.parametrize("qk_scale", [1.0, 1e3])
@pytest.mark.parametrize("norm", NORMS)
def test_the_future_does_not_reach_the_past(norm, qk_scale):
    model, sequence = random_model(tiny_config(f"norm={norm}"), qk_scale), tokens(1, 16)
    changed = sequence.clone()
    changed[:, 9:] = (changed[:, 9:] + 1) % VOCAB
    before, after = model(sequence)[0], model(changed)[0]
    assert torch.equal(before[:, :9], after[:, :9])
    assert not torch.allclose(before[:, 9], after[:, 9])


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_attention_matches_transformers(family):
    from transformers.models.gemma2 import modeling_gemma2 as gemma
    from transformers.models.qwen3 import modeling_qwen3 as qwen

    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    shape |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    if family == "qwen3":
        ours = random_model(tiny_config("norm=rmsnorm")).blocks[0].attention
        config = qwen.Qwen3Config(**shape, rms_norm_eps=1e-6, attn_implementation="eager")
        theirs, rotary = qwen.Qwen3Attention(config, 0), qwen.Qwen3RotaryEmbedding(config)
        theirs.q_norm.weight, theirs.k_norm.weight = (
            ours.variant.q_norm.gain,
            ours.variant.k_norm.gain,
        )
    else:
        # Large enough for the cap to matter.
        ours = random_model(tiny_config("norm=softcap"), qk_scale=6).blocks[0].attention
        config = gemma.Gemma2Config(**shape, query_pre_attn_scalar=8, attn_implementation="eager")
        theirs, rotary = gemma.Gemma2Attention(config, 0), gemma.Gemma2RotaryEmbedding(config)
    for own, other in {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "o_proj"}.items():
        getattr(theirs, other).weight = getattr(ours, own).weight

    x = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    mask = torch.full((16, 16), -torch.inf).triu(1)[None, None]
    angles = rotary(x, torch.arange(16)[None])
    expected, _ = theirs(x, position_embeddings=angles, attention_mask=mask)
    actual, _ = ours(x, rope_table(16, 8), eager)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides", ["arch=gpt2", "arch=llama model.kv_heads=1 norm=rmsnorm", "norm=sigma_reparam"]
)
def test_the_forms_for_a_gpu_change_only_rounding(overrides):
    config, windows = tiny_config(*overrides.split()), tokens(2, 2, 17)
    model, outcomes = random_model(config), []
    for is_tuned in (False, True):
        stack, flat = stack_of(config, model)
        if is_tuned:
            tune(stack, memory=2**36)
        objective, losses, _ = stack.forward(flat, windows, first_hyper(stack.configs))
        outcomes.append([objective, losses, *torch.autograd.grad(objective.sum(), flat)])
    assert isinstance(stack.model.blocks[0].attention, JoinedAttention) == (
        "sigma" not in overrides
    )
    assert VOCAB % 64, "the head is not padded"
    torch.testing.assert_close(*outcomes)


def test_bf16_attention_has_fp32_logits_and_the_float64_gradients():
    variant = random_model(tiny_config("norm=qk_clip")).variants[0]
    inputs = torch.randn(3, 2, 2, 16, 8, generator=torch.Generator().manual_seed(0))
    narrow = inputs.bfloat16().requires_grad_()
    wide = narrow.detach().double().requires_grad_()
    output, max_logit = eager(*narrow, variant)
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True)
    logits = (wide[0] @ wide[1].mT).tril() / 8**0.5
    torch.testing.assert_close(max_logit, logits.amax((0, 2, 3)).float(), rtol=1e-6, atol=0)
    output.float().square().sum().backward(), expected.square().sum().backward()
    for grad, wanted in zip(narrow.grad, wide.grad, strict=True):
        assert (grad - wanted).norm() < 0.01 * wanted.norm()


def test_the_rational_gelu_and_its_slope_match_float64():
    far = torch.logspace(1, 37, 37)
    x = torch.cat([torch.linspace(-10, 10, 400_001), far, -far]).requires_grad_()
    wide = x.detach().double().requires_grad_()
    value, expected = rational_gelu(x), wide * torch.special.ndtr(wide)
    value.sum().backward(), expected.sum().backward()
    assert ((value - expected).abs() <= 1e-6 * wide.abs()).all()
    assert (x.grad - wide.grad).abs().max() < 1e-6
    assert not rational_gelu(torch.tensor([torch.nan, torch.inf])).isfinite().any()


def test_variants_start_from_the_same_weights():
    plain = dict(random_model(tiny_config()).named_parameters())
    for norm in NORMS:
        model = random_model(tiny_config(f"norm={norm}", "model.gate=true"))
        other = dict(model.named_parameters())
        assert all(torch.equal(w, other[name]) for name, w in plain.items() if w.ndim == 2)


def test_initial_weights_have_the_recipes_spread():
    model = build_model(tiny_config("model.width=256"), 512)
    model.initialise(0)
    assert model.embedding.std().item() == pytest.approx(1 / 16, rel=0.02)
    down = model.blocks[0].down.weight
    assert down.std().item() == pytest.approx(1 / 32, rel=0.02)
    assert down.abs().max() <= 2.3 / 32


@pytest.mark.parametrize("preset", [path.stem for path in (ROOT / "configs/model").glob("*.yaml")])
def test_presets_have_the_size_in_their_name(preset):
    from repro.config.compose import compose, make_loader, to_config

    config = to_config(compose(make_loader(), [f"model={preset}"]))
    with torch.device("meta"):
        counted = sum(p.numel() for p in build_model(config, 8).blocks.parameters() if p.ndim == 2)
    name = preset.partition("_")[0]
    assert counted == (12 + config.model.gate) * config.model.width**2 * config.model.depth
    assert counted == pytest.approx(float(name[:-1]) * {"k": 1e3, "m": 1e6}[name[-1]], rel=0.11)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_chunked_loss_is_cross_entropy_and_keeps_no_logits(cap):
    torch.manual_seed(0)
    hidden, head = torch.randn(2, 50, 4).requires_grad_(), torch.randn(2, 300, 4).requires_grad_()
    targets, saved = torch.randint(300, (2, 50)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        losses, log_z = Loss(torch.float32, cap, max_logits=7 * 300).through_head(
            hidden, head, targets
        )
    assert max(saved, default=0) <= head.numel()

    logits = hidden.double() @ head.double().mT
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    expected = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    torch.testing.assert_close(losses, expected.float())
    grads = torch.autograd.grad((losses + log_z**2).mean(), [hidden, head])
    wanted = torch.autograd.grad((expected + logits.logsumexp(-1) ** 2).mean(), [hidden, head])
    torch.testing.assert_close(grads, wanted)
