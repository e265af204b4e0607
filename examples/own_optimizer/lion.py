"""Lion (Chen et al. 2023): each weight moves by the sign of its momentum."""

import torch


class Lion(torch.optim.Optimizer):
    """Has no weight decay of its own, so that repro applies the same one as to AdamW."""

    def __init__(self, params, lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"], beta1).sign()
                weight.sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 1 - beta2)
