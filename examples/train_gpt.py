"""Train a small GPT twice from one seed, with epifuse's modules and with PyTorch's.

    python examples/train_gpt.py

The script reads text as bytes, prints both losses as it goes, and plots them. On a GPU it trains
under bf16 autocast. On a CPU it trains a smaller model in fp32.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from torch import Tensor, nn

import epifuse as ef

VOCABULARY = 256
HEAD_WIDTH = 32
REPORTS = 10


class Size(NamedTuple):
    layers: int
    width: int
    context: int
    batch: int
    steps: int
    learning_rate: float


SIZES = {"cpu": Size(2, 64, 64, 16, 200, 3e-3), "cuda": Size(4, 384, 256, 64, 300, 1e-3)}


class PlainHead(nn.Linear):
    """PyTorch's equivalent of `ef.nn.LinearCrossEntropy`."""

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(super().forward(x).flatten(0, -2), target.flatten())


class Block(nn.Module):
    def __init__(self, width: int, fused: bool) -> None:
        super().__init__()
        linear = ef.nn.Linear if fused else nn.Linear
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.mlp = (
            ef.nn.MLP(width, 4 * width)
            if fused
            else nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Gpt(nn.Module):
    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width, fused) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        head = ef.nn.LinearCrossEntropy if fused else PlainHead
        self.head = head(size.width, VOCABULARY, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        return self.head(self.norm(self.blocks(x)), windows[:, 1:])


def training(data: Tensor, size: Size, seed: int, fused: bool) -> Iterator[float]:
    """Train a model, and yield each step's loss.

    epifuse's modules draw their weights as PyTorch's do, so one seed gives both the same start.
    """
    torch.manual_seed(seed)
    model, batches = Gpt(size, fused).to(data.device), torch.Generator().manual_seed(seed)
    optimiser = torch.optim.AdamW(model.parameters(), size.learning_rate, betas=(0.9, 0.95))
    warm_up = max(size.steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm_up, 1 - step / size.steps)
    )
    windows = data.unfold(0, size.context + 1, 1)
    for _ in range(size.steps):
        batch = windows[torch.randint(len(windows), (size.batch,), generator=batches)].long()
        with torch.autocast(data.device.type, torch.bfloat16, enabled=data.is_cuda):
            loss = model(batch)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        yield loss.item()


def plot(losses: list[tuple[float, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps, (plain, fused) = range(1, len(losses) + 1), zip(*losses, strict=True)
    curves.plot(steps, plain, label="PyTorch", linewidth=2.5)
    curves.plot(steps, fused, label="epifuse", linewidth=1)
    curves.set(title=title, ylabel="Loss, in nats a byte")
    curves.legend()
    gaps.plot(steps, [ours - theirs for theirs, ours in losses], color="grey", linewidth=1)
    gaps.set(xlabel="Step", ylabel="Difference")
    figure.savefig(path, dpi=150)


def main(
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Default: Python's language reference."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 300, or 200 on a CPU.")] = None,
    seed: int = 0,
    output: Annotated[Path, typer.Option(dir_okay=False, help="For the plot.")] = Path(
        "losses.png"
    ),
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[device]._replace(steps=steps or SIZES[device].steps)
    content = text.read_bytes() if text else "\n".join(topics.values()).encode()
    if len(content) <= size.context:
        raise typer.BadParameter(f"it needs more than {size.context} bytes", param_hint="--text")
    if not output.parent.is_dir():
        raise typer.BadParameter(f"{output.parent} is not a folder", param_hint="--output")
    data = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(device)

    where = torch.cuda.get_device_name() if data.is_cuda else "the CPU"
    title = f"{size.layers} layers of width {size.width}, on {where}"
    print(f"{title}. {len(data):,} bytes of text, {size.batch * size.context:,} a step.")
    print(f"{'step':>6}{'PyTorch':>10}{'epifuse':>10}")
    losses, start = [], time.perf_counter()
    runs = (training(data, size, seed, fused) for fused in (False, True))
    for step, (plain, fused) in enumerate(zip(*runs, strict=True), 1):
        losses.append((plain, fused))
        if step in (1, size.steps) or step % max(size.steps // REPORTS, 1) == 0:
            print(f"{step:>6}{plain:>10.4f}{fused:>10.4f}")
    largest = max(abs(plain - fused) for plain, fused in losses)
    print(f"The losses differ by at most {largest:.1e}. Took {time.perf_counter() - start:.0f} s.")
    plot(losses, title, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
