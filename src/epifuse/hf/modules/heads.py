"""A language model that computes its training loss without storing the logits."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.qtensor import QTensor
from epifuse.hf.modules.projections import is_plain
from epifuse.hf.patching.swapping import Fused, ModuleProxy
from epifuse.loss.api import linear_cross_entropy
from epifuse.nn.patch_detection import published

_LOSSES = "loss.loss_utils"


class CausalLM(Fused):
    summary = "the last matmul and the loss, in training"
    usual_loss: ClassVar[Any]

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        parts = (published(_LOSSES, name) for name in ("ForCausalLMLoss", "fixed_cross_entropy"))
        return None if all(parts) else "its loss is patched"

    @classmethod
    def members(cls, original_class: Any) -> dict[str, Any]:
        return {"usual_loss": staticmethod(published(_LOSSES, "ForCausalLMLoss"))}

    @classmethod
    def fuses_around(cls, name: str) -> bool:
        return name == "lm_head"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self
        if self._fuses_loss(kwargs):
            loss = _Loss(self.lm_head)
            model = ModuleProxy(self, {"lm_head": loss.keep, "loss_function": loss.compute})
        return self.original_class.forward(model, *args, **kwargs)

    def _fuses_loss(self, kwargs: dict[str, Any]) -> bool:
        """Whether this call can fuse. A tuple output cannot: without logits, its items shift."""
        model: Any = self
        as_tuple = not model.config.return_dict or kwargs.get("return_dict") is False
        if not self.training or kwargs.get("labels") is None or as_tuple:
            return False
        usual = model.loss_function is self.usual_loss
        return usual and is_plain(model.lm_head) and not isinstance(model.lm_head.weight, QTensor)


class _Loss:
    """Replaces both the head and the loss function. The head only keeps its input for the loss."""

    def __init__(self, head: Any) -> None:
        self._head = head

    def keep(self, hidden_states: Tensor) -> None:
        self._hidden_states = hidden_states

    def compute(
        self,
        logits: None,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Compute the loss. The arguments are those of transformers' `ForCausalLMLoss`."""
        hidden = self._hidden_states.flatten(0, -2)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        loss = linear_cross_entropy(
            hidden,
            self._head.weight,
            shift_labels.flatten().to(hidden.device),
            bias=self._head.bias,
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
        )
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(hidden.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch
