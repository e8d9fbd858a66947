"""Taking, summing and multiplying rows by index."""

import itertools

import pytest
import torch
from helpers import in_cuda_graph
from indexed_rows import assert_exact, on_each_device, selection, slots_into
from torch.fx.experimental.proxy_tensor import make_fx

from epifuse.arch import Gpu
from epifuse.codegen.standalone.moe_rows import generate_rows
from epifuse.dispatch.run import moe_rows
from epifuse.dispatch.run.launch_replay import replay_for
from epifuse.plan.problem.layout import Layout
from epifuse.plan.standalone.moe_rows import Work, plan_rows

WIDTHS = [1, 3, 6, 20, 64, 360, 2880]
LAYOUTS = {
    "dense": lambda y: y,
    "padded": lambda y: torch.cat([y, y * torch.nan], 1)[:, : y.shape[1]],
    "misaligned": lambda y: torch.cat([y[:, :1] * torch.nan, y], 1)[:, 1:],
    "transposed": lambda y: y.T.contiguous().T,
    "expanded": lambda y: y[:1, :1].expand_as(y),
}


def by_slices(y, ends):
    bounds = [0, *ends.clamp(0, len(y)).tolist()]
    return torch.stack([y[a:b].double().sum(0) for a, b in itertools.pairwise(bounds)])


def check_everything(on, y, choices, dtype=None, index_dtype=torch.int32):
    (count, width), out = y.shape, dtype or y.dtype
    slots = slots_into(count, 37, choices, device=on.device, dtype=index_dtype)
    weights, x = on.grid(choices, 37, dtype=torch.float32).T, on.grid(37, width, dtype=out)
    index, wide = slots[:, 0], y.double()
    assert_exact(moe_rows.taken_rows(y, index), selection(index, count) @ wide, y.dtype)
    assert_exact(moe_rows.summed_rows(y, slots, dtype=dtype), selection(slots, count) @ wide, out)
    weighted = selection(slots, count, weights)
    assert_exact(moe_rows.summed_rows(y, slots, weights, dtype), weighted @ wide, out)
    assert_exact(
        moe_rows.summed_by_index(x, slots, count, None, weights), weighted.T @ x.double(), out
    )
    dots = selection(slots.flatten(), count).view(37, choices, -1) @ wide @ x.double()[..., None]
    assert_exact(moe_rows.dotted_rows(y, slots, x, out), dots[..., 0], out)
    for targets in (1, 4, 50):
        index = slots_into(targets, count, device=on.device, dtype=index_dtype)
        expected = selection(index, targets).T @ wide
        assert_exact(moe_rows.summed_by_index(y, index, targets, dtype), expected, out)
        ends = torch.randint(count, (targets,), dtype=index_dtype, device=on.device).sort().values
        assert_exact(moe_rows.summed_segments(y, ends, dtype), by_slices(y, ends), out)


@pytest.mark.parametrize(("width", "choices"), [*zip(WIDTHS, [2, 1, 11, 3, 8, 4, 2], strict=True)])
@on_each_device
def test_widths(on, width, choices):
    check_everything(on, on.grid(150, width), choices)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_each_device
def test_layouts(on, layout):
    check_everything(on, LAYOUTS[layout](on.grid(150, 64)), 8)


