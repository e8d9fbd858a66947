"""`ef.moe.sort` and `ef.moe.combine`."""

import pytest
import torch
from helpers import in_cuda_graph
from indexed_rows import assert_exact, on_each_device, selection

from epifuse import moe
from epifuse.arch import Gpu
from epifuse.codegen.standalone.moe_sort import generate_sort


def sorted_in_python(experts, count):
    flat, choices = experts.flatten().tolist(), experts.shape[1]
    by_expert = [[] for _ in range(count)]
    for position, expert in enumerate(flat):
        if 0 <= expert < count:
            by_expert[expert].append(position)
    order, offsets, slots = [], [], [-1] * len(flat)
    for positions in by_expert:
        order += positions
        offsets.append(len(order))
    for row, position in enumerate(order):
        slots[position] = row
    order += [-1] * (len(flat) - len(order))
    return offsets, [position // choices for position in order], slots, order


def assert_sorted(routing, experts, count):
    assert routing.slots.shape == experts.shape
    assert {(tensor.dtype, tensor.device) for tensor in routing} == {(torch.int32, experts.device)}
    for actual, expected in zip(routing, sorted_in_python(experts, count), strict=True):
        assert torch.equal(actual.flatten().cpu(), torch.tensor(expected, dtype=torch.int32))


@pytest.mark.parametrize("count", [1, 8, 128, 511, 1024])
@pytest.mark.parametrize(
    ("tokens", "choices"), [(0, 2), (1, 1), (16, 8), (171, 3), (512, 4), (683, 3), (25001, 7)]
)
@on_each_device
def test_sorting(on, tokens, choices, count):
    experts = torch.randint(-1, count + 1, (tokens, choices), device=on.device)
    assert_sorted(moe.sort(experts, count), experts, count)


@pytest.mark.parametrize("tokens", [40, 9000])
@pytest.mark.parametrize("expert", [-1, 0, 31])
@on_each_device
def test_every_token_makes_one_choice(on, tokens, expert):
    experts = torch.tensor(expert, device=on.device).expand(tokens, 4)
    assert_sorted(moe.sort(experts, 32), experts, 32)


@pytest.mark.parametrize("tokens", [40, 9000])
@on_each_device
def test_sorting_a_strided_int32_view(on, tokens):
    experts = torch.randint(-1, 32, (9, tokens), dtype=torch.int32, device=on.device).T[:, 1::2]
    assert_sorted(moe.sort(experts, 32), experts, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [16, 8192])
def test_a_graph_sorts_new_choices(tokens, dtype):
    experts = torch.randint(-1, 129, (tokens, 8), device="cuda", dtype=dtype)
    graph, routing = in_cuda_graph(lambda: moe.sort(experts, 128))
    for _ in range(3):
        experts.copy_(torch.randint(-1, 129, (tokens, 8), device="cuda", dtype=dtype))
        graph.replay()
        assert_sorted(routing, experts, 128)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("places", [False, True])
def test_kernels_build_without_spills(arch, places):
    from builds import assert_clean

    assert_clean(generate_sort(places, torch.int64, 1280, Gpu.named(arch)))


def combination(on, tokens=21, rows=30):
    y, weights = on.grid(rows, 24), on.grid(tokens, 3, dtype=torch.float32)
    slots = torch.randint(-1, rows, (tokens, 3), dtype=torch.int32, device=on.device)
    slots[0] = torch.tensor([-1, 0, rows - 1])
    return y.requires_grad_(), slots, weights.requires_grad_()


def check_combination(on, combine, y, slots, weights):
    """Check `combine` and its gradients. Slots repeat, and some rows are in no slot."""
    leaves = [tensor for tensor in (y, weights) if tensor is not None and tensor.requires_grad]
    actual, expected = combine(y, slots, weights), selection(slots, len(y), weights) @ y.double()
    assert_exact(actual, expected, y.dtype)
    cotangent = on.grid(*actual.shape)
    gradients = (
        torch.autograd.grad(result, leaves, cotangent.to(result)) for result in (actual, expected)
    )
    for got, want in zip(*gradients, strict=True):
        assert_exact(got, want, want.dtype)


@pytest.mark.parametrize("case", ["both", "unweighted", "frozen weights", "frozen rows"])
@on_each_device
def test_combining(on, case):
    y, slots, weights = combination(on)
    y.requires_grad_(case != "frozen rows")
    weights.requires_grad_(case != "frozen weights")
    check_combination(on, moe.combine, y, slots, None if case == "unweighted" else weights)


@on_each_device
def test_compiling_for_any_number_of_tokens(on):
    def step(y, slots, weights):
        return moe.combine(y, slots, weights)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    sort = torch.compile(moe.sort, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 21), ("fail_on_recompile", 50)):
        with torch.compiler.set_stance(stance):
            check_combination(on, compiled, *combination(on, tokens, tokens + 9))
            experts = torch.randint(-1, 6, (tokens, 3), device=on.device)
            assert_sorted(sort(experts, 6), experts, 6)


@pytest.mark.parametrize("choices", [[[0, -1], [4, 3]], [[-1, 4], [4, -1]]])
@on_each_device
def test_dropped_choices_trip_no_assertion(on, choices):
    routing = moe.sort(torch.tensor(choices, device=on.device), 4)
    y, _, weights = combination(on, tokens=2, rows=4)
    check_combination(on, moe.combine, y, routing.slots, weights[:, :2])


def test_an_exported_sum_keeps_its_gradients(cpu):
    class Sum(torch.nn.Module):
        def forward(self, y, slots, weights):
            return moe.combine(y, slots, weights)

    exported = torch.export.export(Sum(), combination(cpu)).module()
    check_combination(cpu, exported, *combination(cpu))


def test_there_is_no_second_derivative(cpu):
    y, slots, weights = combination(cpu)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(moe.combine(y, slots, weights).sum(), y, create_graph=True)


Y, SLOTS = torch.ones(5, 8), torch.zeros(3, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: moe.sort(SLOTS + 5, 4), IndexError, "holds 5, but there are 4 experts"),
        (lambda: moe.sort(SLOTS - 2, 4), IndexError, "holds -2"),
        (lambda: moe.sort(SLOTS[0], 4), ValueError, r"\(2,\), and must be \(tokens, choices\)"),
        (lambda: moe.sort(Y, 4), TypeError, "float32. Convert it to one of int32, int64"),
        (lambda: moe.sort([[0]], 4), TypeError, "is a list"),
        (lambda: moe.sort(SLOTS, 1025), ValueError, "from 1 to 1,024"),
        (lambda: moe.sort(SLOTS, 4.0), TypeError, "must be an int"),
        (lambda: moe.combine(Y, SLOTS + 5), IndexError, "holds 5, but `y` has 5 rows"),
        (lambda: moe.combine(Y.clone().requires_grad_(), SLOTS - 2), IndexError, "holds -2"),
        (lambda: moe.combine(Y[:0], SLOTS), IndexError, "holds 0, but `y` has 0 rows"),
        (lambda: moe.combine(Y.double(), SLOTS), TypeError, "`y` is float64"),
        (lambda: moe.combine(Y, SLOTS, Y), ValueError, "one weight for each slot"),
        (lambda: moe.combine(Y.to("meta"), SLOTS), ValueError, "`slots` is on cpu"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
