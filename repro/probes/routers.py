"""Statistics of a mixture's routers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.numerics import upcast

# An expert is idle below this share of the load, and below this part of an even share.
IDLE_SHARE, IDLE_PART = 0.01, 0.1

Routed = tuple[Tensor, Tensor]
"""A router's logits as [tokens, experts], and the experts that it chose as [tokens, k]."""


@torch.no_grad()
def measure_routers(routers: Sequence[Routed]) -> dict[str, Tensor]:
    """Returns `expert_load` as [L, E], and the rest as [L]. Runs under vmap.

    Layers with fewer experts are filled up with NaN.
    """
    most, layers = max((logits.shape[1] for logits, _ in routers), default=0), []
    for logits_ME, chosen_MK in routers:
        experts = logits_ME.shape[1]
        is_chosen = chosen_MK[..., None] == torch.arange(experts, device=chosen_MK.device)
        load_E = is_chosen.sum((0, 1)) / chosen_MK.numel()
        is_idle = load_E < min(IDLE_SHARE, IDLE_PART / experts)
        # Logits that are not finite choose nothing in particular.
        unknown = torch.where(logits_ME.isnan().any(), torch.nan, 0.0)
        layers.append({
            "expert_load": F.pad(load_E + unknown, (0, most - experts), value=torch.nan),
            "idle_experts": is_idle.sum() + unknown,
            "router_entropy": torch.special.entr(upcast(logits_ME).softmax(-1)).sum(-1).mean(),
            "max_router_logit": upcast(logits_ME).max(),
        })  # fmt: skip
    names = layers[0] if layers else ()
    return {name: torch.stack([layer[name] for layer in layers]) for name in names}
