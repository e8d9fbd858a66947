"""What an epilogue and its caller see of autograd: flags, hooks, zero gradients and writes."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.chains import chain_in_float64, fused_chain
from gradients import check_gradients, check_matmul_gradients, leaves_of
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef
from epifuse.frontend import function_mode, shape_queries


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled(function, fullgraph=True):
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager")


eager_and_compiled = pytest.mark.parametrize(
    "prepare", [lambda function: function, compiled], ids=["eager", "compiled"]
)


def straight_through(acc):
    return acc + (acc.round() - acc).detach() if acc.requires_grad else acc.round()


def flags_of_derived_values(acc, bias, captured):
    """Return an integer whose bits are the `requires_grad` flags of many derived values."""
    with torch.no_grad():
        constant = acc * 2
    overwritten = torch.zeros_like(acc)
    before_write = overwritten.requires_grad
    overwritten[:, :8] = bias[:8]
    values = [
        *(acc, bias, acc + bias, bias.exp(), acc.detach(), acc.detach() * captured, acc > 0),
        *(acc.long(), acc.half(), acc.round(), acc.mT, acc.chunk(2, -1)[1], constant),
        *(*acc.topk(2), acc.sum(), torch.ones_like(acc), overwritten, overwritten[:, 8:]),
    ]
    flags = [before_write, *(value.requires_grad for value in values)]
    return sum(2**place for place, flag in enumerate(flags) if flag)


@eager_and_compiled
@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize("trained", [None, "a", "b", "bias", "captured"])
def test_requires_grad_is_what_pytorch_says(cpu, prepare, grad_mode, trained):
    (a, b), bias, captured = cpu.operands(), cpu.grid(88), cpu.grid(88)
    if trained:
        {"a": a, "b": b, "bias": bias, "captured": captured}[trained].requires_grad_()

    def epilogue(acc, bias):
        return torch.zeros_like(acc).long() + flags_of_derived_values(acc, bias, captured)

    with torch.set_grad_enabled(grad_mode):
        expected = epilogue(a.float() @ b.float(), bias.float())
        assert torch.equal(prepare(lambda: ef.matmul(a, b, epilogue, bias))(), expected)


@eager_and_compiled
def test_a_branch_on_requires_grad_keeps_its_gradient(target, prepare):
    def call(a, b):
        return target.matmul(a, b, straight_through)

    check_gradients(prepare(call), lambda a, b: straight_through(a @ b), *target.operands())


@eager_and_compiled
@pytest.mark.parametrize("detaches", [False, True])
def test_a_later_stage_inherits_requires_grad(cpu, prepare, detaches):
    def layers(x, w1, w2, w3):
        first = ef.Stage(w1, lambda acc: acc.detach() if detaches else acc)
        last = ef.Stage(w3, lambda acc: acc * 0 + int(acc.requires_grad))
        return ef.chain(x, first, ef.Stage(w2), last)

    y = prepare(layers)(cpu.grid(9, 8).requires_grad_(), *cpu.grid(3, 8, 8))
    assert y.requires_grad is not detaches
    assert (y == int(not detaches)).all()


def test_each_accumulator_and_result_has_its_own_flag(cpu):
    (a, b), trained, seen = cpu.operands(), cpu.grid(40, 88).requires_grad_(), []

    def epilogue(*products):
        seen.extend((acc.requires_grad, acc.is_leaf, acc.grad_fn is None) for acc in products)
        return products

    results = ef.matmul(a, (b, trained), epilogue)
    assert seen == [(False, True, True), (True, False, False)]
    assert [result.requires_grad for result in results] == [False, True]


def test_a_compiled_accumulator_has_its_own_flag(cpu):
    def epilogue(frozen, trained):
        return trained * 0 + int(frozen.requires_grad) + 2 * int(trained.requires_grad)

    (a, b), trained = cpu.operands(), cpu.grid(40, 88).requires_grad_()
    assert (compiled(lambda: ef.matmul(a, (b, trained), epilogue))() == 2).all()


@eager_and_compiled
@pytest.mark.parametrize("as_chain", [False, True])
def test_a_b_into_buffer_makes_the_accumulator_require_grad(cpu, prepare, as_chain):
    def epilogue(acc, bias):
        return straight_through(acc) + bias

    def layer():
        if as_chain:
            return ef.chain(a, ef.Stage(b, epilogue, bias, grad=options))
        return ef.matmul(a, b, epilogue, bias, grad=options)

    (a, b), bias, total = cpu.operands(), cpu.grid(88).requires_grad_(), torch.zeros(40, 88)
    options = ef.Grad(b_into=total)
    prepare(layer)().sum().backward()
    assert torch.equal(total, a.float().sum(0)[:, None].expand(40, 88))


def test_requires_grad_is_not_replayed_for_new_rows(cpu, monkeypatch):
    check_matmul_gradients(cpu, *cpu.operands(70), straight_through)
    monkeypatch.setattr(shape_queries, "values_requiring_grad", None)
    check_matmul_gradients(cpu, *cpu.operands(33), straight_through)


MODULE_HOOKS = ["register_full_backward_hook", "register_full_backward_pre_hook"]


@pytest.mark.parametrize("register", [*MODULE_HOOKS, "register_backward_hook"])
@pytest.mark.parametrize("trains_operand", [False, True])
@pytest.mark.parametrize("prepare", [lambda call: call, partial(compiled, fullgraph=False)])
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_modules_backward_hook_is_refused(cpu, register, trains_operand, prepare):
    (a, b), module = cpu.operands(), torch.nn.PReLU()
    getattr(module, register)(lambda *_: None)
    a.requires_grad_(trains_operand)
    with pytest.raises(ef.UnsupportedEpilogue, match=r"backward hook.*call's result"):
        prepare(lambda: ef.matmul(a, b, module))()
    with torch.no_grad():  # PyTorch would not run the hook here either
        assert torch.equal(ef.matmul(a, b, module), module(a.float() @ b.float()).to(a))


def test_a_global_backward_hook_is_refused(cpu):
    (a, b), _ = leaves_of(*cpu.operands())
    with (
        torch.nn.modules.module.register_module_full_backward_hook(lambda *_: None),
        pytest.raises(ef.UnsupportedEpilogue, match="backward hook"),
    ):
        ef.matmul(a, b, torch.nn.GELU())


@pytest.mark.parametrize(
    "hook",
    [
        lambda value: value.register_hook(lambda gradient: 2 * gradient),
        lambda value: value.retain_grad(),
        lambda value: value.grad_fn.register_prehook(lambda gradients: None),
        lambda value: torch.autograd.graph.register_multi_grad_hook([value], lambda _: None),
    ],
    ids=["register_hook", "retain_grad", "grad_fn", "multi_grad_hook"],
)
@pytest.mark.parametrize("prepare", [lambda call: call, partial(compiled, fullgraph=False)])
def test_a_tensor_hook_is_refused(cpu, hook, prepare):
    def epilogue(acc):
        hidden = acc * 2
        hook(hidden)
        return hidden.relu()

    (a, b), _ = leaves_of(*cpu.operands())
    with pytest.raises(ef.UnsupportedEpilogue, match="no hook can see it"):
        prepare(lambda: ef.matmul(a, b, epilogue))()


def test_a_module_fuses_while_flops_are_counted(cpu):
    with FlopCounterMode(display=False):
        check_matmul_gradients(cpu, *cpu.operands(), torch.nn.GELU())


def assert_same_gradients_or_none(call, reference, items, used=slice(None)):
    """Assert that the sum of the `used` results has PyTorch's gradients, including any None."""
    outcomes = []
    for function, widened in ((call, False), (reference, True)):
        arguments, leaves = leaves_of(*items, widened=widened)
        results = function(*arguments)
        loss = sum(y.sum() for y in (results[used] if isinstance(results, tuple) else [results]))
        outcomes.append(torch.autograd.grad(loss, leaves, allow_unused=True))
    for actual, expected in zip(*outcomes, strict=True):
        assert actual is expected is None or torch.equal(actual, expected.to(actual))


