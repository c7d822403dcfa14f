"""The signatures of the recurrent layers and their cells. What they compute is in warmfuse/nn/recurrent.h."""

from typing import Any

from .._core import DType, Tensor, layers
from .._creation import Place
from ._layers import _Trained
from ._members import Parameter
from .utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_Pair = tuple[Tensor, Tensor]


def _mode_of(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f'nonlinearity is {nonlinearity!r}, and must be "tanh" or "relu"')
    return f"RNN_{nonlinearity.upper()}"


def _both(hx: _Pair | None) -> list[Tensor]:
    if isinstance(hx, Tensor):
        raise TypeError("an LSTM's state is a pair of tensors: the hidden state and the cell state")
    return [] if hx is None else list(hx)


class RNNCellBase(_Trained):
    _definition = layers.RecurrentCell
    weight_ih: Parameter
    weight_hh: Parameter
    bias_ih: Parameter | None
    bias_hh: Parameter | None

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Place = None, dtype: DType | None = None
    ) -> None:
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bias
        self._start(self._kind, input_size, hidden_size, bias, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)

    @property
    def _kind(self) -> str:
        return _mode_of(self.nonlinearity)

    @_kind.setter
    def _kind(self, kind: str) -> None:
        self.nonlinearity = kind.removeprefix("RNN_").lower()

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return layers.RecurrentCell.forward(self, input, [] if hx is None else [hx])[0]


class GRUCell(RNNCellBase):
    _kind = "GRU"

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return layers.RecurrentCell.forward(self, input, [] if hx is None else [hx])[0]


class LSTMCell(RNNCellBase):
    _kind = "LSTM"

    def forward(self, input: Tensor, hx: _Pair | None = None) -> _Pair:
        hidden, cell = layers.RecurrentCell.forward(self, input, _both(hx))
        return hidden, cell


class RNNBase(_Trained):
    """Each layer is a scan, so the time to compile does not grow with the length."""

    _definition = layers.Recurrent
    mode: str
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self.input_size = input_size
        self.hidden_size = hidden_size
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        self._start(mode, input_size, hidden_size, *options, device=device, dtype=dtype)

    @property
    def _all_weights(self) -> list[list[str]]:
        directions = ["", "_reverse"][: 1 + self.bidirectional]
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias, *["weight_hr"] * (self.proj_size > 0)]
        suffixes = (f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions)
        return [[kind + suffix for kind in kinds] for suffix in suffixes]

    @property
    def _flat_weights_names(self) -> list[str]:
        return [name for names in self._all_weights for name in names]

    @property
    def all_weights(self) -> list[list[Parameter]]:
        """The parameters of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """A hint in PyTorch. No layer here needs its parameters side by side."""

    def _run(self, input: Tensor | PackedSequence, state: list[Tensor]) -> tuple[Any, list[Tensor]]:
        if not isinstance(input, PackedSequence):
            return layers.Recurrent.forward(self, state, input, None, None, None)
        data, last = layers.Recurrent.forward(self, state, *input)
        return input._replace(data=data), last

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at each step, and the last state of each layer."""
        if self.mode == "LSTM":
            output, last = self._run(input, _both(hx))
            return output, tuple(last)
        output, last = self._run(input, [] if hx is None else [hx])
        return output, last[0]

    def extra_repr(self) -> str:
        usual = dict(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False)
        changed = (f", {name}={getattr(self, name)}" for name, value in usual.items() if getattr(self, name) != value)
        return f"{self.input_size}, {self.hidden_size}{''.join(changed)}"


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The further arguments are those of `RNNBase`, from `bias` on."""
        self.nonlinearity = nonlinearity
        super().__init__(_mode_of(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are those of `RNNBase`, from `input_size` on."""
        super().__init__("GRU", *args, **kwargs)


class LSTM(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are those of `RNNBase`, from `input_size` on."""
        super().__init__("LSTM", *args, **kwargs)
