"""Operators with the attributes, dtypes and values that ONNX's own tests leave out."""

import numpy as np
import pytest
import torch
import warmfuse as wf
from onnx_graphs import expect_as_runtime, reals, write

TYPES = dict(float16="float16", float32="float", float64="double", int64="int64")


def applying(path, nodes, x, opset=20, outputs="y", **initializers):
    """A graph from `x` to outputs of its dtype."""
    kind = TYPES[x.dtype.name]
    results = ", ".join(f"{kind}[] {name}" for name in outputs.split())
    return write(path, f"g ({kind}[] x) => ({results}) {{ {nodes} }}", opset, **initializers)


@pytest.mark.parametrize(
    ("kind", "gates", "options"), [("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset = 1"), ("GRU", 3, ", clip = 0.5")]
)
def test_recurrent_layers_in_both_directions_with_lengths(tmp_path, kind, gates, options):
    text = f"""g (float[T, N, 3] x, int32[N] lengths) => (float[T, 2, N, 4] y, float[2, N, 4] h) {{
      y, h = {kind}<hidden_size = 4, direction = "bidirectional"{options}>(x, w, r, b, lengths)
    }}"""
    path = write(tmp_path, text, w=reals(2, gates * 4, 3), r=reals(2, gates * 4, 4), b=reals(2, gates * 8))
    expect_as_runtime(path, reals(5, 3, 3), np.int32([5, 2, 3]))


def test_windows_with_uneven_padding(tmp_path):
    text = """g (float[N, 2, H, W] x) => (float[] c, float[] m, int64[] i, float[] a, float[] t, float[] r) {
      c = Conv<auto_pad = "SAME_LOWER", strides = [2, 1], group = 2>(x, w)
      m, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [2, 0, 0, 1], ceil_mode = 1>(x)
      a = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 1, 2], ceil_mode = 1>(x)
      t = ConvTranspose<strides = [2, 2], pads = [0, 1, 1, 0], output_padding = [1, 0]>(x, w)
      r = Resize<mode = "linear">(x, , scales)
    }"""
    path = write(tmp_path, text, w=reals(2, 1, 2, 3), scales=np.float32([1, 1, 1.5, 0.7]))
    expect_as_runtime(path, reals(2, 2, 6, 10))


@pytest.mark.parametrize(
    ("nodes", "x", "initializers"),
    [
        (
            'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)',
            reals(30, 29),
            dict(s=np.float32([1.2, 2.2])),
        ),
        ("y = Resize(x, , s)", reals(2, 3), dict(s=np.float32([0.3, 2]))),
        ("y = Sign(x)", np.float32([np.nan, -2, 0]), {}),
        ("y = Pow(x, n)", np.float16([-1, 1]), dict(n=[2049, 2049])),
        ("y = Pow(x, n)", np.int64([2, 1, -1]), dict(n=-1)),
        ("y = LRN<size = 3>(x)", reals(0, 5, 2, 2), {}),
        ("y = Hardmax(x)", reals(2, 0), {}),
        ("y = BatchNormalization(x, a, b, b, a)", reals(5), dict(a=np.float32([2]), b=np.float32([3]))),
    ],
)
def test_edges(tmp_path, nodes, x, initializers):
    expect_as_runtime(applying(tmp_path, nodes, x, **initializers), x)


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = Mean(x, x)", [[6e4, 6e4], [6e4, 3e4]]),
        ("y = ReduceLogSum(x)", [[np.log(21e4)]]),
        ("y = LpNormalization<p = 1>(x)", [[1 / 2, 1 / 2], [2 / 3, 1 / 3]]),
        ("y = MeanVarianceNormalization<axes = [1]>(x)", [[0, 0], [1, -1]]),
        ("y = Gemm<alpha = 1e-9>(x, x)", [[7.2, 5.4], [5.4, 4.5]]),
    ],
)
def test_float16_does_not_overflow_inside_a_node(tmp_path, nodes, wanted):
    x = np.float16([[6e4, 6e4], [6e4, 3e4]])
    found = wf.onnx.load(applying(tmp_path, nodes, x))(wf.tensor(x)).numpy()
    np.testing.assert_allclose(found, np.float16(wanted), rtol=1e-3, strict=True)


