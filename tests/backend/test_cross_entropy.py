"""A linear layer and its cross-entropy become the fused loss, and nothing else does."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from backend import REFERENCE, compiled_without_codegen
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import epifuse as ef
from epifuse.backend.rewrites.cross_entropy import fuse_cross_entropy
from epifuse.backend.rewrites.returned_logits import reattaching

BF16, CLASSES, WIDTH = torch.bfloat16, 72, 16
H100 = ef.Config(arch="sm_90")


def problem(dtype=torch.float32, tokens=(3, 7), classes=CLASSES, width=WIDTH, device="cpu"):
    shapes = (*tokens, width), (classes, width), (classes,)
    leaves = (torch.randn(shape, dtype=dtype, device=device) / 2 for shape in shapes)
    target = torch.randint(classes, tokens, device=device)
    return *(leaf.requires_grad_() for leaf in leaves), target


def rewritten(function, config=REFERENCE, **options):
    """Compile `function` with this rewrite alone. The result's `reasons` has the outcomes."""

    def backend(module, example_inputs):
        outcomes, returned = fuse_cross_entropy(module, config)
        run.reasons += [reason for _, reason in outcomes]
        module.graph.lint()
        compiled = torch._dynamo.lookup_backend("aot_eager")(module, example_inputs)
        return reattaching(compiled, returned)

    def run(*args):
        return compiled(*args)

    torch.compiler.reset()
    compiled, run.reasons = torch.compile(function, backend=backend, **options), []
    return run


def with_gradients(function, *inputs):
    """Return the loss, and the gradient of a multiple of it for each input that gets one."""
    loss, leaves = function(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    if not loss.requires_grad:
        return [loss]
    cotangent = torch.linspace(0.3, 2, loss.numel(), device=loss.device).view(loss.shape)
    gradients = torch.autograd.grad(loss, leaves, cotangent.to(loss.dtype), allow_unused=True)
    return [loss, *(gradient for gradient in gradients if gradient is not None)]


def check(compiled, function, inputs):
    actual, expected = (with_gradients(each, *inputs) for each in (compiled, function))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def flat_loss(logits, target, **options):
    return F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)


def plain(x, w, b, t):
    return flat_loss(F.linear(x, w, b), t)


def shifted(x, w, b, t):
    logits = F.linear(x, w).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), t[..., 1:].reshape(-1))


def reshaped_then_sliced(x, w, b, t):
    logits = F.linear(x.flatten(0, 1), w, b)
    return flat_loss(logits.view(*t.shape, -1)[1:, ::2], t[1:, ::2])


def shape_read_later(x, w, b, t):
    logits = F.linear(x[:, 1:], w, b)[:, 1:]
    return flat_loss(logits, t[:, 2:], reduction="sum") / logits.numel() * logits.shape[1]


def scaled_in_place(x, w, b, t):
    logits = F.linear(x, w, b)
    logits /= 0.7
    return flat_loss(logits, t)


def targets_written_between(x, w, b, t):
    logits, t = F.linear(x, w, b), t.clone()
    t[0] = -100
    return flat_loss(logits, t.masked_fill_(t < 9, -100)) + x.square().mean()


def layer_without_grad(x, w, b, t):
    with torch.no_grad():
        logits = F.linear(x, w, b)
    return flat_loss(logits, t) * b.sum()


def loss_without_grad(x, w, b, t):
    logits = F.linear(x, w, b)
    with torch.no_grad():
        return flat_loss(logits, t)


def updated_after(x, w, b, t):
    return flat_loss(F.linear(x, w, b), t, reduction="none").mul_(2)


class CappedHead(torch.nn.Module):
    """With `dynamic=True`, Dynamo makes a module's floats symbolic."""

    def __init__(self, cap):
        super().__init__()
        self.cap, self.scale = cap, 0.6
        self.loss = torch.nn.CrossEntropyLoss(label_smoothing=0.2, ignore_index=5)

    def forward(self, x, w, b, t):
        logits = F.linear(x, w, b) * self.scale
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        return self.loss(logits.transpose(1, 2), t)


