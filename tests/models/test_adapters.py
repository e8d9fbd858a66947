"""`ef.nn` under tools that wrap or replace each `torch.nn.Linear`."""

import copy
import pickle
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse as ef

peft = pytest.importorskip("peft")

WIDTH = 16
ACTIVATED = partial(ef.nn.Linear, WIDTH, WIDTH, activation=F.gelu)
MOE = partial(ef.nn.MoE, WIDTH, 24, 4, 2)


class Head(ef.nn.LinearCrossEntropy):
    def forward(self, x):
        return super().forward(x, torch.arange(len(x)))


class Subclass(ef.nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, activation=F.gelu)


def named(layer):
    return nn.Sequential(OrderedDict(layer=layer))


def with_lora(model, **targets):
    """The adapters start as random matrices, so that they change the outputs."""
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))


@pytest.mark.parametrize(
    ("make", "modules", "parameters"),
    [
        (partial(ef.nn.Linear, WIDTH, WIDTH), ["layer"], None),
        (ACTIVATED, [], ["layer.weight"]),
        (lambda: nn.Sequential(ACTIVATED(), ef.nn.Linear(WIDTH, 8)), "all-linear", None),
        (partial(ef.nn.MLP, WIDTH, 24), "all-linear", None),
        (partial(ef.nn.MLP, WIDTH, 24), [], ["fc2.weight"]),
        (partial(ef.nn.GatedMLP, WIDTH, 24), ["up_proj"], None),
        (partial(Head, WIDTH, 9, reduction="none"), [], ["layer.weight"]),
        (MOE, ["gate"], None),
        (MOE, [], ["experts.gate_up_proj", "experts.down_proj"]),
        (partial(MOE, layout="gpt_oss", bias=True), ["router"], ["experts.down_proj"]),
    ],
)
def test_lora_trains_and_merging_keeps_the_outputs(make, modules, parameters):
    model, x = named(make()), torch.randn(7, WIDTH)
    classes, before = [type(module) for module in model.modules()], model(x)
    adapted = with_lora(model, target_modules=modules, target_parameters=parameters)
    expected = adapted(x)
    assert not torch.allclose(expected, before, atol=1e-3)
    expected.square().sum().backward()
    assert all(weight.grad.any() for weight in adapted.parameters() if weight.requires_grad)
    merged = adapted.merge_and_unload()
    torch.testing.assert_close(merged(x), expected)
    assert [type(module) for module in merged.modules()] == classes


@pytest.mark.parametrize("make", [ACTIVATED, Subclass, partial(Head, WIDTH, 9)])
@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_lora_refuses_a_module_that_is_no_linear_map(make):
    with pytest.raises(ValueError, match="is not supported"):
        with_lora(named(make()), target_modules=["layer"])


def test_replacing_every_linear_map_keeps_the_outputs():
    model = nn.Sequential(
        ACTIVATED(),
        ef.nn.Linear(WIDTH, WIDTH, activation=nn.PReLU()),
        Subclass(),
        ef.nn.Linear(WIDTH, WIDTH),
        ef.nn.MLP(WIDTH, 24),
    )
    x, replaced = torch.randn(7, WIDTH), []
    expected = model(x)
    for name, module in [*model.named_modules()]:
        if isinstance(module, nn.Linear):
            plain = nn.Linear(module.in_features, module.out_features)
            plain.load_state_dict(module.state_dict())
            model.set_submodule(name, plain)
            replaced.append(name)
    assert replaced == ["3", "4.fc1", "4.fc2"]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("activation", [None, F.gelu, nn.GELU()])
def test_copies_are_linear_maps_only_without_an_activation(activation):
    layer = ef.nn.Linear(WIDTH, WIDTH, activation=activation)
    rebuilt = type(layer)(WIDTH, WIDTH, activation=activation)
    for twin in (layer, rebuilt, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(twin, ef.nn.Linear)
        assert isinstance(twin, nn.Linear) == (activation is None)


@pytest.mark.parametrize("activation", [F.gelu, nn.GELU()])
def test_a_linear_map_cannot_be_given_an_activation(activation):
    with pytest.raises(AttributeError, match="cannot have an activation"):
        ef.nn.Linear(WIDTH, WIDTH).activation = activation
