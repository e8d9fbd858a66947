"""`ef.distributed` in several processes.

The processes are slow to start, so each test runs many checks. A check is a function of a `Rank`.
"""

import copy
import json
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import low_precision
from cases.structures import CASES
from gradients import assert_gradients, backpropagate, cotangents_for, leaves_of
from helpers import as_tuple, assert_rounded, assert_same_quantized, in_cuda_graph, in_float64
from ranks import ROOT, TIMEOUT, Rank, spawn, torchrun
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef
from epifuse.distributed import ColumnParallelLinear, RowParallelLinear, matmul_all_reduce
from epifuse.distributed.topology import GpuInfo, survey

FUSED = "one_shot", "two_shot"
SHORT = timedelta(seconds=1)


def gelu_and_residual(acc, bias, residual):
    return F.gelu(acc + bias) + residual


def normed(acc, bias, residual):
    total = acc + bias + residual
    return total, F.rms_norm(total, total.shape[-1:]), total.sum(-2)


def every_structure(rank):
    for case in CASES.values():
        rank.check(*case.call(rank))


def some_structures(rank):
    for name in ("layer_norm", "columns", "router", "attention_of_three"):
        rank.check(*CASES[name].call(rank))


def shapes(rank):
    rank.check(*rank.operands(1, 88, 300))
    rank.check(rank.grid(3, 1, 50, 40), rank.grid(2, 40, 24))
    rank.check(*rank.operands(70, 88, 2))  # the first rank's shard is empty
    (a, b), (low, tail) = rank.operands(), rank.operands(k=16)
    rank.check((a, low), (b, tail), lambda acc, extra, alpha: acc + alpha * extra, 0.5)


def what_only_the_collective_takes(rank):
    a, b = rank.operands()
    scaled = low_precision.operand(rank, (88, 32), ("nvfp4", {"global_scale": 0.5})).T
    raw = [low_precision.operand(rank, shape, low_precision.I8) for shape in ((70, 32), (32, 88))]
    calls = [(a[:0], b), (a.float(), b.float()), (a[:, :32], scaled), raw]
    for call in calls:
        actual = rank.summed(*call, algorithm=None, out_dtype=torch.float32)
        assert_rounded(actual, rank.size * in_float64(*call))
        with pytest.raises(ValueError, match=r"'two_shot' is impossible, because .* 'collective'"):
            rank.summed(*call, algorithm="two_shot", out_dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="would round an integer result"):
        rank.summed(*raw)


