"""`ef.nn`, against the PyTorch modules that it replaces."""

import copy
import pickle
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import in_cuda_graph
from module_checks import BF16, FP16, FP32, assert_near
from ranks import process_group
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import epifuse as ef

WIDTH, HIDDEN, CLASSES = 40, 72, 131


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class LlamaMLP(nn.Module):
    def __init__(self, bias=False, activation=F.silu):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, HIDDEN, bias) for _ in range(2))
        self.down_proj, self.activation = nn.Linear(HIDDEN, WIDTH, bias), activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Activated(nn.Linear):
    def forward(self, x):
        return F.silu(super().forward(x))


class Head(nn.Linear):
    def forward(self, x, target):
        logits = super().forward(x).flatten(0, -2)
        return F.cross_entropy(logits, target.flatten(), label_smoothing=0.1)


def plain_mlp(activation, outputs=WIDTH, bias=True):
    first, second = nn.Linear(WIDTH, HIDDEN, bias), nn.Linear(HIDDEN, outputs, bias)
    return nn.Sequential(OrderedDict(fc1=first, activation=activation, fc2=second))


PAIRS = {
    "linear": (partial(ef.nn.Linear, WIDTH, 24), partial(nn.Linear, WIDTH, 24)),
    "no bias": (
        partial(ef.nn.Linear, WIDTH, 9, bias=False),
        partial(nn.Linear, WIDTH, 9, bias=False),
    ),
    "activated": (
        partial(ef.nn.Linear, WIDTH, 24, activation=nn.SiLU(inplace=True)),
        partial(Activated, WIDTH, 24),
    ),
    "mlp": (partial(ef.nn.MLP, WIDTH, HIDDEN), partial(plain_mlp, nn.GELU())),
    "narrowing": (
        partial(ef.nn.MLP, WIDTH, HIDDEN, 8, activation=torch.tanh, bias=False),
        partial(plain_mlp, nn.Tanh(), 8, bias=False),
    ),
    "gated": (partial(ef.nn.GatedMLP, WIDTH, HIDDEN), LlamaMLP),
    "geglu": (
        partial(ef.nn.GatedMLP, WIDTH, HIDDEN, activation=nn.GELU("tanh"), bias=True),
        partial(LlamaMLP, bias=True, activation=nn.GELU("tanh")),
    ),
}
HEADS = (
    partial(ef.nn.LinearCrossEntropy, WIDTH, CLASSES, bias=True, label_smoothing=0.1),
    partial(Head, WIDTH, CLASSES),
)
EVERY_PAIR = {**PAIRS, "head": HEADS}


