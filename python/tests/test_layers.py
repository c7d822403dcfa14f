"""Each layer is the same in Python as in C++, and has PyTorch's signature and arithmetic."""

import collections
import inspect
import re
import subprocess
from pathlib import Path

import pytest
import torch
import warmfuse as wf
from torch.utils._pytree import tree_leaves
from warmfuse import nn
from warmfuse.nn import _activations, _layers, _losses, _recurrent, _transformer

ROOT = Path(__file__).resolve().parents[2]
HEADERS = {
    "activations": _activations,
    "layers": _layers,
    "losses": _losses,
    "recurrent": _recurrent,
    "transformer": _transformer,
}
NAMES = [name for module in HEADERS.values() for name in module.__all__ if not name.endswith("Base")]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """What the C++ layers gave, by the name of the layer and then by the expression that makes it."""
    path = tmp_path_factory.mktemp("layers") / "samples.safetensors"
    subprocess.run([ROOT / "build/bin/layer_samples", path], check=True)
    found = collections.defaultdict(lambda: collections.defaultdict(dict))
    for key, tensor in wf.load_safetensors(path)[0].items():
        expression, part = key.split("|")
        found[expression.partition("(")[0]][expression][part] = tensor
    return dict(found)


def make(library, expression):
    library.manual_seed(0)
    return eval(expression, vars(library.nn) | {"arange": library.arange})


def inputs_of(sample):
    return [sample[part] for part in sorted(sample) if part.startswith("input.")]


def test_both_languages_have_the_same_layers(samples):
    text = "".join((ROOT / f"include/warmfuse/nn/{header}.h").read_text() for header in HEADERS)
    in_cpp = re.findall(r"(?m)^class (\w+)\s+: public (?!detail::LayerDefinition)", text)
    assert sorted(in_cpp) == sorted(NAMES) == sorted(samples)


@pytest.mark.parametrize("name", NAMES)
def test_one_seed_gives_the_parameters_and_the_outputs_of_cpp(name, samples):
    for expression, sample in samples[name].items():
        layer = make(wf, expression)
        ours = {f"state.{key}": value for key, value in layer.state_dict().items()}
        ours |= {f"output.{i}": each for i, each in enumerate(tree_leaves(layer(*inputs_of(sample))))}
        expected = {part: tensor for part, tensor in sample.items() if not part.startswith("input.")}
        assert {part: (t.dtype, t.tolist()) for part, t in ours.items()} == {
            part: (t.dtype, t.tolist()) for part, t in expected.items()
        }, expression


@pytest.mark.parametrize("name", NAMES)
def test_attributes_and_outputs_are_pytorchs(name, samples):
    for expression, sample in samples[name].items():
        ours, theirs = make(wf, expression).eval(), make(torch, expression).eval()
        options = {
            k: v for k, v in vars(ours).items() if k[0] != "_" and not isinstance(v, wf.Tensor) and not callable(v)
        }
        assert options == {key: getattr(theirs, key) for key in options}, expression
        for listing in ("named_parameters", "named_buffers"):
            assert list(dict(getattr(ours, listing)())) == list(dict(getattr(theirs, listing)())), expression
        for parameter in ours.parameters():
            nn.init.normal_(parameter)
        theirs.load_state_dict({key: torch.from_dlpack(value) for key, value in ours.state_dict().items()})
        inputs = inputs_of(sample)
        results = [torch.from_dlpack(each.detach()) for each in tree_leaves(ours(*inputs))]
        torch.testing.assert_close(results, tree_leaves(theirs(*map(torch.from_dlpack, inputs))))


