"""What PyTorch's operators do with a QTensor: the body of `QTensor.__torch_dispatch__`.

A few operators have a rule that works on the parts, and so keeps the tensor quantized. Any other
operator that only reads a QTensor gets the dequantized values.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from epifuse.formats.numerics.joining import are_equal
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.numerics.sparse import FIRST_TWO
from epifuse.formats.qtensor_views import SLICING_RULES
from epifuse.formats.sharding import run_distributed
from epifuse.formats.subclass import VIEW_RULES, Rules, aten, tracking_versions
from epifuse.torch_compat import aten_pin_memory, aten_to_copy, schema_of, tree_map_only

if TYPE_CHECKING:  # for annotations only: at run time, `qtensor` imports this module
    from epifuse.formats.qtensor import QTensor


def dispatch(
    kind: type["QTensor"], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the ATen operator `func` on arguments that include a QTensor.

    `kind` is the QTensor class, which this module cannot import.
    """
    if func is aten.copy_.default and not isinstance(args[0], kind):
        return func(args[0], args[1]._dequantized(args[0].dtype), *args[2:], **kwargs)
    if (outcome := run_distributed(func, args, kwargs)) is not NotImplemented:
        return outcome
    if func in _RULES:
        return _RULES[func](*args, **kwargs)
    # In inference mode, `.T` and `.to` arrive before PyTorch has decomposed them.
    outcome = func.decompose(*args, **kwargs)
    if outcome is not NotImplemented:
        return outcome
    for position, formal in enumerate(schema_of(func).arguments):
        actual = args[position] if position < len(args) else kwargs.get(formal.name)
        items = actual if isinstance(actual, list | tuple) else [actual]
        if formal.alias_info and any(isinstance(item, kind) for item in items):
            kind._refuse(f"`{func}`, which would write to it or view it")
    args, kwargs = tree_map_only(kind, _dense, (args, kwargs))
    return func(*args, **kwargs)


def part_layouts(tensor: "QTensor") -> dict[str, Any]:
    """Return the dtype and the shape of each part of `tensor`, by name."""
    parts = tensor._raw_parts.present()
    return {name: (part.dtype, tuple(part.shape)) for name, part in parts.items()}


def _dense(tensor: "QTensor") -> Tensor:
    return tensor._dequantized(tensor.dtype)


def _converted(tensor: "QTensor", dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """Implement `Tensor.to`. The copy stays quantized, unless a QTensor cannot have `dtype`."""
    if dtype not in (None, *VALUE_DTYPES):
        converted: Tensor = aten_to_copy(tensor._dequantized(torch.float32), dtype=dtype, **options)
        return converted
    options["memory_format"] = torch.contiguous_format
    return tensor._map_parts(lambda part: aten_to_copy(part, **options), dtype)


def _detach(tensor: "QTensor") -> Tensor:
    return tensor._map_parts(Tensor.detach)._viewing(tensor)


def _expand(tensor: "QTensor", sizes: Sequence[int], **options: Any) -> Tensor:
    """Implement `expand`, with which `torch.matmul` broadcasts an operand. The result is dense."""
    if tuple(sizes) == tensor.shape:
        return tensor._matrix_view(transpose=False)
    return _dense(tensor).expand(sizes, **options)


def _copy(target: "QTensor", source: Any, non_blocking: bool = False) -> Tensor:
    """Implement `copy_` between two QTensors, which must be quantized in the same way."""
    if not isinstance(source, type(target)):
        raise TypeError(
            f"Only a QTensor can be copied into {target}. Use ef.quantize on the source first."
        )
    alike = target._quant_spec == source._quant_spec and target.shape == source.shape
    target_layouts, source_layouts = part_layouts(target), part_layouts(source)
    has_room = target_layouts.pop("global_scale", None) is not None
    if source_layouts.pop("global_scale", None) and alike and not has_room:
        raise ValueError(
            f"{source} has a global scale, and {target} has nowhere to keep one. Quantize the "
            "source with `global_scale=1.0`, or use load_state_dict(..., assign=True)."
        )
    if not alike or target_layouts != source_layouts:
        raise ValueError(
            f"{source} with parts {part_layouts(source)} cannot be copied into {target} with "
            f"{part_layouts(target)}. They must be quantized alike, along one axis. To replace a "
            "module's tensors, use load_state_dict(..., assign=True)."
        )
    old, new = target._raw_parts.present(), source._raw_parts.present()
    if has_room:
        new["global_scale"] = _fitted_global_scale(source, target, old["global_scale"])
    for name in sorted(target._shared):
        if not (old[name].is_meta or are_equal([old[name], new[name]])):
            words = name.replace("_", " ")
            raise ValueError(
                f"{target} shares its {words} with the rest of the tensor that it is a view of, "
                f"whose values would change too. Quantize the source with the target's {words}, "
                "or copy the whole tensor."
            )
    for name, part in old.items():
        part.copy_(new[name], non_blocking)
    return target


def _fitted_global_scale(source: "QTensor", target: "QTensor", old: Tensor) -> Tensor:
    """Return the global scale of `source` in the shape of `old`, which is that of `target`."""
    new = source._global_scale
    if new is None:  # a missing global scale means 1, as in nvfp4 saved by 0.1.0
        return torch.ones_like(old)
    if new.numel() <= old.numel():
        return new.expand(old.shape) if old.dim() else new.reshape(())
    first = new[..., :1, :] if old.dim() else new.flatten()[0]
    if not (old.is_meta or are_equal([new, first.expand(new.shape)])):
        raise ValueError(
            f"{source} has global scales of shape {tuple(new.shape)}, and {target} has room only "
            f"for {tuple(old.shape)}. Use load_state_dict(..., assign=True)."
        )
    return first


def _empty_like(tensor: "QTensor", **options: Any) -> Tensor:
    device, dtype = options.get("device") or tensor.device, options.get("dtype")
    if dtype not in (None, *VALUE_DTYPES):
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    empty = tensor._map_parts(lambda part: torch.empty_like(part, device=device), dtype)
    # Parts that hold indices must be valid even here. The other parts may hold anything.
    if empty._perm is not None:
        empty._perm.copy_(torch.arange(empty._perm.shape[-1], device=device))
    if empty._positions is not None:
        empty._positions.fill_(FIRST_TWO * 0x11)
    return empty


_RULES: Rules = (
    VIEW_RULES
    | SLICING_RULES
    | {
        aten.detach.default: tracking_versions(_detach),
        aten.clone.default: lambda tensor, **_: tensor._map_parts(Tensor.clone),
        aten_to_copy: _converted,
        aten.copy_.default: tracking_versions(_copy),
        aten.empty_like.default: _empty_like,
        aten.is_pinned.default: lambda tensor, *_: tensor._codes.is_pinned(),
        aten_pin_memory: lambda tensor, *_: tensor._map_parts(Tensor.pin_memory),
        aten.expand.default: _expand,
    }
)
