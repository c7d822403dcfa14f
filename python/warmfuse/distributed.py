"""Training in the processes that mpirun started. Collectives return new tensors, and can be differentiated."""

from ._core.collective import *
from ._parallel import *
