"""An embedding's gradient touches only the rows that were looked up, and is as accurate."""

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen, results_and_gradients
from torch._inductor.utils import run_and_get_code

from epifuse.backend.entry import compile_graph

ROWS, WIDTH = 1000, 64

MODELS = {
    "alone": lambda table, ids: F.embedding(ids, table).tanh(),
    "padded": lambda table, ids: F.embedding(ids, table, padding_idx=3),
    "int32": lambda table, ids: F.embedding(ids.int().T, table),
    "one_token": lambda table, ids: F.embedding(ids[0, 0], table),
    "by_frequency": lambda table, ids: F.embedding(ids, table, scale_grad_by_freq=True),
    "tied": lambda table, ids: F.embedding(ids, table, padding_idx=0).tanh() @ table.T,
    "twice": lambda table, ids: (F.embedding(ids, table) * F.embedding(ids + 1, table)) @ table.T,
    "penalized": lambda table, ids: (F.embedding(ids, table), table.square().sum(0), table + 1),
}


def token_ids(target, *sizes):
    """Most tokens are one of a few, so 16-bit sums of their gradients would lose digits."""
    uniform = torch.rand(sizes, generator=torch.Generator().manual_seed(0))
    return (uniform**12 * (ROWS - 1)).long().to(target.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_as_accurate(target, name, dtype):
    inputs = [(target.normal(ROWS, WIDTH) / 8).to(dtype), token_ids(target, 3, 50)]
    compiled = compiled_without_codegen(MODELS[name], target.config())
    assert_as_accurate(compiled, MODELS[name], inputs)


@pytest.mark.parametrize("name", ["padded", "tied"])
def test_inductor_sums_in_fp32_without_a_copy_of_the_table(target, name):
    torch.compiler.reset()
    model, table = MODELS[name], target.normal(ROWS, WIDTH) / 8
    options = {"config": target.config()}
    compiled = torch.compile(model, backend=compile_graph, options=options)
    inputs = [table, token_ids(target, 4, 600)]
    _, (_, backward) = run_and_get_code(results_and_gradients, compiled, inputs)
    assert f"(({ROWS}, {WIDTH}), ({WIDTH}, 1), torch.float32)" not in backward
    for sizes in [(4, 600), (3, 7), (9, 200)]:
        inputs = [table, token_ids(target, *sizes)]
        _, exact = results_and_gradients(model, [table.double(), inputs[1]])
        _, gradient = results_and_gradients(compiled, inputs)
        assert ((gradient - exact).norm(dim=1) <= 2**-7 * exact.norm(dim=1)).all()
