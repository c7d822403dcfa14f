"""The workloads' models in PyTorch. Calling a model returns its loss."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self, batch: int, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.batch, self.sizes = batch, sizes
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    def inputs(self) -> dict[str, Tensor]:
        return dict(x=torch.randn(self.batch, self.sizes[0]), y=torch.randint(self.sizes[-1], (self.batch,)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = F.relu(layer(x))
        return F.cross_entropy(self.layers[-1](x), y)


class FeedForward(nn.Module):
    """Pre-norm feed-forward block with exact (erf) GELU and a residual."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.down(self.dropout(F.gelu(self.up(self.norm(x))))))


class Ffn(nn.Module):
    def __init__(self, tokens: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.shape = (tokens, width)
        self.blocks = nn.Sequential(*(FeedForward(width, dropout) for _ in range(layers)))

    def inputs(self) -> dict[str, Tensor]:
        return dict(x=torch.randn(self.shape), y=torch.randn(self.shape))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.blocks(x), y)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.ffn = FeedForward(width, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        parts = self.qkv(self.norm(x)).split(width, dim=2)
        q, k, v = (p.view(batch, time, self.heads, -1).transpose(1, 2) for p in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.ffn(x + self.proj(mixed.transpose(1, 2).reshape(batch, time, width)))


class Gpt(nn.Module):
    """GPT-2's architecture; the output head shares the token embedding."""

    def __init__(self, batch: int, time: int, width: int, heads: int, layers: int, vocab: int) -> None:
        super().__init__()
        self.shape, self.vocab = (batch, time), vocab
        self.token = nn.Embedding(vocab, width)
        self.position = nn.Embedding(time, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.token.weight, std=0.02)
        nn.init.normal_(self.position.weight, std=0.02)

    def inputs(self) -> dict[str, Tensor]:
        return dict(x=torch.randint(self.vocab, self.shape), y=torch.randint(self.vocab, self.shape))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.token(x) + self.position(torch.arange(x.shape[1]))
        logits = F.linear(self.norm(self.blocks(h)), self.token.weight)
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())


class Lstm(nn.Module):
    """A layer-normalised LSTM: a custom cell, for which no library has a kernel."""

    def __init__(self, batch: int, time: int, width: int) -> None:
        super().__init__()
        self.shape = (time, batch, width)
        self.input = nn.Linear(width, 4 * width)
        self.hidden = nn.Linear(width, 4 * width, bias=False)
        self.norm = nn.LayerNorm(4 * width)

    def inputs(self) -> dict[str, Tensor]:
        return dict(x=torch.randn(self.shape), y=torch.randn(self.shape[1:]))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = c = torch.zeros_like(y)
        for projected in self.input(x).unbind(0):
            i, f, g, o = self.norm(projected + self.hidden(h)).chunk(4, dim=1)
            c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
        return F.mse_loss(h, y)


class Pinn(nn.Module):
    """The residual of Burgers' equation: training differentiates a second derivative."""

    def __init__(self, points: int, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.points = points
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))

    def inputs(self) -> dict[str, Tensor]:
        return dict(x=torch.rand(self.points, 2))

    def forward(self, x: Tensor) -> Tensor:
        u = x = x.detach().requires_grad_()
        for layer in self.layers[:-1]:
            u = torch.tanh(layer(u))
        u = self.layers[-1](u)[:, 0]
        (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (ddu,) = torch.autograd.grad(du[:, 0].sum(), x, create_graph=True)
        return (du[:, 1] + u * du[:, 0] - 0.01 / math.pi * ddu[:, 0]).square().mean()


def build(model: str, ragged: bool = False, **sizes: Any) -> nn.Module:
    return dict(mlp=Mlp, ffn=Ffn, gpt=Gpt, lstm=Lstm, pinn=Pinn)[model](**sizes)
