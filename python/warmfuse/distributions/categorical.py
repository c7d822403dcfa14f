"""Where PyTorch keeps `Categorical`."""

from .._core.distributions import Categorical as Categorical
