"""`ef.accelerate`, which walks a model and swaps what it can."""

import functools
from typing import Any, Literal

import torch
from torch.nn import Module

from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.hf.modules.heads import CausalLM
from epifuse.hf.modules.weights import FORMATS, Quantizable, is_readable, quantizable_weights
from epifuse.hf.patching.swapping import Fused, can_bypass, subclass, unswap_all
from epifuse.hf.registry import NEEDS_NOTHING, fused_class
from epifuse.hf.report import Report
from epifuse.routes.compile_ahead import Ahead


def accelerate(
    model: Module,
    *,
    weights: Literal["int4", "mxfp4", "fp8"] | None = None,
    fuse_loss: bool = True,
) -> Report:
    """Fuse the layers of a Hugging Face transformers model, in place.

    The model's state dict stays as it was. The work of an earlier call, on this model or on the
    model that it was copied from, is undone first.

    Args:
        model: Llama, Mistral, Qwen3, GPT-2, BERT, ViT, Qwen3-MoE, Mixtral or gpt-oss, with any
            head, or a module that contains one. In any other model, only the linear layers are
            swapped.
        weights: The format to quantize the layers' weights to, for inference. The original weights
            move to host memory. None leaves the weights as they are.
        fuse_loss: Whether a language model that is training, and is given `labels`, computes its
            loss without storing the logits. It then returns None for the logits.

    Returns:
        A report of which modules were swapped and which were left. Print it, or call its `undo()`.

    Raises:
        ValueError: If `weights` is given, but no weight of the model can be quantized.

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
                f"No weight can be quantized to {weights}. One must be in bfloat16 or float16, off "
                "the meta device, 128 x 128 or larger, and in a layer with no adapter or hook. "
                "Convert the model, and add those afterwards."
            )
    except BaseException:
        unswap_all(model)
        raise
    Ahead.runs_a_model = True  # a frozen model's calls would not show it
    return walk.report


class _Walk:
    """One traversal of a model, which swaps its modules and fills in the report."""

    def __init__(self, model: Module, format: str | None, fuse_loss: bool) -> None:
        self.report, self.has_quantized = Report(model), False
        self._format, self._fuse_loss = format, fuse_loss
        self._quantizable = quantizable_weights(model) if format else set()
        self._subclass = functools.cache(subclass)  # a later walk may find the code patched

    def visit(self, name: str, module: Any) -> None:
        if isinstance(module, Fused):  # the module appears twice in the model
            return
        if hasattr(module, "base_layer"):
            self.report.left[name] = "it is an adapter"
            return
        self._swap(name, module)
        left_before, prefix = len(self.report.left), f"{name}." if name else ""
        for key, child in module.named_children():
            self.visit(prefix + key, child)
        left = (left_name.removeprefix(prefix) for left_name in [*self.report.left][left_before:])
        if name in self.report.swapped and any(map(module.fuses_around, left)):
            self.report.swapped[name] += ", but not around what is left"

    def _swap(self, name: str, module: Any) -> None:
        fused: Any = fused_class(module)
        if fused is None or (fused is CausalLM and not self._fuse_loss):
            if fused is None and (reason := _why_no_fused_form(module)):
                self.report.left[name] = reason
            return
        # A hook on a larger module sees the same tensors as before.
        reason = (
            _why_layer_unsupported(module)
            if issubclass(fused, Quantizable)
            else _why_forward_unsupported(module)
        )
        if reason := reason or fused.why_unsupported(module):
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


def _why_forward_unsupported(module: Any) -> str | None:
    return "its `forward` has been replaced" if "forward" in module.__dict__ else None


def _why_layer_unsupported(module: Any) -> str | None:
    """Why a layer's weights cannot be used directly, or None if they can."""
    for weight in module.parameters(recurse=False):
        if hasattr(weight, "to_local"):
            return "it is tensor-parallel or sharded"
        if not is_readable(weight):
            return f"it has a {type(weight).__name__} of {dtype_name(weight.dtype)}"
    return _why_forward_unsupported(module) or (None if can_bypass(module) else "it has a hook")


def _why_no_fused_form(module: Any) -> str | None:
    """The report's entry for a module with no fused form, or None if it multiplies no matrices."""
    kind = type(module).__name__
    if kind in NEEDS_NOTHING or "Embedding" in kind:
        return None
    if any(type(child) is torch.nn.Linear for child in module.children()):
        return f"{kind} has no fused form, so its linear layers run one by one"
    has_matrix = any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    return f"{kind} has no fused form" if has_matrix else None
