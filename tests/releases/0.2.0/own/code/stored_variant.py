import torch
from stored_helper import POWER

import repro


class Scaled(repro.Variant):
    def __init__(self, shape):
        super().__init__(shape)
        self.gain = torch.nn.Parameter(torch.rand(shape.head_dim))

    def forward(self, q, k):
        return q * self.gain**POWER, k
