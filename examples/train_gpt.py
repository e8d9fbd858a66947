"""Train one plain PyTorch GPT twice: under `torch.compile`, and with `backend="epifuse"`.

    python examples/train_gpt.py [--fp8]

The script reads text as bytes, trains from one seed both ways, and plots the losses and the times.
On a GPU it trains under bf16 autocast. On a CPU it trains a smaller model in fp32, and the backend
leaves everything to Inductor. With `--fp8`, the second run has `precision="fp8"`, which a CPU's
model is too small for.
"""

import statistics
import time
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

VOCABULARY = 256
HEAD_WIDTH = 64
FINAL_SHARE = 10  # the final loss is the mean over the last tenth of the steps


class Size(NamedTuple):
    layers: int
    width: int
    context: int
    batch: int
    steps: int
    learning_rate: float


SIZES = {"cpu": Size(1, 64, 64, 16, 200, 3e-3), "cuda": Size(4, 768, 512, 32, 300, 5e-4)}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Gpt(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Trainer:
    """One run of training, with each step's loss and seconds so far. The first step compiles."""

    def __init__(self, data: Tensor, size: Size, seed: int, **compiling: Any) -> None:
        torch.manual_seed(seed)
        self.model = torch.compile(Gpt(size).to(data.device), **compiling)
        self.optimiser = torch.optim.AdamW(
            self.model.parameters(), size.learning_rate, betas=(0.9, 0.95), fused=True
        )
        warm_up = max(size.steps // 10, 1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimiser, lambda step: min((step + 1) / warm_up, 1 - step / size.steps)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = self.model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.schedule.step()
        self.losses.append(loss.item())  # this waits for the GPU
        self.seconds.append(time.perf_counter() - start)

    @property
    def final_loss(self) -> float:
        return statistics.mean(self.losses[-len(self.losses) // FINAL_SHARE :])


def plot(trainers: dict[str, Trainer], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (name, trainer), width in zip(trainers.items(), (2.5, 1), strict=True):
        steps = range(1, len(trainer.losses) + 1)
        by_step.plot(steps, trainer.losses, label=name, linewidth=width)
        elapsed = [*accumulate(trainer.seconds[1:], initial=0)]
        by_time.plot(elapsed, trainer.losses, linewidth=width)
    by_step.set(xlabel="Step", ylabel="Loss, in nats a byte")
    by_step.legend()
    by_time.set(xlabel="Seconds after the first step, which compiles")
    figure.suptitle(title)
    figure.savefig(path, dpi=150)


def main(
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Default: Python's language reference."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=2, help="Default: 300, or 200 on a CPU.")] = None,
    seed: int = 0,
    fp8: Annotated[bool, typer.Option(help="Run epifuse's matmuls in fp8.")] = False,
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
    title = f"A GPT of depth {size.layers} and width {size.width}, on {where}"
    print(f"{title}. {len(data):,} bytes of text, {size.batch * size.context:,} a step.")
    name, options = ("epifuse, fp8", {"precision": "fp8"}) if fp8 else ("epifuse", None)
    trainers = {
        "torch.compile": Trainer(data, size, seed),
        name: Trainer(data, size, seed, backend="epifuse", options=options),
    }
    windows = data.unfold(0, size.context + 1, 1)
    # The runs take turns, so that a GPU that heats up slows both alike.
    for _ in track(range(size.steps), "Training", transient=True):
        batch = windows[torch.randint(len(windows), (size.batch,))].long()
        for trainer in trainers.values():
            trainer.step(batch)

    print(f"{'':14}{'final loss':>10}{'ms a step':>11}")
    for name, trainer in trainers.items():
        milliseconds = 1e3 * statistics.median(trainer.seconds[1:])
        print(f"{name:14}{trainer.final_loss:10.4f}{milliseconds:11.2f}")
    pairs = zip(*(trainer.losses for trainer in trainers.values()), strict=True)
    print(f"The losses differ by at most {max(abs(plain - fused) for plain, fused in pairs):.1e}.")
    plot(trainers, title, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
