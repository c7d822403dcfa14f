"""The ranks of an MPI job share the seed that their environment gives. Workers inherit that, and must not share it."""

import os
import sys

from ._core import manual_seed

if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].current_process().name != "MainProcess":
    manual_seed(int.from_bytes(os.urandom(8), "little"))
