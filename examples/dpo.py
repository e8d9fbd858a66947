"""Train a tiny random Llama by direct preference optimisation (DPO), without its logits.

    python examples/dpo.py

Each prompt has two random answers. The chosen one has only even tokens, and the rejected one only
odd tokens. The script downloads nothing, and runs on a CPU or, under bf16 autocast, on a GPU.
"""

import copy
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import epifuse as ef

VOCABULARY = 256
PAIRS, PROMPT_LENGTH, ANSWER_LENGTH = 16, 8, 16
IGNORED = -100


class Metrics(NamedTuple):
    loss: float
    accuracy: float  # the share of pairs whose chosen answer has the higher reward
    entropy: float  # of the policy, in nats for each token of an answer


def preference_batch(device: str) -> tuple[Tensor, Tensor]:
    """Return the tokens and labels of the chosen sequences, followed by the rejected ones."""
    prompts = torch.randint(VOCABULARY, (PAIRS, PROMPT_LENGTH)).repeat(2, 1)
    answers = 2 * torch.randint(VOCABULARY // 2, (2 * PAIRS, ANSWER_LENGTH))
    answers[PAIRS:] += 1
    tokens = torch.cat([prompts, answers], 1)
    labels = torch.cat([torch.full_like(prompts, IGNORED), answers], 1)
    return tokens.to(device), labels.to(device)


def score(model: LlamaForCausalLM, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each answer, and the mean entropy of the answers' tokens."""
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        # The decoder alone stops before the output layer. Each position predicts the next token.
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        targets = labels[:, 1:]
        result = ef.token_log_probs(hidden, model.lm_head.weight, targets, return_entropy=True)
    # The prompts' tokens are ignored, so they add 0 to both sums.
    return result.log_probs.sum(-1), result.entropy.detach().sum() / (targets != IGNORED).sum()


def train(steps: int, beta: float, device: str) -> Iterator[Metrics]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    policy = LlamaForCausalLM(config).to(device)
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    for _ in range(steps):
        batch = preference_batch(device)
        log_probs, entropy = score(policy, *batch)
        reference_log_probs, _ = score(reference, *batch)
        chosen, rejected = (beta * (log_probs - reference_log_probs)).chunk(2)
        loss = -F.logsigmoid(chosen - rejected).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield Metrics(loss.item(), (chosen > rejected).float().mean().item(), entropy.item())


def main(
    steps: Annotated[int, typer.Option(min=1)] = 30,
    beta: Annotated[float, typer.Option(min=0, help="The weight of the KL penalty.")] = 0.1,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{'step':>4}{'loss':>8}{'accuracy':>10}{'entropy':>9}")
    for step, metrics in enumerate(train(steps, beta, device), 1):
        if step in (1, steps) or step % 5 == 0:
            print(f"{step:4}{metrics.loss:8.3f}{metrics.accuracy:10.0%}{metrics.entropy:9.3f}")


if __name__ == "__main__":
    typer.run(main)
