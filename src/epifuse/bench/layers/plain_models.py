"""A GPT and a diffusion transformer in plain PyTorch, as a user would write them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(x).chunk(3, -1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        result: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return result


def _mlp(width: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mlp = Attention(width, heads, is_causal=True), _mlp(width, nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        result: Tensor = x + self.mlp(self.mlp_norm(x))
        return result


class Gpt(nn.Module):
    """GPT-2's architecture, with tied embeddings. A call returns the loss."""

    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(GptBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for embedding in self.tokens, self.positions:
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Apply adaptive LayerNorm, whose shift and scale differ for each sequence."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class DitBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.attention = Attention(width, heads, is_causal=False)
        self.mlp = _mlp(width, nn.GELU(approximate="tanh"))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, -1)
        x = x + gate * self.attention(_modulated(x, shift, scale))
        result: Tensor = x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))
        return result


class Dit(nn.Module):
    """A diffusion transformer with adaptive LayerNorm. A call predicts the noise in each patch."""

    FREQUENCIES = 128  # of the time step's sinusoidal embedding

    def __init__(self, layers: int, width: int, heads: int, patch_size: int, context: int) -> None:
        super().__init__()
        self.patches = nn.Linear(patch_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.time = nn.Sequential(
            nn.Linear(2 * self.FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.blocks = nn.ModuleList(DitBlock(width, heads) for _ in range(layers))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.out = nn.Linear(width, patch_size)

    def forward(self, patches: Tensor, time_steps: Tensor) -> Tensor:
        exponents = torch.arange(self.FREQUENCIES, device=patches.device) / self.FREQUENCIES
        angles = time_steps[:, None, None] * torch.exp(-math.log(10_000) * exponents)
        condition = self.time(torch.cat([angles.cos(), angles.sin()], -1).to(patches.dtype))
        x = self.patches(patches) + self.positions
        for block in self.blocks:
            x = block(x, condition)
        noise: Tensor = self.out(_modulated(x, *self.modulation(condition).chunk(2, -1)))
        return noise
