"""Reads and writes epifuse's own layout, which holds any QTensor under its parameter's name.

The codes are stored flat, so that their shape is never the parameter's. Transformers skips a
`quant_method` that it does not know, and then stops at that mismatch instead of loading a wrong or
random layer.
"""

from typing import Any

from epifuse.formats.numerics.parts import Parts
from epifuse.formats.qtensor import QTensor
from epifuse.formats.schema import (
    VERSION,
    check_version,
    describe_qtensor,
    restore_qtensor,
    saved_parts,
)
from epifuse.hf.activations import InputScheme
from epifuse.hf.folders.files import Files
from epifuse.hf.folders.layouts.base import Layer, Layout, Place, Stored, Written, host_copy

METHOD = "epifuse"
_INPUT_PARTS = "input_scale", "input_zero"


class Native(Layout):
    """Any QTensors, each of which the config describes."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        check_version(config.get("version"))

    def find(self, files: Files) -> list[Stored]:
        suffixes = [*map(_suffix, (*Parts._fields, *_INPUT_PARTS))]
        return [
            Stored(files, name, name, [suffix for suffix in suffixes if name + suffix in files])
            for name in self.config.get("weights", ())
        ]

    def read(self, stored: Stored, place: Place) -> Layer:
        description = dict(self.config["weights"][stored.name])
        inputs = description.pop("inputs", None)
        parts = {name: stored.read(_suffix(name), place) for name in description["parts"]}
        parts["codes"] = parts["codes"].view(*description["shape"][:-1], -1)
        *arguments, _ = restore_qtensor(description, parts)
        scale, zero = (stored.optional(_suffix(name), place) for name in _INPUT_PARTS)
        weight = QTensor(*arguments, place.dtype)  # type: ignore[call-arg,arg-type]
        return Layer(weight, inputs and InputScheme(**inputs), scale, zero, is_oriented=True)


def write(layers: dict[str, Layer]) -> Written:
    """Write `layers`, by the names of their parameters in the model."""
    tensors, descriptions = {}, {}
    for name, (weight, inputs, *input_parts, _) in layers.items():
        parts, quant_spec = saved_parts(weight._parts), weight._quant_spec
        descriptions[name] = describe_qtensor(parts, quant_spec, weight.shape, weight.dtype)
        if inputs is not None:
            descriptions[name]["inputs"] = inputs._asdict()
        named = parts._asdict() | dict(zip(_INPUT_PARTS, input_parts, strict=True))
        for part_name, part in named.items():
            if part is not None:
                tensors[name + _suffix(part_name)] = host_copy(part)
        tensors[name] = tensors[name].flatten()
    return Written({"quant_method": METHOD, "version": VERSION, "weights": descriptions}, tensors)


def _suffix(part: str) -> str:
    return "" if part == "codes" else f".{part}"
