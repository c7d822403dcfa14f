"""Imported graphs give what ONNX Runtime gives, train, and fuse."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import warmfuse as wf

RNG = np.random.default_rng(0)


def reals(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def write(path, text, opset=20, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


def by_runtime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: value for port, value in zip(session.get_inputs(), inputs, strict=True)})


def expect_as_runtime(path, *inputs, model=None):
    with wf.no_grad():
        found = (model or wf.onnx.load(path))(*map(wf.tensor, inputs))
    for one, wanted in zip(found if isinstance(found, tuple) else [found], by_runtime(path, *inputs), strict=True):
        np.testing.assert_allclose(one.numpy(), wanted, rtol=1e-5, atol=1e-5, strict=True)


# Attention as PyTorch's exporter writes it, with shapes that are computed in the graph.
BLOCK = """
block (float[B, T, 8] x, bool[B, T] keep) => (float[B, T, 8] y) {
  lead = Shape<end = 2>(x)
  heads = Constant<value_ints = [2, -1]>()
  split = Concat<axis = 0>(lead, heads)
  n = LayerNormalization(x, gain)
  p = MatMul(n, w)
  h = Reshape(p, split)
  q = Transpose<perm = [0, 2, 1, 3]>(h)
  k = Transpose<perm = [0, 2, 3, 1]>(h)
  qk = MatMul(q, k)
  scaled = Mul(qk, scale)
  middle = Constant<value_ints = [1, 2]>()
  mask = Unsqueeze(keep, middle)
  bias = Where(mask, zero, hidden)
  scores = Add(scaled, bias)
  soft = Softmax(scores)
  empty = IsNaN(soft)
  weights = Where(empty, zero, soft)
  mixed = MatMul(weights, q)
  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
  whole = Shape(x)
  y = Reshape(back, whole)
}"""


@pytest.fixture
def block(tmp_path):
    numbers = dict(scale=np.float32(0.5), zero=np.float32(0), hidden=np.float32("-inf"))
    return write(tmp_path, BLOCK, gain=reals(8), w=reals(8, 8) / 3, **numbers)


def block_inputs(batch, length):
    return reals(batch, length, 8), np.arange(length) < np.arange(batch)[:, None] * 2  # The first has no key at all.


def test_a_graph_takes_any_batch_and_length(block):
    model = wf.onnx.load(block)
    for batch, length in [(3, 5), (2, 70)]:
        expect_as_runtime(block, *block_inputs(batch, length), model=model)


def test_gradients_are_pytorchs_and_attention_fuses(block):
    model, (x, keep) = wf.onnx.load(block), block_inputs(3, 5)
    step = wf.jit(lambda x, keep: model(keep=keep, x=x).square().sum().backward(), capture="once")
    step(wf.tensor(x), wf.tensor(keep))
    gain, w = (torch.tensor(p.detach().numpy(), requires_grad=True) for p in model.parameters())
    q = (torch.layer_norm(torch.tensor(x), [8], gain) @ w).view(3, 5, 2, 4).transpose(1, 2)
    mask = torch.tensor(keep)[:, None, None]
    torch.nn.functional.scaled_dot_product_attention(q, q, q, mask).square().sum().backward()
    for ours, theirs in zip(model.parameters(), (gain, w), strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), rtol=1e-4, atol=1e-4)

    def launches(**options):
        forward = wf.jit(model.forward, **options)
        with wf.no_grad():
            forward(wf.tensor(x), wf.tensor(keep))
        return forward.stats().matmul_launches

    assert launches() < launches(disable_passes=["fuse_attention"])


def test_trained_weights_go_back_into_the_graph(block, tmp_path):
    model, inputs = wf.onnx.load(block), block_inputs(3, 5)
    optimizer = wf.optim.SGD(model.parameters(), lr=0.1)
    model(*map(wf.tensor, inputs)).square().mean().backward()
    optimizer.step()
    model.save(tmp_path / "trained.onnx")
    expect_as_runtime(tmp_path / "trained.onnx", *inputs, model=model)
    assert np.abs(by_runtime(tmp_path / "trained.onnx", *inputs)[0] - by_runtime(block, *inputs)[0]).max() > 0.01
    assert onnx.load(tmp_path / "trained.onnx").graph.node == onnx.load(block).graph.node


def test_only_weights_are_parameters(tmp_path):
    text = """g (float[2, 2, 2] x) => (float[2, 2, 4] y) {
      a = BatchNormalization(x, gain, shift, mean, variance)
      b = Sum(a, mask, epsilon, one_bias, table, folded)
      y = Resize(b, , scales)
    }"""
    path = write(
        tmp_path,
        text,
        **{name: 1 + reals(2) ** 2 for name in ("gain", "shift", "mean", "variance", "table", "folded")},
        mask=np.float32([0, -1e9]),
        epsilon=np.float32([1e-5]),
        one_bias=np.float32([0]),
        scales=np.float32([1, 1, 2]),
    )
    proto = onnx.load(path)
    for name, sources in [("table", "['arange', 'cos']"), ("folded", "['fc.weight', 'val_1']")]:
        note = proto.graph.value_info.add(name=name).metadata_props.add()
        note.key, note.value = "pkg.onnxscript.optimizer.folded_from", sources
    onnx.save(proto, path)
    model = wf.onnx.load(path)
    assert [name for name, _ in model.named_parameters()] == ["gain", "shift", "folded", "one_bias"]
    assert [name for name, _ in model.named_buffers()] == ["mean", "variance"]
    assert "epsilon" in dict(wf.onnx.load(path, also_train=["epsilon"]).named_parameters())
    with pytest.raises(wf.Error, match="also_train names 'typo'"):
        wf.onnx.load(path, also_train=["typo"])


def test_any_name_can_be_a_parameters(tmp_path):
    names = ["a.b", "a", "a.b.c", "forward", "float.x", ".", "onnx::MatMul_1", "." * 500]
    path = write(tmp_path, "g (float[2] x) => (float[2] y) { y = Sum(x) }", **{name: reals(2) for name in names})
    proto = onnx.load(path)
    proto.graph.node[0].input.extend(names)
    onnx.save(proto, path)
    model = copy.deepcopy(wf.onnx.load(path))
    assert len(model.state_dict()) == len(names)
    assert {"a.b", "onnx::MatMul_1", "forward_", "float_.x"} <= model.state_dict().keys()
    expect_as_runtime(path, reals(2), model=model)


def test_eval_ends_dropout_and_the_update_of_statistics(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) {
      a, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(x, gain, shift, mean, variance)
      y = Dropout(a, ratio, on)
    }"""
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    path = write(tmp_path, text, gain=ones, shift=zeros, mean=zeros, variance=ones, ratio=np.float32(0.5), on=True)
    model, x = wf.onnx.load(path), reals(100, 2) + 3
    assert 50 < (model(wf.tensor(x)) == 0).sum().item() < 150
    wanted = (x - x.mean(0) / 2) / np.sqrt((1 + x.var(0)) / 2 + 1e-5)
    for _ in range(2):
        np.testing.assert_allclose(model.eval()(wf.tensor(x)).detach().numpy(), wanted, rtol=1e-4, atol=1e-5)


