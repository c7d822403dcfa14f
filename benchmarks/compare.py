#!/usr/bin/env python3
"""Runs warmfuse and its peers in turn, and prints their times and how many times faster warmfuse is.

Times drift on a shared machine, so the systems alternate within each round, and each keeps its best median.
On the CPU in float32, the floor is the time of the matmuls at the measured FMA peak.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from peers.workloads import WORKLOADS, configure, matmul_flops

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

# Holds every library to AVX2.
AVX2_ENVIRONMENT = {
    "WARMFUSE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}

Figures = dict[str, float]


@dataclass(frozen=True)
class System:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def cached_in(self, folder: str) -> "System":
        """The same, with whatever it compiles kept in `folder`."""
        caches = {"WARMFUSE_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        options = ["--cache", folder] if self.name == "JAX" else []
        return System(self.name, self.command + options, self.environment | caches)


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
    parser.add_argument("--avx2", action="store_true", help="hold every system to AVX2")
    parser.add_argument("--first-step", action="store_true", help="time first steps, with an empty and a filled cache")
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


def run_once(system: System, workload: str, options: list[str], deadline: float) -> Figures:
    """The figures that the system prints. Raises RuntimeError with the system's last words."""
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
    return {key: value for key, value in row.items() if isinstance(value, int | float)}


def measure(system: System, workload: str, options: list[str], first_step: bool, deadline: float) -> Figures:
    """One round's figures, each under the title of its table."""
    if not first_step and workload != "ragged":
        row = run_once(system, workload, options, deadline)
        return {"Step, ms": row["step_ms"], "Peak memory, MB": row["peak_rss_mb"]}
    with tempfile.TemporaryDirectory() as folder:
        cold = run_once(system.cached_in(folder), workload, options, deadline)
        if not first_step:
            return {"Step, ms": cold["total_ms"], "Peak memory, MB": cold["peak_rss_mb"]}
        warm = run_once(system.cached_in(folder), workload, options, deadline)
    return {"First step, empty cache, ms": cold["first_step_ms"], "First step, filled cache, ms": warm["first_step_ms"]}


def best_figures(
    systems: list[System], workload: str, options: list[str], args: argparse.Namespace, deadline: float
) -> dict[str, Figures]:
    """Each system's least figures. One that fails is reported, and left out from then on."""
    rounds: dict[str, list[Figures]] = {system.name: [] for system in systems}
    for index in range(args.rounds):
        for system in systems:
            if system.name not in rounds:
                continue
            try:
                rounds[system.name].append(measure(system, workload, options, args.first_step, deadline))
                outcome = str(rounds[system.name][-1])
            except RuntimeError as error:
                del rounds[system.name]
                outcome = f"failed: {error}"
            print(f"{workload}, round {index + 1}: {system.name} {outcome}", file=sys.stderr)
    return {name: {title: min(row[title] for row in rows) for title in rows[0]} for name, rows in rounds.items()}


def fma_peak(bench: str) -> float:
    """In FLOP/s, as the kernels' benchmark beside `bench` measures it."""
    command = [f"{bench}-kernels", "--benchmark_filter=^peak", "--benchmark_format=json"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return float(report["benchmarks"][0]["GFLOP/s"]) * 1e9


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def table_row(workload: str, systems: list[System], figures: Figures, floor_ms: float | None) -> list[str]:
    ours = figures.get("warmfuse")

    def cell(name: str) -> str:
        if name not in figures:
            return "failed"
        text = rounded(figures[name])
        return text if name == "warmfuse" or not ours else f"{text} ({figures[name] / ours:.2f}x)"

    peers = [value for name, value in figures.items() if name != "warmfuse"]
    row = [workload, *(cell(system.name) for system in systems), f"{min(peers) / ours:.2f}x" if ours and peers else "-"]
    return row if floor_ms is None else [*row, rounded(floor_ms), f"{floor_ms / ours:.0%}" if ours else "-"]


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
    os.environ.update(AVX2_ENVIRONMENT if args.avx2 else {})
    results = {name: best_figures(systems, name, options, args, deadline) for name in args.workloads}
    titles = dict.fromkeys(title for result in results.values() for figures in result.values() for title in figures)
    for title in titles:
        peak = fma_peak(args.bench) if (title, args.device, args.dtype) == ("Step, ms", "cpu", "f32") else None
        rows = [[title, *(system.name for system in systems), "Over the best peer"]]
        if peak:
            rows[0] += [f"Floor at {peak / 1e9:.0f} GFLOP/s", "Of peak"]
        for workload, result in results.items():
            floor_ms = matmul_flops(configure(workload, args.set)) / peak * 1e3 if peak else None
            rows.append(table_row(workload, systems, {name: row[title] for name, row in result.items()}, floor_ms))
        print(markdown_table(rows), end="\n\n")
    return 0 if all("warmfuse" in result for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