CLASS_WEIGHT = torch.linspace(0.1, 2, CLASSES)
FUSED = {
    "matmul": lambda x, w, b, t: flat_loss(x @ w.T, t),
    "mm, and then a bias": lambda x, w, b, t: flat_loss(b + x[0].mm(w.t()), t[0]),
    "classes second": lambda x, w, b, t: F.cross_entropy(
        F.linear(x, w, b).permute(0, 2, 1).contiguous(), t, reduction="none"
    ),
    "tokens permuted": lambda x, w, b, t: flat_loss(F.linear(x, w).transpose(0, 1), t.T),
    "last token": lambda x, w, b, t: F.cross_entropy(F.linear(x, w)[:, -1], t[:, -1]),
    "nll_loss": lambda x, w, b, t: F.nll_loss(
        F.log_softmax(F.linear(x, w, b), dim=-1, dtype=torch.float32).mT, t, CLASS_WEIGHT
    ),
    "every option": lambda x, w, b, t: flat_loss(
        F.linear(x, w, b),
        t // 9,
        weight=CLASS_WEIGHT,
        ignore_index=3,
        reduction="sum",
        label_smoothing=0.1,
    ),
    "all ignored": lambda x, w, b, t: flat_loss(F.linear(x, w, b), t * 0, ignore_index=0),
    "soft cap": lambda x, w, b, t: flat_loss(3 * torch.tanh(F.linear(x, w, b) / 3), t),
    "any tanh": lambda x, w, b, t: flat_loss((F.linear(x, w, b) * 0.4).tanh() * -5 / 2, t),
    "tied": lambda x, w, b, t: plain(x + F.embedding(t, w), w, b, t.roll(1)),
    "frozen weight": lambda x, w, b, t: plain(x, w.detach(), b, t),
    "checkpointed": lambda *inputs: checkpoint(shifted, *inputs, use_reentrant=False),
    "scale of a module": CappedHead(cap=None),
    "cap of a module": CappedHead(cap=2.5),
    **{
        function.__name__: function
        for function in (
            *(plain, shifted, reshaped_then_sliced, shape_read_later, scaled_in_place),
            *(targets_written_between, layer_without_grad, loss_without_grad, updated_after),
        )
    },
}


@pytest.mark.parametrize("name", FUSED)
def test_the_loss_and_its_gradients_are_unchanged(name):
    compiled = rewritten(FUSED[name], fullgraph=True)
    check(compiled, FUSED[name], problem())
    assert compiled.reasons == [None]


