"""The backend extends epifuse's own plain calls, and makes them of layers with QTensor weights."""

import functools

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import epifuse as ef
from epifuse.backend.entry import compile_graph

D, H = 128, 256
FORMATS = {
    "int4": lambda w: ef.quantize(w, "int4", block=64),
    "e4m3": lambda w: ef.quantize(w, "e4m3", block=(1, -1)),
    "nvfp4": lambda w: ef.quantize(w, "nvfp4"),
    "blocked": ef.block_k,
    "plain": lambda w: w,
}


def dense(tensor):
    return tensor.dequantize() if isinstance(tensor, ef.QTensor) else tensor


def explicit_linear(x, weight, bias=None):
    return ef.matmul(x, weight.T, *(() if bias is None else (torch.add, bias)))


def mlp_of(target, kind, linear):
    """Return a gated MLP that uses `linear`, and the same in any dtype with dense weights."""
    weights = [target.normal(*shape) / 12 for shape in ((H, D), (H, D), (D, H))]
    stored = [*map(FORMATS[kind], weights)]
    values = weights if kind == "blocked" else [*map(dense, stored)]

    def mlp(x, bias, linear=linear, weights=stored):
        gate, up, down = weights
        return x + linear(F.silu(linear(x, gate)) * linear(x, up), down, bias)

    return mlp, lambda x, bias: mlp(x, bias, F.linear, [w.to(x.dtype) for w in values])


@pytest.mark.parametrize("kind", FORMATS)
def test_plain_calls_take_swiglu_and_a_residual(target, kind):
    mlp, expected = mlp_of(target, kind, explicit_linear)
    compiled = compiled_without_codegen(mlp, target.config(), fullgraph=True)
    for rows in (1, 1), (2, 5), (3, 4):
        assert_as_accurate(compiled, expected, [target.normal(*rows, D), target.normal(D)], False)
    assert len(compiled.fused) == 4
    assert all("aten.mul.Tensor" in names for names in compiled.fused[::2])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "linear",
    [F.linear, lambda x, weight, bias=0: x @ weight.T + bias],
    ids=["linear", "matmul"],
)
def test_inductor_never_dequantizes_a_linear_layers_weight(target, linear, mode):
    mlp, expected = mlp_of(target, "int4", linear)
    torch.compiler.reset()
    compiled = torch.compile(mlp, backend=compile_graph, options={"config": target.config()})
    inputs = [target.normal(4, D), target.normal(D)]
    with mode():
        _, (code,) = run_and_get_code(assert_as_accurate, compiled, expected, inputs, trains=False)
    assert code.count("= epifuse_call") == 2
    assert "async_compile.triton" not in code
    assert "async_compile.cpp" not in code


@pytest.mark.parametrize("linear", [F.linear, explicit_linear], ids=["linear", "explicit"])
def test_gradients_pass_through_frozen_weights(target, linear):
    mlp, expected = mlp_of(target, "int4", linear)
    compiled = compiled_without_codegen(mlp, target.config(), fullgraph=True)
    assert_as_accurate(compiled, expected, [target.normal(2, 9, D), target.normal(D)])
    assert "aten.silu.default" in compiled.fused[0]


@pytest.mark.parametrize("rows", [(9,), (1, 9), (2, 5), (1, 1)])
def test_a_lora_tail_joins_its_quantized_layer_in_both_passes(target, rows):
    weight = ef.quantize(target.normal(H, D) / 11, "nf4", 64)

    def layer(x, a, b, weight=weight):
        return F.silu(F.linear(x, weight) + F.linear(F.linear(x, a), b) * 2)

    def expected(x, a, b):
        return layer(x, a, b, weight.dequantize().to(x.dtype))

    compiled = compiled_without_codegen(layer, target.config(), fullgraph=True)
    inputs = [target.normal(*rows, D), target.normal(8, D) / 11, target.normal(H, 8) / 8]
    # On a GPU, Inductor decides by timing whether to pad the tail, which would part the two.
    with torch._inductor.config.patch(shape_padding=False):
        assert_as_accurate(compiled, expected, inputs)
    for graph in compiled.graphs:
        calls = graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)
        (operands,) = (call.args[0] for call in calls if "nf4" in call.args[-1])
        assert len(operands) == 4 or rows == (1, 1)  # Inductor multiplies a single row itself


