"""Hooks, containers, initialisers, and the layers that PyTorch's samples do not cover."""

import copy

import pytest
import torch
import warmfuse as wf
from moduleinfo import assert_module_matches, to_torch
from warmfuse import nn
from warmfuse.nn import functional as F


def test_hooks_are_called_as_in_pytorch():
    def calls(library):
        seen, layer, x = [], library.nn.Identity(), library.ones(1)
        first = layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
        layer.register_forward_pre_hook(
            lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True, prepend=True
        )
        layer.register_forward_hook(lambda module, args, output: seen.append((module is layer, args[0].item())))
        with layer.register_forward_hook(lambda module, args, kwargs, output: output * 10, with_kwargs=True):
            seen += [layer(x).item(), copy.deepcopy(layer)(x).item(), layer.forward(x).item()]
        first.remove()
        first.remove()
        seen.append(layer(x).item())
        layer.register_forward_hook(lambda module, args, output: seen.append(output), always_call=True)
        with pytest.raises(TypeError):
            layer(x, unknown=1)
        return seen

    assert calls(wf) == calls(torch)


def test_a_capture_notices_hooks_come_and_go():
    layer, x = nn.Sequential(nn.Identity()), wf.ones(1)
    call = wf.jit(lambda x: layer(x) + 0, capture="once")
    assert call(x).item() == call(x).item() == 1
    with layer[0].register_forward_hook(lambda module, args, output: output * 2):
        assert call(x).item() == call(x).item() == 2
    assert call(x).item() == 1


@pytest.mark.parametrize(
    "statement",
    [
        "m = ModuleList([Linear(1, 1), ReLU()]); m.insert(1, PReLU()); m += [Linear(1, 2)]; del m[0]",
        "m = Sequential(Linear(1, 1), PReLU()) + Sequential(Linear(1, 2)); m.pop(1)",
        "m = ModuleDict([('b', PReLU())]); m.update({'a': Linear(1, 1), 'c': PReLU()}); m.pop('c')",
        "m = ParameterList([Parameter(ones(1)), ones(2)]); m.append(ones(3)); m[0] = ones(4); m.extend(m[-1:])",
        "m = ParameterDict({'b': ones(1), 'a': ones(2)}); m['c'] = ones(3); m.pop('b'); assert 'a' in m",
        "m = Sequential(Sequential(PReLU())); m.p = m.get_parameter('0.0.weight')",
        "m = Sequential(Sequential(PReLU())); m.s = m.get_submodule('0')._modules['0']",
        "m = Sequential(Embedding.from_pretrained(ones(3, 2), padding_idx=0))",
        "m = Sequential(EmbeddingBag.from_pretrained(ones(1, 2), False))",
    ],
)
def test_containers_have_pytorchs_parameters(statement):
    def listing(library):
        names = vars(library.nn) | {"ones": library.ones}
        exec(statement, names)
        module = names["m"]
        parameters = [(name, tuple(p.shape), p.requires_grad) for name, p in module.named_parameters()]
        return len(module), list(module.state_dict()), parameters

    assert listing(wf) == listing(torch)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_bags_match_pytorch_with_padding_and_empty_bags(mode, last):
    ours, theirs = (m.nn.EmbeddingBag(6, 3, mode=mode, padding_idx=-1, include_last_offset=last) for m in (wf, torch))
    torch.nn.init.normal_(theirs.weight)
    indices, offsets = torch.tensor([1, 5, 1, 4, 5, 0, 2]), torch.tensor([0, 0, 4, 5, 7, 7])
    weights = torch.randn(7, requires_grad=True) if mode == "sum" else None
    assert_module_matches(ours, theirs, indices, offsets, weights)
    assert_module_matches(ours, theirs, indices[:6].view(2, 3))


def test_a_sparse_bag_updates_only_its_rows():
    table = nn.EmbeddingBag(4, 2, sparse=True)
    before = table.weight.detach().clone()
    table(wf.tensor([[1, 3]])).sum().backward()
    wf.optim.Adagrad(table.parameters(), weight_decay=0.5).step()
    assert (table.weight != before).any(1).tolist() == [False, True, False, True]


def test_binary_cross_entropy_is_finite_and_steep_at_0_and_1():
    given = torch.tensor([0.0, 1.0, 0.0, 1.0, 1e-20, 0.3], requires_grad=True), torch.tensor([0, 1, 1, 0, 1, 0.5])
    assert_module_matches(nn.BCELoss(reduction="none"), torch.nn.BCELoss(reduction="none"), *given)


def test_ctc_gives_nothing_for_a_target_that_cannot_fit():
    given = torch.randn(3, 2, 4).log_softmax(2).requires_grad_(), torch.tensor([1, 1, 2, 3]), [3, 2], [3, 1]
    assert_module_matches(nn.CTCLoss(zero_infinity=True), torch.nn.CTCLoss(zero_infinity=True), *given)
    assert nn.CTCLoss()(wf.zeros(1, 1, 2), wf.tensor([[1, 1]]), [1], [2]).item() == float("inf")


