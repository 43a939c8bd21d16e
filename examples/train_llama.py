"""Trains a small Llama twice from one seed: in eager PyTorch, and with four functions fused.

It runs on a GPU if there is one, and else on the CPU.
"""

from collections.abc import Callable
from typing import Any

import kcd
import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 251, 128, 4, 2, 64


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


Wrap = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


class Norm(nn.Module):
    def __init__(self, wrap: Wrap) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.rms_norm = wrap(rms_norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.weight)


class Block(nn.Module):
    def __init__(self, wrap: Wrap) -> None:
        super().__init__()
        self.rotary, self.swiglu = wrap(rotary), wrap(swiglu)
        self.qkv = nn.Sequential(Norm(wrap), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Sequential(Norm(wrap), nn.Linear(WIDTH, 6 * WIDTH, bias=False))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = self.rotary(q, cos, sin), self.rotary(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.swiglu(self.up(x)))


class Llama(nn.Module):
    def __init__(self, wrap: Wrap) -> None:
        super().__init__()
        self.cross_entropy = wrap(cross_entropy)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(wrap) for _ in range(LAYERS))
        self.head = nn.Sequential(Norm(wrap), nn.Linear(WIDTH, VOCABULARY, bias=False))
        rates = 10_000 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        self.angles = nn.Buffer(torch.outer(torch.arange(LENGTH), rates).repeat(1, 2))

    def forward(self, tokens: Tensor) -> Tensor:
        x, cos, sin = self.embed(tokens[:, :-1]), self.angles.cos(), self.angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.cross_entropy(self.head(x), tokens[:, 1:])


def train(wrap: Wrap, steps: int = 40) -> list[float]:
    """Gives each step's loss. The text is sequences that count, in steps of 1 to 4."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Llama(wrap).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        starts, strides = torch.randint(VOCABULARY, (8, 1)), torch.randint(1, 5, (8, 1))
        loss = model(((starts + strides * torch.arange(LENGTH + 1)) % VOCABULARY).to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"{'step':>4}{'eager':>10}{'kcd':>10}")
    for step, (eager, fused) in enumerate(zip(train(lambda f: f), train(kcd.fuse), strict=True)):
        print(f"{step:4}{eager:10.5f}{fused:10.5f}")
