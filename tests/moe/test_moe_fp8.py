"""`ef.nn.MoE` with `precision="fp8"`, against a fake-quantized loop over its experts."""

import copy
import pickle
from functools import partial

import pytest
import torch
from fp8_layers import (
    BLOCK,
    activated,
    activations_among,
    assert_same_steps,
    assert_within_fp8_error,
    fp8_matmul,
    kernel_kinds,
    planned_passes,
    rounded,
    saved_tensors,
    step,
)
from helpers import in_cuda_graph
from module_checks import BF16, FP16, FP32
from routing import routed, router_of
from torch.utils.checkpoint import checkpoint

import epifuse as ef
from epifuse.dispatch.run.moe_sort import sort_choices

WIDTH, HIDDEN, EXPERTS, TOKENS = 256, 128, 4, 300
GPT_OSS = {"glu": partial(ef.fusions.swiglu, alpha=1.702, beta=1.0), "layout": "gpt_oss"}
KINDS = {
    "mixtral": {},
    "biases": {"bias": True, "renormalize": False, "glu": ef.fusions.geglu},
    "gpt_oss": {**GPT_OSS, "bias": True},
    "ragged": {"width": 200, "hidden": 72},
    "ragged gpt_oss": {**GPT_OSS, "width": 136, "hidden": 136},
    "many experts": {"num_experts": 40, "top_k": 4},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def layer(device="cpu", dtype=BF16, width=WIDTH, hidden=HIDDEN, **options):
    """Return a MoE whose logits are exact and distinct, so that the oracle routes alike."""
    options = {"num_experts": EXPERTS, "top_k": 2, "precision": "fp8", **options}
    module = ef.nn.MoE(width, hidden, device=device, dtype=dtype, **options)
    with torch.no_grad():
        for parameter in router_of(module).parameters():
            parameter.copy_(torch.randint(-3, 4, parameter.shape) / 32)
        router_of(module).weight[:, 0] = torch.arange(options["num_experts"]) / 2**18
    return module


def tokens(module, *rows, dtype=BF16):
    x = torch.randint(-61, 62, (*rows, module.in_features)) / 32
    x[..., 0] = 1
    return x.to(router_of(module).weight.device, dtype).requires_grad_()


def expert_loop(experts, x, chosen, weights, dtype=BF16):
    """Run each expert on its own tokens, in order, which puts the same rows in each block."""
    is_gpt_oss, y = experts.layout == "gpt_oss", torch.zeros_like(x)
    # The epilogues quantize neither partial blocks nor interleaved columns, but store them first.
    stores = is_gpt_oss or experts.hidden_features % BLOCK
    for expert in range(experts.num_experts):
        rows, choices = (chosen == expert).nonzero().unbind(1)
        share = weights[rows, choices, None]
        gate_up, down = (
            weight[expert].T if is_gpt_oss else weight[expert]
            for weight in (experts.gate_up_proj, experts.down_proj)
        )
        both = fp8_matmul(x[rows], gate_up, BF16 if stores else None)
        if experts.gate_up_proj_bias is not None:
            both = both + experts.gate_up_proj_bias[expert]
        gate, up = both.unflatten(1, (-1, 2)).unbind(2) if is_gpt_oss else both.chunk(2, 1)
        hidden = activated(experts.glu, up, gate) * share
        result = fp8_matmul(rounded(hidden, dtype) if stores else hidden, down)
        if experts.down_proj_bias is not None:
            result = result + share * experts.down_proj_bias[expert]
        y = y.index_add(0, rows, result)
    return y


def oracle(module, x):
    rows, _, chosen, weights = routed(module, x)
    return expert_loop(module.experts, rows, chosen, weights).view(x.shape)


def step_of(module, x, run=None, incoming=None):
    return step(module if run is None else run, x, [x, *module.parameters()], incoming)


def check(module, x, run=None):
    """Check a first call and a replayed one."""
    actual = step_of(module, x, run)
    assert_same_steps(actual, step_of(module, x, partial(oracle, module)))
    assert all(map(torch.equal, step_of(module, x, run), actual))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [(0,), (1,), (2, 350)], ids=str)
