"""Each expression is evaluated by PyTorch and by warmfuse, so names, keywords and defaults must agree too."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import warmfuse as wf

UNARY = """neg abs square sign floor ceil round trunc reciprocal exp exp2 expm1 sin cos tan tanh sigmoid erf relu isnan
isinf isfinite logical_not clone t tril triu flatten nonzero sum mean var std norm any all max min amax amin argmax
argmin argsort sort unbind squeeze zeros_like ones_like"""
BINARY = """add sub mul div floor_divide remainder maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor
isclose allclose equal max min"""
ACTIVATIONS = "relu6 hardtanh hardsigmoid hardswish hardshrink softshrink softsign tanhshrink mish celu selu glu rrelu"
OPERATORS = "+ - * / // % == != < <= > >="

EXPRESSIONS = [
    *(f"m.{name}(input=x)" for name in UNARY.split()),
    *(f"m.{name}(input=x, other=y)" for name in BINARY.split()),
    *(f"p.{name}()" for name in ["sqrt", "rsqrt", "log", "log2", "log10", "log1p", "contiguous"]),
    *(
        f"F.{name}{n}d(c.reshape({shape}), {arguments})"
        for n, shape in [(1, (2, 3, 4)), (2, (1, 2, 3, 4)), (3, (1, 1, 2, 3, 4))]
        for name, arguments in [
            ("conv", f"c.reshape({shape})"),
            ("conv_transpose", f"c.reshape({(shape[1], shape[0], *shape[2:])})"),
            *((name, 2) for name in ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"]),
        ]
    ),
    *(
        f"F.{name}{n}d_with_indices(c.reshape({shape}), 2)"
        for n, shape in [(1, (6, 4)), (2, (2, 3, 4)), (3, (1, 2, 3, 4))]
        for name in ["max_pool", "adaptive_max_pool"]
    ),
    "(F.batch_norm(c, None, None, training=True), F.instance_norm(c), F.group_norm(c, 3), F.interpolate(c, 7))",
    "(F.fold(F.unfold(c, 2), (3, 4), 2), F.pixel_unshuffle(F.pixel_shuffle(c.reshape(4, 2, 3), 2), 2))",
    *(f"i.bitwise_{name}(other=j)" for name in ["and", "or", "xor"]),
    *(f"(x {op} y, x {op} 0.7, 0.7 {op} x.detach(), i {op} j, 7 {op} j)" for op in OPERATORS.split()),
    *(f"(i {op} j, b {op} True, 6 {op} i)" for op in "&|^"),
    *(f"F.{name}(input=x)" for name in ["relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "logsigmoid"]),
    *(f"F.{name}(input=x * 4)" for name in ACTIVATIONS.split()),
    *(f"F.{name}(x, y.sign().detach())" for name in ["soft_margin_loss", "hinge_embedding_loss"]),
    *(f"F.{name}(x, p / 2)" for name in ["kl_div", "poisson_nll_loss", "multilabel_soft_margin_loss"]),
    *(f"F.{name}(c, training=False)" for name in ["dropout1d", "dropout2d", "alpha_dropout", "feature_alpha_dropout"]),
    "(F.dropout3d(c[None], 1.0), F.threshold(x, 0.1, 2), F.prelu(x, y[0]), F.softmin(x, 0), F.normalize(x, 1.5, 0))",
    "(F.cosine_similarity(x, y[:1]), F.pairwise_distance(x, y), F.bilinear(x[:, :3], y, c), F.embedding_bag(k, x.T))",
    "(F.binary_cross_entropy(p / 2, y.sigmoid()), F.gaussian_nll_loss(x, y, p), F.triplet_margin_loss(x, y, p))",
    "(F.margin_ranking_loss(x, y, i.sign(), 0.5), F.cosine_embedding_loss(x, y, n.sign() * 2 - 1, -0.5))",
    "(F.multi_margin_loss(x, n, 2), F.multilabel_margin_loss(x, j - 2))",
    *(f"x.{name}()" for name in ["half", "bfloat16", "double", "float", "int", "long", "bool", "tolist", "numel"]),
    *"""
    (1 - x, 2 / p, -x, +x, abs(x), ~i, ~b, p ** y, 2 ** x, x ** 2, x @ y.T, x.mT, m.bitwise_not(i))
    (x * np.float32(2), np.float64(2) * x, i + np.int64(3), x.reshape(np.int64(4), 3))
    (m.add(x, y, alpha=2), m.sub(x, 3, alpha=0.5), m.add(i, j, alpha=3), i.sub(2, alpha=-2), m.add(i, x, alpha=0.5))
    (m.div(i, -j, rounding_mode="trunc"), m.div(i, j, rounding_mode="trunc"), m.div(i, j, rounding_mode="floor"))
    m.div(x.detach(), y.detach(), rounding_mode="trunc")
    (m.pow(input=p, exponent=y), m.pow(2, x), m.lerp(input=x, end=y, weight=0.3), x.lerp(y, p))
    (m.addcmul(x, y, p), x.addcmul(y, p, value=0.5), m.addcdiv(x, y, p, value=-2))
    (m.clamp(x, min=-0.5), x.clamp(max=0.5), x.clamp(-1, 1), x.clamp_min(min=0), x.clamp_max(max=y))
    (m.where(condition=b, input=x, other=y), m.where(b, 1, 0), x.where(b, 2.0), x.masked_fill(mask=b, value=-1))
    (str(m.result_type(i, 1.0)).split(".")[1], str(m.promote_types(m.int32, m.uint8)).split(".")[1])
    (x.reshape(2, -1), x.reshape(shape=(4, 3)), m.reshape(x, [-1]), x.view(size=[12]), x.view(6, 2))
    (c.permute(2, 0, 1), m.permute(c, dims=(1, 0, 2)), m.transpose(c, dim0=0, dim1=2), c.flatten(start_dim=1))
    (x.unflatten(dim=1, sizes=(2, 2)), x.unsqueeze(dim=-1), x[None, :, None].squeeze(dim=(0, 2)))
    (x.expand(2, -1, -1), m.broadcast_to(x, size=(2, 3, 4)), x.repeat(2, 1, 3), x.flip(0, 1), m.flip(x, dims=[1]))
    (x.narrow(dim=1, start=1, length=2), x.select(dim=0, index=-1), x.chunk(chunks=2, dim=1), list(x), len(x))
    (x.split(2), x.split([1, 3], dim=1), m.split(x, split_size_or_sections=3, dim=1), x.split_with_sizes([2, 1]))
    (x.roll(shifts=1), x.roll(1, 0), m.roll(x, (1, -2), dims=(0, 1)), x.repeat_interleave(2), x.repeat_interleave(2, 1))
    (m.cat(tensors=[x, y]), m.cat((x, y), dim=1), m.stack([x, y], -1), x.tril(diagonal=-1), x.triu(1))
    (x.sum(1), c.sum(dim=(0, 2), keepdim=True), b.sum(), i.sum(dtype=m.int32), i.mean(dtype=m.float32), c.mean([1]))
    (x.var(1), x.var(1, False), x.var(dim=0, correction=0, keepdim=True), x.std(unbiased=False), x.std(1, True, True))
    (x.logsumexp(dim=1), x.norm(p=1, dim=1), x.norm(float("inf")), x.cumsum(dim=1), i.cumsum(0, dtype=m.float64))
    (x.max(1), x.min(dim=0, keepdim=True).values, x.max(1).indices, x.argmax(dim=1), b.any(dim=0), x.amax(1, True))
    (x[None].squeeze(()), x.any(dim=()), b.all(()), x.sum(()), x.index_add(1, n, y[:, :3], alpha=2), x[:: 2**62])
    (b.nonzero(as_tuple=True), x[0, 0].nonzero(as_tuple=True), b.nonzero(as_tuple=False))
    (x.sort(dim=0, descending=True), x.argsort(stable=True), x.topk(k=2), m.topk(x, 1, 0, False))
    (x.gather(dim=1, index=k), x.index_select(dim=1, index=n), x.masked_select(mask=b))
    (x.scatter_add(dim=1, index=k, src=y[:, :2]), x.index_add(dim=1, index=n, source=y[:, :3]))
    (m.matmul(input=c, other=y.t()), m.softmax(x, dim=1), x.log_softmax(0), F.softmax(x, -1, dtype=m.float64))
    (F.linear(input=x, weight=y), F.linear(x, y, bias=p[:, 0]), F.log_softmax(x, dim=1), F.tanh(x), F.sigmoid(x))
    (F.gelu(x, approximate="tanh"), F.elu(x, alpha=2), F.leaky_relu(x, negative_slope=0.2), F.softplus(x, 2, 1))
    (F.layer_norm(x, (4,)), F.layer_norm(x, normalized_shape=[4], weight=y[0], bias=y[1], eps=0.1))
    (F.rms_norm(x, (4,)), F.rms_norm(x, (4,), y[0], 0.1), F.dropout(x, p=0.3, training=False), F.dropout(x, 1))
    (F.pad(x, pad=(1, 2)), F.pad(x, [0, -1, 1, 0], value=3), F.one_hot(k), F.one_hot(n, num_classes=6))
    (F.embedding(input=k, weight=x.T), F.embedding(k, x.T, padding_idx=1))
    F.grouped_mm(mat_a=m.cat([x, y[:1]]), mat_b=m.cat([c, c[:, :1]], 1), offs=m.tensor([1, 4], dtype=m.int32))
    F.scaled_dot_product_attention(query=c, key=c * 2, value=c, is_causal=True, scale=0.3)
    F.scaled_dot_product_attention(c, c, c, attn_mask=p[:, :3])
    (F.cross_entropy(input=x, target=n), F.cross_entropy(x, n, p[0].detach(), reduction="none", label_smoothing=0.1))
    (F.nll_loss(x, n), F.nll_loss(x, n, ignore_index=0, reduction="sum"), F.cross_entropy(x, y.softmax(1)))
    (F.linear_cross_entropy(x, c[0], n % 3), F.linear_cross_entropy(x[0], y, n[0] % 3, linear_bias=p[:, 0]))
    F.linear_cross_entropy(x, y, n % 3, weight=p[:, 0].detach(), reduction="none", ignore_index=0, label_smoothing=0.1)
    (F.linear_cross_entropy(x, y, p[:, :3].softmax(1)), F.linear_cross_entropy(x, c, m.stack([n, n, n]) % 2))
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=p[0].detach())
    (F.mse_loss(x, y), F.l1_loss(input=x, target=y, reduction="sum"), F.smooth_l1_loss(x, y, beta=0.5))
    (F.huber_loss(x, y), F.huber_loss(x, y, "none", 0.3))
    (m.zeros(2, 3), m.zeros(()), m.ones([2], dtype=m.int32), m.ones(size=(1, 2)), m.full((2,), 3), m.full_like(x, 2))
    (m.arange(4), m.arange(1, 2, 0.25), m.arange(end=3), m.linspace(0, 1, steps=5), m.eye(2), m.eye(2, 3))
    (m.tensor(1), m.tensor([[1.5, 2], [3, 4]]), m.tensor([True]), m.tensor([]), m.tensor([[], []]), m.tensor(range(3)))
    (m.tensor([0.1], dtype=m.float64), m.tensor([2**62 + 1]), m.tensor([1.9, -1.9], dtype=m.int64), m.tensor([True, 2]))
    (m.tensor(np.ones((2, 2))), m.tensor(np.float64(3)), m.as_tensor([1, 2]), m.as_tensor(x, dtype=m.float64))
    (m.tensor([np.float64(0.1), 1.0]), m.tensor([np.int32(1)]), m.tensor([np.uint8(1), 2]), m.tensor([np.bool_(1)]))
    (m.tensor([np.float64(1) / 3]), m.tensor([np.float16(1), 1]), m.tensor([np.float16(1), 0.1]))
    (m.tensor([i.int()[0, 0]]), m.tensor([2**53 + 1, 1.0], dtype=m.int64), m.tensor([2**63], dtype=m.float32))
    m.tensor([i[0, 0], 0.5])
    (x.sign(), m.div(x, y * 0, rounding_mode="trunc"), m.div(x, y, rounding_mode="floor"), x.sign().requires_grad)
    (F.cross_entropy(x, y.softmax(1).double()), F.binary_cross_entropy_with_logits(x, y.sigmoid().double()))
    (m.nn.Embedding(5, 2, padding_idx=-1).padding_idx, m.nn.Embedding(5, 2, padding_idx=0).padding_idx)
    (x.to(m.float64), x.to("cpu", m.int32), i.to(x), i.type_as(x), x.to(dtype=m.half), x.cpu(), x.size(), x.size(-1))
    (x[0, 0].item(), i[0, 0].item(), b[0, 0].item(), int(i[1, 1]), bool(b[0, 1]), "abcdefghij"[k[0, 0]], 3 in i)
    (i.clone().add_(2, alpha=3).sub_(j).mul_(2), (x * 1).div_(y), i.clone().fill_(3), i.clone().zero_().copy_(j[0]))
    (m.rand(2, 3).shape, m.randn((2,)).shape, m.rand_like(x).shape, m.randn_like(x).shape, m.randperm(5).sort()[0])
    (m.randint(1, (2,)), m.randint(3, 4, (2,)), m.randint(high=1, size=[2]), m.randint(low=2, high=3, size=(1,)))
    (m.bernoulli(b.float()), m.multinomial(m.eye(3), num_samples=1), m.multinomial(m.eye(2), 3, replacement=True))
    """.strip().splitlines(),
    *(Path(__file__).parent / "everyday_ops.txt").read_text().splitlines(),
]


def operands(m):
    random = np.random.default_rng(0)
    reals = {name: random.normal(size=(3, 4)) for name in "xy"}
    reals |= {"p": random.uniform(0.5, 2, (3, 4)), "c": random.normal(size=(2, 3, 4))}
    others = {
        "i": random.integers(-9, 9, (3, 4)),
        "j": random.integers(1, 5, (3, 4)),
        "k": random.integers(0, 4, (3, 2)),
        "n": np.array([3, 0, 3]),
        "b": random.random((3, 4)) < 0.5,
    }
    leaves = {name: m.tensor(value.astype("f"), requires_grad=True) for name, value in reals.items()}
    return leaves, {name: m.tensor(value) for name, value in others.items()}


def flat(result):
    return [leaf for item in result for leaf in flat(item)] if isinstance(result, (tuple, list)) else [result]


def evaluate(m, expression, wrap=lambda body: body):
    """The results, and then the gradients of their weighted sum."""
    leaves, others = operands(m)
    names = {"m": m, "F": m.nn.functional, "np": np, **leaves, **others}
    results = flat(wrap(lambda: eval(expression.strip(), names))())
    tracked = [result.double() for result in results if isinstance(result, m.Tensor) and result.requires_grad]
    if tracked and not re.search(r"//|floor_divide", expression):  # PyTorch has no derivative for these.
        sum((r.flatten() * m.linspace(1, 2, r.numel())).sum() for r in tracked).backward()
    return results, [m.zeros(leaf.shape) if leaf.grad is None else leaf.grad for leaf in leaves.values()]


def assert_same(actual, expected):
    for ours, theirs in zip(flat(actual), flat(expected), strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(torch.from_dlpack(ours.detach()), theirs.detach(), rtol=1e-5, atol=1e-5)
        else:
            assert (type(ours), ours) == (type(theirs), theirs)


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda expression: expression.strip()[:50])
def test_matches_pytorch(expression):
    assert_same(evaluate(wf, expression), evaluate(torch, expression))


def test_every_op_of_the_cpp_api_is_bound_and_compared():
    headers = Path(__file__).parents[2] / "include/warmfuse"
    text = "".join(path.read_text() for path in [*headers.glob("ops/*.h"), headers / "random.h"])
    declared = set(
        re.findall(r"^(?:\w+ )?(?:Tensors?|ValuesAndIndices|UniqueElements|bool|DType) (\w+)\(", text, re.MULTILINE)
    )
    assert len(declared) > 150
    declared -= {"slice"}  # It is x[start:end:step].
    local = {name for name in declared if not hasattr(wf.distributed, name)}
    assert {n for n in local if not any(hasattr(home, n) for home in (wf, wf.Tensor, wf.nn.functional))} == set()
    assert local - set(re.findall(r"\.(\w+)\(", "".join(EXPRESSIONS))) == set()


INDICES = """
1; -1; (1, 2); (1, -2, 3); ...; (); None; (..., 1); (None, ..., None); (0, ..., 1); s[:]; s[1:]; s[:, 1:-1]; s[5:, 0]
s[::2, 1, 1::3]; s[:, None, 2:1]; s[-100:100, ..., -2:]; True; (0, False); np.int64(1); [1, 0]; []; ([1], [2, 0])
s[:, [2, 0]]; s[[0, 1], :, [3, -1]]; s[:, [[0], [2]], [1, 3]]; s[1, :, [0, 2]]; s[..., [-1]]; s[None, [1], 1:]
m.tensor(1); m.tensor([[1, 0]]); np.array([-1]); c > 0; c[..., 0] > 0; (0, b); (..., b[0]); s[[True, False], 1:]
s[m.tensor(0) :, : m.tensor(2)]; c > 100
"""
INDICES = [index.strip() for index in re.split("[;\n]", INDICES.strip())]


@pytest.mark.parametrize("index", INDICES)
def test_indexing_matches_pytorch(index):
    read = f"(lambda s: c[{index}])(np.s_)"
    assert_same(evaluate(wf, read), evaluate(torch, read))
    for value in ["7", "x[0, 0]", f"c[{index}] * 2"]:
        write = f"(lambda s, z: (z.__setitem__({index}, {value}), z))(np.s_, c * 1)"
        assert_same(evaluate(wf, write), evaluate(torch, write))
        assert_same(evaluate(wf, write, wf.jit), evaluate(torch, write))


def test_of_two_values_for_one_element_the_last_wins():
    x = wf.zeros(3)
    x[[1, 1, 0]] = wf.tensor([5.0, 6.0, float("nan")])
    np.testing.assert_equal(x.tolist(), [np.nan, 6, 0])


def test_in_place_operators_change_the_tensor_for_every_name():
    x = alias = wf.tensor([6, 9])
    x += 1
    x //= 2
    x **= 2
    x %= 7
    x |= 8
    assert x is alias
    assert alias.tolist() == [10, 12]


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("x @ x", wf.Error, "matmul: cannot multiply"),
        ("x + 'a'", TypeError, "unsupported operand"),
        ("x + 2**64", TypeError, "unsupported operand"),
        ("x + np.array(['a'])", TypeError, "ufunc"),
        ("wf.relu(None)", TypeError, "incompatible"),
        ("wf.cat([x, None])", TypeError, "incompatible"),
        ("wf.nn.functional.elu(x, alpha=wf.ones((), requires_grad=True))", TypeError, "incompatible"),
        ("x.reshape(2.0, 3)", TypeError, "reshape: expected at most 8 integers"),
        ("x.to(torch.float32)", TypeError, "of warmfuse's"),
        ("x.to('tpu')", wf.Error, "tpu"),
        ("bool(x)", wf.Error, "not a single element"),
        ("len(x.sum())", TypeError, "0-d"),
        ("list(x.sum())", TypeError, "0-d"),
        ("[1, 2][x.sum()]", TypeError, "single integer"),
        ("x[2]", IndexError, "index 2 is out of range"),
        ("x[0, 0, 0]", IndexError, "too many"),
        ("x[..., ...]", IndexError, "one Ellipsis"),
        ("x[0.5]", IndexError, "float"),
        ("x[x]", IndexError, "float32"),
        ("x[::-1]", ValueError, "flip"),
        ("x[[0], [3]]", wf.Error, "3"),
        ("x[[[0, 1], [1, 0]]]", IndexError, "ambiguous"),
        ("x[[-3]]", wf.Error, "-3"),
        ("x[[2]] = 0", wf.Error, "2"),
        ("x[wf.ones(3) > 0]", IndexError, "mask"),
        ("x[0] = wf.ones(2)", wf.Error, "cannot assign"),
        ("x[:1].expand(2, -1).add_(5)", wf.Error, "add_: cannot write to a view that repeats elements"),
        ("x[0].lerp_(x, 0.5)", wf.Error, "lerp_: cannot store a result of"),
        ("x += wf.ones(2, 2, 3)", wf.Error, "cannot store"),
        ("i = x.long(); i /= 2", wf.Error, "cannot store"),
        ("x.long().add(1, alpha=0.5)", wf.Error, "alpha"),
        ("x.div(2, rounding_mode='up')", wf.Error, "rounding_mode"),
        ("wf.nn.functional.mse_loss(x, x, reduction='avg')", wf.Error, "avg"),
        ("wf.tensor([[1], [1, 2]])", ValueError, "differ in length"),
        ("wf.tensor(['a'])", TypeError, "str"),
        ("wf.tensor([300], dtype=wf.uint8)", OverflowError, "300"),
        ("wf.tensor([1.5, 300.0], dtype=wf.uint8)", OverflowError, "300"),
        ("wf.tensor([float('nan')], dtype=wf.int64)", ValueError, "NaN"),
        ("wf.nn.functional.cross_entropy(x, x, ignore_index=0)", wf.Error, "ignore_index needs a target of classes"),
        ("wf.nn.functional.linear_cross_entropy(x, x.T, x)", wf.Error, r"linear weight \[3, 2\], and must be"),
        ("wf.nn.functional.linear_cross_entropy(x, x, x, linear_bias=x)", wf.Error, r"bias is \[2, 3\], and must be"),
        ("wf.nn.functional.linear_cross_entropy(x, x, x[:, :2], ignore_index=-1)", wf.Error, "ignore_index needs"),
        ("wf.set_float32_matmul_precision('low')", wf.Error, '"low", and must be "highest", "high" or "medium"'),
        ("wf.randperm(258, dtype=wf.bfloat16)", wf.Error, "at most 257"),
        ("a = []; a.append(a); wf.tensor(a)", wf.Error, "at most 8"),
        ("wf.zeros(-1)", wf.Error, "-1"),
        ("wf.Tensor(wf.zeros(2**20, 2**20, 2**6))", wf.Error, "out of memory"),
    ],
)
def test_bad_input_is_an_error_that_changes_nothing(statement, error, message):
    x = wf.ones(2, 3)
    with pytest.raises(error, match=message):
        exec(statement, {"x": x, "wf": wf, "np": np, "torch": torch})
    assert x.tolist() == [[1] * 3] * 2


def test_a_list_of_arrays_keeps_their_precision():
    thirds = wf.tensor([np.full(2, 1 / 3), [0.1, 2]])
    assert (thirds.dtype, thirds.tolist()) == (wf.float64, [[1 / 3, 1 / 3], [0.1, 2]])


def test_printing():
    assert repr(wf.tensor([[1.5, -2], [3, 4]])) == "tensor([[ 1.5000, -2.0000],\n        [ 3.0000,  4.0000]])"
    assert repr(wf.ones(2, dtype=wf.half)) == "tensor([1., 1.], dtype=warmfuse.float16)"
    assert repr(wf.arange(5000)) == "tensor([   0,    1,    2, ..., 4997, 4998, 4999])"
    assert repr(wf.zeros(0, 2)) == "tensor([], size=(0, 2))"
    assert repr(wf.tensor(1e-9, requires_grad=True)) == "tensor(1.0000e-09, requires_grad=True)"
    assert f"{wf.tensor(0.125):.2f}" == "0.12"


def test_the_generator_can_be_seeded_and_restored():
    wf.manual_seed(3)
    first, state, second = wf.rand(4), wf.get_rng_state(), wf.rand(4)
    wf.set_rng_state(state)
    assert wf.rand(4).equal(second)
    wf.manual_seed(3)
    assert wf.rand(4).equal(first)
    assert not first.equal(second)


@pytest.mark.parametrize(
    "data",
    [3, 2.5, [7], ((1, 2), [3, 4]), [[0.1], [1e39]], [1, 2.5], [2.5, 1], [True, 2], [[], []], [2**63 - 1, -(2**63)]],
)
def test_a_tensor_of_lists_has_pytorchs_dtype_shape_and_values(data):
    ours, theirs = wf.tensor(data), torch.tensor(data)
    assert (str(ours.dtype).split(".")[1], ours.shape) == (str(theirs.dtype).split(".")[1], theirs.shape)
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("data", [[[1], 2], [1, [2]], [[1, 2], [3]], [[1], [[2]]]])
def test_ragged_lists_are_refused(data):
    with pytest.raises(ValueError, match="differ in length"):
        wf.tensor(data)
