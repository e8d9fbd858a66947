"""Tolerances for comparing a module's results with PyTorch's."""

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# These bound the relative error of a whole tensor. The kernels' own tests check each element.
TOLERANCE = {BF16: 2 * 2**-7, FP16: 2 * 2**-10, FP32: 32 * 2**-23}


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= TOLERANCE[dtype] * expected.norm()
