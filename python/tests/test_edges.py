"""Every op on the values at the edges of each floating dtype, with its gradients, against PyTorch.

A 16-bit op computes in float32 from its operands as they were given, and rounds once. So the reference is PyTorch's op
in float32, rounded to the dtype that the result would have had.
"""

import math
import re

import pytest
import torch
import warmfuse as wf

UNARY = """neg abs square sign floor ceil round trunc reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos
tan tanh sigmoid erf relu sinh cosh"""
ACTIVATIONS = "leaky_relu elu gelu silu softplus logsigmoid"
BINARY = "add sub mul div floor_divide remainder pow maximum minimum clamp_min clamp_max"
CHOICES = "amax amin argmax argmin any all"
SUMS = "sum mean var std logsumexp cumsum softmax log_softmax"
DIFFERENCES = "mse_loss l1_loss smooth_l1_loss huber_loss"

# x and y hold each pair of edge values, and e each of them once. r, s and t are rows whose sums leave the range of
# float16, or lose their small terms in 16 bits. big, tiny, odd and count are 0-d, and no 16-bit dtype holds them.
POINTWISE = [
    *(f"m.{name}(e)" for name in UNARY.split()),
    *(f"F.{name}(e)" for name in ACTIVATIONS.split()),
    *(f"m.{name}(x, y)" for name in BINARY.split()),
    *(f"m.{name}(e, {other})" for name in BINARY.split() for other in ["big", "tiny", "odd", "count"]),
    *(f"{other} {op} e" for op in "+-*/" for other in ["big", "count", "counts", "131072.0", "257"]),
    *(f"e {op} {number}" for op in ["+", "*", "/", "//", "%"] for number in ["70000.0", "1.0003", "257"]),
    *(f"e {op} 1e-9" for op in "+*/"),
    *(f"e.clone().{op}_({other})" for op in ["add", "sub", "mul", "div"] for other in ["big", "count", "1e-9"]),
    *(f"e.clone().__i{op}__({other})" for op in ["sub", "mul", "truediv", "mod"] for other in ["big", "counts"]),
    *(f"e ** {number}" for number in [0, 2, 3, 4, 0.5, -1, -2, 257]),
    *(f"m.{name}({rows}, 1)" for name in CHOICES.split() for rows in ["r", "m.stack([x, y], 1)"]),
    *(f"F.{name}(x, y, reduction='none')" for name in DIFFERENCES.split()),
    *"""
    e.abs() ** -0.5
    e.abs() ** 1e-9
    m.add(x, y, alpha=-0.5)
    m.sub(e, big, alpha=0.3)
    m.add(e, 7e4, alpha=0.5)
    m.div(x, y, rounding_mode="trunc")
    m.div(x, y, rounding_mode="floor")
    m.lerp(x, y, 0.3)
    e.clamp(-1, 1)
    e.clamp(1, 1)
    e.clamp(2, 1)
    e.clamp(max=0)
    e.clamp(min=math.nan)
    m.clamp(x, y, y)
    m.clamp(x, m.ones_like(x), y)
    m.where(e > 0, e, odd.detach())
    e.masked_fill(e > 0, odd.detach())
    m.stack([x, y], 1).min(1).values
    r.max()
    e.sort().values
    e.topk(3).values
    F.gelu(e, approximate="tanh")
    F.leaky_relu(e, 1e-9)
    F.softplus(e, 1e-3, 30)
    F.dropout(e, 1)
    F.binary_cross_entropy_with_logits(e, m.ones_like(e), reduction="none")
    m.arange(-70000, 70000, 997, dtype=dtype)
    m.linspace(-6e4, 6e4, 9, dtype=dtype)
    """.strip().splitlines(),
]
# In these, terms cancel.
SUMMED = [
    *(f"m.{name}(r, 1)" for name in SUMS.split()),
    *(f"m.{name}(wide, 1, dtype=dtype)" for name in ["sum", "mean", "cumsum", "softmax", "log_softmax"]),
    *(f"r.norm({p}, 1)" for p in [1, 2, 3, -1, "math.inf"]),
    *(f"F.{name}(r, s)" for name in DIFFERENCES.split()),
    *"""
    m.add(r, s, alpha=-3)
    r.clone().add_(s, alpha=-3)
    m.lerp(r, s, tiny)
    m.lerp(r, s, t)
    F.elu(t, 7e4)
    F.layer_norm(r, (300,), t[0], t[1])
    F.rms_norm(r, (300,), t[0], 1e-6)
    F.cross_entropy(r, labels, t[0].detach().abs(), label_smoothing=0.1)
    F.cross_entropy(r, t.detach().abs(), reduction="none")
    F.nll_loss(r, labels)
    F.binary_cross_entropy_with_logits(r, t.detach().abs().clamp(0, 1), pos_weight=t[0].detach().abs())
    m.matmul(r, t.t())
    F.linear(r, t, s[:, 0])
    F.embedding(labels.repeat(300) % 2, t)
    r.index_add(1, m.zeros(300, dtype=m.int64), s)
    r.index_add(1, m.arange(300), s, alpha=-3)
    r.scatter_add(1, m.zeros(4, 300, dtype=m.int64), s)
    t.gather(1, m.zeros(4, 300, dtype=m.int64))
    t[:, :1].expand(4, 3000)
    t[:, :2].repeat(1, 1500)
    """.strip().splitlines(),
]


