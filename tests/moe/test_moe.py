"""`ef.nn.MoE`, against a loop over its experts in float64."""

import copy
import pickle
from functools import partial

import pytest
import torch
from helpers import in_cuda_graph
from module_checks import BF16, FP16, FP32, assert_near
from routing import routed, router_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import epifuse as ef

WIDTH, HIDDEN, EXPERTS = 64, 40, 8
GPT_OSS = {
    "glu": partial(ef.fusions.swiglu, alpha=1.702, beta=1.0, limit=0.75),
    "bias": True,
    "layout": "gpt_oss",
}
KINDS = {
    "mixtral": {},
    "not renormalized": {"renormalize": False, "top_k": 3},
    "gpt_oss": GPT_OSS,
    "one choice": {"renormalize": False, "top_k": 1, "bias": True, "glu": ef.fusions.geglu},
    "many experts": {"num_experts": 130, "top_k": 8},
}
FP8_ROWS = partial(ef.quantize, format="e4m3", block=128)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def layer(device="cpu", dtype=BF16, width=WIDTH, hidden=HIDDEN, **options):
    """Return a MoE whose logits are exact and distinct, so all precisions route alike."""
    options = {"num_experts": EXPERTS, "top_k": 2, **options}
    module = ef.nn.MoE(width, hidden, device=device, dtype=dtype, **options)
    with torch.no_grad():
        for parameter in router_of(module).parameters():
            parameter.copy_(torch.randint(-3, 4, parameter.shape) / 16)
        router_of(module).weight[:, 0] = torch.arange(options["num_experts"]) / 2**14
        for parameter in module.experts.parameters():
            parameter.copy_(parameter.bfloat16())  # so that autocast rounds nothing
    return module


def tokens(*rows, device="cpu", dtype=BF16, width=WIDTH):
    x = torch.randint(-6, 7, (*rows, width), device=device) / 4
    x[..., 0] = 1
    return x.to(dtype).requires_grad_()


def wide(tensor):
    return tensor.dequantize(FP32).double() if isinstance(tensor, ef.QTensor) else tensor.double()


def expert_loop(experts, x, chosen, weights):
    is_gpt_oss, y = experts.layout == "gpt_oss", torch.zeros_like(x)
    gate_up, down = wide(experts.gate_up_proj), wide(experts.down_proj)

    def linear(rows, weight, bias, expert, scale=1):
        # Scale before quantizing, so that the scale's gradient does not see the rounding.
        rows = rows * scale
        if experts.quantize:
            rows = rows + (wide(experts.quantize(rows.detach().float())) - rows.detach())
        product = rows @ (weight[expert] if is_gpt_oss else weight[expert].T)
        return product if bias is None else product + scale * bias[expert]

    for expert in range(experts.num_experts):
        both = linear(x, gate_up, experts.gate_up_proj_bias, expert)
        gate, up = both.unflatten(1, (-1, 2)).unbind(2) if is_gpt_oss else both.chunk(2, 1)
        share = (weights * (chosen == expert)).sum(1, keepdim=True)
        y = y + linear(experts.glu(up, gate), down, experts.down_proj_bias, expert, share)
    return y


def in_float64(module, x):
    rows, logits, chosen, weights = routed(module, x)
    return expert_loop(module.experts, rows, chosen, weights).view(x.shape), logits


def assert_same_step(actual, expected, leaves, dtype):
    assert_near(actual, expected, dtype)
    leaves, incoming = [leaf for leaf in leaves if leaf.requires_grad], torch.randn_like(actual)
    gradients = (
        torch.autograd.grad(result, leaves, incoming.to(result)) for result in (actual, expected)
    )
    for got, want in zip(*gradients, strict=True):
        assert_near(got.double(), want.double(), dtype)


