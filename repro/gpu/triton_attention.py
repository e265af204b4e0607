"""Causal attention in Triton that stays exact at any logit. docs/gpu.md explains why it is ours.

It is FlashAttention's tiled softmax, with three changes:

- A row's largest score and its sum of exponentials are saved apart. fp32 cannot hold their usual
  combination, the logsumexp, once the logits are huge.
- Every pass forms q @ k.T in the same tiles and subtracts the row's largest score before scaling,
  so the largest score cancels exactly when the backward pass rebuilds the weights.
- The softmax's gradient is centred with the weights themselves. The usual shortcut, through the
  output, carries bf16 rounding that swamps the gradient of a nearly saturated row.

A kernel gets each [B, H, T, D] tensor as its address and first three strides, and each row
statistic as a contiguous [B, H, T]. One program handles one tile of one head.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(64)
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
# 2 to this power is 0 in fp32. It stands in for -inf, which would turn 0 x log(0) into NaN.
LOWEST_EXPONENT = tl.constexpr(-200.0)


@triton.jit
def forward_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple,
    top_scores: tl.tensor, totals: tl.tensor, max_logits: tl.tensor, entropies: tl.tensor,
    heads: tl.tensor, length: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    GROUP: tl.constexpr, CAPPED: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one tile of the output, and its rows' statistics."""
    sequence, head, tile = _place(heads, length)
    rows, unit = tile * TILE + tl.arange(0, TILE), _unit(scale, cap, CAPPED)
    queries = _load(q, sequence, head, rows, length, D, PADDED_D)
    top = tl.full([TILE], -float("inf"), tl.float32)
    top_product = tl.full([TILE], -float("inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    # The sum of each exponential times its exponent, from which the entropy follows.
    moment = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, PADDED_D], tl.float32)
    for start in range(0, (tile + 1) * TILE, TILE):
        columns = start + tl.arange(0, TILE)
        keys = _load(k, sequence, head // GROUP, columns, length, D, PADDED_D)
        values = _load(v, sequence, head // GROUP, columns, length, D, PADDED_D)
        products, visible = _dot(queries, tl.trans(keys)), columns[None, :] <= rows[:, None]
        scores, _ = _scores(products, scale, cap, CAPPED)
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        if CAPPED:
            uncapped = tl.where(visible, products, -float("inf"))
            top_product = tl.maximum(top_product, tl.max(uncapped, 1))
        exponents = (scores - new_top[:, None]) * unit
        exponents = tl.maximum(exponents, LOWEST_EXPONENT, tl.PropagateNan.ALL)
        shift = tl.maximum((top - new_top) * unit, LOWEST_EXPONENT)
        weights, rescale = tl.exp2(exponents), tl.exp2(shift)
        moment = rescale * (moment + shift * total) + tl.sum(weights * exponents, 1)
        total = rescale * total + tl.sum(weights, 1)
        mixed = mixed * rescale[:, None] + _dot(weights.to(values.dtype), values)
        top = new_top

    _store(mixed / total[:, None], out, sequence, head, rows, length, D, PADDED_D)
    at, inside = (sequence * heads + head) * length + rows, rows < length
    tl.store(top_scores + at, top, inside)
    tl.store(totals + at, total, inside)
    # On a GPU a maximum drops a NaN, but the total keeps it.
    max_logit = tl.where(total > 0, (top_product if CAPPED else top) * scale, total)
    tl.store(max_logits + at, max_logit, inside)
    tl.store(entropies + at, (tl.log2(total) - moment / total) * LN_2, inside)


@triton.jit
def query_grad_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out_grad: tl.tuple, q_grad: tl.tuple,
    top_scores: tl.tensor, totals: tl.tensor, means: tl.tensor,
    heads: tl.tensor, length: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    GROUP: tl.constexpr, CAPPED: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the queries' gradient.

    A first sweep fills `means` with each row's weighted mean of its weights' gradients.
    """
    sequence, head, tile = _place(heads, length)
    rows = tile * TILE + tl.arange(0, TILE)
    at, inside = (sequence * heads + head) * length + rows, rows < length
    top, total = tl.load(top_scores + at, inside, 0.0), tl.load(totals + at, inside, 1.0)
    queries = _load(q, sequence, head, rows, length, D, PADDED_D)
    upstream = _load(out_grad, sequence, head, rows, length, D, PADDED_D)
    mean = tl.zeros([TILE], tl.float32)
    grad = tl.zeros([TILE, PADDED_D], tl.float32)
    for sweep in tl.static_range(2):
        for start in range(0, (tile + 1) * TILE, TILE):
            columns = start + tl.arange(0, TILE)
            keys = _load(k, sequence, head // GROUP, columns, length, D, PADDED_D)
            values = _load(v, sequence, head // GROUP, columns, length, D, PADDED_D)
            visible = columns[None, :] <= rows[:, None]
            weights, slope = _weights(queries, keys, visible, top, total, scale, cap, CAPPED)
            weight_grads = _dot(upstream, tl.trans(values))
            if sweep == 0:
                mean += tl.sum(weights * weight_grads, 1)
            else:
                grad += _dot(_logit_grads(weights, weight_grads, mean, slope).to(keys.dtype), keys)
    tl.store(means + at, mean, inside)
    _store(grad * scale, q_grad, sequence, head, rows, length, D, PADDED_D)


@triton.jit
def key_value_grad_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out_grad: tl.tuple, k_grad: tl.tuple, v_grad: tl.tuple,
    top_scores: tl.tensor, totals: tl.tensor, means: tl.tensor,
    heads: tl.tensor, length: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    GROUP: tl.constexpr, CAPPED: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradients of the keys and values.

    One program sums over all the query heads that share its key head, so none needs atomics.
    """
    sequence, key_head, tile = _place(heads // GROUP, length)
    columns = tile * TILE + tl.arange(0, TILE)
    keys = _load(k, sequence, key_head, columns, length, D, PADDED_D)
    values = _load(v, sequence, key_head, columns, length, D, PADDED_D)
    of_keys = tl.zeros([TILE, PADDED_D], tl.float32)
    of_values = tl.zeros([TILE, PADDED_D], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        for start in range(tile * TILE, length, TILE):
            rows = start + tl.arange(0, TILE)
            at, inside = (sequence * heads + head) * length + rows, rows < length
            top, total = tl.load(top_scores + at, inside, 0.0), tl.load(totals + at, inside, 1.0)
            queries = _load(q, sequence, head, rows, length, D, PADDED_D)
            upstream = _load(out_grad, sequence, head, rows, length, D, PADDED_D)
            visible = columns[None, :] <= rows[:, None]
            weights, slope = _weights(queries, keys, visible, top, total, scale, cap, CAPPED)
            of_values += _dot(tl.trans(weights.to(upstream.dtype)), upstream)
            weight_grads = _dot(upstream, tl.trans(values))
            grads = _logit_grads(weights, weight_grads, tl.load(means + at, inside, 0.0), slope)
            of_keys += _dot(tl.trans(grads.to(queries.dtype)), queries)
    _store(of_keys * scale, k_grad, sequence, key_head, columns, length, D, PADDED_D)
    _store(of_values, v_grad, sequence, key_head, columns, length, D, PADDED_D)


def launch(
    kernel: triton.JITFunction, tensors: list[Tensor], scale: float, cap: float | None
) -> None:
    """Runs one of the kernels above. `tensors` are its first arguments, starting with q and k."""
    (batch, heads, length, head_dim), key_heads = tensors[0].shape, tensors[1].shape[1]
    programs = batch * (key_heads if kernel is key_value_grad_kernel else heads)
    is_wide = head_dim > 64
    kernel[(programs * triton.cdiv(length, TILE.value),)](
        *((x, *x.stride()[:3]) if x.ndim == 4 else x for x in tensors),
        heads, length, scale, cap or 0.0, GROUP=heads // key_heads, CAPPED=cap is not None,
        D=head_dim, PADDED_D=max(16, triton.next_power_of_2(head_dim)),
        # Wide heads need more registers, and with three stages they outgrow sm_89's shared memory.
        num_warps=8 if is_wide else 4, num_stages=2 if is_wide else 3, enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit
def _place(heads: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Returns this program's sequence, head and tile.

    A head's tiles are neighbours, to share the cache.
    """
    tiles = tl.cdiv(length, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    return head // heads, head % heads, tl.program_id(0) % tiles


@triton.jit
def _addresses(
    x: tl.tuple, sequence: tl.tensor, head: tl.tensor, positions: tl.tensor, length: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    channels = tl.arange(0, PADDED_D)[None, :]
    start = x[0] + sequence * x[1] + head * x[2]
    inside = (positions[:, None] < length) & (channels < D)
    return start + (positions[:, None] * x[3] + channels), inside


@triton.jit
def _load(
    x: tl.tuple, sequence: tl.tensor, head: tl.tensor, positions: tl.tensor, length: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    addresses, inside = _addresses(x, sequence, head, positions, length, D, PADDED_D)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def _store(
    tile: tl.tensor, x: tl.tuple, sequence: tl.tensor, head: tl.tensor, positions: tl.tensor,
    length: tl.tensor, D: tl.constexpr, PADDED_D: tl.constexpr,
) -> None:  # fmt: skip
    addresses, inside = _addresses(x, sequence, head, positions, length, D, PADDED_D)
    tl.store(addresses, tile.to(x[0].dtype.element_ty), inside)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _scores(
    products: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
) -> tl.tuple:
    """Returns the logits before they are multiplied by `_unit`, and the cap's slope."""
    if CAPPED:
        scores, slope = _tanh(products * (scale / cap))
    else:
        scores, slope = products, 1.0
    return scores, slope


@triton.jit
def _unit(scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """Returns the factor that turns a difference of scores into an exponent of 2."""
    return (cap if CAPPED else scale) * LOG2_E


@triton.jit
def _tanh(x: tl.tensor) -> tl.tuple:
    """Returns tanh and its slope.

    Near 0 the exponential form would cancel, so a series takes over.
    """
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    share = 1 / (1 + decay)
    far = tl.where(x < 0, decay - 1, 1 - decay) * share
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, near, far), 4 * decay * share * share


@triton.jit
def _weights(
    queries: tl.tensor, keys: tl.tensor, visible: tl.tensor, top: tl.tensor, total: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Rebuilds one tile of the softmax, and gives the cap's slope there."""
    scores, slope = _scores(_dot(queries, tl.trans(keys)), scale, cap, CAPPED)
    exponents = (scores - top[:, None]) * _unit(scale, cap, CAPPED)
    return tl.exp2(tl.where(visible, exponents, LOWEST_EXPONENT)) * (1 / total)[:, None], slope


@triton.jit
def _logit_grads(
    weights: tl.tensor, weight_grads: tl.tensor, mean: tl.tensor, slope: tl.tensor
) -> tl.tensor:
    # A weight of 1 has no gradient. Any rounding here would be multiplied by a huge q or k.
    return tl.where(weights == 1, 0.0, weights * (weight_grads - mean[:, None]) * slope)
