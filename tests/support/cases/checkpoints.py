"""The layers in `tests/data` that other libraries' quantizers wrote."""

from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import epifuse as ef

from_gptq = partial(ef.QTensor.from_gptq, checkpoint_format="gptq")

ROOT = Path(__file__).parents[3]


def load_layers(*sources):
    """Read files of `tests/data` into a dictionary of tensors for each layer."""
    cases = {}
    for source in sources:
        tensors = safetensors.torch.load_file(ROOT / "tests" / "data" / f"{source}.safetensors")
        for key, tensor in tensors.items():
            case, name = key.split(".")
            cases.setdefault(case, {})[name] = tensor
    return cases


GPTQ = load_layers("auto-gptq-0.7.1", "gptqmodel-7.7.0")

AWQ = load_layers("autoawq-0.2.9")

COMPRESSED = load_layers("compressed-tensors-0.13.0", "compressed-tensors-0.21.0")


def layer_tensors(case, **changes):
    """Return a layer's stored tensors without the expected values, with `changes` applied."""
    return {
        name: tensor for name, tensor in case.items() if name not in ("values", "qzeros_v2")
    } | changes


def assert_dequantizes_to(q, values):
    assert q.dtype == values.dtype
    torch.testing.assert_close(q.dequantize(), values, rtol=0, atol=0)