def check(module, x, run=None, dtype=None):
    """Check a layer with gradients and without, since the two launch different kernels."""
    run, dtype = module if run is None else run, dtype or x.dtype
    expected, _ = in_float64(module, x)
    with torch.no_grad():
        results = [run(x)]
    results.append(run(x))
    assert [result.dtype for result in results] == [dtype, dtype]
    assert_near(results[0], expected, dtype)
    assert_same_step(results[1], expected, [x, *module.parameters()], dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [(0,), (16,), (2, 350)], ids=str)
def test_forward_and_backward(device, kind, rows):
    check(layer(device, **KINDS[kind]), tokens(*rows, device=device))


def test_one_token_needs_no_leading_axis(device):
    module, x = layer(device, **GPT_OSS), tokens(device=device)
    assert_near(module(x), in_float64(module, x)[0], BF16)


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_other_dtypes(device, dtype):
    check(layer(device, dtype, **GPT_OSS), tokens(50, device=device, dtype=dtype))


@pytest.mark.parametrize("learner", ["x", "router", "experts.gate_up", "experts.down_proj_bias"])
def test_only_a_part_learns(device, learner):
    module, x = layer(device, **GPT_OSS), tokens(50, device=device)
    for name, tensor in [("x", x), *module.named_parameters()]:
        tensor.requires_grad_(name.startswith(learner))
    check(module, x)


def test_autocast(device):
    module = layer(device, FP32, **GPT_OSS)
    run = torch.autocast(device, BF16)(module)
    check(module, tokens(50, device=device, dtype=FP32), run, BF16)


def test_an_exported_layer_keeps_its_gradients():
    module, x = layer(**GPT_OSS), tokens(50)
    check(module, x, torch.export.export(module, (x,)).module())


def test_checkpointing(device):
    module = layer(device)
    check(module, tokens(50, device=device), partial(checkpoint, module, use_reentrant=False))


@pytest.mark.parametrize(("kind", "autocast"), [("not renormalized", False), ("gpt_oss", True)])
def test_compiling_for_any_number_of_tokens(device, kind, autocast):
    torch.compiler.reset()
    dtype = FP32 if autocast else BF16
    module = layer(device, dtype, **KINDS[kind])
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    run = torch.autocast(device, BF16, enabled=autocast)(compiled)
    for stance, count in (("default", 50), ("default", 21), ("fail_on_recompile", 33)):
        with torch.compiler.set_stance(stance):
            check(module, tokens(count, device=device, dtype=dtype), run, BF16)


def test_the_logits_take_an_auxiliary_loss(device):
    module, x = layer(device, **GPT_OSS), tokens(2, 25, device=device)
    (y, logits), (expected, exact_logits) = module(x, return_logits=True), in_float64(module, x)
    assert logits.dtype == FP32
    assert torch.equal(logits, exact_logits)
    pairs = (y, logits), (expected, exact_logits)
    both = (torch.cat([output.flatten(0, 1), of_router], 1) for output, of_router in pairs)
    assert_same_step(*both, [x, *module.parameters()], BF16)


def test_the_experts_take_any_routing_and_drop_choices(device):
    experts, x = layer(device, **GPT_OSS).experts, tokens(50, device=device)
    chosen = torch.randint(-1, 3, (50, 3), device=device)  # an expert may be chosen twice
    weights = torch.rand(50, 3, device=device, dtype=BF16, requires_grad=True)
    expected = expert_loop(experts, x.double(), chosen, weights.double())
    with torch.no_grad():
        assert_near(experts(x, chosen, weights), expected, BF16)
    leaves = [x, weights, *experts.parameters()]
    assert_same_step(experts(x, chosen, weights), expected, leaves, BF16)
    experts(x, chosen, weights).sum().backward()
    assert not any(parameter.grad[3:].any() for parameter in experts.parameters())


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_nothing_as_wide_as_a_token_is_saved_for_each_choice(device, kind):
    module, x, shapes = layer(device, **KINDS[kind]), tokens(50, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), id):
        module(x)
    assert (50, WIDTH) in shapes
    assert (100, WIDTH) not in shapes


