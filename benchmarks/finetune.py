#!/usr/bin/env python3
"""Fine-tunes a model and generates with it, in warmfuse-finetune and in transformers, and compares losses and times.

Run it with an interpreter that has PyTorch and transformers.
"""

import argparse
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

from compare import FOLDER, markdown_table

Events = dict[str, list[dict[str, Any]]]

# The type checker runs without these.
torch, transformers, tokenizers = map(import_module, ["torch", "transformers", "tokenizers"])


def touch(size: int) -> mmap.mmap:
    """Memory that has been written to. A process that allocates just after this is closed gets the same pages."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))
    return memory


def rest() -> None:
    """A virtual machine may give its free memory back to its host, and then pays dearly for each page's first touch."""
    time.sleep(10)


def run(args: argparse.Namespace, *arguments: object, cache: str | None = None, spare: int = 0) -> Events:
    """The command's events, by their kind. `spare` bytes of memory are freed for it when it has read its weights."""
    command = [args.command, *map(str, arguments), "--json", "--python", sys.executable]
    environment = os.environ | ({"WARMFUSE_CACHE_DIR": cache} if cache else {})
    events: Events = defaultdict(list)
    with touch(spare + 1) as memory, subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for event in map(json.loads, process.stdout or []):
            memory.close()
            events[event["event"]].append(event)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return events


def row(title: str, ours: float, theirs: float) -> list[str]:
    return [title, f"{ours * 1000:.1f}", f"{theirs * 1000:.1f}", f"{theirs / ours:.2f}×"]


def load(folder: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def follow(args: argparse.Namespace, steps: list[dict[str, Any]], spare: int = 0) -> tuple[list[float], list[float]]:
    """Takes the command's steps in transformers. Returns the losses, and the time until each step had ended."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{args.model}/tokenizer.json")
    tokenizer.no_truncation()
    tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8-sig"), add_special_tokens=False).ids)
    with touch(spare + 1):
        model = load(args.model)
    start, losses, ends = time.perf_counter(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    for step in steps:
        optimizer.param_groups[0]["lr"] = step["lr"]
        batch = torch.stack([tokens[first : first + args.length + 1] for first in step["starts"]])
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter() - start)
    return losses, ends


def compare_training(args: argparse.Namespace) -> list[list[str]]:
    def train(steps: int, cache: str, spare: int = 0) -> Events:
        options = ["--batch", args.batch, "--length", args.length, "--no-dropout", "--steps", steps]
        with tempfile.TemporaryDirectory() as out:
            return run(args, "train", args.model, args.text, *options, "--out", out, cache=cache, spare=spare)

    def first_step(title: str, ours: Events, theirs: list[float]) -> list[str]:
        seconds = ours["step"][0]["seconds"] - ours["weights_read"][0]["seconds"]
        return row(f"From the weights to the end of step 1, {title}", seconds, theirs[0])

    rest()
    start = time.perf_counter()
    touch(1 << 30).close()
    middle = time.perf_counter()
    touch(1 << 30).close()
    print(f"Touching a GiB takes {middle - start:.2f} s after a rest, and then {time.perf_counter() - middle:.2f} s.")

    spare = args.spare << 20
    with tempfile.TemporaryDirectory() as cache:
        empty, filled = train(1, cache, spare), train(args.steps, cache, spare)
        rest()
        rested = train(1, cache)
    rest()
    _, rested_ends = follow(args, rested["step"])
    losses, ends = follow(args, filled["step"], spare)

    gap = max(abs(step["loss"] / loss - 1) for step, loss in zip(filled["step"], losses, strict=True))
    print(f"The losses, from {losses[0]:.4f} to {losses[-1]:.4f}, differ by at most {gap:.1e} of their size.")
    return [
        first_step("recent memory, filled cache", filled, ends),
        first_step("recent memory, empty cache", empty, ends),
        first_step("after a rest, filled cache", rested, rested_ends),
        row("A later step", usual_gap([step["seconds"] for step in filled["step"]]), usual_gap(ends)),
    ]


def usual_gap(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in zip(times, times[1:], strict=False))


def compare_generation(args: argparse.Namespace) -> list[list[str]]:
    """Each time is that of a whole text, the prompt included, and the best of the rounds."""
    model, rows = load(args.model), []
    for title, temperature in [("greedy", 0.0), ("sampled", 0.8)]:
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 50} if temperature else {"do_sample": False}
        ours, theirs = [], []
        for _ in range(args.rounds):
            options = ["--tokens", args.tokens, "--temperature", temperature, "--seed", 1]
            events = run(args, "generate", args.model, args.prompt, *options)
            tokens = [event["token"] for event in events["token"]]
            ours.append((events["done"][0]["seconds"] - events["prompt"][0]["seconds"]) / len(tokens))
            prompt = torch.tensor([events["prompt"][0]["tokens"]])
            start = time.perf_counter()
            text = model.generate(prompt, max_new_tokens=len(tokens), eos_token_id=None, pad_token_id=0, **sampling)
            theirs.append((time.perf_counter() - start) / (text.shape[1] - prompt.shape[1]))
        if not temperature:
            same = text[0, prompt.shape[1] :].tolist() == tokens
            print(f"The {len(tokens)} greedy tokens are {'the same' if same else 'NOT the same'}.")
        rows.append(row(f"A token of {len(tokens)}, {title}", min(ours), min(theirs)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="a Hugging Face folder")
    parser.add_argument("text", type=Path, nargs="?", help="what to train on; without it, only generation is compared")
    parser.add_argument("--command", default=FOLDER.parent / "build/bin/warmfuse-finetune", help="the built program")
    parser.add_argument("--steps", type=int, default=10, help="training steps, at least 2")
    parser.add_argument("--batch", type=int, default=4, help="sequences per step")
    parser.add_argument("--length", type=int, default=128, help="tokens per sequence")
    parser.add_argument("--spare", type=int, default=2048, help="MiB of recently used memory for a first step")
    parser.add_argument(
        "--prompt", default="ROMEO: But soft, what light through yonder window", help="what to continue"
    )
    parser.add_argument("--tokens", type=int, default=128, help="tokens to generate; 0 compares only training")
    parser.add_argument("--rounds", type=int, default=3, help="how often each system generates")
    args = parser.parse_args()

    rows = (compare_training(args) if args.text else []) + (compare_generation(args) if args.tokens else [])
    print(markdown_table([["ms", "warmfuse", "transformers", "Speed-up"], *rows]))


if __name__ == "__main__":
    main()
