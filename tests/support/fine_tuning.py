"""What the tests of `ef.accelerate` with adapters, trainers and shards have in common."""

import contextlib
import re

import pytest
import torch
from accelerated import distance, graph_count, no_codegen
from backend import ERROR_FACTOR, REFERENCE

import epifuse as ef

FUSED_LOSS = "the matmul and the loss, without the logits"

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@contextlib.contextmanager
def compiling_on(device):
    """A context in which an accelerated model's blocks compile on `device`, from empty caches."""
    if device == "cuda":
        torch.compiler.reset()
        yield
    else:
        # Inductor's own random numbers ignore their seed when they are interpreted, so a backward
        # pass would draw another dropout mask.
        with no_codegen(), torch._inductor.config.patch(fallback_random=True):
            yield


def accelerate(model, device):
    """Accelerate as a user does, except that a CPU compiles the blocks only if a route is named."""
    return ef.accelerate(model, config=REFERENCE if device == "cpu" else None)


def assert_as_accurate(actual, plain, exact):
    """Assert that a long vector of 16-bit results is as near to fp32's as the unchanged model's."""
    assert distance(actual, exact) < ERROR_FACTOR * distance(plain, exact)
    assert distance(actual, exact) < 0.5


@contextlib.contextmanager
def compiling_at_most(count, device):
    """Count the new graphs on a CPU. A GPU's attention has more, for lengths that are aligned."""
    start = graph_count()
    yield
    assert device == "cuda" or graph_count() - start <= count


def layer_entries(report):
    entries = {**report.swapped, **report.left}
    return [text for name, text in entries.items() if name.split(".")[-2:-1] == ["layers"]]


def head_entry(report):
    entries = {**report.swapped, **report.left}
    (text,) = (text for name, text in entries.items() if name.endswith("lm_head"))
    return text


def matmul_count(report):
    """Return how many matmuls the first layer has, in its forward and backward passes."""
    return int(layer_entries(report)[0].split()[2])


def _assert_entries(reports, layer, head):
    assert reports
    for report in reports:
        assert {bool(re.match(layer, text)) for text in layer_entries(report)} == {True}, report
        assert head in head_entry(report), report


def assert_fused(*reports, head=FUSED_LOSS):
    """Assert that each layer fused matmuls in its last call, and the head's entry has `head`."""
    _assert_entries(reports, r"\d+ of \d+ matmuls", head)


def assert_compiled(*reports, head=FUSED_LOSS):
    """As `assert_fused`, for fp32, whose matmuls the backend leaves to Inductor."""
    _assert_entries(reports, "Inductor compiles it", head)