@pytest.mark.parametrize(
    ("format", "block", "options"),
    [
        ("int4", 128, {}),
        ("mxfp4", None, GPT_OSS),
        ("e4m3", (128, 128), {}),
    ],
    ids=["int4", "mxfp4", "fp8"],
)
@pytest.mark.parametrize("count", [16, 300])
def test_quantized_experts(device, format, block, options, count):
    module = layer(device, width=256, hidden=128, **options)
    quantize_experts(module.experts, format, block)
    check(module, tokens(count, device=device, width=256))


def quantize_experts(experts, format, block):
    k_major = (lambda weight: weight.mT) if experts.layout == "gpt_oss" else (lambda weight: weight)
    for name in ("gate_up_proj", "down_proj"):
        weight = ef.quantize(k_major(getattr(experts, name).detach()), format, block)
        setattr(experts, name, nn.Parameter(k_major(weight), requires_grad=False))


@pytest.mark.parametrize(("count", "compiles"), [(16, False), (300, False), (300, True)])
def test_fp8_activations(device, count, compiles):
    torch.compiler.reset()
    module = layer(device, width=256, hidden=128, quantize=FP8_ROWS)
    quantize_experts(module.experts, "e4m3", (128, 128))
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiles else None
    check(module, tokens(count, device=device, width=256), run)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 700])
def test_a_graph_follows_new_routing_with_the_same_bits(count):
    module, x = layer("cuda", **GPT_OSS), tokens(count, device="cuda")

    def step():
        with torch.no_grad():
            inferred = module(x)
        y = module(x)
        return inferred, y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], inferred)

    graph, results = in_cuda_graph(step)
    for same_token in (False, True, False):
        x.detach().copy_(tokens(1 if same_token else count, device="cuda").detach())
        graph.replay()
        assert_near(results[1], in_float64(module, x)[0].detach(), BF16)
        assert all(map(torch.equal, results, step()))


@pytest.mark.parametrize("change", ["hook", "adapter"])
def test_a_router_that_was_changed_is_called(change):
    module, x = layer(dtype=FP32), tokens(50, dtype=FP32)
    expected = copy.deepcopy(module)
    expected.gate.weight.detach().neg_()
    if change == "hook":
        module.gate.register_forward_hook(lambda _, __, logits: -logits)
    else:
        module.gate = nn.Sequential(expected.gate)
    torch.testing.assert_close(module(x), expected(x))


def test_jitter_applies_only_in_training():
    module, x = layer(dtype=FP32, jitter_noise=0.1), tokens(50, dtype=FP32)
    assert not torch.equal(module(x), module(x))
    check(module.eval(), x)


def test_meta_construction_copies_and_pickles():
    make, x = partial(ef.nn.MoE, WIDTH, HIDDEN, EXPERTS, 2, **GPT_OSS), torch.randn(5, WIDTH)
    module = make(device="meta")
    assert module(x.to("meta")).shape == x.shape
    torch.manual_seed(1)
    for part in module.to_empty(device="cpu").children():
        part.reset_parameters()
    torch.manual_seed(1)
    expected = make()(x)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(x), expected)


def by_expert(module, names, convert=lambda weight: {"weight": weight}):
    """Return the module's state dict as a checkpoint stores it, with one tensor per expert."""
    state = {"gate.weight": module.gate.weight.detach()}
    layers = *module.experts.gate_up_proj.detach().chunk(2, 1), module.experts.down_proj.detach()
    for name, weights in zip(names, layers, strict=True):
        for expert, weight in enumerate(weights):
            state |= {f"experts.{expert}.{name}.{k}": v for k, v in convert(weight).items()}
    return state


QWEN_NAMES = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize("names", [QWEN_NAMES, ("w1", "w3", "w2")], ids=str)
def test_loading_one_tensor_for_each_expert(names):
    source, model = layer(), nn.Sequential(layer())
    state = {f"0.{key}": tensor for key, tensor in by_expert(source, names).items()}
    model.load_state_dict(state)
    assert len(state) == 1 + 3 * EXPERTS
    torch.testing.assert_close(model[0].state_dict(), source.state_dict(), rtol=0, atol=0)
    del state[f"0.experts.3.{names[1]}.weight"]
    with pytest.raises(ValueError, match=r"has 15 of a layer's 16 expert tensors, and lacks '0\."):
        model.load_state_dict(state, strict=False)


