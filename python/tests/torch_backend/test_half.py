"""In float16 and bfloat16 an op computes in float32, from its operands as they were given, and rounds once."""

import pytest
import torch
import torch.nn.functional as F
from cases import BINARY, SHAPED, TERNARY, UNARY
from comparison import strict, tensors_in

HALVES = (torch.float16, torch.bfloat16)
#: Squares and sums of the large ones overflow in float16, and those of the small ones vanish.
FILLS = [[6e4, -6e4, 300, -255, 257, 1], [6e-8, 1e-4, -1e-4, 0.01, 0.3, 0], [-12, -2.7, -0.7, 0.3, 1.3, 11]]


def assert_rounded_once(name, got, eager, wide):
    """Eager mode itself rounds some ops more often, and its result is as good."""
    assert got.dtype == eager.dtype, name
    if not got.is_floating_point():
        assert torch.equal(got, eager), name
        return
    info = torch.finfo(got.dtype)
    noise = 1e-6 * wide.nan_to_num(0, 0, 0).abs().max().item() + info.tiny * info.eps
    fits = [torch.isclose(got.double(), each.double(), info.eps, noise, True) for each in (eager, wide.to(got.dtype))]
    wrong = ~(fits[0] | fits[1])
    assert not wrong.any(), (name, torch.stack([got, eager, wide], -1)[wrong].tolist())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("table", "count"), [(UNARY, 1), (BINARY, 2), (TERNARY, 3), (SHAPED, 2)], ids=range(4))
def test_every_op_at_the_edges_of_the_range(table, count, dtype):
    def every_op(*args):
        return [function(*args) for function in functions]

    functions, compiled = list(table.values()), strict(every_op)
    for values in map(torch.tensor, FILLS):
        args = [values[torch.randint(len(values), (2, 4, 6))].to(dtype) for _ in range(count)]
        if table is not SHAPED:
            args = [each.flatten().to(dtype) for each in torch.meshgrid([values] * count, indexing="ij")]
        results = compiled(*args), every_op(*args), every_op(*(each.float() for each in args))
        for name, *outcomes in zip(table, *results, strict=True):
            for got, eager, wide in zip(*map(tensors_in, outcomes), strict=True):
                assert_rounded_once(name, got, eager, wide)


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
