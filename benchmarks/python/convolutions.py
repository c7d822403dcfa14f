#!/usr/bin/env python3
"""Times each kind of convolution, forward and backward, in warmfuse and in PyTorch, which calls oneDNN.

PyTorch's figure is the better of contiguous and channels-last; warmfuse gets channels-last images, as in a network.
Each figure is the least of a few runs.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import warmfuse as wf


class Case(NamedTuple):
    inputs: int
    outputs: int
    sizes: tuple[int, ...]
    kernel: int
    stride: int = 1
    groups: int = 1
    transposed: bool = False


CASES = {
    "7x7 stem": Case(3, 64, (224, 224), 7, 2),
    "3x3, 64 at 56": Case(64, 64, (56, 56), 3),
    "3x3, 256 at 14": Case(256, 256, (14, 14), 3),
    "3x3, 512 at 7": Case(512, 512, (7, 7), 3),
    "3x3, stride 2": Case(128, 256, (28, 28), 3, 2),
    "1x1": Case(24, 144, (56, 56), 1),
    "depthwise": Case(144, 144, (56, 56), 3, groups=144),
    "depthwise, stride 2": Case(96, 96, (112, 112), 3, 2, 96),
    "depthwise, doubling": Case(64, 128, (56, 56), 3, groups=64),
    "32 groups of 4": Case(128, 128, (56, 56), 3, groups=32),
    "16x16 patches": Case(3, 192, (224, 224), 16, 16),
    "transposed": Case(128, 64, (28, 28), 4, 2, transposed=True),
    "1-d": Case(80, 384, (1000,), 3),
    "3-d": Case(16, 32, (8, 28, 28), 3),
}


def least_ms(step: Callable[[], object], runs: int) -> float:
    step()
    best = math.inf
    for _ in range(runs):
        start = time.perf_counter()
        step()
        best = min(best, time.perf_counter() - start)
    return best * 1e3


def times(case: Case, batch: int, runs: int) -> tuple[float, float]:
    """Of warmfuse and of PyTorch. An image of three channels is a network's input, and gets no gradient."""
    axes = len(case.sizes)
    name = f"conv{'_transpose' * case.transposed}{axes}d"
    options = {"stride": case.stride, "padding": (case.kernel - case.stride + 1) // 2, "groups": case.groups}
    rows, columns = (case.inputs, case.outputs) if case.transposed else (case.outputs, case.inputs)
    x, weight = (
        torch.randn(batch, case.inputs, *case.sizes),
        torch.randn(rows, columns // case.groups, *[case.kernel] * axes),
    )
    seed = torch.randn_like(getattr(torch.nn.functional, name)(x, weight, **options))

    def step_in(library: Any, image: Any, kernel: Any, gradient: Any) -> Callable[[], object]:
        leaves = [each.requires_grad_() for each in ([kernel, image] if case.inputs > 3 else [kernel])]

        def step() -> object:
            y = getattr(library.nn.functional, name)(image, kernel, **options)
            return y.detach(), library.autograd.grad(y, leaves, gradient)

        return step

    def last(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1)

    ours = wf.jit(step_in(wf, *map(wf.from_dlpack, (last(x), weight, last(seed)))))
    mine = least_ms(ours, runs)
    theirs = step_in(torch, x, weight, seed), step_in(torch, last(x), last(weight), last(seed))
    return mine, min(least_ms(each, runs) for each in theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    print("| Step, ms | warmfuse | PyTorch | Gain |\n|---|---|---|---|")
    for name in args.cases:
        ours, theirs = times(CASES[name], args.batch, args.runs)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
