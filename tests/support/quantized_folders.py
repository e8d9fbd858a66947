"""Folders of quantized models: those in `tests/data`, and others written from random codes.

The writers here share no code with epifuse. Each returns a layer's tensors, and its exact values.
"""

import json
import re
from pathlib import Path

import torch
from cases.models import random_model, transformers
from safetensors.torch import load_file, save_file

import epifuse as ef

DATA = Path(__file__).parents[1] / "data" / "folders"
REAL = sorted(path.name for path in DATA.iterdir() if path.is_dir())
LINEAR = r"layers\.\d+\..*(proj|proj_with_mqa|\.w[123])$|\.h\.\d+\..*\.c_(attn|proj|fc)$"


def _words(fields, bits):
    """Pack the last axis into int32, lowest bits first."""
    shifts = torch.arange(0, 32, bits)
    return (fields.unflatten(-1, (-1, len(shifts))).long() << shifts).sum(-1).int()


def _integers(shape, bits, size, symmetric, seed=None):
    """Return unsigned codes, zero points, scales, each column's group, and the values."""
    rows, columns = shape
    size = columns if size == -1 else size
    groups = torch.arange(columns) // size
    if seed is not None:
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    grid = rows, -(-columns // size)
    codes, scale = torch.randint(2**bits, shape), (torch.rand(grid) / 4 + 0.1).div(2**bits).half()
    zero = torch.full(grid, 2 ** (bits - 1)) + (0 if symmetric else torch.randint(-2, 3, grid))
    return codes, zero, scale, groups, (codes - zero[:, groups]) * scale[:, groups].float()


def gptq(bits=4, size=64, symmetric=True, act_order=False, version=1):
    def write(name, shape):
        # Gate and up have one input, and so one order. Expert 0 saw no tokens, and kept its own.
        expert = re.search(r"experts\.(\d+)", name)
        seed = int(expert[1]) if expert else 9
        is_plain = seed == 0
        codes, zero, scale, groups, values = _integers(
            shape, bits, size, symmetric or is_plain, seed if act_order and seed else None
        )
        return values, {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zero.T - (1 if version == 1 else 0), bits),
            "scales": scale.T,
            "g_idx": groups.int(),
        }

    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    format = "gptq" if version == 1 else "gptq_v2"
    return write, config | {"desc_act": act_order, "checkpoint_format": format}


def awq(size=64):
    def write(name, shape):
        codes, zero, scale, _, values = _integers(shape, 4, size, symmetric=False)
        qweight, qzeros = (
            _words(each.T.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2), 4)
            for each in (codes, zero)
        )
        return values, {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}

    return write, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}


def fp8(block=None, static=False, scale_name="weight_scale_inv"):
    def write(name, shape):
        codes = (torch.randn(shape) * 40).to(torch.float8_e4m3fn)
        lengths = block or shape
        scale = torch.rand([-(-n // length) for n, length in zip(shape, lengths, strict=True)])
        spread = scale = (scale + 1) / 1000
        for axis in (0, 1):
            spread = spread.repeat_interleave(lengths[axis], axis).narrow(axis, 0, shape[axis])
        tensors = {"weight": codes, scale_name: scale if block else scale.reshape(())}
        inputs = {"input_scale": (torch.rand(()) + 1) / 20} if static else {}
        return codes.float() * spread, tensors | inputs

    scheme = "static" if static else "dynamic"
    return write, {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}


def _compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": format}
    return config | {"config_groups": {"group_0": group}, "quantization_status": "compressed"}


def packed(size=64, act_order=False):
    def write(name, shape):
        codes, _, scale, groups, values = _integers(shape, 4, size, True, 1 if act_order else None)
        tensors = {"weight_packed": _words(codes, 4), "weight_scale": scale}
        tensors |= {"weight_g_idx": groups.int()} if act_order else {}
        return values, tensors | {"weight_shape": torch.tensor(shape)}

    order = "group" if act_order else None
    return write, _compressed("pack-quantized", num_bits=4, group_size=size, actorder=order)


def nvfp4():
    def write(name, shape):
        codes, divisor = torch.randint(16, shape), torch.rand(1) * 1000 + 1000
        scale = (torch.rand(shape[0], shape[1] // 16) * 30 + 10).to(torch.float8_e4m3fn)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        values = values * scale.float().repeat_interleave(16, 1) * (1 / divisor)
        tensors = {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte()}
        return values, tensors | {"weight_scale": scale, "weight_global_scale": divisor}

    weights = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
    return write, _compressed("nvfp4-pack-quantized", **weights)


def write_folder(path, family, scheme, layers=LINEAR, **options):
    """Write a random model in which `scheme` has quantized `layers`, and return its dense twin."""
    write, quantization = scheme
    model = random_model(family, **options) if isinstance(family, str) else family
    model.bfloat16().save_pretrained(path)
    dense, quantized, ignored = load_file(path / "model.safetensors"), {}, ["lm_head"]
    for key, tensor in dense.items():
        name, is_matrix = key.removesuffix(".weight"), tensor.dim() == 2
        if is_matrix and re.search(layers, name):
            is_conv1d = ".c_" in name
            values, tensors = write(name, (*(tensor.T if is_conv1d else tensor).shape,))
            dense[key] = (values.T if is_conv1d else values).bfloat16().contiguous()
            quantized |= {f"{name}.{part}": each.contiguous() for part, each in tensors.items()}
        else:
            quantized[key] = tensor
            ignored += [name] if is_matrix else []
    save_file(dense, path / "model.safetensors")
    twin = type(model).from_pretrained(path, disable_mmap=True)
    save_file(quantized, path / "model.safetensors")
    if "config_groups" in quantization:
        quantization = {"ignore": ignored} | quantization
    edit_config(path, quantization_config=quantization)
    return twin


def edit_config(path, **changes):
    file = path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def quantization_of(path):
    return json.loads((path / "config.json").read_text())["quantization_config"]


def edit_tensors(path, changes):
    """Replace tensors of a folder, by key. None removes one."""
    tensors = load_file(path / "model.safetensors") | changes
    kept = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, path / "model.safetensors")


def quantized_names(model):
    return {name for name, each in model.named_parameters() if isinstance(each, ef.QTensor)}


def assert_has_values_of(model, twin):
    """Each of the model's weights is exactly the dense `twin`'s."""
    tensors = model.state_dict()
    for name, expected in twin.state_dict().items():
        actual = tensors[name]
        actual = actual.dequantize() if isinstance(actual, ef.QTensor) else actual
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, msg=name)


def assert_same_bits(model, other):
    """The two state dicts have the same tensors, and each QTensor has the same parts."""
    tensors, others = model.state_dict(), other.state_dict()
    assert tensors.keys() == others.keys()
    for name, one in tensors.items():
        pairs = [(one, others[name])]
        assert type(one) is type(others[name]), name
        if isinstance(one, ef.QTensor):
            assert repr(one) == repr(others[name]), name
            parts = "codes", "scale", "zero", "global_scale", "perm"
            pairs = [(getattr(one, part), getattr(others[name], part)) for part in parts]
        for first, second in pairs:
            assert (first is None) == (second is None), name
            if first is not None:
                assert first.dtype == second.dtype, name
                assert torch.equal(first.double(), second.double()), name


def plain_model(path):
    """Load a folder with transformers alone."""
    return transformers.AutoModelForCausalLM.from_pretrained(path)
