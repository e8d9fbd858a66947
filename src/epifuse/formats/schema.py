"""What a saved QTensor says of itself, in a file or in a pickle.

Users keep these, so every version must stay readable. docs/reference/files.md specifies them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.formats.numerics.parts import Parts, QuantSpec, checked_parts
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.numerics.scale_blocks import parsed_block, turned_shape

VERSION = 1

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


def described(
    parts: Parts, outline: QuantSpec, shape: Sequence[int], dtype: torch.dtype
) -> dict[str, Any]:
    """In JSON's types. `shape` is the QTensor's, and that in the description follows the parts."""
    return {
        "format": outline.format,
        "shape": list(turned_shape(shape, outline.transposed)),
        "dtype": dtype_name(dtype),
        "block": outline.block and list(outline.block),
        "transposed": outline.transposed,
        "swizzled": outline.swizzled,
        "parts": {name: dtype_name(own.dtype) for name, own in parts.present().items()},
    }


def restored(
    description: Any, stored: dict[str, Tensor], *, plain_scale: bool = False
) -> tuple[Parts, QuantSpec, tuple[int, ...], torch.dtype]:
    """The arguments of a QTensor. With `plain_scale`, neither `stored` nor it is swizzled."""
    check_fields(description, _FIELDS)
    _check_parts(description["parts"], stored)
    shape, dtypes = description["shape"], {dtype_name(own): own for own in VALUE_DTYPES}
    if len(shape) < 2 or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"`shape` is {shape}, and must be two or more lengths.")
    if description["dtype"] not in dtypes:
        raise ValueError(f"`dtype` is {description['dtype']!r}, and must be one of {[*dtypes]}.")
    block = parsed_block(description["block"])
    swizzled = description["swizzled"] and not plain_scale
    given = dict.fromkeys(Parts._fields) | stored
    parts, outline, found = checked_parts(given, description["format"], block, shape[-1], swizzled)
    if list(found) != shape or outline.block != block:
        raise ValueError(
            f"The parts have shape {list(found)} and block {outline.block}, but the description "
            f"has {shape} and {block}."
        )
    # `checked_parts` converts what a person might pass, but a writer has no such licence.
    for name, part in parts.present().items():
        if _layout(part) != _layout(stored[name]):
            raise ValueError(f"`{name}` is {_layout(stored[name])}, and must be {_layout(part)}.")
    outline = outline._replace(transposed=description["transposed"])
    return parts, outline, turned_shape(shape, outline.transposed), dtypes[description["dtype"]]


def fp8_as_bytes(parts: Parts) -> dict[str, Tensor]:
    """For a pickle. `pickle.loads` fails on PyTorch's fp8 tensors."""
    return {
        name: own.view(torch.uint8) if own.dtype in _FP8.values() else own
        for name, own in parts.present().items()
    }


def bytes_as_fp8(description: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    check_fields(description, _FIELDS)
    return {
        name: own.view(_FP8.get(description["parts"].get(name), own.dtype))
        for name, own in stored.items()
    }


def check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"`version` is {version!r}, and must be a positive integer.")
    if version > VERSION:
        raise ValueError(
            f"It was saved in version {version} of the layout, and this release reads up to "
            f"version {VERSION}. Upgrade epifuse."
        )


def check_fields(record: Any, kinds: dict[str, Any]) -> None:
    """An unknown field could change what the others mean, so it is never skipped."""
    if not isinstance(record, dict) or record.keys() != kinds.keys():
        found = f"has the fields {[*record]}" if isinstance(record, dict) else f"is {record!r}"
        raise ValueError(f"The description {found}, and must have the fields {[*kinds]}.")
    for name, kind in kinds.items():
        if not isinstance(record[name], kind):
            wanted = getattr(kind, "__name__", kind)
            raise ValueError(f"`{name}` is {record[name]!r}, and must be a {wanted}.")


def _check_parts(listed: dict[str, Any], stored: dict[str, Tensor]) -> None:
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
