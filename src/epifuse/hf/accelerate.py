"""`ef.accelerate`, which walks a model and swaps what it can."""

import functools
from typing import Any, Literal

import torch
from torch.nn import Module

from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.hf.modules.heads import CausalLM
from epifuse.hf.modules.weights import FORMATS, Quantizable, is_readable, quantizable_weights
from epifuse.hf.patching.swapping import Fused, is_unwatched, subclass, unswap_all
from epifuse.hf.registry import NEEDS_NOTHING, fused_class
from epifuse.hf.report import Report


def accelerate(
    model: Module,
    *,
    weights: Literal["int4", "mxfp4", "fp8"] | None = None,
    fuse_loss: bool = True,
) -> Report:
    """Fuse the layers of a model of transformers, in place. Its state dict stays as it was.

    An earlier call's work, on this model or the one that it is a copy of, is undone first.

    Args:
        model: Llama, Mistral, Qwen3, GPT-2, BERT, ViT, Qwen3-MoE, Mixtral or gpt-oss, with any
            head, or a module that holds one. Of another, only the linear layers are swapped.
        weights: Quantises the layers' weights for inference. The originals move to the host.
        fuse_loss: Whether a language model that is training, and is given `labels`, computes its
            loss without the logits, which it then returns as None.

    Returns:
        What it swapped and what it left. Print it, or call its `undo()`.

    Examples:
        >>> print(ef.accelerate(AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")))
    """
    if not isinstance(model, Module):
        raise TypeError(f"`model` is a {type(model).__name__}, and must be a torch.nn.Module.")
    if weights not in (None, *FORMATS):
        raise ValueError(f"weights={weights!r} must be None, or one of {', '.join(FORMATS)}.")
    if not isinstance(fuse_loss, bool):
        raise TypeError(f"fuse_loss={fuse_loss!r} must be True or False.")
    unswap_all(model)
    walk = _Walk(model, weights, fuse_loss)
    try:
        walk.visit("", model)
        if weights and not walk.has_quantized:
            raise ValueError(
                f"No weight can be quantised to {weights}. One must be in bfloat16 or float16, off "
                "the meta device, 128 x 128 or larger, and in a layer with no adapter or hook. "
                "Convert the model, and add those afterwards."
            )
    except BaseException:
        unswap_all(model)
        raise
    return walk.report


class _Walk:
    def __init__(self, model: Module, format: str | None, fuse_loss: bool) -> None:
        self.report, self.has_quantized = Report(model), False
        self._format, self._fuse_loss = format, fuse_loss
        self._quantizable = quantizable_weights(model) if format else set()
        self._subclass = functools.cache(subclass)  # a later walk may find the code patched

    def visit(self, name: str, module: Any) -> None:
        if isinstance(module, Fused):  # it stands in the model twice
            return
        if hasattr(module, "base_layer"):
            self.report.left[name] = "it is an adapter"
            return
        self._swap(name, module)
        left_before, prefix = len(self.report.left), f"{name}." if name else ""
        for key, child in module.named_children():
            self.visit(prefix + key, child)
        left = (own.removeprefix(prefix) for own in [*self.report.left][left_before:])
        if name in self.report.swapped and any(map(module.fuses_around, left)):
            self.report.swapped[name] += ", but not around what is left"

    def _swap(self, name: str, module: Any) -> None:
        fused: Any = fused_class(module)
        if fused is None or (fused is CausalLM and not self._fuse_loss):
            if fused is None and (reason := _unknown(module)):
                self.report.left[name] = reason
            return
        # A hook on a larger module sees the same tensors as before.
        reason = _untouchable(module) if issubclass(fused, Quantizable) else _replaced(module)
        if reason := reason or fused.obstacle(module):
            self.report.left[name] = reason
            return
        module.__class__ = self._subclass(fused, module.__class__)
        self.report.swapped[name] = fused.summary
        if self._format and isinstance(module, Quantizable):
            weights = {key: getattr(module, key) for key in module.weight_names}
            if self._quantizable.issuperset(map(id, weights.values())):
                for key, weight in weights.items():
                    module.quantize_weight(key, weight, self._format)
                self.report.swapped[name] += f", in {self._format}"
                self.has_quantized = True


def _replaced(module: Any) -> str | None:
    return "its `forward` has been replaced" if "forward" in module.__dict__ else None


def _untouchable(module: Any) -> str | None:
    for weight in module.parameters(recurse=False):
        if hasattr(weight, "to_local"):
            return "it is tensor-parallel or sharded"
        if not is_readable(weight):
            return f"it has a {type(weight).__name__} of {dtype_name(weight.dtype)}"
    return _replaced(module) or (None if is_unwatched(module) else "it has a hook")


def _unknown(module: Any) -> str | None:
    """None for a module that multiplies no matrices of its own."""
    kind = type(module).__name__
    if kind in NEEDS_NOTHING or "Embedding" in kind:
        return None
    if any(type(own) is torch.nn.Linear for own in module.children()):
        return f"{kind} has no fused form, so its linear layers run one by one"
    has_matrix = any(own.dim() > 1 for own in module.parameters(recurse=False))
    return f"{kind} has no fused form" if has_matrix else None
