"""`ef.chain`, forward and backward. `test_back_to_back.py` covers two stages in one kernel."""

from functools import partial

import pytest
import torch
from cases.chains import CHAINS, chain_in_float64, fused_chain
from gradients import check_gradients, leaves_of, recorded_calls, recorded_saves
from helpers import as_tuple
from torch.multiprocessing.reductions import StorageWeakRef

import epifuse as ef


def one_by_one(target, a, stages):
    others = []
    for stage in stages:
        a, *rest = as_tuple(target.matmul(a, *stage))
        others += rest
    return (a, *others) if others else a


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_equals_its_stages_one_by_one(target, name):
    a, stages = target.grid(2, 70, 40), CHAINS[name](target)
    config = target.config(back_to_back=False)
    actual = ef.chain(a, *(ef.Stage(*stage) for stage in stages), config=config)
    torch.testing.assert_close(actual, one_by_one(target, a, stages), rtol=0, atol=0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_gradients(target, name, recompute):
    a, stages = target.grid(2, 70, 40), CHAINS[name](target)
    call = fused_chain(target, ef.Grad(recompute=recompute))
    check_gradients(call, chain_in_float64, a, stages, roundings=len(stages), forward=False)


@pytest.mark.parametrize("name", CHAINS)
def test_in_fp32_nothing_but_the_order_of_sums_differs(cpu, name):
    a, stages = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.float() if tensor.is_floating_point() else tensor,
        (cpu.grid(2, 70, 40), CHAINS[name](cpu)),
    )
    check_gradients(fused_chain(cpu), partial(chain_in_float64, dtype=a.dtype), a, stages)


@pytest.mark.parametrize("name", CHAINS)
def test_later_steps_follow_their_own_tensors(target, name):
    for _ in range(3):
        a, stages = target.grid(2, 70, 40), CHAINS[name](target)
        check_gradients(
            fused_chain(target), chain_in_float64, a, stages, roundings=len(stages), forward=False
        )
        actual = ef.chain(
            a, *(ef.Stage(*stage) for stage in stages), config=target.config(back_to_back=False)
        )
        torch.testing.assert_close(actual, one_by_one(target, a, stages), rtol=0, atol=0)


def test_later_steps_follow_their_own_scalars_and_aliases(target):
    x, w, other = target.grid(3, 48, 48)
    for alpha, beta, second, residual in (
        (1.0, 2.0, w, x),
        (0.5, -1.0, w, x),
        (2.0, 0.5, other, w),
        (1.0, 1.0, x, other),
    ):

        def stages(w, second, residual, alpha=alpha, beta=beta):
            return [
                (w, lambda acc: (alpha * acc).tanh()),
                (second, lambda acc, residual: beta * acc * residual, residual),
            ]

        calls = (
            lambda x, *rest, run=run: run(x, stages(*rest))
            for run in (fused_chain(target), chain_in_float64)
        )
        check_gradients(*calls, x, w, second, residual, roundings=2, forward=False)


def test_a_cotangent_of_zeros_that_has_no_memory(target):
    (a, stages), leaves = leaves_of(target.grid(70, 40), CHAINS["gelu"](target))
    gradients = torch.autograd.grad(fused_chain(target)(a, stages).sgn().sum(), leaves)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("repeats", [1, 2])
def test_the_backward_pass_frees_each_activation_when_it_is_done(cpu, repeats):
    for _ in range(repeats):
        (a, stages), leaves = leaves_of(cpu.grid(60 + repeats, 40), CHAINS["gelu"](cpu))
        with recorded_saves(*leaves) as saved:
            y = fused_chain(cpu)(a, stages)
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in saved]
        saved.clear()
        with recorded_calls(
            lambda _, storages=storages: sum(not storage.expired() for storage in storages)
        ) as alive:
            y.sum().backward()
    assert alive == [2, 2, 1, 0, 0]


