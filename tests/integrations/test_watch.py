import copy
import io
import math
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import repro
from repro.errors import UserError

pytestmark = pytest.mark.filterwarnings("error:repro.watch")


def entropy_of(attentions, real=None):
    per_query = torch.special.entr(torch.stack(attentions).double()).sum(-1)
    real = torch.ones(per_query.shape[1], per_query.shape[3]) if real is None else real
    return ((per_query * real[:, None]).sum((1, 3)) / real.sum()).float()


def compare_with_transformers(model, padding=None, **inputs):
    model.eval().set_attn_implementation("sdpa")
    with torch.no_grad():
        with repro.watch(model, padding) as seen:
            model(**inputs)
        model.set_attn_implementation("eager")
        attentions = model(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(seen.entropy, entropy_of(attentions, padding), atol=1e-4, rtol=0)
    return seen


@pytest.mark.slow
def test_pretrained_gpt2():
    from transformers import AutoModel, AutoTokenizer

    name = "openai-community/gpt2"
    model, projections = AutoModel.from_pretrained(name), []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, out: projections.append(out))
    text = "At a high learning rate, attention logits grow until the softmax saturates."
    seen = compare_with_transformers(
        model, **AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    )
    q, k, _ = torch.stack(projections[:12])[:, 0].double().unflatten(-1, (3, 12, 64)).unbind(2)
    logits = torch.einsum("lthd,lshd->lhts", q, k) / 8
    expected = (logits + torch.full(logits.shape[2:], -math.inf).triu(1)).amax((2, 3))
    torch.testing.assert_close(seen.max_logit, expected.float(), atol=1e-4, rtol=1e-6)


SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.3}


@pytest.mark.parametrize("exclude_padded_queries", [False, True])
def test_a_padded_batch_through_an_encoder(exclude_padded_queries):
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    mask = (torch.arange(12) < torch.tensor([[12], [7], [3]])).long()
    inputs = {"input_ids": torch.randint(50, (3, 12)), "attention_mask": mask}
    compare_with_transformers(
        BertModel(BertConfig(**SMALL)), mask if exclude_padded_queries else None, **inputs
    )


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize("left_padded", [False, True])
def test_grouped_query_models(family, left_padded):
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    window = {"sliding_window": 5} if family == "mistral" else {}
    config = AutoConfig.for_model(family, **SMALL, num_key_value_heads=2, head_dim=8, **window)
    mask = (torch.arange(12) >= torch.tensor([[0], [4]])).long() if left_padded else None
    inputs = {"input_ids": torch.randint(50, (2, 12)), "attention_mask": mask}
    assert compare_with_transformers(
        AutoModel.from_config(config), mask, **inputs
    ).entropy.shape == (2, 4)


@given(
    st.sampled_from(["none", "causal", "bool", "additive", "keys"]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 0.7]),
    st.integers(2, 6),
    st.integers(2, 6),
)
def test_entropy_is_that_of_the_weights_that_torch_applies(kind, kv_heads, scale, queries, keys):
    torch.manual_seed(queries * keys)
    q, k = torch.randn(2, 4, queries, 8), torch.randn(2, kv_heads, keys, 8)
    masks = {
        "bool": (torch.rand(queries, keys) > 0.5).index_fill(1, torch.tensor(0), True),
        "additive": torch.randn(1, 4, queries, keys),
        "keys": (torch.arange(keys) < torch.tensor([keys, 1])[:, None])[:, None, None],
    }
    with repro.watch(nn.Identity()) as seen:
        # With the identity as values, the output is the weights.
        weights = F.scaled_dot_product_attention(
            q, k, torch.eye(keys).expand(2, kv_heads, -1, -1), masks.get(kind),
            is_causal=kind == "causal", scale=scale, enable_gqa=True,
        )  # fmt: skip
    torch.testing.assert_close(seen.entropy, entropy_of([weights]))
    logits = q @ k.repeat_interleave(4 // kv_heads, 1).mT * (scale or 8**-0.5)
    torch.testing.assert_close(
        seen.max_logit[0], logits.masked_fill(weights == 0, -math.inf).amax((0, 2, 3))
    )


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(3)
        )
        self.reentrant = reentrant

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_outputs_and_gradients_are_unchanged_under_checkpointing_and_dropout(reentrant):
    model, x = Checkpointed(reentrant), torch.randn(2, 5, 8, requires_grad=True)

    def step():
        torch.manual_seed(0)
        model.zero_grad()
        out = model(x)
        out[..., 0].sum().backward()
        return [out, *(p.grad for p in model.parameters())]

    expected = step()
    with pytest.warns(UserWarning, match="dropped 1"), repro.watch(model) as seen:
        step()
        actual = step()
    assert all(map(torch.equal, actual, expected))
    assert seen.max_logit.shape == (3, 2)
    flat = seen.as_dict()
    assert flat["entropy/L2H1"] == seen.entropy[2, 1].item()
    assert all(isinstance(value, float) for value in flat.values())


