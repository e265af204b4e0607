"""Tells whether the user's code still builds the model that a run trained.

Its source is not enough: a JSON file, the environment or an installed package may shape it too.
So a fingerprint holds the files that it read, its shapes, and samples of its weights and outputs.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.config.file_audit import noting_files
from repro.config.identity import digest, model_targets
from repro.config.schema import Config, LossConfig
from repro.config.user_code import file_digest, used_files
from repro.data.batches import validation_windows
from repro.data.corpus import Corpus
from repro.model import trial
from repro.model.build import count, make_model, model_key
from repro.model.custom import UserModel
from repro.model.extras import AUX_LOSS
from repro.model.probing import probe_gpt, probe_user_model

SAMPLES = 64
# Every release has probed these alike, in fp32.
PROBED = ("max_logit", "entropy", "activation_rms", "log_z", "output_logit_max")
# A user's code may have let a GPU multiply in TF32.
GPU_TOLERANCE = 5e-3

_measured: dict[str, dict[str, Any]] = {}


def fingerprint(config: Config, vocab_size: int) -> dict[str, Any]:
    if (key := model_key(config, vocab_size)) not in _measured:
        _measured[key] = _measure(config, vocab_size)
    files = {name: file_digest(path) for name, path in used_files(model_targets(config)).items()}
    return {"files": files, "torch": str(torch.__version__), **_measured[key]}


def _measure(config: Config, vocab_size: int) -> dict[str, Any]:
    tokens_BT = trial.trial_tokens(config, vocab_size)
    samples: dict[str, list[Tensor]] = {"initial": [], "outputs": [], AUX_LOSS: []}
    # The second build shows the noise: rounding, and any draw that the seed does not reach.
    for is_second in (False, True):
        model = trial.trial_model(config, vocab_size)
        weights, parameters = trial.weights_of(model), dict(model.named_parameters())
        ends = [_sample(weight, 2) for weight in parameters.values() if weight.numel()]
        samples["initial"].append(torch.cat(ends))
        # Not its own weights, which may start at zero and hide a branch.
        weights |= {name: x + (x.ndim < 2) for name, x in trial.random_steps(model).items()}
        weights = trial.jittered(model, weights) if is_second else weights
        # A Block may run only on a GPU. Training reports any error.
        with suppress(Exception), noting_files(*model_targets(config)):
            samples["outputs"].append(_sample(trial.outputs(model, weights, tokens_BT), SAMPLES))
            if losses := trial.aux_losses(model, weights, tokens_BT):
                samples[AUX_LOSS].append(_sample(torch.stack(losses), len(losses)))
    shapes = [(name, list(w.shape), w.requires_grad) for name, w in parameters.items()]
    return {"shapes": digest(shapes)} | {
        name: {"values": pair[0].tolist(), "noise": trial.largest(pair[0] - pair[1])}
        for name, pair in samples.items()
        if len(pair) == 2
    }


def _sample(tensor: Tensor, count: int) -> Tensor:
    places = np.linspace(0, tensor.numel() - 1, count).astype(int).tolist()
    return tensor.detach().flatten()[places].float().nan_to_num(0, 0, 0)


def what_changed(
    config: Config, vocab_size: int, then: Mapping[str, Any], corpus: Corpus | None = None
) -> str | None:
    """Names a difference between the model now and what a run knew of it, if there is one.

    Without the `corpus`, only what matters to trained weights is compared.
    """
    now, counted = fingerprint(config, vocab_size), count(config, vocab_size)
    for name, stored in then.get("files", {}).items():
        if now["files"].get(name, stored) != stored:
            return f"the file {name}"
    # Releases before 0.3.0 did not count the matrices that a Block adds.
    sizes = None, counted.size, counted.size - counted.added_size
    if then.get("shapes", now["shapes"]) != now["shapes"] or then.get("size") not in sizes:
        return "the shape of its weights"
    # Releases before 0.3.0 dropped it.
    if corpus and (AUX_LOSS in then) != (AUX_LOSS in now):
        return "whether it trains on an auxiliary loss"
    # Another torch may draw other numbers. A killed run has recorded no version.
    if (then.get("torch") or now["torch"]).partition("+")[0] != now["torch"].partition("+")[0]:
        return None
    if _differ(then.get("outputs"), now.get("outputs")):
        return "what it computes"
    if corpus and _differ(then.get("initial"), now["initial"]):
        return "its initial weights"
    if corpus and _differ(then.get(AUX_LOSS), now.get(AUX_LOSS)):
        return "its auxiliary loss"
    if corpus and "first_probe" in then and _probes_differ(config, corpus, then, now):
        return "what it computes"
    return None


def _differ(then: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> bool:
    if not (then and now):
        return False
    old, new = torch.tensor(then["values"]), torch.tensor(now["values"])
    noise = trial.JITTER_MARGIN * max(then["noise"], now["noise"])
    return trial.largest(old - new) > trial.TOLERANCE * trial.largest(old) + noise


def _probes_differ(
    config: Config, corpus: Corpus, then: Mapping[str, Any], now: Mapping[str, Any]
) -> bool:
    """Repeats the probe of step 0, for a run that has no fingerprint."""
    settings, stored = then["settings"], then["first_probe"]
    if settings["corpus"] != corpus.fingerprint or now["initial"]["noise"] or "outputs" not in now:
        return False
    tolerance = trial.TOLERANCE if then["device"] == "cpu" else GPU_TOLERANCE
    tolerance += trial.JITTER_MARGIN * now["outputs"]["noise"]
    config = replace(config, loss=LossConfig(center=settings["loss.center"]))
    model: Any = make_model(config, corpus.vocab_size, settings["seed"])
    model.initialise(settings["seed"])
    windows = validation_windows(corpus.val, settings["probe.sequences"], config.train.seq_len)
    probe = probe_user_model if isinstance(model, UserModel) else probe_gpt
    inputs = trial.weights_of(model), torch.from_numpy(windows)[:, :-1], settings["loss.output_cap"]
    signals = probe(model.eval(), *inputs)
    pairs = [
        (np.array(stored[n], float), signals[n].numpy())
        for n in PROBED
        if n in stored and n in signals
    ]
    return not all(
        old.shape == new.shape and np.allclose(old, new, tolerance, tolerance, equal_nan=True)
        for old, new in pairs
    )
