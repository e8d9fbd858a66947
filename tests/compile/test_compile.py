"""`torch.compile` and `torch.export` see one operator, and follow what a closure captures."""

import functools
import json
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from helpers import as_tuple
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import epifuse as ef


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def assert_same(compiled, function, *args):
    for actual, expected in zip(as_tuple(compiled(*args)), as_tuple(function(*args)), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def scaled(acc, bias, scale):
    return (acc + bias) * scale


def in_place(acc, bias):
    acc += bias
    return acc.relu_()


STYLES = {
    "plain": lambda a, b, bias: ef.matmul(a, b),
    "identity": lambda a, b, bias: ef.matmul(a, b, lambda acc: acc),
    "argument": lambda a, b, bias: ef.matmul(a, b, lambda acc, x: F.gelu(acc + x * x), bias),
    "closure": lambda a, b, bias: ef.matmul(a, b, lambda acc: F.silu(acc + bias * bias)),
    "partial": lambda a, b, bias: ef.matmul(a, b, functools.partial(scaled, scale=0.5), bias),
    "in_place": lambda a, b, bias: ef.matmul(a, b, in_place, bias),
    "shape": lambda a, b, bias: ef.matmul(
        a, b, lambda acc: acc / acc.shape[0] + bias.view(1, acc.shape[1])
    ),
    "dtypes": lambda a, b, bias: ef.matmul(
        a, b, lambda acc: (acc.float(), acc, acc > 0, acc.half())
    ),
    "dtype_is_known": lambda a, b, bias: bias.to(ef.matmul(a, b, lambda acc: acc.float()).dtype),
    "out_dtype": lambda a, b, bias: ef.matmul(a, b, torch.relu, out_dtype=torch.float32),
    "indices": lambda a, b, bias: ef.matmul(a, b, torch.max, -1, out_dtype=torch.float16),
    "offset": lambda a, b, bias: ef.matmul(a, b, torch.tril, b.shape[1] - a.shape[0]),
    "config": lambda a, b, bias: ef.matmul(a, b, config=ef.Config(tile=(64, 64), stages=3)),
    "aliased": lambda a, b, bias: ef.matmul(a, a.T, torch.add, a[:, :1]),
    "two_weights": lambda a, b, bias: ef.matmul(a, b.chunk(2, 1), lambda g, u: F.silu(g) * u),
    "heads": lambda a, b, bias: ef.matmul(
        a, b, lambda acc: acc.view(acc.shape[0], -1, 8).softmax(-1).transpose(0, 1)
    ),
    "reductions": lambda a, b, bias: ef.matmul(
        a, b, lambda acc: (acc.mean(0), *acc.topk(2), acc.sum() * 2)
    ),
    "reduced_dtype_is_known": lambda a, b, bias: bias.to(ef.matmul(a, b, torch.sum).dtype),
    "mask": lambda a, b, bias: ef.matmul(
        a, b, lambda acc: acc * torch.arange(acc.shape[0], device=acc.device)[:, None]
    ),
    "bits": lambda a, b, bias: ef.matmul(
        a, b, lambda acc: (ef.pack_bits(acc > 0), ef.cast(acc, torch.half, "toward_zero"))
    ),
    "twice": lambda a, b, bias: ef.matmul(ef.matmul(a, b, torch.add, bias), b.T),
    "square": lambda a, b, bias: ef.matmul(a.T @ a, a.T @ a),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_styles_of_closure(cpu, style, dynamic):
    compiled = torch.compile(STYLES[style], fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for m in (70, 30):
        assert_same(compiled, STYLES[style], *cpu.operands(m), cpu.normal(88))


# A changing float makes Inductor build a C++ kernel, and its one-off setup for C++ takes a minute.
@torch._inductor.config.patch({"cpp_cache_precompile_headers": False, "compile_threads": 1})
def test_inductor_with_changing_sizes_tensors_and_scalars(target):
    config = target.config()

    def layer(a, b, bias, alpha):
        return ef.matmul(a, b, lambda acc: F.gelu(acc * alpha + bias) * (1 - alpha), config=config)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for m, alpha in [(70, 0.5), (30, 0.25), (50, 2.0), (90, 3.0), (20, 0.125)]:
        assert_same(compiled, layer, *target.operands(m), target.normal(88), alpha)
    assert counter.frame_count <= 3


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changing_float_serves_several_epilogues_and_the_code_after_them(cpu, dynamic):
    def layer(a, b, alpha):
        hidden = ef.matmul(a, b, lambda acc: acc * alpha)
        return ef.matmul(hidden, b.T, torch.add, alpha).float() * alpha

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter, dynamic=dynamic)
    for alpha in (0.5, 0.25, 2.0, 3.0):
        assert_same(compiled, layer, *cpu.operands(), alpha)
    assert counter.frame_count == (1 if dynamic else 2)


@pytest.mark.parametrize("style", ["shape", "heads", "reductions", "mask", "bits"])
def test_one_graph_serves_every_m(cpu, style):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(STYLES[style], fullgraph=True, backend=counter, dynamic=True)
    for m in (70, 30, 12, 9):
        assert_same(compiled, STYLES[style], *cpu.operands(m), cpu.normal(88))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_of_positions_is_never_built(cpu, dynamic):
    def causal(acc):
        rows, cols = (torch.arange(size, device=acc.device) for size in acc.shape)
        return acc.masked_fill(cols > rows[:, None], 0.0)

    def layer(a, b):
        return ef.matmul(a, b, causal)

    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=dynamic)
    assert_same(compiled, layer, *cpu.operands())
    (graph,) = (module.graph for module in backend.fw_graphs)
    (fused,) = graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)
    assert fused.args[1] == []
    assert "arange" not in str(graph)


