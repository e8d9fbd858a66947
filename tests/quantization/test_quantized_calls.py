"""Low-precision operands in chains, replayed launches, and compiled and exported graphs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.low_precision import operand, operands
from helpers import assert_same_quantized
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils._python_dispatch import TorchDispatchMode

import epifuse as ef
from epifuse.dispatch.args.subclass_operands import (
    unwrapped,
    wrapped,
    wrappings_from_text,
    wrappings_of,
    wrappings_text,
)
from epifuse.tuning.trial_tensors import exact_operands, rotated_operands

BF16, F16, F32, U8, I8 = torch.bfloat16, torch.float16, torch.float32, torch.uint8, torch.int8
E4M3, ROW = torch.float8_e4m3fn, (1, -1)
INT4 = ("int4", 128, BF16)
PAIRS = {
    "int4": (BF16, INT4),
    "gptq": (F16, ("uint4", 64, F16, {"zero": U8, "shuffled": True})),
    "block_fp8": (("e4m3", 128), ("e4m3", (128, 128))),
    "mx": ("mxfp6", ("nvfp4", {"global_scale": 0.5, "swizzle": True})),
    "raw_fp8": (E4M3, E4M3),
    "raw_int8": (I8, I8),
    "sparse": (BF16, ("2:4", BF16)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def biased(x, weight, bias):
    return ef.matmul(x, weight.T, lambda acc, bias: (acc + bias).relu(), bias)


@pytest.mark.parametrize("name", PAIRS)
def test_as_inputs_of_a_compiled_graph(cpu, name):
    graph = compiled(biased)
    for m, k in ((70, 256), (30, 256), (20, 256), (20, 131)):
        a, b = operands(cpu, *PAIRS[name], m, 40, k)
        call = a, b.T, cpu.grid(40)
        torch.testing.assert_close(graph(*call), biased(*call), rtol=0, atol=0)


def test_a_compiled_graph_reads_the_parts_in_place(cpu):
    backend, (a, b) = AotEagerAndRecordGraphs(), operands(cpu, *PAIRS["block_fp8"])
    assert torch.equal(compiled(lambda a, b: ef.matmul(a, b), backend)(a, b), ef.matmul(a, b))
    (graph,) = (module.graph for module in backend.fw_graphs)
    (fused,) = graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)
    assert [node.op for node in fused.args[0] + fused.args[1]] == ["placeholder"] * 4


class Layer(torch.nn.Module):
    def __init__(self, weight, quantizes):
        super().__init__()
        self.register_buffer("weight", weight)
        self.quantizes = quantizes

    def forward(self, x):
        x = ef.quantize(x, "e4m3", 128, scale_rounding="ceil") if self.quantizes else x
        return ef.matmul(x, self.weight.T, torch.relu)


@pytest.mark.parametrize(("kind", "quantizes"), [(INT4, False), (("e4m3", (128, 128)), True)])
def test_a_module_under_inductor(target, kind, quantizes):
    layer = Layer(operand(target, (88, 256), kind), quantizes)
    graph = compiled(layer, "inductor")
    for m in (70, 30):
        x = target.grid(m, 256)
        expected = (x.double() @ layer.weight.double().T).relu().bfloat16()
        assert torch.equal(graph(x), expected)


class Split(Layer):
    def forward(self, x):
        return ef.chain(x, ef.Stage(self.weight.T, to_fp8), ef.Stage(self.weight))[0]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("kind", "quantizes"), [(Layer, False), (Layer, True), (Split, False)])
def test_export(cpu, strict, kind, quantizes):
    layer = kind(operand(cpu, (88, 256), INT4), quantizes)
    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(layer, (cpu.grid(70, 256),), dynamic_shapes=rows, strict=strict)
    x = cpu.grid(9, 256)
    for program in (exported, exported.run_decompositions()):
        assert torch.equal(program.module()(x), layer(x))


def test_an_exported_graph_keeps_the_straight_through_gradient(cpu):
    layer, x = (
        Layer(operand(cpu, (88, 256), INT4), quantizes=True),
        cpu.grid(9, 256).requires_grad_(),
    )
    exported = torch.export.export(layer, (x,)).module()
    assert torch.equal(
        *(torch.autograd.grad(module(x).sum(), x)[0] for module in (exported, layer))
    )


def test_opcheck(cpu):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.epifuse.matmul.default:
                calls.append(args)
            return func(*args, **kwargs or {})

    calls, (a, b), bias = [], operands(cpu, *PAIRS["gptq"], k=131), cpu.grid(200)
    with Operators():
        biased(a, b.T, bias)
    ((matmul_operands, tensors, *rest, _),) = calls
    plain = unwrapped([*matmul_operands, *tensors])
    arguments = plain[:2], plain[2:], *rest, wrappings_text(wrappings_of(matmul_operands))
    outcome = torch.library.opcheck(torch.ops.epifuse.matmul.default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("k", [128, 129, 130, 131])
@pytest.mark.parametrize("kind", ["mxfp6", INT4, ("2:4", "e4m3", ROW)], ids=str)
def test_an_operand_is_rebuilt_from_its_parts(cpu, kind, k):
    a, b = operands(cpu, "mxfp4", kind, 5, 8, k)
    originals = [a, b, a, b.clone()]
    text = wrappings_text(wrappings_of(originals))
    rebuilt = wrapped(unwrapped(originals), wrappings_from_text(text))
    assert rebuilt[2] is rebuilt[0]
    for tensor, original in zip(rebuilt, originals, strict=True):
        assert_same_quantized(tensor, original)


def bounded(acc):
    return acc.clamp(-4, 4).round()


@pytest.mark.parametrize(
    ("kinds", "dtype"),
    [
        ((BF16, INT4, "mxfp4"), BF16),
        ((E4M3, E4M3, F16), F16),
        ((("e4m3", ROW, {"dtype": F32}), E4M3, INT4), BF16),
        ((I8, I8, I8), torch.int32),
    ],
    ids=str,
)
def test_chains(target, kinds, dtype):
    def layers(a, b, w):
        return ef.chain(a, ef.Stage(b, bounded), ef.Stage(w.T), config=target.config())

    # The later calls replay the first call's launches on other tensors.
    for run in (layers, layers, compiled(layers)):
        a, b = operands(target, *kinds[:2], 70, 128, 256)
        w = operand(target, (40, 128), kinds[2])
        expected = bounded(a.double() @ b.double()) @ w.double().T
        torch.testing.assert_close(run(a, b, w), expected.to(dtype), rtol=0, atol=0)


def scaled_int8(target, *shape, dtype=BF16):
    """Return codes of 1 with a scale of 1/64, so that short dot products lie between 0 and 1/2."""
    codes = torch.ones(shape, dtype=I8, device=target.device)
    scale = torch.full((*shape[:-1], 1), 1 / 64, device=target.device)
    return ef.QTensor.from_parts(codes, "int8", ROW, scale=scale).to(dtype)


def assert_all(result, value, dtype):
    torch.testing.assert_close(result, torch.full_like(result, value, dtype=dtype), rtol=0, atol=0)


def test_raw_int8_times_a_scaled_weight_keeps_its_fraction(target):
    a = torch.ones(4, 16, dtype=I8, device=target.device)
    assert_all(target.matmul(a, scaled_int8(target, 16, 16).T), 0.25, BF16)


MIXES_WITH_RAW_INT8 = {
    "a": lambda raw, q: ef.matmul(raw, q.T),
    "b": lambda raw, q: ef.matmul(q, raw.T),
    "second_b": lambda raw, q: ef.matmul(raw, (raw.T, q.T), lambda whole, acc: acc + whole - 16),
    "second_a": lambda raw, q: ef.matmul((raw, q), raw.T, lambda whole, acc: acc + whole - 16),
    "floating_product": lambda raw, q: ef.matmul(
        (raw, raw.to(q.dtype)), (raw.T, q.dequantize().T), lambda whole, acc: acc + whole - 16
    ),
    "first_stage": lambda raw, q: ef.chain(raw, ef.Stage(q.T), ef.Stage(q.T, lambda acc: acc * 4)),
    "grouped": lambda raw, q: ef.grouped_matmul(
        raw, ef.quantize(q.dequantize().expand(2, 16, 16), "int8", scale=1 / 64).mT, raw_ends()
    ),
}


def raw_ends():
    return torch.tensor([7, 16], dtype=torch.int32)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", MIXES_WITH_RAW_INT8)
def test_raw_int8_takes_the_dtype_of_what_it_is_mixed_with(cpu, name, dtype):
    call = MIXES_WITH_RAW_INT8[name]
    for run in (call, compiled(call)):
        result = run(torch.ones(16, 16, dtype=I8), scaled_int8(cpu, 16, 16, dtype=dtype))
        assert_all(result, 0.25, dtype)


@pytest.mark.parametrize(
    ("epilogue", "value", "dtype"),
    [
        (lambda acc: acc / 64, 0.25, F32),
        (lambda acc: acc * torch.full((16,), 1 / 64), 0.25, F32),
        (lambda acc: acc.softmax(-1), 1 / 16, F32),
        (lambda acc: acc**8, 2.0**32, F32),
        (lambda acc: (acc / 64).bfloat16(), 0.25, BF16),
        (lambda acc: (acc / 5).round(), 3, torch.int32),
        (lambda acc: (acc + torch.ones(16, dtype=torch.int32)).relu(), 17, torch.int32),
    ],
)
def test_raw_int8_gives_int32_only_while_the_epilogue_keeps_it_whole(epilogue, value, dtype):
    def calls(a, b, ends):
        grouped = ef.grouped_matmul(a, b.expand(2, 16, 16), ends, epilogue)
        chained = ef.chain(a, ef.Stage(b, torch.sign), ef.Stage(b, epilogue))
        return ef.matmul(a, b, epilogue), grouped, chained

    ones = torch.ones(16, 16, dtype=I8)
    for run in (calls, compiled(calls)):
        for result in run(ones, ones.T, raw_ends()):
            assert_all(result, value, dtype)


def test_a_lone_out_dtype_reaches_the_scaled_results_of_raw_int8():
    ones = torch.ones(16, 16, dtype=I8)
    first, second = ef.matmul(ones, ones, lambda acc: (acc / 64, acc / 32), out_dtype=F16)
    assert_all(first, 0.25, F16)
    assert_all(second, 0.5, F16)


def test_a_scaled_matmul_is_not_rounded_to_feed_raw_int8(cpu):
    raw = torch.ones(16, 16, dtype=I8)
    with pytest.raises(TypeError, match="`a` is bfloat16 and `b` is int8, which do not pair"):
        ef.chain(raw, ef.Stage(scaled_int8(cpu, 16, 16).T), ef.Stage(raw))


def test_replay_tells_shared_scales_from_equal_ones(cpu):
    x, (one, other) = cpu.grid(8, 32), (operand(cpu, (32, 32), ("int8", ROW)) for _ in range(2))
    tied = ef.QTensor.from_parts(other.codes, "int8", ROW, scale=one.scale)
    for second in (tied, other):
        actual = ef.chain(x, ef.Stage(one.T, bounded), ef.Stage(second.T), out_dtype=F32)
        assert torch.equal(actual, bounded(x.float() @ one.float().T) @ second.float().T)


def to_fp8(acc):
    return ef.quantize(bounded(acc), "e4m3", 128, scale_rounding="ceil"), acc.amax(-1)


def through_fp8(x, w1, w2, w3, config=None):
    stages = ef.Stage(w1.T, to_fp8), ef.Stage(w2.T, lambda acc: (bounded(acc), acc.amin(-1)))
    return ef.chain(x, *stages, ef.Stage(w3.T), config=config)


def test_a_quantized_result_feeds_the_next_stage(target):
    w1, w3 = target.grid(256, 40), target.grid(24, 128)
    w2 = operand(target, (128, 256), ("e4m3", (128, 128)))
    graph = compiled(through_fp8)
    for run, m in ((through_fp8, 70), (through_fp8, 70), (graph, 70), (graph, 66)):
        x = target.grid(m, 40)
        first = x.float() @ w1.float().T
        second = bounded(first) @ w2.float().T
        expected = (bounded(second) @ w3.float().T).bfloat16(), first.amax(-1), second.amin(-1)
        torch.testing.assert_close(run(x, w1, w2, w3, target.config()), expected, rtol=0, atol=0)


def test_explain_shows_every_stage_of_a_split_chain(cpu):
    x, w1, w2 = cpu.grid(70, 40), cpu.grid(256, 40), operand(cpu, (24, 256), INT4)
    tiles = partial(ef.quantize, format="e4m3", block=(32, 32))
    plan = ef.explain(ef.chain, x, ef.Stage(w1.T, tiles), ef.Stage(w2.T, F.silu))
    steps = ["torch.matmul", "epilogue"]
    assert [kernel.name for kernel in plan.kernels] == [*steps, "ef.quantize", *steps]
    assert plan.workspace_bytes == 70 * 256 + 3 * 8 * 4


@pytest.mark.parametrize("kinds", [*PAIRS.values(), (BF16, ("nf4", 64))], ids=str)
def test_the_operands_that_tune_tries(cpu, kinds):
    originals = operands(cpu, *kinds, 64, 64, 515)
    before = [tensor.double() for tensor in originals]
    a, b = probes = exact_operands(originals)
    exact = a.double() @ b.double()
    assert torch.equal((a.float() @ b.float()).double(), exact)
    assert exact.std() > 0.05
    for probe, original, values in zip(probes, originals, before, strict=True):
        assert torch.equal(original.double(), values)
        assert torch.equal(probe.double().bfloat16().double(), probe.double())

    turns = [unwrapped(turn[1:]) for turn in rotated_operands(originals, 1000, 8, 1500)]
    assert len({part.data_ptr() for turn in turns for part in turn}) == 3 * len(turns[0])
    for part, original in zip(turns[2], turns[0], strict=True):
        assert part.stride() == original.stride()
        assert torch.equal(part.double(), original.double())


@pytest.mark.parametrize("name", ["int4", "block_fp8"])
def test_tuning(hopper, name):
    a, b = operands(hopper, *PAIRS[name], 16, 256, 512)
    assert "ef.tune chose this config." in ef.tune(ef.matmul, a, b, out_dtype=F32).notes
    assert torch.equal(ef.matmul(a, b, out_dtype=F32).double(), a.double() @ b.double())