@pytest.mark.parametrize(
    ("name", "shape", "drawn"),
    [
        ("Dropout1d", (900, 3), 1),
        ("Dropout2d", (30, 30, 2, 2), 2),
        ("Dropout3d", (900, 2, 1, 2), 1),
        ("FeatureAlphaDropout", (30, 30, 2), 2),
    ],
)
def test_whole_channels_are_dropped(name, shape, drawn):
    wf.manual_seed(0)
    layer, x = getattr(nn, name)(0.25), wf.ones(shape)
    found = to_torch(layer(x))[0].flatten(drawn)
    values = getattr(torch.nn, name)(0.25)(torch.ones(shape)).unique()
    assert found.amin(-1).equal(found.amax(-1))
    torch.testing.assert_close(found.unique(), values)
    assert (found == found.min()).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert layer.eval()(x).equal(x)


def test_alpha_dropout_keeps_the_mean_and_the_variance_and_rrelu_its_range():
    wf.manual_seed(0)
    dropped = nn.AlphaDropout(0.3)(wf.randn(50_000))
    assert (dropped.mean().item(), dropped.std().item()) == pytest.approx((0, 1), abs=0.02)
    slopes = -nn.RReLU(0.1, 0.3)(-wf.ones(5000))
    assert (slopes.min().item(), slopes.max().item()) == pytest.approx((0.1, 0.3), abs=0.001)


@pytest.mark.parametrize("shape", [(7, 3), (3, 2, 4), (5, 5)])
def test_orthogonal_rows_or_columns(shape):
    matrix = nn.init.orthogonal_(wf.zeros(shape), gain=2).flatten(1)
    gram = matrix @ matrix.t() if len(matrix) < matrix.shape[1] else matrix.t() @ matrix
    assert wf.allclose(gram, 4 * wf.eye(len(gram)), atol=1e-5)


def test_orthogonal_favours_no_sign():
    wf.manual_seed(0)
    draws = wf.stack([nn.init.orthogonal_(wf.zeros(2, 2)) for _ in range(400)])
    assert draws.mean(0).abs().max().item() < 0.15


@pytest.mark.parametrize("bounds", [(-1.0, 4.0), (1.5, 1.75), (8.0, 9.0), (-30.0, -4.0)])
def test_a_truncated_normal_has_pytorchs_distribution(bounds):
    wf.manual_seed(0)
    torch.manual_seed(0)
    ours, theirs = (m.nn.init.trunc_normal_(m.zeros(20_000), 1.0, 2.0, *bounds) for m in (wf, torch))
    assert bounds[0] <= ours.min().item() and ours.max().item() <= bounds[1]
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.05)
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.05 * theirs.std().item())


def test_the_fixed_initialisers_and_the_gains_are_pytorchs():
    for call in ("eye_(ones(2, 3))", "dirac_(ones(6, 2, 3, 2), 2)", "(sparse_(ones(9, 4), 0.3) == 0).sum(0)"):
        ours, theirs = (eval(call, vars(m.nn.init) | {"ones": m.ones}).tolist() for m in (wf, torch))
        assert ours == theirs, call
    for name in ("linear", "conv2d", "tanh", "relu", "leaky_relu", "selu"):
        assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))
    weight = nn.init.kaiming_normal_(wf.zeros(400, 10, 4), mode="fan_out", nonlinearity="tanh")
    assert weight.std().item() == pytest.approx(5 / 3 / 40, rel=0.04)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("F.binary_cross_entropy(x * 2, x).item()", r"must lie in \[0, 1\]"),
        ("F.gaussian_nll_loss(x, x, -x).item()", "variance is negative"),
        ("F.glu(x)", "cannot halve"),
        ("F.prelu(x, wf.ones(2))", "one for each channel"),
        ("F.multi_margin_loss(x, wf.tensor([0, 3])).item()", "3"),
        ("F.embedding_bag(wf.tensor([0, 1]), x, wf.tensor([1])).tolist()", "must start at 0"),
        ("F.embedding_bag(wf.tensor([0, 1]), x, wf.tensor([0, 2, 1])).tolist()", "and rise"),
        ("F.ctc_loss(x, wf.tensor([[1]]), [3], [1]).item()", "longer than its tensor"),
        ("nn.init.trunc_normal_(x, a=1, b=0)", "cannot draw"),
        ("nn.init.calculate_gain('gelu')", "no gain"),
    ],
)
def test_bad_input_is_an_error(statement, message):
    with pytest.raises(wf.Error, match=message):
        exec(statement, {"x": wf.ones(2, 3), "F": F, "nn": nn, "wf": wf})
