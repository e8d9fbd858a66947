"""Write the fixtures in tests/data: other projects' packed weights, and the values they encode.

    python tools/make_checkpoint_fixtures.py autoawq==0.2.9

The argument is a key of `MAKERS`, and that release must be installed. Most of these packages pin
PyTorch, so use `pip install --no-deps --target` and `PYTHONPATH`, and then add whatever their
imports need.
"""

import importlib.util
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

# Each case is a name and a layer's tensors. The tensor "values" is the (..., N, K) weight that the
# other project dequantizes from the rest.
Cases = Iterator[tuple[str, dict[str, Tensor]]]


def skip_init(*packages: str) -> None:
    """Register `packages` without running their `__init__.py`.

    Those files import every supported model, and need older releases of transformers.
    """
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def on_a_grid(
    rows: int, g_idx: Tensor, bits: int, zeros: range
) -> tuple[torch.nn.Linear, Tensor, Tensor]:
    """Return a layer whose weight quantizes exactly, and its (N, groups) scales and zero points."""
    grid = rows, int(g_idx.max()) + 1
    scale, zero = (torch.rand(grid) + 0.5).half().float(), torch.randint(len(zeros), grid)
    zero = (zero + zeros.start).float()
    layer = torch.nn.Linear(len(g_idx), rows, bias=False)
    codes = torch.randint(1 << bits, layer.weight.shape)
    layer.weight.data = (codes - zero[:, g_idx]) * scale[:, g_idx]
    return layer, scale, zero


def groups_of(columns: int, size: int, act_order: bool = False) -> Tensor:
    """Return GPTQ's `g_idx`, the group of each column. A `size` of -1 means a single group."""
    places = torch.randperm(columns) if act_order else torch.arange(columns)
    return (places // (columns if size == -1 else size)).int()


def cloned_tensors(module: torch.nn.Module, names: str) -> dict[str, Tensor]:
    return {name: getattr(module, name).clone() for name in names.split()}


def auto_gptq() -> Cases:
    skip_init("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    # AutoGPTQ's packer overwrites the neighbours of a zero point of 0, so no case has one.
    for name, bits, size, act_order, zeros in [
        ("4_bits", 4, 8, False, range(1, 16)),
        ("4_bits_symmetric_act_order", 4, 8, True, range(8, 9)),
        ("8_bits_one_group", 8, -1, False, range(1, 256)),
    ]:
        g_idx = groups_of(32, size, act_order)
        module = QuantLinear(bits, size, 32, 32, bias=False)
        module.pack(*on_a_grid(32, g_idx, bits, zeros), g_idx)
        values = module(torch.eye(32)).T.half()
        tensors = cloned_tensors(module, "qweight qzeros g_idx")
        yield name, tensors | {"scales": module.scales.half(), "values": values}


def gptqmodel() -> Cases:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    # The zero points are small, so that many wrap around in version 1 of the format.
    for name, bits, columns, size, act_order, zeros in [
        ("4_bits_wrapped", 4, 32, 16, False, range(3)),
        ("4_bits_act_order_partial", 4, 96, 64, True, range(16)),
        ("8_bits_wrapped_act_order", 8, 32, 16, True, range(3)),
        ("8_bits_symmetric", 8, 32, 16, False, range(128, 129)),
    ]:
        g_idx = groups_of(columns, size, act_order)
        module = TorchLinear(bits, size, len(zeros) == 1, act_order, columns, 32)
        module.pack_original(*on_a_grid(32, g_idx, bits, zeros), g_idx)
        tensors = cloned_tensors(module, "qweight scales g_idx")
        tensors |= {"qzeros_v2": module.qzeros.clone(), "values": module.dequantize_weight().T}
        convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=bits, pack_dtype=None))
        yield name, tensors | cloned_tensors(module, "qzeros")


