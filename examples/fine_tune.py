"""Fine-tune one Hugging Face language model twice: as it is, and under `ef.accelerate`.

    python examples/fine_tune.py

The script trains both copies on the same batches, and prints and plots the losses and the times. On
a GPU it trains under bf16 autocast. On a CPU it trains on short batches in fp32, and only the loss
is fused, unless `--route reference` sends the blocks through the backend too.
"""

import copy
import statistics
import time
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any, NamedTuple

import torch
import typer
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import epifuse as ef

LEARNING_RATE = 5e-5
ROWS = 20  # of the table of losses


class Size(NamedTuple):
    context: int
    batch: int
    steps: int


SIZES = {"cpu": Size(48, 2, 30), "cuda": Size(1024, 8, 100)}


class Run:
    """One run of training, with each step's loss and seconds so far."""

    def __init__(self, model: nn.Module, steps: int) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        warm_up = max(steps // 10, 1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = self.model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.losses.append(loss.item())  # this waits for the GPU
        self.seconds.append(time.perf_counter() - start)


def print_results(runs: dict[str, Run]) -> None:
    def row(label: str, values: Any, spec: str) -> None:
        print(f"{label:20}" + "".join(f"{value:>15{spec}}" for value in values))

    row("", runs, "")
    losses = [*zip(*(run.losses for run in runs.values()), strict=True)]
    for step in sorted({*range(0, len(losses), max(len(losses) // ROWS, 1)), len(losses) - 1}):
        row(f"loss at step {step + 1}", losses[step], ".4f")
    row("first step, in s", (run.seconds[0] for run in runs.values()), ".1f")
    medians = (1e3 * statistics.median(run.seconds[1:]) for run in runs.values())
    row("later steps, in ms", medians, ".1f")
    print(f"The losses differ by at most {max(abs(plain - fused) for plain, fused in losses):.1e}.")


def plot(runs: dict[str, Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (name, run), width in zip(runs.items(), (2.5, 1), strict=True):
        by_step.plot(range(1, len(run.losses) + 1), run.losses, label=name, linewidth=width)
        by_time.plot([*accumulate(run.seconds[1:], initial=0)], run.losses, linewidth=width)
    by_step.set(xlabel="Step", ylabel="Loss, in nats a token")
    by_step.legend()
    by_time.set(xlabel="Seconds after the first step, which compiles")
    figure.suptitle(title)
    figure.savefig(path, dpi=150)


def main(
    model: Annotated[
        str, typer.Option(help="A causal language model's name on the Hub, or its folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Default: Python's language reference."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=2, help="Default: 100, or 30 on a CPU.")] = None,
    route: Annotated[str | None, typer.Option(help="The `route` of an `ef.Config`.")] = None,
    seed: int = 0,
    output: Annotated[Path, typer.Option(dir_okay=False, help="For the plot.")] = Path(
        "losses.png"
    ),
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[device]._replace(steps=steps or SIZES[device].steps)
    if not output.parent.is_dir():
        raise typer.BadParameter(f"{output.parent} is not a folder", param_hint="--output")
    try:
        config = ef.Config(route=route)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--route") from None
    content = text.read_text("utf-8") if text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(model)(content, verbose=False)["input_ids"]
    if len(ids) < size.context:
        raise typer.BadParameter(f"it needs at least {size.context} tokens", param_hint="--text")

    if device == "cpu" and route:
        torch.set_float32_matmul_precision("high")  # the backend leaves exact fp32 matmuls alone
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    fused = copy.deepcopy(plain)
    report = ef.accelerate(fused, config=config)

    title = f"{model}, on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}"
    print(f"{title}. {len(ids):,} tokens of text, {size.batch * size.context:,} a step.")
    runs = {"transformers": Run(plain, size.steps), "ef.accelerate": Run(fused, size.steps)}
    windows = torch.tensor(ids, device=device).unfold(0, size.context, 1)
    torch.manual_seed(seed)
    # The runs take turns, so that a GPU that heats up slows both alike.
    for _ in track(range(size.steps), "Training", transient=True):
        batch = windows[torch.randint(len(windows), (size.batch,))]
        for run in runs.values():
            run.step(batch)

    print(report)
    print_results(runs)
    plot(runs, title, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
