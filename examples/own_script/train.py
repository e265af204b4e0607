"""A training script that knows nothing of repro: one attention layer, on Python source."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--qk-norm", choices=["true", "false"], default="false")
parser.add_argument("--out", type=Path)
args = parser.parse_args()

LENGTH = 32
text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
train, val = text[:-8192], text[-8192:]


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        x = self.tokens(windows[:, :-1]) + self.places.weight
        q, k, v = self.qkv(F.layer_norm(x, x.shape[-1:])).chunk(3, -1)
        if args.qk_norm == "true":
            q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = self.head(F.layer_norm(x, x.shape[-1:]))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


torch.manual_seed(args.seed)
model = Model(args.width)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
for step in range(args.steps):
    starts = torch.randint(len(train) - LENGTH, (16, 1))
    loss = model(train[starts + torch.arange(LENGTH + 1)])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss:.4f}")
print(f"step {args.steps} val loss {model(val.unfold(0, LENGTH + 1, LENGTH)):.4f}")
if args.out:
    torch.save(model.state_dict(), args.out / "weights.pt")