STEPS = {
    "round": torch.round,
    "decimals": partial(torch.round, decimals=1),
    "floor": torch.floor,
    "ceil": torch.ceil,
    "trunc": torch.trunc,
    "sign": torch.sign,
    "sgn": torch.sgn,
    "rounded_division": partial(torch.div, other=2, rounding_mode="floor"),
    "power_of_zero": lambda x: x**0,
    "filled": lambda x: x.fill_(1),
    "zeroed": lambda x: x.zero_(),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_function_has_a_gradient_of_zeros(cpu, name):
    def epilogue(acc, bias):
        return STEPS[name](acc + bias)

    assert_same_gradients_or_none(
        lambda a, b, bias: ef.matmul(a, b, epilogue, bias),
        lambda a, b, bias: epilogue(a @ b, bias),
        (*cpu.operands(), cpu.grid(88)),
    )


@eager_and_compiled
def test_zeros_flow_through_a_chain(target, prepare):
    stages = [(target.grid(40, 88), torch.add, target.grid(88)), (target.grid(88, 48), torch.sign)]
    assert_same_gradients_or_none(
        prepare(fused_chain(target)), chain_in_float64, (target.grid(70, 40), stages)
    )


def test_zeros_for_a_groups_argument(target):
    offsets = torch.tensor([30, 70], dtype=torch.int32, device=target.device)
    (a, b, bias), leaves = leaves_of(
        target.grid(70, 40), target.grid(2, 40, 88), target.grid(2, 88)
    )
    y = ef.grouped_matmul(
        *(a, b, offsets, lambda acc, bias: (acc + bias).round(), ef.per_group(bias)),
        config=target.config(),
    )
    for gradient, leaf in zip(torch.autograd.grad(y.sum(), leaves), leaves, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3)], ids=str)
