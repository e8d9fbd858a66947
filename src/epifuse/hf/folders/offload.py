"""Keeps the quantized weights that a `device_map` sends to disk in mapped files.

Accelerate's own files hold only plain tensors. So such a layer counts as being on the CPU, and the
operating system pages its codes in as they are used.
"""

import os
from collections.abc import Collection
from typing import Any

import safetensors.torch
from torch.nn import Module, Parameter

from epifuse.formats.atomic_write import replacing
from epifuse.formats.numerics.parts import Parts
from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.names import leaf, owner
from epifuse.torch_compat import parameters_of


def move_off_disk(model: Module, device_map: dict[str, Any], layers: Collection[str]) -> None:
    """Change `device_map` in place, so that each of `layers` that was on disk is on the CPU."""
    pending = [name for name, device in device_map.items() if device == "disk"]
    while pending:
        name = pending.pop()
        prefix = f"{name}." if name else ""
        if name in layers or owner(name) in layers:
            device_map[name] = "cpu"
        elif any(layer.startswith(prefix) for layer in layers):
            module = model.get_submodule(name)
            del device_map[name]
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            device_map |= {prefix + each: "cpu" for each, _ in own}
            children = [prefix + each for each, _ in module.named_children()]
            device_map |= dict.fromkeys(children, "disk")
            pending += children


def map_to_file(model: Module, name: str, folder: str | None) -> None:
    """Replace the parts of the quantized parameter `name` with those of a file in `folder`."""
    if folder is None:
        raise ValueError(
            f"The `device_map` puts `{name}` on disk. Pass an `offload_folder` for it."
        )
    parameters = parameters_of(model.get_submodule(owner(name)))
    weight: Any = parameters[leaf(name)]
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"{name}.safetensors")
    parts = {key: part.contiguous() for key, part in weight._raw_parts.present().items()}
    with replacing(path) as temporary:  # another model may have mapped the old file
        safetensors.torch.save_file(parts, temporary)
    mapped = Parts(**safetensors.torch.load_file(path))
    parameter = Parameter(
        QTensor(mapped, weight._quant_spec, weight.shape, weight.dtype), requires_grad=False
    )
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    parameters[leaf(name)] = parameter
