"""K-blocked weights: the layout, the tensor subclass, saved files, and matmuls."""

import copy
import io
import pickletools
import zipfile

import pytest
import torch
import torch.nn.functional as F
from helpers import as_tuple, assert_rounded, in_float64
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.fx.experimental.proxy_tensor import make_fx

import epifuse as ef
from epifuse.dispatch.args.subclass_operands import blocked_layout
from epifuse.plan.problem.layout import Layout


def swiglu(gate, up):
    return F.silu(gate) * up


def check(target, a, weights, epilogue=None, *args, **options):
    blocked = tuple(ef.block_k(weight).mT for weight in as_tuple(weights))
    expected = in_float64(a, tuple(weight.mT for weight in as_tuple(weights)), epilogue, *args)
    assert_rounded(target.matmul(a, blocked, epilogue, *args, **options), expected)


@pytest.mark.parametrize(("dtype", "width"), [(torch.half, 64), (torch.float32, 32)])
def test_where_each_element_lies(dtype, width):
    weight = torch.randn(2, 100, 5).to(dtype).mT
    blocked = ef.block_k(weight)
    n, k = torch.arange(5)[:, None], torch.arange(100)
    expected = torch.zeros(2, 128 * 5, dtype=dtype)
    expected[:, (k // width * 5 + n) * width + k % width] = weight
    assert torch.equal(blocked.blocks.view(2, -1), expected)
    assert (blocked.shape, blocked.dtype) == (weight.shape, dtype)
    assert torch.equal(blocked.unblocked(), weight)
    assert torch.equal(blocked.mT.unblocked(), weight.mT)
    assert blocked_layout(blocked.mT) == Layout(
        dtype, (2, 100, 5), (640, 1, width), block_stride=5 * width
    )


def test_both_conversions_copy(cpu):
    weight = cpu.grid(8, 64)
    blocked, before = ef.block_k(weight), weight.clone()
    weight.fill_(9)
    blocked.unblocked().fill_(9)
    assert torch.equal(blocked.unblocked(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(70, 88, 40), (1, 520, 1000), (300, 77, 129), (5, 1, 1), (5, 8, 0), (0, 8, 64), (5, 0, 64)],
)
def test_matmuls(target, m, n, k, dtype):
    check(target, target.grid(m, k, dtype=dtype), target.grid(n, k, dtype=dtype))


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), ()), ((), (3,)), ((3,), (3,)), ((2, 1), (3,)), ((2, 3), (2, 1))]
)
def test_batches(target, a_batch, b_batch):
    a, weight = target.grid(*a_batch, 20, 136), target.grid(*b_batch, 88, 136)
    check(target, a, weight, torch.add, target.grid(88))


def test_several_weights_and_a_mix_with_plain_ones(target):
    a, gate, up = target.grid(70, 136), target.grid(88, 136), target.grid(88, 136)
    check(target, a, (gate, up), swiglu)
    check(target, (a, target.grid(70, 8)), (gate, target.grid(88, 8)), torch.add)
    mixed = target.matmul(a, (gate.T, ef.block_k(up).T), swiglu)
    assert_rounded(mixed, in_float64(a, (gate.T, up.T), swiglu))


def test_one_matrix_of_a_batch(target):
    a, weights = target.grid(20, 136), target.grid(2, 3, 88, 136)
    actual = target.matmul(a, ef.block_k(weights)[:, 1].mT)
    assert_rounded(actual, in_float64(a, weights[:, 1].mT))


def test_out_may_not_overlap_the_blocks(target):
    a, blocked = target.grid(8, 128), ef.block_k(target.grid(64, 128))
    check(target, a, blocked.unblocked(), out=target.grid(8, 64))
    with pytest.raises(ValueError, match="overlaps b"):
        target.matmul(a, blocked.T, out=blocked.blocks[-1, -8:])


@pytest.mark.parametrize("route", ["library", "reference"])
def test_explain_notes_the_copy(route):
    a, weight = (torch.empty(n, 100, dtype=torch.half, device="meta") for n in (70, 88))
    config = ef.Config(route=route, arch="sm_90")
    plan = ef.explain(ef.matmul, a, ef.block_k(weight).T, config=config)
    assert any("unblocks a copy" in note for note in plan.notes)
    assert not ef.explain(ef.matmul, a, weight.T, config=config).notes


class Layer(torch.nn.Module):
    def __init__(self, weight, config=None):
        super().__init__()
        self.register_buffer("weight", ef.block_k(weight))
        self.config = config

    def forward(self, x):
        return ef.matmul(x, self.weight.T, torch.relu, config=self.config)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_is_moved_converted_and_copied(target, mode):
    weight, x = target.grid(88, 100), target.grid(70, 100)
    layer = Layer(weight.cpu().float(), target.config())
    with mode():
        assert torch.equal(layer.weight.T.unblocked(), weight.cpu().float().T)
        twin = copy.deepcopy(layer.to(target.device, torch.bfloat16))
        layer.weight.copy_(0)
        assert_rounded(twin(x), in_float64(x, weight.T, torch.relu))
        assert not layer(x).any()


def test_a_blocked_weight_can_be_a_frozen_parameter(cpu):
    weight, x = cpu.grid(88, 100), cpu.grid(70, 100, dtype=torch.half)
    holder = torch.nn.ParameterList([ef.block_k(weight)]).half()
    with pytest.raises(NotImplementedError, match="`b` requires grad"):
        ef.matmul(x, holder[0].T)
    holder.requires_grad_(False)
    assert_rounded(ef.matmul(x, holder[0].T), in_float64(x, weight.T))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_round_trip(target, assign):
    weight, file = target.grid(88, 100), io.BytesIO()
    torch.save(Layer(weight).state_dict(), file)
    file.seek(0)
    state = torch.load(file, map_location="cpu", weights_only=True)
    layer = Layer(weight.to("meta")).to_empty(device="cpu")
    layer.load_state_dict(state, assign=assign)
    assert torch.equal(layer.weight.unblocked(), weight.cpu())


