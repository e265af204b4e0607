import json
from pathlib import Path

from torch import nn


def build(vocab_size, seq_len, width, depth, heads):
    scale = json.loads(Path(__file__).with_suffix(".json").read_text())["scale"]
    layers = nn.Linear(width, width), nn.LeakyReLU(0.1 * scale)
    return nn.Sequential(nn.Embedding(vocab_size, width), *layers, nn.Linear(width, vocab_size))
