"""Runs the backend's rewritten graphs without generating code, which takes minutes on a CPU."""

import torch

import epifuse as ef
from epifuse.backend.entry import compile_graph, compile_with
from epifuse.backend.graph.operations import operation_of
from epifuse.torch_compat.backend import without_codegen

REFERENCE = ef.Config(route="reference")
# A rewritten graph's error may exceed that of eager PyTorch by this factor, since they round at
# different points. A mistake in the rewriting gives an error of about 1.
ERROR_FACTOR = 2


def compiled_with_codegen(function, config):
    """Compile `function` as a user would, for a test that depends on Inductor's own passes."""
    torch.compiler.reset()
    return torch.compile(function, backend=compile_graph, options={"config": config})


def compiled_without_codegen(function, config=REFERENCE, precision=None, **options):
    """Compile `function`. The result's `fused` and `left` list what the pass did with its matmuls.

    `fused` has the names of the nodes of each fused call, and `left` has the reasons. `graphs` has
    the rewritten graphs. `options` are for `torch.compile`.
    """
    fused, left, graphs = [], [], []

    def interpreted(module, *args, **kwargs):
        graphs.append(module.graph)
        return without_codegen(module, *args, **kwargs)

    def note(matmuls, choice, reason):
        if reason:
            assert "an error in epifuse" not in reason
            left.append(reason)
        else:
            fused.append(
                [str((operation_of(node) or node).target) for node in choice.epilogue.computed]
            )

    def backend(module, example_inputs):
        with torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ):
            return compile_with(
                module,
                example_inputs,
                {},
                config,
                note,
                precision=precision,
                inner_compile=interpreted,
            )

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, **options)

    def run(*args, **kwargs):
        return compiled(*args, **kwargs)

    run.fused, run.left, run.graphs = fused, left, graphs
    return run


def results_and_gradients(function, inputs, trains=True):
    """Return the results of `function`, and then the inputs' gradients for fixed cotangents."""
    inputs = [x.detach().clone().requires_grad_(trains and x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = [*results] if isinstance(results, tuple | list) else [results]
    if not trains:
        return results
    generator = torch.Generator().manual_seed(0)
    attached = [result for result in results if result.requires_grad]
    cotangents = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in attached]
    wanted = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(attached, wanted, cotangents, allow_unused=True)
    filled = (
        torch.zeros_like(x) if g is None else g for x, g in zip(wanted, gradients, strict=True)
    )
    return [*(result.detach() for result in results), *filled]


def assert_as_accurate(compiled, function, inputs, trains=True, peer=None):
    """Compare `compiled` with `function` in float64. It must be about as close as `peer` is.

    The peer is eager `function` by default. A tensor with few elements may be lucky there, so each
    is also allowed the worst of the peer's errors.
    """
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = results_and_gradients(function, wide, trains)
    theirs = results_and_gradients(peer or function, inputs, trains)
    ours = results_and_gradients(compiled, inputs, trains)

    def errors(tensors):
        pairs = zip(tensors, exact, strict=True)
        return [((x.double() - y).norm() / y.double().norm().clamp(min=1)).item() for x, y in pairs]

    bound = ERROR_FACTOR * max(*errors(theirs), 2**-9)
    assert all(error <= bound for error in errors(ours)), (errors(ours), errors(theirs))
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
