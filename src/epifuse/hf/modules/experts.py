"""The experts of a mixture, as two grouped matmuls. The block and its router stay unchanged."""

from functools import partial
from typing import Any

from torch import Tensor

from epifuse.fusions import swiglu
from epifuse.hf.modules.mlps import why_activation_unsupported
from epifuse.hf.modules.weights import Quantizable, is_readable
from epifuse.ir.passes.grouping import MAX_GROUPS
from epifuse.nn.expert_checkpoints import BIASES, WEIGHTS
from epifuse.nn.experts import ExpertLayers, Glu, gated, through_experts
from epifuse.nn.linear import has_hooks
from epifuse.nn.patch_detection import is_unpatched


class Experts(Quantizable):
    summary = "two grouped matmuls, with the gate"
    weight_names = WEIGHTS
    act_fn: Any

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        if module.num_experts > MAX_GROUPS:
            return f"it has more than {MAX_GROUPS:,} experts"
        if not is_unpatched(getattr(module, "_apply_gate", None)):
            return "it gates in another way"
        return why_activation_unsupported(module.act_fn) if hasattr(module, "act_fn") else None

    def _glu(self) -> Glu:
        return partial(gated, self.act_fn)

    def forward(self, hidden_states: Tensor, experts: Tensor, weights: Tensor) -> Any:
        is_whole = all(is_readable(getattr(self, name)) for name in WEIGHTS)
        if not is_whole or has_hooks(getattr(self, "act_fn", None)):
            return super().forward(hidden_states, experts, weights)
        gate_up, down = map(self.matrix, WEIGHTS)
        gate_up_bias, down_bias = (getattr(self, name, None) for name in BIASES)
        layers = ExpertLayers(
            gate_up, down, gate_up_bias, down_bias, self._glu(), self.inputs_first
        )
        return through_experts(layers, hidden_states, experts, weights)


class GptOssExperts(Experts):
    inputs_first = True
    alpha: float
    limit: float

    def _glu(self) -> Glu:
        return partial(swiglu, alpha=self.alpha, beta=1.0, limit=self.limit)
