"""What PyTorch's operators do with a QTensor."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.numerics.sparse import FIRST_TWO
from epifuse.formats.subclass import VIEW_RULES, Rules, aten, tracking_versions
from epifuse.torch_compat import aten_to_copy, schema_of, tree_map_only

if TYPE_CHECKING:
    from epifuse.formats.qtensor import QTensor


def dispatch(
    kind: type["QTensor"], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if func is aten.copy_.default and not isinstance(args[0], kind):
        return func(args[0], args[1]._dequantized(args[0].dtype), *args[2:], **kwargs)
    if func in _RULES:
        return _RULES[func](*args, **kwargs)
    # In inference mode, `.T` and `.to` arrive before PyTorch has decomposed them.
    outcome = func.decompose(*args, **kwargs)
    if outcome is not NotImplemented:
        return outcome
    for place, formal in enumerate(schema_of(func).arguments):
        actual = args[place] if place < len(args) else kwargs.get(formal.name)
        each = actual if isinstance(actual, list | tuple) else [actual]
        if formal.alias_info and any(isinstance(own, kind) for own in each):
            kind._refuse(f"`{func}`, which would write to it or view it")
    args, kwargs = tree_map_only(kind, _dense, (args, kwargs))
    return func(*args, **kwargs)


def part_layouts(tensor: "QTensor") -> dict[str, Any]:
    parts = tensor._held.present()
    return {name: (own.dtype, tuple(own.shape)) for name, own in parts.items()}


def _dense(tensor: "QTensor") -> Tensor:
    return tensor._dequantized(tensor.dtype)


def _converted(tensor: "QTensor", dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype not in (None, *VALUE_DTYPES):
        converted: Tensor = aten_to_copy(tensor._dequantized(torch.float32), dtype=dtype, **options)
        return converted
    options["memory_format"] = torch.contiguous_format
    return tensor._mapped(lambda part: aten_to_copy(part, **options), dtype)


def _detach(tensor: "QTensor") -> Tensor:
    return tensor._mapped(Tensor.detach)._viewing(tensor)


def _copy(target: "QTensor", source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, type(target)):
        raise TypeError(
            f"Only a QTensor can be copied into {target}. Use ef.quantize on the source first."
        )
    alike = target._outline == source._outline and target.shape == source.shape
    wanted, given = part_layouts(target), part_layouts(source)
    if "global_scale" not in given:  # which stands for 1, as in the nvfp4 of 0.1.0
        wanted.pop("global_scale", None)
    if alike and "global_scale" in given.keys() - wanted.keys():
        raise ValueError(
            f"{source} has a global scale, and {target} has nowhere to keep one. Quantise the "
            "source with `global_scale=1.0`, or use load_state_dict(..., assign=True)."
        )
    if not alike or wanted != given:
        raise ValueError(
            f"{source} with parts {part_layouts(source)} cannot be copied into {target} with "
            f"{part_layouts(target)}. They must be quantised alike, along one axis. To replace a "
            "module's tensors, use load_state_dict(..., assign=True)."
        )
    parts = source._held.present()
    if target.global_scale is not None:
        if "global_scale" not in parts:
            parts["global_scale"] = torch.ones_like(target.global_scale)
        _check_shared_global_scale(target, parts["global_scale"])
    for name, part in target._held.present().items():
        part.copy_(parts[name], non_blocking)
    return target


def _check_shared_global_scale(target: "QTensor", new: Tensor) -> None:
    """A view of some of a batch's matrices holds the global scale of them all."""
    current = target._held.present()["global_scale"]
    if target._is_slice and not current.is_meta and not torch.equal(current, new.to(current)):
        raise ValueError(
            f"{target} shares its global scale, {current.item():g}, with the rest of its batch, "
            f"but the source's is {new.item():g}. Quantise the source with the target's, by "
            "`global_scale=`, or copy the whole batch."
        )


def _empty_like(tensor: "QTensor", **options: Any) -> Tensor:
    device, dtype = options.get("device") or tensor.device, options.get("dtype")
    if dtype not in (None, *VALUE_DTYPES):
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    made = tensor._mapped(lambda part: torch.empty_like(part, device=device), dtype)
    if made._perm is not None:  # the parts that are not indices may hold anything
        made._perm.copy_(torch.arange(made._perm.shape[-1], device=device))
    if made._positions is not None:
        made._positions.fill_(FIRST_TWO * 0x11)
    return made


_RULES: Rules = VIEW_RULES | {
    aten.detach.default: tracking_versions(_detach),
    aten.clone.default: lambda tensor, **_: tensor._mapped(Tensor.clone),
    aten_to_copy: _converted,
    aten.copy_.default: tracking_versions(_copy),
    aten.empty_like.default: _empty_like,
}
