#!/usr/bin/env python3
"""Runs warmfuse and its peers in turn, and prints their times and how many times faster warmfuse is.

Times drift on a shared machine, so the systems alternate within each round, and each keeps its best median.
On the CPU in float32, the floor is the time of the matmuls at the measured FMA peak.
"""

import argparse
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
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
    parser.add_argument("--rounds", type=int, default=8, help="how often to time each system")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each round times it")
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


def rounds_of(system: System, arguments: list[str], rounds: int, deadline: float) -> Generator[Figures, None, None]:
    """What one process prints in each round. In between it is stopped, so that its idle threads spin on no core.

    Raises RuntimeError with the system's last words.
    """
    command = [*system.command, *arguments, "--repeat"]
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile("w+") as errors:
        try:
            environment = os.environ | system.environment
            process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0)
        except OSError as error:
            raise RuntimeError(str(error)) from error
        with process:
            assert process.stdin and process.stdout
            try:
                for index in range(rounds):
                    line = b"#"
                    while not line.startswith(b"{"):
                        left = None if math.isinf(deadline) else max(0, deadline - time.monotonic())
                        if not select.select([process.stdout], [], [], left)[0]:
                            raise RuntimeError("out of time")
                        if not (line := process.stdout.readline()):
                            status = process.wait()
                            errors.seek(0)
                            raise RuntimeError(errors.read().strip().rpartition("\n")[2] or f"exit status {status}")
                    process.send_signal(signal.SIGSTOP if index + 1 < rounds else signal.SIGKILL)
                    yield {key: value for key, value in json.loads(line).items() if isinstance(value, int | float)}
                    if index + 1 < rounds:
                        process.stdin.write(b"\n")
                        process.send_signal(signal.SIGCONT)
            finally:
                process.kill()


def measure(
    system: System, arguments: list[str], args: argparse.Namespace, deadline: float
) -> Generator[Figures, None, None]:
    """Each round's figures, under the titles of their tables."""
    if not args.first_step and arguments[0] != "ragged":
        for row in rounds_of(system, arguments, args.rounds, deadline):
            yield {"Step, ms": row["step_ms"], "Peak memory, MB": row["peak_rss_mb"]}
        return
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            [cold] = rounds_of(system.cached_in(folder), arguments, 1, deadline)
            if not args.first_step:
                yield {"Step, ms": cold["total_ms"], "Peak memory, MB": cold["peak_rss_mb"]}
                continue
            [warm] = rounds_of(system.cached_in(folder), arguments, 1, deadline)
        yield {"First step, empty cache, ms": cold["first_step_ms"], "With a filled cache, ms": warm["first_step_ms"]}


def best_figures(
    systems: list[System], arguments: list[str], args: argparse.Namespace, deadline: float
) -> dict[str, Figures]:
    """Each system's least figures. One that fails is reported, and left out from then on."""
    rows: dict[str, list[Figures]] = {system.name: [] for system in systems}
    with ExitStack() as stack:
        runs = {each.name: stack.enter_context(closing(measure(each, arguments, args, deadline))) for each in systems}
        for index in range(args.rounds):
            for name in list(rows):
                try:
                    rows[name].append(next(runs[name]))
                    outcome = str(rows[name][-1])
                except RuntimeError as error:
                    del rows[name]
                    outcome = f"failed: {error}"
                print(f"{arguments[0]}, round {index + 1}: {name} {outcome}", file=sys.stderr)
    return {name: {title: min(row[title] for row in own) for title in own[0]} for name, own in rows.items()}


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
    results = {name: best_figures(systems, [name, *options], args, deadline) for name in args.workloads}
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
