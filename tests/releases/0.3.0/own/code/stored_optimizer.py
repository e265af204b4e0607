import json
from pathlib import Path

import torch


def build(model, lr):
    options = json.loads(Path(__file__).with_suffix(".json").read_text())
    return torch.optim.SGD(model.parameters(), lr=lr, **options)
