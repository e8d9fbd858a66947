"""Reads and writes MXFP4 as gpt-oss stores it."""

from collections.abc import Iterable

import torch

from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import (
    Inexpressible,
    Layer,
    Layout,
    Place,
    Stored,
    Written,
    check_not_skipped,
    host_copy,
)

_BLOCK, _BLOCK_BYTES = 32, 16


class Mxfp4(Layout):
    """Stacks of experts' weights in MXFP4."""

    parameter_suffixes = "_blocks", "_scales"

    def read(self, stored: Stored, place: Place) -> Layer:
        check_not_skipped(self.config, "modules_to_not_convert", place)
        blocks, scales = (stored.read(suffix, place) for suffix in self.parameter_suffixes)
        return Layer(QTensor.from_mxfp4(blocks, scales, dtype=place.dtype))


def write(layers: dict[str, Layer], dense: Iterable[str]) -> Written:
    """Write the (experts, inputs, outputs) stacks `layers`. `dense` names the linear layers."""
    tensors = {}
    for name, (weight, inputs, *_) in layers.items():
        is_plain = all(each is None for each in (inputs, weight.perm, weight.global_scale))
        is_mxfp4 = (weight.format, weight.axis, weight.swizzled) == ("mxfp4", -2, False)
        if not (is_plain and is_mxfp4) or weight.size(-2) % _BLOCK:
            raise Inexpressible
        tensors[f"{name}_blocks"] = host_copy(weight.codes.mT).unflatten(-1, (-1, _BLOCK_BYTES))
        tensors[f"{name}_scales"] = host_copy(weight.scale.view(torch.uint8).mT)
    return Written({"quant_method": "mxfp4", "modules_to_not_convert": [*dense]}, tensors)
