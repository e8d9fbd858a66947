"""Benchmarks of a row-parallel layer with a bias and a residual, in one process for each GPU."""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import get_args

import torch
import torch.distributed as dist
from torch import Tensor

from epifuse.bench.operands import Call, in_turn, label, normal, rotated_copies
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.distributed import matmul_all_reduce
from epifuse.distributed.traced_stage import Algorithm

TITLE = "Speed relative to cuBLAS, a 16-bit all-reduce and a compiled epilogue. M x N x all of K"
SUMMARISED = False
FLAGS = ("--shape",)
SHAPES: list[Shape] = [(m, 8192, k) for k in (8192, 28672) for m in (1, 16, 128, 1024, 8192)]
_CALLS, _ROUNDS = 16, 15


@contextlib.contextmanager
def process_group() -> Iterator[int]:
    """Set up the default process group for the duration of the block, and yield this rank.

    NCCL refuses ranks that share a GPU. Such ranks use Gloo, and show only that the code runs.
    """
    count = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % count)
    shares_gpus = int(os.environ["LOCAL_WORLD_SIZE"]) > count
    if shares_gpus:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    dist.init_process_group("gloo" if shares_gpus else "nccl")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_measure, shape, options) for shape in options.shapes or SHAPES]


def _epilogue(acc: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return acc + bias + residual


def _measure(shape: Shape, options: Options) -> list[Measurement]:
    (m, n, k), ranks = shape, dist.get_world_size()
    shard_k = -(-k // ranks)
    torch.manual_seed(0)
    arguments = normal(options, n), normal(options, m, n)
    torch.manual_seed(1 + dist.get_rank())
    a, copies = normal(options, m, shard_k), min(rotated_copies(2 * n * shard_k), _CALLS)
    weights = [normal(options, n, shard_k, fan_in=k).T for _ in range(copies)]
    torch.compiler.reset()
    compiled = torch.compile(_epilogue, dynamic=False)

    def unfused(a: Tensor, b: Tensor) -> Tensor:
        dist.all_reduce(total := a @ b)
        return compiled(total, *arguments)

    dist.all_reduce(exact := a.float() @ weights[0].float())
    expected, timed_calls = _epilogue(exact, *arguments), {"peer": in_turn(unfused, a, weights)}
    for algorithm in (None, *get_args(Algorithm)):
        ours = partial(matmul_all_reduce, algorithm=algorithm)
        try:
            actual = ours(a, weights[0], _epilogue, *arguments)
        except ValueError:  # these GPUs cannot run this algorithm
            if algorithm in (None, "collective"):
                raise
            continue
        torch.testing.assert_close(actual.float(), expected, rtol=2**-7, atol=2e-3)
        timed_calls[algorithm or "default"] = in_turn(ours, a, weights, _epilogue, *arguments)
    times = _time_on_all_ranks(timed_calls)
    case = f"{label(shape)} on {ranks}{'' if _has_nccl() else ' that share a GPU'}"
    return [Measurement(case, name, times[name], times["peer"]) for name in times if name != "peer"]


def _has_nccl() -> bool:
    return bool(dist.get_backend() == "nccl")


def _time_on_all_ranks(timed_calls: Mapping[str, Call]) -> dict[str, float]:
    """Return each call's median time on the slowest rank, in microseconds.

    Every rank times the calls in the same order.
    """
    replays = {name: _repeated(call) for name, call in timed_calls.items()}
    laps: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(_ROUNDS if _has_nccl() else 1):
        for name, replay in replays.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # an untimed replay brings the ranks into step
            start.record()
            replay()
            end.record()
            end.synchronize()
            laps[name].append(start.elapsed_time(end) * 1e3 / _CALLS)
    medians = torch.tensor([*map(statistics.median, laps.values())], device="cuda")
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return dict(zip(laps, medians.tolist(), strict=True))


def _repeated(call: Call) -> Call:
    """Return a call that repeats `call`, as a CUDA graph if the backend can be captured."""

    def calls() -> None:
        for _ in range(_CALLS):
            call()

    if not _has_nccl():
        return calls
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        calls()
    return graph.replay
