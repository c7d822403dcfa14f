"""Where PyTorch keeps `Normal`."""

from .._core.distributions import Normal as Normal
