"""The names of PyTorch's layers and optimizers that warmfuse leaves out."""

from collections.abc import Callable
from typing import NoReturn

from .._absent import UnsupportedName

_LEFT_OUT = {
    ("AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropy"): "a Linear and its cross entropy are fused without it",
    ("FractionalMaxPool", "fractional_max_pool"): "AdaptiveMaxPool gives any size too",
    ("LazyInstanceNorm",): "give InstanceNorm its number of features",
    ("qat", "quantiz", "intrinsic"): "it has no quantised tensors",
    (
        "ASGD",
        "Adafactor",
        "LBFGS",
        "NAdam",
        "Rprop",
        "swa_utils",
    ): "an optimizer that you derive from Optimizer works as in PyTorch",
    ("SparseAdam",): "Adam takes sparse gradients",
}


def explained(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        for stems, advice in _LEFT_OUT.items():
            if name.startswith(stems):
                raise UnsupportedName(f"{module} has no {name}: {advice}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
