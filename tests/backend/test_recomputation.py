"""A gate's product, or one of several activations, is computed again instead of being saved."""

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen
from torch.utils.checkpoint import checkpoint

import epifuse as ef

B, S, D, H = 2, 80, 64, 192
X, UP, DOWN = (B, S, D), (H, D), (D, H)


def swiglu(x, gate, up, down):
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def packed(x, both, down):
    gate, up = (x @ both.T).chunk(2, -1)
    return (up * F.gelu(gate, approximate="tanh")) @ down.T


def with_adapter(x, gate, up, down, a, b):
    product = F.silu(x @ gate.T) * (x @ up.T)
    return product @ down.T + 2 * (product @ a.T) @ b.T


def also_returned(x, gate, up, down):
    product = F.silu(x @ gate.T) * (x @ up.T)
    return product @ down.T, product


def with_itself(x, gate, up):
    product = (F.silu(x @ gate.T) * (x @ up.T)).flatten(0, 1)
    return product @ product.T


def checkpointed(*inputs):
    return checkpoint(swiglu, *inputs, use_reentrant=False)


def one_gelu(x, up, down):
    return F.gelu(x @ up.T) @ down.T


def two_gelus(x, up, down):
    x = x + F.gelu(x @ up.T, approximate="tanh") @ down.T
    return x + F.gelu(x @ up.T) @ down.T


def three_silus(x, up, down):
    for _ in range(3):
        x = x + F.silu(x @ up.T) @ down.T
    return x


def narrow_and_wide(x, narrow, up, down):
    return one_gelu(F.gelu(x @ narrow.T) @ narrow, up, down)


# Each case has its inputs' shapes, and the number of tensors of the hidden size that it saves.
CASES = {
    swiglu: ([X, UP, UP, DOWN], 2),
    packed: ([X, (2 * H, D), DOWN], 2),
    with_adapter: ([X, UP, UP, DOWN, (8, H), (D, 8)], 2),
    also_returned: ([X, UP, UP, DOWN], 3),
    with_itself: ([X, UP, UP], 3),
    checkpointed: ([X, UP, UP, DOWN], 0),
    one_gelu: ([X, UP, DOWN], 2),
    two_gelus: ([X, UP, DOWN], 3),
    three_silus: ([X, UP, DOWN], 5),
    narrow_and_wide: ([X, (32, D), UP, DOWN], 1),
}


def random_inputs(shapes, device="cpu"):
    x, *weights = (torch.randn(shape, device=device) for shape in shapes)
    return [x.bfloat16(), *((w / w.shape[1] ** 0.5).bfloat16() for w in weights)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_how_many_hidden_values_are_saved(function, dynamic):
    (shapes, expected), saved = CASES[function], {}
    compiled = compiled_without_codegen(function, dynamic=dynamic, fullgraph=True)
    inputs = random_inputs(shapes)
    assert_as_accurate(compiled, function, inputs)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compiled(*(x.requires_grad_() for x in inputs))
    assert sum(size // (2 * B * S * H) for size in saved.values()) == expected


def test_the_epilogue_of_the_gates_gradient_stores_the_product():
    compiled = compiled_without_codegen(swiglu)
    assert_as_accurate(compiled, swiglu, random_inputs(CASES[swiglu][0]))
    (epilogue,) = (names for names in compiled.fused if "aten.silu_backward.default" in names)
    assert epilogue.count("aten.mul.Tensor") == 3


def test_the_epilogue_of_one_activations_gradient_stores_it():
    compiled = compiled_without_codegen(two_gelus)
    assert_as_accurate(compiled, two_gelus, random_inputs(CASES[two_gelus][0]))
    gradients = [names for names in compiled.fused if "aten.gelu_backward.default" in names]
    assert [names.count("aten.gelu.default") for names in gradients] == [0, 1]


@pytest.mark.parametrize("route", ["hopper", None])
@pytest.mark.parametrize("function", [swiglu, two_gelus, three_silus], ids=lambda f: f.__name__)
def test_recomputing_on_a_gpu(hopper, function, route):
    """Without a route, these small matmuls may leave the value to a kernel of Inductor's."""
    options = {"config": ef.Config(route=route)}
    compiled = torch.compile(function, backend="epifuse", options=options)
    assert_as_accurate(compiled, function, random_inputs(CASES[function][0], "cuda"))
