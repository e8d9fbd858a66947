"""Saves and loads plain and quantized tensors together, in a safetensors file.

The parts of a QTensor called "fc" are stored as "fc:codes", "fc:scale" and so on. The file's
metadata describes each QTensor (see `schema`), and lists the tied tensors.
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from epifuse.formats.atomic_write import replacing
from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.numerics.packing import swizzled, unswizzled
from epifuse.formats.numerics.recipes import check_swizzle
from epifuse.formats.numerics.scale_blocks import grid_shape
from epifuse.formats.qtensor import QTensor
from epifuse.formats.schema import (
    check_fields,
    check_version,
    describe_qtensor,
    restore_qtensor,
    saved_parts,
    version_for,
)

_KEY = "epifuse"  # in the file's metadata
# The separator is not a dot, so that a quantized "fc" can be saved beside a plain "fc.scale".
_SEPARATOR = ":"
_FIELDS = {"version": int, "quantized": dict, "tied": dict}


def save_file(
    tensors: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Save tensors, including quantized ones (`QTensor`), to a safetensors file.

    Read the file with `ef.load_file`. Tied tensors, which are identical views of the same memory,
    are stored once. A `KBlocked` is stored as its plain weight, and loads as one.

    An existing file is replaced only once the new one is complete, and keeps its permissions. A
    symbolic link is followed.

    Args:
        tensors: The tensors by name, such as a module's `state_dict()`. They may have any strides,
            and be on any device except meta.
        path: The file to write.
        metadata: Strings to keep in the file's header. The key "epifuse" is reserved.

    Example:
        >>> ef.save_file({"weight": ef.quantize(weight, "mxfp4"), "bias": bias}, "fc.safetensors")
        >>> tensors = ef.load_file("fc.safetensors", device="cuda")
    """
    _check_contents(tensors, metadata := dict(metadata or {}))
    flat: dict[str, Tensor] = {}
    quantized, version = {}, 1
    for name, tensor in tensors.items():
        if isinstance(tensor, QTensor):
            quantized[name], parts = _flatten_qtensor(tensor)
            version = max(version, version_for(tensor._parts))
            flat |= {f"{name}{_SEPARATOR}{part}": data for part, data in parts.items()}
        else:
            flat[name] = tensor.unblocked() if isinstance(tensor, KBlocked) else tensor
    _check_names(tensors, quantized)
    stored, tied = _untied(flat)
    if quantized or tied:
        layout = {"version": version, "quantized": quantized, "tied": tied}
        metadata[_KEY] = json.dumps(layout, separators=(",", ":"))
    try:
        with replacing(path) as draft:
            safetensors.torch.save_file(stored, draft, metadata or None)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot save {os.fspath(path)}. {error}") from error
    except KeyError as error:  # safetensors raises this for a dtype that it lacks
        raise TypeError(f"safetensors has no {error}. Convert it, or use torch.save.") from error


def load_file(
    path: str | os.PathLike[str], device: torch.device | str | int = "cpu"
) -> dict[str, Tensor]:
    """Load a file that `ef.save_file` wrote, or any other safetensors file.

    The tensors own their memory, so the file may be changed or deleted afterwards.

    Args:
        path: The file to read.
        device: The device to put the tensors on.

    Returns:
        The tensors by name. A tensor that was saved as a `QTensor` is a `QTensor` again, and
            tensors that were tied share their memory.

    Raises:
        ValueError: If the file is truncated, does not match its own metadata, or was written in a
            newer layout than this release reads.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(f"{os.fspath(path)} is a folder. Load one file of it at a time.")
    try:
        # Read the file instead of mapping it. A mapped tensor would change with its file, and would
        # crash the process if the file were truncated.
        with safetensors.safe_open(path, framework="pt", backend="pread") as file:
            layout = _layout((file.metadata() or {}).get(_KEY))
            stored = {name: file.get_tensor(name).to(device) for name in file.offset_keys()}
        return _rebuild_tensors(stored, layout["quantized"], layout["tied"])
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot load {os.fspath(path)}: it is truncated, damaged, or not a safetensors file. "
            f"Copy or save it again. {error}"
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)}. {error}") from error


def _check_contents(tensors: Any, metadata: dict[str, str]) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"`tensors` is a {type(tensors).__name__}, and must be a dict. For a module, pass its "
            "`state_dict()`."
        )
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"`metadata` maps {key!r} to {text!r}. Convert both to str.")
    if _KEY in metadata:
        raise ValueError(f"The key {_KEY!r} of `metadata` describes the file. Use another.")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(
                f"`tensors` maps {name!r} to a {type(tensor).__name__}, and must map a str to a "
                "tensor. Put other values in `metadata`, or use torch.save."
            )
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if tensor.layout != torch.strided or (wraps and not isinstance(tensor, QTensor | KBlocked)):
            raise TypeError(
                f"{name!r} is a {type(tensor).__name__} with layout {tensor.layout}, which cannot "
                "be saved. Make it plain first, as `to_dense()` or `full_tensor()` does."
            )
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, and has no values. Leave it out.")


def _check_names(names: Iterable[str], quantized: Collection[str]) -> None:
    """Refuse a name that loading would mistake for the header, or for a part of a QTensor."""
    for name in names:
        owner, separator, part = name.rpartition(_SEPARATOR)
        if name == "__metadata__" or (separator and (owner in quantized or part == "codes")):
            raise ValueError(
                f"The name {name!r} is kept for the header, or for a part of a QTensor. Rename it."
            )


def _flatten_qtensor(tensor: QTensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a QTensor's description and its parts. A file always holds the scale unswizzled."""
    description = describe_qtensor(tensor._parts, tensor._quant_spec, tensor.shape, tensor.dtype)
    parts = saved_parts(tensor._parts).present()
    if tensor.swizzled:
        grid = grid_shape(description["shape"], tensor._quant_spec.block)
        parts["scale"] = unswizzled(parts["scale"], *grid[-2:])
    return description, parts