def test_branches_loops_and_functions(tmp_path):
    text = """g (float[T, 3] x, float limit) => (float[3] last, float[N, 3] seen, float[3, T] sums, float[3] pick) {
      count = Shape<end = 1>(x)
      go = Constant<value = bool {1}>()
      last, seen = Loop(count, go, start) <
          body = turn (int64 i, bool c, float[3] h) => (bool on, float[3] n, float[3] r) {
        row = Gather(x, i)
        n = own.Mix<rate = 2.0>(h, row)
        r = own.Mix(n, row)
        top = ReduceMax<keepdims = 0>(n)
        on = Less(top, limit)
      }>
      total, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
          body = step (float[3] s, float[3] e) => (float[3] t, float[3] u) { t = Add(s, e) u = Neg(t) }>
      ten = Constant<value_float = 10.0>()
      high = Greater(limit, ten)
      pick = If(high) <then_branch = a () => (float[3] p) { p = Abs(total) },
                       else_branch = b () => (float[3] q) { q = Mul(total, last) }>
    }
    <domain: "own", opset_import: ["" : 20]>
    Mix <rate: float = 0.25> (a, b) => (c) { k = Constant<value_float: float = @rate>() d = Mul(b, k) c = Add(a, d) }
    """
    path = write(tmp_path, text, start=reals(3))
    for limit in (4, 1000):
        expect_as_runtime(path, np.abs(reals(6, 3)), np.array(limit, np.float32))
    model = wf.onnx.load(path)
    model(wf.ones(4, 3), wf.tensor(1000.0))[1].sum().backward()
    assert model.start.grad.tolist() == [4, 4, 4]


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


def test_shape_arithmetic_runs_nothing(tmp_path):
    text = """g (float[A, B] x) => (float[] y) {
      s = Shape(x)
      back = Slice(s, minus, far, none, minus)
      negative = Neg(back)
      halves = Div(negative, two)
      sizes = Abs(halves)
      n = ReduceProd(sizes)
      flat = Reshape(x, minus)
      start = Slice(flat, none, n)
      y = Reshape(start, sizes)
    }"""
    path = write(tmp_path, text, minus=[-1], far=[-(2**63)], none=[0], two=[2])
    expect_as_runtime(path, reals(5, 7))
    assert wf.jit(wf.onnx.load(path).forward, capture="once")(wf.ones(5, 7)).shape == (3, 2)


def test_a_write_to_an_output_changes_no_constant(tmp_path):
    model = wf.onnx.load(write(tmp_path, "g () => (int64[100] y) { y = Identity(c) }", c=np.arange(100)))
    model().zero_()
    assert model().tolist() == list(range(100))


def test_wrong_inputs_are_named(block, tmp_path):
    model, x, keep = wf.onnx.load(block), wf.ones(2, 3, 8), wf.ones(2, 3, dtype=wf.bool)
    for call, message in [
        (lambda: model(x), r"takes 2 inputs \(x, keep\), and got 1"),
        (lambda: model(x=x), "'keep' is missing"),
        (lambda: model(x, kept=keep), "no input 'kept', only x, keep"),
        (lambda: model(x, x=x), "'x' is given twice"),
        (lambda: model(x, keep.long()), "'keep' is i64, and must be bool"),
        (lambda: model(x[..., :4], keep), r"'x' is \[2, 3, 4\], and the file declares \[-1, -1, 8\]"),
        (lambda: model(x, keep[:, :2]), "Add 'scores': .*cannot broadcast"),
    ]:
        with pytest.raises(wf.Error, match=message):
            call()
    path = write(tmp_path, "g (float[2, 3] x, int64[1, 2] i) => (float[1] y) { y = GatherND(x, i) }")
    with pytest.raises(wf.Error, match="out of range"):
        wf.onnx.load(path)(wf.ones(2, 3), wf.tensor([[0, 3]]))
