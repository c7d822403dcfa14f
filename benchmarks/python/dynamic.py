"""Times training steps of models whose batches never repeat, each system in a new process with an empty cache."""

import argparse
import importlib
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from dynamic_models import MODELS

SYSTEMS = ("warmfuse", "warmfuse-eager", "torch", "torch-by-hand")


def train(name: str, system: str, args: argparse.Namespace) -> dict[str, float]:
    lib = importlib.import_module(system.split("-")[0])
    model = MODELS[name](lib, args.batch, args.width, args.stretch)
    loss_of = model.by_hand if system.endswith("by-hand") else model.plainly
    optimizer = lib.optim.Adam(model.parameters, lr=1e-3, **({"fused": True} if system == "torch-by-hand" else {}))

    def step(examples: list[object]) -> object:
        optimizer.zero_grad()
        loss = loss_of(examples)
        loss.backward()
        optimizer.step()
        return loss

    run = lib.jit(step) if system == "warmfuse" else step
    times, losses = [], []
    for examples in [[model.example() for _ in range(args.batch)] for _ in range(args.steps)]:
        start = time.perf_counter()
        losses.append(run(examples).item())
        times.append(1e3 * (time.perf_counter() - start))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"step_ms": statistics.median(times), "total_ms": sum(times), "peak_mb": peak_mb, "loss": losses[:5][-1]}


def in_new_process(name: str, system: str, args: argparse.Namespace) -> dict[str, float]:
    sizes = [f"--{size}={getattr(args, size)}" for size in ("steps", "batch", "width", "stretch")]
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, name, "--only", system, *sizes]
        return json.loads(subprocess.check_output(command, env={**os.environ, "WARMFUSE_CACHE_DIR": cache}))


def compare(name: str, args: argparse.Namespace) -> None:
    rounds = [{system: in_new_process(name, system, args) for system in args.systems} for _ in range(args.rounds)]
    for system in args.systems:
        best = min((results[system] for results in rounds), key=lambda result: result["step_ms"])
        if not math.isclose(best["loss"], rounds[0][args.systems[0]]["loss"], rel_tol=1e-3):
            sys.exit(f"{name}: the fifth loss of {system} is not that of {args.systems[0]}: {rounds[0]}")
        print(f"{name:9}{system:16}{best['step_ms']:10.2f}{best['total_ms']:10.0f}{best['peak_mb']:9.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*MODELS, "all"], nargs="?", default="all")
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", default=SYSTEMS)
    parser.add_argument("--only", choices=SYSTEMS, help="run this system here, and print JSON")
    parser.add_argument("--rounds", type=int, default=3, help="the systems take turns, and each keeps its best median")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=25)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--stretch", type=int, default=1, help="times as many words in each tree and sentence")
    args = parser.parse_args()
    names = list(MODELS) if args.model == "all" else [args.model]
    if not args.only:
        print(f"{'model':9}{'system':16}{'step, ms':>10}{'all, ms':>10}{'peak MB':>9}")
    for name in names:
        if args.only:
            print(json.dumps(train(name, args.only, args)))
        else:
            compare(name, args)


if __name__ == "__main__":
    main()