def test_only_what_the_loss_does_not_reach_has_no_gradient(cpu, used):
    index = torch.arange(70)

    def epilogue(acc, bias, table):
        return acc.round(), bias.floor(), table[index] * acc.detach()

    assert_same_gradients_or_none(
        lambda a, b, *args: ef.matmul(a, b, epilogue, *args),
        lambda a, b, *args: epilogue(a @ b, *args),
        (*cpu.operands(), cpu.grid(88), cpu.grid(70, 88)),
        used,
    )


def quantized_weight(cpu, kind):
    weight = cpu.grid(64, 128)
    if kind == "blocked":
        return ef.block_k(weight)
    if kind == "sparse":
        return ef.sparsify(weight, prune=True)
    if kind == "permuted":
        codes = ef.quantize(weight, "int8", 64)
        order = torch.arange(128, dtype=torch.int32)
        return ef.QTensor.from_parts(codes.codes, "int8", 64, scale=codes.scale, perm=order)
    if kind == "nvfp4":
        return ef.quantize(weight, kind, global_scale=2.0)
    return ef.quantize(weight, kind, 32)


PARTS = [
    *(("uint4", "codes"), ("uint4", "scale"), ("uint4", "zero"), ("mxfp4", "scale")),
    *(("nvfp4", "global_scale"), ("permuted", "perm"), ("sparse", "positions")),
    ("blocked", "blocks"),
]


@eager_and_compiled
@pytest.mark.parametrize(("kind", "part"), PARTS)
def test_a_write_to_a_part_of_a_saved_weight_is_noticed(cpu, prepare, kind, part):
    x, weight = cpu.grid(9, 128).requires_grad_(), quantized_weight(cpu, kind)
    layer = prepare(lambda x, weight: ef.matmul(x, weight.T))
    (expected,) = torch.autograd.grad(layer(x, weight).sum(), x)
    y = layer(x, weight)
    getattr(weight, part).zero_()
    if kind == "blocked" and prepare is compiled:  # the graph saves its own unblocked copy
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
        return
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


