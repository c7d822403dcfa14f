"""Imported graphs give what ONNX Runtime gives, train, and fuse."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
import warmfuse as wf
from onnx_graphs import by_runtime, expect_as_runtime, reals, write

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


def test_statistics_and_settings_are_found_behind_nodes_that_pass_them_on(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) {
      same = Identity(mean)
      wide = Cast<to = 1>(variance)
      list = Flatten<axis = 0>(wide)
      flat = Squeeze(list)
      a, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(x, gain, shift, same, flat)
      powers = CastLike(exponents, x)
      y = Pow(a, powers)
    }"""
    ones = np.ones(2, np.float32)
    stored = dict(mean=ones, variance=np.ones((2, 1)), exponents=np.float64([2, 3]))
    path = write(tmp_path, text, gain=ones, shift=ones, **stored)
    model, x = wf.onnx.load(path), reals(100, 2)
    assert [name for name, _ in model.named_parameters()] == ["gain", "shift"]
    model(wf.tensor(x))
    np.testing.assert_allclose(model.mean.numpy(), (1 + x.mean(0)) / 2, rtol=1e-5)
    np.testing.assert_allclose(model.variance.numpy()[:, 0], (1 + x.var(0)) / 2, rtol=1e-5)

    proto = onnx.load(path)
    note = proto.graph.value_info.add(name="exponents").metadata_props.add()
    note.key, note.value = "pkg.torch.export.graph_signature.InputSpec.kind", "PARAMETER"
    onnx.save(proto, path)
    assert wf.onnx.load(path).exponents.requires_grad


def test_a_scale_that_is_merged_with_a_variance_stays_as_it_is(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) {
      variance = Identity(gain)
      y, m, v = BatchNormalization<training_mode = 1>(x, gain, shift, mean, variance)
    }"""
    model = wf.onnx.load(write(tmp_path, text, gain=np.float32([1, 1]), shift=reals(2), mean=reals(2)))
    model(wf.randn(9, 2) * 5)
    assert (model.gain.tolist(), model.gain.requires_grad) == ([1, 1], False)


@pytest.mark.parametrize(
    "loss",
    [
        "y = SoftmaxCrossEntropyLoss<ignore_index = -100>(logits, labels)",
        """m = ReduceMax(logits, last) z = Sub(logits, m) e = Exp(z) s = ReduceSum(e, last) l = Log(s) p = Sub(z, l)
        y = NegativeLogLikelihoodLoss<ignore_index = -100>(p, labels)""",
    ],
    ids=["one node", "in steps"],
)
def test_a_vocabulary_head_fuses_as_a_native_one(tmp_path, loss):
    text = f"g (float[N, 16] x, int64[N] labels) => (float y) {{ logits = Gemm<transB = 1>(x, w) {loss} }}"
    model = wf.onnx.load(write(tmp_path, text, w=reals(11_000, 16) / 4, last=[1]))
    x, labels = wf.randn(777, 16), wf.where(wf.arange(777) % 3 == 1, wf.randint(11_000, (777,)), -100)

    def run(function):
        step = wf.jit(lambda: wf.autograd.grad(function(), [model.w])[0])
        with wf.Profiler(tmp_path / "trace.json"):
            gradient = step().numpy()
        trace = json.loads((tmp_path / "trace.json").read_text())
        events = trace if isinstance(trace, list) else trace["traceEvents"]
        skipped = sum(event.get("args", {}).get("skipped flops", 0) for event in events)
        return gradient, (skipped, step.stats().launches), step.stats().workspace_bytes

    found, wanted = (
        run(lambda: model(x, labels)),
        run(lambda: wf.nn.functional.linear_cross_entropy(x, model.w, labels)),
    )
    np.testing.assert_allclose(found[0], wanted[0], rtol=1e-4, atol=1e-7)
    assert found[1] == wanted[1]
    assert found[1][0] > 0
    assert found[2] < 1.1 * wanted[2]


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


def test_a_write_to_an_output_changes_no_input_or_other_output(tmp_path):
    text = "g (float[2] x) => (float[2] y, float[2] a, float[2] b) { y = Identity(x) a = Neg(x) b = Identity(a) }"
    model = wf.onnx.load(write(tmp_path, text))

    def function(x):
        y, a, b = model(x := x + 1)
        y.zero_(), a.zero_()
        return x, b

    assert [each.tolist() for each in wf.jit(function)(wf.ones(2))] == [[2, 2], [-2, -2]]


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
