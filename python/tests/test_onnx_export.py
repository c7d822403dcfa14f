"""Exported functions give the same in ONNX Runtime, and when they are loaded again."""

import collections
import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
import warmfuse as wf
from warmfuse import nn
from warmfuse.nn import functional as F


def expect_exported(path, function, draw):
    """The file is made from one draw of the arguments, and checked on another."""
    wf.onnx.export(function, draw(), path)
    onnx.checker.check_model(path, full_check=True)
    arguments = draw()
    with wf.no_grad():
        wanted = wf._trees.tensors_of(wf.jit(function)(*arguments))
        loaded = wf._trees.tensors_of(wf.onnx.load(path)(*arguments))
    found = onnxruntime.InferenceSession(path).run(None, {f"input_{i}": x.numpy() for i, x in enumerate(arguments)})
    for by_runtime, by_us, native in zip(found, loaded, wanted, strict=True):
        np.testing.assert_allclose(by_runtime, native.numpy(), rtol=1e-4, atol=1e-5, strict=True)
        np.testing.assert_allclose(by_us.numpy(), native.numpy(), rtol=1e-4, atol=1e-5, strict=True)


def test_a_transformer(tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            self.words = nn.Embedding(11, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

        def forward(self, ids):
            return self.layer(self.words(ids), src_key_padding_mask=ids == 0)

    model = Encoder().eval()
    expect_exported(tmp_path / "m.onnx", model, lambda: (wf.randint(11, (2, 5)),))
    assert wf.onnx.load(tmp_path / "m.onnx").state_dict().keys() == model.state_dict().keys()


def test_a_convolutional_network(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1),
        nn.AvgPool2d(2),
    )
    model[1].running_mean.normal_()
    expect_exported(tmp_path / "m.onnx", model.eval(), lambda: (wf.randn(2, 2, 10, 9),))
    assert len(list(wf.onnx.load(tmp_path / "m.onnx").parameters())) == 6


def test_scans_stay_loops(tmp_path):
    lstm, block = nn.LSTM(3, 4, bidirectional=True), wf.subprogram(nn.Linear(8, 8))
    expect_exported(tmp_path / "m.onnx", lambda x: (block(lstm(x)[0]), lstm(x)[1]), lambda: (wf.randn(5, 2, 3),))
    assert "Scan" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


def test_the_primitives_that_onnx_lacks(tmp_path):
    def function(x, n):
        written = x.clone()
        written[:, 1::2] = 3
        small = wf.expm1(x * 1e-9) * 1e9, wf.log1p(x * 1e-9) * 1e9, F.softplus(x * 50)
        whole = n // -3, n % -3, n & 5, wf.where(x > 0, n > 0, n < -2), (x > 0) < (n > 0), -n.to(wf.uint8)
        moved = x.flip(1), x.cumsum(1), x.sort(1, descending=True), x.scatter_add(1, n % 4, x), written, x.tril()
        return small, whole, moved, x % -0.7, x.argmax(1), x + wf.tensor([1.0, 2.0, 3.0, 4.0]), x, wf.ones(2)

    expect_exported(tmp_path / "m.onnx", function, lambda: (wf.randn(3, 4), wf.randint(-9, 9, (3, 4))))


def test_names_and_arguments_that_nothing_reads(tmp_path):
    x = wf.from_numpy(np.ones((2, 3), np.float32))
    names = dict(input_names=["v_3"], output_names=["sum"])
    wf.onnx.export(lambda a, unused, times: a[1] * times, (x, x), tmp_path / "m.onnx", kwargs=dict(times=2), **names)
    model = wf.onnx.load(tmp_path / "m.onnx")
    assert (model.input_names, model.output_names) == (("v_3", "input_1"), ("sum",))
    assert model(wf.arange(6.0).view(2, 3), x).tolist() == [6, 8, 10]


def test_a_model_can_tell_that_it_is_exported(tmp_path):
    seen = []
    wf.onnx.export(lambda x: seen.append(wf.onnx.is_in_onnx_export()) or -x, wf.ones(2), tmp_path / "m.onnx")
    assert (seen, wf.onnx.is_in_onnx_export()) == ([True], False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.Dropout(), "draws random numbers.*call eval"),
        (nn.BatchNorm1d(2), "changes '.*call eval"),
        (lambda x: x * x.sum().item(), "cannot trace this function"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(tmp_path, function, message):
    with pytest.raises(wf.Error, match=message):
        wf.onnx.export(function, wf.randn(3, 2), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_an_input_is_not_taken_for_a_constant(tmp_path):
    batch, x = dataclasses.make_dataclass("Batch", ["x"], slots=True), wf.ones(2)
    for holder in (batch([x]), collections.UserDict(x=x)):
        with pytest.raises(wf.Error, match=f"in a {type(holder).__name__} would become constants"):
            wf.onnx.export(lambda _, y: y + 1, (holder, x), tmp_path / "m.onnx")
    wf.onnx.export(lambda layer, b, y: layer(y) * b.x, (nn.Linear(2, 2), batch(3), x), tmp_path / "m.onnx")
    assert wf.onnx.load(tmp_path / "m.onnx").input_names == ("input_0",)