def test_a_compiled_model_is_watched_through_its_eager_code():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), torch.randn(2, 5, 8)
    compiled = torch.compile(layer, backend="eager")
    compiled(x)
    with repro.watch(compiled) as seen:
        compiled(x)
    weights = layer.self_attn(x, x, x, average_attn_weights=False)[1]
    torch.testing.assert_close(seen.entropy, entropy_of([weights]))


def test_seeing_no_attention_is_an_error_that_names_the_fix():
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="sdpa"), repro.watch(model) as seen:
        model(torch.ones(2))
    with pytest.raises(UserError, match="attn_implementation='sdpa'"):
        seen.as_dict()


@pytest.mark.slow
def test_importing_it_brings_neither_hydra_nor_wandb():
    code = (
        "import sys, repro; repro.watch, repro.Recorder; "
        "print(sorted({'hydra', 'omegaconf', 'wandb'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4}),
        ("gptj", {"rotary_dim": 4}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
        ("bloom", {}),
        ("mpt", {}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    ],
)
def test_eager_attention_has_the_weights_that_transformers_returns(family, extra):
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    small = {k: v for k, v in SMALL.items() if (family, k) != ("gpt_neo", "num_hidden_layers")}
    extra = extra | ({"num_layers": 2} if family == "gpt_neo" else {})
    config = AutoConfig.for_model(family, **small, **extra)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    mask = (torch.arange(12) >= torch.tensor([[0], [4]])).long()
    with torch.no_grad(), repro.watch(model, mask) as seen:
        out = model(torch.randint(50, (2, 12)), attention_mask=mask, output_attentions=True)
    # A sink takes weight away from the keys.
    shares = [F.normalize(weights, p=1, dim=-1) for weights in out.attentions]
    torch.testing.assert_close(seen.entropy, entropy_of(shares, mask), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:flex_attention called")
def test_gemma_2_has_the_same_logits_before_and_after_its_cap_under_flex_attention():
    from transformers import Gemma2Config, Gemma2Model

    torch.manual_seed(0)
    config = Gemma2Config(
        **SMALL, num_key_value_heads=2, head_dim=16, sliding_window=5, query_pre_attn_scalar=4
    )
    model, tokens, found = Gemma2Model(config).eval(), torch.randint(50, (2, 12)), []
    for kind, cap in (("eager", 2.0), ("flex_attention", 2.0), ("eager", None)):
        model.set_attn_implementation(kind)
        for layer in model.layers:
            layer.self_attn.attn_logit_softcapping = cap
        with torch.no_grad(), repro.watch(model) as seen:
            model(tokens)
        found.append(seen)
    eager, flex, uncapped = found
    assert eager.attention_cap == 2.0
    assert eager.stat("max_logit_capped").max() <= 2 < eager.max_logit.min()
    torch.testing.assert_close(eager.max_logit[0], uncapped.max_logit[0])
    torch.testing.assert_close(flex.record(), eager.record(), atol=1e-4, rtol=1e-4)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def in_blocks(q, k, v):
    blocks = [
        F.scaled_dot_product_attention(
            q[:, :, end - 2 : end], k[:, :, :end], v[:, :, :end], causal_lower_right(2, end)
        )
        for end in (2, 4, 6)
    ]
    return torch.cat(blocks, 2)


def by_hand(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) / 2
    return scores.masked_fill(torch.ones(6, 6).triu(1) == 1, -math.inf).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.attend = nn.Linear(8, 24), attend

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v).transpose(1, 2).flatten(2)


def watched(*attends, run=lambda model, x: model(x), **options):
    torch.manual_seed(0)
    model = nn.Sequential(*map(Layer, attends))
    x = torch.randn(3, 6, 8) * torch.tensor([9, 1, 1])[:, None, None]
    with repro.watch(model, **options) as seen:
        run(model, x)
    return seen


@pytest.mark.parametrize("attend", [in_blocks, by_hand])
def test_the_same_attention_in_another_form_gives_the_same_layers(attend):
    seen, expected = watched(attend, attend), watched(causal, causal)
    assert seen.names == ["0", "1"]
    for name in ("max_logit", "entropy", "saturated", "first_token", "q_norm"):
        torch.testing.assert_close(seen.stat(name), expected.stat(name))


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_micro_batches_pool_to_the_whole_batch_or_the_last_counts(method):
    def in_parts(model, x):
        for part in x.split([1, 2]):
            getattr(model, method)(part)

    pooled = watched(causal, causal, run=in_parts, pool=True)
    torch.testing.assert_close(
        pooled.record(), watched(causal, causal).record(), rtol=1e-6, atol=1e-7
    )
    with pytest.warns(UserWarning, match="dropped 1 earlier.*pool=True"):
        last = watched(causal, causal, run=in_parts)
    assert last.record() == watched(causal, causal, run=lambda model, x: model(x[1:])).record()


def test_shared_weights_make_several_layers_and_a_teacher_makes_none():
    layer, teacher, x = Layer(causal), Layer(causal), torch.randn(2, 6, 8)
    model = nn.Sequential(layer, layer, layer)
    with repro.watch(model) as seen:
        teacher(x), model(x), teacher(x)
    assert seen.names == ["0"] * 3


def edited(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "doubt", "names"),
    [
        (edited, "missed .* in 0: its softmax", ["1"]),
        (lambda q, k, v: (q @ k.mT).relu().softmax(-1) @ v, "missed .* in 0: its softmax", ["1"]),
        (lambda q, k, v: v, "missed .* in 0: it made no", ["1"]),
        (lambda q, k, v: causal(q, k, v) - causal(k, q, v), "several", ["0", "0", "1"]),
    ],
)
def test_a_layer_that_may_be_missed_or_miscounted_is_named(attend, doubt, names):
    with pytest.warns(UserWarning, match=doubt):
        assert watched(attend, causal).names == names


