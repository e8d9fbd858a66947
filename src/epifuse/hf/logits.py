"""`DeferredLogits`, a tensor that is computed only if something reads its values.

It is deferred below autograd, so gradients, views and writes in place work as for any tensor. Views
and a few pointwise operators keep it deferred. `losses` then computes a loss from the operands of
the head, and any other operator computes the values first.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.plan.config import Config
from epifuse.routes.reference import without_autocast
from epifuse.torch_compat import (
    aten_log_softmax,
    aten_to_copy,
    aten_unsafe_view,
    disable_subclass_functions,
    make_wrapper_subclass,
    tree_map_only,
    version_of,
)

aten = torch.ops.aten

SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar
_VIEWS = {
    *(aten.view, aten_unsafe_view, aten.slice, aten.select, aten.squeeze, aten.unsqueeze),
    *(aten.transpose, aten.permute, aten.alias, aten.detach),
}
_COPIES = aten.clone.default, aten_to_copy, aten.tanh.default, aten.neg.default, aten_log_softmax
# These methods reach a tensor's memory without calling an operator.
_RAW_METHODS = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.numpy, Tensor.tolist, Tensor.__array__),
    *(Tensor.__dlpack__, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__),
}
_STALE = (
    "These logits were not stored, and the weights that they come from have changed since. Read "
    "them earlier, or pass `fuse_loss=False` to `ef.accelerate`."
)


class Usage:
    """What became of the logits of one call."""

    is_loss_fused = False
    is_computed = False


class Operands:
    """The inputs of the head's linear layer, and the dtype in which it multiplies them."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, config: Config
    ) -> None:
        self.x, self.weight, self.bias, self.dtype, self.config = x, weight, bias, dtype, config
        self.usage = Usage()
        self.is_watched = False  # a hook waits for the gradient of the logits
        self.fsdp_hooks: list[Callable[[Tensor], Any]] = []  # on the logits, innermost unit first
        self.uncomputed: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._is_copied, self._versions = False, self._current_versions()

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.x, self.weight, self.bias) if tensor is not None]

    def _current_versions(self) -> list[int]:
        return [*map(version_of, self._tensors())]

    def copy_weights(self) -> None:
        """Keep the values that the weights have now, since they are about to change or be freed."""
        if not self._is_copied and self._versions == self._current_versions():
            self.weight, self.bias = (
                self.weight.clone(),
                None if self.bias is None else self.bias.clone(),
            )
            self._is_copied, self._versions = True, self._current_versions()

    def check(self) -> None:
        is_freed = any(not tensor.untyped_storage().nbytes() for tensor in self._tensors())
        if is_freed or self._versions != self._current_versions():
            raise RuntimeError(_STALE)

    def cast(self) -> list[Tensor]:
        self.check()
        return [tensor.detach().to(self.dtype) for tensor in self._tensors()]

    def add_fsdp_hooks(self, result: Tensor) -> None:
        """Give `result` FSDP's hooks on the logits, which its backward pass will not reach.

        They gather the weights of the head's unit and of the units around it.
        """
        for hook in reversed(self.fsdp_hooks) if result.requires_grad else ():
            result.register_hook(hook)

    def outlive_step(self, result: Tensor) -> None:
        """Copy the weights when the backward pass reaches `result`, if the logits may yet be read.

        An optimizer's step comes next. A caller who has kept only the loss pays nothing.
        """
        operands = weakref.ref(self)

        def copy_if_needed(_: Any) -> None:
            if (alive := operands()) and alive.uncomputed:
                alive.copy_weights()

        if result.requires_grad and any(tensor.requires_grad for tensor in self._tensors()[1:]):
            result.register_hook(copy_if_needed)


