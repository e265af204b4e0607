"""Finds and measures the attention of any model while it runs."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

from repro.errors import UserError
from repro.numerics import Tensors
from repro.tracer.calls import Call, flex_call, is_flex, run_flex, sdpa_call
from repro.tracer.choices import Choices
from repro.tracer.eager import PRODUCTS, SOFTMAXES, Trails, over_last_axis
from repro.tracer.layers import Layers, Place
from repro.tracer.modules import Outputs, on_outputs
from repro.tracer.overflow import Overflows
from repro.tracer.recompute import keep_checkpoints_eager

QK_NORM_NAMES = ("q_norm", "k_norm", "qk_norm", "q_layernorm", "k_layernorm", "query_norm")


class Observed:
    """What a Watcher measured, layer by layer in the order of the calls."""

    def __init__(self) -> None:
        self.layers: list[dict[str, Tensor]] = []
        self.head_dim = self.seq_len = 0
        self.names: list[str] = []
        """Each layer's module."""
        self.doubts: list[str] = []
        """Why the layers may be incomplete or miscounted."""
        self.attention_cap: float | None = None
        self.qk_normed: bool | None = None
        """True if a module's name shows a QK-norm. One can also hide under any other name."""
        self.stream: Tensors = {}
        """The size of the residual stream after each block."""
        self.overflow = ""
        """Where float16 first overflowed, if it did."""


class Watcher(TorchFunctionMode):
    """Fills `seen` in each `watching` block. Unless `strict`, a mask applies where it fits."""

    def __init__(
        self,
        model: nn.Module,
        seen: Observed,
        padding_mask: Tensor | None = None,
        pool: bool = False,
        strict: bool = True,
    ) -> None:
        super().__init__()
        self.seen, self.padding_mask, self._strict = seen, padding_mask, strict
        self._layers, self._trails = Layers(model, pool), Trails()
        self._unknown_softmax: Place | None = None
        self._tracker, self.choices = ModuleTracker(), Choices()
        self.outputs, self._overflows = Outputs(model, pool), Overflows()
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        if any(n.endswith(QK_NORM_NAMES) and type(m) is not nn.Identity for n, m in modules):
            self.seen.qk_normed = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._layers.start_pass(drops=False)
        try:
            with ExitStack() as stack:
                # Compiled code would hide its calls, or be compiled again with the probes in it.
                if "torch._dynamo" in sys.modules:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(on_outputs(self._take_output))
                stack.enter_context(self)
                yield
        finally:
            self._trails, self._unknown_softmax = Trails(), None
            self._layers.release()
            self.seen.doubts = self._layers.doubts()
            self.seen.stream, self.seen.overflow = self.outputs.stream(), self._overflows.first

    def _take_output(self, module: nn.Module, output: Any) -> None:
        if not self._tracker.is_bw:
            with torch._C.DisableTorchFunction(), _hidden_from_dispatch_modes():
                self.outputs.take(module, output, self.padding_mask)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = run_flex(func, args) if is_flex(func) else func(*args, **kwargs)
        # Activation checkpointing repeats the forward pass during the backward one.
        if not self._tracker.is_bw:
            try:
                keep_checkpoints_eager()
                with _hidden_from_dispatch_modes():
                    self._observe(func, args, kwargs, result)
            except UserError:
                raise
            except Exception as error:
                self._miss(self._layers.place(), f"{type(error).__name__}: {error}")
        return result

    def _observe(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "").strip("_")
        self.choices.note(name, args, kwargs, result)
        self._overflows.note(name, args, kwargs, result)
        if func is F.scaled_dot_product_attention:
            self._measure(sdpa_call(*args, **kwargs))
        elif is_flex(func):
            self._measure(flex_call(*args))
        elif func is F.multi_head_attention_forward:
            self._repeat_through_sdpa(func, args, kwargs)
        elif call := self._trails.follow(name, args, kwargs, result):
            self._measure(call)
        elif name in SOFTMAXES and result.ndim > 2 and over_last_axis(args, kwargs):
            self._unknown_softmax = self._layers.place()
        elif name in PRODUCTS and (place := self._unknown_softmax):
            self._unknown_softmax = None
            if place.frame is self._layers.place().frame:
                self._miss(place, "its softmax takes scores that could not be followed")

    def _repeat_through_sdpa(self, func: Any, args: Any, kwargs: Any) -> None:
        """Repeats nn.MultiheadAttention's call through SDPA, since its inside is hidden."""
        given = inspect.signature(func).bind(*args, **kwargs).arguments
        with torch.no_grad(), self:
            without_dispatch(func)(**given | {"need_weights": False, "training": False})

    def _measure(self, call: Call) -> None:
        seen, layers = self.seen, self._layers
        place = layers.place()
        if not layers.takes(place):
            return
        try:
            measured = call.measure(self.padding_mask)
        except UserError:
            if self._strict:
                raise
            measured = call.measure(None)
        layers.add(place, call, measured)
        seen.layers = [measured.stats for measured in layers.found.values()]
        seen.names = [name for name, _ in layers.found]
        seen.head_dim = max(seen.head_dim, call.query.shape[-1])
        seen.seq_len = max(seen.seq_len, call.key.shape[-2])
        if call.cap is not None:
            seen.attention_cap = call.cap

    def _miss(self, place: Place, reason: str) -> None:
        if self._layers.takes(place):
            self._layers.missed[place.name] = reason


def without_dispatch(function: Any) -> Callable[..., Any]:
    """Copies a Python function of torch's, so that it runs its own body under a mode."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    copy = type(function)(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _hidden_from_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides our products from selective checkpointing, which would replay them as the model's."""
    # PyTorch has no public way. Imported here, a change to it is reported as missed attention.
    from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

    return _disable_current_modes() if is_in_torch_dispatch_mode() else nullcontext()