def test_multihead_attention_that_returns_its_weights():
    model, x = nn.MultiheadAttention(8, 2), torch.randn(5, 3, 8)
    with repro.watch(model) as seen:
        _, weights = model(x, x, x, average_attn_weights=False)
    torch.testing.assert_close(seen.entropy, entropy_of([weights]))


@pytest.mark.filterwarnings("ignore:flex_attention called")
def test_a_learned_bias_in_flex_attention_keeps_its_gradient(monkeypatch):
    from torch.nn.attention import flex_attention as flex

    # Its check refuses a backward pass on a CPU, which the unfused code can do.
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.manual_seed(0)
    q, bias = torch.randn(2, 2, 8, 16), torch.randn(8, 8, requires_grad=True)
    weights = (q @ q.mT / 4 + bias).softmax(-1)
    (expected,) = torch.autograd.grad((weights @ q).square().sum(), bias)
    with repro.watch(nn.Identity()) as seen:
        out = flex.flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j])
    out.square().sum().backward()
    torch.testing.assert_close(bias.grad, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(seen.entropy, entropy_of([weights]))


def test_selective_checkpointing_gets_back_its_own_products():
    torch.manual_seed(0)
    model, x = nn.Sequential(Layer(by_hand), Layer(by_hand)), torch.randn(2, 6, 8)

    def gradients():
        contexts = create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])
        out = checkpoint(model, x, use_reentrant=False, context_fn=lambda: contexts)
        return torch.autograd.grad(out.square().sum(), [*model.parameters()])

    with repro.watch(model) as seen:
        actual = gradients()
    assert len(seen.names) == 2
    assert all(map(torch.equal, actual, gradients()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_is_recomputed_as_it_ran_when_backward_comes_after_the_block(reentrant):
    def with_other_dropout(graph, inputs):
        """Stands in for Inductor, which draws other masks than eager code does."""
        return lambda *args: (torch.rand(1), graph(*args))[1]

    torch.manual_seed(0)
    block, x = nn.Sequential(Layer(causal), nn.Dropout()), torch.randn(2, 6, 8, requires_grad=True)
    compiled = torch.compile(block, backend=with_other_dropout if reentrant else "aot_eager")

    def forward(function):
        torch.manual_seed(1)
        x.grad = None
        inner = lambda x: checkpoint(function, x, use_reentrant=reentrant)  # noqa: E731
        return checkpoint(inner, x, use_reentrant=reentrant).square().sum()

    forward(block).backward()
    expected = x.grad
    with repro.watch(block) as seen:
        loss = forward(compiled)
    loss.backward()
    assert torch.equal(x.grad, expected)
    assert seen.names == ["0"]


@pytest.mark.filterwarnings("ignore:flex_attention called")
def test_checkpointed_flex_attention_is_recomputed_as_it_ran(monkeypatch):
    from torch.nn.attention import flex_attention as flex

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    q, bias = torch.randn(2, 2, 8, 16, requires_grad=True), torch.randn(8, 8)
    (expected,) = torch.autograd.grad(((q @ q.mT / 4 + bias).softmax(-1) @ q).square().sum(), q)
    with repro.watch(nn.Identity()):
        out = checkpoint(
            flex.flex_attention, q, q, q, lambda s, b, h, i, j: s + bias[i, j], use_reentrant=False
        )
    out.square().sum().backward()
    torch.testing.assert_close(q.grad, expected, atol=1e-3, rtol=1e-3)


def test_a_model_can_be_copied_and_saved_while_it_is_watched():
    model, x, saved = Layer(causal), torch.randn(2, 6, 8), io.BytesIO()
    with repro.watch(model) as seen:
        out, copied = model(x), copy.deepcopy(model)
        torch.save((model, seen), saved)
    loaded, _ = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert torch.equal(copied(x), out) and torch.equal(loaded(x), out)


def test_printing_ranks_the_heads_against_the_diagnosis_thresholds():
    class Heads(nn.Module):
        def forward(self, q):
            return F.scaled_dot_product_attention(q, q, q, scale=1.0)

    # Each query meets its own key with a logit of `size`, and the others with 0. The threshold is
    # 4 sqrt(16) ln 16 = 44.4. Head 5 has equal logits everywhere, so it is not saturated.
    sizes = torch.tensor([1.0, 2650, 20, 100, math.nan, 0, *[0.5] * 194])
    q = (torch.eye(16) * sizes.sqrt()[:, None, None])[None]
    q[0, 5] = 20
    model = Heads()
    with repro.watch(model) as seen:
        assert "Run a forward pass" in str(seen)
        model(q)
    lines = str(seen).splitlines()
    assert lines[0].startswith("2 of 200 heads collapsed; 1 with a large logit, but not saturated")
    assert [" ".join(line.split()) for line in lines[4:8]] == [
        "0 1 2,650 0.00 100% both: collapsed",
        "0 3 100 0.00 100% both: collapsed",
        f"0 5 6,400 {math.log(16):.2f} 0% logit only",
        "0 2 20 0.00 100% saturation only",
    ]
    assert lines[3].endswith("not finite") and len(lines) < 20 and "above 44.4" in str(seen)


class Keeps(torch.nn.Module):
    """Eager attention that does something else with its scores on the way."""

    def forward(self, q, aside):
        scores = q @ q.mT * 0.25
        self.kept = aside(scores)
        return scores.masked_fill(torch.ones(8, 8).triu(1) > 0, -torch.inf).softmax(-1) @ q


@pytest.mark.parametrize(
    ("aside", "is_followed"),
    [
        (torch.clone, True),
        (lambda x: x.view(2, 8, 8), True),
        (lambda x: [x.clone().mul_(2) * n for n in range(1, 9)], True),
        (lambda x: x.view(2, 8, 8).mul_(2), False),
    ],
)
def test_a_copy_of_the_scores_does_not_hide_them_and_a_change_is_never_missed(aside, is_followed):
    model, q = Keeps(), torch.randn(1, 2, 8, 16)
    with warnings.catch_warnings(action="ignore"), repro.watch(model) as seen:
        model(q, aside)
    assert len(seen.names) == is_followed
    if is_followed:
        assert seen.max_logit[0].tolist() == pytest.approx((q @ q.mT / 4).amax((0, 2, 3)).tolist())


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.mix = torch.nn.Linear(8, 4), torch.nn.Linear(8, 8)

    def forward(self, x):
        weight = self.router(x).softmax(-1).max(-1, keepdim=True).values
        heads = x[:, None]
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0]
        return x + weight * self.mix(attended)


def test_the_stream_and_the_routers_are_measured_on_real_tokens():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), Mixed(), Mixed(), torch.nn.Linear(8, 9))
    model[2].router.bias.data[1] = 100
    tokens, is_real = torch.randint(9, (3, 5)), (torch.arange(5) < 3).expand(3, 5)
    with repro.watch(model, padding_mask=is_real) as seen:
        model(tokens)
    sizes = [model[:end](tokens)[is_real].double().square().mean().sqrt().item() for end in (2, 3)]
    assert seen.record()["activation_rms"] == pytest.approx(sizes)
    assert seen.record()["expert_load"][1] == [0, 1, 0, 0]
