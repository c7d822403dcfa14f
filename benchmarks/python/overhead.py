"""Times calls whose tensors are so small that only the bindings and the recorder count."""

import timeit

import numpy as np
import torch
import warmfuse as wf


def chain(x):
    for _ in range(100):
        x = x * 1.001
    return x


x, theirs, array = wf.ones(8), torch.ones(8), np.ones(8, "f")
fifty = [wf.ones(8) for _ in range(50)]
recorded, replayed = wf.jit(chain), wf.jit(chain, capture="once")
of_fifty = wf.jit(lambda tensors: sum(tensors[1:], tensors[0]), capture="once")

CASES = {
    "An eager op": lambda: x + x,
    "The same in PyTorch": lambda: theirs + theirs,
    "100 ops, recorded": lambda: recorded(x),
    "100 ops, replayed": lambda: replayed(x),
    "A replay with 50 arguments": lambda: of_fifty(fifty),
    "An index": lambda: x[1:3],
    "From NumPy": lambda: wf.from_numpy(array),
    "From PyTorch": lambda: wf.from_dlpack(theirs),
    "To PyTorch": lambda: torch.from_dlpack(x),
}

best = dict.fromkeys(CASES, float("inf"))
for _ in range(15):
    for name, case in CASES.items():
        best[name] = min(best[name], timeit.timeit(case, number=1000))
for name, seconds in best.items():
    print(f"{name:28}{seconds * 1000:7.2f} µs")