def test_one_graph_serves_every_n_if_the_columns_are_alike(cpu):
    def layer(a, b, bias):
        return ef.matmul(a, b, lambda acc: (acc * acc.shape[-1] ** -0.5 + bias).softmax(-1))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter, dynamic=True)
    for n in (88, 30, 12):
        assert_same(compiled, layer, *cpu.operands(n=n), cpu.normal(n))
    assert counter.frame_count == 1


def test_two_dropouts_in_a_graph_have_different_masks(cpu):
    def layer(a, b):
        return [ef.matmul(a, b, lambda acc: F.dropout(acc + 100, 0.5)) != 0 for _ in range(2)]

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    first, second = compiled(*cpu.operands())
    assert 0.45 < (first == second).float().mean() < 0.55


def test_a_tracer_of_real_tensors_sees_the_operator(cpu):
    a, b = cpu.operands()
    graph = make_fx(lambda a: ef.matmul(a, b, torch.tanh))(a).graph
    assert graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)


def test_a_scalar_that_must_be_constant_is_guarded(cpu):
    def layer(a, b, power):
        return ef.matmul(a, b, lambda acc: acc**power)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for power in (2.0, 3.0, 4.0, 2.0):
        assert_same(compiled, layer, *cpu.operands(), power)


def test_out(cpu):
    def update(a, b, residual):
        return ef.matmul(a, b, torch.add, residual, out=residual)

    a, b = cpu.operands()
    residual = cpu.grid(70, 88)
    expected = update(a, b, residual.clone())
    torch.compile(update, fullgraph=True, backend="aot_eager")(a, b, residual)
    assert torch.equal(residual, expected)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = (
            torch.nn.Linear(40, 88, dtype=torch.bfloat16),
            torch.nn.GELU(),
        )

    def forward(self, x):
        return ef.matmul(
            x, self.linear.weight.T, lambda acc: self.activation(acc + self.linear.bias)
        )


def test_a_module_compiles_and_exports_to_one_operator(cpu):
    layer, x = Layer().requires_grad_(False), cpu.grid(70, 40)
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager"), layer, x)
    exported = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert (
        len(exported.graph.find_nodes(op="call_function", target=torch.ops.epifuse.chain.default))
        == 1
    )
    assert_same(exported.module(), layer, cpu.grid(33, 40))


def test_errors_are_as_clear_as_eager_ones(cpu):
    def layer(a, b):
        return ef.matmul(a, b, lambda acc: acc.cumsum(-1))

    with pytest.raises(RuntimeError, match=r"(?s)Cannot fuse `cumsum`.*acc.cumsum\(-1\)"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(*cpu.operands())


def test_an_epilogue_that_dynamo_cannot_trace_runs_eagerly(cpu):
    def epilogue(acc):
        torch._dynamo.graph_break()
        return acc * 2

    def layer(a, b):
        return ef.matmul(a + 1, b, epilogue)

    assert_same(torch.compile(layer, backend="aot_eager"), layer, *cpu.operands())


def test_the_operators_keep_the_names_that_exported_graphs_store():
    stored = json.loads((Path(__file__).parents[1] / "data/version-1-operators.json").read_text())
    for name, argument_names in stored.items():
        arguments = getattr(torch.ops.epifuse, name).default._schema.arguments
        assert [argument.name for argument in arguments[: len(argument_names)]] == argument_names
        assert all(argument.has_default_value() for argument in arguments[len(argument_names) :])


def test_a_graph_that_the_first_release_exported_still_trains(cpu):
    """The stored file holds the operator's arguments in such a graph, apart from the tensors."""
    stored = json.loads(
        (Path(__file__).parents[1] / "data/version-1-exported-chain.json").read_text()
    )
    shapes = (8, 16), (24, 16), (24,)
    x, weight, bias = (cpu.grid(*shape, dtype=torch.float32) for shape in shapes)
    leaves = weight.requires_grad_(), bias.requires_grad_()
    y, columns = torch.ops.epifuse.chain([x, weight.T, bias], *stored)
    expected = F.gelu(x @ weight.T + bias) * 0.5
    torch.testing.assert_close((y, columns), (expected, (x @ weight.T).argmax(-1)))
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), leaves) for z in (y, expected)))
