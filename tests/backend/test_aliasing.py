"""Rewritten graphs share memory only where eager PyTorch does, which Inductor's reuse relies on."""

import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_with_codegen, compiled_without_codegen


def test_the_backward_pass_does_not_overwrite_a_returned_residual(target):
    def layer(x, weight, gain):
        hidden = x + x @ weight
        return hidden.view(4, 8, 64), hidden.sin() * gain

    inputs = [target.normal(32, 64), target.normal(64, 64) / 8, target.normal(64)]
    assert_as_accurate(compiled_with_codegen(layer, target.config()), layer, inputs)


def test_a_returned_copy_is_not_its_original(target):
    def activate(x):
        hidden = F.gelu(x)
        return hidden.view(4, 8, 64), hidden.clone()

    view, copy = compiled_with_codegen(activate, target.config())(x := target.normal(32, 64))
    view.zero_()
    torch.testing.assert_close(copy, F.gelu(x))


def test_returned_slices_still_overlap(target):
    def windows(x, weight):
        hidden = (x @ weight).tanh()
        return hidden[:, :16], hidden[:, 8:24]

    function = compiled_without_codegen(windows, target.config())
    first, second = function(target.normal(32, 64), target.normal(64, 64))
    first.zero_()
    assert function.fused
    assert second.any(0).tolist() == [False] * 8 + [True] * 8