def test_plain_and_blocked_checkpoints_load_into_each_other(cpu):
    linear, layer = torch.nn.Linear(100, 88, bias=False), Layer(cpu.grid(88, 100))
    layer.load_state_dict(linear.state_dict())
    expected = linear.weight.detach().bfloat16()
    assert torch.equal(layer.weight.unblocked(), expected)
    linear.load_state_dict(layer.state_dict())
    assert torch.equal(linear.weight, expected.float())


def test_the_stored_format_is_pinned():
    weight = torch.arange(66.0).view(2, 33)
    blocks = torch.zeros(2, 2, 32)
    blocks[0], blocks[1, :, 0] = weight[:, :32], weight[:, 32]

    class AsSaved:
        def __reduce__(self):
            return ef.KBlocked, (blocks, 33, True)

    def saved(item):
        torch.save(item, file := io.BytesIO())
        return io.BytesIO(file.getvalue())

    pinned, actual = (zipfile.ZipFile(saved(item)) for item in (AsSaved(), ef.block_k(weight).T))
    for name in ("archive/data.pkl", "archive/data/0"):
        assert actual.read(name) == pinned.read(name)
    names = [word for _, word, _ in pickletools.genops(actual.read("archive/data.pkl"))]
    assert [name for name in names if "epifuse" in str(name)] == ["epifuse KBlocked"]
    assert torch.equal(torch.load(saved(AsSaved()), weights_only=True).unblocked(), weight.T)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w + 1,
        lambda w: w.sum(),
        lambda w: w[0, 0],
        lambda w: w[:, :4],
        lambda w: w.reshape(-1),
        lambda w: w.transpose(0, 1),
        lambda w: w.mul_(2),
        lambda w: setattr(w, "data", w.clone()),
        lambda w: F.linear(torch.ones(1, 40), w[0]),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_operations_name_the_way_back(use, mode):
    with mode(), pytest.raises(NotImplementedError, match=r"unblocked\(\)"):
        use(ef.block_k(torch.ones(2, 8, 40)))


def test_blocks_that_a_kernel_would_misread_are_refused(cpu):
    a, blocks = cpu.grid(5, 128), cpu.grid(2, 8, 64)
    ef.matmul(a, ef.KBlocked(blocks, 128).T)
    shifted = cpu.grid(blocks.numel() + 1)[1:].view_as(blocks)
    for bad in (blocks[:1], blocks[:, ::2], shifted):
        with pytest.raises(ValueError, match=r"again with ef\.block_k"):
            ef.matmul(a, ef.KBlocked(bad, 128).T)


@pytest.mark.parametrize(("shape", "k"), [((2, 8, 64), 1000), ((2, 8, 64), 64), ((8, 128), 128)])
def test_blocks_of_another_weight_are_refused_at_once(cpu, shape, k):
    with pytest.raises(ValueError, match=f"for k={k} in torch.bfloat16 it must be"):
        ef.KBlocked(cpu.grid(*shape), k)


def test_a_plain_parameter_cannot_take_the_blocks(target):
    a, weight = target.grid(5, 64), torch.nn.Parameter(target.grid(8, 64), requires_grad=False)
    target.check(a, weight.T)
    weight.data = ef.block_k(weight)
    with pytest.raises(ValueError, match="has no memory"):
        target.matmul(a, weight.T)


STYLES = {
    "transposed_inside": lambda a, w, bias: ef.matmul(a, w.T, torch.add, bias),
    "closure": lambda a, w, bias: ef.matmul(a, w.mT, lambda acc: F.gelu(acc + bias)),
    "two": lambda a, w, bias: ef.matmul(a, (w.t(), w.unblocked().T), swiglu),
    "blocked_inside": lambda a, w, bias: ef.matmul(a, ef.block_k(a).T),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_compiled(cpu, style, dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(STYLES[style], fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for m, n, k in ((70, 88, 100), (30, 88, 100), (30, 24, 200), (30, 24, 199)):
        call = cpu.grid(m, k), ef.block_k(cpu.grid(n, k)), cpu.grid(n)
        assert torch.equal(compiled(*call), STYLES[style](*call))


def test_a_compiled_graph_reads_the_blocks_in_place(cpu):
    torch._dynamo.reset()
    backend, a, b = AotEagerAndRecordGraphs(), cpu.grid(70, 100), ef.block_k(cpu.grid(3, 8, 100)).mT
    compiled = torch.compile(lambda a, b: ef.matmul(a, b), fullgraph=True, backend=backend)
    assert torch.equal(compiled(a, b), ef.matmul(a, b))
    (graph,) = (module.graph for module in backend.fw_graphs)
    (fused,) = graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)
    assert [operand.op for operand in fused.args[0]] == ["placeholder"] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_under_inductor(target, mode):
    torch._dynamo.reset()
    layer, x = Layer(target.grid(88, 100), target.config()), target.grid(70, 100)
    with mode():
        assert torch.equal(torch.compile(layer, fullgraph=True)(x), layer(x))


def test_export_and_a_tracer_of_real_tensors(cpu):
    layer, x, other = Layer(cpu.grid(88, 100)), cpu.grid(70, 100), ef.block_k(cpu.grid(88, 100))
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    graph = make_fx(lambda w: ef.matmul(x, w.T))(layer.weight)
    assert torch.equal(graph(other), ef.matmul(x, other.T))
