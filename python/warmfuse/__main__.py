"""The `warmfuse` command, which reports on traces, looks after the disk cache, and checks this machine."""

import os
import signal
import sys

from . import _core


def main() -> int:
    # As in any native command, these end it at once.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    return _core.run_command([b"warmfuse", *map(os.fsencode, sys.argv[1:])])


if __name__ == "__main__":
    sys.exit(main())
