#!/usr/bin/env python3
"""Times a fine-tuning step of the models of peers/zoo.py under warmfuse's torch.compile back end and eagerly, in turn.

Run it with an interpreter that has PyTorch, transformers, peft and warmfuse. All systems get the same settings of
malloc. The floor is the time of the matmuls and convolutions, less that on rows of zeros, at the FMA peak.
"""

import argparse
import importlib
import math
import statistics
import sys

from compare import FOLDER, TUNED_ENVIRONMENT, System, best_figures, fma_peak, markdown_table, rounded, table_row

PADDED = ["minilm", "minilm-mlm", "llama-sft"]
DENSE = ["distilgpt2", "llama", "llama-lora", "t5-small", "mixtral", "vit-tiny", "whisper-tiny"]
MALLOC = {name: value for name, value in TUNED_ENVIRONMENT.items() if name.startswith("MALLOC")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("models", nargs="*", default=PADDED + DENSE, help="any of zoo.py's")
    parser.add_argument("--inductor", action="store_true", help="time Inductor too, which compiles for up to a minute")
    parser.add_argument("--channels-last", action="store_true", help="time each peer in that layout of images too")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="f32", help="what matmuls take")
    parser.add_argument("--rounds", type=int, default=4, help="how often to time each system")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each round times it; at least one step")
    parser.add_argument("--peak-gflops", type=float, help="the FMA peak; else the kernels' benchmark measures it")
    parser.add_argument("--bench", default=FOLDER.parent / "build/bin/warmfuse-bench", help="the built benchmark")
    parser.set_defaults(first_step=False)
    return parser.parse_args()


def needed_gflop(model: str) -> float:
    sys.path.append(str(FOLDER / "peers"))
    zoo = importlib.import_module("zoo")
    module, inputs = zoo.build(model, {})
    work = zoo.count(module.train(), inputs)
    return float(work["gflop"] - work["on_zero_rows"])


def main() -> int:
    args = parse_arguments()
    peak = args.peak_gflops or fma_peak(args.bench) / 1e9
    backends = {"warmfuse": ["--backend=warmfuse"], "Eager": []}
    backends |= {"Inductor": ["--backend=inductor"]} if args.inductor else {}
    if args.channels_last:
        peers = list(backends.items())[1:]
        backends |= {f"{name}, channels-last": [*options, "--channels-last"] for name, options in peers}
    zoo = [sys.executable, str(FOLDER / "peers/zoo.py")]
    systems = [System(name, [*zoo, *options], MALLOC) for name, options in backends.items()]
    options = [f"--seconds={args.seconds}", "--steps=1", f"--dtype={args.dtype}"]
    results = {model: best_figures(systems, [model, *options], args, math.inf) for model in args.models}

    times = [["Step, ms", *backends, "Over the best peer", f"Floor at {peak:.0f} GFLOP/s", "Of peak"]]
    memory = [["Peak memory, MB", *backends, "Over the best peer"]]
    gains = {}
    for model, result in results.items():
        steps, peaks = ({name: row[table[0][0]] for name, row in result.items()} for table in (times, memory))
        times.append(table_row(model, systems, steps, needed_gflop(model) / peak * 1e3 if result else math.nan))
        memory.append(table_row(model, systems, peaks, None))
        if len(steps) == len(systems):
            gains[model] = min(time for name, time in steps.items() if name != "warmfuse") / steps["warmfuse"]
    print(markdown_table(times), markdown_table(memory), sep="\n\n", end="\n\n")
    for title, models in (("Padded", PADDED), ("Dense", DENSE)):
        if found := [gains[model] for model in models if model in gains]:
            mean = rounded(statistics.geometric_mean(found))
            print(
                f"{title} batches, {len(found)} models: {mean}x as the geometric mean, {rounded(min(found))}x at least"
            )
    return 0 if len(gains) == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
