"""A model's MLPs, each as one chain whose last matmul waits for its residual."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from epifuse.api.matmul import matmul
from epifuse.errors import UnsupportedEpilogue
from epifuse.hf.modules.deferred_matmul import Deferring, dropped, through_hidden
from epifuse.nn.patch_detection import unfamiliar


def why_activation_unsupported(activation: Any) -> str | None:
    """Why `activation` cannot be an epilogue, or None.

    An activation with tensors of its own may treat a dimension as channels, so it is not tried.
    """
    is_module = isinstance(activation, torch.nn.Module)
    if is_module and activation.state_dict():
        return "its activation has parameters"
    probe = torch.empty(2, 2, 2, dtype=torch.bfloat16, device="meta")
    try:
        # `forward` skips hooks, which expect real tensors.
        matmul(probe, probe, activation.forward if is_module else activation)
    except UnsupportedEpilogue:
        return "its activation cannot be fused"
    return None


class MLP(Deferring):
    summary = "a chain, with its activation"
    first: ClassVar[tuple[str, ...]] = ("fc1",)
    others: ClassVar[tuple[str, ...]] = ("activation_fn", "fc2")  # and perhaps a dropout

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        unknown = unfamiliar(type(module).forward, cls.first + cls.others)
        return unknown or why_activation_unsupported(getattr(module, cls.others[0]))

    def pending(self, hidden_states: Tensor) -> Any:
        first = [getattr(self, name) for name in self.first]
        activation, last, *dropout = [getattr(self, name) for name in self.others]
        value = through_hidden(hidden_states, first, activation, last)
        return dropped(dropout[0], value) if dropout else value


class GatedMLP(MLP):
    summary = "a chain, with its gate"
    first, others = ("gate_proj", "up_proj"), ("act_fn", "down_proj")


class GPT2MLP(MLP):
    first, others = ("c_fc",), ("act", "c_proj", "dropout")
