"""Chat with a language model, and print each answer as it is generated, with its speed.

    python examples/chat.py Qwen/Qwen3-8B-AWQ
    python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct --weights int4

The model is a folder, or a name on the Hugging Face Hub, and may be quantized already. On a GPU,
the first answer waits for the kernels to compile. An empty line, or Ctrl-D, ends the chat.
"""

import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

import epifuse as ef


class TimedStreamer(TextStreamer):
    """Prints the answer, and notes when each of its tokens arrived."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.start, self.arrivals = time.perf_counter(), []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
        super().put(value)

    def summary(self) -> str:
        first, last, count = self.arrivals[0], self.arrivals[-1], len(self.arrivals)
        rate = f", then {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
        return f"[{count} tokens: the first after {first - self.start:.2f} s{rate}]"


def questions() -> Iterator[str]:
    while True:
        print("> ", end="", flush=True)
        if not (question := sys.stdin.readline().strip()):
            return
        yield question


def chat(
    name: Annotated[str, typer.Argument(help="A folder, or a name on the Hub.")],
    weights: Annotated[
        str | None, typer.Option(help="The format to quantize a 16-bit model to, such as int4.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ef.from_pretrained(name, weights=weights, device_map=device)
    tokenizer, messages = AutoTokenizer.from_pretrained(name), []
    for question in questions():
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(device)
        streamer = TimedStreamer(tokenizer)
        # With a static cache, each step is one CUDA graph.
        tokens = model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            streamer=streamer,
            cache_implementation="static",
        )
        print(streamer.summary())
        answer = tokenizer.decode(
            tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    typer.run(chat)
