"""Recurrent layers, packed sequences and transformers."""

import pytest
import torch
import warmfuse as wf
from moduleinfo import assert_module_matches, to_torch, to_warmfuse
from warmfuse import nn
from warmfuse.nn.utils import rnn

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:Support for mismatched")


def both(expression):
    torch.manual_seed(0)
    return [eval(expression, vars(library.nn)).double() for library in (wf, torch)]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("lengths", [[4, 4, 1], [2, 5, 3]])
@pytest.mark.parametrize(
    ("layer", "states"),
    [
        ("LSTM(3, 4, 2, bidirectional=True, proj_size=2)", [(4, 3, 2), (4, 3, 4)]),
        ("GRU(3, 4, bidirectional=True, batch_first=True, bias=False)", [(2, 3, 4)]),
        ("RNN(3, 4, 2, 'relu')", [(2, 3, 4)]),
    ],
)
def test_packed_sequences_match_pytorch(layer, states, lengths):
    ours, theirs = both(layer)
    packed = torch.nn.utils.rnn.pack_sequence([normal(n, 3) for n in lengths], enforce_sorted=lengths[0] == 4)
    state = tuple(normal(*shape) for shape in states)
    assert_module_matches(ours, theirs, packed, state if len(state) == 2 else state[0])


@pytest.mark.parametrize(
    "expression",
    [
        "pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)",
        "pack_padded_sequence(x, lengths, batch_first=True)",
        "pad_packed_sequence(pack_padded_sequence(x, [2, 4, 1], False, False), True, -1.0, 6)",
        "pad_sequence([x[0], x[1, :1], x[2, :0]], padding_value=7)",
        "pad_sequence([x[0, :2], x[1]], True, padding_side='left')",
        "unpack_sequence(pack_sequence([x[0, :2], x[1]], False))",
        "PackedSequence(x[0], lengths[3:] * 3, lengths[1:] - 1)",
    ],
)
def test_packing_and_padding_match_pytorch(expression):
    given = dict(x=torch.randn(4, 3, 2), lengths=torch.tensor([3, 3, 2, 1]))
    expected = eval(expression, vars(torch.nn.utils.rnn) | given)
    torch.testing.assert_close(to_torch(eval(expression, vars(rnn) | to_warmfuse(given))), to_torch(expected))


@pytest.mark.parametrize("capture", ["always", "once"])
def test_a_long_sequence_is_one_scan_and_trains_as_in_eager_mode(capture):
    layer, x = nn.LSTM(3, 4), wf.randn(300, 2, 3)

    def gradient():
        return wf.autograd.grad(layer(x)[0].sum(), [layer.weight_hh_l0])[0]

    compiled = wf.jit(gradient, capture=capture)
    assert wf.allclose(compiled(), gradient(), rtol=1e-4, atol=1e-4)
    assert compiled.stats().launches < 30
    compiled()
    assert compiled.stats().replays == (capture == "once")


def test_dropout_falls_between_layers_in_training():
    layer, x = nn.GRU(3, 4, 2, dropout=0.5), wf.randn(5, 2, 3)
    (dropped, last), (whole, expected) = layer(x), layer.eval()(x)
    assert dropped.all() and not dropped.equal(whole) and whole.equal(layer(x)[0])
    assert wf.allclose(last[0], expected[0])


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_runs_under_autocast(kind):
    layer, x = kind(3, 4), wf.randn(5, 2, 3)
    with wf.autocast():
        found = layer(x.bfloat16())[0]
    assert wf.allclose(found.float(), layer(x)[0], atol=0.03)


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_with_every_option_and_both_masks_matches_pytorch(need_weights):
    ours, theirs = both("MultiheadAttention(6, 2, add_bias_kv=True, add_zero_attn=True, kdim=4, vdim=5)")
    torch.nn.init.normal_(theirs.in_proj_bias)
    masks = dict(attn_mask=normal(4, 3, 5), key_padding_mask=torch.rand(2, 5) < 0.4)
    inputs = normal(3, 2, 6), normal(5, 2, 4), normal(5, 2, 5)
    assert_module_matches(ours, theirs, *inputs, **masks, need_weights=need_weights, average_attn_weights=False)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_with_masks_matches_pytorch(norm_first):
    ours, theirs = both(f"Transformer(4, 2, 1, 2, 8, 0.0, 'gelu', batch_first=True, norm_first={norm_first})")
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    causal = torch.nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)
    assert to_torch(nn.Transformer.generate_square_subsequent_mask(3))[0].equal(causal.float())
    padding = torch.tensor([[0, 0, 0, 1, 1], [0] * 5]).bool()
    masks = dict(tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=padding, memory_key_padding_mask=padding)
    assert_module_matches(ours, theirs, normal(2, 5, 4), normal(2, 3, 4), **masks)


