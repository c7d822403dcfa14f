"""PyTorch's recurrent layers."""

import pytest
import torch
import warmfuse as wf
from comparison import assert_same_structure, gradients
from torch import nn


def assert_layer_matches_eager(layer, compiled, *args):
    found, expected = compiled(*args), layer(*args)
    leaves = [args, list(layer.parameters())]
    torch.testing.assert_close(found, expected)
    assert_same_structure(found, expected, args, args)
    torch.testing.assert_close(gradients(found, leaves), gradients(expected, leaves), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(4, 6, proj_size=3, bias=False),
        lambda: nn.GRU(4, 6, num_layers=2, bidirectional=True, dropout=0.5).eval(),
        lambda: nn.RNN(4, 6, batch_first=True),
        lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False),
    ],
)
def test_a_layer_matches_eager(make):
    layer, before = make(), wf.stats().launches
    compiled = torch.compile(layer, backend="warmfuse_strict", fullgraph=True)
    assert_layer_matches_eager(layer, compiled, torch.randn(5, 3, 4, requires_grad=True))
    assert wf.stats().launches > before


def test_a_state_is_passed_on_and_no_length_after_the_second_compiles_again():
    layer = nn.GRU(4, 6)
    compiled = torch.compile(layer, backend="warmfuse_strict", fullgraph=True)
    for index, length in enumerate((5, 7, 300)):
        before = wf.stats().launches
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_layer_matches_eager(layer, compiled, torch.randn(length, 4), torch.randn(1, 6, requires_grad=True))
        assert 0 < wf.stats().launches - before < 30


def test_dropout_falls_between_layers_and_follows_the_seed():
    layer, x = nn.LSTM(4, 6, num_layers=2, dropout=0.5), torch.randn(5, 3, 4)
    compiled = torch.compile(layer, backend="warmfuse_strict", fullgraph=True)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(compiled(x))
    assert torch.equal(runs[0][0], runs[1][0]) and not torch.equal(runs[0][0], runs[2][0])
    assert runs[0][0].all()
    torch.testing.assert_close(runs[0][1][0][0], layer(x)[1][0][0])  # The first layer's last state.


def test_a_layer_that_is_left_to_pytorch_is_logged(logged):
    layer, x = nn.GRU(4, 6), torch.randn(5, 3, 4)
    compiled = torch.compile(lambda x: layer(x)[0], backend="warmfuse")
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(x), layer(x)[0])
    assert logged() == ["warmfuse: GRU under autocast runs in PyTorch"]
    torch._dynamo.reset()
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    torch.testing.assert_close(compiled(packed), layer(packed)[0])
    assert logged()[1:] == ["warmfuse: GRU on a PackedSequence runs in PyTorch"]


def test_an_argument_may_hold_itself():
    layer, x, tree = nn.LSTM(4, 6), torch.randn(3, 2, 4), {"children": []}
    tree["children"].append({"parent": tree})
    compiled = torch.compile(lambda x, tree: layer(x)[0] * len(tree), backend="warmfuse_strict")
    torch.testing.assert_close(compiled(x, tree), layer(x)[0])


def test_other_back_ends_still_leave_recurrent_layers_alone():
    layer = nn.GRU(4, 6)
    torch.compile(layer, backend="warmfuse")(torch.randn(2, 4))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(torch.randn(2, 4))
