import torch

import repro


class Extra(repro.Block):
    def __init__(self, config, *rest):
        super().__init__(config, *rest)
        self.extra = torch.nn.Linear(config.width, config.width, bias=False)

    def forward(self, x, rope, kernel):
        x, max_logit = super().forward(x, rope, kernel)
        return x + self.extra(x), max_logit
