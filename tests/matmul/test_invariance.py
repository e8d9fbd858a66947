"""With `batch_invariant`, a row has the same bits alone and anywhere in any batch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import as_tuple

import epifuse as ef

K = 4104


def by_head(acc, bias, c):
    return F.rms_norm(acc.unflatten(-1, (-1, 64)), (64,)).flatten(-2)


def softmax(acc, bias, c):
    return acc.softmax(-1)


def layer_norm(acc, bias, c):
    return F.layer_norm(acc, acc.shape[-1:], bias=bias)


def swiglu(acc, bias, c):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


# Each entry has an epilogue, N and K. The widest rows have a shorter K, to save time on the CPU.
CASES = {
    "plain": (lambda acc, bias, c: acc, 328, K),
    "bias_gelu": (lambda acc, bias, c: F.gelu(acc + bias, approximate="tanh"), 77, K),
    "linear_combination": (lambda acc, bias, c: acc + 0.3 * c, 328, K),
    "swiglu": (swiglu, 2 * 88, K),
    "head_rms_norm": (by_head, 384, K),
    "narrow_softmax": (softmax, 72, K),
    "wide_softmax": (softmax, 33_000, 72),
    "narrow_layer_norm": (layer_norm, 200, K),
    "cluster_wide_layer_norm": (layer_norm, 1024, 1032),
    "wide_layer_norm": (layer_norm, 33_000, 72),
    "row_sum": (lambda acc, bias, c: acc.sum(-1), 1000, 1032),
    "top_k": (lambda acc, bias, c: tuple(acc.sigmoid().topk(4)), 200, K),
}


def invariant(target, a, b, epilogue=None, *args):
    config = target.config(batch_invariant=True)
    return as_tuple(ef.matmul(a, b, epilogue, *args, out_dtype=torch.float32, config=config))


def batches(target):
    """Return each M to test, with the positions at which the row is placed in that batch."""
    small = [(7, [0, 3, 6]), (301, [0, 77, 130, 300])]
    return [*small, (5000, [1, 2501, 4999])] if target.device == "cuda" else small


@pytest.mark.parametrize("name", CASES)
def test_a_row_alone_and_among_larger_ones(target, name):
    epilogue, n, k = CASES[name]
    b, bias = (target.normal(n, k) / k**0.5).T, target.normal(n)
    row, c_row = target.normal(1, k), target.normal(1, n)
    alone = invariant(target, row, b, epilogue, bias, c_row)
    usual = target.matmul(row, b, epilogue, bias, c_row, out_dtype=torch.float32)
    torch.testing.assert_close(alone, as_tuple(usual), rtol=1e-3, atol=1e-3)
    for m, places in batches(target):
        a, c = target.normal(m, k) * 100, target.normal(m, n)
        a[places], c[places] = row, c_row
        for among, single in zip(invariant(target, a, b, epilogue, bias, c), alone, strict=True):
            assert torch.equal(among[places], single.expand_as(among[places])), f"M = {m}"


def test_batch_axes_do_not_matter(target):
    a, b = target.normal(3, 50, K), target.normal(3, 88, K).mT
    (shared,), (paired,) = invariant(target, a, b[2]), invariant(target, a, b)
    (alone,) = invariant(target, a[2, 9:10], b[2])
    assert torch.equal(shared[2, 9:10], alone)
    assert torch.equal(paired[2, 9:10], alone)


@pytest.mark.parametrize(("m", "n", "k"), [(70, 88, 40), (0, 8, 8), (3, 8, 0), (3, 0, 8)])
def test_the_values_are_right(target, m, n, k):
    a, b = target.grid(2, 1, m, k), target.grid(3, k, n)
    config = target.config(batch_invariant=True)
    target.check(a, b, lambda acc: (acc.tanh(), acc.sum(-1), acc.sum(-2)), config=config)


def test_threads_do_not_matter_on_the_cpu(cpu):
    a, b = cpu.normal(5, 16), cpu.normal(16, 70_001)
    torch.set_num_threads(3)
    try:
        alone, among = (invariant(cpu, x, b, lambda acc: F.silu(acc).sum(-1)) for x in (a[4:], a))
    finally:
        torch.set_num_threads(1)
    assert torch.equal(among[0][4:], alone[0])


@pytest.mark.parametrize("route", ["library", "reference"])
def test_the_plan_keeps_the_flag(cpu, route):
    config = ef.Config(route=route, arch="sm_90", batch_invariant=True)
    assert ef.explain(ef.matmul, *cpu.operands(), config=config).config.batch_invariant


def test_a_rows_reduction_beside_a_wider_weights(target):
    def epilogue(acc, c, weight):
        return acc * c.square().mean(-1, keepdim=True) * weight.abs().mean()

    a, b = target.normal(32, 128), target.normal(128, 256)
    c, weight = target.normal(32, 1000), target.normal(8192)
    (together,) = invariant(target, a, b, epilogue, c, weight)
    alone = [invariant(target, a[[i]], b, epilogue, c[[i]], weight)[0] for i in range(32)]
    assert torch.equal(together, torch.cat(alone))


def to_nvfp4(acc):
    return ef.quantize(acc, "nvfp4").dequantize()


def test_a_computed_global_scale_is_refused():
    x, w, config = torch.randn(4, 64), torch.randn(64, 32), ef.Config(batch_invariant=True)
    ef.matmul(x, w, to_nvfp4)  # the prepared call must not serve the next ones
    compiled = torch.compile(ef.matmul, backend="aot_eager", fullgraph=True)
    for call in (
        lambda: ef.matmul(x, w, to_nvfp4, config=config),
        lambda: ef.matmul(x[:1], w, lambda acc: ef.quantize(acc, "nvfp4"), config=config),
        lambda: ef.matmul(x.clone().requires_grad_(), w, to_nvfp4, config=config),
        lambda: ef.explain(ef.matmul, x, w, to_nvfp4, config=config),
        lambda: ef.chain(x, ef.Stage(w, to_nvfp4), ef.Stage(w.T), config=config),
        lambda: ef.grouped_matmul(x, w[None], torch.tensor([4]), to_nvfp4, config=config),
    ):
        with pytest.raises(ValueError, match="global_scale="):
            call()
    with pytest.raises(Exception, match="global_scale="):
        compiled(x, w, to_nvfp4, config=config)


@pytest.mark.parametrize("global_scale", [1.0, 0.5, torch.tensor(0.5)])
def test_a_given_global_scale_keeps_rows_apart(global_scale):
    x, w = torch.randn(4, 64).bfloat16(), torch.randn(64, 32).bfloat16()
    x[3] *= 77

    def first_row(rows):
        return ef.matmul(
            rows,
            w,
            lambda acc: ef.quantize(acc, "nvfp4", global_scale=global_scale),
            config=ef.Config(batch_invariant=True),
        ).dequantize()[0]

    assert torch.equal(first_row(x), first_row(x[:1]))