@pytest.mark.parametrize(
    "name",
    [
        *("shifted", "reshaped_then_sliced", "shape_read_later", "classes second"),
        *("checkpointed", "scale of a module", "cap of a module"),
    ],
)
def test_any_number_of_tokens_shares_one_graph(name):
    compiled = rewritten(FUSED[name], fullgraph=True, dynamic=True)
    check(compiled, FUSED[name], problem(tokens=(4, 7)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, FUSED[name], problem(tokens=(5, 11)))
    assert set(compiled.reasons) == {None}


@pytest.mark.parametrize("caps", [(None, None), (2.5, 4.0)])
def test_a_changed_scale_or_cap_is_followed(caps):
    head = CappedHead(cap=None)
    compiled = rewritten(head, dynamic=True)
    for scale, cap in zip((0.6, 1.3), caps, strict=True):
        head.scale, head.cap = scale, cap
        check(compiled, head, problem())


def written_between(write):
    def function(x, w, b, t):
        x = x * 1
        logits = F.linear(x, w.detach(), b)
        write(x)
        return flat_loss(logits, t)

    return function


def also_read(x, w, b, t):
    logits = F.linear(x, w, b).float()
    return flat_loss(logits, t) + logits.logsumexp(-1).square().mean()


def bias_alone_trains(x, w, b, t):
    with torch.no_grad():
        logits = F.linear(x, w)
    return flat_loss(logits + b, t)


def loss_of(change):
    return lambda x, w, b, t: flat_loss(change(F.linear(x, w), b), t)


LEFT = {
    "also read": (also_read, "something else reads"),
    "probabilities": (
        lambda x, w, b, t: F.cross_entropy(F.linear(x[0], w), b.softmax(0).expand(7, -1).detach()),
        "probabilities",
    ),
    "add_": (written_between(lambda x: x.add_(1)), "written to"),
    "setitem of a view": (written_between(lambda x: x[0].__setitem__(0, 1)), "written to"),
    "inplace=True": (written_between(lambda x: F.relu(x, True)), "written to"),
    "foreach": (written_between(lambda x: torch._foreach_mul_([x], 2)), "written to"),
    "bias alone trains": (bias_alone_trains, "only a bias"),
    "relu": (loss_of(lambda z, b: z.relu()), "`relu`"),
    "tensor scale": (loss_of(lambda z, b: z * b), "`mul`"),
    "reciprocal": (loss_of(lambda z, b: 1 / z.tanh()), "`truediv`"),
    "floor": (loss_of(lambda z, b: z.div(2, rounding_mode="floor")), "`div`"),
    "add with alpha": (loss_of(lambda z, b: z.add(b, alpha=2)), "`add`"),
    "bias after a scale": (loss_of(lambda z, b: z * 2 + b), "`add`"),
    "bias of each token": (loss_of(lambda z, b: z + b[:7, None]), "one entry for each class"),
    "two tanhs": (loss_of(lambda z, b: z.tanh().tanh()), "`tanh`"),
    "scale after softmax": (loss_of(lambda z, b: z.log_softmax(-1) * 2), "`mul`"),
    "softmax over tokens": (loss_of(lambda z, b: z.log_softmax(1)), "`log_softmax`"),
    "classes reordered": (loss_of(lambda z, b: z[..., b.argsort()]), "`getitem`"),
    "float64": (loss_of(lambda z, b: z.double()), "`double`"),
    "some classes": (
        lambda x, w, b, t: flat_loss(F.linear(x, w)[..., :64], t // 2),
        "`getitem`",
    ),
    "classes split": (
        lambda x, w, b, t: F.cross_entropy(F.linear(x[0], w).view(21, -1), t.flatten() // 3),
        "`view`",
    ),
    "tokens as classes": (
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w[:7]), t % 7),
        "as its classes",
    ),
    "no softmax": (lambda x, w, b, t: F.nll_loss(F.linear(x, w).mT, t), "without a `log_softmax`"),
    "batched weight": (
        lambda x, w, b, t: flat_loss(x @ w.T.expand(3, -1, -1), t),
        "one matrix",
    ),
    "vmap": (
        lambda x, w, b, t: torch.vmap(lambda x, t: plain(x, w, b, t))(x, t),
        "vmap",
    ),
}


@pytest.mark.parametrize("name", LEFT)
def test_anything_else_is_left_with_a_reason(name):
    function, reason = LEFT[name]
    compiled = rewritten(function, fullgraph=True)
    check(compiled, function, problem())
    (given,) = compiled.reasons
    assert reason in given


def test_subclasses_are_left():
    x, w, b, t = problem()
    compiled = rewritten(plain)
    with torch.no_grad():
        compiled(TwoTensor(x.detach(), x.detach() + 1), w, b, t)
    assert "subclass" in compiled.reasons[0]


def test_a_loss_under_forward_mode_keeps_its_tangent():
    def tangent(x, w, b, t):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(plain(forward_ad.make_dual(x, x * 2), w, b, t)).tangent

    inputs = [tensor.detach() for tensor in problem()]
    torch.testing.assert_close(rewritten(tangent)(*inputs), tangent(*inputs))


def test_a_checkpoint_around_the_compiled_loss_sees_only_real_tensors():
    compiled = rewritten(plain)
    check(lambda *inputs: checkpoint(compiled, *inputs, use_reentrant=False), plain, problem())
    assert compiled.reasons == [None]


def errors(function, inputs, exact):
    results = with_gradients(function, *inputs)
    return results, [(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)]


@pytest.mark.parametrize(
    "name", ["plain", "shifted", "soft cap", "scale of a module", "classes second"]
)
@pytest.mark.parametrize("precision", ["bf16", "autocast outside", "autocast inside"])
@pytest.mark.parametrize("width", [WIDTH, 256], ids=["early", "stored"])
def test_16_bits_are_as_accurate_as_eager(target, name, precision, width):
    def function(*inputs):
        if precision != "autocast inside":
            return FUSED[name](*inputs)
        with torch.autocast(target.device, BF16):
            return FUSED[name](*inputs)

    dtype = BF16 if precision == "bf16" else torch.float32
    *leaves, labels = inputs = problem(dtype, (8, 32), width=width, device=target.device)
    exact = with_gradients(FUSED[name], *(leaf.double() for leaf in leaves), labels)
    compiled = rewritten(function, target.config(), fullgraph=True)
    with torch.autocast(target.device, BF16, enabled=precision == "autocast outside"):
        actual, ours = errors(compiled, inputs, exact)
        expected, eagers = errors(function, inputs, exact)
    assert compiled.reasons == [None]
    assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
    assert ours[0] <= 2**-8  # one rounding of the loss, which eager may be lucky with
    assert all(mine <= 1.5 * eager for mine, eager in zip(ours[1:], eagers[1:], strict=True))


def returning(logits_of, loss_of=flat_loss):
    """Return a function that gives both the loss and the logits."""

    def function(x, w, b, t):
        logits = logits_of(x, w, b)
        return loss_of(logits, t), logits

    return function


def twice_and_with_its_input(x, w, b, t):
    x = x.sin()
    logits = F.linear(x[:, :], w)
    return flat_loss(logits.float(), t), logits, x, logits


def two_heads(x, w, b, t):
    first, second = F.linear(x, w), F.linear(x.cos(), w, b)
    return flat_loss(first, t) + flat_loss(second, t), first, second


RETURNED = {
    "plain": returning(F.linear),
    "widened": returning(lambda x, w, b: (x @ w.T).float()),
    "capped": returning(lambda x, w, b: (F.linear(x, w, b) / 2).tanh() * 3),
    "frozen weight": returning(F.linear),
    "shifted": returning(F.linear, lambda z, t: flat_loss(z[:, :-1].float(), t[:, 1:])),
    "each token": returning(
        F.linear, lambda z, t: F.cross_entropy(z[1:].permute(1, 2, 0), t[1:].T, reduction="none")
    ),
    "twice, and with its input": twice_and_with_its_input,
    "two heads": two_heads,
}


def gradients_through(function, used, *inputs):
    """Return the function's results, and the gradients of a sum over those that are `used`."""
    results = function(*inputs)
    total = sum(
        (result * torch.arange(result.numel(), device=result.device).cos().view_as(result)).mean()
        for result in results[used]
    )
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return *results, *gradients


def check_returned(compiled, function, inputs, used):
    *leaves, labels = inputs
    exact = gradients_through(function, used, *(leaf.double() for leaf in leaves), labels)
    actual, eager = (gradients_through(each, used, *inputs) for each in (compiled, function))
    for ours, theirs, truth in zip(actual, eager, exact, strict=True):
        for fact in "shape", "dtype", "requires_grad":
            assert getattr(ours, fact) == getattr(theirs, fact)
        assert (ours - truth).norm() <= max(1.5 * (theirs - truth).norm(), 2**-8 * truth.norm())


@pytest.mark.parametrize("name", RETURNED)
@pytest.mark.parametrize("autocast", [False, True])
def test_returned_logits_keep_their_values_and_gradients(target, name, autocast):
    def function(*inputs):
        with torch.autocast(target.device, BF16, enabled=autocast):
            return RETURNED[name](*inputs)

    inputs = problem(torch.float32 if autocast else BF16, (8, 32), device=target.device)
    inputs[1].requires_grad_(name != "frozen weight")
    compiled = rewritten(function, target.config(), fullgraph=True)
    for used in slice(1), slice(1, None), slice(None):  # the loss, the logits, and both
        check_returned(compiled, function, inputs, used)
    assert set(compiled.reasons) == {None}


@pytest.mark.parametrize("name", ["plain", "shifted"])
def test_returned_logits_of_any_number_of_tokens_share_one_graph(name):
    compiled = rewritten(RETURNED[name], fullgraph=True, dynamic=True)
    check_returned(compiled, RETURNED[name], problem(BF16, (4, 17)), slice(None))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_returned(compiled, RETURNED[name], problem(BF16, (5, 31)), slice(None))
    assert compiled.reasons == [None]


def test_returned_logits_may_be_written_to_and_get_no_gradient_of_zeros():
    inputs = problem(BF16, tokens=(4, 33))
    compiled = compiled_without_codegen(RETURNED["plain"])
    expected = torch.autograd.grad(compiled(*inputs)[0], inputs[:3])
    loss, logits = compiled(*inputs)
    logits.mul_(2)
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = torch.autograd.grad(loss, inputs[:3])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not [event for event in profile.events() if [4, 33, CLASSES] in event.input_shapes]


def test_returned_logits_keep_their_gradient_if_the_graph_enables_it():
    function = torch.enable_grad()(RETURNED["plain"])
    compiled = torch.no_grad()(rewritten(function))
    check_returned(compiled, function, problem(BF16), slice(None))


def weight_updated_after(x, w, b, t):
    results = returning(F.linear)(x.detach(), w, b, t)
    with torch.no_grad():
        w.mul_(1)
    return results


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (returning(F.linear, lambda z, t: flat_loss(z / 2, t)), "in another form"),
        (returning(lambda *xs: F.linear(*xs).log_softmax(-1)), "in another form"),
        (
            returning(lambda *xs: F.linear(*xs)[1:], lambda z, t: flat_loss(z, t[1:])),
            "another form",
        ),
        (returning(F.linear, lambda z, t: flat_loss(z, t, label_smoothing=0.1)), "smoothing"),
        (returning(lambda x, w, b: F.linear(x, w * 2)), "computes its weight"),
        (lambda *xs: checkpoint(RETURNED["plain"], *xs, use_reentrant=False), "checkpointing"),
        (torch.no_grad()(RETURNED["plain"]), "in training"),
        (weight_updated_after, "may write"),
    ],
)
def test_other_returned_logits_are_left_with_a_reason(function, reason):
    inputs, compiled = problem(BF16), rewritten(function)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    (given,) = compiled.reasons
    assert reason in given