def same_bits_whatever_the_layouts(rank):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def transposed(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    a, b = rank.normal(2, 150, 1000) / 32, rank.normal(328, 1000).T
    arguments = rank.normal(328), rank.normal(2, 150, 328)
    change = [torch.clone, transposed, shifted, torch.Tensor.contiguous][rank.index]
    local_a, local_b = rank.shards(a, b)
    local_b = local_b.contiguous() if rank.index % 2 else shifted(local_b.T.contiguous()).T
    actual = rank.summed(
        change(local_a), local_b, normed, *map(change, arguments), out_dtype=torch.float32
    )
    rank.assert_alike(actual)
    for got, want in zip(actual, in_float64(a, b, normed, *arguments), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-3)


def rows_keep_their_bits(rank):
    a, b = rank.normal(300, 520), rank.normal(88, 520).T
    options = {"config": ef.Config(batch_invariant=True), "out_dtype": torch.float32}
    assert torch.equal(rank.matmul(a, b, **options)[-3:], rank.matmul(a[-3:], b, **options))


def one_mask_from_different_seeds(rank):
    a, b = rank.operands()
    with torch.random.fork_rng():
        torch.manual_seed(rank.index)
        first, second = (rank.matmul(a, b, lambda acc: F.dropout(acc + 64)) for _ in range(2))
    rank.assert_alike((first, second))
    assert 0.45 < (first == 0).float().mean() < 0.55
    assert not torch.equal(first, second)
    assert_rounded(first, (first != 0) * 2 * (in_float64(a, b) + 64))


def quantized_results(rank):
    a, b = rank.operands(128, 256)
    for block in ((1, 128), (128, 1)):
        call = a, b, lambda acc, block=block: ef.quantize(acc, "e4m3", block)
        assert_same_quantized(rank.matmul(*call), ef.matmul(*call))


def scales_of_each_rank(rank):
    per_tensor, per_row = ("e4m3", None), ("e4m3", low_precision.ROW)
    for kinds in (
        (per_row, per_tensor),
        low_precision.BLOCK_FP8,
        (low_precision.BF16, low_precision.INT4),
    ):
        every = [
            low_precision.operands(rank, *kinds, k=128 * (1 + index)) for index in range(rank.size)
        ]
        actual = rank.summed(*every[rank.index], out_dtype=torch.float32)
        assert torch.equal(actual.double(), sum(in_float64(*pair) for pair in every))


def gradients(rank):
    items = *rank.operands(), rank.grid(88), rank.grid(70, 88)
    (a, b, *arguments), leaves = leaves_of(*items, widened=True)
    expected = gelu_and_residual(a @ b, *arguments)
    cotangents = cotangents_for(expected)
    of_a, of_b, *others = backpropagate(expected, cotangents, leaves)
    for _ in range(2):
        (a, b, *arguments), leaves = leaves_of(*rank.shards(*items[:2]), *items[2:])
        actual = rank.summed(a, b, gelu_and_residual, *arguments)
        assert_rounded(actual.detach(), expected.detach())
        actual_gradients = backpropagate(actual, cotangents, leaves)
        # A shard's rows are short, so the tolerance is taken from the rows of the whole gradient.
        whole = [
            torch.cat(rank.gathered(shard), dim)
            for shard, dim in ((actual_gradients[0], 1), (actual_gradients[1], 0))
        ]
        actual_gradients = [
            gradient.to(rank.device) for gradient in (*whole, *actual_gradients[2:])
        ]
        assert_gradients(actual_gradients, [of_a, of_b, *others], torch.bfloat16, roundings=3)
        rank.assert_alike(tuple(actual_gradients[2:]))


def every_gradient(rank):
    """A backward pass that read the local accumulator would see only one shard's partial sum."""
    for case in CASES.values():
        a, b, epilogue, *arguments = case.call(rank)
        (a, b, *arguments), leaves = leaves_of(a, b, *arguments)
        expected = ef.matmul(a, b, epilogue, *arguments)
        cotangents = cotangents_for(expected)
        if all(cotangent is None for cotangent in cotangents):
            continue
        actual = backpropagate(rank.matmul(a, b, epilogue, *arguments), cotangents, leaves)
        wanted, count = backpropagate(expected, cotangents, leaves), 1 + len(as_tuple(b))
        for of_operand in (gradient for gradient in actual[:count] if gradient is not None):
            dist.all_reduce(of_operand)  # each rank has zeros outside its shard
        torch.testing.assert_close(actual, wanted, equal_nan=True)


def layers(rank, compiled=False):
    whole = torch.nn.Sequential(torch.nn.Linear(40, 90), torch.nn.GELU(), torch.nn.Linear(90, 48))
    whole.to(rank.device)
    options = {"algorithm": rank.algorithm, "timeout": TIMEOUT}
    up = ColumnParallelLinear.from_linear(whole[0], activation=F.gelu, **options)
    down = RowParallelLinear.from_linear(whole[2], **options)
    model = torch.nn.Sequential(up, down)
    model = torch.compile(model, backend="aot_eager") if compiled else model
    x, cotangents = rank.normal(2, 35, 40, dtype=torch.float32), [rank.grid(2, 35, 48)]
    (x, exact_x), exact = (tensor.requires_grad_() for tensor in (x, x.double())), whole.double()
    expected = exact(exact_x)
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        actual = model(x)
    tensors = backpropagate(actual, cotangents, [x, *model.parameters()])
    rank.assert_alike((actual, tensors[0], tensors[-1]))
    dims = None, 0, 0, 1, None
    pairs = zip(tensors, dims, strict=True)
    tensors = [
        gradient if dim is None else torch.cat(rank.gathered(gradient), dim)
        for gradient, dim in pairs
    ]
    wanted = backpropagate(expected, cotangents, [exact_x, *exact.parameters()])
    tensors = [tensor.to(rank.device) for tensor in (actual, *tensors)]
    assert_gradients(tensors, [expected, *wanted], actual.dtype, roundings=4)


def compiled_layers(rank):
    layers(rank, compiled=True)


def new_layers(rank):
    with torch.random.fork_rng():
        torch.manual_seed(rank.index)
        down = RowParallelLinear(90, 48, activation=torch.nn.ReLU())
    up = ColumnParallelLinear(40, 90, bias=False)
    assert sum(len(shard) for shard in rank.gathered(up.weight)) == 90
    assert not torch.equal(*(shard[:8] for shard in rank.gathered(up.weight)[:2]))
    assert 0.9 < down.weight.abs().max() * 90**0.5 <= 1
    x, seen = rank.normal(40, dtype=torch.float32), []
    down.activation.register_forward_hook(lambda *call: seen.append(call[-1]))
    y = copy.deepcopy(down)(up(x))
    rank.assert_alike(y)
    assert y.shape == (48,)
    assert torch.equal(*seen, y)
    with pytest.raises(ValueError, match=rf"takes \(\.\.\., {len(up.weight)}\)"):
        down(rank.normal(3, 90))


def layers_from_the_meta_device(rank):
    for kind in (RowParallelLinear, ColumnParallelLinear):
        torch.manual_seed(0)
        expected = kind(90, 50).state_dict()
        layer = kind(90, 50, device="meta").to_empty(device="cpu")
        weight = layer.weight
        torch.manual_seed(0)
        layer.reset_parameters()
        assert layer.weight is weight
        torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def smaller_groups(rank):
    group, _ = dist.new_subgroups(rank.size // 2)
    a, b = rank.operands()
    first = rank.index // group.size() * group.size()
    weight = sum(range(first, first + group.size()))
    assert_rounded(rank.summed(a * rank.index, b, group=group), weight * in_float64(a, b))


def bad_options(rank):
    a, b = rank.operands()
    for options, kind, words in [
        ({"algorithm": "ring"}, ValueError, "must be None or one of"),
        ({"timeout": 5}, TypeError, "must be a datetime.timedelta"),
        ({"timeout": timedelta(0)}, ValueError, "a millisecond or more"),
        ({"group": dist.GroupMember.NON_GROUP_MEMBER}, TypeError, "that this rank is in"),
    ]:
        with pytest.raises(kind, match=words):
            rank.summed(a, b, **options)
    with FlopCounterMode(display=False), pytest.raises(NotImplementedError, match="dispatch mode"):
        rank.summed(a, b)


def mismatched_shapes(rank):
    for odd in ((88, 70), (71, 88)):  # (88, 70) has as many elements as the other ranks' results
        with pytest.raises(ValueError, match=rf"do not match.* Rank {rank.index} came for sums"):
            rank.summed(*rank.operands(*odd if rank.index == 1 else (70, 88)))
    with pytest.raises(ValueError, match="do not match"):
        rank.summed(*rank.operands(), torch.relu if rank.index == 1 else torch.abs)
    torch.manual_seed(0)
    rank.check(*rank.operands())


def a_missing_rank(rank):
    group = dist.new_group()
    if rank.index:
        with pytest.raises(RuntimeError, match="did not reach matmul_all_reduce within 1 s"):
            rank.summed(*rank.operands(), group=group, timeout=SHORT)
    dist.barrier()


def a_rank_that_is_missing_from_the_survey(rank):
    group, card = dist.new_group(), GpuInfo("host", f"GPU {rank.index}")
    if rank.index == 0:
        with pytest.raises(RuntimeError, match=r"Ranks \[1.*\] did not reach"):
            survey(group, card, SHORT.total_seconds())
    dist.barrier()
    cards = survey(group, card, TIMEOUT.total_seconds()).cards
    assert [peer.uuid for peer in cards] == [f"GPU {index}" for index in range(rank.size)]


def graphs_and_streams(rank):
    a, b = rank.operands()
    graph, result = in_cuda_graph(lambda: rank.matmul(a, b))
    for _ in range(3):
        a.copy_(rank.grid(*a.shape))
        graph.replay()
        assert_rounded(result, in_float64(a, b))
    lefts, results = [rank.grid(*a.shape) for _ in range(4)], []
    torch.cuda.synchronize()
    for left in lefts:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(rank.matmul(left, b))
    torch.cuda.synchronize()
    assert_rounded(tuple(results), tuple(in_float64(left, b) for left in lefts))


def both_shots_agree(rank):
    call = rank.normal(2100, 520), rank.normal(2200, 520).T
    one, two = (
        rank.matmul(*call, algorithm=algorithm, out_dtype=torch.float32) for algorithm in FUSED
    )
    assert torch.equal(one, two)
    torch.testing.assert_close(one.double(), in_float64(*call), rtol=0, atol=1e-3)


def run_checks(index, size, device, checks):
    for algorithm, algorithm_checks in checks.items():
        for check in algorithm_checks:
            torch.manual_seed(0)
            check(Rank("", device, index, size, algorithm))


ANYWHERE = [shapes, same_bits_whatever_the_layouts, gradients, layers]
LANGUAGE = [rows_keep_their_bits, one_mask_from_different_seeds, quantized_results]
FAULTS = [bad_options, mismatched_shapes, a_missing_rank, a_rank_that_is_missing_from_the_survey]


@pytest.mark.parametrize(
    ("size", "more"),
    [
        (
            2,
            [
                every_structure,
                every_gradient,
                what_only_the_collective_takes,
                compiled_layers,
            ],
        ),
        (4, [some_structures, scales_of_each_rank, new_layers, layers_from_the_meta_device]),
    ],
    ids=["2", "4"],
)
def test_on_the_cpu(tmp_path, size, more):
    checks = [*ANYWHERE, *LANGUAGE, *more, smaller_groups, *FAULTS]
    spawn(size, tmp_path, run_checks, "cpu", {None: checks})


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(tmp_path):
    checks = {
        "one_shot": [*ANYWHERE, *LANGUAGE, graphs_and_streams, compiled_layers],
        "collective": [gradients, quantized_results, what_only_the_collective_takes],
    }
    spawn(2, tmp_path, run_checks, "cuda", checks)


@pytest.mark.gpu
def test_four_ranks_on_one_gpu(tmp_path):
    fused = [some_structures, scales_of_each_rank, both_shots_agree, smaller_groups]
    checks = {"two_shot": [*ANYWHERE[1:3], *fused], None: [ANYWHERE[1], mismatched_shapes]}
    spawn(4, tmp_path, run_checks, "cuda", checks)


@pytest.mark.gpu
def test_nccl_alone(tmp_path):
    spawn(1, tmp_path, run_checks, "cuda", {"collective": [graphs_and_streams]}, backend="nccl")


def give_up(index, size):
    """Rank 0 times out. Then rank 1 finds rank 0's flags, which are for another shape.

    The ranks run one after the other, because if two processes trap together on one GPU, one of
    them hangs.
    """
    rank = Rank("", "cuda", index, size, "one_shot")
    a, b = rank.operands()
    rank.summed(a, b).cpu()
    for turn, reason in enumerate(["1 did not come", "0 made a call with other shapes"]):
        dist.barrier()
        if index == turn:
            with pytest.raises(RuntimeError, match="CUDA error"):
                rank.summed(a[index:], b, timeout=SHORT).cpu()
            with pytest.raises(RuntimeError, match=f"stopped its kernel, because rank {reason}"):
                rank.summed(a, b)
    dist.barrier()


@pytest.mark.gpu
def test_a_kernel_gives_up_and_says_why(tmp_path):
    spawn(2, tmp_path, give_up)


def test_the_all_reduce_needs_a_process_group(cpu):
    with pytest.raises(RuntimeError, match="init_process_group"):
        matmul_all_reduce(*cpu.operands())


def test_the_example_learns_as_the_whole_model_does(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = torchrun(2, ROOT / "examples" / "tensor_parallel.py")
    losses = re.findall(r"loss (\S+) in shards, (\S+) whole", printed)
    ours, theirs = ([*map(float, column)] for column in zip(*losses, strict=True))
    assert ours == pytest.approx(theirs, abs=2e-5)
    assert ours[-1] < ours[0] / 2


@pytest.mark.gpu
def test_the_benchmark(tmp_path):
    options = "--shape", "16x256x512", "--json", tmp_path / "out.json"
    printed = torchrun(1, "-m", "epifuse", "bench", "distributed", *options)
    rows = json.loads((tmp_path / "out.json").read_text())["families"]["distributed"]
    assert [row["comparison"] for row in rows] == ["default", *FUSED, "collective"]
    assert "16 x 256 x 512 on 1" in printed
