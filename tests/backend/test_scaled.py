"""The backend's fp8 matmuls, with scales for tensors, rows and blocks."""

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen
from torch._inductor.utils import run_and_get_code

import epifuse as ef
from epifuse.backend.entry import compile_graph

M, N, K = 48, 256, 512
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BY_ROW = F.ScalingType.RowWise.value
# The shapes of A's and B's scales.
SCALES = {
    "tensor": ((), ()),
    "row": ((M, 1), (1, N)),
    "block": ((M, K // 128), (K // 128, N // 128)),
    "narrow_block": ((M, K // 128), (K // 128, N)),
}


def spread(scale, like):
    scale = torch.atleast_2d(scale)
    for dim, (count, size) in enumerate(zip(scale.shape, like.shape, strict=True)):
        scale = scale.repeat_interleave(size // count, dim)
    return scale


def scaled_mm(x, w, scale_x, scale_w, bias=None, dtype=E4M3, **options):
    """PyTorch's fp8 matmul when compiled, and else its meaning. Operands must be exact in fp8."""
    if torch.compiler.is_compiling():
        codes = x.to(dtype), w.to(E4M3).T
        return torch._scaled_mm(*codes, scale_x, scale_w, bias, out_dtype=x.dtype, **options)
    y = (x * spread(scale_x, x).double()) @ (w.T * spread(scale_w, w.T).double())
    return (y if bias is None else y + bias).to(x.dtype)


def scales(target, kind):
    return [torch.rand(size, device=target.device) / 4 + 0.1 for size in SCALES[kind]]


def inputs_of(target, kind):
    return [target.grid(M, K), target.grid(N, K), *scales(target, kind)]


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("kind", SCALES)
def test_a_scaled_matmul_takes_an_epilogue(target, kind, dtype):
    def layer(x, w, scale_x, scale_w, bias, shift):
        return F.gelu(scaled_mm(x, w, scale_x, scale_w, bias, dtype).view(3, -1, N) + shift)

    compiled = compiled_without_codegen(layer, target.config())
    inputs = [*inputs_of(target, kind), target.normal(N), target.normal(3, 1, N)]
    assert_as_accurate(compiled, layer, inputs, trains=False)
    assert "aten.gelu.default" in compiled.fused[0]


@pytest.mark.parametrize("kind", ["row", "block"])
def test_inductor_runs_a_gate_and_an_up_as_one_call(target, kind):
    def gated(x, gate, scale_x, scale_gate, up, scale_up):
        return F.silu(scaled_mm(x, gate, scale_x, scale_gate)) * scaled_mm(x, up, scale_x, scale_up)

    torch.compiler.reset()
    compiled = torch.compile(gated, backend=compile_graph, options={"config": target.config()})
    inputs = [*inputs_of(target, kind), target.grid(N, K), scales(target, kind)[1]]
    _, (code,) = run_and_get_code(assert_as_accurate, compiled, gated, inputs, trains=False)
    assert code.count("= epifuse_call") == 1


def test_the_newer_operator_serves_any_number_of_rows(target):
    def layer(x, w, scale_x, scale_w):
        if not torch.compiler.is_compiling():
            return scaled_mm(x, w, scale_x, scale_w).relu()
        # PyTorch 2.11 cannot trace `F.scaled_mm`, which calls this operator.
        scaling = [scale_x], [BY_ROW], [0], [scale_w], [BY_ROW], [0]
        arguments = x.to(E4M3), w.to(E4M3).T, *scaling, None, x.dtype
        return torch.ops.aten._scaled_mm_v2(*arguments).relu()

    compiled, (x, w, scale_x, scale_w) = (
        compiled_without_codegen(layer, target.config(), fullgraph=True),
        inputs_of(target, "row"),
    )
    for rows in 16, 32, 48:
        assert_as_accurate(compiled, layer, [x[:rows], w, scale_x[:rows], scale_w], trains=False)
    assert len(compiled.fused) == 2


@pytest.mark.parametrize("is_fast", [False, True])
def test_the_operator_chooses_the_accumulation(cpu, is_fast):
    def layer(*inputs):
        return scaled_mm(*inputs, use_fast_accum=is_fast).relu()

    config = ef.Config(arch="sm_90", fast_accumulate=not is_fast)
    inputs = [x.to("meta") for x in inputs_of(cpu, "row")]
    (entry,) = ef.explain(layer, *inputs, config=config).matmuls
    assert bool(entry.plan.config.fast_accumulate) == is_fast
