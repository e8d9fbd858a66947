"""A gate's product is computed again in the backward pass, and is not saved."""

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


# Each case has its inputs' shapes, and the number of tensors of the product's size that it saves.
CASES = {
    swiglu: ([X, UP, UP, DOWN], 2),
    packed: ([X, (2 * H, D), DOWN], 2),
    with_adapter: ([X, UP, UP, DOWN, (8, H), (D, 8)], 2),
    also_returned: ([X, UP, UP, DOWN], 3),
    with_itself: ([X, UP, UP], 3),
    checkpointed: ([X, UP, UP, DOWN], 0),
}


def random_inputs(shapes, device="cpu"):
    x, *weights = (torch.randn(shape, device=device) for shape in shapes)
    return [x.bfloat16(), *((w / w.shape[1] ** 0.5).bfloat16() for w in weights)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_product_is_saved_only_if_other_code_needs_it(function, dynamic):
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


@pytest.mark.parametrize("route", ["hopper", None])
def test_the_product_on_a_gpu(hopper, route):
    """Without a route, these small matmuls may leave the product to a kernel of Inductor's."""
    compiled = torch.compile(swiglu, backend="epifuse", options={"config": ef.Config(route=route)})
    assert_as_accurate(compiled, swiglu, random_inputs(CASES[swiglu][0], "cuda"))
