"""Reads and writes NF4 as bitsandbytes stores it.

Its blocks run over the flattened weight, and the first code of a byte is in the high half.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.formats.numerics.encodings import ENCODINGS
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import (
    Inexpressible,
    Layer,
    Layout,
    Place,
    Stored,
    Written,
    check_agrees,
    check_not_skipped,
    check_setting,
    host_copy,
    refuse,
)
from epifuse.plan.problem.layout import ceil_div

_STATE = "weight.quant_state.bitsandbytes__nf4"
_FP4_STATE = "weight.quant_state.bitsandbytes__fp4"
_BLOCK_SIZES = 64, 128, 256, 512, 1024, 2048, 4096
# The file's scales are always fp32. This key of the config gives the dtype that they had.
_SCALE_DTYPE = "epifuse_scale_dtype"
_DTYPES = {dtype_name(dtype): dtype for dtype in VALUE_DTYPES}


class Bitsandbytes(Layout):
    """NF4, with or without double quantization."""

    layer_tensors = (
        *("weight", "weight.absmax", "weight.quant_map"),
        *("weight.nested_absmax", "weight.nested_quant_map", _STATE, _FP4_STATE),
    )

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if config.get("load_in_8bit") or config.get("_load_in_8bit"):
            refuse(config, "load_in_8bit=True", "Only its 4-bit NF4 can be read.")
        quant_type = config.get("bnb_4bit_quant_type", "fp4")
        check_setting(config, "bnb_4bit_quant_type", quant_type, ("nf4",))
        check_setting(config, _SCALE_DTYPE, config.get(_SCALE_DTYPE, "float32"), [*_DTYPES])

    def read(self, stored: Stored, place: Place) -> Layer:
        check_not_skipped(self.config, "llm_int8_skip_modules", place)
        check_agrees("bnb_4bit_quant_type", "nf4", "fp4" if _FP4_STATE in stored else "nf4")
        state = json.loads(bytes(stored.read(_STATE, place).tolist()))
        table = stored.read("weight.quant_map", place).cpu()
        if table.shape != (16,) or not torch.equal(table, _table().to(table.dtype)):
            raise ValueError("`weight.quant_map` does not hold the values of NF4.")
        (*lead, columns), size = state["shape"], state["blocksize"]
        count = math.prod(state["shape"])
        packed = stored.read("weight", place).flatten().view(torch.uint8)
        scale = _scales(stored, state, place)
        if columns % 2 or (len(packed), len(scale)) != (count // 2, ceil_div(count, size)):
            raise ValueError(
                f"It has {len(packed):,} bytes of codes and {len(scale):,} scales, which are not "
                f"those of a weight of shape {state['shape']}, with blocks of {size} and an even "
                "number of columns."
            )
        # A block may run on into the next row. Smaller blocks with repeated scales never do.
        block = math.gcd(size, columns)
        scale = scale.repeat_interleave(size // block)[: count // block].view(*lead, -1)
        scale = scale.to(_DTYPES[self.config.get(_SCALE_DTYPE, "float32")])
        codes = _swap_halves(packed).view(*lead, -1)
        return Layer(QTensor.from_parts(codes, "nf4", block, scale=scale, dtype=place.dtype))


def _scales(stored: Stored, state: dict[str, Any], place: Place) -> Tensor:
    """Return the scales in fp32. Double quantization stores them as 8-bit codes of their own."""
    absmax = stored.read("weight.absmax", place).flatten()
    if "nested_offset" not in state:
        if not absmax.is_floating_point():
            raise ValueError(f"`weight.absmax` is {absmax.dtype}, but has no double quantization.")
        return absmax.float()
    values = stored.read("weight.nested_quant_map", place).float()
    outer, size = stored.read("weight.nested_absmax", place).float(), state["nested_blocksize"]
    if (
        absmax.dtype != torch.uint8
        or values.shape != (256,)
        or len(outer) != ceil_div(len(absmax), size)
    ):
        raise ValueError(
            f"Double quantization needs a uint8 `weight.absmax`, 256 values in "
            f"`weight.nested_quant_map`, and a `weight.nested_absmax` for each {size} scales."
        )
    offset: float = state["nested_offset"]
    return values[absmax.int()] * outer.repeat_interleave(size)[: len(absmax)] + offset


def write(layers: dict[str, Layer], dense: Iterable[str]) -> Written:
    """Write `layers`, by their names in the folder. `dense` names the other linear layers."""
    weights = [layer.weight for layer in layers.values()]
    if not all(map(_is_expressible, layers.values())) or len({w.scale.dtype for w in weights}) > 1:
        raise Inexpressible
    tensors: dict[str, Tensor] = {}
    for name, (weight, *_) in layers.items():
        size, absmax = _flat_blocks(weight)
        state = {
            "quant_type": "nf4",
            "blocksize": size,
            "dtype": dtype_name(weight.dtype),
            "shape": [*weight.shape],
        }
        tensors |= {
            f"{name}.weight": _swap_halves(host_copy(weight.codes)).view(-1, 1),
            f"{name}.weight.absmax": absmax,
            f"{name}.weight.quant_map": _table(),
            f"{name}.{_STATE}": torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8),
        }
    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": dtype_name(weights[0].dtype),
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": [*dense],
    }
    if weights[0].scale.dtype != torch.float32:
        config[_SCALE_DTYPE] = dtype_name(weights[0].scale.dtype)
    return Written(config, tensors)


def _is_expressible(layer: Layer) -> bool:
    weight = layer.weight
    rows, _ = weight.block or (0, 0)
    return (
        (weight.format, weight.axis, rows) == ("nf4", -1, 1)
        and weight.size(-1) % 2 == 0
        and weight.scale.dtype in VALUE_DTYPES
        and all(each is None for each in (weight.global_scale, weight.perm, layer.inputs))
    )


def _flat_blocks(weight: QTensor) -> tuple[int, Tensor]:
    """Return the block size and the scales that `Bitsandbytes.read` turns into `weight`'s."""
    scales, (_, block) = weight.scale.cpu().float().flatten(), weight.block or (0, 0)
    for size in _BLOCK_SIZES:
        if math.gcd(size, weight.size(-1)) == block:
            firsts = scales[:: size // block].clone(memory_format=torch.contiguous_format)
            if torch.equal(firsts.repeat_interleave(size // block)[: len(scales)], scales):
                return size, firsts
    raise Inexpressible


def _table() -> Tensor:
    return ENCODINGS["nf4"].decode(torch.arange(16))


def _swap_halves(packed: Tensor) -> Tensor:
    """Swap the two codes of each byte, in place."""
    high = packed >> 4
    return packed.bitwise_left_shift_(4).bitwise_or_(high)
