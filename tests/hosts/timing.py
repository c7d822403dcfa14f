"""Times steps over slow links, and holds them to the manual's model of a step's time.

The model gets the links' delay and rate as they are set. On links without either, it measures the forward, a step that
exchanges nothing, and the work of one exchange. Nothing is fitted. The machine must be otherwise idle.
"""

import argparse
import re
from pathlib import Path

from cluster import FOLDER, Cluster, Link, Relay, isolate

TOLERANCE = 0.25
SEGMENT_BYTES = 60 << 10


def overlapped(work: float, count: int, exchange: float, moving: float) -> float:
    """Work that is done in `count` equal parts, each with an exchange, of which `moving` is the processor's time."""
    return max(work + (count - 1) * moving + exchange, work / count + count * exchange)


def predict(options: argparse.Namespace, link: Link, free: dict[str, float]) -> tuple[float, float]:
    """The time of a step, and of all its exchanges one after another."""
    ranks, layers = options.hosts, options.layers
    forward, backward = free["forward"], free["compute"] - free["forward"]
    rounds = 1 if options.kind == "sharded" else 2
    steps = rounds * (ranks - 1)
    moving = free["exchange"] * rounds / 2
    part = 4 * options.width**2 / ranks / link.bytes_per_second
    segment = min(SEGMENT_BYTES / link.bytes_per_second, part)
    on_wire = max(link.seconds + steps * part, steps * link.seconds + (steps - 1) * segment + part)
    exchange = max(on_wire, moving)
    if options.kind == "replicated":
        return forward + overlapped(backward, layers, exchange, moving), layers * exchange
    step = overlapped(forward, layers, exchange, moving) + overlapped(backward, 2 * layers, exchange, moving)
    return step, 3 * layers * exchange


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=Path, help="the program hosts_trainer")
    parser.add_argument("--mpirun", default="mpirun")
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rows", type=int, default=2048, help="of each rank's batch")
    parser.add_argument("--kind", choices=("replicated", "sharded"), default="replicated")
    parser.add_argument("--links", nargs="+", default=["2,80"], help="each as MS,MB/S from host to host")
    parser.add_argument("--trace", type=Path, help="a file for rank 0's trace of the last run")
    options = parser.parse_args()
    isolate()

    relay = Relay()
    cluster = Cluster(options.hosts, options.mpirun, relay)
    sizes = [str(size) for size in (options.width, options.layers, options.rows)]
    command = [str(options.trainer.resolve()), "time", *sizes, options.kind]
    settings = {"WARMFUSE_TRACE": str(options.trace.resolve())} if options.trace else {}
    output = FOLDER / "output"

    def measure(link: Link) -> dict[str, float]:
        relay.link = link
        if cluster.start(list(range(options.hosts)), command, output, **settings).wait() != 0:
            raise SystemExit(output.read_text())
        return {name: float(seconds) for name, seconds in re.findall(r"(\w+) takes (\S+)", output.read_text())}

    free = measure(Link())
    worst = 0.0
    for text in options.links:
        milliseconds, megabytes = map(float, text.split(","))
        link = Link(milliseconds / 1e3, megabytes * 1e6)
        times = measure(link)
        step, exchanges = predict(options, link, free | {part: times[part] for part in ("forward", "compute")})
        worst = max(worst, abs(times["step"] / step - 1))
        print(
            f"{options.hosts} hosts, {options.kind}, {milliseconds:g} ms, {megabytes:g} MB/s: "
            f"compute {times['compute'] * 1e3:.0f} ms, exchanges {exchanges * 1e3:.0f} ms, "
            f"model {step * 1e3:.0f} ms, measured {times['step'] * 1e3:.0f} ms"
        )
    if worst > TOLERANCE:
        raise SystemExit(f"a step is {worst:.0%} from the model")


if __name__ == "__main__":
    main()
