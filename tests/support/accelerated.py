"""Compares models under `ef.accelerate` with unchanged copies."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from backend import REFERENCE
from cases.models import random_model

import epifuse as ef
from epifuse.backend import entry
from epifuse.torch_compat.backend import without_codegen


@contextlib.contextmanager
def no_codegen():
    """Interpret the rewritten graphs, since generating code takes minutes on a CPU."""
    interpreted = functools.partial(entry.compile_fx, inner_compile=without_codegen)
    torch.compiler.reset()
    with (
        mock.patch.object(entry, "compile_fx", interpreted),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    torch.compiler.reset()


def graph_count():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def accelerated_and_original(name, dtype=torch.float32, device="cpu", compiles=False, **options):
    """Return an accelerated model, an unchanged copy, and the report.

    On the CPU, the blocks are compiled only if `compiles`, which needs `no_codegen`.
    """
    ours = random_model(name, **options).to(device, dtype)
    theirs = copy.deepcopy(ours)
    return ours, theirs, ef.accelerate(ours, config=REFERENCE if compiles else None)


def batch(name, device="cpu", tokens=9):
    if name == "vit":
        images = torch.randn(3, 3, 16, 16, device=device)
        return {"pixel_values": images, "labels": torch.tensor([0, 1, 1], device=device)}
    if name == "whisper":
        labels = torch.randint(1, 136, (3, tokens), device=device)
        return {"input_features": torch.randn(3, 8, 24, device=device), "labels": labels}
    ids = torch.randint(1, 136, (3, tokens), device=device)
    mask = (
        torch.arange(tokens, device=device) >= torch.tensor([[0], [2], [0]], device=device)
    ).long()
    labels = ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    if name == "gemma3-vision":
        ids[:, -4:] = labels[:, -4:] = 0  # the image's tokens
        images = torch.randn(3, 3, 16, 16, device=device)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, "pixel_values": images}
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def logits_of(model, inputs):
    """Return the logits of the unpadded tokens.

    A padding token attends to nothing, and PyTorch's attention kernels disagree on that case.
    """
    logits = model.eval()(**inputs).logits
    return logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / (expected.double().norm() + 1e-5)).item()


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same_step(ours, theirs, inputs):
    for actual, expected in zip(step(ours, inputs), step(theirs, inputs), strict=True):
        assert distance(actual, expected) < 1e-5