class Model(nn.Module):
    """A model that runs each kind of module in turn, with the head tied to the embedding."""

    def __init__(self, fused, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.embedding, self.wrap = nn.Embedding(CLASSES, WIDTH), wrap
        linear = (ef.nn.Linear if fused else nn.Linear)(WIDTH, WIDTH)
        self.layers = nn.ModuleList(
            [linear, *(PAIRS[name][not fused]() for name in ("mlp", "gated"))]
        )
        self.head = HEADS[not fused]()
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            x = x + self.wrap(layer, x)
        return self.head(x, tokens[:, 1:])


def models(device, **options):
    ours, theirs = (
        Model(fused=True, **options).to(device),
        Model(fused=False).to(device, torch.float64),
    )
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def some_tokens(device, length=50):
    return torch.randint(CLASSES, (4, length), device=device)


def assert_same_gradients(ours, theirs, dtype, scale=1):
    for parameter, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(parameter.grad / scale, other.grad, dtype)


def check_step(ours, theirs, tokens, dtype, run=None):
    ours.zero_grad(), theirs.zero_grad()
    with torch.autocast(tokens.device.type, dtype, enabled=dtype != FP32):
        loss = (ours if run is None else run)(tokens)
    expected, scale = theirs(tokens), 2**14
    assert_near(loss, expected, dtype)
    (scale * loss).backward(), expected.backward()
    assert_same_gradients(ours, theirs, dtype, scale)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("rows", [(), (0,), (2, 3, 25)], ids=str)
def test_forward_and_backward(device, name, rows):
    ours, theirs = PAIRS[name][0](device=device, dtype=BF16), PAIRS[name][1]()
    theirs.to(device, torch.float64).load_state_dict(ours.state_dict())
    x = torch.randn(*rows, WIDTH, device=device, dtype=BF16, requires_grad=True)
    wide = x.detach().double().requires_grad_()
    actual, expected = ours(x), theirs(wide)
    assert actual.dtype == BF16
    assert_near(actual, expected, BF16)
    incoming = torch.randn_like(actual)
    actual.backward(incoming), expected.backward(incoming.double())
    assert_near(x.grad, wide.grad, BF16)
    assert_same_gradients(ours, theirs, BF16)


@pytest.mark.parametrize("name", EVERY_PAIR)
def test_one_seed_gives_the_same_state_dict(name):
    states = []
    for make in EVERY_PAIR[name]:
        torch.manual_seed(1)
        states.append(make().state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", EVERY_PAIR)
def test_meta_construction_copies_and_pickles(name):
    inputs = torch.randn(5, WIDTH), *([torch.arange(5)] if name == "head" else [])
    with torch.device("meta"):
        module = EVERY_PAIR[name][0]()
    shape = module(*(tensor.to("meta") for tensor in inputs)).shape
    torch.manual_seed(1)
    for part in module.to_empty(device="cpu").modules():
        getattr(part, "reset_parameters", lambda: None)()
    torch.manual_seed(1)
    expected = EVERY_PAIR[name][0]()(*inputs)
    assert expected.shape == shape
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(*inputs), expected)


def test_an_mlp_loads_from_and_into_a_sequential():
    def sequential():
        return nn.Sequential(nn.Sequential(*plain_mlp(nn.GELU())))

    source, x = sequential(), torch.randn(5, WIDTH)
    usual, numbered = (
        nn.Sequential(ef.nn.MLP(WIDTH, HIDDEN, **options))
        for options in ({}, {"names": ("0", "2")})
    )
    state = source.state_dict()
    usual.load_state_dict(state), numbered.load_state_dict(state)
    assert state.keys() == source.state_dict().keys()
    copied = sequential()
    copied.load_state_dict(numbered.state_dict())
    for module in (usual, numbered, copied):
        torch.testing.assert_close(module(x), source(x))


def test_the_head_passes_its_options_on():
    options = {"ignore_index": 2, "reduction": "none", "label_smoothing": 0.2, "softcap": 0.5}
    options["class_weight"] = torch.rand(CLASSES)
    head, x = ef.nn.LinearCrossEntropy(WIDTH, CLASSES, **options), torch.randn(5, WIDTH)
    assert list(head.state_dict()) == ["weight"]
    expected = ef.linear_cross_entropy(x, head.weight, torch.arange(5), **options)
    assert torch.equal(head(x, torch.arange(5)), expected)


@pytest.mark.parametrize("way", ["to_empty", "assign", "through meta", "a list"])
def test_class_weights_outlast_the_meta_device(device, way):
    make, class_weight = partial(ef.nn.LinearCrossEntropy, WIDTH, CLASSES), torch.rand(CLASSES)
    source = make(class_weight=class_weight, device=device)
    x, labels = torch.randn(5, WIDTH, device=device), torch.arange(5, device=device)
    with torch.device("cpu" if way == "through meta" else "meta"):
        model = nn.Sequential(
            make(class_weight=class_weight.tolist() if way == "a list" else class_weight)
        )
    assert model.to("meta")[0](x.to("meta"), labels.to("meta")).is_meta
    if way != "assign":
        model.to_empty(device=device)
    model[0].load_state_dict(source.state_dict(), assign=way == "assign")
    assert torch.equal(model[0](x, labels), source(x, labels))


def test_class_weights_that_never_had_values_are_refused():
    with torch.device("meta"):
        head = ef.nn.LinearCrossEntropy(WIDTH, CLASSES, class_weight=torch.ones(CLASSES))
    with pytest.raises(ValueError, match="`class_weight` on meta"):
        head.to_empty(device="cpu")(torch.randn(5, WIDTH), torch.arange(5))


@pytest.mark.parametrize("change", ["hook", "adapter", "forward"])
def test_a_layer_that_was_changed_is_called(change):
    ours, theirs, x = ef.nn.GatedMLP(WIDTH, HIDDEN), LlamaMLP(), torch.randn(5, WIDTH)
    theirs.load_state_dict(ours.state_dict())
    for module in (ours, theirs):
        if change == "hook":
            module.up_proj.register_forward_hook(lambda _, __, y: y + 1)
        elif change == "adapter":
            module.up_proj = nn.Sequential(module.up_proj, nn.Tanh())
        else:
            module.down_proj.forward = torch.neg
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("kind", [ef.nn.Linear, ef.nn.MLP, ef.nn.GatedMLP])
def test_an_activations_hook_sees_real_tensors(kind):
    module, x, seen = kind(WIDTH, HIDDEN, activation=nn.Tanh()), torch.randn(5, WIDTH), []
    fused = module(x)
    module.activation.register_forward_hook(lambda _, inputs, y: seen.extend([*inputs, y]))
    torch.testing.assert_close(module(x), fused)
    assert len(seen) == 2
    assert torch.equal(seen[0].tanh(), seen[1])


@pytest.mark.parametrize(
    ("kind", "count"), [(ef.nn.Linear, 2), (ef.nn.MLP, 4), (ef.nn.GatedMLP, 5)]
)
def test_a_global_hook_sees_every_modules_real_result(kind, count):
    module, x, seen = kind(WIDTH, HIDDEN, activation=nn.Tanh()), torch.randn(5, WIDTH), []
    fused = module(x)
    with nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call[2].max())):
        torch.testing.assert_close(module(x), fused)
    assert torch.stack(seen).shape == (count,)


