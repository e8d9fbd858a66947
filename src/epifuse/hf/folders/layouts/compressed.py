"""Reads the folders of llm-compressor, whose format is compressed-tensors."""

from typing import Any

import torch

from epifuse.formats.numerics.encodings import Integer
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.files import Files
from epifuse.hf.folders.layouts.base import (
    Layer,
    Layout,
    Place,
    Stored,
    Unused,
    UnusedByLayer,
    check_agrees,
)
from epifuse.hf.folders.layouts.compressed_config import (
    GROUP_SIZES,
    Group,
    Quantization,
    Targets,
    check_supported,
    input_scheme_of,
)

_INPUT_TENSORS = "input_scale", "input_zero_point", "input_global_scale"
_OUTPUT_TENSORS = "output_scale", "output_zero_point"


class Compressed(Layout):
    """Integers, fp8, NVFP4 and the MX formats, with a scheme for each group of layers."""

    layer_tensors = (
        *("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"),
        *("weight_g_idx", "weight_global_scale", *_INPUT_TENSORS, *_OUTPUT_TENSORS),
    )

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        check_supported(config)
        groups = (config.get("config_groups") or {}).values()
        self._ignored_names = config.get("ignore") or []
        self._ignored = Targets({entry: entry for entry in self._ignored_names})
        self._groups = Targets(
            {target: each for each in groups if each.get("weights") for target in each["targets"]}
        )
        others = [group for group in groups if not group.get("weights")]
        self._unused = Unused(groups=others, kv_cache_scheme=config.get("kv_cache_scheme"))

    def find(self, files: Files) -> list[Stored]:
        found = []
        for stored in super().find(files):
            if any(suffix.startswith("weight_") for suffix in stored.suffixes):
                found.append(stored)
            elif "weight" in stored and not files.is_dense(stored.name):
                found.append(stored)  # reading it will name the missing scale
        return found

    def read(self, stored: Stored, place: Place) -> Layer:
        if entry := self._ignored.match(place._replace(names=place.names[:1])):
            raise ValueError(f"It is quantized, but the config's `ignore` lists {entry!r}.")
        if not (group := self._groups.match(place)):
            raise ValueError("It is quantized, but none of the `config_groups` targets it.")
        weight = _weight(stored, place, group)
        if size := self.config.get(GROUP_SIZES, {}).get(stored.stem[:-1]):
            weight = _regrouped(weight, size)
        inputs = input_scheme_of(group)
        self._unused.layers[stored.stem[:-1]] = UnusedByLayer(
            weight.format, *_unused_activations(stored, place, group, inputs is not None)
        )
        if inputs is None or not inputs.is_static:
            return Layer(weight, inputs)
        zero = None if inputs.is_symmetric else stored.read("input_zero_point", place)
        return Layer(weight, inputs, stored.read("input_scale", place), zero)

    def check_dense(self, place: Place) -> None:
        if not self._groups.match(place) or self._ignored.match(place):
            return
        # The tool may have seen the layer inside another wrapper, and so under a longer name.
        ends = tuple(f".{name}" for name in place.names)
        if not any(
            entry.endswith(ends) or any(end.endswith(f".{entry}") for end in ends)
            for entry in self._ignored_names
        ):
            raise ValueError(
                "It has no `weight_scale`, but one of the `config_groups` targets it. If it is not "
                "quantized, add it to the config's `ignore`."
            )

    def unused(self) -> Unused:
        return self._unused


def _unused_activations(
    stored: Stored, place: Place, group: Group, runs_inputs: bool
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the settings and the tensors of the layer's activations that will run in 16 bits."""
    sides: dict[str, tuple[str, ...]] = {"output_activations": _OUTPUT_TENSORS}
    if not runs_inputs:
        sides["input_activations"] = _INPUT_TENSORS
    settings = {side: group[side] for side in sides if group.get(side)}
    suffixes = [suffix for side in settings for suffix in sides[side] if suffix in stored]
    return settings, {suffix: stored.read(suffix, place).cpu() for suffix in suffixes}


def _weight(stored: Stored, place: Place, group: Group) -> QTensor:
    wanted = Quantization.of(group["weights"])
    should_be_packed = wanted.bits < 8 or "weight_shape" in stored
    is_packed = "weight_packed" in stored or (should_be_packed and "weight" not in stored)
    codes_name = "weight_packed" if is_packed else "weight"
    required = {
        codes_name: True,
        "weight_scale": True,
        "weight_shape": is_packed and wanted.type == "int",
        "weight_zero_point": not wanted.is_symmetric,
        "weight_g_idx": group["weights"].get("actorder") in (True, "group", "dynamic"),
        "weight_global_scale": wanted.strategy == "tensor_group",
    }
    tensors: dict[str, Any] = {
        name: stored.read(name, place) if is_required else stored.optional(name, place)
        for name, is_required in required.items()
    }
    weight = QTensor.from_compressed_tensors(**tensors, block=wanted.block, dtype=place.dtype)
    encoding = recipe_of(weight.format).encoding
    check_agrees("type", wanted.type, "int" if isinstance(encoding, Integer) else "float")
    if tensors[codes_name].dtype == torch.int8 and wanted.bits == 4:  # a byte for each code
        least, most = map(int, weight.codes.aminmax())
        check_agrees("num_bits", 4, 4 if least >= -8 and most < 8 else 8)
    else:
        check_agrees("num_bits", wanted.bits, encoding.bits)
    if wanted.block is None and weight.block not in (None, (-1, -1)):
        raise ValueError(
            f"The config has strategy='tensor', but `weight_scale` is {tuple(weight.scale.shape)}."
        )
    if wanted.is_symmetric and weight.zero is not None:
        raise ValueError("The config has symmetric=True, but `weight_zero_point` is not all 0.")
    return weight


def _regrouped(weight: QTensor, size: int) -> QTensor:
    """Return `weight` in groups of `size`, if it was written in smaller ones that repeat."""
    step, grids = size // (weight.block or (1, size))[1], [weight.scale]
    if weight.zero is not None:
        grids.append(weight.zero)
    firsts = [grid[..., :: max(step, 1)].contiguous() for grid in grids]
    if step <= 1 or not all(
        torch.equal(first.repeat_interleave(step, -1)[..., : grid.size(-1)], grid)
        for first, grid in zip(firsts, grids, strict=True)
    ):
        return weight  # another tool has changed the scales since
    return QTensor.from_parts(
        weight.codes,
        weight.format,
        size,
        scale=firsts[0],
        zero=None if weight.zero is None else firsts[1],
        columns=weight.size(-1),
        dtype=weight.dtype,
    )
