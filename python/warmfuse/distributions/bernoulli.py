"""Where PyTorch keeps `Bernoulli`."""

from .._core.distributions import Bernoulli as Bernoulli
