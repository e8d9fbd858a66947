"""Real architectures are as accurate under the backend as they are in eager PyTorch."""

import copy

import pytest
import torch
from backend import compiled_without_codegen
from cases.architectures import ARCHITECTURES, build, in_dtype

# Against float64, the error over all of a model's results may be this multiple of eager bf16's.
OVERALL_FACTOR = 1.5
# One tensor's may be this multiple, and this share of its norm more, since eager may be lucky with
# a few elements. A mistake in the rewriting gives an error as large as the norm.
TENSOR_FACTOR, TENSOR_SHARE = 3, 2**-6
GLUE = {"aten.add.Tensor", "aten.mul.Tensor", "aten.gelu.default", "aten.silu.default"}


def forward(architecture):
    model, inputs, output = architecture
    return lambda: output(model(**inputs))


def results(function, model, trains):
    """Return the output and, for a fixed cotangent, the parameters' gradients, in float64."""
    model.zero_grad()
    with torch.set_grad_enabled(trains):
        output = function()
    if trains:
        cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        output.backward(cotangent.bfloat16().to(output.dtype))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: x.detach().double() for name, x in {"output": output, **gradients}.items()}


def exact_results(architecture, trains):
    wide = in_dtype(copy.deepcopy(architecture), torch.float64)
    if hasattr(wide.model, "set_experts_implementation"):  # `grouped_mm` takes no float64
        wide.model.set_experts_implementation("eager")
    return results(forward(wide), wide.model, trains)


def check(name, trains):
    architecture = build(name)
    exact, function = exact_results(architecture, trains), forward(architecture)
    compiled = compiled_without_codegen(function)
    ours, eager = (results(each, architecture.model, trains) for each in (compiled, function))
    assert ours.keys() == eager.keys()

    errors = {
        key: [(side[key] - exact[key]).norm().item() for side in (ours, eager)] for key in exact
    }
    too_far = {
        key: (mine, theirs)
        for key, (mine, theirs) in errors.items()
        if not mine <= TENSOR_FACTOR * theirs + TENSOR_SHARE * exact[key].norm()
    }
    assert not too_far
    mine, theirs = torch.tensor([*errors.values()]).norm(dim=0)
    assert mine <= OVERALL_FACTOR * theirs
    assert len(compiled.fused) > len(compiled.left), compiled.left
    with_glue = [nodes for nodes in compiled.fused if GLUE.intersection(nodes)]
    assert len(with_glue) >= 2 or name == "timm resnet"  # its batch norms follow its convolutions


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training(name):
    check(name, trains=True)


@pytest.mark.parametrize("name", ["bert", "clip", "timm swin", "timm convnext", "unet", "flux"])
def test_inference(name):
    check(name, trains=False)
