"""Recurrent cells, and whole layers of them as scans, by the arithmetic of warmfuse's own layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import warmfuse as wf
from warmfuse._core import layers
from warmfuse.torch_backend.lowering.table import aten, is_under_autocast, lowers, widened

MODES = {
    aten.lstm.input: "LSTM",
    aten.gru.input: "GRU",
    aten.rnn_tanh.input: "RNN_TANH",
    aten.rnn_relu.input: "RNN_RELU",
}


def _step(mode: str, x: wf.Tensor, state: wf.Tensor | list[wf.Tensor], *weights: wf.Tensor | None) -> Any:
    states = [widened(each) for each in (state if isinstance(state, list) else [state])]
    wide: list[Any] = [None if each is None else widened(each) for each in weights]
    following = layers.step_cell(mode, widened(x), states, *wide)
    return following if mode == "LSTM" else following[0]


def _layers(
    mode: str,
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
    options = has_biases, depth, dropout if training else 0, bidirectional, batch_first
    outputs, lasts = layers.recur(mode, widened(x), firsts, [widened(each) for each in weights], *options)
    return [outputs, *lasts]


def by_first_step(op: Callable[..., Any], x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """Fake results of `op`. PyTorch's own would take a time that grows with the length, and hold for no other."""
    time = int(args[-1])  # Which is `batch_first`.
    first, *state = op(x.narrow(time, 0, 1), *args)
    whole = first.transpose(0, time).expand(x.shape[time], -1, -1).clone(memory_format=torch.contiguous_format)
    return whole.transpose(0, time), *state


def _serves(random: bool, x: torch.Tensor, *args: Any) -> bool:
    *_, depth, dropout, training, _, _ = args
    return not is_under_autocast(x) and random == bool(training and dropout and depth > 1)


# PyTorch's cells work in place on the parts of one tensor, which would each be joined to it again.
for _cell, _mode in ((aten.lstm_cell, "LSTM"), (aten.gru_cell, "GRU")):
    lowers(_cell, when=lambda x, *_: not is_under_autocast(x))(functools.partial(_step, _mode))

for _op, _mode in MODES.items():
    for _random in (False, True):
        _when, _fake = functools.partial(_serves, _random), functools.partial(by_first_step, _op)
        lowers(_op, when=_when, fake=_fake, random=_random)(functools.partial(_layers, _mode))