def fp8_parts(weight, name="weight"):
    quantized = ef.quantize(weight, "e4m3", (128, 128))
    return {name: quantized.codes, f"{name}_scale_inv": quantized.scale}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("checkpoint", ["fp8", "fused fp8", "uint4", "mxfp4"])
def test_loading_quantized_checkpoints(checkpoint, assign):
    options = GPT_OSS if checkpoint == "mxfp4" else {}
    source, module = (layer(width=256, hidden=128, **options) for _ in range(2))
    state, recipe = source.state_dict(), ("e4m3", (128, 128))
    if checkpoint == "fp8":
        state = by_expert(source, QWEN_NAMES, fp8_parts)
    elif checkpoint == "uint4":
        recipe = "uint4", 64
        state = by_expert(
            source, QWEN_NAMES, lambda weight: {"weight": ef.quantize(weight, *recipe)}
        )
    for key in ("experts.gate_up_proj", "experts.down_proj"):
        if checkpoint == "fused fp8":
            state |= fp8_parts(state[key], key)
        elif checkpoint == "mxfp4":
            recipe, weight = ("mxfp4", None), ef.quantize(state.pop(key).mT, "mxfp4")
            state[f"{key}_blocks"] = weight.codes.unflatten(-1, (-1, 16))
            state[f"{key}_scales"] = weight.scale.view(torch.uint8)
    module.load_state_dict(state, assign=assign)
    quantize_experts(source.experts, *recipe)
    for name in ("gate_up_proj", "down_proj"):
        loaded = getattr(module.experts, name)
        assert isinstance(loaded, ef.QTensor) == assign != loaded.requires_grad
        assert torch.equal(wide(loaded).to(BF16), getattr(source.experts, name).dequantize())


@pytest.mark.parametrize("format", ["nvfp4", "e4m3"])
def test_experts_keep_their_own_per_tensor_scales(format):
    source, module, dequantized = layer(), layer(), layer()
    state = by_expert(source, QWEN_NAMES, lambda weight: {"weight": ef.quantize(weight, format)})
    module.load_state_dict(state, assign=True)
    dequantized.float().load_state_dict({key: wide(value) for key, value in state.items()})
    for name in ("gate_up_proj", "down_proj"):
        loaded, expected = (getattr(moe.experts, name) for moe in (module, dequantized))
        assert loaded.format == format
        assert torch.equal(loaded.dequantize(torch.float32), expected)
    check(module, tokens(30))


def test_experts_in_different_formats_cannot_be_joined():
    formats = iter(["e5m2", *["e4m3"] * 100])
    state = by_expert(layer(), QWEN_NAMES, lambda w: {"weight": ef.quantize(w, next(formats))})
    with pytest.raises(ValueError, match="cannot be joined"):
        layer().load_state_dict(state)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer(top_k=9), ValueError, "top_k=9 must be .* which is 8"),
        (lambda: layer(top_k=33, num_experts=64), ValueError, "at most 32"),
        (lambda: layer(num_experts=1025), ValueError, "from 1 to 1,024"),
        (lambda: layer(layout="qwen"), ValueError, "must be 'mixtral'"),
        (lambda: layer(glu="silu"), TypeError, r"function of \(up, gate\)"),
        (lambda: layer(quantize="e4m3"), TypeError, "must be a function"),
        (lambda: layer()(tokens(3, width=8)), ValueError, r"takes \(\.\.\., 64\)"),
        (lambda: layer().experts(tokens(3), *torch.ones(2, 4, 2)), ValueError, r"\(T, k\)"),
        (lambda: ef.nn.MoE.from_transformers(nn.ReLU()), TypeError, "The block is a ReLU"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
