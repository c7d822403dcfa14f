"""Times per-sample gradients of the mlp workload in warmfuse, torch.func and JAX, on the same numbers."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import torch
import warmfuse as wf

SIZES = (32, 64, 64, 10)
Arrays = list[Any]
Step = Callable[[], Arrays]


def per_sample(library: Any) -> Callable[..., Arrays]:
    """For warmfuse or PyTorch, which spell it alike."""
    functional = library.nn.functional

    def loss(parameters: Arrays, x: Any, y: Any) -> Any:
        for i in range(0, len(parameters), 2):
            x = functional.linear(functional.relu(x) if i else x, parameters[i], parameters[i + 1])
        return functional.cross_entropy(x[None], y[None])

    return library.func.vmap(library.func.grad(loss), in_dims=(None, 0, 0))


def jax_loss(parameters: Arrays, x: Any, y: Any) -> Any:
    for i in range(0, len(parameters), 2):
        x = parameters[i] @ (jax.nn.relu(x) if i else x) + parameters[i + 1]
    return -jax.nn.log_softmax(x)[y]


def steps_for(batch: int) -> dict[str, Step]:
    rng = np.random.default_rng(0)
    shapes = [shape for a, b in pairwise(SIZES) for shape in ((b, a), (b,))]
    parameters = [rng.standard_normal(shape, np.float32) / 8 for shape in shapes]
    x, y = rng.standard_normal((batch, SIZES[0]), np.float32), rng.integers(SIZES[-1], size=batch)

    def on(convert: Callable[[Any], Any], function: Callable[..., Arrays]) -> Step:
        arguments = [convert(parameter) for parameter in parameters], convert(x), convert(y)
        return lambda: function(*arguments)

    def ours(array: Any) -> wf.Tensor:
        return wf.from_numpy(array).clone()

    compiled = jax.jit(jax.vmap(jax.grad(jax_loss), in_axes=(None, 0, 0)))
    return {
        "warmfuse, replayed": on(ours, wf.jit(per_sample(wf), capture="once")),
        "warmfuse, without jit": on(ours, per_sample(wf)),
        "torch.func": on(torch.from_numpy, per_sample(torch)),
        "JAX, under jit": on(jax.numpy.asarray, lambda *arguments: jax.block_until_ready(compiled(*arguments))),
    }


def median_time(step: Step, seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9, help="the libraries take turns in each")
    parser.add_argument("--seconds", type=float, default=0.3, help="for one library in one round")
    args = parser.parse_args()

    steps = steps_for(args.batch)
    expected = steps["torch.func"]()
    for step in steps.values():
        for actual, wanted in zip(step(), expected, strict=True):
            np.testing.assert_allclose(np.from_dlpack(actual), wanted.numpy(), atol=1e-5)
    rounds = [{name: median_time(step, args.seconds) for name, step in steps.items()} for _ in range(args.rounds)]
    print(
        f"batch {args.batch} on {len(os.sched_getaffinity(0))} cores; µs per call: median, least and most of the rounds"
    )
    for name in steps:
        times = [1e6 * times_of[name] for times_of in rounds]
        print(f"{name:24}{statistics.median(times):8.0f}{min(times):8.0f}{max(times):8.0f}")


if __name__ == "__main__":
    main()
