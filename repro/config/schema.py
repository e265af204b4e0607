"""Every setting, with its type, range, roles and default. docs/configuration.md explains them.

A new setting is one line here. Its default must train as before, because it is not hashed.
"""

from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

DESIGNS = ("wortsman", "llama", "olmo2", "gpt2")


# Either setting may also name the user's code.
OPTIMIZERS = ("adamw", "muon")
SCHEDULES = ("cosine", "wsd", "linear", "constant")


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Role(Enum):
    """A setting with no role is hashed, is shared by a stack, and makes a curve of its own.

    A role on a section holds for all of its settings.
    """

    UNHASHED = "is no part of a run's identity"
    PER_RUN = "may differ between the runs of a stack"
    PANEL = "losses under different values do not compete, so each value gets a panel"
    SIZE = "gets a panel too, and may differ between the sizes of one setting"
    OBSERVES = "changes what is logged but not what is trained, so it makes no new curve"


@dataclass(frozen=True)
class ArchConfig:
    """The design of a block, or a model of the user's."""

    name: str = DESIGNS[0]
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_place: Literal["pre", "post", "after", "both"] = "pre"
    norm_eps: Positive = 1e-6
    mlp: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    mlp_ratio: Positive | None = None
    bias: bool = False
    positions: Literal["rope", "learned"] = "rope"
    block: str | None = None
    """A subclass of repro.Block."""
    factory: str | None = None
    """A function that builds the whole model, in place of all the above."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The factory's."""


@dataclass(frozen=True)
class DataConfig:
    """Which tokens to train on."""

    source: Literal["stdlib", "hub", "files", "packages"] = "stdlib"
    path: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    column: str = "text"
    encoding: str | None = None
    tokenizer: str = "bytes"
    vocab_size: Annotated[int, Field(ge=257)] | None = None
    max_tokens: Count | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=0.5)] = 0.05
    held_out: bool = True
    json_key: str | None = None
    quoted: bool | None = None
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    val_path: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    width: Annotated[Count, Role.SIZE] = 64
    depth: Annotated[int, Field(ge=1, lt=10_000), Role.SIZE] = 2
    heads: Annotated[Count, Role.SIZE] = 2
    norm_after_rope: bool = False
    gate: bool = False
    kv_heads: Count | None = None
    tie_embeddings: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class OptimConfig:
    name: str = "adamw"
    lr: Annotated[Positive, Role.PER_RUN] = 3e-3
    min_lr: Annotated[NonNegative, Role.PER_RUN] = 1e-5
    warmup: Annotated[Fraction, Role.PER_RUN] = 0.05
    beta1: Annotated[Fraction, Role.PER_RUN] = 0.9
    beta2: Annotated[Fraction, Role.PER_RUN] = 0.95
    eps: Annotated[float, Field(ge=1e-30), Role.PER_RUN] = 1e-8
    clip: Annotated[Positive | None, Role.PER_RUN] = 1.0
    weight_decay: Annotated[NonNegative, Role.PER_RUN] = 1e-4
    decay: Annotated[Literal["independent", "coupled"], Role.PER_RUN] = "independent"
    muon_momentum: Fraction = 0.95
    mup_base_width: Count | None = None
    schedule: Annotated[str, Role.PER_RUN] = "cosine"
    cooldown: Annotated[float, Field(gt=0, lt=1), Role.PER_RUN] = 0.2
    embedding_lr_factor: Annotated[NonNegative, Role.PER_RUN] = 1.0
    head_lr_factor: Annotated[NonNegative, Role.PER_RUN] = 1.0
    skip_steps: Annotated[bool, Role.PER_RUN] = False
    zclip: Annotated[bool, Role.PER_RUN] = False
    update_clip: Annotated[bool, Role.PER_RUN] = False
    qk_lr_factor: Annotated[NonNegative, Role.PER_RUN] = 1.0
    vo_lr_factor: Annotated[NonNegative, Role.PER_RUN] = 1.0
    mlp_lr_factor: Annotated[NonNegative, Role.PER_RUN] = 1.0
    gain_lr_factor: Annotated[NonNegative, Role.PER_RUN] = 1.0
    warmup_steps: Annotated[Annotated[int, Field(ge=0)] | None, Role.PER_RUN] = None
    """Sets `warmup`, which is what is hashed."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Those of a user's optimiser."""

    def lr_factor(self, group: str) -> float:
        return float(getattr(self, f"{group}_lr_factor"))


@dataclass(frozen=True)
class LossConfig:
    z_loss: Annotated[NonNegative, Role.PER_RUN] = 1e-4
    mu_loss: Annotated[NonNegative, Role.PER_RUN] = 0.0
    output_cap: Positive | None = None
    center: bool = False
    router_z: Annotated[NonNegative, Role.PER_RUN] = 0.0


