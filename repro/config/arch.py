"""The settings that choose a block design, or a model of the user's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from repro.config.fields import Positive
from repro.errors import UserError

DESIGNS = ("wortsman", "llama", "olmo2", "gpt2")


@dataclass(frozen=True)
class ArchConfig:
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


def arch_values(choice: str, node: Mapping[str, Any]) -> dict[str, Any]:
    """From Hydra's node. Beside a factory every key is its argument, even one that we have too."""
    if "factory" not in node:
        return {"name": choice, **node}
    if choice in DESIGNS:
        raise UserError(f"arch.factory is set, but arch={choice} ignores it. Use arch=custom.")
    if not node["factory"]:
        raise UserError(f"arch={choice} needs arch.factory=module.function to build the model.")
    arguments = {key: value for key, value in node.items() if key != "factory"}
    return {"name": choice, "factory": node["factory"], "arguments": arguments}