@pytest.mark.parametrize(("name", "outputs"), [("gelu", 2), ("relu", 1), ("halves", 2)])
def test_an_activations_gradient_is_the_next_matmuls_epilogue(target, name, outputs):
    (a, stages), leaves = leaves_of(target.grid(70, 40), CHAINS[name](target))
    y = fused_chain(target)(a, stages)
    with recorded_calls() as calls:
        torch.autograd.grad(y, leaves, torch.ones_like(y))
    products = [call.program for call in calls if any(call.program.find("acc"))]
    assert [len(program.results) for program in products] == [1, outputs, 1, 1]
    assert len(calls) == 4 + (name == "gelu")  # one more sums the last bias's gradient


def test_the_backward_pass_stops_at_frozen_stages(target):
    a, stages = target.grid(70, 40), CHAINS["other_results"](target)
    last = stages[-1][0].requires_grad_()
    y, *others = fused_chain(target)(a, stages)
    assert [result.requires_grad for result in others] == [False, False, True]
    with recorded_calls() as calls:
        y.sum().backward()
    assert sum(any(call.program.find("acc")) for call in calls) == 1
    assert last.grad.shape == last.shape


def test_b_into_starts_the_backward_pass_at_a_frozen_stage(target):
    a, (first, last) = target.grid(70, 40), CHAINS["relu"](target)
    total = torch.zeros(40, 136, device=target.device)
    second = ef.Stage(last[0].requires_grad_())
    ef.chain(a, ef.Stage(*first, grad=ef.Grad(b_into=total)), second).sum().backward()
    ef.chain(a, ef.Stage(first[0].requires_grad_(), torch.relu), second).sum().backward()
    assert torch.equal(total.to(a), first[0].grad)


def test_only_an_earlier_stages_result_may_be_used(target):
    def first_other(call):
        return lambda a, stages: call(a, stages)[1]

    a, stages = target.grid(70, 40), CHAINS["other_results"](target)
    check_gradients(first_other(fused_chain(target)), first_other(chain_in_float64), a, stages)


def test_out_dtype_leaves_the_intermediate_alone(cpu):
    a, stages = cpu.grid(70, 40), CHAINS["other_results"](cpu)
    half, single, index = torch.float16, torch.float32, torch.int64
    for asked, dtypes in (
        (None, [a.dtype, single, index, single]),
        (half, [half, half, index, half]),
        ((single, None, torch.int32, half), [single, single, torch.int32, half]),
    ):
        results = fused_chain(cpu, out_dtype=asked)(a, stages)
        assert [result.dtype for result in results] == dtypes
    hidden = ef.matmul(a, *stages[0])[0]
    assert torch.equal(results[0], 2 * hidden.float() @ stages[1][0].float())


def test_explain_lists_every_stage(cpu):
    stages = [ef.Stage(*stage) for stage in CHAINS["gelu"](cpu)]
    config = ef.Config(arch="sm_90", back_to_back=False)
    plan = ef.explain(ef.chain, cpu.grid(70, 40).requires_grad_(), *stages, config=config)
    assert (plan.route, len(plan.kernels), plan.workspace_bytes) == ("hopper", 2, 70 * 136 * 2)
    assert ef.explain(ef.chain, cpu.grid(70, 40), *stages, config=plan.config) == plan


REFUSALS = {
    "at least one": lambda a, b: ef.chain(a),
    "Stage 1 is a tuple": lambda a, b: ef.chain(a, ef.Stage(b), (b.T, torch.relu)),
    r"\(70, 88\) and `b` \(40, 88\)": lambda a, b: ef.chain(a, ef.Stage(b), ef.Stage(b)),
    "do not pair": lambda a, b: ef.chain(a, ef.Stage(b), ef.Stage(b.T.float())),
    "has 2 entries": lambda a, b: ef.chain(a, ef.Stage(b), ef.Stage(b.T), out_dtype=(None, None)),
    "must be a function": lambda a, b: ef.chain(a, ef.Stage(b, b[0])),
    "two dimensions": lambda a, b: ef.chain(a, ef.Stage(b, torch.sum), ef.Stage(b.T)),
    "not chain": lambda a, b: ef.tune(ef.chain, a, ef.Stage(b)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_come_before_any_launch(cpu, message):
    with recorded_calls() as calls, pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message](*cpu.operands())
    assert not calls
