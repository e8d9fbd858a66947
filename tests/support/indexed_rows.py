"""Inputs and references for the operations that gather and sum rows by index."""

import pytest
import torch
from helpers import Target

on_each_device = pytest.mark.parametrize(
    "on",
    [
        pytest.param(Target("reference", "cpu"), id="cpu"),
        pytest.param(Target("hopper", "cuda"), id="cuda", marks=pytest.mark.gpu),
    ],
)


def slots_into(count, *shape, device, dtype=torch.int32):
    """Return random indices into `count` rows. Some are out of range, on both sides and by far."""
    slots = torch.randint(-1, count + 1, shape, dtype=dtype, device=device)
    limits = torch.iinfo(dtype)
    far = [limits.min, limits.max, 2**32 + 1 if dtype == torch.int64 else -2]
    slots.view(-1)[:3] = torch.tensor(far)
    return slots


def selection(slots, count, weights=None):
    """Return the matrix that maps the rows to the weighted sums that `slots` selects."""
    hits = slots.view(len(slots), -1, 1) == torch.arange(count, device=slots.device)
    return (hits * (1.0 if weights is None else weights[..., None])).double().sum(1)


def assert_exact(actual, expected, dtype):
    """Assert equality after one rounding. Sums of `Target.grid` values are exact in fp32."""
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=0)
