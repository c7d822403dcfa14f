"""The layers' signatures. What each holds, how that starts and what it computes is in warmfuse/nn/definitions.h."""

from collections.abc import Sequence
from typing import Any, ClassVar

from .._core import DType, Error, Tensor, get_default_device, layers
from .._creation import Place
from .._modes import default_device
from ._module import Module, Parameter

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Tanh",
]


class _Layer(Module):
    """Holds the members of its definition as attributes, which each call reads anew."""

    _definition: ClassVar[Any]

    def _create(self, *arguments: object, dtype: DType | None = None) -> None:
        options, parameters, buffers = self._definition.create(self, dtype or DType.float32, arguments)
        for name, value in options.items():
            setattr(self, name, value)
        for name, tensor in parameters.items():
            setattr(self, name, None if tensor is None else Parameter(tensor))
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)


class _Trained(_Layer):
    def _start(self, *arguments: object, device: Place, dtype: DType | None) -> None:
        with default_device(device or get_default_device()):
            self._create(*arguments, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Gives the parameters new first values."""
        self._definition.reset_parameters(self)


class _MaybeInPlace(_Layer):
    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class Linear(_Trained):
    _definition = layers.Linear
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Place = None, dtype: DType | None = None
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self._start(in_features, out_features, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layers.Linear.forward(self, input)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Embedding(_Trained):
    """Row `padding_idx` is zero and is not trained. With `sparse`, optimizers update only the rows looked up."""

    _definition = layers.Embedding
    padding_idx: int | None
    sparse: bool
    weight: Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self._start(num_embeddings, embedding_dim, padding_idx, sparse, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layers.Embedding.forward(self, input)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class _Norm(_Trained):
    normalized_shape: tuple[int, ...]
    weight: Parameter | None

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    _definition = layers.LayerNorm
    eps: float
    bias: Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.elementwise_affine = elementwise_affine
        self._start(normalized_shape, eps, elementwise_affine, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layers.LayerNorm.forward(self, input)


class RMSNorm(_Norm):
    _definition = layers.RMSNorm
    eps: float | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.elementwise_affine = elementwise_affine
        self._start(normalized_shape, eps, elementwise_affine, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layers.RMSNorm.forward(self, input)


class Dropout(_MaybeInPlace):
    _definition = layers.Dropout
    p: float

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        try:
            self._create(p)
        except Error as error:
            raise ValueError(error) from None  # As in PyTorch.

    def forward(self, input: Tensor) -> Tensor:
        # If nothing is dropped, even an input that may not be written is taken.
        if self.inplace and self.training and self.p != 0:
            return layers.Dropout.forward_in_place(self, input)
        return layers.Dropout.forward(self, input)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class GELU(_Layer):
    _definition = layers.GELU
    approximate: str

    def __init__(self, approximate: str = "none") -> None:
        self._create(approximate)

    def forward(self, input: Tensor) -> Tensor:
        return layers.GELU.forward(self, input)


class Identity(Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        """It ignores its arguments, so that it can stand for any layer."""

    def forward(self, input: Tensor) -> Tensor:
        return input


class ReLU(_MaybeInPlace):
    def forward(self, input: Tensor) -> Tensor:
        return layers.ReLU.forward_in_place(self, input) if self.inplace else layers.ReLU.forward(self, input)


class Sigmoid(_Layer):
    def forward(self, input: Tensor) -> Tensor:
        return layers.Sigmoid.forward(self, input)


class SiLU(_MaybeInPlace):
    def forward(self, input: Tensor) -> Tensor:
        return layers.SiLU.forward_in_place(self, input) if self.inplace else layers.SiLU.forward(self, input)


class Tanh(_Layer):
    def forward(self, input: Tensor) -> Tensor:
        return layers.Tanh.forward(self, input)


# PyTorch has deprecated arguments before `reduction`, so from there on the losses take only keywords.
class CrossEntropyLoss(_Layer):
    _definition = layers.CrossEntropyLoss
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self._create(weight, ignore_index, reduction, label_smoothing)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return layers.CrossEntropyLoss.forward(self, input, target)


class MSELoss(_Layer):
    _definition = layers.MSELoss
    reduction: str

    def __init__(self, *, reduction: str = "mean") -> None:
        self._create(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return layers.MSELoss.forward(self, input, target)
