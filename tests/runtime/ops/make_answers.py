#!/usr/bin/env python3
"""Evaluates each Python expression in pytorch_test.cpp with PyTorch, and writes answers.safetensors.

Keys: input/NAME; the expression; and "EXPRESSION by NAME" for the gradient of sum(result * cos(0, 1, 2, ...)).
"""

import math
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

FOLDER = Path(__file__).parent
NAMES = dict(
    torch=torch, F=F, inf=math.inf, sdpa=F.scaled_dot_product_attention, bce=F.binary_cross_entropy_with_logits
)


def make_inputs() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    shapes = dict(x=(3, 5), y=(3, 5), row=(5,), cube=(2, 3, 4), w=(4, 5), q=(2, 4, 3, 6), k=(2, 4, 5, 6))
    reals = {name: torch.randn(shape) for name, shape in shapes.items()}
    reals["positive"] = torch.rand(3, 5) * 0.9 + 0.05
    reals["ties"] = torch.tensor([[0.0, 1, 1, -1, 0], [2, -1, 2, 0.5, -1], [0, 0, 0, 0, 0]])
    return {name: tensor.requires_grad_() for name, tensor in reals.items()} | dict(
        special=torch.tensor([-math.inf, -100, -2.5, -0.5, -0.0, 0, 0.5, 1.5, 100, math.inf, math.nan]),
        ints=torch.tensor([[-7, 7, 0, 3, -1], [2, -2, 5, 1, 9], [4, 4, -3, 8, 6]], dtype=torch.int32),
        index=torch.tensor([[4, 0, 0], [1, 3, 1], [2, 2, 4]]),
        labels=torch.tensor([4, 0, 2]),
        mask=torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], dtype=torch.bool),
    )


def main() -> None:
    inputs = make_inputs()
    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    answers = {f"input/{name}": tensor for name, tensor in inputs.items()}
    for expression in re.findall(r'EXPECT_AS_PYTORCH\(\s*"([^"]+)"', (FOLDER / "pytorch_test.cpp").read_text()):
        result = answers[expression] = eval(expression, NAMES | inputs)
        if result.requires_grad:
            seed = torch.arange(result.numel()).cos().view(result.shape).to(result.dtype)
            grads = torch.autograd.grad(result, list(leaves.values()), seed, allow_unused=True)
            answers |= {f"{expression} by {name}": g for name, g in zip(leaves, grads, strict=True) if g is not None}
    dense = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in answers.items()}
    save_file(dense, FOLDER / "answers.safetensors", metadata=dict(pytorch=str(torch.__version__)))


if __name__ == "__main__":
    main()
