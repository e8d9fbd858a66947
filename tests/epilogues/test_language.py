"""What an epilogue may do, on every route."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases.elementwise import ACTIVATIONS, ARITHMETIC
from helpers import assert_rounded

import epifuse as ef
from epifuse.formats.numerics.dtypes import READABLE, STORABLE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(target, name, dtype):
    target.check(*target.operands(), ACTIVATIONS[name], out_dtype=dtype)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(target, name, wide):
    def epilogue(acc, y):
        # Adding zero removes the -0.0 that only some summation orders produce.
        results = ARITHMETIC[name](acc + 0.0, y)
        return tuple(r.float() if wide and r.is_floating_point() else r for r in results)

    target.check(*target.operands(), epilogue, target.grid(70, 88))


def test_prelu_with_a_weight_for_each_column(target):
    target.check(*target.operands(), F.prelu, target.grid(88))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (88,), (1, 88), (70, 1), (70, 88)])
def test_argument_shapes(target, shape):
    target.check(*target.operands(), lambda acc, x: acc * x + x.exp(), target.normal(*shape))


@pytest.mark.parametrize("dtype", READABLE, ids=str)
def test_argument_dtypes(target, dtype):
    shapes = [(), (96,), (70, 1), (70, 96)]
    args = [torch.randint(0, 5, shape, device=target.device).float().to(dtype) for shape in shapes]
    target.check(
        *target.operands(n=96), lambda acc, s, col, row, full: acc * s + col + row * full, *args
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_code_is_read_exactly(target, dtype):
    codes = torch.arange(256, device=target.device).to(torch.uint8).view(dtype)
    target.check(*target.operands(n=256), torch.add, codes, out_dtype=torch.float32)


def test_views_of_arguments_are_told_apart_when_m_equals_n(target):
    def epilogue(acc, v, full):
        return (
            acc * v[:, None]
            + v[None, :]
            + v.unsqueeze(-1).T
            + v.view(1, -1).expand_as(acc)
            + full.t() * full
        )

    target.check(*target.operands(64, 64), epilogue, target.grid(64), target.grid(64, 64))


def test_strided_vectors(target):
    table = target.grid(88, 70)
    target.check(
        *target.operands(), lambda acc, col, row: acc * col + row, table[:, 3], table[5][:, None]
    )


def test_many_arguments_and_results(target):
    args = [target.grid(70, 88, dtype=torch.float32) for _ in range(16)]
    target.check(
        *target.operands(),
        lambda acc, *xs: tuple((acc * xs[i] + xs[i + 8]).float() for i in range(8)),
        *args,
    )


def test_a_result_that_ignores_the_accumulator(target):
    bias, full = target.grid(88), target.grid(70, 88)
    target.check(
        *target.operands(),
        lambda acc, bias, full: (bias.expand_as(acc), full, acc, acc),
        bias,
        full,
    )


def test_in_place_steps_on_the_epilogues_own_values(target):
    def epilogue(acc, bias):
        before = acc.clone()
        acc += bias
        acc.mul_(2).clamp_(min=-1)
        F.silu(acc, inplace=True)
        acc.masked_fill_(before > 1, 0.0)
        return acc, before

    target.check(*target.operands(), epilogue, target.grid(88))


def test_a_cast_in_the_middle_rounds(target):
    a, b = target.operands()
    acc = a.float() @ b.float()
    actual = target.matmul(a, b, lambda acc: (((acc * 1.1).bfloat16() * 3).half() + acc).float())
    assert torch.equal(actual, ((acc * 1.1).bfloat16() * 3).half() + acc)


def test_shapes_dtypes_and_devices_can_be_read(target):
    def epilogue(acc, bias):
        rows, cols = (acc + bias).shape
        ones = torch.ones(cols, dtype=acc.dtype, device=acc.device)
        return acc * cols**-0.5 + bias.to(acc.device).view(1, acc.size(-1)) / rows + ones

    for m in (70, 35):
        target.check(*target.operands(m), epilogue, target.grid(88))


def test_captures_are_followed_when_they_change(target):
    a, b = target.operands()
    state = {}
    for scale, negate in [(0.5, False), (2.0, False), (2.0, True), (3, True), (-0.0, False)]:
        state.update(scale=scale, negate=negate, bias=target.grid(88))
        target.check(
            a,
            b,
            lambda acc: (-acc if state["negate"] else acc) * state["scale"] + state["bias"] * 2,
        )


def test_scalars_of_every_kind(target):
    a, b = target.operands()
    for number in (
        0.75,
        2,
        True,
        np.float32(0.5),
        np.int64(3),
        torch.tensor(1.5),
        torch.tensor(4),
        1e30,
    ):
        target.check(a, b, lambda acc, alpha: alpha * acc, number)


def test_scalars_that_an_op_needs_constant_are_followed(target):
    a, b = target.operands()
    for power, alpha in [(2.0, 1.0), (3.0, 1.0), (2.0, 0.5), (2.0, 1.0)]:
        target.check(
            a,
            b,
            lambda acc, p, alpha: F.softshrink(acc, alpha) ** p + F.celu(acc, alpha),
            power,
            alpha,
        )


def test_partials_and_other_arguments(target):
    def epilogue(acc, bias, activation, scale):
        return activation(acc if bias is None else acc + bias) * scale

    for bias in (None, target.grid(88)):
        target.check(*target.operands(), functools.partial(epilogue, scale=0.5), bias, F.relu)


def test_traced_values_are_tensors(target):
    def epilogue(acc, bias):
        known = torch.is_tensor(bias) and isinstance(acc, torch.Tensor) and acc.is_contiguous()
        return torch.as_tensor(acc) + bias + acc.new_tensor(3.0) if known else acc

    target.check(*target.operands(), epilogue, target.grid(88))


def test_tensors_inside_containers_are_widened(cpu):
    a, b, bias = *cpu.operands(), cpu.normal(88)
    actual = ef.matmul(a, b, lambda acc, d: (acc + d["u"][0] * d["u"][0]).float(), {"u": [bias]})
    assert_rounded(actual, a.double() @ b.double() + bias.double() ** 2)


def test_writes_through_views(target):
    def epilogue(acc):
        left, whole = acc[:, :40], acc.view(70, 11, 8)
        left *= 2
        whole[:, 6:].neg_()
        acc[:, 47] = 1.0
        acc[acc > 2] = 0.0
        return acc, left

    target.check(*target.operands(), epilogue)


def test_work_on_captures_alone_is_not_widened(target):
    a, b = target.operands()
    bias = target.normal(88)
    fused = target.matmul(a, b, lambda acc, bias: acc + bias * bias, bias, out_dtype=torch.float32)
    captured = target.matmul(a, b, lambda acc: acc + bias * bias, out_dtype=torch.float32)
    assert_rounded(fused, a.double() @ b.double() + bias.double() ** 2)
    assert_rounded(captured, a.double() @ b.double() + (bias * bias).double())


def test_the_order_of_dtype_rules(target):
    a, b = target.operands(dtype=torch.float16)
    out = torch.empty(70, 88, dtype=torch.bfloat16, device=target.device)

    def epilogue(acc):
        return (
            acc.float(),
            acc.float(),
            acc.float(),
            acc.to(torch.bfloat16),
            acc.float() + 1,
            acc > 0,
        )

    outs, dtypes = (out, *[None] * 5), (torch.float32, torch.float16, *[None] * 4)
    results = target.check(a, b, epilogue, out=outs, out_dtype=dtypes)
    assert results[0] is out
    assert [r.dtype for r in results] == [
        torch.bfloat16,
        torch.float16,
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.bool,
    ]


@pytest.mark.parametrize("n", [96, 93])
@pytest.mark.parametrize("dtype", STORABLE, ids=str)
def test_stores_round_to_nearest_and_fp8_and_integers_saturate(target, dtype, n):
    edges = [
        0.5,
        1.5,
        2.5,
        448,
        470,
        9000,
        61000,
        3e9,
        1e19,
        2**-9,
        2**-10,
        3 * 2**-10,
        2**-17,
        torch.inf,
    ]
    values = torch.randn(70 * n) * 2.0 ** torch.randint(-18, 12, (70 * n,))
    values[: 2 * len(edges) + 1] = torch.tensor([*edges, *(-edge for edge in edges), torch.nan])
    values = values.view(70, n)
    a, b = target.operands(n=n)
    actual = target.matmul(a * 0, b, torch.add, values.to(target.device), out_dtype=dtype).cpu()
    if dtype.is_floating_point or dtype == torch.bool:
        limit = (
            torch.finfo(dtype).max if dtype.is_floating_point and dtype.itemsize == 1 else torch.inf
        )
        expected = values.clamp(-limit, limit).to(dtype)
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True
        )
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        expected = [min(max(round(x), low), high) for x in values.nan_to_num().flatten().tolist()]
        assert actual.flatten().tolist() == expected


def test_a_cast_to_fp8_saturates_in_the_middle_too(target):
    a, b = target.operands(2, 4)
    values = torch.tensor([448.0, 470, 9000, -9000], device=target.device)
    actual = target.matmul(
        a * 0, b, lambda acc, x: (acc + x).to(torch.float8_e4m3fn).float(), values
    )
    assert actual[0].tolist() == [448, 448, 448, -448]


def test_a_tuple_comes_back_as_a_tuple(cpu):
    a, b = cpu.operands()
    assert isinstance(ef.matmul(a, b, lambda acc: (acc,)), tuple)
    assert isinstance(ef.matmul(a, b, lambda acc: acc), torch.Tensor)