@pytest.mark.parametrize(
    "call",
    [
        "layer(x)",
        "layer(x, causal, is_causal=True)",
        "layer(x, src_key_padding_mask=padding)",
        "layer.self_attn(x, x, x)[0]",
        "layer.self_attn(x, x, x, padding)[0]",
    ],
)
@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_is_fused_and_never_holds_its_scores(call, batch_first):
    length, layer = 512, nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first)
    x = wf.randn(2, length, 16) if batch_first else wf.randn(length, 2, 16)
    causal, padding = nn.Transformer.generate_square_subsequent_mask(length), wf.rand(2, length) < 0.2
    step = wf.jit(lambda: eval(call, dict(layer=layer, x=x, causal=causal, padding=padding)).sum().backward())
    step()
    assert 0 < step.stats().workspace_bytes < 2 * 2 * length * length * 4


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("nn.LSTM(3, 0)", wf.Error, "hidden_size 0"),
        ("nn.LSTM(3, 4, 0)", wf.Error, "num_layers 0"),
        ("nn.GRU(3, 4, proj_size=2)", wf.Error, "GRU: proj_size 2"),
        ("nn.RNN(3, 4, nonlinearity='gelu')", ValueError, "nonlinearity"),
        ("nn.GRU(4, 4)(x)", wf.Error, "must have 4 features"),
        ("nn.GRU(3, 4)(x[:0])", wf.Error, "at least one step"),
        ("nn.GRU(3, 4)(x, wf.zeros(1, 1, 4))", wf.Error, r"hidden state is \[1, 1, 4\], and must be \[1, 2, 4\]"),
        ("nn.LSTM(3, 4)(x, wf.zeros(2, 1, 2, 4))", TypeError, "pair"),
        ("nn.LSTMCell(3, 4)(x)", wf.Error, "a cell's input"),
        ("rnn.pack_padded_sequence(x, [1, 2])", wf.Error, "must not rise"),
        ("rnn.pack_padded_sequence(x, [6, 2])", wf.Error, "do not fit"),
        ("rnn.pack_padded_sequence(x, [2, 0])", wf.Error, "must be positive"),
        ("rnn.pad_packed_sequence(rnn.PackedSequence(x, wf.tensor([3, 1])))", wf.Error, "add up"),
        ("rnn.pad_packed_sequence(rnn.pack_sequence([x]), total_length=2)", wf.Error, "total_length 2"),
        ("nn.MultiheadAttention(3, 2)", wf.Error, "among 2 heads"),
        ("nn.MultiheadAttention(3, 1)(x, x[:, :1], x[:, :1])", wf.Error, "one batch"),
        ("nn.MultiheadAttention(3, 1)(x, x, x, wf.ones(5, 2))", wf.Error, r"key_padding_mask is \[5, 2\]"),
        ("nn.MultiheadAttention(3, 1)(x, x, x, wf.ones(2, 5).long())", wf.Error, "bool or floating"),
        ("nn.MultiheadAttention(3, 1)(x, x, x, is_causal=True)", wf.Error, "needs one"),
    ],
)
def test_bad_input_is_an_error(statement, error, message):
    with pytest.raises(error, match=message):
        exec(statement, {"x": wf.ones(5, 2, 3), "nn": nn, "rnn": rnn, "wf": wf})
