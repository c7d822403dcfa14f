"""Recurrent cells, and whole layers of them as scans."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import aten, decomposes, is_under_autocast, lowers, widened

#: From what the input and the hidden state give the gates, and the state, to the next state. The hidden state is first.
Cell = Callable[[Any, Any, list[Any]], list[Any]]


def _lstm(from_x: Any, from_hidden: Any, state: list[Any]) -> list[Any]:
    admit, keep, new, show = (from_x + from_hidden).chunk(4, 1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


def _gru(from_x: Any, from_hidden: Any, state: list[Any]) -> list[Any]:
    from_x, from_hidden = from_x.chunk(3, 1), from_hidden.chunk(3, 1)
    reset, keep = (from_x[0] + from_hidden[0]).sigmoid(), (from_x[1] + from_hidden[1]).sigmoid()
    new = (from_x[2] + reset * from_hidden[2]).tanh()
    return [(state[0] - new) * keep + new]


CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda from_x, from_hidden, _: [(from_x + from_hidden).tanh()],
    aten.rnn_relu.input: lambda from_x, from_hidden, _: [F.relu(from_x + from_hidden)],
}


# PyTorch's cells work in place on the parts of one tensor, which would each be joined to it again.


@decomposes(aten.lstm_cell)
def _lstm_cell(x: torch.Tensor, state: list[Any], w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    return tuple(_lstm(aten.linear(x, w_ih, b_ih), aten.linear(state[0], w_hh, b_hh), state))


@decomposes(aten.gru_cell)
def _gru_cell(x: torch.Tensor, hidden: torch.Tensor, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    return _gru(aten.linear(x, w_ih, b_ih), aten.linear(hidden, w_hh, b_hh), [hidden])[0]


def _layer(
    cell: Cell, x: wf.Tensor, first: list[wf.Tensor], weights: list[wf.Tensor], has_biases: bool, reverse: bool
) -> tuple[list[wf.Tensor], wf.Tensor]:
    w_ih, w_hh = weights[:2]
    b_ih, b_hh = weights[2:4] if has_biases else (None, None)
    projects = len(weights) % 2 == 1

    def step(state: list[wf.Tensor], from_x: wf.Tensor) -> tuple[list[wf.Tensor], wf.Tensor]:
        hidden, *others = cell(from_x, F.linear(state[0], w_hh, b_hh), state)
        hidden = F.linear(hidden, weights[-1]) if projects else hidden
        return [hidden, *others], hidden

    return wf.scan(step, first, F.linear(x, w_ih, b_ih), reverse=reverse)


def _layers(
    cell: Cell,
    x: wf.Tensor,
    state: wf.Tensor | list[wf.Tensor],
    weights: list[wf.Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[wf.Tensor]:
    firsts = [widened(each) for each in (state if isinstance(state, list) else [state])]
    directions = 2 if bidirectional else 1
    count = len(weights) // (depth * directions)
    x = widened(wf.transpose(x, 0, 1) if batch_first else x)
    lasts = []
    for level in range(depth):
        x = F.dropout(x, dropout) if level and training and dropout else x
        results = []
        for index in range(level * directions, (level + 1) * directions):
            own = [widened(each) for each in weights[index * count : (index + 1) * count]]
            last, result = _layer(cell, x, [each[index] for each in firsts], own, has_biases, index % directions == 1)
            lasts.append(last)
            results.append(result)
        x = wf.cat(results, 2)
    return [wf.transpose(x, 0, 1) if batch_first else x, *(wf.stack(parts) for parts in zip(*lasts, strict=True))]


def by_first_step(layers: Callable[..., Any], x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """Fake results of `layers`. PyTorch's own would take a time that grows with the length, and hold for no other."""
    time = int(args[-1])  # Which is `batch_first`.
    first, *state = layers(x.narrow(time, 0, 1), *args)
    whole = first.transpose(0, time).expand(x.shape[time], -1, -1).clone(memory_format=torch.contiguous_format)
    return whole.transpose(0, time), *state


def _serves(random: bool, x: torch.Tensor, *args: Any) -> bool:
    *_, depth, dropout, training, _, _ = args
    return not is_under_autocast(x) and random == bool(training and dropout and depth > 1)


for _op, _cell in CELLS.items():
    for _random in (False, True):
        _when, _fake = functools.partial(_serves, _random), functools.partial(by_first_step, _op)
        lowers(_op, when=_when, fake=_fake, random=_random)(functools.partial(_layers, _cell))