class Layout(NamedTuple):
    """The arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Step(NamedTuple):
    """An operator that makes a contiguous tensor from a view of the one before."""

    layout: Layout
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Buffer:
    """The memory that some deferred tensors view: the logits, after some `steps`.

    It starts again from the operands, because the tensor that it was made from may be written to.
    """

    def __init__(self, operands: Operands, steps: tuple[Step, ...], element_count: int) -> None:
        self.operands, self.steps, self.element_count = operands, steps, element_count
        self.values: Tensor | None = None
        self.logsumexps: dict[Layout, Tensor] = {}  # those that `losses` has computed
        operands.uncomputed.add(self)

    def compute(self) -> Tensor:
        if self.values is None:
            device = self.operands.x.device
            with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
                values = F.linear(*self.operands.cast())
                for layout, operator, args, kwargs in self.steps:
                    values = operator(values.contiguous().as_strided(*layout), *args, **kwargs)
                self.values = values.contiguous()
            self.operands.usage.is_computed = True
            self.operands.uncomputed.discard(self)
        return self.values


class DeferredLogits(Tensor):
    """A view of a `Buffer`.

    Attributes:
        is_attached: Whether autograd links it to the operands by PyTorch's own operators alone.
    """

    # For some functions of PyTorch, one that returns the same result without the logits, or None.
    SHORTCUTS: ClassVar[dict[Any, Callable[..., Tensor | None]]] = {}
    buffer: Buffer
    is_attached: bool

    def __new__(cls, buffer: Buffer, like: Tensor, is_attached: bool) -> "DeferredLogits":
        tensor: DeferredLogits = make_wrapper_subclass(
            cls, *Layout.of(like), dtype=like.dtype, device=buffer.operands.x.device
        )
        tensor.buffer, tensor.is_attached = buffer, is_attached
        return tensor

    def computed(self) -> Tensor:
        return self.buffer.compute().as_strided(*Layout.of(self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_subclass_functions():
            if func in _RAW_METHODS and isinstance(args[0], cls):
                plain = args[0].computed().detach().requires_grad_(args[0].requires_grad)
                return func(plain, *args[1:], **kwargs)
            if func is Tensor.register_hook and _is_from_fsdp(args[1]):
                args[0].buffer.operands.fsdp_hooks.append(args[1])
            elif func in (Tensor.register_hook, Tensor.retain_grad):
                args[0].buffer.operands.is_watched = True
            shortcut = cls.SHORTCUTS.get(func)
            result = shortcut(*args, **kwargs) if shortcut else None
            return func(*args, **kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with disable_subclass_functions():
            if isinstance(args[0], cls) and args[0].buffer.values is None:
                deferred = _deferred(func, args[0], args[1:], kwargs)
                if deferred is not None:
                    return deferred
            args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
            return func(*args, **kwargs)


def _is_from_fsdp(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp.")


def _deferred(func: Any, tensor: DeferredLogits, args: Any, kwargs: Any) -> DeferredLogits | None:
    """Return the result of an operator as a deferred tensor, or None if it needs the values."""
    buffer = tensor.buffer
    is_view = func.overloadpacket in _VIEWS and func is not aten.view.dtype
    is_scaling = func in SCALINGS and isinstance(args[0], int | float)
    stays_on_device = kwargs.get("device") in (None, tensor.device)
    if not (is_view or is_scaling or (func in _COPIES and stays_on_device)):
        return None
    memory = torch.empty(buffer.element_count, dtype=tensor.dtype, device="meta")
    layout, placeless = Layout.of(tensor), {k: v for k, v in kwargs.items() if k != "device"}
    result = func(memory.as_strided(*layout), *args, **placeless)
    # The forward pass of an `autograd.Function` runs without grad, and has a gradient of its own.
    is_attached = tensor.is_attached and torch.is_grad_enabled() and func is not aten.detach.default
    if is_view:
        return DeferredLogits(buffer, result, is_attached)
    if result.dtype not in VALUE_DTYPES or not result.is_contiguous() or not result.numel():
        return None
    steps = *buffer.steps, Step(layout, func, tuple(args), kwargs)
    return DeferredLogits(Buffer(buffer.operands, steps, result.numel()), result, is_attached)


def deferred_linear(operands: Operands, leading_shape: tuple[int, ...]) -> Tensor:
    """Return the logits, with a class's index after the dimensions of `leading_shape`."""
    tensors = operands.x, operands.weight, operands.bias
    logits: Tensor = _Linear.apply(operands, leading_shape, *tensors)  # type: ignore[no-untyped-call]
    return logits


class _Linear(torch.autograd.Function):
    """The head's linear layer. Its backward pass runs only if the logits' values were used."""

    @staticmethod
    def forward(ctx: Any, operands: Operands, leading_shape: tuple[int, ...], *_: Any) -> Tensor:
        ctx.operands = operands
        ctx.set_materialize_grads(False)
        shape = *leading_shape, len(operands.weight)
        like = torch.empty(shape, dtype=operands.dtype, device="meta")
        return DeferredLogits(Buffer(operands, (), math.prod(shape)), like, is_attached=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        *_, of_x, of_weight, of_bias = ctx.needs_input_grad
        operands: Operands = ctx.operands
        if operands.uncomputed and (of_weight or of_bias):
            operands.copy_weights()
        x, weight, *_ = operands.cast()
        grad = grad.reshape(len(x), len(weight))
        with without_autocast(x.device):
            return (
                *(None, None),
                grad @ weight if of_x else None,
                grad.T @ x if of_weight else None,
                grad.sum(0, dtype=torch.float32) if of_bias else None,
            )