@dataclass(frozen=True)
class TrainConfig:
    steps: Annotated[Count, Role.PANEL] = 500
    batch_size: Annotated[Count, Role.PANEL] = 16
    seq_len: Annotated[int, Field(ge=2, lt=2**21), Role.PANEL] = 64
    accumulation: Count = 1
    precision: Literal["auto", "fp32", "bf16", "fp16", "bf16_true"] = "auto"
    eval_tokens: Annotated[Count, Role.PANEL] = 16384
    early_stop: bool = False
    eval_every: Annotated[Count | None, Role.OBSERVES] = None
    skip_batches: Annotated[int, Field(ge=0, lt=2**40), Role.PER_RUN] = 0

    @property
    def micro_batch(self) -> int:
        return self.batch_size // self.accumulation

    @property
    def tokens(self) -> int:
        """As a setting, `train.tokens` only sets `steps`."""
        return self.steps * self.batch_size * self.seq_len


@dataclass(frozen=True)
class ProbeConfig:
    enabled: bool = True
    every: Count | None = None
    sequences: Count = 4
    each_step: Literal["auto", True, False] = "auto"


@dataclass(frozen=True)
class PlantConfig:
    """Injected faults, which force the instabilities that small runs are too short to show."""

    logit_push: float = 0.0
    grad_spike: Positive = 1.0
    grad_spike_at: Fraction = 0.5
    grad_spike_steps: Count = 10


@dataclass(frozen=True)
class RunConfig:
    """How runs execute. None of these changes a result beyond rounding."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    compile: bool = True
    stack_size: Count | None = None
    workers: Count | None = None
    checkpoint_seconds: NonNegative = 60.0
    keep_weights: bool = True
    keep_checkpoints: bool = False
    cache_dir: str | None = None
    stack_file: str | None = None
    in_search: bool = False
    attention: Literal["auto", "fused", "written_out"] = "auto"
    keep_snapshot: bool = True
    snapshot_steps: tuple[Count, ...] = ()
    cuda_graph: bool = True
    gpus: Count = 1
    """For each trial of a command."""


@dataclass(frozen=True)
class CommandConfig:
    """A program of the user's that trains in place of our trainer, and how to read its loss."""

    argv: tuple[Annotated[str, Field(min_length=0)], ...] = ()
    pattern: str | None = None
    loss_column: str | None = None
    step_column: Annotated[str, Field(min_length=0)] | None = None


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    # What is left out comes from wandb's variables, or from where the folder was sent before.
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    timeout_seconds: Positive = 120.0


class HydraJob(NamedTuple):
    overrides: tuple[str, ...] = ()
    number: int = 0


# Fields of a Config that are no settings, but say how Hydra came to it.
ORIGIN_FIELDS = ("lr_ties", "job", "auto_keys")


@dataclass(frozen=True)
class Config:
    """All the settings of one run."""

    # `name`, `_target_` (the variant's class) and that class's keyword arguments.
    norm: dict[str, Any] = field(
        default_factory=lambda: {"name": "none", "_target_": "repro.model.variants.Variant"}
    )
    model: ModelConfig = ModelConfig()
    # The fingerprint of the tokens is hashed in its place.
    data: Annotated[DataConfig, Role.UNHASHED] = field(default_factory=DataConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()
    probe: Annotated[ProbeConfig, Role.OBSERVES] = ProbeConfig()
    plant: Annotated[PlantConfig, Role.PER_RUN] = PlantConfig()
    run: Annotated[RunConfig, Role.UNHASHED] = RunConfig()
    wandb: Annotated[WandbConfig, Role.UNHASHED] = WandbConfig()
    seed: Annotated[int, Field(ge=0, lt=2**32), Role.PER_RUN] = 0
    out_dir: Annotated[str, Role.UNHASHED] = "outputs/default"
    arch: ArchConfig = field(default_factory=ArchConfig)
    # A command's run has settings of its own, from `command_settings`.
    command: Annotated[CommandConfig, Role.UNHASHED] = CommandConfig()
    args: dict[str, Any] = field(default_factory=dict)
    """The values of the command's placeholders."""
    lr_ties: dict[str, str] | None = field(default=None, compare=False)
    """How settings follow the LR, as Hydra's interpolations showed."""
    job: HydraJob = field(default=HydraJob(), compare=False)
    auto_keys: list[str] = field(default_factory=list, compare=False)
    """The regularisers that were left at `auto`, which a model that comes trained goes without."""

    @property
    def sections(self) -> dict[str, Any]:
        """Returns the settings as nested dictionaries, as config.yaml holds them."""
        return {key: value for key, value in asdict(self).items() if key not in ORIGIN_FIELDS}

    @property
    def probe_every(self) -> int:
        return self.probe.every or max(20, self.train.steps // 200)

    @property
    def probes_each_step(self) -> bool:
        """Resolves `probe.each_step=auto`.

        The signals are by-products of the fused kernel, but cost too much on a CPU.
        """
        if self.probe.each_step != "auto":
            return self.probe.each_step
        return self.run.device == "cuda" and self.probe.enabled and not self.arch.factory

    @property
    def tries_graph(self) -> bool:
        """Tells whether steps may be replayed as a CUDA graph.

        A user's model, rule or optimiser may keep state in Python, which a graph would freeze.
        """
        run, is_ours = self.run, not self.arch.factory and self.optim.name in OPTIMIZERS
        return run.device == "cuda" and run.compile and run.cuda_graph and is_ours