ALIASES = {
    "whole": lambda weights: weights,
    "indexed": lambda weights: weights[0],
    "detached": torch.Tensor.detach,
    "parameter": partial(torch.nn.Parameter, requires_grad=False),
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("part", ["scale", "blocks"])
def test_a_write_through_an_alias_of_a_saved_weight_is_noticed(cpu, alias, part):
    x, plain = cpu.grid(9, 128).requires_grad_(), cpu.grid(2, 64, 128)
    weights = ef.quantize(plain, "int8", 32) if part == "scale" else ef.block_k(plain)
    y = ef.matmul(x, weights[0].T)
    getattr(ALIASES[alias](weights), part).mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@eager_and_compiled
def test_a_copy_into_the_parts_of_a_saved_weight_is_noticed(cpu, prepare):
    x, weight = cpu.grid(9, 128).requires_grad_(), quantized_weight(cpu, "int8")
    y = prepare(lambda x, weight: ef.matmul(x, weight.T))(x, weight)
    twin = ef.QTensor.from_parts(weight.codes, "int8", 32, scale=weight.scale)
    twin.copy_(quantized_weight(cpu, "int8"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_to_a_part_of_a_saved_input_is_noticed(cpu):
    x, weight = ef.quantize(cpu.grid(9, 128), "e4m3", 128), cpu.grid(128, 64).requires_grad_()
    y = ef.chain(x, ef.Stage(weight), ef.Stage(cpu.grid(64, 8)))
    x.mT.scale.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_hook_that_copies_a_saved_weight_allows_a_write(cpu):
    x, weight = cpu.grid(9, 128).requires_grad_(), quantized_weight(cpu, "uint4")
    (expected,) = torch.autograd.grad(ef.matmul(x, weight.T).sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        y = ef.matmul(x, weight.T)
    weight.scale.mul_(3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


WRITES = {
    "method": lambda tensor: tensor.mul_(2),
    "operator": lambda tensor: tensor.__imul__(2),
    "view": lambda tensor: tensor[:4].zero_(),
    "assignment": lambda tensor: tensor.__setitem__(0, 1),
    "data": lambda tensor: tensor.data.mul_(2),
    "new_data": lambda tensor: setattr(tensor, "data", tensor * 2),
    "out": lambda tensor: torch.neg(tensor, out=tensor),
    "inplace": lambda tensor: F.relu(tensor, inplace=True),
    "foreach": lambda tensor: torch._foreach_neg_([tensor]),
    "init": torch.nn.init.normal_,
    "overload": lambda tensor: torch.ops.aten.neg_.default(tensor),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("victim", range(3), ids=["a", "b", "argument"])
def test_an_epilogue_cannot_change_what_its_kernel_reads(cpu, mode, write, victim):
    def epilogue(acc, bias):
        biased = acc + bias
        WRITES[write](tensors[victim])
        return biased

    with mode():
        tensors = *cpu.operands(), cpu.grid(88)
        for _ in range(2):
            with pytest.raises(ef.UnsupportedEpilogue, match="changed in place"):
                ef.matmul(*tensors[:2], epilogue, tensors[2])


def test_a_write_on_a_later_call_is_noticed(cpu):
    def epilogue(acc, argument, writes):
        biased = acc + argument
        if writes:
            bias.add_(1)
        return biased

    (a, b), bias = cpu.operands(), cpu.grid(88)
    cpu.check(a, b, epilogue, bias, False)
    assert function_mode.write_free_code.get(id(epilogue.__code__))
    with pytest.raises(ef.UnsupportedEpilogue, match="changed in place"):
        ef.matmul(a, b, epilogue, bias, True)


def test_an_epilogue_cannot_change_a_part_an_index_or_an_earlier_stage(cpu):
    def zeroing(tensor):
        return lambda acc: (tensor.zero_(), acc)[1]

    x, weight, bias = cpu.grid(9, 128), quantized_weight(cpu, "uint4"), cpu.grid(64)
    offsets, later = torch.tensor([4, 9], dtype=torch.int32), cpu.grid(64, 8)
    for call in (
        lambda: ef.matmul(x, weight.T, zeroing(weight.scale)),
        lambda: ef.grouped_matmul(x, cpu.grid(2, 128, 8), offsets, zeroing(offsets)),
        lambda: ef.chain(x, ef.Stage(weight.T, torch.add, bias), ef.Stage(later, zeroing(bias))),
    ):
        with pytest.raises(ef.UnsupportedEpilogue, match="changed in place"):
            call()


def test_a_compiled_epilogue_cannot_change_its_argument(cpu):
    def layer(a, b, bias):
        return ef.matmul(a, b, lambda acc, argument: (acc + argument, bias.add_(1))[0], bias)

    with pytest.raises(ef.UnsupportedEpilogue, match="changed in place"):
        compiled(layer, fullgraph=False)(*cpu.operands(), cpu.grid(88))


def test_an_epilogue_may_change_a_tensor_that_no_kernel_reads(cpu):
    calls = torch.zeros(())
    for _ in range(2):
        cpu.check(*cpu.operands(), lambda acc: (calls.add_(1), acc.relu())[1])
    assert calls == 4  # the reference runs the epilogue too