def test_a_checkpoint_may_wrap_compiled_quantized_layers(target):
    mlp, expected = mlp_of(target, "int4", F.linear)
    compiled = compiled_without_codegen(mlp, target.config())
    wrapped = functools.partial(checkpoint, compiled, use_reentrant=False)
    assert_as_accurate(wrapped, expected, [target.normal(9, D), target.normal(D)])
    assert "aten.silu.default" in compiled.fused[0]


def test_quantized_layers_keep_a_forward_derivative(target):
    def tangent_of(function):
        def tangent(x, bias):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x), bias)).tangent

        return tangent

    tangent, expected = map(tangent_of, mlp_of(target, "int4", F.linear))
    compiled = compiled_without_codegen(tangent, target.config())
    assert_as_accurate(compiled, expected, [target.normal(9, D), target.normal(D)], trains=False)


def test_projections_of_quantized_rows_share_a_kernel_with_rope(target):
    weights = [FORMATS["e4m3"](target.normal(D, D) / 11) for _ in range(2)]
    rows = FORMATS["e4m3"](target.normal(6, D))

    def rotated(projections, cos, sin):
        heads = (y.view(6, 2, 2, 32) for y in projections)
        return [y * cos + torch.stack([-y[:, :, 1], y[:, :, 0]], 2) * sin for y in heads]

    def layer(*tables):
        return rotated([ef.matmul(rows, w.T) for w in weights], *tables)

    def expected(cos, sin):
        x, *values = (each.dequantize(torch.float32).double() for each in (rows, *weights))
        return rotated([(x @ w.T).to(cos.dtype) for w in values], cos, sin)

    compiled = compiled_without_codegen(layer, target.config(), fullgraph=True)
    tables = [target.normal(6, 1, 1, 32) for _ in range(2)]
    assert_as_accurate(compiled, expected, tables, trains=False)
    (names,) = compiled.fused
    assert "aten.cat.default" in names


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, v: acc.relu() + v,
        lambda acc, v: acc * v,
        lambda acc, v: acc + v[:, None],
        lambda acc, v: acc + v.flip(0),
        lambda acc, v: acc + acc,
        lambda acc, v: acc.T,
        lambda acc, v: acc.view(D, 2, -1).transpose(1, 2).flatten(1),
    ],
    ids=["relu", "scale", "row_bias", "flipped_bias", "twice", "transposed", "shuffled"],
)
def test_a_call_with_any_other_epilogue_is_kept(target, epilogue):
    def layer(x, w, v):
        return ef.matmul(x, w, epilogue, v) * 2

    compiled = compiled_without_codegen(layer, target.config(), fullgraph=True)
    inputs = target.grid(D, D), target.grid(D, D), target.grid(D)
    assert torch.equal(compiled(*inputs), layer(*inputs))
    assert not compiled.fused


def test_a_call_keeps_its_own_config():
    def layer(x, w):
        return ef.matmul(x, w, config=ef.Config(tile=(64, 64))).relu()

    x = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    (entry,) = ef.explain(layer, x, x.clone(), config=ef.Config(arch="sm_90")).matmuls
    assert (entry.fused, entry.plan.config.tile) == (("relu",), (64, 64))


def test_explain_says_that_a_call_with_nothing_to_take_in_is_still_fused():
    x = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    (entry,) = ef.explain(explicit_linear, x, x.clone(), config=ef.Config(arch="sm_90")).matmuls
    assert "already runs in a kernel of epifuse's" in entry.reason


def test_a_weight_whose_blocks_run_the_other_way_is_dequantized(target):
    weight = FORMATS["nvfp4"](target.normal(D, D) / 11)
    compiled = compiled_without_codegen(lambda x: (x @ weight).relu(), target.config())
    inputs, values = [target.normal(4, D)], weight.dequantize()
    assert_as_accurate(compiled, lambda x: (x @ values.to(x.dtype)).relu(), inputs, trains=False)
