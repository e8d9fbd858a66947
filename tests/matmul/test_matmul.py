"""The matmul itself: sizes, batches, views and dtypes, on every route."""

import random

import pytest
import torch
from cases.views import VIEWS
from helpers import guarded

import epifuse as ef


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "size",
    [
        (1, 1, 1),
        (1, 200, 64),
        (200, 1, 64),
        (130, 264, 1),
        (7, 13, 5),
        (257, 520, 200),
        (1000, 1000, 1000),
    ],
)
def test_sizes(target, size, dtype):
    assert target.check(*target.operands(*size, dtype)).dtype == dtype


@pytest.mark.parametrize("size", [(0, 8, 8), (8, 0, 8), (8, 16, 0), (0, 0, 0), (1, 1, 0)])
def test_empty_axes(target, size):
    target.check(*target.operands(*size), lambda acc, bias: acc + bias, target.grid(size[1]))


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [
        ((3,), ()),
        ((), (3,)),
        ((3,), (3,)),
        ((1,), (3,)),
        ((0,), (1,)),
        ((2, 3), (3,)),
        ((2, 1), (1, 3)),
        ((2, 1, 3), (1, 2, 1)),
        ((2, 1, 3, 1), (1, 2, 1, 2)),
        ((2, 1, 2, 1, 2), (1, 2, 1, 3, 1)),
    ],
)
@pytest.mark.parametrize("m", [1, 70])
def test_batches_broadcast_as_in_torch_matmul(target, a_batch, b_batch, m):
    a, b = target.grid(*a_batch, m, 72), target.grid(*b_batch, 72, 40)
    bias, residual = target.grid(*b_batch, 1, 40), target.grid(*a_batch, m, 40)
    target.check(a, b, lambda acc, bias, residual: acc + bias + residual, bias, residual)


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_any_tensor(target, view):
    m, n, k = 136, 200, 88
    a, b, c = (VIEWS[view](target.grid, *shape) for shape in ((m, k), (k, n), (m, n)))
    target.check(a, b, torch.add, c)
    target.check(a, b.contiguous(), torch.add, c.contiguous())


def test_odd_width_in_a_wider_stride(target):
    a, b = target.grid(128, 72).T, target.grid(128, 96)[:, :77]
    out, assert_intact = guarded((72, 77), torch.bfloat16, target.device)
    target.check(a, b, out=out)
    assert_intact()
    padded = torch.full((72, 96), 7.0, dtype=torch.bfloat16, device=target.device)
    target.check(a, b, out=padded[:, :77])
    assert (padded[:, 77:] == 7).all()


def test_attention_style_batch_strides(target):
    q, k = (target.grid(2, 90, 3, 64).transpose(1, 2) for _ in range(2))
    target.check(q, k.mT, lambda acc, mask: acc * 0.125 + mask, target.grid(2, 1, 90, 90))


def test_random_ragged_shapes_stay_inside_their_output(target):
    rng = random.Random(1)
    for _ in range(25):
        m, n, k = (rng.choice([1, 8]) * rng.randint(1, 70) for _ in range(3))
        a, b = (
            VIEWS[rng.choice(["contiguous", "transposed"])](target.grid, *s)
            for s in ((m, k), (k, n))
        )
        out, assert_intact = guarded((m, n), torch.bfloat16, target.device)
        target.check(a, b, torch.add, target.grid(n), out=out)
        assert_intact()


@pytest.mark.parametrize("k", [256, 16384])
def test_accumulation_is_within_its_documented_bound(target, k):
    a, b = target.normal(64, k).abs(), target.normal(k, 72).abs()
    exact = a.double() @ b.double()
    error = (target.matmul(a, b, out_dtype=torch.float32) - exact).abs()
    assert (error <= (k / 16 + 4) * 2**-22 * exact).all()


def test_float32_operands_are_multiplied_in_float32(target):
    a, b = (target.normal(*shape, dtype=torch.float32) for shape in ((50, 64), (64, 30)))
    actual = ef.matmul(a, b, torch.relu)
    torch.testing.assert_close(
        actual, (a.double() @ b.double()).relu().float(), rtol=1e-5, atol=1e-5
    )


def test_autocast_does_not_round_the_accumulator(target):
    a, b = target.operands(k=512)
    with torch.autocast(target.device, torch.bfloat16):
        target.check(a, b, lambda acc: acc.exp2().log2() * 1.25, out_dtype=torch.float32)


def test_parameters_and_inference_tensors(target):
    a, b = target.operands()
    with torch.inference_mode():
        out = torch.empty(70, 88, dtype=torch.bfloat16, device=target.device)
        target.check(a.clone(), torch.nn.Parameter(b), torch.nn.functional.hardswish, out=out)


def test_meta_tensors_give_shapes():
    a, b = torch.empty(4, 5, 6, device="meta"), torch.empty(6, 7, device="meta")
    assert ef.matmul(a, b, torch.add, torch.empty(7, device="meta")).shape == (4, 5, 7)