def _untied(flat: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors to store, and a map from each tied name to the stored name it equals.

    The tensors to store are contiguous, are on the host, and share no memory with each other.
    """
    stored, tied, storages = {}, {}, set()
    first_names: dict[Any, str] = {}
    for name, tensor in flat.items():
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        original = first_names.setdefault((view, tensor.is_conj(), tensor.is_neg()), name)
        if original != name and tensor.numel():
            tied[name] = original
            continue
        # Copies are made on the host, since a model may fill its device.
        on_host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        stored[name] = (
            on_host.clone() if on_host.untyped_storage().data_ptr() in storages else on_host
        )
        storages.add(on_host.untyped_storage().data_ptr())
    return stored, tied


def _layout(text: str | None) -> dict[str, Any]:
    """Parse and check the file's "epifuse" metadata. `text` is None if the file has none."""
    if text is None:
        return {"quantized": {}, "tied": {}}
    try:
        layout: dict[str, Any] = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"Its {_KEY!r} metadata is not JSON ({error}). Save it again.") from error
    if isinstance(layout, dict):  # first, since a newer version may have other fields
        check_version(layout.get("version"))
    check_fields(layout, _FIELDS)
    return layout


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's `pairs` as a dict, and refuse a repeated key."""
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"Its {_KEY!r} metadata has {key!r} twice. Save it again.")
        record[key] = value
    return record


def _rebuild_tensors(
    stored: dict[str, Tensor], quantized: dict[str, Any], tied: dict[str, Any]
) -> dict[str, Tensor]:
    """Return the `stored` tensors by name, with ties restored and parts joined into QTensors."""
    for name, original in tied.items():
        if name in stored or not isinstance(original, str) or original not in stored:
            raise ValueError(
                f"{name!r} is tied to {original!r}, so the file must hold the second and not the "
                "first. Save it again."
            )
    tensors = {}
    parts: dict[str, dict[str, Tensor]] = {name: {} for name in quantized}
    for name, tensor in (
        stored | {name: stored[original] for name, original in tied.items()}
    ).items():
        owner, separator, part = name.rpartition(_SEPARATOR)
        if name in quantized:
            raise ValueError(f"{name!r} names both a plain tensor and a QTensor. Save it again.")
        if separator and owner in quantized:
            parts[owner][part] = tensor
        elif separator and part == "codes":
            raise ValueError(
                f"{name!r} is part of a QTensor that the metadata does not describe. A program "
                "that rewrites the file must keep its metadata."
            )
        else:
            tensors[name] = tensor
    for name, description in quantized.items():
        try:
            tensors[name] = _qtensor(description, parts[name])
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The QTensor {name!r} is damaged, so copy or save the file again. {error}"
            ) from error
    return dict(sorted(tensors.items()))


def _qtensor(description: Any, stored: dict[str, Tensor]) -> QTensor:
    """Rebuild one QTensor from a file, and swizzle its scale again if it was swizzled."""
    parts, quant_spec, shape, dtype = restore_qtensor(description, stored, plain_scale=True)
    if description["swizzled"]:
        check_swizzle(quant_spec.block, parts.scale.dtype)
        parts = parts._replace(scale=swizzled(parts.scale))
        quant_spec = quant_spec._replace(swizzled=True)
    return QTensor(parts, quant_spec, shape, dtype)
