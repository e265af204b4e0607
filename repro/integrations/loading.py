"""Loads a run's trained model as an ordinary module."""

import os
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from repro.config.identity import model_targets, settings
from repro.config.schema import OptimConfig
from repro.custom.build import make_model
from repro.custom.fingerprint import what_changed
from repro.custom.model import UserModel
from repro.errors import UserError
from repro.model.gpt import GPT
from repro.model.loss import output_logits
from repro.store.checkpoint import read_weights
from repro.store.fingerprints import known_of_model
from repro.store.run_folder import RunFolder
from repro.store.stored_config import allow_code, read_config
from repro.training.layout import Layout


class LanguageModel(GPT):
    """Our decoder with its head applied: from tokens [B, T] to logits [B, T, V]."""

    output_cap: float | None

    def forward(self, tokens_BT: Tensor) -> Tensor:  # type: ignore[override]
        if self.rope is not None:
            self.rope = self.rope.to(tokens_BT.device)
        return output_logits(super().forward(tokens_BT)[0], self.head_weight, self.output_cap)


def load_model(run: str | os.PathLike[str], config_dir: str | Path | None = None) -> nn.Module:
    """Loads the final weights of the run in that folder, on the CPU in fp32 and in eval mode.

    For `arch=custom` it is the factory's own module. A run with code of the user's needs
    `config_dir`, as for `repro train`: without it, no such code is run.
    """
    folder = RunFolder(Path(run).expanduser())
    header, result = folder.header(), folder.result()
    if header is None or header.origin != "trainer":
        raise UserError(f"{run} is no run of `repro train`. Name a folder in OUT_DIR/runs.")
    if not result.is_finished:
        raise UserError(f"{run} has not finished. The command that began it resumes it.")
    config, arrays = read_config(folder, header), read_weights(folder)
    if arrays is None:
        raise UserError(
            f"{run} did not keep its weights. Repeat its command with seed={header.seed} "
            f"optim.lr={header.lr} run.keep_weights=true and a new out_dir: a "
            "finished run is never trained again."
        )
    # The model needs neither the schedule's code nor the update rule's.
    config = replace(config, optim=OptimConfig())
    allow_code(config, config_dir, "config_dir=")
    vocab_size = header.facts.vocab_size or 0
    model = make_model(config, vocab_size, config.seed)
    now = settings(config, "")
    for key in ("arch.source", "norm.source"):
        if now.get(key) != header.settings.get(key):
            raise UserError(
                f"The code behind {key[:4]}= has changed since {run}. Restore it first."
            )
    if model_targets(config) and (
        change := what_changed(config, vocab_size, known_of_model(folder), for_training=False)
    ):
        raise UserError(f"The model has changed since {run}, in {change}. Restore it first.")

    parameters = dict(model.named_parameters())
    weights = Layout(parameters).views(torch.from_numpy(arrays["params"]))
    with torch.no_grad():
        for name, tensor in (*parameters.items(), *model.named_buffers()):
            tensor.copy_(weights[name] if name in weights else torch.as_tensor(arrays[name]))
    if isinstance(model, UserModel):
        return model.user.eval()
    model.__class__ = LanguageModel  # the same weights under the same names
    cast(LanguageModel, model).output_cap = config.loss.output_cap
    return model.eval()