def edge_values(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny, 0.1, 0.125, 1, 1 + info.eps, 3, 11, 89, 256, 6e4, info.max, math.inf]
    if dtype is torch.float16:
        sizes.append(info.tiny * info.eps)
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=torch.float64).to(dtype)


def operands(dtype, held_in):
    """Those that have `dtype` are held in another, which may be wider."""
    edges = edge_values(dtype)
    random = torch.Generator().manual_seed(0)
    sizes = torch.tensor([[1e-4], [1], [300], [2e4]])
    r, s, t = ((torch.rand(4, 300, generator=random) * 4 - 1) * size for size in (sizes, sizes, 1))
    x, y = torch.cartesian_prod(edges, edges).t().contiguous()
    narrow = {"e": edges, "x": x, "y": y, "r": r, "s": s, "t": t}
    return {name: value.to(dtype).to(held_in) for name, value in narrow.items()} | {
        "big": torch.tensor(131072.0),
        "tiny": torch.tensor(1e-9),
        "odd": torch.tensor(1.0003),
        "count": torch.tensor(2049),
        "counts": torch.arange(len(edges)) * 4099 + 257,
        "wide": torch.tensor([[1e5, -99992], [1e5, 99992], [1.003, -1]]),
        "labels": torch.tensor([0, 7, 299, 7]),
    }


def evaluate(m, expression, values, dtype, wrap=lambda body: body):
    """The result, and the gradient of each operand that it uses, as tensors of PyTorch's."""
    names = set(re.findall(r"\w+", expression))
    used = {name: m.from_dlpack(value.clone()) for name, value in values.items() if name in names}
    leaves = {name: leaf.requires_grad_() for name, leaf in used.items() if leaf.dtype.is_floating_point}
    scope = {"m": m, "F": m.nn.functional, "math": math, "dtype": getattr(m, str(dtype).split(".")[1]), **used}
    result = wrap(lambda: eval(expression.strip(), scope))()
    if result.requires_grad and not re.search("//|floor_divide", expression):  # PyTorch has no derivative for these.
        result.backward(m.full_like(result, 0.75))
    found = {"result": result} | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {name: torch.from_dlpack(value.detach()) for name, value in found.items()}


def agrees(actual, reference, is_gradient, is_summed):
    """For each element: whether it is within one rounding of the reference, and the error of float32 on the way."""
    if not actual.is_floating_point():
        return actual == reference
    info, rounded = torch.finfo(actual.dtype), reference.to(actual.dtype).double()
    scale = rounded.abs().nan_to_num(0, 0)
    if is_summed and scale.dim() > 0:
        scale = scale.amax(-1, keepdim=True)
    allowed = info.eps / 2 * (reference.double().abs() + info.tiny) + 1e-5 * scale
    if is_gradient:  # A slope such as 1 - tanh(x)**2 is only as exact as that 1.
        allowed += 2**-21
    both_lost = actual.isnan() & rounded.isnan()
    if is_gradient:  # Where a slope is infinite, the order of its factors decides between that and NaN.
        both_lost = ~actual.isfinite() & ~rounded.isfinite()
    return (actual == rounded) | both_lost | (rounded.isfinite() & ((actual - reference.double()).abs() <= allowed))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("expression", POINTWISE + SUMMED, ids=str.strip)
