"""The dense layers of `ef.nn` with `precision="fp8"`, against fake quantization and 16 bits."""

import copy
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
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
from module_checks import BF16, FP16, FP32, assert_near
from ranks import process_group
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef
from epifuse.arch import Gpu
from epifuse.dispatch.args import precision as precision_module
from epifuse.dispatch.run import fp8_stages

WIDTH, HIDDEN, TOKENS = 256, 384, 200
E4M3 = torch.float8_e4m3fn
KINDS = {
    "linear": ef.nn.Linear,
    "no bias": partial(ef.nn.Linear, bias=False),
    "activated": partial(ef.nn.Linear, activation=torch.tanh),
    "mlp": partial(ef.nn.MLP, activation=torch.tanh),
    "gated": ef.nn.GatedMLP,
    "gated with biases": partial(ef.nn.GatedMLP, activation=nn.GELU(), bias=True),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def layer(kind="gated", device="cpu", dtype=BF16, widths=(WIDTH, HIDDEN), **options):
    return KINDS[kind](*widths, precision="fp8", device=device, dtype=dtype, **options)


def tokens(*rows, device="cpu", dtype=BF16, width=WIDTH):
    return torch.randn(*rows, width, device=device).to(dtype).requires_grad_()


def in_16_bits(module):
    plain = copy.deepcopy(module)
    plain.precision = None
    return plain


def oracle(module, x):
    """Run a layer in float64, with every operand rounded as the documentation says."""
    rows = x.double().reshape(-1, x.shape[-1])

    def linear(part, rows, gradient_dtype=None):
        result = fp8_matmul(rows, part.weight, gradient_dtype)
        return result if part.bias is None else result + part.bias

    if isinstance(module, ef.nn.Linear):
        y = linear(module, rows)
        y = y if module.activation is None else activated(module.activation, y)
    else:
        *first, last = (getattr(module, name) for name in module._names)
        stored = x.dtype if last.in_features % BLOCK else None  # too ragged for the epilogue
        hidden = activated(module._hidden, *(linear(part, rows, stored) for part in first))
        y = linear(last, rounded(hidden, stored) if stored else hidden)
    return y.view(*x.shape[:-1], y.shape[-1])


def step_of(module, x, run=None, incoming=None):
    return step(module if run is None else run, x, [x, *module.parameters()], incoming)


def check(module, x, run=None, dtype=None):
    """Check a first call, a replayed one and one without gradients. Return the results."""
    expected = step_of(module, x, partial(oracle, module))
    actual = step_of(module, x, run)
    assert actual[0].dtype == (dtype or x.dtype)
    assert_same_steps(actual, expected)
    assert all(map(torch.equal, step_of(module, x, run), actual))
    with torch.no_grad():
        assert_same_steps([(module if run is None else run)(x)], expected[:1])
    return actual


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [(0,), (), (1,), (3, 100), (2, 0), (256,)], ids=str)
def test_forward_and_backward(device, kind, rows):
    check(layer(kind, device), tokens(*rows, device=device))


@pytest.mark.parametrize("kind", ["activated", "mlp", "gated with biases"])
@pytest.mark.parametrize("widths", [(40, 72), (200, 128), (131, 259), (128, 1)], ids=str)
def test_any_widths(device, kind, widths):
    check(layer(kind, device, widths=widths), tokens(TOKENS, device=device, width=widths[0]))


def test_a_gated_mlp_of_many_tiles(device):
    check(layer("gated", device, widths=(512, 1280)), tokens(1100, device=device, width=512))


@pytest.mark.parametrize("kind", ["linear", "activated", "gated"])
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_other_dtypes(device, kind, dtype):
    check(layer(kind, device, dtype), tokens(TOKENS, device=device, dtype=dtype))


def test_weights_and_inputs_in_other_layouts(device):
    module = layer("gated", device, widths=(200, 256))
    for part in (module.up_proj, module.down_proj):
        part.weight = nn.Parameter(part.weight.detach().T.contiguous().T)
    check(module, tokens(200, device=device, width=150).detach().T.requires_grad_())


ACTIVATIONS = {
    "gelu": F.gelu,
    "relu squared": lambda x: F.relu(x).square(),
    "linear": lambda x: 2 * x,
    "parameters": nn.LayerNorm(HIDDEN),
    "softmax": nn.Softmax(dim=2),
    "over the batch": lambda x: x + x.mean(0, keepdim=True),
    "over the tokens": lambda x: x + x.mean(1, keepdim=True),
    "by the length": lambda x: x * (x.shape[1] / 100),
    "norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "flipped": lambda x: x.sin() * x.flip(-1),
    "finished by PyTorch": lambda x: torch.lgamma(x.square() + 3),
}


