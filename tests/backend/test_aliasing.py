"""Rewritten graphs share memory only where eager PyTorch does, which Inductor's reuse relies on."""

import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_with_codegen, compiled_without_codegen

from epifuse.backend.graph.edits import inline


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


def test_a_view_of_a_padded_matmul_stops_no_rewrite(target):
    """Inductor pads a matmul if it measures a gain. This test's own pass always pads."""

    def with_padded_rows(a, b):
        return torch.bmm(F.pad(a, (0, 0, 0, 3)), b)[:, :-3]

    def pad_first_bmm(graph):
        first, *_ = graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)
        inline(graph, first, with_padded_rows, first.args)

    def layer(scores, values, weight):
        return F.gelu((scores @ values).view(15, 8) @ weight)

    inputs = [target.normal(3, 5, 16), target.normal(3, 16, 8) / 4, target.normal(8, 64) / 3]
    function = compiled_without_codegen(layer, target.config())
    with torch._inductor.config.patch(joint_custom_pre_pass=pad_first_bmm):
        assert_as_accurate(function, layer, inputs)
    assert any("aten.gelu.default" in nodes for nodes in function.fused)