@pytest.mark.parametrize("name", [*sorted({*NAMES} - {"RNN", "GRU", "LSTM"}), "RNNBase"])  # Those pass theirs on.
def test_arguments_have_pytorchs_names_places_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(m.nn, name).__init__).parameters for m in (wf, torch))
    defaults = [
        {key: getattr(each[key].default, "__name__", each[key].default) for key in ours} for each in (ours, theirs)
    ]
    assert defaults[0] == defaults[1]
    positional = [key for key, p in ours.items() if p.kind is not p.KEYWORD_ONLY]
    assert positional == list(theirs)[: len(positional)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("layer", ["Linear(50, 4000", "Embedding(100, 2000, 7", "LayerNorm(9", "RMSNorm(9"])
def test_parameters_start_as_in_pytorch_and_can_be_reset(layer, dtype):
    ours, theirs = (eval(f"m.nn.{layer}, dtype=m.{dtype})") for m in (wf, torch))
    torch.manual_seed(0)
    theirs.reset_parameters()
    first = ours.state_dict()
    for key, expected in theirs.state_dict().items():
        values = torch.from_dlpack(first[key])
        assert values.dtype == expected.dtype
        spread = expected.double().std().item()
        assert values.double().std().item() == pytest.approx(spread, rel=0.04)
        assert values.double().mean().item() == pytest.approx(expected.double().mean().item(), abs=0.08 * spread)
        assert values.abs().max().item() == pytest.approx(expected.abs().max().item(), rel=0.2)
        assert (values == 0).all(-1).equal((expected == 0).all(-1))
    for parameter in ours.parameters():
        nn.init.constant_(parameter, 5)
    wf.manual_seed(0)
    ours.reset_parameters()
    assert all(value.equal(first[key]) for key, value in ours.state_dict().items())


@pytest.mark.parametrize(
    "layer",
    [
        "LSTM(40, 400, proj_size=50)",
        "GRUCell(10, 900)",
        "Bilinear(4, 3, 3000)",
        "PReLU(3)",
        "MultiheadAttention(900, 1, add_bias_kv=True)",
        "MultiheadAttention(64, 1, kdim=200)",
        "Transformer(900, 1, 1, 1, 900)",
    ],
)
def test_each_parameter_of_a_larger_layer_starts_as_in_pytorch(layer):
    ours, theirs = make(wf, layer).state_dict(), make(torch, layer).state_dict()
    for key, expected in theirs.items():
        assert ours[key].abs().mean().item() == pytest.approx(expected.abs().mean().item(), rel=0.12), key


def test_a_subclass_may_choose_the_first_values():
    class Zeros(nn.Linear):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)

    assert not Zeros(2, 2).weight.any()


@pytest.mark.parametrize("wrap", [lambda layer: layer, wf.jit, wf.jit(capture="once")])
def test_each_call_sees_the_attributes_as_they_are(wrap):
    layer, x = nn.LayerNorm(2, eps=0), wf.tensor([-1.0, 1.0])
    call = wrap(layer)
    assert call(x).tolist() == call(x).tolist() == [-1, 1]
    layer.eps = 3
    assert call(x).tolist() == [-0.5, 0.5]
    layer.weight, layer.bias = nn.Parameter(wf.tensor([2.0, 4.0])), None
    assert call(x).tolist() == [-1, 2]


@pytest.mark.parametrize("name", ["ReLU", "SiLU", "Dropout"])
def test_inplace_overwrites_the_input(name):
    x = wf.randn(20)
    wf.manual_seed(1)
    expected = getattr(nn, name)()(x)
    assert not x.equal(expected)
    wf.manual_seed(1)
    assert getattr(nn, name)(inplace=True)(x).equal(expected)
    assert x.equal(expected)


def test_a_dropout_that_drops_nothing_writes_nothing():
    leaf = wf.ones(2, requires_grad=True)
    assert nn.Dropout(inplace=True).eval()(leaf).tolist() == nn.Dropout(0, inplace=True)(leaf).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("nn.Linear(2.5, 2)", TypeError, "Linear: an argument cannot be of the type float"),
        ("nn.Linear(-1, 2)", wf.Error, r"Linear: .*\[2, -1\]"),
        ("nn.Linear(2, 2, dtype=wf.int64)", wf.Error, "Linear: needs a floating-point dtype"),
        ("nn.Embedding(3, 2, 3)", wf.Error, "padding_idx 3 is out of range for 3 rows"),
        ("nn.Dropout(2)", ValueError, "Dropout: the probability 2"),
        ("nn.GELU('fast')", wf.Error, 'GELU: approximate is "fast", and must be "none" or "tanh"'),
        ("nn.MSELoss(reduction=None)", TypeError, "MSELoss: an argument cannot be of the type NoneType"),
        ("nn.CrossEntropyLoss([1, 2])", TypeError, "of the type list"),
        ("norm.eps = '1'; norm(wf.ones(2))", TypeError, "LayerNorm: eps cannot be of the type str"),
        ("del norm.weight; norm(wf.ones(2))", AttributeError, "weight"),
    ],
)
def test_a_bad_option_is_an_error(statement, error, message):
    with pytest.raises(error, match=message):
        exec(statement, {"norm": nn.LayerNorm(2), "nn": nn, "wf": wf})