@pytest.mark.parametrize(
    ("tokens", "classes", "width", "options", "reason"),
    [
        (8192, 128256, 4096, {}, None),
        (16384, 50304, 768, {"reduction": "none"}, None),
        (2048, 128256, 4096, {"frozen": True}, None),
        (512, 128256, 2048, {}, None),
        (2048, 128256, 4096, {"dtype": torch.float16}, "so few tokens"),
        (128, 1000, 768, {}, "so small"),
        (8192, 128256, 4096, {"reduction": "none"}, None),
        (8192, 128256, 4096, {"reduction": "none", "dtype": torch.float16}, "twice"),
        (8192, 128256, 4096, {"dtype": torch.float32}, "16 bits"),
    ],
)
def test_only_sizes_that_gain_are_fused(tokens, classes, width, options, reason):
    x, w, _, t = problem(options.get("dtype", BF16), (tokens,), classes, width, device="meta")
    w.requires_grad_(not options.get("frozen"))
    outcomes = []

    def backend(module, _):
        outcomes.extend(fuse_cross_entropy(copy.deepcopy(module), H100)[0])
        return module

    def function():
        return F.cross_entropy(F.linear(x, w), t, reduction=options.get("reduction", "mean"))

    torch.compiler.reset()
    torch.compile(function, backend=backend)()
    ((linear, given),) = outcomes
    assert linear.meta["sizes"] == (tokens, classes, width)
    assert given is None if reason is None else reason in given


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("shifted", ["linear_cross_entropy"]),
        ("checkpointed", ["linear_cross_entropy", "linear_cross_entropy_backward"]),
    ],
)
def test_the_backend_saves_no_logits_and_runs_the_forward_operator_once(name, operators):
    inputs, saved = problem(BF16, tokens=(4, 33)), []
    compiled = compiled_without_codegen(FUSED[name])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(*inputs).backward()
    assert max(tensor.numel() for tensor in saved) <= inputs[0].numel()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*inputs).backward()
    ours = [event for event in profile.events() if event.name.startswith("epifuse::")]
    outermost = [event.name for event in ours if event.cpu_parent not in ours]
    assert outermost == [f"epifuse::{operator}" for operator in operators]