def test_forward_and_backward(device, kind, rows):
    module = layer(device, **KINDS[kind])
    check(module, tokens(module, *rows))


def test_a_layer_of_many_tiles(device):
    module = layer(device, width=512, hidden=384, num_experts=8)
    check(module, tokens(module, 1500))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_against_16_bits(device, kind, dtype):
    module = layer(device, dtype, **KINDS[kind])
    plain, x = copy.deepcopy(module), tokens(module, TOKENS, dtype=dtype)
    plain.precision = None
    assert_within_fp8_error(step_of(module, x), step_of(plain, x))


@pytest.mark.parametrize("kind", ["mixtral", "biases", "ragged gpt_oss"])
@pytest.mark.parametrize("count", [0, 1, 16, TOKENS])
def test_without_gradients(device, kind, count):
    experts = layer(device, **KINDS[kind]).experts
    x = torch.randn(count, experts.in_features, device=device).bfloat16()
    chosen = torch.rand(count, EXPERTS, device=device).topk(2).indices
    weights = 2.0 ** -torch.randint(3, (count, 2), device=device)  # which commute with rounding
    with torch.no_grad():
        expected = expert_loop(experts, x.double(), chosen, weights)
        assert_same_steps([experts(x, chosen, weights)], [expected])


@pytest.mark.parametrize(
    "learner", ["x", "gate.weight", "experts.gate_up_proj", "experts.down_proj"]
)
def test_only_a_part_learns(device, learner):
    module = layer(device)
    x = tokens(module, TOKENS)
    for name, leaf in [("x", x), *module.named_parameters()]:
        leaf.requires_grad_(name == learner)
    check(module, x)


def test_autocast(device):
    module = layer(device, FP32, bias=True)
    check(module, tokens(module, TOKENS, dtype=FP32), torch.autocast(device, BF16)(module))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    module = layer(device)
    x = tokens(module, TOKENS)
    incoming = torch.randn_like(x)
    _, *expected = step_of(module, x, incoming=incoming)
    checkpoint(module, x, use_reentrant=reentrant).backward(incoming)
    assert all(map(torch.equal, [leaf.grad for leaf in (x, *module.parameters())], expected))


