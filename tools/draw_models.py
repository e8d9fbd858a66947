"""Draw docs/reference/models.svg from the file that `epifuse bench backend --json` writes.

With the `examples` extra:
python tools/draw_models.py docs/reference/models.json
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import typer

CHART = Path(__file__).parents[1] / "docs" / "reference" / "models.svg"


def main(file: Path) -> None:
    """Draw a bar for the speed of each model in `file`, relative to `torch.compile`."""
    run = json.loads(file.read_text("utf-8"))
    speeds = {
        timing["case"]: timing["peer_us"] / timing["ours_us"]
        for timing in run["families"]["backend"]
        if timing["comparison"] == "torch.compile" and not timing["has_failed"]
    }
    models = sorted(speeds, key=speeds.__getitem__)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "epifuse"}
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    bars = axes.barh(
        models,
        [speeds[model] - 1 for model in models],
        left=1,
        color=["tab:blue" if speeds[model] >= 1 else "tab:red" for model in models],
    )
    axes.bar_label(bars, [f"{speeds[model]:.2f}x" for model in models], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed relative to torch.compile")
    axes.set_title(f"Forward and backward unless noted, {run['gpu']}")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
