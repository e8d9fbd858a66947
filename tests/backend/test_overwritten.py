"""A tensor that eager PyTorch does not save may be overwritten before the backward pass."""

import pytest
import torch
import torch.nn.functional as F
from backend import compiled_with_codegen, compiled_without_codegen

BF16 = torch.bfloat16


def assert_like_eager(gradients_with, compile_function):
    """`gradients_with` takes a compiler, and runs a step. A stale operand is wrong by about 1."""
    results = []
    for compiler in (lambda function: function), compile_function:
        torch.manual_seed(0)
        results.append(gradients_with(compiler))
    for expected, actual in zip(*results, strict=True):
        assert (actual is None) == (expected is None)
        assert expected is None or (actual - expected).norm() <= 2**-5 * expected.norm()


@torch.no_grad()
def overwrite(*tensors):
    for tensor in tensors:
        tensor.copy_(1 - tensor.flip(-1))


def with_codegen(target):
    return lambda function: compiled_with_codegen(function, target.config())


def without_codegen(target):
    return lambda function: compiled_without_codegen(function, target.config())


COPIES = {"autocast's copy": lambda book: book.float(), "a clone": lambda book: book.clone()}


@pytest.mark.parametrize("is_in_graph", [False, True])
@pytest.mark.parametrize("copy", COPIES)
def test_a_codebook(target, copy, is_in_graph):
    def gradients_with(compiler):
        book, x = target.normal(64, 32) / 4, target.normal(16, 32).float().requires_grad_()

        def distance(x):
            loss = F.linear(x, COPIES[copy](book)).float().square().sum()
            overwrite(*[book] * is_in_graph)
            return loss

        with torch.autocast(target.device, BF16):
            loss = compiler(distance)(x)
        overwrite(*[book] * (not is_in_graph))
        loss.backward()
        return x.grad, book

    assert_like_eager(gradients_with, with_codegen(target))


@pytest.mark.parametrize("trains", [False, True])
def test_a_state_moves_to_its_history_before_it_is_updated(target, trains):
    def results_with(compiler):
        state, history, other = (target.normal(16, 16) for _ in range(3))

        def step(x):
            y = (x @ state.clone()).tanh()
            with torch.no_grad():
                oldest = other.clone()
                other.copy_(history.T)
                history.copy_(state)
                state.copy_(y + oldest)
            return y

        return compiler(step)(target.normal(16, 16).requires_grad_(trains)), state, history, other

    assert_like_eager(results_with, with_codegen(target))


def test_a_clone_of_an_input_may_be_written_to_and_returned(cpu):
    def results_with(compiler):
        x, weight = cpu.normal(16, 32).requires_grad_(), cpu.normal(32, 32)

        def function(x):
            copy = x[:, ::2].clone()
            row = copy[3]
            copy[2:] *= 2
            return copy, copy @ weight[:16] + row.sum()

        copy, y = compiler(function)(x)
        (copy.sum() + y.square().sum()).backward()
        overwrite(copy)
        return x, x.grad, y

    assert_like_eager(results_with, without_codegen(cpu))


def head(returns=False, softcap=None, **options):
    def function(x, weight, bias, labels):
        logits = F.linear(x, weight, bias)
        logits = (logits / softcap).tanh() * softcap if softcap else logits
        loss = F.cross_entropy(logits.float(), labels, **options).mean()
        return (loss, logits) if returns else (loss,)

    return function


HEADS = {
    "a mean": head(),
    "stored": head(reduction="none"),
    "recomputed": head(reduction="none", label_smoothing=0.1),
    "returned": head(returns=True),
    "returned and capped": head(returns=True, softcap=3.0),
}


@pytest.mark.parametrize("is_in_graph", [False, True])
@pytest.mark.parametrize("unsaved", ["x", "weight", "both, under autocast"])
@pytest.mark.parametrize("name", HEADS)
def test_the_operands_of_a_loss(target, name, unsaved, is_in_graph):
    """Eager PyTorch saves an operand only for the other's gradient, and never the bias."""
    autocasts = unsaved not in ("x", "weight")

    def gradients_with(compiler):
        operands = target.normal(48, 16), target.normal(72, 16) / 4, target.normal(72)
        x, weight, bias = (item.float() if autocasts else item for item in operands)
        changed = {"x": [x, bias], "weight": [weight, bias]}.get(unsaved, [x, weight, bias])
        for tensor in changed:
            tensor.requires_grad_()

        def function(*inputs):
            results = HEADS[name](*inputs)
            overwrite(*changed * is_in_graph)
            return results

        labels = torch.randint(72, (48,), device=target.device)
        with torch.autocast(target.device, BF16, enabled=autocasts):
            results = compiler(function)(x, weight, bias, labels)
        overwrite(*changed * (not is_in_graph))
        sum(result.float().square().mean() for result in results).backward()
        return x.grad, weight.grad, bias.grad

    assert_like_eager(gradients_with, without_codegen(target))


def test_a_view_under_no_grad_stops_the_gradient_of_returned_logits(cpu):
    def function(x, *rest):
        with torch.no_grad():
            x = x.view(48, 16)
        return HEADS["returned"](x, *rest)

    def gradients_with(compiler):
        leaves = [cpu.normal(*shape).requires_grad_() for shape in ((3, 16, 16), (72, 16), (72,))]
        loss, logits = compiler(function)(*leaves, torch.randint(72, (48,)))
        (loss + logits.float().square().mean()).backward()
        return [leaf.grad for leaf in leaves]

    assert_like_eager(gradients_with, without_codegen(cpu))
