"""A model's RMS norms, as PyTorch's one kernel in place of seven."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from epifuse.hf.patching.swapping import Fused
from epifuse.nn.patch_detection import unfamiliar

_NAMES = "dtype to torch float32 pow mean rsqrt variance_epsilon weight"


class RMSNorm(Fused):
    summary = "PyTorch's fused norm"
    weight: Tensor
    variance_epsilon: float

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        return unfamiliar(type(module).forward, _NAMES.split())

    def forward(self, hidden_states: Tensor) -> Tensor:
        if hidden_states.dtype != self.weight.dtype:
            return super().forward(hidden_states)  # type: ignore[no-any-return]
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)
