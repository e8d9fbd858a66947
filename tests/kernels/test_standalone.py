"""Standalone kernels, which store and reduce over rows in one launch, with vectorized accesses."""

import pytest
import torch
from helpers import Target, faults_on_two_streams, guarded, in_float64

import epifuse as ef
from epifuse.api.recorders import unbound_call

META = Target("hopper", "meta")


def scaled(acc, g, s):
    dz = g * s
    return dz, dz.sum(0)


def gated(acc, g, z):
    gate, up = z.chunk(2, -1)
    dz = torch.cat([g * up, g * gate], -1)
    return dz, dz.sum(0).to(torch.bfloat16)


def every_gradient(acc, s):
    dz = acc * s
    return dz, dz.sum((0, 1)), dz.sum(1, keepdim=True), dz.amax((0, 1)), (dz * s).sum()


def empty_operands(make, m, n):
    return make.grid(m, 0), make.grid(0, n)


def standalone_kernels_of(*call, **options):
    plan = ef.explain(ef.matmul, *call, config=ef.Config(arch="sm_90", route="library"), **options)
    return [kernel for kernel in plan.kernels if kernel.source]


@pytest.fixture(params=[pytest.param(Target("library", "cuda"), marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


@pytest.mark.parametrize(
    "size", [(3, 776), (50, 1001), (70, 1), (700, 6), (5001, 776), (70_001, 24)], ids=str
)
def test_a_store_and_its_column_sums(target, size):
    target.check(*empty_operands(target, *size), scaled, target.grid(*size), target.grid(*size))


@pytest.mark.parametrize("n", [77, 200])
def test_the_pieces_of_a_gated_gradient(target, n):
    arguments = target.grid(900, n), target.grid(900, 2 * n)
    target.check(*empty_operands(target, 900, 2 * n), gated, *arguments)


@pytest.mark.parametrize("rows", [(3, 5), (3, 700), (40, 60), (300, 2)], ids=str)
def test_reductions_over_different_axes(target, rows):
    a, b = target.grid(*rows, 8), target.grid(8, 200)
    target.check(a, b, every_gradient, target.grid(*rows, 200))


def test_reductions_that_depend_on_each_other(target):
    target.check(*target.operands(1024, 72), lambda acc: (acc.var(0), acc - acc.mean(0)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("n", [3, 96, 1001])
def test_a_ragged_end_is_updated_in_place_and_the_padding_stays(target, n, dtype):
    def epilogue(acc, x, by_row, by_column):
        dz = x * by_row + by_column
        return dz, dz.sum(0), dz.sum()

    padded, assert_intact = guarded((700, n + -n % 8), dtype, target.device)
    x = padded[:, :n].copy_(target.grid(700, n))
    call = (*empty_operands(target, 700, n), epilogue, x, target.grid(700, 1), target.grid(n))
    target.check(*call, out=(x, None, None))
    assert_intact()
    assert padded[:, n:].isnan().all()


VIEWS = {
    "column_major": lambda make: make.grid(96, 600).T,
    "strided": lambda make: make.grid(1200, 192)[::2, ::2],
    "misaligned": lambda make: make.grid(600, 104)[:, 2:98],
    "broadcast": lambda make: make.grid(1, 1).expand(600, 96),
    "bytes": lambda make: make.grid(600, 96).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(target, name):
    target.check(
        *empty_operands(target, 600, 96), scaled, VIEWS[name](target), target.grid(600, 96)
    )


def test_a_sum_may_replace_an_argument_that_every_cta_reads(target):
    weight = target.grid(96, dtype=torch.float32)
    call = (*empty_operands(target, 5000, 96), lambda acc, g, w: w + (g * w).sum(0))
    target.check(*call, target.grid(5000, 96), weight, out=weight)


@pytest.mark.parametrize("n", [200, 256, 3072])
def test_a_mask_of_bits(target, n):
    def epilogue(acc, bits):
        dz = ef.fusions.d_relu_bits(acc, bits)
        return dz, dz.sum(0)

    target.check(*target.operands(333, n), epilogue, ef.pack_bits(target.grid(333, n) > 0))


def test_graphs_on_two_streams_give_the_same_bits(gpu):
    call = (*empty_operands(gpu, 9000, 776), scaled, gpu.normal(9000, 776), gpu.normal(9000, 776))
    _, expected = gpu.matmul(*call)
    torch.testing.assert_close(expected.double(), in_float64(*call)[1], rtol=0, atol=1e-3)

    def run():
        gpu.matmul(*call[:-1], call[-2])  # leaves different sums in the workspace
        return gpu.matmul(*call)[1]

    def meanwhile():
        assert torch.equal(gpu.matmul(*call)[1], expected)

    assert faults_on_two_streams(run, expected, 100, meanwhile) == [0, 0]


def test_a_gradient_takes_one_kernel_that_reads_each_argument_once():
    full, no_matmul = META.grid(4096, 768), empty_operands(META, 4096, 768)
    batched = META.grid(8, 512, 16), META.grid(16, 768), every_gradient, META.grid(8, 512, 768)
    for call, reads in [
        ((*no_matmul, scaled, full, META.grid(4096, 768)), 2),
        ((*no_matmul, gated, META.grid(4096, 384), full), 3),
        (batched, 2),
    ]:
        (kernel,) = standalone_kernels_of(*call)
        assert kernel.source.count("load_vector<") == reads


def test_a_padded_buffer_is_updated_in_place_16_bytes_at_a_time():
    x = META.grid(2048, 50304)[:, :50257]
    call = (*empty_operands(META, *x.shape), lambda acc, x, s: x * s, x, META.grid(2048, 1))
    (kernel,) = standalone_kernels_of(*call, out=x)
    assert "8 columns at a time" in kernel.summary
    x_slot, out_slot = 2, 4
    route = unbound_call(*call, out=x, config=ef.Config(arch="sm_90")).route
    assert (out_slot, x_slot) not in route.conflicts


def test_a_new_m_seldom_needs_a_new_kernel():
    sources = set()
    for m in {round(2 * 40_000 ** (step / 40)) for step in range(41)}:
        arguments = META.grid(m, 768), META.grid(m, 768)
        sources |= {
            k.source
            for k in standalone_kernels_of(*empty_operands(META, m, 768), scaled, *arguments)
        }
    assert len(sources) <= 3


@pytest.mark.parametrize("m", [1, 16])
def test_split_k_partials_are_summed_16_bytes_at_a_time(m):
    config = ef.Config(arch="sm_90", split_k=4, split_k_mode="global")
    plan = ef.explain(ef.matmul, *META.operands(m, 4096, 4096), config=config)
    assert "4 columns at a time" in plan.kernels[-1].summary
