"""The model, written again from its definitions: float64, one head and one position at a time."""

import math

import torch


def layer_norm(x, gain=1.0):
    return (
        (x - x.mean(-1, keepdim=True))
        / (x.var(-1, correction=0, keepdim=True) + 1e-6).sqrt()
        * gain
    )


def rms_norm(x, gain=1.0):
    return x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt() * gain


def rope(x):
    """As multiplication of complex numbers, on [T, D]."""
    length, dim = x.shape
    speeds = torch.tensor([10000 ** (-2 * i / dim) for i in range(dim // 2)], dtype=torch.float64)
    turned = torch.complex(x[:, : dim // 2], x[:, dim // 2 :]) * torch.exp(
        1j * torch.outer(torch.arange(length, dtype=torch.float64), speeds)
    )
    return torch.cat([turned.real, turned.imag], 1)


def head_norm(name, x, side, gains, config):
    gain = gains.get(f"{side}_norm.gain", 1.0)
    if name in ("layernorm", "layernorm_softcap", "qkv_norm"):
        return layer_norm(x, gain)
    if name == "rmsnorm":
        return rms_norm(x, gain)
    if name == "l2":
        return x / x.norm(dim=-1, keepdim=True)
    if name == "kappa":
        return math.sqrt(config.norm["kappa"]) * rms_norm(x)
    return x


def attention(x, weights, linear, config, softmaxes):
    name, heads, dim = config.norm["name"], config.model.heads, config.model.head_dim
    prefix = "attention.variant."
    gains = {key[len(prefix) :]: w for key, w in weights.items() if key.startswith(prefix)}
    full = {side: linear(f"attention.{side}", x) for side in "qkv"}
    if name.endswith("_full"):
        norm = rms_norm if name == "rmsnorm_full" else layer_norm
        full.update({side: norm(full[side], gains[f"{side}_norm.gain"]) for side in "qk"})
    outputs, max_logits = [], []
    for head in range(heads):
        shared = head * (config.model.kv_heads or heads) // heads
        q, k, v = (
            full[side][:, at * dim : (at + 1) * dim]
            for side, at in zip("qkv", (head, shared, shared), strict=True)
        )
        if config.model.norm_after_rope:
            q, k = (head_norm(name, rope(z), s, gains, config) for z, s in ((q, "q"), (k, "k")))
        else:
            q, k = (rope(head_norm(name, z, s, gains, config)) for z, s in ((q, "q"), (k, "k")))
        if name == "qkv_norm":
            v = layer_norm(v, gains["v_norm.gain"])
        length = len(x)
        scale = gains.get("gain", math.log2(length**2 - length)) if name == "l2" else dim**-0.5
        rows, largest = [], -math.inf
        for t in range(length):
            logits = k[: t + 1] @ q[t] * scale
            largest = max(largest, logits.max().item())
            if "softcap" in name:
                logits = 50 * torch.tanh(logits / 50)
            softmaxes.append(torch.softmax(logits, 0))
            rows.append(softmaxes[-1] @ v[: t + 1])
        outputs.append(torch.stack(rows))
        max_logits.append(largest)
    mixed = torch.cat(outputs, 1)
    if config.model.gate:
        mixed = mixed / (1 + torch.exp(-linear("attention.gate", x)))
    return linear("attention.out", mixed), max_logits


def logits(all_weights, tokens, config, softmaxes=None):
    """One sequence's output logits, and its max attention logits as [layer][head].

    Given a list, it appends the attention weights of each layer, head and position in turn.
    """
    name, softmaxes = config.norm["name"], [] if softmaxes is None else softmaxes
    x, max_logits = all_weights["embedding"][tokens], []
    for layer in range(config.model.depth):
        prefix = f"blocks.{layer}."
        weights = {
            key[len(prefix) :]: w for key, w in all_weights.items() if key.startswith(prefix)
        }

        def linear(key, inputs, weights=weights):
            weight = weights[f"{key}.weight"]
            if name == "sigma_reparam":
                weight = weights[f"{key}.gamma"] * weight / torch.linalg.matrix_norm(weight, 2)
            return inputs @ weight.T

        inputs = x if name == "qkv_norm" else layer_norm(x, weights["attention_norm.gain"])
        attended, largest = attention(inputs, weights, linear, config, softmaxes)
        x = x + attended
        up = linear("up", layer_norm(x, weights["mlp_norm.gain"]))
        x = x + linear("down", up * (1 + torch.erf(up / math.sqrt(2))) / 2)
        max_logits.append(largest)
    out = layer_norm(x, all_weights["final_norm.gain"]) @ all_weights["head.weight"].T
    cap = config.loss.output_cap
    return (out if cap is None else cap * torch.tanh(out / cap)), max_logits


def head_signals(weights, tokens, config):
    """A batch's max logit, mean entropy and share of saturated queries, as [layer, head, 3]."""
    softmaxes = []
    largest = torch.tensor([logits(weights, row, config, softmaxes)[1] for row in tokens])
    by_query = torch.tensor([[torch.special.entr(p).sum(), p.max() > 0.99] for p in softmaxes])
    entropy, saturated = by_query.view(*largest.shape, -1, 2).unbind(-1)
    signals = largest.amax(0), entropy.mean((0, 3)), saturated[..., 1:].mean((0, 3))
    return torch.stack(signals, -1).double()


def objective(weights, windows, config):
    """The training objective and the plain cross-entropy."""
    out = torch.cat([logits(weights, window[:-1], config)[0] for window in windows])
    cross_entropy = torch.nn.functional.cross_entropy(out, windows[:, 1:].flatten())
    log_z = out.logsumexp(1)
    extra = config.loss.z_loss * log_z.pow(2).mean() + config.plant.logit_push * log_z.mean()
    extra = extra + config.loss.mu_loss * weights["head.weight"].mean(0).norm() ** 2
    return cross_entropy + extra, cross_entropy
