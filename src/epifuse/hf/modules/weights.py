"""Weights that are quantized for inference, while the originals wait in host memory."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from epifuse.api.quantize import quantize
from epifuse.dispatch.args.checks import TRACING_TYPES
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.qtensor import QTensor
from epifuse.formats.qtensor_ops import part_layouts
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.hf.patching.swapping import Fused
from epifuse.torch_compat import parameters_of, version_of

FORMATS: dict[str, Callable[[Tensor], Any]] = {
    "int4": lambda weight: quantize(weight, "uint4", 128, scale_dtype=weight.dtype),
    "mxfp4": lambda weight: quantize(weight, "mxfp4"),
    "fp8": lambda weight: quantize(weight, "e4m3", (1, -1)),
}
_READABLE_TYPES = (*PLAIN_TYPES, *TRACING_TYPES, QTensor)
_LEAST_SIZE = 128  # a smaller layer is a router or a classifier, and gains nothing
_SOURCES = "_weight_sources"


def is_readable(tensor: Tensor) -> bool:
    """Whether the kernels accept the type and dtype of `tensor`."""
    return type(tensor) in _READABLE_TYPES and tensor.dtype in VALUE_DTYPES


def quantizable_weights(model: torch.nn.Module) -> set[int]:
    """The ids of the weights that may be quantized, which leaves out heads and tied weights."""
    owners = Counter(
        id(weight) for module in model.modules() for weight in module.parameters(recurse=False)
    )
    finders = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = {id(getattr(find(), "weight", None)) for find in finders if find}
    return {
        id(weight)
        for weight in model.parameters()
        if type(weight) is Parameter and weight.dtype.itemsize == 2 and not weight.is_meta
        if min(weight.shape[-2:], default=0) >= _LEAST_SIZE and owners[id(weight)] == 1
    } - heads


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


class _Source(NamedTuple):
    """A quantized weight, and the original that it was made from."""

    original: Parameter
    version: int | None  # of the original, when it was quantized
    quantized: Parameter
    format: str


class Quantizable(Fused):
    """A module whose weights may be quantized. Its state dict still has the original weights."""

    weight_names: ClassVar[tuple[str, ...]]
    inputs_first: ClassVar[bool] = False  # its matrices are (K, N)

    def matrix(self, name: str = "weight") -> Tensor:
        """The weight `name` as a B operand, (..., K, N)."""
        if _SOURCES in self.__dict__ and not torch.compiler.is_compiling():
            self._follow_originals()
        weight: Tensor = getattr(self, name)
        return weight if self.inputs_first else weight.mT

    def _follow_originals(self) -> None:
        """Quantize again each original that has changed in place, as by loading a checkpoint."""
        for name, source in self._sources().items():
            if source.version != _version(source.original):
                self.quantize_weight(name, source.original, source.format)

    def quantize_weight(self, name: str, original: Parameter, format: str) -> None:
        now = getattr(self, name)
        values = original.detach().to(now.device, now.dtype)
        codes = FORMATS[format](values.mT).mT if self.inputs_first else FORMATS[format](values)
        if isinstance(now, QTensor) and part_layouts(now) == part_layouts(codes):
            with torch.inference_mode():  # in place, since a CUDA graph may have its address
                now.copy_(codes)
        else:
            parameters_of(self)[name] = Parameter(codes, requires_grad=False)
        original.data = original.data.to("cpu", now.dtype)
        source = _Source(original, _version(original), getattr(self, name), format)
        self.__dict__.setdefault(_SOURCES, {})[name] = source

    def _sources(self) -> dict[str, _Source]:
        """The quantized weights by name, except those that have been replaced since."""
        sources = self.__dict__.get(_SOURCES, {}).items()
        return {
            name: source
            for name, source in sources
            if parameters_of(self).get(name) is source.quantized
        }

    def _with_originals(self) -> dict[str, Any]:
        return parameters_of(self) | {
            name: source.original for name, source in self._sources().items()
        }

    def _restore_weights(self) -> None:
        for name, (original, _, quantized, _) in self._sources().items():
            original.data = original.data.to(quantized.device)
            parameters_of(self)[name] = original
        self.__dict__.pop(_SOURCES, None)

    def unswap(self) -> None:
        self._restore_weights()
        super().unswap()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._follow_originals()
        duplicate = super().__deepcopy__(memo)
        for name, source in duplicate._sources().items():  # a copy counts its changes afresh
            duplicate.__dict__[_SOURCES][name] = source._replace(version=_version(source.original))
        return duplicate

    def _pickled_state(self) -> dict[str, Any]:
        state = super()._pickled_state() | {"_parameters": self._with_originals()}
        return {name: value for name, value in state.items() if name != _SOURCES}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for original, *_ in self._sources().values():
            dtype = fn(original.new_empty(0)).dtype
            if dtype.itemsize != 2:
                message = "Quantized weights need 16 bits, so the model takes its own back."
                warnings.warn(message, stacklevel=1)
                self._restore_weights()
                break
            original.data = original.data.to(dtype)
        sources = self._sources()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, source in sources.items():  # a move may make a new parameter
            self.__dict__[_SOURCES][name] = source._replace(quantized=getattr(self, name))
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, (original, *_) in self._sources().items():
            state[prefix + name] = original if keep_vars else original.detach()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        sources = self._sources()
        parameters_of(self).update(self._with_originals())
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            for name, source in sources.items():
                loaded, parameters_of(self)[name] = getattr(self, name), source.quantized
                if prefix + name in state:
                    self.quantize_weight(name, loaded, source.format)
