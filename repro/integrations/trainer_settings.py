"""Reads from a transformers Trainer the settings that tell its runs apart.

They take the keys of our own trainer where there is one, since those decide what gets a panel.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from repro.config.identity import flatten
from repro.hashing import digest
from repro.integrations.optimizers import unwrapped
from repro.store.records import Record

# 0 where the final loss is a training loss. Otherwise the count is not known.
EVAL_TOKENS = "train.eval_tokens"

ARGUMENTS = {
    "train.accumulation": "gradient_accumulation_steps",
    "train.bf16": "bf16",
    "train.fp16": "fp16",
    "train.neftune": "neftune_noise_alpha",
    "train.sampling": "train_sampling_strategy",
    "train.group_by_length": "group_by_length",
    "train.drop_last": "dataloader_drop_last",
    "optim.clip": "max_grad_norm",
    "optim.arguments": "optim_args",
    "optim.targets": "optim_target_modules",
}
SCHEDULE_ARGUMENTS = {
    "optim.schedule": "lr_scheduler_type",
    "optim.warmup_steps": "warmup_steps",
    "optim.warmup": "warmup_ratio",
    "optim.schedule_arguments": "lr_scheduler_kwargs",
}
SHAPE = {
    "model.width": "hidden_size",
    "model.depth": "num_hidden_layers",
    "model.heads": "num_attention_heads",
}
# These change nothing that is trained, or the Trainer edits them as it runs.
NOT_OF_THE_MODEL = (
    "_", "transformers_version", "id2label", "dtype", "torch_dtype", "use_cache", "problem_type",
    "output_attentions", "output_hidden_states", "return_dict",
)  # fmt: skip
NOT_OF_THE_OPTIMIZER = ("lr", "fused", "foreach", "capturable", "differentiable")
SCHEDULE_POINTS = (0.01, 0.1, 0.5, 0.9)
EXAMPLES_FOR_LENGTH = 100


def trainer_settings(trainer: Any) -> Record:
    """Returns all but the optimiser's. Those that are off or empty are left out."""
    args, steps = trainer.args, trainer.state.max_steps
    settings = {
        "train.steps": steps,
        "train.batch_size": trainer.get_total_train_batch_size(args),
        "train.seq_len": _fixed_length(trainer.train_dataset),
        "corpus": digest(loss_words(trainer)),
        **{key: getattr(args, name, None) for key, name in ARGUMENTS.items()},
        **_schedule(trainer, steps),
        **_model(trainer.model),
    }
    settings = {key: value for key, value in flatten(settings).items() if value}
    if args.data_seed not in (None, args.seed):
        settings["train.data_seed"] = args.data_seed
    return settings | {EVAL_TOKENS: 0 if args.eval_strategy == "no" else None}


def loss_words(trainer: Any) -> str:
    """Says what the loss is taken on, and how. Losses that differ in this do not compete."""
    held_out = None if trainer.args.eval_strategy == "no" else trainer.eval_dataset
    sets = {"training": trainer.train_dataset, "validation": held_out}
    parts = [f"{len(s):,} {use} examples" for use, s in sets.items() if hasattr(s, "__len__")]
    if smoothing := trainer.args.label_smoothing_factor:
        parts.append(f"label smoothing {smoothing:g}")
    if function := trainer.compute_loss_func:
        parts.append(f"loss {getattr(function, '__name__', type(function).__name__)}")
    return ", ".join(parts)


def optimizer_settings(trainer: Any) -> Record:
    """Reads the optimiser itself, since the Trainer's arguments do not apply to the user's own.

    `optim.lr` is the peak LR of most weights.
    """
    optimizer, chosen = unwrapped(trainer.optimizer), str(trainer.args.optim.value)
    groups, weights = optimizer.param_groups, Counter[float]()
    sizes = [sum(parameter.numel() for parameter in group["params"]) for group in groups]
    for group, size in zip(groups, sizes, strict=True):
        if peak := group.get("max_lr") or group.get("initial_lr") or group.get("lr"):
            weights[float(peak)] += size
    lr = max(weights, key=weights.__getitem__, default=trainer.args.learning_rate)
    # One class may serve several of the Trainer's choices, as in bitsandbytes.
    name = type(optimizer).__name__ if chosen.startswith("adamw_torch") else chosen
    settings: Record = {"optim.name": name, "optim.lr": lr}
    if len(weights) > 1:
        settings["optim.lr_factors"] = sorted(float(f"{peak / lr:.4g}") for peak in weights)
    largest = groups[sizes.index(max(sizes))]
    for key in getattr(optimizer, "defaults", ()):
        value = largest.get(key)
        if key not in NOT_OF_THE_OPTIMIZER and isinstance(value, int | float | str | tuple | list):
            settings[f"optim.{key}"] = value
    return settings


def matrix_weights(model: Any) -> int | None:
    """Counts without gains and biases, so that a variant with more norms keeps its panel."""
    shapes = (getattr(parameter, "ds_shape", parameter.shape) for parameter in model.parameters())
    return sum(shape.numel() for shape in shapes if len(shape) > 1) or None


def _schedule(trainer: Any, steps: int) -> Record:
    if getattr(trainer, "_created_lr_scheduler", True):
        return {key: getattr(trainer.args, name, None) for key, name in SCHEDULE_ARGUMENTS.items()}
    scheduler = trainer.lr_scheduler
    if not isinstance(scheduler, LambdaLR):
        return {"optim.schedule": type(scheduler).__name__}
    factors = (scheduler.lr_lambdas[0](int(share * steps)) for share in SCHEDULE_POINTS)
    return {"optim.schedule": " ".join(f"{factor:.3g}" for factor in factors)}


def _model(model: Any) -> Record:
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        return {}
    settings = {key: getattr(config.get_text_config(), name, None) for key, name in SHAPE.items()}
    # Under `norm.`, a key is shown only where it varies under one label. Integers are left to the
    # size, with which most of them grow.
    return settings | {
        f"norm.config.{key}": value
        for key, value in flatten(config.to_dict()).items()
        if isinstance(value, bool | float | str) and not key.startswith(NOT_OF_THE_MODEL)
    }


def _fixed_length(dataset: Any) -> int | None:
    """Reads only stored examples, since making one may draw on training's random numbers."""
    form = getattr(dataset, "format", None)
    if not (isinstance(dataset, list) or (isinstance(form, dict) and form["type"] != "custom")):
        return None
    examples = (dataset[index] for index in range(min(len(dataset), EXAMPLES_FOR_LENGTH)))
    lengths = {len(e.get("input_ids", ())) if isinstance(e, Mapping) else 0 for e in examples}
    return lengths.pop() if len(lengths) == 1 else None
