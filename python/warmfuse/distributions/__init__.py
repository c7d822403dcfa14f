"""Probability distributions. Their parameters are tensors, so one object is a batch of them."""

from . import bernoulli as bernoulli
from . import categorical as categorical
from . import kl as kl
from . import normal as normal
from .bernoulli import Bernoulli as Bernoulli
from .categorical import Categorical as Categorical
from .kl import kl_divergence as kl_divergence
from .normal import Normal as Normal
