"""Operators whose corner cases PyTorch's decompositions, or CUDA's functions, get wrong."""

import pytest
import torch
import torch.nn.functional as F
from cases.groups import grouped_operands
from gradients import check_gradients
from helpers import assert_rounded

import epifuse as ef


@pytest.mark.parametrize("quantifier", [torch.any, torch.all])
@pytest.mark.parametrize("dim", [(), (1,), (0, 1), None])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint8])
def test_any_and_all(cpu, quantifier, dim, keepdim, dtype):
    def epilogue(acc):
        return quantifier(acc.relu().to(dtype), dim=dim, keepdim=keepdim)

    cpu.check(*cpu.operands(9, 3), epilogue)


def test_any_and_all_of_nothing(cpu):
    cpu.check(*cpu.operands(), lambda acc: (acc[:, :0].any(1), acc[:, :0].all(1)))
    cpu.check(*cpu.operands(0), lambda acc: (acc.any(0), acc.all(0)))


def padded_labels(rows, classes, device):
    """Return rows with no labels up to all the labels. Entries after the first -1 are ignored."""
    labels = torch.rand(rows, classes).argsort(-1)
    return labels.masked_fill(torch.arange(classes) == torch.arange(rows)[:, None], -1).to(device)


def test_multilabel_margin_loss_stops_at_the_padding(target):
    def loss(acc, labels):
        return F.multilabel_margin_loss(acc, labels, reduction="none")

    target.check(*target.operands(12, 8), loss, padded_labels(12, 8, target.device))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_margin_losses_leave_out_nan(cpu, reduction):
    def losses(acc, labels, weight):
        label = labels[:, -1].clamp(min=0)
        return (
            F.multilabel_margin_loss(acc, labels, reduction=reduction),
            F.multi_margin_loss(acc, label, reduction=reduction),
            F.multi_margin_loss(acc, label, 2, 0.7, weight, reduction=reduction),
        )

    a, b = cpu.operands(12, 8, dtype=torch.float32)
    args = padded_labels(12, 8, "cpu"), torch.rand(8)
    cpu.check(a, b, losses, *args)
    a[3] = torch.nan
    cpu.check(a, b, losses, *args)


def test_a_weighted_loss_of_one_sample_is_a_scalar(cpu):
    def loss(acc, label, weight):
        return F.nll_loss(acc.sum(0), label, weight, reduction="none")

    cpu.check(*cpu.operands(), loss, torch.tensor(3), cpu.grid(88))


def test_infinities_and_signed_zeros(target):
    def epilogue(acc, x):
        x = torch.where(acc == 0, x, x)
        return x.i0(), (x // 3).signbit() & x.isfinite(), (x // -3).signbit() & x.isfinite()

    a, b = target.operands(2, 8)
    values = [torch.inf, -torch.inf, torch.nan, 0.0, -0.0, 1.0, -1.0, 200.0]
    x = torch.tensor(values).expand(2, 8)
    actual = target.matmul(a * 0, b, epilogue, x.to(target.device))
    for got, want in zip(actual, epilogue(x * 0, x), strict=True):
        torch.testing.assert_close(got.cpu(), want.to(got.dtype), equal_nan=True)


def test_a_16_bit_quotient_is_rounded_before_it_is_truncated(cpu):
    def epilogue(acc, x, y):
        return torch.div((acc * 0 + x).bfloat16(), y.bfloat16(), rounding_mode="trunc")

    x, y = torch.full((88,), -3.890625), torch.full((88,), -0.216796875)
    assert ef.matmul(*cpu.operands(), epilogue, x, y).unique().tolist() == [18]


def test_results_that_the_recorder_does_not_know_to_be_several(cpu):
    def epilogue(acc):
        variance, mean = torch.ops.aten.var_mean(acc, [1])
        return variance, mean

    cpu.check(*cpu.operands(9, 16), epilogue)


def summaries(acc, bias):
    """Return six results. The first three keep the accumulator's rows; the others reduce them."""
    heads = (acc + bias).view(acc.shape[0], 11, 8)
    total = acc.sum(0, keepdim=True)
    by_row = acc.sum(1, keepdim=True), torch.stack([acc]).sum(0), total.expand_as(acc)
    return *by_row, total, heads.sum(0, keepdim=True), acc.sum().view(1, 1) * 2


def scattered_summaries(a, b, offsets, bias, scatter):
    results = summaries(a @ b[1], bias)
    placed = (y.new_zeros(4, *y.shape[1:]).index_put((scatter,), y) for y in results[:3])
    return *placed, *results[3:]


def test_a_sum_over_a_lone_row_is_not_scattered(target):
    a, b, offsets = grouped_operands(target, (0, 1), spare=0)
    scatter, bias = torch.tensor([2], device=target.device), target.grid(88)
    options = {"scatter": scatter, "out_rows": 4, "config": target.config()}
    actual = ef.grouped_matmul(a, b, offsets, summaries, bias, **options)
    expected = scattered_summaries(a.double(), b.double(), offsets, bias.double(), scatter)
    assert_rounded(actual, expected)


def test_the_gradient_of_a_sum_over_a_lone_row(cpu):
    def call(a, b, bias):
        return ef.grouped_matmul(a, b, offsets, summaries, bias, scatter=scatter, out_rows=4)

    def reference(a, b, bias):
        return scattered_summaries(a, b, offsets, bias, scatter)

    (a, b, offsets), scatter = grouped_operands(cpu, (0, 1), spare=0), torch.tensor([2])
    check_gradients(call, reference, a, b, cpu.grid(88), roundings=3)
