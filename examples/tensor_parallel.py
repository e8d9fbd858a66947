"""Train an MLP whose hidden features are sharded across processes, beside an unsharded copy.

    torchrun --standalone --nproc-per-node=2 examples/tensor_parallel.py

With a GPU for each process, this runs on NCCL under bf16 autocast. Otherwise it runs on the CPU in
fp32.
"""

import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from epifuse.distributed import ColumnParallelLinear, RowParallelLinear

ROWS, WIDTH, HIDDEN = 256, 128, 512
STEPS, REPORTS = 50, 5


def losses(model: nn.Module, x: Tensor, target: Tensor) -> Iterator[float]:
    """Train `model`, and yield each step's loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16) if x.is_cuda else torch.enable_grad():
            loss = F.mse_loss(model(x).float(), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # every rank has the same data, and starts from the same whole model
    x = torch.randn(ROWS, WIDTH).to(device)
    target = x.roll(1, -1).tanh()
    up, down = nn.Linear(WIDTH, HIDDEN).to(device), nn.Linear(HIDDEN, WIDTH).to(device)
    whole = nn.Sequential(up, nn.GELU(), down)
    sharded = nn.Sequential(
        ColumnParallelLinear.from_linear(up, activation=F.gelu), RowParallelLinear.from_linear(down)
    )

    pairs = zip(losses(sharded, x, target), losses(whole, x, target), strict=True)
    for step, (ours, theirs) in enumerate(pairs, 1):
        if dist.get_rank() == 0 and step % (STEPS // REPORTS) == 0:
            print(f"step {step}: loss {ours:.5f} in shards, {theirs:.5f} whole")
    dist.barrier()  # or gloo's threads may still be freeing tensors when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
