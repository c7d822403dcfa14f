"""Ops between the processes that mpirun started. They return new tensors, and are recorded and differentiated."""

from ._core.collective import *
