"""Draw docs/benchmarks.svg from the files that `epifuse bench --json` writes.

With the `examples` extra:
python tools/draw_benchmarks.py docs/benchmarks.json
"""

import json
import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
import typer

CHART = Path(__file__).parents[1] / "docs" / "benchmarks.svg"
# Each row's family, its comparison, and a pattern in the names of its cases.
ROWS = {
    "Plain product / cuBLAS": ("dense", "plain / cuBLAS", ""),
    "Bias + GELU / cuBLASLt": ("dense", "GELU / cuBLASLt", ""),
    "Bias + residual / addmm_": ("dense", "residual / addmm_", ""),
    "ResNet-50's layers / torch.compile": ("convolutions", "/ torch.compile", ""),
    "ResNet-50's layers / cuDNN fused": ("convolutions", "/ cuDNN fused", ""),
    "Convolutions with under 64 channels / torch.compile": (
        "other_convolutions",
        "/ torch.compile",
        r", (3|32) to",
    ),
    "Convolutions in groups / torch.compile": ("other_convolutions", "/ torch.compile", "groups"),
    "Convolutions with backward / torch.compile": (
        "other_convolutions",
        "/ torch.compile",
        "backward",
    ),
    "Few rows, int4 / Humming": ("formats", "ours / Humming", r"int4, .*L2"),
    "Few rows, MXFP4 / Humming": ("formats", "ours / Humming", "MXFP4"),
    "Llama-3.2-1B training / eager": ("models", "eager", "a step of"),
    "Llama-3.2-1B training, both compiled": ("models", "both compiled", ""),
    "The same, with a padding mask": ("models", "both compiled, padded", ""),
    "BERT-base inference / eager": ("models", "eager", "BERT"),
    "Llama-3-8B decoding, int4 / bf16": ("models", "eager", "int4"),
}


def main(files: list[Path]) -> None:
    runs = [json.loads(path.read_text("utf-8")) for path in files]
    families = {name: items for run in runs for name, items in run["families"].items()}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "epifuse"}
    figure, axes = plt.subplots(figsize=(9, 5.5), layout="constrained")
    for label, (family, comparison, pattern) in ROWS.items():
        cases = (own for own in families.get(family, ()) if own["comparison"] == comparison)
        chosen = (own for own in cases if re.search(pattern, own["case"]))
        if ratios := [own["peer_us"] / own["ours_us"] for own in chosen]:
            mean = statistics.geometric_mean(ratios)
            axes.barh(
                label, mean - 1, left=1, color="tab:blue" if mean >= 1 else "tab:red", alpha=0.6
            )
            axes.plot(ratios, [label] * len(ratios), "k.", markersize=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.set_xlabel("Speed relative to the peer.\nA dot is a case, and a bar their geometric mean.")
    axes.set_title(", ".join(sorted({run["gpu"] for run in runs})) + ", sustained")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
