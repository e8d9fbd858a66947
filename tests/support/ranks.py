"""Start one process per rank, over loopback.

Every rank builds the whole problem from the same seed, and takes its shard.
"""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import Target, as_tuple, assert_rounded, in_float64
from torch.utils._pytree import tree_map_only

import epifuse as ef
from epifuse.distributed import matmul_all_reduce

ROOT = Path(__file__).parents[2]
TIMEOUT = timedelta(minutes=5)
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # otherwise one stream's kernel may queue behind another's
}


@dataclass(frozen=True)
class Rank(Target):
    """One process of a group: a `Target` whose matmuls are sharded along K and all-reduced."""

    index: int
    size: int
    algorithm: str | None

    def span(self, k):
        """Return this rank's slice of K. The shards differ in length, and few are aligned."""
        ends = [k * rank * (rank + 2) // (self.size * (self.size + 2)) for rank in range(self.size)]
        return slice(ends[self.index], [*ends, k][self.index + 1])

    def shards(self, a, b):
        return (
            tree_map_only(
                torch.Tensor, lambda operand: operand[..., self.span(operand.shape[-1])], a
            ),
            tree_map_only(
                torch.Tensor, lambda operand: operand[..., self.span(operand.shape[-2]), :], b
            ),
        )

    def summed(self, *call, **options):
        return matmul_all_reduce(
            *call, **{"algorithm": self.algorithm, "timeout": TIMEOUT, **options}
        )

    def matmul(self, a, b, *rest, **options):
        return self.summed(*self.shards(a, b), *rest, **options)

    def check(self, a, b, *rest, **options):
        for _ in range(2):  # the second call replays the launches that the first recorded
            actual = self.matmul(a, b, *rest, **options)
            assert_rounded(actual, in_float64(a, b, *rest))
        self.assert_alike(actual)

    def gathered(self, tensor):
        every = [None] * self.size
        dist.all_gather_object(every, tensor.detach().cpu())
        return every

    def assert_alike(self, results):
        """Assert that every rank has the same bits in `results`."""
        for result in as_tuple(results):
            parts = (result.codes, result.scale) if isinstance(result, ef.QTensor) else [result]
            for part in parts:
                first, *others = self.gathered(part.flatten().contiguous().view(torch.uint8))
                assert all(torch.equal(first, other) for other in others)


@contextlib.contextmanager
def process_group(rank, size, device, folder):
    """Join `size` ranks that meet in `folder`, over the loopback interface."""
    interfaces = {name: value for name, value in ENVIRONMENT.items() if "IFNAME" in name}
    with mock.patch.dict(os.environ, interfaces):
        store = dist.FileStore(f"{folder}/store", size)
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _main(index, size, backend, folder, work, arguments):
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = f"file://{folder}/store"
    dist.init_process_group(backend, store, timeout=TIMEOUT, world_size=size, rank=index)
    work(index, size, *arguments)
    dist.destroy_process_group()


def spawn(size, folder, work, *arguments, backend="gloo"):
    """Run `work(rank, size, *arguments)` in `size` processes, and raise if any of them fails."""
    context = mp.spawn(_main, (size, backend, folder, work, arguments), size, join=False)
    deadline = time.monotonic() + 2 * TIMEOUT.total_seconds()
    try:
        while not context.join(1):
            assert time.monotonic() < deadline, "The ranks hang."
    finally:
        for process in context.processes:
            process.kill()


def torchrun(size, *words):
    """Run a command under torchrun with `size` ranks, and return what the ranks print."""
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *loopback, f"--nproc-per-node={size}"
    outcome = subprocess.run(
        [*command, *map(str, words)],
        env={**os.environ, **ENVIRONMENT, "PYTHONPATH": str(ROOT / "src"), "COLUMNS": "160"},
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT.total_seconds(),
    )
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout
