"""The layers' signatures. What each holds, how that starts and what it computes is in warmfuse/nn/definitions.h."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from .._core import DType, Error, Tensor, collective, get_default_device, layers
from .._creation import Place
from .._dlpack import adopt
from .._modes import default_device
from . import functional as F
from ._loss_arguments import takes_deprecated_arguments
from ._members import Parameter
from ._module import Module

__all__ = [
    "GELU",
    "Bilinear",
    "CosineSimilarity",
    "EmbeddingBag",
    "Flatten",
    "PReLU",
    "PairwiseDistance",
    "Unflatten",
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

T = TypeVar("T", bound="_Table")


def _parameter_for(tensor: Tensor) -> Parameter:
    parameter = Parameter(tensor)
    collective._inherit_sparsity(parameter, tensor)
    return parameter


class _Layer(Module):
    """Holds the members of its definition as attributes, which each call reads anew."""

    _definition: ClassVar[Any]

    def _create(self, *arguments: object, dtype: DType | None = None) -> None:
        options, parameters, buffers = self._definition.create(self, dtype or DType.float32, (*map(adopt, arguments),))
        for name, value in options.items():
            setattr(self, name, value)
        for name, tensor in parameters.items():
            self.register_parameter(name, None if tensor is None else _parameter_for(tensor))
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


class _Options(Module):
    """A layer without parameters, which only keeps the last arguments of an op."""

    def _keep(self, **options: Any) -> None:
        for name, value in options.items():
            setattr(self, name, bool(value) if name == "inplace" else value)

    def extra_repr(self) -> str:
        plain = ((name, value) for name, value in vars(self).items() if not isinstance(value, (Tensor, Module)))
        return ", ".join(f"{name}={value!r}" for name, value in plain if name[0] != "_" and value is not None)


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


class Bilinear(_Trained):
    _definition = layers.Bilinear
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.in1_features = in1_features
        self.in2_features = in2_features
        self.out_features = out_features
        self._start(in1_features, in2_features, out_features, bias, device=device, dtype=dtype)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return layers.Bilinear.forward(self, input1, input2)


class _Table(_Trained):
    _definition = layers.Embedding
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    sparse: bool
    weight: Parameter

    def _start_table(
        self, padding_idx: int | None, sparse: bool, given: Tensor | None, device: Place, dtype: DType | None
    ) -> None:
        shape = self.num_embeddings, self.embedding_dim
        if given is None:
            return self._start(*shape, padding_idx, sparse, device=device, dtype=dtype)
        if given.shape != shape:
            raise Error(f"{type(self).__name__}: the weight is {list(given.shape)}, and must be {list(shape)}")
        with default_device(given.device):
            self._create(*shape, padding_idx, sparse, dtype=given.dtype)
        self.weight.data = given.detach()

    @classmethod
    def from_pretrained(cls: type[T], embeddings: Tensor, freeze: bool = True, *args: Any, **kwargs: Any) -> T:
        """One whose weight shares the elements of `embeddings`. The further arguments are the constructor's."""
        embeddings = adopt(embeddings)
        if embeddings.ndim != 2:
            raise Error(f"from_pretrained: needs a matrix, got {list(embeddings.shape)}")
        return cls(*embeddings.shape, *args, _weight=embeddings, **kwargs).requires_grad_(not freeze)  # type: ignore[call-arg]

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Table):
    """Row `padding_idx` is zero and is not trained. With `sparse`, optimizers update only the rows looked up."""

    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self._start_table(padding_idx, sparse, _weight, device, dtype)
        self.weight.requires_grad_(not _freeze)

    def forward(self, input: Tensor) -> Tensor:
        if self.max_norm is None and not self.scale_grad_by_freq:
            return layers.Embedding.forward(self, input)
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, *options)


class EmbeddingBag(_Table):
    """Gives the "sum", the "mean" or the "max" of each bag of rows."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self.mode = mode
        self.include_last_offset = include_last_offset
        self._start_table(padding_idx, sparse, _weight, device, dtype)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        first = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return F.embedding_bag(
            input, self.weight, offsets, *first, per_sample_weights, self.include_last_offset, self.padding_idx
        )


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


class PReLU(_Trained):
    _definition = layers.PReLU
    init: float
    weight: Parameter

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Place = None, dtype: DType | None = None
    ) -> None:
        self.num_parameters = num_parameters
        self._start(num_parameters, init, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layers.PReLU.forward(self, input)


class Flatten(_Options):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self._keep(start_dim=start_dim, end_dim=end_dim)

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(_Options):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self._keep(dim=dim, unflattened_size=unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class CosineSimilarity(_Options):
    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self._keep(dim=dim, eps=eps)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(_Options):
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self._keep(norm=p, eps=eps, keepdim=keepdim)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)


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


@takes_deprecated_arguments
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


@takes_deprecated_arguments
class MSELoss(_Layer):
    _definition = layers.MSELoss
    reduction: str

    def __init__(self, *, reduction: str = "mean") -> None:
        self._create(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return layers.MSELoss.forward(self, input, target)
