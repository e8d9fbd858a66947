"""Writing into the caller's tensors."""

import pytest
import torch
from helpers import assert_rounded, in_float64


@pytest.mark.parametrize("size", [(70, 88), (70, 85), (1, 88), (70, 1), (1500, 2000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_argument_can_be_updated_in_place(target, size, dtype):
    residual = target.grid(*size, dtype=dtype)
    assert target.check(*target.operands(*size), torch.add, residual, out=residual) is residual


def test_two_arguments_can_be_swapped(target):
    x, y = target.grid(70, 88), target.grid(70, 88)
    target.check(*target.operands(), lambda acc, x, y: (y, x), x, y, out=(x, y))


def test_column_major_and_strided_outputs(target):
    for out in (
        target.grid(88, 70).T,
        target.grid(140, 176)[::2, ::2],
        target.grid(70 * 88 + 1)[1:].view(70, 88),
    ):
        target.check(*target.operands(), out=out)


def test_disjoint_columns_of_one_buffer(target):
    buffer = target.grid(70, 40 + 2 * 88)
    a, first, second = buffer.split([40, 88, 88], dim=1)
    target.check(a, target.grid(40, 88), lambda acc: (acc, -acc), out=(first, second))


def test_overlaps_are_refused_and_nothing_is_written(target):
    a, b, c = (target.grid(64, 64) for _ in range(3))
    tall = target.grid(72, 64)
    before = [tensor.clone() for tensor in (a, b, c, tall)]
    # Make a valid call first, so that the invalid calls find a prepared launch.
    target.check(a, b, torch.add, c, out=torch.empty_like(c))
    for epilogue, argument, out in [
        (torch.add, c, a),
        (torch.add, c, b),
        (torch.add, c.T, c),
        (torch.add, c[0], c),
        (torch.add, tall[8:], tall[:64]),
        (lambda acc, c: (acc, c), a, (c, c)),
    ]:
        with pytest.raises(ValueError, match="overlaps"):
            target.matmul(a, b, epilogue, argument, out=out)
    assert all(map(torch.equal, before, (a, b, c, tall)))


def test_autograd_notices_the_write(target):
    saved = target.grid(70, 88)
    loss = (target.grid(70, 88).requires_grad_() * saved).sum()
    target.matmul(*target.operands(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_prepared_call_follows_new_addresses(target):
    calls = [(*target.operands(), torch.add, target.grid(70, 88)) for _ in range(3)]
    results = [target.matmul(*call) for call in calls]
    for call, result in zip(calls, results, strict=True):
        assert_rounded(result, in_float64(*call))
