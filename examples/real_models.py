"""Check that `ef.accelerate` preserves the outputs of trained models.

    python examples/real_models.py perplexity openai-community/gpt2
    python examples/real_models.py embeddings sentence-transformers/all-MiniLM-L6-v2

On a machine with no network, pass a model's folder instead of its name.
"""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import epifuse as ef

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW_TOKENS = 512
Text = Annotated[
    Path | None, typer.Option(exists=True, help="Default: Python's language reference.")
]
app = typer.Typer(add_completion=False)


def read(text: Path | None) -> str:
    return text.read_text("utf-8") if text else "\n".join(topics.values())


@app.command()
@torch.no_grad()
def perplexity(
    name: str, text: Text = None, windows: Annotated[int, typer.Option(min=1)] = 8
) -> None:
    """Compare a language model's perplexity in fp32, in bf16, and with quantized weights."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    ids = AutoTokenizer.from_pretrained(name)(
        read(text), return_tensors="pt", verbose=False
    ).input_ids
    rows = ids.to(DEVICE).split(WINDOW_TOKENS, 1)[:windows]

    def measured() -> float:
        return torch.stack([model(row, labels=row).loss for row in rows]).mean().exp().item()

    def accelerated(**options: Any) -> float:
        report = ef.accelerate(model, **options)
        value = measured()
        report.undo()
        return value

    exact, fused = measured(), accelerated()
    print(f"fp32: {exact:.3f} as it was, {fused:.3f} accelerated")
    model.bfloat16()
    print(f"bf16: {measured():.3f} as it was, {accelerated():.3f} accelerated")
    for weights in ("fp8", "int4", "mxfp4"):
        print(f"{weights}: {accelerated(weights=weights):.3f}")
    if not abs(fused / exact - 1) < 1e-4:
        raise SystemExit("In fp32, that is more than rounding explains.")


@app.command()
@torch.no_grad()
def embeddings(
    name: str, text: Text = None, count: Annotated[int, typer.Option(min=1)] = 256
) -> None:
    """Compare mean-pooled embeddings in fp16 with those of the original model in fp32."""
    model = AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    paragraphs = [paragraph for paragraph in read(text).split("\n\n") if paragraph.strip()][:count]
    options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
    inputs = AutoTokenizer.from_pretrained(name)(paragraphs, **options).to(DEVICE)

    def embedded() -> torch.Tensor:
        states = model(**inputs).last_hidden_state.float()
        return F.normalize((states * inputs.attention_mask[..., None]).sum(1))

    exact = embedded()
    model.half()
    plain = (embedded() - exact).norm(dim=1).max()
    report = ef.accelerate(model)
    fused = (embedded() - exact).norm(dim=1).max()
    print(report)
    print(
        f"Worst error of {len(exact)} unit vectors: {plain:.1e} as it was, {fused:.1e} accelerated"
    )
    if not fused <= 2 * plain:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    app()