@pytest.mark.parametrize(
    ("kind", "backend"), [("mixtral", "inductor"), ("ragged gpt_oss", "aot_eager")]
)
def test_compiling_for_any_number_of_tokens(device, kind, backend):
    torch.compiler.reset()
    module = layer(device, **KINDS[kind])
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for count, stance in ((50, "default"), (TOKENS, "fail_on_recompile"), (3, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            x = tokens(module, count)
            check(module, x, compiled)
            with torch.no_grad():
                assert_same_steps([compiled(x)], [module(x)])


def test_dropped_choices_and_unused_experts(device):
    experts = layer(device, bias=True).experts
    x = torch.randn(TOKENS, WIDTH, device=device).bfloat16().requires_grad_()
    chosen = torch.tensor([[2, -1], [EXPERTS, 0], [2, 0]], device=device).repeat(TOKENS // 3, 1)
    weights = torch.rand(TOKENS, 2, device=device, requires_grad=True)
    leaves = [x, weights, *experts.parameters()]
    actual = step(lambda x: experts(x, chosen, weights), x, leaves)
    assert_same_steps(
        actual, step(lambda x: expert_loop(experts, x.double(), chosen, weights), x, leaves)
    )
    assert not any(gradient[1::2].any() for gradient in actual[3:])


def test_padding_rows_leak_no_nan_from_an_activation_that_is_singular_at_zero(device):
    module = layer(device, glu=lambda up, gate: up * gate / (up * up + gate * gate).sqrt())
    check(module, tokens(module, TOKENS))


def test_an_infinity_reaches_the_gradients(device):
    module = layer(device, FP16)
    x = tokens(module, TOKENS, dtype=FP16)
    incoming = torch.randn_like(x)
    incoming[7, 3] = torch.inf
    assert not any(each.isfinite().all() for each in step_of(module, x, incoming=incoming)[1:])


def test_the_sorted_tokens_and_hidden_rows_are_saved_only_as_transposed_copies(device):
    module = layer(device)
    with saved_tensors() as saved:
        module(tokens(module, TOKENS))
    rows = 9 * BLOCK  # 600 choices, and up to 127 more rows for each of 4 experts
    large = [
        (dtype, shape)
        for dtype, shape in activations_among(saved, module)
        if rows in shape and min(shape) >= HIDDEN and len(shape) == 2
    ]
    copies = [(torch.float8_e4m3fn, (width, rows)) for width in (WIDTH, HIDDEN)]
    assert large == [(BF16, (rows, HIDDEN))] * 2 + copies


def test_the_epilogues_quantize_the_hidden_rows_and_only_the_router_has_16_bits():
    from builds import assert_clean

    module = layer(width=1024, hidden=768, num_experts=8)
    forward, backward = planned_passes(module, tokens(module, 4096))
    assert kernel_kinds(forward) == ["16 bits", *["quantize"] * 2, "fp8", "quantize", "fp8"]
    kinds = [kind for kind in kernel_kinds(backward) if kind not in ("standalone", "label_rows")]
    assert kinds == [*["quantize"] * 2, *["fp8"] * 2, "quantize", *["fp8"] * 2, *["16 bits"] * 2]
    for source in {
        source.text: source for route in forward + backward for source in route.sources
    }.values():
        assert_clean(source)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_graph_follows_new_routing_with_the_same_bits(kind):
    module = layer("cuda", **KINDS[kind])
    x = tokens(module, 700)
    run = partial(step_of, module, x, incoming=torch.randn_like(x))
    graph, results = in_cuda_graph(run)
    for same_token in (False, True, False):
        x.detach().copy_(tokens(module, 1 if same_token else 700).detach())
        graph.replay()
        assert all(map(torch.equal, results, run()))


@pytest.mark.parametrize("count", [1, 8, 511, 1024])
@pytest.mark.parametrize("shape", [(0, 2), (1, 1), (128, 1), (683, 3), (25001, 7)], ids=str)
def test_sorting_pads_each_expert_to_whole_blocks(device, shape, count):
    experts = torch.randint(-1, count + 1, shape)
    offsets, gather, slots, order = sort_choices(experts.to(device), count, BLOCK)
    ends, positions = [], []
    for expert in range(count):
        positions += (experts.flatten() == expert).nonzero().flatten().tolist()
        positions += [-1] * (-len(positions) % BLOCK)
        ends.append(len(positions))
    assert len(order) == -(-(experts.numel() + count * (BLOCK - 1)) // BLOCK) * BLOCK
    positions += [-1] * (len(order) - len(positions))
    rows = {position: row for row, position in enumerate(positions)}
    assert offsets.tolist() == ends
    assert order.tolist() == positions
    assert gather.tolist() == [position // shape[1] for position in positions]
    assert slots.flatten().tolist() == [rows.get(at, -1) for at in range(experts.numel())]


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_a_block_of_transformers(family):
    transformers = pytest.importorskip("transformers", minversion="5.0")
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_local_experts": EXPERTS}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, num_experts_per_tok=2, vocab_size=8)
    block = getattr(transformers, f"{family}Model")(config).layers[0].mlp
    module = ef.nn.MoE.from_transformers(block, precision="fp8")
    x = torch.randn(2, 150, WIDTH, requires_grad=True)

    def output_of(run):
        return lambda x: run(x)[0] if family == "GptOss" else run(x)

    assert_within_fp8_error(*(step_of(run, x, output_of(run)) for run in (module, block)))


def test_the_state_dict_and_pickles_move_between_precisions():
    module, plain = layer(), layer(precision=None)
    plain.load_state_dict(module.state_dict())
    x = tokens(module, 5)
    assert "precision='fp8'" in repr(module)
    assert "precision" not in repr(plain)
    del plain.experts.__dict__["precision"]  # as in version 0.1.0
    released = pickle.loads(pickle.dumps(plain))
    assert released.precision is None
    assert not torch.equal(released(x), module(x))
    released.precision = "fp8"
    assert torch.equal(released(x), module(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "must be 'fp8'"),
        ({"quantize": partial(ef.quantize, format="e4m3", block=128)}, "Leave `quantize` out"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        layer(**options)
