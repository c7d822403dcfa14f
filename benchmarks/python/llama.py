"""The time and the peak memory of a Llama's training step, written once for warmfuse and for PyTorch.

It has the sizes of `llama` in ../peers/zoo.py. Each system runs in a new process.
"""

import argparse
import importlib
import json
import math
import resource
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

CLASSES, WIDTH, HIDDEN, HEADS, KEY_HEADS = 49152, 576, 1536, 9, 3
HEAD_WIDTH = WIDTH // HEADS
#: With the passes that each leaves out.
SYSTEMS = {"warmfuse": [], "warmfuse-whole-logits": ["fuse_heads", "chunk_logits"], "torch": []}


class Llama:
    def __init__(self, lib: Any, layers: int, time: int) -> None:
        self.lib = lib
        random = np.random.default_rng(0)

        def weight(rows: int, columns: int) -> Any:
            values = random.standard_normal((rows, columns), np.float32)
            values *= 0.02
            return lib.nn.Parameter(lib.tensor(values))

        def gain() -> Any:
            return lib.nn.Parameter(lib.ones(WIDTH))

        keys = KEY_HEADS * HEAD_WIDTH
        shapes = [(WIDTH, WIDTH), (keys, WIDTH), (keys, WIDTH), (WIDTH, WIDTH)]
        shapes += [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
        self.table, self.last_gain = weight(CLASSES, WIDTH), gain()
        self.layers = [[gain(), gain(), *(weight(*shape) for shape in shapes)] for _ in range(layers)]
        self.parameters = [self.table, self.last_gain, *(each for layer in self.layers for each in layer)]
        angles = np.tile(np.outer(np.arange(time), 1e4 ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)), 2)
        self.cos, self.sin = (lib.tensor(function(angles).astype(np.float32)) for function in (np.cos, np.sin))

    def rotate(self, x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return x * self.cos + self.lib.cat([-second, first], -1) * self.sin

    def loss(self, tokens: Any, labels: Any) -> Any:
        ops = self.lib.nn.functional
        x = ops.embedding(tokens, self.table)
        for first_gain, second_gain, query, key, value, out, gate, up, down in self.layers:
            u = ops.rms_norm(x, [WIDTH], first_gain, 1e-6)
            q, k, v = (
                ops.linear(u, w).view(*tokens.shape, -1, HEAD_WIDTH).transpose(1, 2) for w in (query, key, value)
            )
            mixed = ops.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
            x = x + ops.linear(mixed.transpose(1, 2).flatten(2), out)
            u = ops.rms_norm(x, [WIDTH], second_gain, 1e-6)
            x = x + ops.linear(ops.silu(ops.linear(u, gate)) * ops.linear(u, up), down)
        logits = ops.linear(ops.rms_norm(x, [WIDTH], self.last_gain, 1e-6), self.table)
        return ops.cross_entropy(logits.flatten(0, 1), labels.flatten())


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def train(system: str, args: argparse.Namespace) -> dict[str, float]:
    lib = importlib.import_module(system.split("-")[0])
    library_mib = peak_mib()
    model = Llama(lib, args.layers, args.time)
    optimizer = lib.optim.AdamW(model.parameters, lr=1e-5, **({"fused": True} if system == "torch" else {}))

    def step(tokens: Any, labels: Any) -> Any:
        loss = model.loss(tokens, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = step if system == "torch" else lib.jit(step, disable_passes=SYSTEMS[system])
    random = np.random.default_rng(1)
    text = random.integers(CLASSES, size=(args.batch, args.time + 1))
    labels = np.where(random.random((args.batch, args.time)) < args.ignored, -100, text[:, 1:])
    batch = lib.tensor(text[:, :-1]), lib.tensor(labels)
    times = []
    for _ in range(args.steps):
        start = time.perf_counter()
        loss = run(*batch).item()
        times.append(1e3 * (time.perf_counter() - start))
    return {"step_ms": statistics.median(times[1:]), "peak_mib": peak_mib(), "library_mib": library_mib, "loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", default=list(SYSTEMS))
    parser.add_argument("--only", choices=SYSTEMS, help="run this system here, and print JSON")
    parser.add_argument("--ignored", type=float, default=0, help="the share of the labels that are ignored")
    for size, default in {"steps": 6, "layers": 8, "batch": 2, "time": 256}.items():
        parser.add_argument(f"--{size}", type=int, default=default)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(train(args.only, args)))
        return
    print(f"{'system':24}{'step, ms':>10}{'peak MiB':>10}{'at import':>11}")
    losses = []
    for system in args.systems:
        found = json.loads(subprocess.check_output([sys.executable, __file__, *sys.argv[1:], "--only", system]))
        print(f"{system:24}{found['step_ms']:10.0f}{found['peak_mib']:10.0f}{found['library_mib']:11.0f}", flush=True)
        losses.append(found["loss"])
        if not math.isclose(losses[-1], losses[0], rel_tol=1e-4):
            sys.exit(f"the last losses differ: {losses}")


if __name__ == "__main__":
    main()
