"""W8A8 and fp8 layers, which quantize their inputs as well as their weights."""

import copy

import pytest
import torch
from accelerated import batch, distance, logits_of
from backend import REFERENCE, compiled_without_codegen
from cases.models import every_expert, random_model, transformers
from fine_tuning import compiling_on, on_each_device

import epifuse as ef
from epifuse.hf.activations import InputScheme, input_scheme, set_input_scheme
from epifuse.hf.weights import quantizable_layers, weight_names

SCHEMES = {
    "int8 by token": InputScheme("int8", "token"),
    "static int8": InputScheme("int8", "tensor", is_static=True),
    "asymmetric int8": InputScheme("int8", "token", is_symmetric=False),
    "static asymmetric int8": InputScheme("int8", "tensor", is_static=True, is_symmetric=False),
    "fp8 by tensor": InputScheme("e4m3", "tensor"),
    "fp8 by token": InputScheme("e4m3", "token"),
    "fp8 by group": InputScheme("e4m3", "group"),
    "static fp8": InputScheme("e4m3", "tensor", is_static=True),
}
SCALE, ZERO = 0.125, 5


@pytest.fixture
def device(request):
    with compiling_on(request.param):
        yield request.param


def quantized(model, scheme, config=None):
    """Give each layer of `model` 8-bit weights and `scheme`, and return the report."""
    for layer in quantizable_layers(model).values():
        for name in weight_names(layer):
            weight = getattr(layer, name).detach()
            count = len(weight) if weight.dim() == 3 else 1
            scale = weight.new_full([count], SCALE) if scheme.is_static else None
            has_zero = scheme.is_static and not scheme.is_symmetric
            zero = weight.new_full([count], ZERO, dtype=torch.int8) if has_zero else None
            set_input_scheme(layer, scheme, name, scale=scale, zero=zero)
            block = (128, 128) if scheme.granularity == "group" else (1, -1)
            codes = ef.quantize(weight, scheme.format, block)
            setattr(layer, name, torch.nn.Parameter(codes, requires_grad=False))
    return ef.accelerate(model, config=config)


def rounded(x, scheme):
    """Return the values of the matrix `x` under `scheme`, in float64."""
    size = {"tensor": x.numel(), "token": x.shape[-1], "group": 128}[scheme.granularity]
    blocks, largest = x.double().reshape(-1, size), 127 if scheme.format == "int8" else 448
    if scheme.is_static:
        scale, zero = SCALE, 0 if scheme.is_symmetric else ZERO
    elif scheme.is_symmetric:
        scale, zero = blocks.abs().amax(1, keepdim=True) / largest, 0
    else:
        least, most = blocks.aminmax(dim=1, keepdim=True)
        scale = (most - least) / 255
        zero = -128 - least / scale
    steps = blocks / scale + zero
    codes = steps.round() if scheme.format == "int8" else steps.to(torch.float8_e4m3fn).double()
    return ((codes - zero) * scale).view_as(x)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_multiplies_its_rounded_input(name, place, trains):
    layer = torch.nn.Linear(256, 128).to(place, torch.bfloat16)
    quantized(layer, SCHEMES[name])
    x = torch.randn(2, 5, 256).to(place, torch.bfloat16)
    x[..., 3] = 14  # this outlier makes int8's rounding coarse, and fp8's scale exact
    weight = layer.weight.dequantize(torch.float64)
    weight_only = x.double() @ weight.T + layer.bias
    expected = rounded(x, SCHEMES[name]) @ weight.T + layer.bias
    y = layer(x.requires_grad_(trains))
    assert y.dtype == torch.bfloat16
    assert distance(y, expected) < 2**-8 < 2**-7 < distance(weight_only, expected)
    if trains:
        y.backward(cotangent := torch.randn_like(y))
        assert distance(x.grad, cotangent.double() @ weight) < 2**-7


@on_each_device
@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("llama", name) for name in ("int8 by token", "static fp8", "asymmetric int8")),
        *(("mixtral", name) for name in ("fp8 by group", "static int8")),
    ],
)
@torch.no_grad()
def test_a_compiled_block_is_as_accurate_as_an_eager_one(device, family, name):
    options = {"num_hidden_layers": 1, "intermediate_size": 256, "num_key_value_heads": 4}
    ours = random_model(family, **options, **every_expert(family)).to(device, torch.bfloat16)
    report = quantized(ours, SCHEMES[name], REFERENCE if device == "cpu" else None)
    inputs, weight_only = batch(family, device), copy.deepcopy(ours)
    for layer in weight_only.modules():
        for weight in weight_names(layer):
            set_input_scheme(layer, None, weight)
    with torch.compiler.set_stance("force_eager"):
        eager, exact = (logits_of(model, inputs) for model in (ours, weight_only))
    assert 0.5 < distance(logits_of(ours, inputs), exact) / distance(eager, exact) < 1.3
    assert "matmuls" in report.swapped["model.layers.0"]


