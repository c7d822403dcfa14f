#!/usr/bin/env python3
"""Times one PyTorch program under warmfuse's torch.compile back end, eagerly and under Inductor, in turn.

Run it with an interpreter that has PyTorch and warmfuse, and for distilgpt2, transformers.
"""

import argparse
import math
import sys

from compare import FOLDER, System, best_figures, markdown_table, table_row

BACKENDS = {"warmfuse": ["--backend", "warmfuse_strict"], "Eager": [], "Inductor": ["--backend", "inductor"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["ffn", "gpt-small", "gpt-base", "lstm", "distilgpt2"])
    parser.add_argument("--first-step", action="store_true", help="time first steps, with an empty and a filled cache")
    parser.add_argument("--rounds", type=int, default=8, help="how often to time each system")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each round times it")
    args = parser.parse_args()

    tables: dict[str, list[list[str]]] = {}
    for workload in args.workloads:
        peer = FOLDER / "peers" / ("finetune_peer.py" if workload == "distilgpt2" else "torch_peer.py")
        systems = [System(name, [sys.executable, str(peer), *options]) for name, options in BACKENDS.items()]
        result = best_figures(systems, [workload, "--seconds", str(args.seconds)], args, math.inf)
        if "warmfuse" not in result:
            return 1
        for title in result["warmfuse"]:
            row = table_row(workload, systems, {name: figures[title] for name, figures in result.items()}, None)
            tables.setdefault(title, [[title, *BACKENDS, "Over the best peer"]]).append(row)
    print("\n\n".join(map(markdown_table, tables.values())))
    return 0


if __name__ == "__main__":
    sys.exit(main())
