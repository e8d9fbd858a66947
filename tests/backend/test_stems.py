"""Convolutions over very few channels are rewritten, forward and for the weight's gradient."""

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen

# The channels, the filter's size, the stride and the padding.
STEMS = {
    "resnet": (3, (7, 7), 2, 3),
    "small": (1, (3, 5), (1, 2), (0, 1)),
    "patches": (3, (4, 4), 4, 0),
    "odd_patches": (3, (5, 7), (5, 7), 0),
}


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("name", STEMS)
def test_a_stem_keeps_its_results_and_gradients(target, name, layout):
    channels, size, stride, padding = STEMS[name]
    images = target.normal(2, channels, 22, 30).contiguous(memory_format=layout)

    def stem(weight, bias):
        return F.conv2d(images.to(weight.dtype), weight, bias, stride, padding).tanh()

    weight = (target.normal(16, channels, *size) / 8).contiguous(memory_format=layout)
    compiled, bias = compiled_without_codegen(stem, target.config()), target.normal(16)
    assert_as_accurate(compiled, stem, [weight, bias])
    assert compiled(weight, bias).stride() == stem(weight, bias).stride()
    if "patches" in name or (layout, channels) == (torch.channels_last, 3):
        assert "aten.tanh.default" in compiled.fused[0]


def test_an_infinite_pixel_reaches_only_its_own_windows(target):
    images = target.normal(1, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    weight = target.normal(16, 3, 7, 7).contiguous(memory_format=torch.channels_last)
    images[0, 1, 14, 14] = torch.inf

    def stem(images, weight):
        return F.conv2d(images, weight, None, 2, 3)

    result = compiled_without_codegen(stem, target.config())(images, weight)
    assert torch.equal(
        result.isfinite().cpu(), stem(images.cpu().float(), weight.cpu().float()).isfinite()
    )
