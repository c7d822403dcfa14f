"""Values and gradients where a formula that is right elsewhere goes wrong: at ties, bounds, infinity and NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import BINARY, SHAPED, TERNARY, UNARY
from comparison import assert_matches_eager, outcome, strict
from warmfuse.torch_backend.lowering import CHECKED_GRADIENTS

FINITE = [0.0, -0.0, 0.25, 0.5, -0.5, 1.0, -1.0, 2.0, 3.0, -3.0, 6.0, 30.0, -30.0]
EDGES = [*FINITE, math.inf, -math.inf, math.nan]
#: PyTorch's scalar and vector loops disagree on their gradients at NaN.
UNSETTLED = ["relu6", "elu", "selu", "celu", "hardtanh", "hardswish", "hardshrink", "softshrink", "logit with eps"]
LEFT_OUT = dict.fromkeys(UNSETTLED, "nan")
#: PyTorch takes these powers by roots and their slopes by `pow`, or the other way round, and the two disagree here.
LEFT_OUT |= {"pow -0.5": "-0.0 -inf", "pow 1.5": "-inf"}


@pytest.mark.parametrize("name", UNARY | BINARY | TERNARY)
def test_an_elementwise_op_at_every_combination_of_edges(name):
    function = (UNARY | BINARY | TERNARY)[name]
    values = torch.tensor([each for each in EDGES if str(each) not in LEFT_OUT.get(name, "").split()])
    grid = torch.meshgrid([values] * (1 if name in UNARY else 2 if name in BINARY else 3), indexing="ij")
    args = [each.flatten().clone().requires_grad_() for each in grid]
    # With AVX-512, oneDNN's GELU of infinity is NaN, where PyTorch's own is infinity.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = outcome(function, *args)
    for got, wanted in zip(outcome(strict(function), *args), expected, strict=True):
        wrong = ~torch.isclose(got, wanted, rtol=1e-5, atol=1e-6, equal_nan=True)
        assert not wrong.any(), torch.stack([*args, got, wanted], 1)[wrong].tolist()


@pytest.mark.parametrize("name", UNSETTLED)
def test_the_gradient_at_nan_is_that_of_the_scalar_loop(name):
    assert_matches_eager(lambda x: UNARY[name](x), torch.tensor([math.nan], requires_grad=True))


FILLS = {
    "zeros": [0.0],
    "ties": [-1.0, 0.0, 1.0],
    "bounds": FINITE[:-2],
    "-inf": [*FINITE[:-2], -math.inf],
    "inf": [*FINITE[:-2], math.inf],
    "NaN": [*FINITE[:-2], math.nan],
}


@pytest.mark.parametrize("name", SHAPED)
def test_an_op_on_tensors_that_are_full_of_edges(name):
    compiled = strict(SHAPED[name])
    for fill, values in FILLS.items():
        args = [torch.tensor(values)[torch.randint(len(values), (2, 4, 6))].requires_grad_() for _ in range(2)]
        for index, (got, wanted) in enumerate(zip(outcome(compiled, *args), outcome(SHAPED[name], *args), strict=True)):
            if "inf" in fill and got is not None:  # Whether a sum with an infinite term is NaN depends on its order.
                got, wanted = (each.where(each.isfinite(), math.nan) for each in (got, wanted))
            torch.testing.assert_close(
                got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"{fill} {index}: {{}}".format
            )


def test_each_decomposition_that_is_differentiated_has_a_case():
    assert {word for name in UNARY | BINARY | TERNARY | SHAPED for word in name.split()} >= {*CHECKED_GRADIENTS.split()}


def test_any_other_decomposition_serves_only_where_no_gradient_is_needed(logged):
    def function(x):
        return x.renorm(2, 0, 0.5)

    x = torch.tensor([[3.0, 4], [0, 0], [math.nan, 1]])
    assert_matches_eager(function, x)
    assert_matches_eager(function, x.requires_grad_(), compiled=torch.compile(function, backend="warmfuse"))
    assert [line for line in logged() if "the gradient of aten.renorm" in line]


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: F.adaptive_max_pool1d(x[None], 1), [0.0, 0, 0], [1, 0, 0]),
        (lambda x: x.clamp(0, 1), [math.nan], [0]),
        (lambda x: x.clamp(torch.ones(1), torch.ones(1)), [1.0], [1]),
        (torch.logit, [0.0, 1], [math.inf, math.inf]),
        (
            lambda x: F.embedding(torch.tensor([0, 1, 1, 1]), x[:, None], scale_grad_by_freq=True),
            [5.0, 6, 7],
            [1, 1, 0],
        ),
    ],
)
def test_a_known_gradient(function, x, expected):
    x = torch.tensor(x, requires_grad=True)
    strict(function)(x).sum().backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize(
    ("lookup", "expected"),
    [
        (lambda w, ids: F.embedding(ids, w, padding_idx=0, sparse=True), [0, 3, 0]),
        (lambda w, ids: w.gather(0, ids[:, None], sparse_grad=True), [1, 3, 0]),
    ],
)
def test_a_sparse_gradient_is_left_to_pytorch(lookup, expected):
    w, ids = torch.randn(3, 1, requires_grad=True), torch.tensor([0, 1, 1, 1])
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="sparse gradient"):
        strict(lookup)(w, ids)
    torch.compile(lookup, backend="warmfuse")(w, ids).sum().backward()
    assert w.grad.is_sparse and w.grad.to_dense().flatten().tolist() == expected
    with torch.no_grad():
        assert torch.equal(strict(lookup)(w, ids), lookup(w, ids))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch lacks it")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pytorchs_own_loss_in_chunks(reduction):
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True)

    def function(x, table, bias, target, weight):
        return F.linear_cross_entropy(
            x, table, target, linear_bias=bias, weight=weight, reduction=reduction, ignore_index=2, options=options
        )

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(4, 3), (5, 3), (5,)]]
    assert_matches_eager(function, *leaves, torch.tensor([1, 2, 4, 1]), torch.rand(5))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("options", [{"size": (3, 9), "align_corners": True}, {"scale_factor": (0.45, 1.3)}], ids=str)
def test_interpolation_with_antialiasing(mode, options):
    x = torch.randn(2, 3, 8, 6, requires_grad=True)
    assert_matches_eager(lambda x: F.interpolate(x, mode=mode, antialias=True, **options), x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_interpolation_by_factors_that_the_sizes_round_away(mode):
    x = torch.randn(1, 2, 10, 10, requires_grad=True)
    assert_matches_eager(lambda x: F.interpolate(x, scale_factor=(1.05, 2.09), mode=mode), x)


def test_a_product_with_a_factor_of_zero_hides_its_nan():
    x, a = torch.randn(3, 3, requires_grad=True), torch.full((3, 3), math.nan, requires_grad=True)
    assert_matches_eager(lambda x, a: (x.addmm(a, x, beta=2, alpha=0), x[0].addmv(a, x[1], alpha=0)), x, a)
