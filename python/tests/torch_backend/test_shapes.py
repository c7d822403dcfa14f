"""Shapes and numbers that change between calls, or depend on the data."""

import math

import pytest
import torch
import torch.nn.functional as F
import warmfuse as wf
from comparison import assert_matches_eager, strict
from torch._dynamo.testing import CompileCounterWithBackend


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_new_sizes_need_no_new_graph_and_no_new_kernel():
    def function(x, w):
        batch, time, width = x.shape
        h = F.linear(x + torch.arange(time)[:, None] / time, w).view(batch * time, width)
        h[1 : batch + 1] *= 2
        return h.softmax(-1), h.t()[:, : time // 2], batch * time

    counter = CompileCounterWithBackend("warmfuse_strict")
    compiled = torch.compile(function, backend=counter, dynamic=True, fullgraph=True)
    assert_matches_eager(function, leaf(3, 6, 8), leaf(8, 8), compiled=compiled)
    kernels = wf.stats().kernels_compiled + wf.stats().kernels_loaded
    for batch, time in [(4, 7), (2, 9), (3, 6)]:
        assert_matches_eager(function, leaf(batch, time, 8), leaf(8, 8), compiled=compiled)
    assert counter.frame_count == 1
    assert wf.stats().kernels_compiled + wf.stats().kernels_loaded == kernels


def test_a_shape_seen_before_is_not_recorded_again():
    compiled = torch.compile(lambda x: x.sin().sum(), backend="warmfuse_strict", dynamic=True)
    for size in (3, 4):
        compiled(leaf(size)).backward()
    before = wf.stats()
    for size in (3, 4, 3):
        compiled(leaf(size)).backward()
    after = wf.stats()
    assert (after.replays - before.replays, after.misses, after.backward_misses) == (
        3,
        before.misses,
        before.backward_misses,
    )


def test_numbers_that_change():
    def function(x, scale, count):
        return (x * scale + count)[:count], F.leaky_relu(x, scale), x * (scale / 2)

    compiled = torch.compile(function, backend="warmfuse_strict", fullgraph=True)
    for scale, count in [(0.5, 2), (0.25, 3), (2.0, 4), (0.5, 2)]:
        assert_matches_eager(function, leaf(6), scale, count, compiled=compiled)


def test_any_arithmetic_on_sizes():
    def function(x):
        n = len(x)
        numbers = n / 3, -n // 2, -n % 3, math.sqrt(n), n**-0.5, round(n / 2), math.ceil(n / 3), int(-n / 2), max(n, 6)
        return [x * number for number in numbers]

    compiled = torch.compile(function, backend="warmfuse_strict", dynamic=True, fullgraph=True)
    for size in (5, 7):
        assert_matches_eager(function, torch.arange(size), compiled=compiled)


def test_sizes_and_numbers_that_depend_on_the_data():
    def function(x):
        chosen = x[x.sum(1) > 0] * 2
        return chosen.exp(), x.masked_select(x > 1).sum() + (x > 0).sum().item(), (x < 0).nonzero()

    compiled = torch.compile(function, backend="warmfuse_strict", fullgraph=True)
    for shift in (0, 0.5, -100):
        assert_matches_eager(function, (torch.randn(6, 3) + shift).requires_grad_(), compiled=compiled)


def test_a_branch_on_the_data_breaks_the_graph():
    def function(x):
        y = x.sin()
        return y.exp() if y.sum() > 0 else y.neg_()

    compiled = torch.compile(function, backend="warmfuse_strict")
    for value in (1.0, -1.0):
        assert_matches_eager(function, torch.full((3,), value, requires_grad=True), compiled=compiled)


@pytest.mark.parametrize("order", [0, 1, 2.5])
def test_a_norm_of_nothing(order):
    assert_matches_eager(lambda x: torch.linalg.vector_norm(x, order), torch.zeros(0, requires_grad=True))


def assigned_by_mask(x, mask, values):
    x = x.clone()
    x[:, mask] = values
    return x


@pytest.mark.parametrize("shape", [(2, 2, 4), (2, 1), (4,), (1, 2, 1, 4)], ids=str)
def test_values_are_assigned_by_a_mask_without_reading_its_count(shape):
    x, values = (torch.randn(each, requires_grad=True) for each in ((2, 3, 4), shape))
    assert_matches_eager(assigned_by_mask, x, torch.tensor([True, False, True]), values)


@pytest.mark.parametrize("mask", [[True, True, True], [False, True, False]], ids=str)
def test_a_mask_must_choose_as_many_elements_as_there_are_values(mask):
    with pytest.raises(RuntimeError, match="not as many"):
        strict(assigned_by_mask)(torch.zeros(1, 3), torch.tensor(mask), torch.ones(2))


def test_a_result_in_another_layout_keeps_its_shape_when_it_has_no_elements():
    compiled = strict(torch.nonzero)  # Its result is laid out by columns.
    assert [compiled(x).shape for x in (torch.zeros(5, 3), torch.eye(5, 3))] == [(0, 2), (3, 2)]
