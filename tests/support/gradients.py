"""Check gradients against PyTorch's autograd in float64."""

import contextlib
from unittest import mock

import torch
from helpers import as_tuple, assert_rounded
from torch.utils._pytree import tree_leaves, tree_map_only

from epifuse.dispatch.run.prepared_call import Call


def leaves_of(*items, widened=False):
    """Return copies of `items` whose floating tensors require grad, and a list of those tensors."""
    copies = {}

    def copied(tensor):
        if not tensor.is_floating_point():
            return tensor
        leaf = tensor.detach().double() if widened else tensor.detach()
        return copies.setdefault(id(tensor), leaf.requires_grad_())

    return tree_map_only(torch.Tensor, copied, items), list(copies.values())


def matmuls_in_float64(a, b):
    count = len(b) if isinstance(b, tuple) else len(as_tuple(a))
    lefts, rights = (side if isinstance(side, tuple) else (side,) * count for side in (a, b))
    return [x @ y for x, y in zip(lefts, rights, strict=True)]


def cotangents_for(results):
    """Return a random gradient of multiples of 1/4 for each differentiable result, else None."""
    return [
        (torch.randint(-3, 4, result.shape, device=result.device) / 4)
        if result.requires_grad
        else None
        for result in as_tuple(results)
    ]


def backpropagate(results, cotangents, leaves, **options):
    """Return the gradients of `leaves`, skipping the results whose cotangent is None."""
    pairs = zip(as_tuple(results), cotangents, strict=True)
    outputs, output_gradients = zip(
        *((y, g.to(y.dtype)) for y, g in pairs if g is not None), strict=True
    )
    return torch.autograd.grad(outputs, leaves, output_gradients, allow_unused=True, **options)


def assert_gradients(actual, expected, dtype, roundings=1, images=False):
    """Allow each rounding of a gradient an ulp of the largest element in its row or column."""
    eps = max(torch.finfo(dtype).eps, 2**-17) * roundings
    for got, want in zip(actual, expected, strict=True):
        if got is None or want is None:
            assert got is None or not got.any()
            assert want is None or not want.any()
            continue
        assert got.shape == want.shape
        if images and want.dim() == 4:  # the channels are a convolution's columns
            got, want = (gradient.movedim(1, -1).flatten(0, 2) for gradient in (got, want))
        sizes = want.abs().nan_to_num(0, 0, 0)
        if sizes.numel() and sizes.dim() > 1:
            sizes = torch.maximum(sizes.amax(-1, True), sizes.amax(-2, True))
        elif sizes.numel():
            sizes = sizes.max()
        assert torch.equal(got.isfinite(), want.isfinite())
        errors = (got.double() - want).abs().nan_to_num(0, 0, 0)
        assert (errors <= eps * (sizes + 2**-3)).all(), f"off by {errors.max()} in {sizes.max()}"


def check_gradients(call, reference, *items, roundings=1, forward=True, images=False):
    """Compare the results and gradients of `call` with those of `reference` in float64.

    Both functions take `items`, in which every floating tensor gets a gradient.
    """
    own_items, own_leaves = leaves_of(*items)
    wide_items, wide_leaves = leaves_of(*items, widened=True)
    actual, expected = call(*own_items), reference(*wide_items)
    if forward:
        assert_rounded(actual, expected)
    assert [y.requires_grad for y in as_tuple(actual)] == [
        y.requires_grad for y in as_tuple(expected)
    ]
    cotangents = cotangents_for(expected)
    if any(cotangent is not None for cotangent in cotangents):
        gradients = backpropagate(actual, cotangents, own_leaves)
        wanted = backpropagate(expected, cotangents, wide_leaves)
        assert_gradients(gradients, wanted, tree_leaves(items)[0].dtype, roundings, images)


def check_matmul_gradients(target, a, b, epilogue, *args, **options):
    def reference(a, b, *args):
        return epilogue(*matmuls_in_float64(a, b), *args)

    def call(a, b, *args):
        return target.matmul(a, b, epilogue, *args, **options)

    check_gradients(call, reference, a, b, *args)


@contextlib.contextmanager
def recorded_calls(note=lambda call: call):
    """Yield a list that collects `note(call)` for every fused call that runs, on any thread."""
    calls, run = [], Call.__call__

    def watched(call, *args):
        calls.append(note(call))
        return run(call, *args)

    with mock.patch.object(Call, "__call__", watched):
        yield calls


@contextlib.contextmanager
def recorded_saves(*inputs):
    """Yield a list that collects the tensors that autograd saves, other than `inputs`."""
    saved, known = [], {tensor.untyped_storage().data_ptr() for tensor in inputs}

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in known:
            saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


def without_grad(acc):
    with torch.no_grad():
        scale = acc.abs().amax(-1, keepdim=True) + 1
    return acc / scale


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)