def test_an_op_rounds_once(expression, dtype):
    given = operands(dtype, dtype)
    actual = evaluate(wf, expression, given, dtype)
    dtypes = {name: value.dtype for name, value in evaluate(torch, expression, given, dtype).items()}
    assert {name: value.dtype for name, value in actual.items()} == dtypes

    # PyTorch's own float32 is no judge where it overflows on the way, so the more exact answer is right too.
    single, double = (evaluate(torch, expression, operands(dtype, d), d) for d in (torch.float32, torch.float64))
    for name, value in actual.items():
        kind = {"is_gradient": name != "result", "is_summed": expression in SUMMED}
        wrong = ~(agrees(value, single[name], **kind) | agrees(value, double[name], **kind))
        assert not wrong.any(), (name, wrong.nonzero()[:4].tolist(), value[wrong][:4], single[name][wrong][:4])

    torch.testing.assert_close(evaluate(wf, expression, given, dtype, wf.jit), actual, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "expression",
    [
        *(f"m.{name}(e)" for name in ["acosh", "logit", "digamma"]),
        *(f"m.{name}(x, y)" for name in ["atan2", "copysign", "xlogy", "logaddexp", "fmod"]),
        "m.lerp(m.ones_like(x), x, y)",
    ],
)
def test_slopes_at_poles_at_infinity_and_outside_the_domain(expression):
    e = torch.tensor([0.0, -0.0, 0.25, -0.5, 1, -1, 2, -3, math.inf, -math.inf, math.nan])
    x, y = torch.cartesian_prod(e, e).t().contiguous()
    found, expected = (evaluate(m, expression, {"e": e, "x": x, "y": y}, e.dtype) for m in (wf, torch))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("length", [40, 700])
def test_a_sort_of_edge_values_is_stable(length, dtype):
    if dtype.is_floating_point:
        edges = torch.cat([edge_values(dtype), torch.tensor([-math.nan])])
    else:
        info = torch.iinfo(dtype)
        edges = torch.tensor([info.min, -257, -256, -1, 0, 1, 255, 256, 65536, info.max], dtype=dtype)
    x = edges[torch.randint(len(edges), (length, 2), generator=torch.Generator().manual_seed(0))]
    for descending in False, True:
        expected = x.argsort(dim=0, descending=descending, stable=True)
        assert wf.from_dlpack(x).argsort(0, descending).tolist() == expected.tolist()
        assert wf.from_dlpack(x).topk(4, 0, descending).indices.tolist() == expected[:4].tolist()


@pytest.mark.parametrize("expression", ["x.prod()", "x.prod(0)", "x.prod(1, keepdim=True)", "x[:0].prod(0)"])
def test_a_product_of_a_ragged_number_of_factors_with_a_zero(expression):
    x = torch.rand(9, 77, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 0.2 + 0.9
    x[8, 76] = 0
    torch.testing.assert_close(*(evaluate(m, expression, {"x": x}, x.dtype) for m in (wf, torch)))


@pytest.mark.parametrize("name", ["sinh", "cosh"])
def test_a_hyperbolic_function_is_finite_until_its_value_overflows(name):
    x = wf.tensor([710.47, -710.47, 710.48], dtype=wf.float64, requires_grad=True)
    y = getattr(wf, name)(x)
    y.sum().backward()
    slope = math.cosh if name == "sinh" else math.sinh
    for found, function in (y, getattr(math, name)), (x.grad, slope):
        assert found.tolist() == pytest.approx([function(710.47), function(-710.47), math.inf], rel=1e-15)


@pytest.mark.parametrize("factors", ["alpha=0", "beta=0", "alpha=0, beta=0"])
@pytest.mark.parametrize(
    "call",
    [
        "addmm(x[0], a[0], b[0]",
        "addmv(x[0, 0], a[0], b[0, 0]",
        "addr(x[0], a[0, 0], b[0, 0]",
        "addbmm(x[0], a, b",
        "baddbmm(x, a, b",
    ],
)
def test_nan_in_a_term_whose_factor_is_zero(call, factors):
    values = {name: torch.ones(2, 8, 8) for name in "xab"}
    values["x"][0, 0, 1] = values["a"][0, 0, 2] = math.nan
    found, expected = (evaluate(m, f"m.{call}, {factors})", values, torch.float32) for m in (wf, torch))
    torch.testing.assert_close(found, expected, equal_nan=True)
