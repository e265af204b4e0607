"""Tells whether the user's code still builds the model that a run trained.

Its source is not enough: a JSON file, the environment or an installed package may shape it too.
So a fingerprint holds the files that it read, its shapes, and samples of its weights and outputs.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.config.file_audit import noting_files
from repro.config.identity import model_targets
from repro.config.schema import Config
from repro.config.user_code import file_digests
from repro.custom import dry_run
from repro.custom.build import model_key
from repro.custom.extras import AUX_LOSS
from repro.custom.summary import summarise
from repro.hashing import digest
from repro.store.upgrades.runs import sizes_of

SAMPLES = 64

_measured: dict[str, dict[str, Any]] = {}


def fingerprint(config: Config, vocab_size: int) -> dict[str, Any]:
    if (key := model_key(config, vocab_size)) not in _measured:
        _measured[key] = _measure(config, vocab_size)
    files = file_digests(model_targets(config))
    return {"files": files, "torch": str(torch.__version__), **_measured[key]}


def _measure(config: Config, vocab_size: int) -> dict[str, Any]:
    tokens_BT = dry_run.sample_tokens(config, vocab_size)
    samples: dict[str, list[Tensor]] = {"initial": [], "outputs": [], AUX_LOSS: []}
    # The second build shows the noise: rounding, and any draw that the seed does not reach.
    for is_second in (False, True):
        model = dry_run.sample_model(config, vocab_size)
        weights, parameters = dry_run.weights_of(model), dict(model.named_parameters())
        ends = [_sample(weight, 2) for weight in parameters.values() if weight.numel()]
        samples["initial"].append(torch.cat(ends))
        # Not its own weights, which may start at zero and hide a branch.
        weights |= {name: x + (x.ndim < 2) for name, x in dry_run.random_steps(model).items()}
        weights = dry_run.jittered(model, weights) if is_second else weights
        # A Block may run only on a GPU. Training reports any error.
        with suppress(Exception), noting_files(*model_targets(config)):
            samples["outputs"].append(_sample(dry_run.outputs(model, weights, tokens_BT), SAMPLES))
            if losses := dry_run.aux_losses(model, weights, tokens_BT):
                samples[AUX_LOSS].append(_sample(torch.stack(losses), len(losses)))
    shapes = [(name, list(w.shape), w.requires_grad) for name, w in parameters.items()]
    return {"shapes": digest(shapes)} | {
        name: {"values": pair[0].tolist(), "noise": dry_run.largest(pair[0] - pair[1])}
        for name, pair in samples.items()
        if len(pair) == 2
    }


def _sample(tensor: Tensor, count: int) -> Tensor:
    places = np.linspace(0, tensor.numel() - 1, count).astype(int).tolist()
    return tensor.detach().flatten()[places].float().nan_to_num(0, 0, 0)


def what_changed(
    config: Config, vocab_size: int, then: Mapping[str, Any], for_training: bool
) -> str | None:
    """Names a difference between the model now and what a run knew of it, if there is one.

    Unless it is `for_training`, only what matters to trained weights is compared.
    """
    now, model = fingerprint(config, vocab_size), summarise(config, vocab_size)
    if name := changed_file(then.get("files", {}), now["files"]):
        return f"the file {name}"
    sizes = None, *sizes_of(model.size, model.added_size)
    if then.get("shapes", now["shapes"]) != now["shapes"] or then.get("size") not in sizes:
        return "the shape of its weights"
    if for_training and (AUX_LOSS in then) != (AUX_LOSS in now):
        return "whether it trains on an auxiliary loss"
    if not is_same_torch(then):
        return None
    compared = {"outputs": "what it computes"}
    if for_training:
        compared |= {"initial": "its initial weights", AUX_LOSS: "its auxiliary loss"}
    return next((words for k, words in compared.items() if _differ(then.get(k), now.get(k))), None)


def is_same_torch(then: Mapping[str, Any]) -> bool:
    """Another version may draw other weights, so its numbers cannot be compared."""
    return (then.get("torch") or torch.__version__).split("+")[0] == torch.__version__.split("+")[0]


def changed_file(then: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    return next((name for name, stored in then.items() if now.get(name, stored) != stored), None)


def _differ(then: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> bool:
    if not (then and now):
        return False
    old, new = torch.tensor(then["values"]), torch.tensor(now["values"])
    noise = dry_run.JITTER_MARGIN * max(then["noise"], now["noise"])
    return dry_run.largest(old - new) > dry_run.TOLERANCE * dry_run.largest(old) + noise
