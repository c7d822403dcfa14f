"""Where PyTorch keeps `kl_divergence`."""

from .._core.distributions import kl_divergence as kl_divergence