def test_an_activation_with_parameters_learns(device):
    ours = ef.nn.MLP(WIDTH, HIDDEN, activation=nn.PReLU()).to(device)
    theirs = plain_mlp(nn.PReLU()).to(device, torch.float64)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(50, WIDTH, device=device)
    ours(x).square().sum().backward(), theirs(x.double()).square().sum().backward()
    assert_near(ours.activation.weight.grad, theirs.activation.weight.grad, FP32)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_a_model_with_fp32_weights(device, dtype):
    check_step(*models(device), some_tokens(device), dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    pair = models(device, wrap=partial(checkpoint, use_reentrant=reentrant))
    check_step(*pair, some_tokens(device), BF16)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_as_one_graph(device, checkpointed):
    torch.compiler.reset()
    options = {"wrap": partial(checkpoint, use_reentrant=False)} if checkpointed else {}
    ours, theirs = models(device, **options)
    backend = "inductor" if device == "cuda" and not checkpointed else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((50, "default"), (23, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check_step(ours, theirs, some_tokens(device, length), BF16, compiled)


def test_inference_mode(device):
    (ours, theirs), tokens = models(device), some_tokens(device)
    with torch.inference_mode(), torch.autocast(device, BF16):
        assert_near(ours(tokens), theirs(tokens), BF16)
    check_step(ours, theirs, tokens, BF16)


def sharded_steps(rank, ranks, device, folder):
    with process_group(rank, ranks, device, folder):
        torch.manual_seed(0)
        (ours, theirs), mesh = models(device), init_device_mesh(device, (ranks,))
        for part in (*ours.layers, ours):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32))
        with pytest.raises(TypeError, match="to_local"):  # outside a call, the head is sharded
            ours.head(torch.ones(4, WIDTH, device=device), some_tokens(device)[:, 0])
        optimisers = [torch.optim.SGD(model.parameters(), 0.5) for model in (ours, theirs)]
        for _ in range(2):
            tokens = some_tokens(device)
            ours(tokens.chunk(ranks)[rank]).backward(), theirs(tokens).backward()
            for parameter, other in zip(ours.parameters(), theirs.parameters(), strict=True):
                assert parameter.grad.dtype == FP32
                assert_near(parameter.grad.full_tensor(), other.grad, BF16)
            for optimiser in optimisers:
                optimiser.step(), optimiser.zero_grad()


def test_fsdp_on_two_processes(tmp_path):
    torch.multiprocessing.spawn(sharded_steps, (2, "cpu", tmp_path), nprocs=2)


@pytest.mark.gpu
def test_fsdp_on_a_gpu(tmp_path):
    sharded_steps(0, 1, "cuda", tmp_path)


@pytest.mark.gpu
def test_a_whole_step_in_a_cuda_graph():
    captured, tokens = Model(fused=True).cuda(), some_tokens("cuda")
    eager = copy.deepcopy(captured)

    def stepper(model):
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)

        def step():
            optimiser.zero_grad()
            with torch.autocast("cuda", BF16, cache_enabled=False):
                loss = model(tokens)
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    step, eager_step = stepper(captured), stepper(eager)
    eager_step()
    graph, loss = in_cuda_graph(step)
    for _ in range(3):
        tokens.random_(CLASSES)
        graph.replay()
        torch.testing.assert_close(loss, eager_step())
    torch.testing.assert_close(captured.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: ef.nn.Linear(4, 4, activation="gelu"), TypeError, "function or a module"),
        (lambda: ef.nn.MLP(4, 4, activation=nn.GELU), TypeError, r"GELU\(\)"),
        (lambda: ef.nn.MLP(4, 4, names=("a", "a")), ValueError, "2 different"),
        (lambda: ef.nn.GatedMLP(4, 4, names=("a", "b")), ValueError, "3 different"),
        (lambda: ef.nn.Linear(4, 4)(torch.ones(3, 5)), ValueError, r"takes \(\.\.\., 4\)"),
        (lambda: ef.nn.MLP(4, 4)(torch.ones(())), ValueError, r"takes \(\.\.\., 4\)"),
        (lambda: ef.nn.LinearCrossEntropy(4, 4, reduction="avg"), ValueError, "one of"),
    ],
)
def test_bad_arguments(act, error, message):
    with pytest.raises(error, match=message):
        act()


