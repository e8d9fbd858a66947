"""A scalar that changes from call to call gives the right values without a new kernel."""

import pytest
import torch
import torch.nn.functional as F
from gradients import check_matmul_gradients, recorded_calls
from helpers import assert_rounded, in_float64

import epifuse as ef
from epifuse.api.recorders import unbound_call


def recorded_programs():
    """Collect the Program of every fused call that runs. Equal Programs share their kernels."""
    return recorded_calls(lambda call: call.program)


def assigned(acc, number):
    acc = acc.clone()
    acc[acc > 0.3] = number
    return acc


FRACTIONS, INTEGERS = (0.15, 0.3, 0.85), (1, 2, 7)

# The accumulator holds multiples of 1/16, and the offsets keep it clear of every threshold.
TAKE_EITHER = {
    "clamp": lambda acc, n: (acc + 0.01).clamp(-n, n),
    "clamp_by_keyword": lambda acc, n: torch.clip(acc + 0.01, min=0, max=n),
    "clamp_in_place": lambda acc, n: (acc + 0.01).clamp_min_(-n).mul_(n),
    "hardtanh": lambda acc, n: F.hardtanh(acc + 0.01, -n, 0),
    "threshold": lambda acc, n: F.threshold(acc + 0.01, n, -n),
    "masked_fill": lambda acc, n: acc.masked_fill(acc.greater(n), n),
    "where": lambda acc, n: torch.where(acc < -n, n, acc),
    "assignment": assigned,
    "fills": lambda acc, n: F.pad(acc * torch.full_like(acc, n), (0, 8), value=n),
    "alpha": lambda acc, n: torch.add(acc, acc, alpha=n).addcmul(acc, acc, value=n),
    "elu": lambda acc, n: F.elu(acc + 0.01, n) + F.celu(acc, n) + F.leaky_relu(acc + 0.01, n),
    "softplus": lambda acc, n: F.softplus(acc, n) + F.softshrink(acc + 0.01, n),
    "huber": lambda acc, n: F.huber_loss(acc, torch.ones_like(acc), delta=n, reduction="none"),
    "smooth_l1": lambda acc, n: F.smooth_l1_loss(acc, torch.ones_like(acc), beta=n),
}
TAKE_FRACTIONS = {
    "lerp": lambda acc, n: acc.lerp(acc.tanh(), n),
    "logit": lambda acc, n: torch.logit(acc / 4 + 0.51, n / 2),
    "power": lambda acc, n: (acc * acc + 1) ** n,
    "rms_norm": lambda acc, n: F.rms_norm(acc, [88], eps=n),
}
SCHEDULES = [
    *(pytest.param(f, INTEGERS, id=f"{name}-int") for name, f in TAKE_EITHER.items()),
    *(pytest.param(f, FRACTIONS, id=name) for name, f in (TAKE_EITHER | TAKE_FRACTIONS).items()),
]


@pytest.mark.parametrize(("epilogue", "schedule"), SCHEDULES)
def test_a_schedule_trains_with_the_kernels_of_its_first_step(cpu, epilogue, schedule):
    a, b = cpu.operands(dtype=torch.float32)
    steps = []
    for number in schedule:
        with recorded_programs() as programs:
            check_matmul_gradients(cpu, a, b, epilogue, number)
        steps.append(programs)
    assert steps[0]
    assert steps == [steps[0]] * len(schedule)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
def test_label_smoothing(cpu, reduction, weighted, soft):
    a, b = cpu.operands(dtype=torch.float32)
    labels = torch.randint(88, (70,)).masked_fill(torch.rand(70) < 0.2, -100)
    labels = torch.rand(70, 88).softmax(-1) if soft else labels
    weight = torch.rand(88) + 0.5 if weighted else None

    def loss(acc, labels, weight, smoothing):
        weight = weight.detach() if weighted else None
        return F.cross_entropy(acc, labels, weight, reduction=reduction, label_smoothing=smoothing)

    steps = []
    for smoothing in (0.1, 0.25, 0.0, 1.0):
        with recorded_programs() as programs:
            check_matmul_gradients(cpu, a, b, loss, labels, weight, smoothing)
        steps.append(programs)
    assert steps[0] == steps[1]


