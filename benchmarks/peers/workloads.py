"""The benchmark workloads, and the timing loop that every peer shares.

One step is forward, backward and an AdamW update (lr 1e-3, betas 0.9/0.999,
eps 1e-8, weight decay 0.01), with the loss read back on the host. It is in
float32 without TF32; with `--dtype bf16`, matmuls take bfloat16 and weights stay float32.
warmfuse-bench (../bench.cpp) has the same sizes and the same loop.
"""

import argparse
import itertools
import json
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

Config = dict[str, Any]

WORKLOADS: dict[str, Config] = {
    "mlp": dict(model="mlp", batch=16, sizes=(32, 64, 64, 10)),
    "ffn": dict(model="ffn", tokens=2048, width=256, layers=4, dropout=0.1),
    "gpt-small": dict(model="gpt", batch=12, time=64, width=128, heads=4, layers=4, vocab=65),
    "gpt-base": dict(model="gpt", batch=4, time=256, width=384, heads=6, layers=6, vocab=65),
    # GPT-2 small, with its vocabulary rounded up to a multiple of 64.
    "gpt-large": dict(model="gpt", batch=8, time=1024, width=768, heads=12, layers=12, vocab=50304),
    "lstm": dict(model="lstm", batch=32, time=32, width=128),
    "pinn": dict(model="pinn", points=2048, sizes=(2, 64, 64, 64, 64, 1)),
    "ragged": dict(model="gpt", batch=12, time=64, width=128, heads=4, layers=4, vocab=65, ragged=True),
}

RAGGED_STEPS = 300


def ragged_length(step: int) -> int:
    """The sequence length of a `ragged` step: each of 8..64 in turn, shuffled."""
    return 8 + (step * 23) % 57


def matmul_flops(config: Config) -> float:
    """The useful work in the matmuls of one step, or of all ragged ones. A backward takes twice the forward's."""
    if config.get("ragged"):
        steps = (config | {"ragged": False, "time": ragged_length(step)} for step in range(RAGGED_STEPS))
        return sum(map(matmul_flops, steps))
    if "sizes" in config:
        weights = sum(a * b for a, b in itertools.pairwise(config["sizes"]))
        # A physics-informed loss holds the network and its first and second derivative: four forwards.
        return float(6 * weights * (config["batch"] if config["model"] == "mlp" else 4 * config["points"]))
    width = config["width"]
    if config["model"] == "ffn":
        return float(6 * config["tokens"] * config["layers"] * 8 * width**2)
    tokens = config["batch"] * config["time"]
    if config["model"] == "lstm":
        return float(10 * tokens * 4 * width**2)  # Its input needs no gradient.
    return float(6 * tokens * width * (config["layers"] * (12 * width + config["time"]) + config["vocab"]))


def configure(workload: str, changes: list[str]) -> Config:
    """The workload's sizes and `lr`, after changes of the form KEY=VALUE."""
    pairs = (item.split("=", 1) for item in changes)
    return WORKLOADS[workload] | {"lr": 1e-3} | {key: json.loads(value) for key, value in pairs}


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Config]:
    """Adds the options that every peer takes; returns the arguments and the workload's sizes and `lr`."""
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="f32")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change one size, or lr")
    args = parser.parse_args()
    return args, configure(args.workload, args.set)


def measure(system: str, name: str, step: Callable[[int], float], seconds: float) -> None:
    """Runs `step(0)`, `step(1)`, ... and prints one JSON line of figures."""

    def timed(index: int) -> float:
        start = time.perf_counter()
        step(index)
        return time.perf_counter() - start

    row: dict[str, Any] = dict(system=system, workload=name, first_step_ms=timed(0) * 1e3)
    if WORKLOADS[name].get("ragged"):
        rest = sum(timed(i) for i in range(1, RAGGED_STEPS))
        row["total_ms"] = row["first_step_ms"] + rest * 1e3
    else:
        for i in range(3):
            step(i)
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < 5 or time.perf_counter() < deadline:
            times.append(timed(len(times)))
        row["step_ms"] = statistics.median(times) * 1e3
    row["peak_rss_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({k: round(v, 4) if isinstance(v, float) else v for k, v in row.items()}))