@pytest.mark.parametrize("node", ["LpPool<kernel_shape = [2]>", "MeanVarianceNormalization<axes = [2]>"])
def test_zeros_have_a_finite_gradient(tmp_path, node):
    x = wf.zeros(1, 1, 4).requires_grad_()
    wf.onnx.load(applying(tmp_path, f"y = {node}(x)", reals(1)))(x).sum().backward()
    assert x.grad.tolist() == [[[0, 0, 0, 0]]]


def test_batch_norms_of_early_operator_sets(tmp_path):
    x, node = reals(5, 2, 3), "BatchNormalization<spatial = 0>(x, a, b, b, a)"
    expect_as_runtime(applying(tmp_path, f"y = {node}", x, 7, a=1 + reals(2, 3) ** 2, b=reals(2, 3)), x)
    node, ones = "y, m, v, sm, sv = BatchNormalization(x, a, b, c, d)", np.ones(2, np.float32)
    model = wf.onnx.load(applying(tmp_path, node, x, 13, "m sm sv", a=ones, b=ones, c=ones, d=ones))
    wanted = [0.9 + x.mean((0, 2)) / 10, x.mean((0, 2)), x.var((0, 2))]
    np.testing.assert_allclose([each.numpy() for each in model(wf.tensor(x))], wanted, rtol=1e-4)


def test_an_attention_mask_of_integers_is_added(tmp_path):
    x, mask = reals(1, 1, 2, 4), np.int32([[0, -3], [2, 1]])
    found = wf.onnx.load(applying(tmp_path, "y = Attention(x, x, x, m)", x, 23, m=mask))(wf.tensor(x))
    wanted = torch.nn.functional.scaled_dot_product_attention(*[torch.tensor(x)] * 3, torch.tensor(mask).float())
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-5, atol=1e-6)


def test_an_average_counts_nothing_beyond_the_padding(tmp_path):
    x = reals(1, 1, 6)
    node = "y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(x)"
    wanted = torch.nn.functional.avg_pool1d(torch.tensor(x), 3, 2, 1, ceil_mode=True, count_include_pad=True)
    found = wf.onnx.load(applying(tmp_path, node, x))(wf.tensor(x))
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-5)


def in_steps(top="x, last", total="e, last"):
    return f"m = ReduceMax({top}) z = Sub(x, m) e = Exp(z) s = ReduceSum({total}) l = Log(s) y = Sub(z, l)"


@pytest.mark.parametrize("nodes", ["y = LogSoftmax(x)", in_steps()])
def test_a_log_probability_near_0_keeps_its_digits(tmp_path, nodes):
    x = -np.arange(0, 60, 0.25, np.float32)[:, None] * np.float32([1, 0, 1.25])  # The first row is a tie.
    given, theirs, seed = wf.tensor(x).requires_grad_(), torch.tensor(x, requires_grad=True), reals(*x.shape)
    found = wf.onnx.load(applying(tmp_path, nodes, x, last=[-1]))(given)
    wanted = x - np.log1p(np.exp(x[:, ::2], dtype=np.float64).sum(1, keepdims=True))
    np.testing.assert_allclose(found.detach().numpy(), wanted, rtol=1e-6)
    found.backward(wf.tensor(seed))
    theirs.log_softmax(1).backward(torch.tensor(seed))
    np.testing.assert_allclose(given.grad.numpy(), theirs.grad.numpy(), atol=1e-5)


@pytest.mark.parametrize("nodes", [in_steps(), in_steps(top="x, first"), in_steps(total="e"), in_steps("w, last")])
def test_only_a_log_softmax_is_joined_and_its_steps_can_be_read(tmp_path, nodes):
    x = reals(3, 3)
    expect_as_runtime(applying(tmp_path, nodes, x, 20, "y s", first=[0], last=[1], w=reals(3, 3)), x)
