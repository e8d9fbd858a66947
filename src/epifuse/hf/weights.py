"""Weights that are quantized for inference, while the originals wait in host memory."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from epifuse.api.matmul import matmul
from epifuse.api.quantize import quantize
from epifuse.formats.qtensor import QTensor
from epifuse.formats.qtensor_ops import part_layouts
from epifuse.hf.experts import is_readable, weight_names
from epifuse.hf.overrides import State, has_foreign_forward, override, states_of
from epifuse.nn.linear import biased
from epifuse.nn.patch_detection import is_unpatched
from epifuse.torch_compat import (
    APPLY_METHOD,
    LOAD_METHOD,
    SAVE_METHOD,
    has_own_hooks,
    parameters_of,
    version_of,
)
from epifuse.torch_compat.shared_graphs import traced_local, while_tracing

FORMATS: dict[str, Callable[[Tensor], Any]] = {
    "int4": lambda weight: quantize(weight, "uint4", 128, scale_dtype=weight.dtype),
    "mxfp4": lambda weight: quantize(weight, "mxfp4"),
    "fp8": lambda weight: quantize(weight, "e4m3", (1, -1)),
}
_LEAST_SIZE = 128  # a smaller layer is a router or a classifier, and gains nothing


class _Source(NamedTuple):
    """A quantized weight, and the original that it was made from."""

    original: Parameter
    version: int | None  # of the original, when it was quantized
    quantized: Parameter


@dataclass
class Quantized(State):
    """The quantized weights of a module. Its state dict still has the original weights."""

    format: str
    inputs_first: bool  # its matrices are (K, N)
    forward: Callable[..., Any]  # its class's; if a patch replaces that, the patch runs
    sources: dict[str, _Source] = field(default_factory=dict)

    def quantize(self, module: Module, name: str, original: Parameter) -> None:
        now, rounded = getattr(module, name), FORMATS[self.format]
        values = original.detach().to(now.device, now.dtype)
        codes = rounded(values.mT).mT if self.inputs_first else rounded(values)
        if isinstance(now, QTensor) and part_layouts(now) == part_layouts(codes):
            with torch.inference_mode():  # in place, since a CUDA graph may have its address
                now.copy_(codes)
        else:
            parameters_of(module)[name] = Parameter(codes, requires_grad=False)
        original.data = original.data.to("cpu", now.dtype)
        self.sources[name] = _Source(original, _version(original), getattr(module, name))

    def current(self, module: Module) -> dict[str, _Source]:
        """The quantized weights by name, except those that have been replaced since."""
        return {
            name: source
            for name, source in self.sources.items()
            if parameters_of(module).get(name) is source.quantized
        }

    def originals(self, module: Module) -> dict[str, Parameter]:
        return {name: source.original for name, source in self.current(module).items()}

    def follow_originals(self, module: Module) -> None:
        """Quantize again each original that has changed in place, as by loading a checkpoint."""
        for name, source in self.current(module).items():
            if source.version != _version(source.original):
                self.quantize(module, name, source.original)

    def undo(self, module: Module) -> None:
        for name, (original, _, quantized) in self.current(module).items():
            original.data = original.data.to(quantized.device)
            parameters_of(module)[name] = original
        self.sources.clear()

    def edit_pickle(self, module: Module, attributes: dict[str, Any]) -> None:
        attributes["_parameters"] = parameters_of(module) | self.originals(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Quantized":
        duplicate = memo[id(self)] = Quantized(self.format, self.inputs_first, self.forward)
        for name, source in self.sources.items():  # a copy counts its changes afresh
            original, _, quantized = copy.deepcopy(source, memo)
            is_stale = source.version != _version(source.original)
            version = -1 if is_stale else _version(original)
            duplicate.sources[name] = _Source(original, version, quantized)
        return duplicate


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def quantizable_layers(model: Module) -> list[Module]:
    """Return the layers whose weights may be quantized, which leaves out heads and tied weights."""
    owners = Counter(
        id(weight) for module in model.modules() for weight in module.parameters(recurse=False)
    )
    finders = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = {id(getattr(find(), "weight", None)) for find in finders if find}

    def is_quantizable(module: Module, name: str) -> bool:
        held = parameters_of(module).get(name)
        earlier = (state.originals(module) for state in states_of(module, Quantized))
        weight: Any = next(earlier, {}).get(name, held)
        return (
            type(weight) is Parameter
            and (weight.dtype.itemsize, weight.is_meta, owners[id(held)]) == (2, False, 1)
            and min(weight.shape[-2:]) >= _LEAST_SIZE
            and id(held) not in heads
        )

    return [
        module
        for module in dict.fromkeys(_outside_adapters(model))
        if (names := _weight_names(module)) and all(is_quantizable(module, name) for name in names)
        if not (has_own_hooks(module) or has_foreign_forward(module))
    ]


def _outside_adapters(module: Module) -> Iterator[Module]:
    if not hasattr(module, "base_layer"):
        yield module
        for child in module.children():
            yield from _outside_adapters(child)


def _is_conv1d(module: Module) -> bool:
    """Whether `module` is GPT-2's linear layer, whose weight is (K, N)."""
    return type(module).__name__ == "Conv1D" and is_unpatched(type(module).forward)


