#!/usr/bin/env python3
"""Runs warmfuse and its peers in turn, and prints their times and how many times faster warmfuse is.

Times drift on a shared machine, so the systems alternate within each round, and each keeps its best median.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from peers.workloads import WORKLOADS

FOLDER = Path(__file__).resolve().parent
PEERS = {
    "cpu": ("eager", "tuned", "inductor", "jax"),
    "cuda": ("eager", "eager-graph", "inductor", "inductor-graph", "jax"),
}

# Stops glibc from returning freed tensors to the kernel, and pins the threads.
TUNED_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TOP_PAD_": "268435456",
    "OMP_PROC_BIND": "true",
}


@dataclass(frozen=True)
class System:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", choices=PEERS, default="cpu", help="where every system runs")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="f32", help="what matmuls take")
    parser.add_argument("--bench", default=FOLDER.parent / "build/bin/warmfuse-bench", help="the built benchmark")
    parser.add_argument("--capture", choices=("once", "always", "eager"), default="once", help="how warmfuse runs")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--jax-python", default=sys.executable, help="an interpreter that has JAX")
    parser.add_argument("--peers", help=f"the peers to run, with commas between; else all of the device's: {PEERS}")
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each system")
    parser.add_argument("--seconds", type=float, default=3, help="how long each run is timed")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="seconds after which no run goes on")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to every system")
    args = parser.parse_args()
    left_out = ("ragged", "gpt-large") if args.device == "cpu" else ("ragged",)
    args.workloads = args.workloads or [name for name in WORKLOADS if name not in left_out]
    args.peers = PEERS[args.device] if args.peers is None else [name for name in args.peers.split(",") if name]
    if unknown := (set(args.workloads) - set(WORKLOADS)) | (set(args.peers) - set(PEERS[args.device])):
        parser.error(f"unknown workloads, or peers for {args.device}: {', '.join(sorted(unknown))}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not Path(args.bench).is_file():
        parser.error(f"{args.bench} is missing: run scripts/build")
    return args


def choose_systems(args: argparse.Namespace) -> list[System]:
    """warmfuse, then the chosen peers."""
    torch = [args.torch_python, str(FOLDER / "peers/torch_peer.py")]
    peers = {
        "eager": System("PyTorch eager", torch),
        "tuned": System("PyTorch tuned", [*torch, "--onednn"], TUNED_ENVIRONMENT),
        "inductor": System("torch.compile", [*torch, "--backend", "inductor"]),
        "eager-graph": System("PyTorch, graph", [*torch, "--cuda-graph"]),
        "inductor-graph": System("torch.compile, graph", [*torch, "--backend", "inductor", "--cuda-graph"]),
        "jax": System("JAX", [args.jax_python, str(FOLDER / "peers/jax_peer.py")]),
    }
    return [System("warmfuse", [str(args.bench), "--capture", args.capture]), *(peers[name] for name in args.peers)]


def time_once(system: System, workload: str, options: list[str], deadline: float) -> float:
    """Milliseconds per step, or for all of a ragged run. Raises RuntimeError with the system's last words."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise RuntimeError("out of time")
    try:
        result = subprocess.run(
            [*system.command, workload, *options],
            env=os.environ | system.environment,
            capture_output=True,
            text=True,
            timeout=None if math.isinf(left) else left,
        )
    except subprocess.TimeoutExpired as error:
        raise RuntimeError("out of time") from error
    except OSError as error:
        raise RuntimeError(str(error)) from error
    if result.returncode != 0:
        raise RuntimeError(result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}")
    row = json.loads(result.stdout.splitlines()[-1])
    return float(row["total_ms"] if "total_ms" in row else row["step_ms"])


def best_times(
    systems: list[System], workload: str, options: list[str], rounds: int, deadline: float
) -> dict[str, float]:
    """Each system's best time. One that fails is reported, and left out from then on."""
    times: dict[str, list[float]] = {system.name: [] for system in systems}
    for index in range(rounds):
        for system in systems:
            if system.name not in times:
                continue
            try:
                times[system.name].append(time_once(system, workload, options, deadline))
                outcome = f"{times[system.name][-1]:.3f} ms"
            except RuntimeError as error:
                del times[system.name]
                outcome = f"failed: {error}"
            print(f"{workload}, round {index + 1}: {system.name} {outcome}", file=sys.stderr)
    return {name: min(values) for name, values in times.items()}


def table_row(workload: str, systems: list[System], times: dict[str, float]) -> list[str]:
    ours = times.get("warmfuse")

    def cell(name: str) -> str:
        if name not in times:
            return "failed"
        text = f"{times[name]:.3g}" if times[name] < 100 else f"{times[name]:.0f}"
        return text if name == "warmfuse" or not ours else f"{text} ({times[name] / ours:.2f}x)"

    peers = [value for name, value in times.items() if name != "warmfuse"]
    lead = f"{min(peers) / ours:.2f}x" if ours and peers else "-"
    return [workload, *(cell(system.name) for system in systems), lead]


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> int:
    args = parse_arguments()
    systems = choose_systems(args)
    options = ["--seconds", str(args.seconds), *(f"--set={change}" for change in args.set)]
    options += ["--device", args.device] if args.device != "cpu" else []
    options += ["--dtype", args.dtype] if args.dtype != "f32" else []
    deadline = time.monotonic() + args.time_limit
    results = {name: best_times(systems, name, options, args.rounds, deadline) for name in args.workloads}
    header = ["Step, ms", *(system.name for system in systems), "Over the fastest peer"]
    print(markdown_table([header, *(table_row(workload, systems, times) for workload, times in results.items())]))
    return 0 if all("warmfuse" in times for times in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