@pytest.mark.parametrize("bases", [(ef.nn.Linear,), (ef.nn.Linear, nn.Linear)])
def test_a_subclass_of_linear_initializes_itself(bases):
    class Ones(*bases):
        def reset_parameters(self):
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    layer = Ones(4, 3)
    assert type(layer) is Ones
    assert isinstance(layer, nn.Linear) == (nn.Linear in bases)
    assert torch.equal(layer(torch.ones(2, 4)), torch.full((2, 3), 4.0))


@pytest.mark.parametrize("bias", [False, True])
def test_linear_draws_what_pytorch_draws(bias):
    def drawn(kind):
        torch.manual_seed(0)
        return kind(5, 3, bias).state_dict(), torch.rand(1)

    torch.testing.assert_close(drawn(ef.nn.Linear), drawn(nn.Linear), rtol=0, atol=0)


@pytest.mark.parametrize("activation", [None, torch.relu, nn.GELU()])
def test_a_linear_that_0_1_0_pickled(activation):
    layer, x = ef.nn.Linear(4, 3, activation=activation), torch.randn(2, 4)
    layer.__class__ = ef.nn.Linear
    loaded = pickle.loads(pickle.dumps(layer))
    assert isinstance(loaded, nn.Linear) == (activation is None)
    assert torch.equal(loaded(x), layer(x))