@pytest.mark.parametrize("kind", ["activated", "mlp", "gated"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_against_16_bits(device, kind, name):
    module = layer(kind, device, activation=copy.deepcopy(ACTIVATIONS[name])).to(device)
    x = tokens(2, 100, device=device)
    incoming = 1 + torch.randn_like(module(x))  # so that no sum of gradients cancels
    assert_within_fp8_error(
        step_of(module, x, incoming=incoming), step_of(in_16_bits(module), x, incoming=incoming)
    )


def test_an_activation_chooses_the_results_dtype_and_shape(device):
    module = layer("activated", device, activation=lambda x: x.unflatten(3, (3, -1)).float())
    x = tokens(2, 5, 20, device=device)
    assert_within_fp8_error(step_of(module, x), step_of(in_16_bits(module), x))


@pytest.mark.parametrize("kind", ["linear", "gated"])
@pytest.mark.parametrize(("input_dtype", "dtype"), [(FP32, BF16), (BF16, BF16), (FP32, FP16)])
def test_autocast_quantizes_the_parameters_themselves(device, kind, input_dtype, dtype):
    module, x = layer(kind, device, FP32), tokens(300, device=device, dtype=input_dtype)
    run = torch.autocast(device, dtype)(module)
    check(module, x, run, dtype)
    with saved_tensors() as saved:
        run(x)
    assert not [shape for _, shape in activations_among(saved, module) if WIDTH in shape[1:]]
    assert module(x.float()).dtype == FP32


@pytest.mark.parametrize("learner", ["x", "gate_proj.weight", "up_proj.bias", "down_proj.weight"])
def test_only_a_part_learns(device, learner):
    module = layer("gated", device, activation=torch.tanh, bias=True)
    x = tokens(TOKENS, device=device)
    for name, leaf in [("x", x), *module.named_parameters()]:
        leaf.requires_grad_(name == learner)
    check(module, x)
    with saved_tensors() as saved:
        module(x)
    copies = [shape for dtype, shape in activations_among(saved, module) if dtype == E4M3]
    expected = {"gate_proj.weight": [(WIDTH, 256)], "down_proj.weight": [(HIDDEN, 256)]}
    assert copies == expected.get(learner, [])


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_inputs_are_saved_only_as_transposed_copies(device, compiles):
    torch.compiler.reset()
    module, x = layer("gated", device), tokens(TOKENS, device=device)
    run = torch.compile(module, fullgraph=True) if compiles else module
    with saved_tensors() as saved:
        run(x)
    codes, scales = [(E4M3, (WIDTH, 256)), (E4M3, (HIDDEN, 256))], [(FP32, (2, 2)), (FP32, (3, 2))]
    pre_activations = [(BF16, (TOKENS, HIDDEN))] * 2
    assert Counter(activations_among(saved, module)) == Counter(codes + scales + pre_activations)


def test_a_gated_mlps_epilogues_quantize_all_but_its_inputs():
    from builds import assert_clean

    forward, backward = planned_passes(layer(widths=(1024, 2816)), tokens(4096, width=1024))
    assert kernel_kinds(forward) == [*["quantize"] * 3, "fp8", "quantize", "fp8"]
    assert kernel_kinds(backward) == [
        *["quantize"] * 2,
        *["fp8"] * 2,
        *["quantize"] * 2,
        *["fp8"] * 4,
    ]
    for source in {
        source.text: source for route in forward + backward for source in route.sources
    }.values():
        assert_clean(source)


@pytest.mark.parametrize(
    ("hidden", "activation"), [(1000, F.gelu), (1024, ACTIVATIONS["norm"])], ids=["ragged", "norm"]
)
def test_a_result_that_no_epilogue_can_quantize_is_not_spilled_in_fp32(hidden, activation):
    module = layer("mlp", widths=(512, hidden), activation=activation, bias=False)
    forward, backward = planned_passes(module, tokens(4096, width=512))
    assert kernel_kinds(forward) == [*["quantize"] * 2, "fp8", *["quantize"] * 2, "fp8"]
    assert max(route.plan().workspace_bytes for route in forward + backward) < 4 * 4096 * hidden


def test_a_weights_copy_is_never_stale(device):
    module, x = layer("gated", device), tokens(TOKENS, device=device)
    check(module, x)
    for parameter in module.parameters():
        parameter.data.copy_(parameter.data.flip(0) * 3)  # no version counter sees this write
    check(module, x)


def test_gradients_accumulate(device):
    module, batches = layer("mlp", device, FP32), [tokens(n, device=device) for n in (70, 130)]
    run, parameters = torch.autocast(device, BF16)(module), [*module.parameters()]
    apart = [torch.autograd.grad(run(x).float().square().sum(), parameters) for x in batches]
    for x in batches:
        run(x).float().square().sum().backward()
    for parameter, first, second in zip(parameters, *apart, strict=True):
        assert torch.equal(parameter.grad, first + second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    module, x = layer("gated", device), tokens(2, 100, device=device)
    incoming = torch.randn_like(x)
    _, *expected = step_of(module, x, incoming=incoming)
    checkpoint(module, x, use_reentrant=reentrant).backward(incoming)
    assert all(map(torch.equal, [leaf.grad for leaf in (x, *module.parameters())], expected))


@pytest.mark.parametrize("kind", ["linear", "gated"])
def test_zeros_outliers_and_tiny_gradients(device, kind):
    module, x = layer(kind, device), tokens(3 * BLOCK, device=device)
    with torch.no_grad():
        x[:BLOCK], x[-1, 5] = 0, 1e4
    incoming = 1e-20 * torch.randn_like(module(x))
    actual = step_of(module, x, incoming=incoming)
    assert_same_steps(actual, step_of(module, x, partial(oracle, module), incoming))
    others = slice(BLOCK, -1)  # an outlier spoils no other token
    plain = step_of(in_16_bits(module), x, incoming=incoming)
    assert_within_fp8_error(*([y[others], dx[others]] for y, dx, *_ in (actual, plain)))


@pytest.mark.parametrize("kind", ["linear", "gated"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_infinity_or_a_nan_is_passed_on(device, kind, value):
    module, x = layer(kind, device, FP16), tokens(TOKENS, device=device, dtype=FP16)
    incoming = torch.randn_like(module(x))
    incoming[7, 3] = value
    assert not any(each.isfinite().all() for each in step_of(module, x, incoming=incoming)[1:])
    x.detach()[7, 3] = value
    assert module(x).isfinite().all(1).tolist() == [row != 7 for row in range(TOKENS)]


def test_a_grad_scaler_skips_only_the_step_that_overflows(device):
    module, x = layer("gated", device, FP32), tokens(TOKENS, device=device, dtype=FP32)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-24)
    optimizer, changed = torch.optim.SGD(module.parameters(), 1.0), []
    for _ in range(2):
        before = module.gate_proj.weight.clone()
        with torch.autocast(device, FP16):
            loss = module(x).float().square().mean()
        optimizer.zero_grad(), scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        changed.append(not torch.equal(module.gate_proj.weight, before))
    assert changed == [False, True]
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("kind", ["linear", "activated", "gated with biases"])
@pytest.mark.parametrize("autocast", [False, True])
def test_compiling_for_any_number_of_tokens(device, kind, autocast):
    torch.compiler.reset()
    dtype = FP32 if autocast else BF16
    module, backend = layer(kind, device, dtype), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    run = torch.autocast(device, BF16, enabled=autocast)(compiled)
    for length, stance in ((50, "default"), (128, "fail_on_recompile"), (43, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(module, tokens(3, length, device=device, dtype=dtype), run, BF16)


@pytest.mark.parametrize("backend", ["inductor", "epifuse"])
def test_compiling_a_checkpoint_of_ragged_layers(device, backend):
    torch.compiler.reset()
    module, x = layer("mlp", device, widths=(200, 72)), tokens(TOKENS, device=device, width=200)
    run = partial(checkpoint, module, use_reentrant=False)
    check(module, x, torch.compile(lambda x: run(x), fullgraph=True, backend=backend))


def test_an_exported_layer_keeps_its_precision():
    module, x = layer(), tokens(TOKENS)
    exported = torch.export.export(module, (x,)).module()
    assert all(map(torch.equal, step_of(exported, x), step_of(module, x)))


def test_quantizing_counts_no_flops():
    module, x = layer(), tokens(256)
    with FlopCounterMode(display=False) as counter:
        module(x).sum().backward()
    assert counter.get_total_flops() == 9 * 2 * 256 * WIDTH * HIDDEN


@pytest.mark.gpu
def test_a_graph_follows_new_weights_with_the_same_bits():
    module, x = layer("gated with biases", "cuda"), tokens(TOKENS, device="cuda")
    run = partial(step_of, module, x, incoming=torch.randn_like(x))
    graph, results = in_cuda_graph(run)
    for leaf in (x, *module.parameters()):
        leaf.detach().mul_(-1.5)
    graph.replay()
    assert all(map(torch.equal, results, run()))


def parallel_steps(rank, ranks, device, folder):
    with process_group(rank, ranks, device, folder):
        torch.manual_seed(0)
        alone = layer("gated with biases", device, FP32).bfloat16().float()
        replicated, sharded = copy.deepcopy(alone), copy.deepcopy(alone)
        mesh, policy = init_device_mesh(device, (ranks,)), MixedPrecisionPolicy(BF16, FP32)
        fully_shard(sharded, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        wrapped = nn.parallel.DistributedDataParallel(replicated)
        for _ in range(2):
            batches = [tokens(TOKENS, device=device) for _ in range(ranks)]
            with torch.autocast(device, BF16):
                losses = [alone(x).float().square().sum() / ranks for x in batches]
                losses += [run(batches[rank]).float().square().sum() for run in (wrapped, sharded)]
            sum(losses).backward()
            parameters = (module.parameters() for module in (alone, replicated, sharded))
            for expected, replica, shard in zip(*parameters, strict=True):
                assert_near(replica.grad, expected.grad, FP32)
                assert_near(shard.grad.full_tensor(), expected.grad, BF16)


def test_ddp_and_fsdp(device, tmp_path):
    if device == "cuda":
        parallel_steps(0, 1, device, tmp_path)
    else:
        torch.multiprocessing.spawn(parallel_steps, (2, device, tmp_path), nprocs=2)


def test_layers_that_are_called_one_by_one_stay_in_fp8():
    module, x, seen = layer(), tokens(TOKENS), []
    plain = step_of(in_16_bits(module), x)
    module.up_proj.register_forward_hook(lambda *call: seen.append(call[2]))
    with saved_tensors() as saved:
        assert_within_fp8_error(step_of(module, x), plain)
    assert_same_steps(seen, [fp8_matmul(x, module.up_proj.weight)])
    assert sum(tensor.dtype == E4M3 for tensor in saved) == 3


def test_a_layer_under_an_adapter_stays_in_fp8():
    peft = pytest.importorskip("peft")
    module, x = layer(), tokens(TOKENS)
    plain = in_16_bits(module)(x)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["down_proj"]), module)
    down = module.down_proj
    expected = fp8_matmul(F.silu(module.gate_proj(x)) * module.up_proj(x), down.base_layer.weight)
    assert_same_steps([module(x)], [expected])
    module(x).sum().backward()
    assert down.lora_B["default"].weight.grad.any()
    module.precision = None
    assert_near(module(x), plain, BF16)


def test_an_mlp_obeys_the_precision_of_one_layer():
    module, x = ef.nn.MLP(WIDTH, HIDDEN, dtype=BF16), tokens(TOKENS)
    module.fc2 = ef.nn.Linear(HIDDEN, WIDTH, dtype=BF16, precision="fp8")
    assert torch.equal(module(x), module.fc2(F.gelu(module.fc1(x))))


@pytest.mark.parametrize("kind", ["linear", "activated", "mlp", "gated"])
def test_the_state_dict_and_pickles_move_between_precisions(kind):
    modules, x = [], tokens(5)
    for precision in ("fp8", None):
        torch.manual_seed(0)
        modules.append(KINDS[kind](WIDTH, HIDDEN, dtype=BF16, precision=precision))
    module, plain = modules
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert "precision='fp8'" in module.extra_repr()
    assert "precision" not in repr(plain)
    assert torch.equal(pickle.loads(pickle.dumps(module))(x), module(x))
    assert torch.equal(in_16_bits(module)(x), plain(x))

    released = copy.deepcopy(plain)
    del released.__dict__["precision" if isinstance(plain, ef.nn.Linear) else "_precision"]
    released = pickle.loads(pickle.dumps(released))
    assert repr(released) == repr(plain)
    assert torch.equal(released(x), plain(x))
    released.precision = "fp8"
    assert torch.equal(released(x), module(x))


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(precision_module, "gpu_of", lambda device: Gpu.named("sm_80"))
    check_runs_fp8 = partial(precision_module.check_runs_fp8, torch.device("cuda"))
    monkeypatch.setattr(fp8_stages, "check_runs_fp8", lambda _, config: check_runs_fp8(config))
    with pytest.raises(RuntimeError, match=r"Hopper GPU.*sm_80"):
        layer(widths=(24, 56))(tokens(5, width=24))


def with_a_quantized_weight():
    module = layer("linear")
    module.weight = nn.Parameter(ef.quantize(module.weight.detach(), "nf4", 64), False)
    module(tokens(5))


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: ef.nn.Linear(4, 4, precision="e4m3"), ValueError, "must be 'fp8'"),
        (lambda: ef.nn.MLP(4, 4, precision=E4M3), ValueError, "must be 'fp8'"),
        (lambda: setattr(layer(), "precision", "bf16"), ValueError, "must be 'fp8'"),
        (lambda: layer()(tokens(5, dtype=FP32)), TypeError, "do not pair"),
        (lambda: layer()(tokens(5, width=7)), ValueError, "the module takes"),
        (with_a_quantized_weight, TypeError, "quantizes its own weight"),
    ],
)
def test_bad_arguments(act, error, message):
    with pytest.raises(error, match=message):
        act()
