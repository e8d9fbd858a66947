"""A call holds no tensor once it is over, even if the garbage collector never runs."""

import contextlib
import gc

import pytest
import torch
import torch._dynamo  # a custom op would import it, which leaves the frames of that call in a cycle
from cases.structures import CASES
from gradients import backpropagate, cotangents_for, leaves_of
from helpers import as_tuple
from torch.multiprocessing.reductions import StorageWeakRef

import epifuse as ef


@contextlib.contextmanager
def without_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_freed(step):
    """Assert that the tensors that `step` returns are freed, both when it traces and after."""
    # On a GPU, autograd's thread may still hold the gradients after it has returned them.
    with without_collections(), torch.autograd.set_multithreading_enabled(False):
        for _ in range(2):
            storages = [
                StorageWeakRef(tensor.untyped_storage()) for tensor in step() if tensor is not None
            ]
            assert storages
            assert all(storage.expired() for storage in storages)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("trains", [False, True])
def test_a_matmul(cpu, name, trains):
    def step():
        call, leaves = leaves_of(*CASES[name].call(cpu, rows=(23,)))
        with torch.set_grad_enabled(trains):
            results = as_tuple(cpu.matmul(*call))
        cotangents = cotangents_for(results)
        gradients = (
            backpropagate(results, cotangents, leaves)
            if any(result.requires_grad for result in results)
            else ()
        )
        return *leaves, *results, *cotangents, *gradients

    assert_freed(step)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_model(target, reduction):
    def step():
        options = {"device": target.device, "dtype": torch.bfloat16}
        mlp, head = ef.nn.GatedMLP(64, 128, **options), torch.nn.Linear(64, 131, **options)
        x = target.normal(70, 64).requires_grad_()
        labels, hidden = torch.randint(131, (70,), device=target.device), mlp(x)
        loss = ef.linear_cross_entropy(
            hidden, head.weight, labels, bias=head.bias, reduction=reduction, config=target.config()
        )
        leaves = x, *mlp.parameters(), *head.parameters()
        return hidden, loss, *leaves, *torch.autograd.grad(loss.sum(), leaves)

    assert_freed(step)
