"""Has a language model's head return `DeferredLogits`, in a call that is for a training loss."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.hf.compiling import UnderUsersCompile, join_users_graph
from epifuse.hf.logits import DeferredLogits, Operands, Usage, deferred_linear
from epifuse.hf.losses import SHORTCUTS
from epifuse.hf.overrides import State, override
from epifuse.plan.config import Config
from epifuse.torch_compat import is_jit_tracing, is_sharded_between_calls, is_transformed
from epifuse.torch_compat.shared_graphs import while_tracing

# The keywords that show that a loss will follow. A `Trainer` that smooths the labels keeps them
# from the model, but still passes their number.
_LOSS_KEYWORDS = "labels", "shift_labels", "num_items_in_batch"
_BYPASSED = "other code has bypassed the head, as TRL's trainers do for their own chunked loss"

DeferredLogits.SHORTCUTS = SHORTCUTS


@dataclass
class Head(State):
    """The state of a model that has a head. The head itself may be replaced between calls."""

    config: Config
    outcome: Usage | UnderUsersCompile | str | None = None  # a string says why it was not deferred


@dataclass
class _Backbone(State):
    """The state of the part of a model that comes before its head."""

    head: Head


def add_head(model: Module, config: Config) -> None:
    override(model, "forward", _forward, state := Head(config))
    backbone = getattr(model, "base_model", model)
    if isinstance(backbone, Module) and backbone is not model:
        override(backbone, "forward", _backbone_forward, _Backbone(state))


def _backbone_forward(_: Module, inner: Any, state: _Backbone, /, *args: Any, **kwargs: Any) -> Any:
    """Forget the head's last outcome, since this may be all of the model that a caller runs."""
    if not torch.compiler.is_compiling():
        state.head.outcome = _BYPASSED
    return inner(*args, **kwargs)


def _forward(model: Any, inner: Any, state: Head, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        while_tracing(join_users_graph)
        return inner(*args, **kwargs)
    if not model.training:
        reason = "the model is not training"
    elif not torch.is_grad_enabled():
        reason = "gradients are disabled"
    elif all(kwargs.get(keyword) is None for keyword in _LOSS_KEYWORDS):
        reason = "the model was given no `labels=`"
    elif is_transformed() or is_jit_tracing():
        reason = "a tracer or a transform of torch.func is active"
    else:
        state.outcome = _BYPASSED
        with _deferring(model.get_output_embeddings(), state):
            return inner(*args, **kwargs)
    try:
        return inner(*args, **kwargs)
    finally:
        state.outcome = reason


@contextlib.contextmanager
def _deferring(head: Module, state: Head) -> Iterator[None]:
    """Defer the first linear layer that `head` calls, on this thread."""
    thread, mode = threading.get_ident(), contextlib.ExitStack()

    def enter(*_: Any) -> None:
        if threading.get_ident() == thread:
            state.outcome = "it does not call `F.linear` on ordinary tensors"
            mode.enter_context(_DeferLinear(state, is_sharded_between_calls(head)))

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            mode.close()

    with (
        head.register_forward_pre_hook(enter),
        head.register_forward_hook(leave, prepend=True, always_call=True),
        mode,
    ):
        yield


class _DeferLinear(TorchFunctionMode):
    def __init__(self, state: Head, is_sharded: bool) -> None:
        super().__init__()
        self._state, self._is_sharded, self._has_seen_one = state, is_sharded, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not self._has_seen_one:
            self._has_seen_one = True
            if (logits := self._deferred(*args, **kwargs or {})) is not None:
                return logits
        return func(*args, **kwargs or {})

    def _deferred(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        tensors = [tensor for tensor in (input, weight, bias) if tensor is not None]
        if not all(map(_is_ordinary, tensors)) or len({tensor.device for tensor in tensors}) > 1:
            return None
        fits = weight.dim() == 2 and input.shape[-1:] == weight.shape[1:]
        if not fits or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        if torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        elif any(tensor.dtype != (dtype := input.dtype) for tensor in tensors):
            return None
        x = input.reshape(-1, input.shape[-1])
        operands = Operands(x, weight, bias, dtype, self._state.config)
        if self._is_sharded:
            operands.copy_weights()
        self._state.outcome = operands.usage
        return deferred_linear(operands, input.shape[:-1])


def _is_ordinary(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and not (tensor.is_nested or tensor.is_inference())
    return is_plain and tensor.dtype in VALUE_DTYPES and tensor.numel() > 0 and not tensor.is_meta
