"""`options={"precision": "fp8"}`: its values, the layers that it takes, and its kernels."""

import functools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from backend import compiled_without_codegen, results_and_gradients
from fake_fp8 import assert_errs_as_the_recipe, error, in_fake_fp8
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import epifuse as ef
from epifuse.arch import Gpu
from epifuse.backend import passes
from epifuse.backend.entry import compile_graph
from epifuse.dispatch.args import precision
from epifuse.ir.graph import Program

E4M3 = torch.float8_e4m3fn
WIDTH, HIDDEN = 128, 384
HOPPER = ef.Config(arch="sm_90")


def in_fp8(function, target, **options):
    return compiled_without_codegen(function, target.config(), "fp8", **options)


def weight(target, *shape, dtype=torch.bfloat16):
    """Each block has its own size, so that a scale in the wrong place shows."""
    ramps = [torch.linspace(0.5, 2, size, device=target.device) for size in shape]
    values = target.normal(*shape, dtype=torch.float32) * torch.outer(*ramps)
    return (values / shape[1] ** 0.5).to(dtype)


def assert_equals_the_recipe(compiled, function, inputs, trains=True):
    """Check a single layer, whose codes are the recipe's. Only the results' rounding remains."""
    wide = [x.double() for x in inputs]
    expected = results_and_gradients(in_fake_fp8(function), wide, trains)
    for ours, theirs in zip(results_and_gradients(compiled, inputs, trains), expected, strict=True):
        assert error(ours, theirs) < 2**-8


def assert_follows_the_recipe(compiled, function, inputs):
    wide = [x.double() for x in inputs]
    runs = (compiled, inputs), (in_fake_fp8(function), wide), (function, wide)
    for tensors in zip(*(results_and_gradients(*run) for run in runs), strict=True):
        assert_errs_as_the_recipe(*tensors)


def calls(graph):
    """Return the Program and the node of each fused call, and check that no other call remains."""
    assert not [node for node in graph.nodes if "fp8" in str(node.target) and node.args]
    nodes = graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)
    return [(Program.from_text(node.args[4]), node) for node in nodes]


def copies(graph, standalone):
    """Return the shapes of the codes that each quantizer stores, or else each matmul."""
    shapes = (
        [tuple(result.shape) for result in node.meta["val"] if result.dtype is E4M3]
        for program, node in calls(graph)
        if any(program.find("acc")) != standalone
    )
    return [*filter(None, shapes)]


def saved(function, *inputs):
    """Count the matrices that a call saves, apart from its inputs and from scales."""
    tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: tensors.append(x) or x, lambda x: x):
        function(*inputs)
    given = {x.data_ptr() for x in inputs}
    new = (x for x in tensors if x.data_ptr() not in given and x.numel() >= 128 * 64)
    return Counter((x.dtype, x.numel()) for x in new)


