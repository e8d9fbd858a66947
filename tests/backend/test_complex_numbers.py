"""Products of complex tensors become real arithmetic, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from backend import compiled_without_codegen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

HEADS, PAIRS = 2, 8


class ComplexProducts(TorchDispatchMode):
    """Counts the products that have a complex result."""

    count = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += func is torch.ops.aten.mul.Tensor and result.is_complex()
        return result


def pairs_of(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], HEADS, -1, 2))


def rope(x, table):
    freqs = table[: x.shape[1]].view(1, x.shape[1], 1, PAIRS)
    return torch.view_as_real(pairs_of(x) * freqs).flatten(2).type_as(x)


def heads_first(x, table):
    rotated = torch.view_as_real(table[: x.shape[1]] * pairs_of(x).transpose(1, 2))
    return rotated.transpose(1, 2).view(x.shape)


def by_position(x, table):
    positions = torch.arange(x.shape[1]).flip(0)
    return torch.view_as_real(pairs_of(x) * table[positions].unsqueeze(1).conj())


def twice(x, table):
    freqs = table[: x.shape[1], None]
    return torch.view_as_real(pairs_of(x) * (freqs * freqs))


def checkpointed(x, table):
    return checkpoint(lambda x: rope(x, table).sin(), x, use_reentrant=False)


def problem(tokens=6, dtype=torch.float32):
    x = torch.randn(3, tokens, 32, dtype=dtype, requires_grad=True)
    weight = torch.randn(2 * HEADS * PAIRS, 32, dtype=dtype, requires_grad=True)
    return x, weight, torch.polar(torch.ones(16, PAIRS), torch.randn(16, PAIRS))


def with_gradients(function, *inputs):
    result = function(*inputs)
    cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return result, *torch.autograd.grad(result, leaves, cotangent.to(result.dtype))


def check(compiled, function, *inputs):
    """Compare with eager, and return how many complex products the compiled graphs run."""
    actual, expected = (with_gradients(each, *inputs) for each in (compiled, function))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual[0].stride() == expected[0].stride()
    with ComplexProducts() as products:
        with_gradients(compiled, *inputs)
    return products.count


@pytest.mark.parametrize("rotate", [rope, heads_first, by_position, twice, checkpointed])
def test_no_complex_product_remains(rotate):
    def function(x, weight, table):
        return rotate(F.linear(x, weight), table)

    assert check(compiled_without_codegen(function), function, *problem()) == 0


def test_any_length_shares_one_graph():
    def function(x, weight, table):
        return rope(F.linear(x, weight), table)

    compiled = compiled_without_codegen(function, dynamic=True)
    check(compiled, function, *problem(6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert check(compiled, function, *problem(11)) == 0


def test_the_rotation_joins_the_matmul():
    compiled = compiled_without_codegen(lambda x, weight, table: rope(F.linear(x, weight), table))
    with torch.no_grad():
        compiled(*problem(dtype=torch.bfloat16))
    (nodes,) = compiled.fused
    assert {"aten.sub.Tensor", "aten.cat.default"} <= set(nodes)


@pytest.mark.parametrize("case", ["learned", "conjugate view", "also returned", "by a real"])
def test_other_uses_of_complex_tensors_keep_their_values(case):
    def function(x, weight, table):
        product = pairs_of(F.linear(x, weight)) * table[:6, None]
        if case == "also returned":
            return torch.view_as_real(product) * product.abs()[..., None]
        return torch.view_as_real(product * x[..., :1, None] if case == "by a real" else product)

    x, weight, table = problem()
    table = table.conj() if case == "conjugate view" else table.requires_grad_(case == "learned")
    check(compiled_without_codegen(function), function, x, weight, table)


def test_a_product_with_a_number_keeps_its_gradient():
    def function(pairs):
        return torch.view_as_real(torch.view_as_complex(pairs) * 1j)

    pairs = torch.randn(8, 2, dtype=torch.float64, requires_grad=True)
    check(compiled_without_codegen(function), function, pairs)