def test_integers_stay_exact(target):
    def epilogue(acc, bound):
        wide = acc.long() * 2**22
        return (
            wide.clamp(-bound, bound),
            wide.int().masked_fill(acc > 0, bound % 2**31),
            torch.where(acc > 0, bound, -1),
            torch.full_like(acc, bound, dtype=torch.int64),
            acc.clamp(max=bound % 3 + 1),
        )

    a, b = target.operands()
    with recorded_programs() as programs:
        for bound in (3, 2**24 + 1, 2**31 - 1):
            target.check(a, b, epilogue, bound)
    assert len(set(programs)) == 1


@pytest.mark.parametrize("number", [2**40 + 1, 2**53 + 1, 2.0**24 + 1])
def test_a_fill_that_no_run_time_value_holds_is_exact_too(cpu, number):
    cpu.check(*cpu.operands(), lambda acc: acc.long().masked_fill(acc > 0, number))


def test_a_scalar_that_pytorch_rounds_or_tests_keeps_its_meaning(cpu):
    def epilogue(acc, nans, number):
        outer = torch.addr(nans, acc.sum(1), nans.new_ones(88), beta=number - 1)
        return F.hardtanh((acc * 4).int(), -number, number), outer

    for number in (2.5, 1.0):
        cpu.check(*cpu.operands(), epilogue, torch.full((88,), torch.nan), number)


@pytest.mark.parametrize(
    ("epilogue", "valid", "invalid"),
    [
        (F.dropout, 0.5, 1.5),
        (F.dropout, 0.5, -0.5),
        (lambda acc, p: F.dropout(acc, p, training=False), 0.5, 2.0),
        (lambda acc, n: F.hardtanh(acc, n, 2), 1, 3),
        (F.softshrink, 1, -1),
        (F.celu, 1.0, 0.0),
        (lambda acc, n: F.huber_loss(acc, acc, delta=n), 1, -1),
        (lambda acc, n: F.smooth_l1_loss(acc, acc, beta=n), 1.0, -1.0),
        (lambda acc, n: F.cross_entropy(acc, acc, label_smoothing=n), 0.5, 1.5),
        (lambda acc, n: acc.char().masked_fill(acc > 0, n), 100, 300),
        (lambda acc, n: acc.int().masked_fill(acc > 0, n), 100, 2**40),
    ],
)
def test_a_schedule_that_leaves_pytorchs_range_raises(cpu, epilogue, valid, invalid):
    a, b = cpu.operands()
    ef.matmul(a, b, epilogue, valid)
    with pytest.raises(ValueError, match="PyTorch says"):
        ef.matmul(a, b, epilogue, invalid)


@pytest.mark.parametrize("activation", [F.leaky_relu, F.elu])
def test_a_negative_slope_has_no_gradient_in_place(cpu, activation):
    a, b = cpu.operands()
    check_matmul_gradients(cpu, a, b, lambda acc, slope: activation(acc + 0.01, slope), -0.5)
    y = ef.matmul(a.requires_grad_(), b, lambda acc: activation(acc, -0.5, inplace=True))
    with pytest.raises(RuntimeError, match="negative slope"):
        y.sum().backward()


def test_a_dropout_schedule_forward_and_backward(target):
    a, b = target.operands(300, 400)
    shift = torch.full((300, 400), 100.0, device=target.device, requires_grad=True)
    steps = []
    for p in (0.1, 0.35, 0.999):
        with recorded_programs() as programs:
            dropped = target.matmul(a, b, lambda acc, x, p: F.dropout(acc + x, p), shift, p)
            (gradient,) = torch.autograd.grad(dropped.sum(), shift)
        kept = dropped != 0
        assert abs(kept.float().mean() - (1 - p)) < 5 * (p * (1 - p) / kept.numel()) ** 0.5
        assert_rounded(dropped, (in_float64(a, b) + 100) / (1 - p) * kept)
        assert_rounded(gradient, kept.double() / (1 - p))
        steps.append(programs)
    assert steps == [steps[0]] * 3


