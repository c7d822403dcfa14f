"""Runs a command as a job with one rank on each of several hosts, and exits with the launcher's status."""

import argparse
import sys

from cluster import FOLDER, Cluster, isolate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpirun", default="mpirun")
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="its paths must be absolute")
    options = parser.parse_args()
    isolate()

    output = FOLDER / "output"
    status = Cluster(options.hosts, options.mpirun).start(list(range(options.hosts)), options.command, output).wait()
    print(output.read_text(), end="")
    return status


if __name__ == "__main__":
    sys.exit(main())
