"""A stack of causal layers that skips the attention mask under `torch.compile`, as it does eagerly.

Eagerly, transformers reads the positions back, finds no packed sequences, and lets attention skip
the upper triangle. A compiler cannot read the positions, so it would get a mask and a slower
kernel.
"""

import importlib
import inspect
from typing import Any, ClassVar

import torch

from epifuse.hf.patching.rebinding import rebound, why_not_rebindable
from epifuse.hf.patching.swapping import Fused
from epifuse.nn.patch_detection import published

_MASKS, _MASKING = "masking_utils", "create_causal_mask"
# Any other input may affect the mask. Such inputs are not listed, as releases rename them.
_UNMASKED_INPUTS = ("input_ids", "inputs_embeds", "num_items_in_batch", "shift_labels")


class Decoder(Fused):
    summary = "no needless mask under torch.compile"
    unmasking_forward: ClassVar[Any]
    usual_mask: ClassVar[Any]
    registered_masks: ClassVar[Any]

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        masking = inspect.unwrap(type(module).forward).__globals__.get(_MASKING)
        if masking is None or masking is not published(_MASKS, _MASKING):
            return "it masks in another way"
        return why_not_rebindable(type(module).forward)

    @classmethod
    def members(cls, original_class: Any) -> dict[str, Any]:
        masks = importlib.import_module(f"transformers.{_MASKS}")
        return {
            "unmasking_forward": staticmethod(rebound(original_class.forward, _MASKING, _no_mask)),
            "usual_mask": staticmethod(published(_MASKS, "sdpa_mask")),
            "registered_masks": masks.ALL_MASK_ATTENTION_FUNCTIONS,
        }

    @classmethod
    def fuses_around(cls, name: str) -> bool:
        return False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        config: Any = self.config
        is_traced = torch.compiler.is_dynamo_compiling() and config._attn_implementation == "sdpa"
        is_usual = is_traced and self.registered_masks["sdpa"] is self.usual_mask
        if is_usual and _is_bare(args, kwargs):
            return self.unmasking_forward(self, *args, **kwargs)
        return self.original_class.forward(self, *args, **kwargs)


def _is_bare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether there are only tokens and flags, and so no padding, positions or cache."""
    others = (value for name, value in kwargs.items() if name not in _UNMASKED_INPUTS)
    return len(args) <= 1 and all(value is None or isinstance(value, bool) for value in others)


def _no_mask(*_: Any, **__: Any) -> None:
    return None