@pytest.mark.parametrize("name", ["static fp8", "static asymmetric int8"])
@torch.no_grad()
def test_a_model_in_fp32_still_rounds_its_inputs(name):
    options = {"num_hidden_layers": 1, **every_expert("mixtral")}
    model, x = random_model("mixtral", **options).bfloat16(), torch.randn(1, 5, 128).bfloat16()
    quantized(model, SCHEMES[name])
    for layer in model.model.layers[0].mlp, model.model.layers[0].self_attn.q_proj:
        expected = layer(x)
        assert distance(layer.float()(x.float()), expected) < 2**-5


@torch.no_grad()
def test_a_merged_layer_has_no_scheme_until_it_is_unmerged():
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(layer := torch.nn.Linear(128, 128)).bfloat16()
    quantized(model, SCHEMES["static asymmetric int8"])
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    y = model(x := torch.randn(3, 128).bfloat16())
    model.merge_adapter()
    assert [*layer.state_dict()] == ["weight", "bias"]
    model.unmerge_adapter()
    assert torch.equal(model(x), y)


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("name", [None, "int8 by token", "fp8 by group", "static fp8"])
@torch.no_grad()
def test_layers_that_share_an_input_share_a_kernel(name, rows):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=4)
    with torch.device("meta"):
        model = transformers.LlamaModel(config).bfloat16()
        x, table = (torch.empty(1, rows, width).bfloat16() for width in (2048, 128))
    if name:
        quantized(model, SCHEMES[name])
    else:
        for layer in quantizable_layers(model).values():
            layer.weight = torch.nn.Parameter(ef.quantize(layer.weight.data, "int4", 128), False)
        ef.accelerate(model)
    block, tables = model.layers[0], (table, table.clone())
    report = ef.explain(block, x, position_embeddings=tables, config=ef.Config(arch="sm_90"))
    entries = [entry for entry in report.matmuls if len(entry.sizes[0]) == 3]
    widths = sorted([sizes[1] for sizes in entry.sizes] for entry in entries)
    assert widths == [[2048], [2048], [2048, 512, 512], [8192, 8192]]
    (gate,) = (entry for entry in entries if len(entry.sizes) == 2)
    assert "silu" in gate.fused
    assert len(gate.plan.kernels) == 1 or rows == 1
    assert ("decoded in registers" in str(gate.plan)) == (name is None)
    if name in ("fp8 by group", "static fp8") and rows > 1:
        assert "clamp" in gate.fused  # the epilogue quantizes the next layer's input


@torch.no_grad()
def test_layers_with_other_static_scales_take_the_largest_unless_the_input_changes():
    layers = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(3)).bfloat16()
    quantized(layers, SCHEMES["static int8"])
    x = torch.randn(4, 128).bfloat16()

    def project(x):
        x = x.clone()
        return layers[0](x), layers[1](x), layers[2](x.add_(1))

    expected = project(x)
    layers[0].input_scale /= 16
    assert distance(project(x)[0], expected[0]) > 0.1
    for actual, wanted in zip(compiled_without_codegen(project)(x), expected, strict=True):
        assert distance(actual, wanted) < 2**-8


@pytest.mark.parametrize(
    ("scheme", "given", "message"),
    [
        (InputScheme("int4", "token"), {}, "int8 or e4m3"),
        (InputScheme("int8", "token", is_static=True), {}, "not for a token"),
        (InputScheme("e4m3", "token", is_symmetric=False), {}, "Only an int8 input"),
        (SCHEMES["static fp8"], {}, "needs a `scale`"),
        (SCHEMES["fp8 by token"], {"scale": torch.ones(1)}, "takes no `scale`"),
    ],
)
def test_a_bad_scheme_changes_nothing(scheme, given, message):
    layer = torch.nn.Linear(2, 2)
    set_input_scheme(layer, SCHEMES["static int8"], scale=torch.ones(1))
    with pytest.raises(ValueError, match=message):
        set_input_scheme(layer, scheme, **given)
    assert input_scheme(layer) == SCHEMES["static int8"]
    assert "input_scale" in layer.state_dict()