def test_explain_shows_a_fused_loss_and_why_another_is_left():
    inputs = problem(BF16, (4, 2048), 32000, 1024, device="meta")
    (fused,) = ef.explain(shifted, *inputs, config=H100).matmuls
    assert (fused.graph, fused.fused) == ("forward", ("cross_entropy",))
    assert "F.linear(x, w)" in fused.sources[0]
    report = str(ef.explain(also_read, *inputs, config=H100))
    assert report.count("left   cross_entropy, because something else reads its logits") == 1


SCRIPT = """
import json, torch, torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
import epifuse as ef
from epifuse.backend.entry import compile_graph

def loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight)[:, :-1].flatten(0, 1).float(), target)

x, weight = (torch.randn(s).bfloat16().requires_grad_() for s in [(2, 33, 16), (72, 16)])
options = {"config": ef.Config(route="reference")}
compiled = torch.compile(loss, backend=compile_graph, options=options)
_, (forward, backward) = run_and_get_code(lambda: compiled(x, weight, torch.arange(64)).backward())
hits = counters["aot_autograd"]["autograd_cache_hit"]
print(json.dumps({"hits": hits, "forward": forward, "backward": backward}))
"""


def test_inductor_scales_the_gradient_in_place_and_a_second_process_hits_the_cache(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(2)
    )
    assert (first["hits"], second["hits"]) == (0, 1)
    assert "linear_cross_entropy" in first["forward"]
    assert "empty_strided_cpu((72, 16)" not in first["backward"]


@pytest.mark.parametrize(
    "function", [lambda *inputs: [shifted(*inputs)], RETURNED["shifted"]], ids=["alone", "logits"]
)
def test_cuda_graphs_capture_the_fused_loss(hopper, function):
    from torch._dynamo.utils import counters

    from epifuse.backend.entry import compile_graph

    torch.compiler.reset()
    counters.clear()
    options = {"config": hopper.config(), "triton.cudagraphs": True}
    compiled = torch.compile(function, backend=compile_graph, options=options)
    for _ in range(4):  # a warm-up, the capture, and two replays
        inputs = problem(BF16, tokens=(8, 33), classes=200, width=64, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        actual, expected = (
            gradients_through(each, slice(None), *inputs) for each in (compiled, function)
        )
        for ours, eager in zip(actual, expected, strict=True):
            assert (ours - eager).norm() <= 2**-6 * eager.norm()
    assert not counters["inductor"]["cudagraph_skips"]