def _weight_names(module: Module) -> tuple[str, ...]:
    is_linear = type(module) is torch.nn.Linear or _is_conv1d(module)
    return ("weight",) if is_linear else weight_names(module)


def quantize_layer(module: Module, format: str) -> None:
    """Replace the weights of one of `quantizable_layers` with QTensors."""
    inputs_first = _is_conv1d(module) or getattr(module, "is_transposed", False)
    state = Quantized(format, inputs_first, type(module).forward)
    methods = {"forward": _forward, APPLY_METHOD: _apply, SAVE_METHOD: _save, LOAD_METHOD: _load}
    for name, behavior in methods.items():
        override(module, name, behavior, state)
    for name in _weight_names(module):
        state.quantize(module, name, getattr(module, name))


@dataclass
class TrainingCheck:
    """Whether some block of a model has been checked for training that would miss its weights."""

    is_done: bool = False


@dataclass
class _Followed(State):
    layers: list[tuple[Module, Quantized]]
    training: TrainingCheck
    parameter_count: int  # of the block, before any adapter is added


def follow_originals_in(block: Module, training: TrainingCheck) -> None:
    """Have each call of `block` check its layers' originals, which a compiled graph cannot do."""
    states = ((layer, next(states_of(layer, Quantized), None)) for layer in block.modules())
    layers = [(layer, state) for layer, state in states if state]
    if layers:
        followed = _Followed(layers, training, len([*block.parameters()]))
        override(block, "forward", _follow, followed)


def _follow(block: Module, inner: Any, followed: _Followed, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        while_tracing(_check_traced_training)
    else:
        _check_training(block, followed)
        for layer, state in followed.layers:
            state.follow_originals(layer)
    return inner(*args, **kwargs)


def _check_traced_training(context: Any) -> None:
    _check_training(traced_local(context, "block"), traced_local(context, "followed"))


def _check_training(block: Module, followed: _Followed) -> None:
    """Warn if the block trains as if it were not quantized: with nothing frozen, and no adapter."""
    if followed.training.is_done or not (block.training and torch.is_grad_enabled()):
        return
    followed.training.is_done, parameters = True, [*block.parameters()]
    originals = (each.original for _, state in followed.layers for each in state.sources.values())
    if (
        len(parameters) == followed.parameter_count
        and any(parameter.requires_grad for parameter in parameters)
        and any(original.requires_grad for original in originals)
    ):
        warnings.warn(
            "The weights that ef.accelerate(weights=...) has quantized get no gradient, so only "
            "the model's other parameters, such as norms and embeddings, would train. To train in "
            "fp8, pass precision='fp8' in place of `weights`. For inference, call model.eval().",
            stacklevel=1,
        )


def _forward(module: Any, inner: Any, state: Quantized, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own matmul would multiply by a dequantized copy of the weight."""
    if not torch.compiler.is_compiling():
        state.follow_originals(module)
    weight, (x, *_) = parameters_of(module).get("weight"), (*args, *kwargs.values())
    is_plain = type(module).forward is state.forward and is_readable(x) and x.dim() > 1
    if not (is_plain and isinstance(weight, QTensor)):
        return inner(*args, **kwargs)
    return matmul(x, weight if state.inputs_first else weight.mT, biased, module.bias)


def _apply(
    module: Module, inner: Any, state: Quantized, fn: Callable[[Tensor], Tensor], **options: Any
) -> Any:
    for original in state.originals(module).values():
        dtype = fn(original.new_empty(0)).dtype
        if dtype.itemsize != 2:
            message = "Quantized weights need 16 bits, so the model takes its own back."
            warnings.warn(message, stacklevel=1)
            state.undo(module)
            break
        original.data = original.data.to(dtype)
    sources = state.current(module)
    inner(fn, **options)
    for name, source in sources.items():  # a move may make a new parameter
        state.sources[name] = source._replace(quantized=getattr(module, name))
    return module


def _save(
    module: Module,
    inner: Any,
    state: Quantized,
    tensors: dict[str, Any],
    prefix: str,
    keep_vars: bool,
) -> None:
    inner(tensors, prefix, keep_vars)
    for name, original in state.originals(module).items():
        tensors[prefix + name] = original if keep_vars else original.detach()


def _load(
    module: Module, inner: Any, state: Quantized, tensors: dict[str, Any], prefix: str, *rest: Any
) -> None:
    sources = state.current(module)
    parameters_of(module).update(state.originals(module))
    try:
        inner(tensors, prefix, *rest)
    finally:
        for name, source in sources.items():
            loaded, parameters_of(module)[name] = getattr(module, name), source.quantized
            if prefix + name in tensors:
                state.quantize(module, name, loaded)
