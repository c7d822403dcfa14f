#!/usr/bin/env python3
"""Runs warmfuse and its peers in turn, and prints their times and how many times faster warmfuse is.

Times drift on a shared machine, so the systems alternate within each round, and each keeps its best median.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from peers.workloads import WORKLOADS

FOLDER = Path(__file__).resolve().parent
PEERS = ("eager", "tuned", "inductor", "jax")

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
    steady = [name for name in WORKLOADS if name != "ragged"]
    parser.add_argument("workloads", nargs="*", default=steady, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--bench", default=FOLDER.parent / "build/bin/warmfuse-bench", help="the built benchmark")
    parser.add_argument("--capture", choices=("once", "always", "eager"), default="once", help="how warmfuse runs")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--jax-python", default=sys.executable, help="an interpreter that has JAX")
    parser.add_argument("--peers", default=",".join(PEERS), help="the peers to run, with commas between")
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each system")
    parser.add_argument("--seconds", type=float, default=3, help="how long each run is timed")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to every system")
    args = parser.parse_args()
    args.peers = [name for name in args.peers.split(",") if name]
    if unknown := (set(args.workloads) - set(WORKLOADS)) | (set(args.peers) - set(PEERS)):
        parser.error(f"unknown workloads or peers: {', '.join(sorted(unknown))}")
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
        "jax": System("JAX", [args.jax_python, str(FOLDER / "peers/jax_peer.py")]),
    }
    return [System("warmfuse", [str(args.bench), "--capture", args.capture]), *(peers[name] for name in args.peers)]


def time_once(system: System, workload: str, options: list[str]) -> float:
    """Milliseconds per step, or for all of a ragged run. Raises RuntimeError with the system's last words."""
    try:
        result = subprocess.run(
            [*system.command, workload, *options], env=os.environ | system.environment, capture_output=True, text=True
        )
    except OSError as error:
        raise RuntimeError(str(error)) from error
    if result.returncode != 0:
        raise RuntimeError(result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}")
    row = json.loads(result.stdout.splitlines()[-1])
    return float(row["total_ms"] if "total_ms" in row else row["step_ms"])


def best_times(systems: list[System], workload: str, options: list[str], rounds: int) -> dict[str, float]:
    """Each system's best time. One that fails is reported, and left out from then on."""
    times: dict[str, list[float]] = {system.name: [] for system in systems}
    for index in range(rounds):
        for system in systems:
            if system.name not in times:
                continue
            try:
                times[system.name].append(time_once(system, workload, options))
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

    peers = [time for name, time in times.items() if name != "warmfuse"]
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
    results = {workload: best_times(systems, workload, options, args.rounds) for workload in args.workloads}
    header = ["Step, ms", *(system.name for system in systems), "Over the fastest peer"]
    print(markdown_table([header, *(table_row(workload, systems, times) for workload, times in results.items())]))
    return 0 if all("warmfuse" in times for times in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