def gated(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def gated_inputs(target, *tokens, dtype=torch.bfloat16):
    shapes = (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    weights = [weight(target, *shape, dtype=dtype) for shape in shapes]
    return [
        each.requires_grad_() for each in (target.normal(*tokens, WIDTH, dtype=dtype), *weights)
    ]


LAYERS = {
    "linear": F.linear,
    "inputs first": lambda x, w, bias: torch.addmm(bias, x.flatten(0, -2), w.T),
    "column-major x": lambda x, w, bias: F.linear(x.flatten(0, -2).T.contiguous().T, w) + bias,
    "a slice of the weight": lambda x, w, bias: F.linear(x, w[128:], bias[128:]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_s_three_matmuls_equal_the_recipe(target, name):
    w = weight(target, HIDDEN, 256)
    w = w.T.contiguous().T if name == "inputs first" else w
    inputs = [weight(target, 150, 256).view(3, 50, 256), w, target.normal(HIDDEN) / 64]
    compiled = in_fp8(lambda *args: LAYERS[name](*args), target)
    assert_equals_the_recipe(compiled, LAYERS[name], inputs)
    assert not compiled.left


def linear(x, w):
    return F.linear(x, w)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trains", [True, False])
def test_widths_need_not_be_whole_blocks(target, dtype, trains):
    inputs = [target.normal(70, 208, dtype=dtype), weight(target, 336, 208, dtype=dtype)]
    assert_equals_the_recipe(in_fp8(linear, target), linear, inputs, trains)


def test_one_graph_serves_any_number_of_tokens(target):
    compiled, (_, *weights) = in_fp8(gated, target), gated_inputs(target, 1)

    def marked(x, *weights):
        torch._dynamo.mark_dynamic(x, [0, 1])
        return compiled(x, *weights)

    for tokens in (3, 70), (2, 64), (2, 9), (4, 128), (5, 131):
        assert_follows_the_recipe(marked, gated, [target.normal(*tokens, WIDTH), *weights])
    assert len(compiled.graphs) == 2


def test_a_single_token(target):
    inputs = [target.normal(1, WIDTH), weight(target, HIDDEN, WIDTH)]
    ours = results_and_gradients(in_fp8(linear, target), inputs)
    wide = [x.double() for x in inputs]
    recipe, exact = (results_and_gradients(f, wide) for f in (in_fake_fp8(linear), linear))
    assert max(map(error, ours[:2], recipe[:2])) < 2**-8
    # On a GPU, PyTorch may turn this wgrad into an outer product before the backend sees it.
    assert min(error(ours[2], recipe[2]), error(ours[2], exact[2])) < 2**-8


def test_a_gated_mlp_quantizes_each_tensor_once_and_where_it_is_computed(target):
    compiled, inputs = in_fp8(gated, target), gated_inputs(target, 2, 100)
    assert_follows_the_recipe(compiled, gated, inputs)
    forward, backward = compiled.graphs
    narrow, wide = [(200, WIDTH), (WIDTH, 256)], [(200, HIDDEN), (HIDDEN, 256)]
    first, second = (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    assert copies(forward, standalone=True) == [narrow, [first, first], [second]]
    assert copies(forward, standalone=False) == [wide]
    assert copies(backward, standalone=True) == [narrow, [first], [second, second]]
    assert copies(backward, standalone=False) == [2 * wide]
    assert saved(compiled, *inputs) == {
        (E4M3, WIDTH * 256): 1,
        (E4M3, HIDDEN * 256): 1,
        (torch.bfloat16, 200 * HIDDEN): 2,
    }


def test_a_frozen_weight_needs_no_transposed_activation(target):
    compiled, (x, *weights) = in_fp8(gated, target), gated_inputs(target, 200)
    inputs = x, *(w.detach() for w in weights)
    assert saved(compiled, *inputs) == {(torch.bfloat16, 200 * HIDDEN): 2}
    assert [copies(graph, standalone=False) for graph in compiled.graphs] == [
        [[(200, HIDDEN)]],
        [2 * [(200, HIDDEN)]],
    ]


def test_a_quantizer_computes_the_norm_s_scaling(target):
    def layer(x, gain, w):
        scaled = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
        return F.linear(gain * scaled.to(x.dtype), w)

    compiled = in_fp8(layer, target)
    inputs = [target.normal(3, 50, 256), target.normal(256), weight(target, HIDDEN, 256)]
    assert_follows_the_recipe(compiled, layer, inputs)
    _, quantizer = calls(compiled.graphs[0])[0]
    assert sorted(loaded.meta["val"].numel() for loaded in quantizer.args[1]) == [150, 256, 38400]


@pytest.mark.parametrize("width", [256, 1536, 4096])
def test_a_norm_between_two_layers(target, width):
    """A row takes one tile, a cluster of tiles, or a kernel after the matmul."""

    def layers(x, residual, first, gain, second):
        stream = residual + F.linear(x, first)
        return stream, F.linear(F.rms_norm(stream, [width], gain, eps=1e-6), second)

    inputs = [target.normal(3, 50, 256), target.normal(3, 50, width), weight(target, width, 256)]
    inputs += [target.normal(width), weight(target, 256, width)]
    assert_follows_the_recipe(in_fp8(layers, target), layers, inputs)


def test_a_weight_that_is_used_twice_and_in_both_orientations(target):
    def layers(x, w):
        return F.linear(F.linear(x, w).tanh() @ w, w)

    compiled, inputs = in_fp8(layers, target), [target.normal(100, 256), weight(target, 384, 256)]
    assert_follows_the_recipe(compiled, layers, inputs)
    for graph in compiled.graphs:
        of_weights = [shapes for shapes in copies(graph, standalone=True) if (384, 256) in shapes]
        assert of_weights == [[(384, 256), (256, 384)]]


@pytest.mark.parametrize("chosen", [0, 70])
def test_a_number_of_tokens_that_depends_on_values(target, chosen):
    def expert(x, w):
        return F.linear(x[x[:, 0] > 0], w)

    x, w = target.normal(150, 256), weight(target, 256, 256).requires_grad_()
    x[:, 0] = torch.where(torch.arange(150, device=target.device) < chosen, 1, -1)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = results_and_gradients(in_fp8(expert, target, fullgraph=True), [x, w])
    recipe = results_and_gradients(in_fake_fp8(expert) if chosen else expert, [x, w])
    for actual, expected in zip(ours, recipe, strict=True):
        assert error(actual, expected) < 2**-8 if chosen else torch.equal(actual, expected)


PROLOGUES = {
    "for each sequence": lambda x, y: x * y[:, :1],
    "for each position": lambda x, y: x * y[:1],
    "whole blocks": lambda x, y: torch.cat([x[..., :128], y[..., 128:].tanh()], -1),
    "rotated halves": lambda x, y: y + x.unflatten(-1, (-1, 2, 32)).flip(-2).flatten(2),
    "narrow parts": lambda x, y: torch.cat([x[..., :64], y[..., 64:].tanh()], -1),
    "tokens first": lambda x, y: (x * y).transpose(0, 1),
    "heads first": lambda x, y: (x + y).view(3, 2, 50, 128).transpose(1, 2).flatten(2),
}


@pytest.mark.parametrize("follows_a_matmul", [False, True])
@pytest.mark.parametrize("name", PROLOGUES)
def test_any_work_ahead_of_a_layer_gives_the_right_copies(target, name, follows_a_matmul):
    def layer(x, y, first, second):
        x = F.linear(x, first) if follows_a_matmul else x + first[0]
        return F.linear(PROLOGUES[name](x, y), second)

    inputs = [*(target.normal(3, 50, 256) for _ in "xy"), *(weight(target, 256, 256) for _ in "12")]
    compiled = in_fp8(layer, target)
    assert_follows_the_recipe(compiled, layer, inputs)
    assert all(map(calls, compiled.graphs))


def adapted(x, w, down, up):
    return F.linear(x, w) + F.linear(F.linear(x, down), up) * 2


def test_the_fp8_matmuls_come_after_their_lora_tails_and_take_the_epilogue(target):
    def mlp(x, gate, up, down, *adapters):
        return F.linear(
            F.silu(adapted(x, gate, *adapters[:2])) * adapted(x, up, *adapters[2:]), down
        )

    adapters = [weight(target, *shape) for shape in 2 * [(16, WIDTH), (HIDDEN, 16)]]
    compiled = in_fp8(mlp, target)
    assert_follows_the_recipe(compiled, mlp, [*gated_inputs(target, 2, 100), *adapters])
    (gating,) = (
        names
        for names in compiled.fused
        if "aten.silu.default" in names and "aten.silu_backward.default" not in names
    )
    assert gating.count("epifuse.fp8_mm.default") == 2
    assert "aten.mm.default" not in gating


SUMS = {
    "a term twice": lambda base, tail: (base + base) + tail,
    "broadcast": lambda base, tail: base[:, None] + tail[None],
    "a partial sum that is read": lambda base, tail: ((part := base + 1) + tail) * part,
    "truncated": lambda base, tail: base + tail.int(),
}


@pytest.mark.parametrize("name", SUMS)
def test_only_a_plain_sum_is_reordered(target, name):
    def layer(x, w, narrow, up):
        return SUMS[name](F.linear(x, w), F.linear(narrow, up))

    inputs = [target.normal(40, WIDTH), weight(target, 256, WIDTH)]
    inputs += [target.grid(40, 16), target.grid(256, 16)]
    assert_equals_the_recipe(in_fp8(layer, target), layer, inputs, trains=False)


def test_autocast_quantizes_the_parameters_themselves(target):
    def cast(*inputs):
        with torch.autocast(target.device, torch.bfloat16):
            return gated(*inputs)

    compiled, inputs = in_fp8(cast, target), gated_inputs(target, 2, 100, dtype=torch.float32)
    assert_follows_the_recipe(compiled, gated, inputs)
    assert sum(saved(compiled, *inputs).values()) == 4
    for graph in compiled.graphs:
        assert not [node for node in graph.nodes if "convert_element_type" in str(node.target)]
    assert len(copies(compiled.graphs[0], standalone=True)) == 3


def _saves_matmuls(_, op, *__, **___):
    is_matmul = op is torch.ops.aten.mm.default
    return CheckpointPolicy.MUST_SAVE if is_matmul else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_checkpoint_saves_no_copy(target, is_selective):
    contexts = functools.partial(create_selective_checkpoint_contexts, _saves_matmuls)
    options = {"context_fn": contexts} if is_selective else {}

    def checkpointed(*inputs):
        return checkpoint(gated, *inputs, use_reentrant=False, **options)

    compiled, inputs = in_fp8(checkpointed, target), gated_inputs(target, 2, 100)
    assert_follows_the_recipe(compiled, gated, inputs)
    assert saved(compiled, *inputs) == ({(torch.bfloat16, 200 * HIDDEN): 2} if is_selective else {})
    assert copies(compiled.graphs[0], standalone=False) == [[(200, HIDDEN)]]


def test_a_weight_s_copy_is_never_stale(target):
    compiled, inputs = (
        in_fp8(linear, target),
        [target.normal(70, WIDTH), weight(target, 256, WIDTH)],
    )
    with torch.no_grad():
        before = compiled(*inputs)
        inputs[1].data.mul_(-2)  # this leaves the tensor's version as it was
        assert torch.equal(compiled(*inputs), -2 * before)


def test_zeros_outliers_and_tiny_gradients(target):
    x, w = target.normal(300, 256), weight(target, 256, 256)
    x[:128], x[200, 5] = 0, 1e4

    def layer(x, w):
        return F.linear(x, w) * 2**-60

    assert_equals_the_recipe(in_fp8(layer, target), layer, [x, w])


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_in_a_gradient_reaches_every_weight(target, bad):
    inputs = gated_inputs(target, 200)
    y = in_fp8(gated, target)(*inputs)
    cotangent = torch.ones_like(y)
    cotangent[150, 7] = bad
    assert not any(grad.isfinite().all() for grad in torch.autograd.grad(y, inputs, cotangent))


@pytest.mark.parametrize("broken", ["fuse_matmuls", "fuse_quantizers"])
def test_unfused_operators_give_the_same_values(target, broken, monkeypatch, caplog):
    monkeypatch.setattr(passes, broken, lambda *_: 1 / 0)
    inputs = [target.normal(150, 256), weight(target, HIDDEN, 256), target.normal(HIDDEN) / 64]
    assert_equals_the_recipe(in_fp8(lambda *args: F.linear(*args), target), F.linear, inputs)
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


def test_an_error_in_the_rewrite_is_not_survived(cpu, monkeypatch):
    monkeypatch.setattr(passes, "to_fp8", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        in_fp8(gated, cpu)(*gated_inputs(cpu, 8))


def test_inductor_runs_it_with_default_options_and_caches_each_precision_apart(target):
    inputs = [target.normal(150, 512), weight(target, 512, 512)]
    for options in {}, {"precision": "fp8"}, {"precision": "fp8"}:
        torch.compiler.reset()
        compiled = torch.compile(linear, backend=compile_graph, options=options)
        if options:
            assert_equals_the_recipe(compiled, linear, inputs)
        else:
            assert error(results_and_gradients(compiled, inputs)[0], linear(*inputs)) < 2**-8


def test_inductor_compiles_a_gated_mlp_once_and_generates_no_kernel(target):
    torch.compiler.reset()
    options = {"precision": "fp8", "config": target.config()}
    compiled = torch.compile(gated, backend=compile_graph, options=options)
    _, *weights = gated_inputs(target, 1)

    def marked(x, *weights):
        torch._dynamo.mark_dynamic(x, 0)
        return compiled(x, *weights)

    def check(tokens):
        assert_follows_the_recipe(marked, gated, [target.normal(tokens, WIDTH), *weights])

    _, codes = run_and_get_code(check, 200)
    assert [code.count("= epifuse_call") for code in codes] == [5, 7]
    assert not any("async_compile.cpp" in code or "triton.jit" in code for code in codes)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(60)
        check(256)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def reasons(function, *inputs):
    """Return why each matmul is not in fp8, by its N and K in the forward pass."""
    report = ef.explain(function, *inputs, config=HOPPER, precision="fp8")
    for entry in report.matmuls:
        assert entry.in_fp8 != bool(entry.why_not_fp8)
    forward = [entry for entry in report.matmuls if entry.graph == "forward"]
    in_fp8 = [sum(len(e.sizes) for e in part if e.in_fp8) for part in (forward, report.matmuls)]
    assert in_fp8[1] == 3 * in_fp8[0]
    return {sizes[-2:]: entry.why_not_fp8 for entry in forward for sizes in entry.sizes}


IDS = torch.zeros(8192, dtype=torch.int64, device="meta")
HEADS = {
    "softmax": (1024, lambda x, w: (F.linear(x, w).float() / 30).tanh().log_softmax(-1)),
    "top-k": (1024, lambda x, w: F.linear(x, w).sigmoid().topk(2).values),
    "tied": (1024, lambda x, w: F.linear(x + F.embedding(IDS, w), w)),
    "vocabulary": (32000, F.linear),
    "fused loss": (32000, lambda x, w: F.cross_entropy(F.linear(x, w), IDS)),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads_and_routers_stay_in_16_bits(name):
    width, head = HEADS[name]
    inputs = meta(8192, 2048), meta(512, 2048), meta(width, 512)
    found = reasons(lambda x, w, last: head(F.linear(x, w), last), *inputs)
    assert found.pop((512, 2048)) is None
    assert "output head" in found[width, 512]


def test_a_last_lora_tail_is_not_taken_for_a_head():
    inputs = meta(8192, 2048), meta(2048, 2048), meta(16, 2048), meta(2048, 16)
    found = reasons(lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b), *inputs)
    assert "too small" in found[2048, 16]


def test_a_head_is_known_by_its_name():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(512, 512) for name in ("body", "lm_head")})
    model.to("meta", torch.bfloat16)
    report = ef.explain(
        lambda x: model.lm_head(model.body(x)), meta(64, 512), config=HOPPER, precision="fp8"
    )
    assert [entry.in_fp8 for entry in report.matmuls if entry.graph == "forward"] == [True, False]
    assert "not    in fp8, because it is an output head" in str(report)
    assert "3 run in fp8, with 3 standalone quantizers" in str(report)


def test_small_layers_stay_in_16_bits_unless_they_share_an_input():
    def block(x, y, q, k, lone, adapter):
        scores = F.linear(x, q)[None, :, :128] @ F.linear(x, k).T[None]
        return scores, F.linear(y, lone), F.linear(x, adapter)

    weights = meta(512, 512), meta(128, 512), meta(256, 768), meta(16, 512)
    assert reasons(block, meta(64, 512), meta(64, 768), *weights) == {
        (512, 512): None,
        (128, 512): None,
        (256, 768): "it is too small to gain",
        (16, 512): "it is too small to gain",
        (64, 128): "it is not a linear layer's",
    }


def test_a_layer_of_epifuse_is_reported_in_its_own_precision():
    def report(precision):
        layer = ef.nn.Linear(512, 512, device="meta", dtype=torch.bfloat16, precision=precision)
        return str(ef.explain(layer, meta(64, 512), config=HOPPER, precision="fp8"))

    assert "needs its own precision='fp8'" in report(None)
    assert "in fp8, because" not in report("fp8")


def test_a_model_in_fp32_gets_a_warning_and_a_reason():
    inputs = (meta(size, 512, dtype=torch.float32) for size in (64, 512))
    with pytest.warns(UserWarning, match="torch.autocast"):
        assert "float32" in reasons(linear, *inputs)[512, 512]


def test_the_plan_for_a_real_mlp_stores_no_hidden_value_twice():
    inputs = meta(4, 2048, 4096), meta(14336, 4096), meta(14336, 4096), meta(4096, 14336)
    report = ef.explain(gated, *inputs, config=HOPPER, precision="fp8")
    quantizing = [entry for entry in report.matmuls if "quantize" in entry.fused]
    assert [entry.graph for entry in quantizing] == ["forward", "backward"]
    assert all(len(entry.plan.kernels) == 1 for entry in (*report.matmuls, *report.quantizers))
    assert (8192, 14336) not in [sizes for entry in report.quantizers for sizes in entry.sizes]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp4"}, "must be 'fp8'"),
        ({"precision": "fp8", "cpp_wrapper": True}, "needs Inductor's setting `cpp_wrapper`"),
    ],
)
def test_bad_options_are_refused(cpu, options, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(gated, backend=compile_graph, options=options)(*gated_inputs(cpu, 8))


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(precision, "gpu_of", lambda _: Gpu.named("sm_80"))
    with torch._subclasses.FakeTensorMode():
        inputs = [torch.empty(512, 512, dtype=torch.bfloat16, device="cuda")] * 2
    with pytest.raises(RuntimeError, match="Hopper"):
        compile_graph(torch.fx.symbolic_trace(linear), inputs, options={"precision": "fp8"})
