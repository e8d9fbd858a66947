"""Run one MLP layer of GPT-2 with epifuse, on the activations of real text.

    python examples/gpt2_mlp.py

For a GPU machine with no network, pass `--save layer.pt` elsewhere, then `--load layer.pt` there.
"""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from transformers import AutoModel, AutoTokenizer, GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import epifuse as ef
from epifuse.runtime.timing import Benchmark

MODEL = "openai-community/gpt2"
DTYPE = torch.float16


def bias_gelu(acc: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(acc + bias, approximate="tanh")


def fused_mlp(mlp: GPT2MLP, x: torch.Tensor) -> torch.Tensor:
    # GPT-2 stores its weights as (in, out), which needs no transpose and no copy.
    hidden = ef.matmul(x, mlp.c_fc.weight, bias_gelu, mlp.c_fc.bias)
    return ef.matmul(hidden, mlp.c_proj.weight, torch.add, mlp.c_proj.bias)


def plain_mlp(mlp: GPT2MLP, x: torch.Tensor) -> torch.Tensor:
    hidden = F.gelu(F.linear(x, mlp.c_fc.weight.T, mlp.c_fc.bias), approximate="tanh")
    return F.linear(hidden, mlp.c_proj.weight.T, mlp.c_proj.bias)


def record_layer(text: str, layer: int, sequences: int) -> dict[str, Any]:
    """Run the model in fp32, and return one MLP layer's weights, input and output."""
    model = AutoModel.from_pretrained(MODEL).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    length = min(len(tokens), model.config.n_positions)
    if length == 0:
        raise typer.BadParameter("the text is empty")
    mlp, activations = model.h[layer].mlp, {}
    mlp.register_forward_hook(lambda _, inputs, y: activations.update(x=inputs[0].to(DTYPE), y=y))
    model(tokens.unfold(0, length, length)[:sequences])
    return {
        **activations,
        "weights": {name: weight.to(DTYPE) for name, weight in mlp.state_dict().items()},
    }


@torch.inference_mode()
def main(
    text: Annotated[
        Path | None, typer.Option(exists=True, help="Default: Python's language reference.")
    ] = None,
    layer: Annotated[int, typer.Option(min=0, max=11)] = 5,
    sequences: Annotated[int, typer.Option(min=1, help="Of up to 1,024 tokens each.")] = 8,
    save: Path | None = None,
    load: Annotated[Path | None, typer.Option(exists=True)] = None,
) -> None:
    if load:
        recorded = torch.load(load)
    else:
        recorded = record_layer(
            text.read_text("utf-8") if text else "\n".join(topics.values()), layer, sequences
        )
    if save:
        torch.save(recorded, save)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mlp = GPT2MLP(4 * GPT2Config().n_embd, GPT2Config()).eval().to(device, DTYPE)
    mlp.load_state_dict(recorded["weights"])
    x, expected = recorded["x"].to(device), recorded["y"].to(device)
    print(f"{MODEL} MLP, input {tuple(x.shape)}, {DTYPE}")
    print(ef.explain(ef.matmul, x, mlp.c_fc.weight, bias_gelu, mlp.c_fc.bias))

    def worst_error(y: torch.Tensor) -> float:
        return ((y - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()

    error = worst_error(fused_mlp(mlp, x))
    print(f"Relative error of the worst token, against the model's own fp32 output: {error:.1e}")
    # There are five roundings to 16 bits: the input, both weights, the hidden layer, the result.
    if not error <= 5 * torch.finfo(DTYPE).eps / 2:
        raise SystemExit("That is more than rounding explains.")

    if device == "cuda":
        print(f"The same layer in {DTYPE}, without epifuse: {worst_error(mlp(x)):.1e}")
        calls = {
            "epifuse": lambda: fused_mlp(mlp, x),
            "the model's module": lambda: mlp(x),
            "F.linear and F.gelu": lambda: plain_mlp(mlp, x),
        }
        times = Benchmark(calls).sustained()
        print(f"On {torch.cuda.get_device_name()}, sustained:")
        for name, time_us in times.items():
            print(f"  {name:<21}{time_us:7.1f} us  {time_us / times['epifuse']:.2f}x")


if __name__ == "__main__":
    typer.run(main)
