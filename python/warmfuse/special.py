"""PyTorch's second names for some elementwise ops."""

from ._core import ops as _ops

digamma = psi = _ops.digamma
erf, erfc, erfinv = _ops.erf, _ops.erfc, _ops.erfinv
exp2, expm1, log1p = _ops.exp2, _ops.expm1, _ops.log1p
expit, logit = _ops.sigmoid, _ops.logit
gammaln = _ops.lgamma
log_softmax, logsumexp, softmax = _ops.log_softmax, _ops.logsumexp, _ops.softmax
round, sinc, xlogy = _ops.round, _ops.sinc, _ops.xlogy