@pytest.mark.parametrize("p", [0, 0.0, 1, 1.0])
def test_a_schedule_that_ends_in_dropping_none_or_all_draws_nothing(cpu, p):
    a, b = cpu.operands()
    ef.matmul(a, b, F.dropout, 0.5)
    state = torch.get_rng_state()
    check_matmul_gradients(cpu, a, b, F.dropout, p)
    torch.set_rng_state(state)
    ef.matmul(a, b, F.dropout, p)
    assert torch.equal(state, torch.get_rng_state())


def test_dropout_costs_an_element_one_draw_comparison_choice_and_multiplication(cpu):
    nodes = unbound_call(*cpu.operands(), F.dropout, 0.3).route.program.nodes
    floating = [node.op for node in nodes if node.dtype not in (torch.int32, torch.int64)]
    work = [op for op in floating if op not in ("acc", "number", "constant")]
    assert work == ["philox", "lt", "where", "mul", "cast"]


@pytest.mark.filterwarnings("ignore:dropout[23]d")
@pytest.mark.parametrize(
    ("dropout", "shape"),
    [
        (lambda x, p: F.dropout(x, p, inplace=True), (88,)),
        (lambda x, p: torch.dropout(x, p, True), (88,)),
        (lambda x, p: F.dropout(x, p, training=False), (88,)),
        (lambda x, p: F.alpha_dropout(x, p, training=True), (88,)),
        (lambda x, p: F.feature_alpha_dropout(x, p, training=True), (11, 8)),
        (F.dropout1d, (88,)),
        (F.dropout1d, (11, 8)),
        (F.dropout2d, (11, 2, 4)),
        (F.dropout3d, (11, 2, 4)),
        (F.dropout3d, (11, 2, 2, 2)),
    ],
)
def test_each_kind_of_dropout_has_pytorchs_values_and_shares_its_draws_alike(cpu, dropout, shape):
    def epilogue(acc, p):
        return dropout((acc * 0 + 3).unflatten(1, shape), p)

    def varies_along(y):
        return [bool((y != y.narrow(dim, 0, 1)).any()) for dim in range(y.dim())]

    a, b = cpu.operands(dtype=torch.float32)
    with recorded_programs() as programs:
        for p in (0.3, 0.6):
            actual, expected = ef.matmul(a, b, epilogue, p), epilogue(a @ b, p)
            torch.testing.assert_close(actual.unique(), expected.unique())
            assert varies_along(actual) == varies_along(expected)
    assert len(set(programs)) == 1


@pytest.mark.parametrize(
    ("epilogue", "schedule"),
    [
        (F.dropout, FRACTIONS),
        (TAKE_EITHER["clamp"], INTEGERS),
        (TAKE_EITHER["hardtanh"], FRACTIONS),
        (TAKE_FRACTIONS["power"], FRACTIONS),
        (lambda acc, n: F.cross_entropy(acc, acc.softmax(1), label_smoothing=n), FRACTIONS),
    ],
)
def test_a_compiled_schedule_keeps_its_kernels(cpu, epilogue, schedule):
    def layer(a, b, number):
        return ef.matmul(a, b, epilogue, number)

    def step(function, number):
        torch.manual_seed(1)
        y = function(a, b, number)
        return y, *torch.autograd.grad(y.sum(), a)

    torch._dynamo.reset()
    a, b = cpu.operands()
    a.requires_grad_()
    compiled, steps = torch.compile(layer, fullgraph=True, backend="aot_eager"), []
    for number in schedule:
        with recorded_programs() as programs:
            actual = step(compiled, number)
        torch.testing.assert_close(actual, step(layer, number), rtol=0, atol=0)
        steps.append(programs)
    assert steps[0]
    assert steps == [steps[0]] * len(schedule)
