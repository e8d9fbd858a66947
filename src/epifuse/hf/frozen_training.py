"""Warns of training that would miss a model's quantized weights."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from epifuse.formats.qtensor import QTensor
from epifuse.hf.overrides import State, override
from epifuse.hf.weights import has_quantized_weights
from epifuse.torch_compat.shared_graphs import traced_local, while_tracing


@dataclass
class TrainingCheck:
    """Whether some block of a model has been checked."""

    is_done: bool = False


@dataclass
class _Checked(State):
    check: TrainingCheck


def add_training_check(block: Module, check: TrainingCheck) -> None:
    if has_quantized_weights(block):
        override(block, "forward", _forward, _Checked(check))


def _forward(block: Module, inner: Any, checked: _Checked, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        while_tracing(_check_traced)
    else:
        _check(block, checked.check)
    return inner(*args, **kwargs)


def _check_traced(context: Any) -> None:
    _check(traced_local(context, "block"), traced_local(context, "checked").check)


def _check(block: Module, check: TrainingCheck) -> None:
    """Warn if the block trains as if it were not quantized, with nothing else frozen."""
    if check.is_done or not (block.training and torch.is_grad_enabled()):
        return
    check.is_done = True
    others = [weight for weight in block.parameters() if not isinstance(weight, QTensor)]
    if has_quantized_weights(block) and others and all(weight.requires_grad for weight in others):
        warnings.warn(
            "The model's quantized weights get no gradient, so only its other parameters, such as "
            "norms and embeddings, would train. Add LoRA adapters, or train in fp8 by passing "
            "precision='fp8' in place of `weights`. For inference, call model.eval().",
            stacklevel=1,
        )
