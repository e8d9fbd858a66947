"""The description that is saved with a QTensor's parts, in a safetensors file or a pickle.

Users keep these files, so every version must stay readable. docs/reference/files.md is the
specification.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.formats.numerics.parts import Parts, QuantSpec, checked_parts
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.numerics.scale_blocks import parsed_block, transposed_shape

# The newest version. Version 2 adds global scales that vary by matrix or by row.
VERSION = 2

_FIELDS: dict[str, Any] = {
    "format": str,
    "shape": list,
    "dtype": str,
    "block": list | None,
    "transposed": bool,
    "swizzled": bool,
    "parts": dict,
}
_FP8 = {name: getattr(torch, name) for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")}


def saved_parts(parts: Parts) -> Parts:
    """Return the parts as they are saved. A lone global scale has no axes, as in version 1."""
    if parts.global_scale is None or parts.global_scale.numel() != 1:
        return parts
    return parts._replace(global_scale=parts.global_scale.reshape(()))


def version_for(parts: Parts) -> int:
    """Return the oldest version that can hold `parts`, which the most releases can read."""
    return 1 if parts.global_scale is None or parts.global_scale.numel() == 1 else 2


def describe_qtensor(
    parts: Parts, quant_spec: QuantSpec, shape: Sequence[int], dtype: torch.dtype
) -> dict[str, Any]:
    """Return the description of a QTensor, in JSON's types.

    `shape` is the QTensor's shape. The description's shape follows the parts, packed axis last.
    """
    return {
        "format": quant_spec.format,
        "shape": list(transposed_shape(shape, quant_spec.transposed)),
        "dtype": dtype_name(dtype),
        "block": quant_spec.block and list(quant_spec.block),
        "transposed": quant_spec.transposed,
        "swizzled": quant_spec.swizzled,
        "parts": {name: dtype_name(part.dtype) for name, part in parts.present().items()},
    }


def restore_qtensor(
    description: Any, stored: dict[str, Tensor], *, plain_scale: bool = False
) -> tuple[Parts, QuantSpec, tuple[int, ...], torch.dtype]:
    """Validate `stored` parts against their `description`, and return the arguments of `QTensor`.

    With `plain_scale`, the stored scale is not swizzled, whatever the description says, and neither
    is the returned scale.
    """
    check_fields(description, _FIELDS)
    _check_parts(description["parts"], stored)
    shape, dtypes = description["shape"], {dtype_name(dtype): dtype for dtype in VALUE_DTYPES}
    if len(shape) < 2 or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"`shape` is {shape}, and must be two or more lengths.")
    if description["dtype"] not in dtypes:
        raise ValueError(f"`dtype` is {description['dtype']!r}, and must be one of {[*dtypes]}.")
    block = parsed_block(description["block"])
    swizzled = description["swizzled"] and not plain_scale
    raw_parts = dict.fromkeys(Parts._fields) | stored
    parts, quant_spec, actual = checked_parts(
        raw_parts, description["format"], block, shape[-1], swizzled
    )
    if list(actual) != shape or quant_spec.block != block:
        raise ValueError(
            f"The parts have shape {list(actual)} and block {quant_spec.block}, but the "
            f"description has {shape} and {block}."
        )
    # `checked_parts` is lenient, and converts what a user might pass. A saved part must already
    # have the exact dtype and shape.
    for name, part in parts.present().items():
        if _layout(part) != _layout(stored[name]):
            raise ValueError(f"`{name}` is {_layout(stored[name])}, and must be {_layout(part)}.")
    quant_spec = quant_spec._replace(transposed=description["transposed"])
    return (
        parts,
        quant_spec,
        transposed_shape(shape, quant_spec.transposed),
        dtypes[description["dtype"]],
    )


def fp8_as_bytes(parts: Parts) -> dict[str, Tensor]:
    """Return the parts by name, with fp8 viewed as uint8, since `pickle.loads` fails on fp8."""
    return {
        name: part.view(torch.uint8) if part.dtype in _FP8.values() else part
        for name, part in parts.present().items()
    }


def bytes_as_fp8(description: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo `fp8_as_bytes`, using the dtypes that `description` lists."""
    check_fields(description, _FIELDS)
    return {
        name: part.view(_FP8.get(description["parts"].get(name), part.dtype))
        for name, part in stored.items()
    }


def check_version(version: Any) -> None:
    """Raise ValueError unless this release can read `version` of the layout."""
    if type(version) is not int or version < 1:
        raise ValueError(f"`version` is {version!r}, and must be a positive integer.")
    if version > VERSION:
        raise ValueError(
            f"It was saved in version {version} of the layout, and this release reads up to "
            f"version {VERSION}. Upgrade epifuse."
        )


def check_fields(record: Any, kinds: dict[str, Any]) -> None:
    """Raise ValueError unless `record` has exactly the fields of `kinds`, with those types.

    An unknown field could change what the others mean, so it is never skipped.
    """
    if not isinstance(record, dict) or record.keys() != kinds.keys():
        actual = f"has the fields {[*record]}" if isinstance(record, dict) else f"is {record!r}"
        raise ValueError(f"The description {actual}, and must have the fields {[*kinds]}.")
    for name, kind in kinds.items():
        if not isinstance(record[name], kind):
            wanted = getattr(kind, "__name__", kind)
            raise ValueError(f"`{name}` is {record[name]!r}, and must be a {wanted}.")


def _check_parts(listed: dict[str, Any], stored: dict[str, Tensor]) -> None:
    """Raise ValueError unless the `stored` parts have the names and dtypes that are `listed`."""
    if not {"codes", "scale"} <= listed.keys() <= set(Parts._fields):
        raise ValueError(
            f"`parts` lists {[*listed]}. It must list codes and scale, and may list "
            f"{', '.join(Parts._fields[2:])}."
        )
    for name in sorted(listed.keys() | stored.keys()):
        if name not in stored:
            raise ValueError(f"The part `{name}` is missing.")
        if name not in listed:
            raise ValueError(f"It has a part `{name}`, but its description lists {[*listed]}.")
        if dtype_name(stored[name].dtype) != listed[name]:
            raise ValueError(
                f"`{name}` is {dtype_name(stored[name].dtype)}, but was saved as {listed[name]}."
            )


def _layout(part: Tensor) -> str:
    return f"{dtype_name(part.dtype)} of shape {tuple(part.shape)}"
