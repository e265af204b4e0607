"""The interface between a model and the trainer. No other package names a parameter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from repro.errors import UserError
from repro.model.variants import Variant

StackWeights = Callable[[], Mapping[str, Tensor]]
"""Gives every parameter and buffer of a stack, as [N, ...]."""


@dataclass(frozen=True)
class ModelParts:
    """A model's parts, as names of its parameters. Tied tensors have one name."""

    blocks: Sequence[Sequence[str]]
    """Each block's matrices."""
    embeddings: Sequence[str]
    head: str | None
    """[vocabulary, width], if it is known."""
    attention_width: int
    """Heads x head dim, summed over the layers."""
    head_dim: int
    casts: Sequence[str] = ()
    """What mixed precision rounds before a stage gets it."""
    returns_logits: bool = False
    """Otherwise the loss applies the head, so that it need not hold all logits at once."""
    adjusts: bool = False
    """Whether `after_step` changes anything."""
    cannot_stack: str | None = None
    """The reason, for a model that does not run under vmap."""
    cautions: Sequence[str] = ()
    """Sentences for the user."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What a diagnosis and its cure have to know."""
    qk: Sequence[str] = ()
    """The matrices that make queries and keys."""
    vo: Sequence[str] = ()
    """The attention's other matrices."""
    gains: Sequence[str] = ()

    @property
    def lr_groups(self) -> dict[str, Sequence[str]]:
        """Returns the weights that each `optim.<group>_lr_factor` acts on.

        None is in two groups.
        """
        attention = {*self.qk, *self.vo}
        return {
            "qk": self.qk,
            "vo": self.vo,
            "mlp": [name for name in self.block_matrices if name not in attention],
            "gain": self.gains,
            "embedding": self.embeddings,
            "head": [self.head] if self.head and self.head not in self.embeddings else [],
        }

    @property
    def block_matrices(self) -> list[str]:
        return list(dict.fromkeys(name for block in self.blocks for name in block))


class Stage(nn.Module):
    """One call on a part of a model, as a module: `functional_call` reaches only `forward`."""

    def __init__(
        self, part: nn.Module, call: Callable[..., Any], names: Sequence[str], prefix: str = ""
    ) -> None:
        """`names` are the model's for the tensors that the call reads, all under `prefix`."""
        super().__init__()
        self.part, self.call = part, call
        self.own_names = {name: f"part.{name.removeprefix(prefix)}" for name in names}

    def select(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Picks this stage's weights, under names that make all blocks alike to the compiler."""
        return {own: weights[name] for name, own in self.own_names.items()}

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.part, *inputs)


class Model(Protocol):
    """What the trainer needs of an `nn.Module`."""

    variants: list[Variant]
    """One for each layer that takes our attention kernels."""

    def parts(self) -> ModelParts: ...

    def initialise(self, seed: int) -> None: ...

    def stages(self) -> list[Stage]:
        """Returns the forward pass.

        Each takes the last one's output (the first, the tokens) and the attention kernel. It
        returns its own output, with its heads' max logits or None, and perhaps what
        `read_extras` takes. Stages that look alike compile once.
        """

    def gradient(
        self, objective: Tensor, params: Tensor, weights: StackWeights, tokens_BT: Tensor
    ) -> Tensor:
        """Runs the backward pass. The last two are for a model that repeats its forward pass."""

    def after_step(self, max_logit_LH: Tensor) -> dict[str, Tensor]:
        """Returns new values, by name, for the tensors that change outside the optimiser."""

    def place(self, device: Any) -> None:
        """Becomes a template for that device: `functional_call` will supply every weight."""

    def tune_for_gpu(self) -> None:
        """Switches to forms that a GPU runs faster, and that differ only in rounding."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def named_buffers(self) -> Iterator[tuple[str, Tensor]]: ...
    def train(self, mode: bool = True) -> Any: ...


def tensor_names(model: Model | nn.Module, prefix: str = "") -> list[str]:
    return [prefix + name for name, _ in (*model.named_parameters(), *model.named_buffers())]


def vector_gains(model: nn.Module) -> list[str]:
    """Returns every parameter that is neither a matrix nor a bias."""
    return [n for n, w in model.named_parameters() if w.ndim < 2 and not n.endswith("bias")]


def check_parts(model: Model, vocab_size: int) -> None:
    parts, shapes = model.parts(), {n: p.shape for n, p in model.named_parameters()}
    named = [*parts.block_matrices, *parts.embeddings, *filter(None, [parts.head])]
    faults = [f"{name} is not a matrix" for name in named if len(shapes.get(name, ())) < 2]
    if not (parts.blocks and all(parts.blocks)):
        faults.append("a block has no matrix")
    if parts.head in shapes and shapes[parts.head][0] < vocab_size:
        faults.append(f"the head has fewer than {vocab_size} rows")
    if parts.head is None and not parts.returns_logits:
        faults.append("it has no head")
    if faults:
        raise UserError(f"The model is not one that can be trained: {'; '.join(faults)}.")
