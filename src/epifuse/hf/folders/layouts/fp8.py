"""Reads the folders of quant_method="fp8": DeepSeek's blocks, or a scale for each tensor."""

from typing import Any

import torch
from torch import Tensor

from epifuse.formats.qtensor import QTensor
from epifuse.hf.activations import GROUP_SIZE, InputScheme
from epifuse.hf.folders.layouts.base import (
    Layer,
    Layout,
    Place,
    Stored,
    check_not_skipped,
    check_setting,
)

# The tools differ in these names. Despite its name, a `scale_inv` multiplies the codes.
_SCALES = "weight_scale_inv", "weight_scale", "_scale_inv"
_INPUT_SCALES = "input_scale", "activation_scale", "act_scale", "_activation_scale"


class Fp8(Layout):
    """e4m3 weights, whose inputs are quantized to e4m3 too."""

    layer_tensors = "weight", *_SCALES[:-1], *_INPUT_SCALES[:-1]
    parameter_suffixes = _SCALES[-1], _INPUT_SCALES[-1], ""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        scheme = config.get("activation_scheme") or "dynamic"
        check_setting(config, "activation_scheme", scheme, ("dynamic", "static"))
        check_setting(config, "fmt", config.get("fmt") or "e4m3", ("e4m3",))
        check_setting(config, "expert_dtype", config.get("expert_dtype") or "fp8", ("fp8",))
        self._is_static = scheme == "static"
        self._block = config.get("weight_block_size") and tuple(config["weight_block_size"])

    def read(self, stored: Stored, place: Place) -> Layer:
        for key in ("modules_to_not_convert", "ignored_layers"):
            check_not_skipped(self.config, key, place)
        is_linear = stored.stem != stored.name
        codes = stored.read("weight" if is_linear else "", place)
        if codes.dtype != torch.float8_e4m3fn:
            raise ValueError(f"It has a scale, but is {codes.dtype} and not float8_e4m3fn.")
        weight = QTensor.from_compressed_tensors(
            weight=codes,
            weight_scale=_read_any(stored, _SCALES, place),
            block=self._block or None,
            dtype=place.dtype,
        )
        if not self._block and weight.block not in (None, (-1, -1), (1, -1)):
            raise ValueError(
                f"It has a scale for each block of {weight.block}, but the config has no "
                "`weight_block_size`."
            )
        if self._is_static:
            scale = _read_any(stored, _INPUT_SCALES, place)
            static = InputScheme("e4m3", "tensor", is_static=True)
            return Layer(weight, static, scale, is_oriented=not is_linear)
        has_groups = self._block and self._block[1] == GROUP_SIZE
        dynamic = InputScheme("e4m3", "group" if has_groups else "token")
        return Layer(weight, dynamic, is_oriented=not is_linear)


def _read_any(stored: Stored, suffixes: tuple[str, ...], place: Place) -> Tensor:
    """Read the tensor that has one of `suffixes`. The error for none names the usual one."""
    usual = suffixes[0] if stored.stem != stored.name else suffixes[-1]
    return stored.read(next((each for each in suffixes if each in stored), usual), place)
