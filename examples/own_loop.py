"""Your model and your loop, with our verdict, diagnosis and report: python own_loop.py OUT_DIR"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import repro

STEPS, LENGTH, WIDTH = 200, 32, 32
# Any text will do. This is one long file of the standard library.
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))
TRAIN, VAL = TEXT[:-8192], TEXT[-8192:]


class StockTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 128, 0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(
            layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(
            self.layers(self.tokens(tokens) + self.positions.weight, mask, is_causal=True)
        )


def sample(text: Tensor, count: int) -> Tensor:
    return text[torch.randint(len(text) - LENGTH, (count, 1)) + torch.arange(LENGTH + 1)]


def train(out_dir: str, lr: float) -> None:
    torch.manual_seed(0)
    model, held_out = StockTransformer(), sample(VAL, 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0)

    def loss_on(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])

    with repro.Recorder(
        out_dir, norm="stock", lr=lr, init_loss=loss_on(held_out), model=model, loss_fn=loss_on
    ) as run:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            batch = sample(TRAIN, 8)
            loss = loss_on(batch)
            loss.backward()
            optimizer.step()
            run.step(step, loss, optimizer, batch=batch)
            if step % 20 == 0:
                with torch.no_grad(), repro.watch(model) as seen:
                    logits = model(held_out[:4, :-1])
                run.probe(step, seen, logits, optimizer)
        result = run.finish(loss_on(held_out))
    cause = f", with {result['cause']}" if result["cause"] else ""
    print(f"LR {lr:g}: loss {result['final_loss']:.2f}, {result['verdict']}{cause}")


if __name__ == "__main__":
    for learning_rate in (3e-3, 3e-1):
        train(sys.argv[1], learning_rate)
