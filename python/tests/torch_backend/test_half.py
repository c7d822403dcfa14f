"""In float16 and bfloat16 an op computes in float32, from its operands as they were given, and rounds once."""

import pytest
import torch
import torch.nn.functional as F
from cases import BINARY, SHAPED, TERNARY, UNARY
from comparison import strict, tensors_in

HALVES = (torch.float16, torch.bfloat16)
#: Squares and sums of the large ones overflow in float16, and those of the small ones vanish.
FILLS = [[6e4, -6e4, 300, -255, 1], [6e-8, 1e-4, -1e-4, 0.3, 0], [-12, -2.7, -0.7, 0.3, 1.3, 11]]


def assert_rounded_once(got, eager, wide):
    """Eager mode itself rounds some ops more often, and its result is as good."""
    assert got.dtype == eager.dtype
    if not got.is_floating_point():
        assert torch.equal(got, eager)
        return
    info = torch.finfo(got.dtype)
    noise = 1e-6 * wide.nan_to_num(0, 0, 0).abs().max().item() + info.tiny * info.eps
    fits = [torch.isclose(got.double(), each.double(), info.eps, noise, True) for each in (eager, wide.to(got.dtype))]
    wrong = ~(fits[0] | fits[1])
    assert not wrong.any(), torch.stack([got, eager, wide], -1)[wrong].tolist()


def check(function, make_args):
    both = strict(lambda first, second: [function(*first), function(*second)])
    for values in FILLS:
        given = make_args(torch.tensor(values))
        halves = [[each.to(dtype) for each in given] for dtype in HALVES]
        for found, args in zip(both(*halves), halves, strict=True):
            results = found, function(*args), function(*(each.float() for each in args))
            for got, eager, wide in zip(*map(tensors_in, results), strict=True):
                assert_rounded_once(got, eager, wide)


@pytest.mark.parametrize("name", UNARY | BINARY | TERNARY)
def test_an_elementwise_op(name):
    count = 1 if name in UNARY else 2 if name in BINARY else 3
    check((UNARY | BINARY | TERNARY)[name], lambda values: [values[torch.randint(5, [200])] for _ in range(count)])


@pytest.mark.parametrize("name", SHAPED)
def test_an_op_on_whole_tensors(name):
    check(SHAPED[name], lambda values: [values[torch.randint(len(values), (2, 4, 6))] for _ in range(2)])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_wider_operand_without_dimensions_is_not_rounded_first(dtype):
    def function(x, big, odd):
        return (
            *(x * big, x * 131072.0, x / odd, x.clone().div_(odd), torch.add(x, big, alpha=0.001)),
            *(
                torch.div(x, odd, rounding_mode="trunc"),
                torch.fmod(x, odd),
                torch.xlogy(x, big),
                x.lerp(x / 2, 1 / 257),
            ),
        )

    x, others = torch.tensor([0.125, 0, 256, 512], dtype=dtype), (torch.tensor(131072.0), torch.tensor(257))
    for got, wide in zip(strict(function)(x, *others), function(x.float(), *others), strict=True):
        assert torch.equal(got, wide.to(dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_an_op_that_is_given_its_dtype(dtype):
    def function(x):
        ops = (torch.sum, torch.mean, torch.nansum, torch.cumsum, F.softmax, F.log_softmax)
        return [op(x, dim=0, dtype=dtype) for op in ops]

    x = torch.tensor([1e5, -99992])
    found = strict(function)(x)
    assert found[1] == 4
    torch.testing.assert_close(found, function(x), equal_nan=True)
