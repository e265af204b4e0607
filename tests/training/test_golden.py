"""The recipe itself. If this fails, restore the recipe or raise RECIPE_VERSION."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny_config
from stacks import loss_and_norm

from repro.config.identity import RECIPE_VERSION
from repro.data.corpus import Corpus
from repro.sweep.assembly import make_stack

GOLDEN = Path(__file__).with_name("golden.json")
STEPS = 30


def markov_corpus(folder):
    """Not the standard library, which differs between machines."""
    draw, tokens = random.Random(0), [0]
    for _ in range(6000):
        tokens.append((3 * tokens[-1] + int(4 * draw.random() ** 2)) % 61)
    np.array(tokens[:5000], "uint8").tofile(folder / "train.bin")
    np.array(tokens[5000:], "uint8").tofile(folder / "val.bin")
    return Corpus(folder, "markov", 64, "uint8", 5000, 1001, "position", 4.1, 1.3)


def curve(overrides, corpus):
    """The initial validation loss, every third step's loss and gradient norm, and the final one."""
    config = tiny_config(f"train.steps={STEPS}", "optim.lr=0.02", *overrides.split())
    stack = make_stack([config], corpus)
    start = stack.evaluate()
    steps = [loss_and_norm(stack.train_step()) for _ in range(STEPS)]
    return [*start, *(value for step in steps[2::3] for value in step), *stack.evaluate()]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its truncated normal draws differently")
@pytest.mark.parametrize("overrides", list(json.loads(GOLDEN.read_text())["curves"]))
def test_the_loss_curve_is_that_of_the_first_release(tmp_path, overrides):
    golden = json.loads(GOLDEN.read_text())
    assert golden["recipe"] == RECIPE_VERSION
    actual = curve(overrides, markov_corpus(tmp_path))
    assert actual == pytest.approx(golden["curves"][overrides], rel=5e-5)