@pytest.mark.parametrize(
    ("source", "out"),
    [(torch.float16, None), (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
)
@on_each_device
def test_dtypes(on, source, out):
    check_everything(on, on.grid(150, 264, dtype=source), 2, out, torch.int64)


@pytest.mark.parametrize("width", [1, 264])
@pytest.mark.parametrize(
    "ends", [[0, 0, 19000, 19001, 19001], [9, 20000, 10**9], [-5, 15000, 3, 17000], [0, 0]], ids=str
)
@on_each_device
def test_long_segments(on, width, ends):
    y, ends = on.grid(20000, width), torch.tensor(ends, device=on.device)
    y[int(ends.max()) :] = torch.nan
    for _ in range(2):  # the second call finds the semaphores as the first left them
        assert_exact(
            moe_rows.summed_segments(y, ends, torch.float32), by_slices(y, ends), torch.float32
        )


@on_each_device
@pytest.mark.parametrize("count", [2**15 - 1, 2**15, 70000])
def test_many_targets(on, count):
    y, index = on.grid(40, 8), slots_into(count, 40, device=on.device)
    index[-3:] = torch.tensor([count - 1, count - 1, count])
    expected = selection(index, count).T @ y.double()
    assert_exact(moe_rows.summed_by_index(y, index, count), expected, y.dtype)


@on_each_device
def test_skipped_rows_and_weights_may_be_nan(on):
    y = on.grid(3, 16)
    y[0] = y[2] = torch.nan
    slots = torch.tensor([[1, -1], [3, -1]], device=on.device)
    weights = torch.where(slots == 1, 2.0, torch.nan)
    assert_exact(
        moe_rows.summed_rows(y, slots, weights), torch.stack([y[1] * 2, y[1] * 0]), y.dtype
    )


@on_each_device
def test_taking_keeps_the_bits(on):
    x = torch.tensor([[-0.0, 1e-40, torch.inf, -1.5]], device=on.device)
    taken = moe_rows.taken_rows(x, torch.tensor([0, 1], device=on.device))
    assert torch.equal(taken.view(torch.int32), torch.cat([x, x.new_zeros(1, 4)]).view(torch.int32))


@pytest.mark.parametrize(("count", "width", "tokens"), [(0, 8, 3), (5, 0, 3), (5, 8, 0)])
@on_each_device
def test_zero_sizes(on, count, width, tokens):
    y, slots = on.grid(count, width), torch.zeros(tokens, 2, dtype=torch.int32, device=on.device)
    index = slots.new_full((count,), -1)
    for actual in (
        moe_rows.taken_rows(y, slots[:, 0]),
        moe_rows.summed_rows(y, slots[:, :0]),
        moe_rows.summed_segments(y, slots[:, 0]),
        moe_rows.summed_by_index(y, index, tokens),
    ):
        assert_exact(actual, y.new_zeros(tokens, width), y.dtype)


@on_each_device
def test_a_recorded_launch_list_replays_the_row_kernels(on):
    runs = []

    def work(tensors):
        y, index = tensors
        runs.append(None)
        return [moe_rows.summed_by_index(moe_rows.taken_rows(y, index), index, len(y))], None

    for _ in range(3):
        y, index = on.grid(9, 16), slots_into(9, 20, device=on.device)
        (actual,), _ = replay_for(work, [y, index]).run([y, index], (), work)
        picks = selection(index, 9)
        assert_exact(actual, picks.T @ picks @ y.double(), y.dtype)
    assert len(runs) == 1


def test_tracing_keeps_sizes_symbolic(cpu):
    def work(y, slots, ends):
        taken = moe_rows.taken_rows(moe_rows.summed_rows(y, slots), slots[:, 0])
        return moe_rows.summed_segments(moe_rows.summed_by_index(taken, slots, y.shape[0]), ends)

    def inputs(count, tokens, width):
        slots = slots_into(count, tokens, 2, device="cpu")
        return cpu.grid(count, width), slots, torch.arange(count - 3)

    graph, others = make_fx(work, tracing_mode="symbolic")(*inputs(9, 7, 16)), inputs(20, 11, 24)
    assert graph.code.count("epifuse.rows") == 4
    assert torch.equal(graph(*others), work(*others))


def test_mismatched_tensors_never_reach_a_kernel(cpu):
    with pytest.raises(ValueError, match=r"summed_rows cannot make .* \(3, 1\) torch.float32"):
        moe_rows.summed_rows(cpu.grid(5, 8), torch.zeros(3, 2, dtype=torch.int32), torch.ones(3, 1))


@pytest.mark.gpu
def test_a_graph_follows_new_indices_with_the_same_bits():
    y, ends = torch.randn(30000, 136, device="cuda"), torch.tensor([7, 30000], device="cuda")
    index = slots_into(3, 30000, device="cuda")

    def step():
        return moe_rows.summed_segments(y, ends), moe_rows.summed_by_index(y, index, 3)

    graph, results = in_cuda_graph(step)
    for first in (0, 12345, 30000):
        ends[0] = first
        index.copy_(slots_into(3, 30000, device="cuda"))
        graph.replay()
        assert all(map(torch.equal, results, step()))


@pytest.mark.gpu
def test_past_two_billion_elements():
    y = torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16, device="cuda")
    y[-1] = 1
    index = torch.arange(len(y), dtype=torch.int32, device="cuda")
    assert moe_rows.taken_rows(y, index)[-1].eq(1).all()
    assert moe_rows.summed_segments(y, index[-1:] + 1).eq(1).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("work", "source", "index", "factor", "out_rows"),
    [
        (Work.LISTED, (512, 2880), (4096,), None, 4096),
        (Work.LISTED, (4096, 2048), (512, 8), (512, 8), 512),
        (Work.COMBINED, (4096, 2048), (512, 8), (512, 8), 512),
        (Work.COMBINED, (4096, 1), (4096,), None, 4096),
        (Work.SEGMENTS, (32768, 5760), (32,), None, 32),
        (Work.SEGMENTS, (16384, 1), (8,), None, 8),
        (Work.INDEXED, (512, 2048), (512, 8), (512, 8), 4096),
        (Work.DOTS, (4096, 2048), (512, 8), (512, 2048), 512),
    ],
)
def test_kernels_build_without_spills(arch, work, source, index, factor, out_rows):
    from builds import assert_clean

    def layout(shape, dtype=torch.bfloat16):
        return shape and Layout.of(torch.empty(shape, dtype=dtype, device="meta"))

    layouts = layout(source), layout(index, torch.int32), layout(factor)
    plan = plan_rows(work, *layouts, layout((out_rows, source[1])), Gpu.named(arch))
    assert_clean(generate_rows(plan.spec, Gpu.named(arch)))
