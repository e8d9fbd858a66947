"""Runs any function's linear layers through the oracle for `precision="fp8"`."""

import copy

import torch
import torch.nn.functional as F
from fp8_layers import fp8_matmul
from torch.overrides import TorchFunctionMode

import epifuse as ef


class FakeFp8(TorchFunctionMode):
    """Rounds the operands of each linear layer whose weight is `chosen`, forward and backward."""

    def __init__(self, chosen=lambda weight: min(weight.shape) >= 128):
        super().__init__()
        self._chosen = chosen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and self._chosen(args[1]):
            return self._linear(*args, **kwargs or {})
        if func is torch.addmm and self._chosen(args[2]):
            return self._linear(args[1], args[2].T, args[0])
        if func in (torch.matmul, torch.Tensor.matmul) and args[1].dim() == 2:
            return self._linear(args[0], args[1].T) if self._chosen(args[1]) else func(*args)
        return func(*args, **kwargs or {})

    @staticmethod
    def _linear(x, weight, bias=None):
        y = fp8_matmul(x.flatten(0, -2), weight).to(x.dtype).unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias


def in_fake_fp8(function, **options):
    def run(*args, **kwargs):
        with FakeFp8(**options):
            return function(*args, **kwargs)

    return run


def wide_model(name, **options):
    """Return a small model of transformers, in which every linear layer is at least 128 x 128."""
    from cases.models import random_model  # it needs transformers, which is optional

    sizes = {"n_inner": 256} if name == "gpt2" else {"intermediate_size": 256}
    return random_model(name, **sizes | {"num_key_value_heads": 4} | options)


def oracle_of(model, chosen=lambda weight: min(weight.shape) >= 128):
    """Return an fp32 copy of `model`, whose repeated blocks follow the recipe."""
    oracle = copy.deepcopy(model).float()
    for module in oracle.modules():
        if any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__):
            module.forward = in_fake_fp8(module.forward, chosen=chosen)
    return oracle


def accelerate_in_fp8(model, device):
    """Naming a route puts small layers in fp8 too."""
    config = ef.Config(route="reference" if device == "cpu" else "hopper")
    return ef.accelerate(model, precision="fp8", config=config)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_errs_as_the_recipe(ours, recipe, exact):
    """Check a result that follows from several matmuls in turn.

    A difference in the last bit of one matmul changes some codes of the next, so the result cannot
    equal the recipe's. It must be about as far from the exact one: a wrong scale or layout gives a
    larger error, and a matmul in 16 bits a smaller one.
    """
    errors = error(ours, exact), error(recipe, exact)
    assert 0.8 * errors[1] <= errors[0] <= 1.2 * errors[1] + 2**-8, errors