def autoawq() -> Cases:
    skip_init("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for name, size in [("groups", 8), ("one_group", 24)]:
        layer, scale, zero = on_a_grid(32, groups_of(24, size), 4, range(16))
        module = WQLinear_GEMM.from_linear(layer, 4, size, scales=scale.T, zeros=zero.T)
        tensors = cloned_tensors(module, "qweight qzeros scales")
        yield name, tensors | {"values": dequantize_gemm(**tensors, bits=4, group_size=size).T}


def calibrated(weight: Tensor, args: Any) -> dict[str, Tensor]:
    """Return the state of a compressed-tensors layer after calibration, before compression."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    padded = F.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    whole = weight.min()[None], weight.max()[None]
    extremes = whole if args.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*whole)
    scale, zero = calculate_qparams(*extremes, args, state.get("weight_global_scale"))
    return state | {"weight_scale": scale, "weight_zero_point": zero}


def compressed_tensors() -> Cases:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    int4, int8, fp8 = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
    tensor, channel, group = {"strategy": "tensor"}, {"strategy": "channel"}, {"group_size": 16}
    skewed, block = {"symmetric": False}, {"strategy": "block", "block_structure": [4, 16]}
    mx = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    nv = {"type": "float", "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
    for name, layout, shape, options in [
        ("int4_group", "pack", (4, 48), int4 | group),
        ("int4_group_zero", "pack", (10, 32), int4 | group | skewed),
        ("int4_channel_odd", "pack", (3, 37), int4 | channel),
        ("int4_channel_zero", "pack", (9, 37), int4 | channel | skewed),
        ("int4_tensor_zero", "pack", (3, 32), int4 | tensor | skewed),
        ("int8_channel_odd", "pack", (3, 37), int8 | channel),
        ("int8_group_zero", "pack", (6, 32), int8 | group | skewed),
        ("int8_plain", "int", (3, 32), int8 | channel),
        ("int8_plain_zero", "int", (3, 32), int8 | channel | skewed),
        ("e4m3_tensor", "float", (3, 32), fp8 | tensor),
        ("e4m3_channel", "float", (3, 32), fp8 | channel),
        ("e4m3_block_partial", "float", (10, 40), fp8 | block),
        ("nvfp4", "nvfp4-pack", (3, 64), int4 | group | nv),
        ("mxfp4", "mxfp4-pack", (3, 64), int4 | mx),
        ("mxfp6", "mxfp6-pack", (3, 64), {"num_bits": 6} | mx),
        ("mxfp8", "mxfp8", (3, 64), fp8 | mx),
    ]:
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
        compressor = BaseCompressor.get_value_from_registry(f"{layout}-quantized")
        weight = (torch.randn(shape) + 0.5) * torch.rand(shape[0], 1)
        tensors = compressor.compress(calibrated(weight.bfloat16(), scheme.weights), scheme)
        yield name, tensors | {"values": compressor.decompress(tensors, scheme)["weight"]}


def compressed_tensors_with_act_order() -> Cases:
    """Yield the cases with `weight_g_idx`, which later releases no longer write."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    for name, bits, symmetric in [("int4_act_order", 4, True), ("int8_act_order_zero", 8, False)]:
        args = QuantizationArgs(num_bits=bits, group_size=16, symmetric=symmetric, actorder="group")
        order, compressor = torch.randperm(48), PackedQuantizationCompressor()
        weight, scale, zero = calibrated((torch.randn(6, 48) + 0.5).half(), args).values()
        tensors = {"weight_scale": scale, "weight_g_idx": (order // 16).int()}
        tensors |= compressor.compress_weight(
            weight[:, order], scale, args, zero, tensors["weight_g_idx"]
        )
        yield name, tensors | {"values": compressor.decompress_weight(tensors, args)}


def transformers() -> Cases:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 3, 2, 16), dtype=torch.uint8)
    scales = torch.randint(115, 135, (2, 3, 2), dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales).mT
    yield "mxfp4", {"blocks": blocks, "scales": scales, "values": values}

    weight, scale = (torch.randn(8, 48) * 100).to(torch.float8_e4m3fn), torch.rand(2, 3)
    values = Fp8Dequantize(None)._dequantize_one(weight, scale, torch.bfloat16)
    yield "block_fp8", {"weight": weight, "weight_scale_inv": scale, "values": values}


MAKERS = {
    "auto-gptq==0.7.1": auto_gptq,
    "autoawq==0.2.9": autoawq,
    "compressed-tensors==0.13.0": compressed_tensors_with_act_order,
    "compressed-tensors==0.21.0": compressed_tensors,
    "gptqmodel==7.7.0": gptqmodel,
    "transformers==5.27.1": transformers,
}


def main(requirement: str = "") -> None:
    if requirement not in MAKERS:
        sys.exit(f"Name one of {', '.join(MAKERS)}.")
    package, release = requirement.split("==")
    if version(package) != release:
        sys.exit(f"{package} {version(package)} is installed. Install {requirement}.")
    torch.manual_seed(0)
    tensors = {
        f"{case}.{name}": tensor.detach().contiguous()
        for case, layer in MAKERS[requirement]()
        for name, tensor in layer.items()
    }
    folder = Path(__file__).parents[1] / "tests" / "data"
    save_file(tensors, folder / f"{package}-{release}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
