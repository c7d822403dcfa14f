"""Mixtures of experts: grouped matmuls, and the counting of their groups."""

import pytest
import torch
import torch.nn.functional as F
import warmfuse as wf

FORMS = [([24, 8], [3, 8, 16]), ([3, 16, 8], [8, 24]), ([8, 24], [24, 16]), ([3, 8, 16], [3, 16, 8])]


def compiled(function):
    return torch.compile(function, backend="warmfuse_strict", fullgraph=True)


def operands(left, right, dtype):
    """Small integers, whose products and gradients are exact."""
    a, b = (torch.randint(-2, 3, shape).to(dtype).requires_grad_() for shape in (left, right))
    return a, b, None if a.dim() == b.dim() == 3 else torch.tensor([8, 8, 24], dtype=torch.int32)


@pytest.mark.parametrize(("left", "right"), FORMS)
def test_grouped_mm_of_warmfuse_is_pytorchs(left, right):
    a, b, offs = operands(left, right, torch.float32)
    ours = [None if each is None else wf.from_dlpack(each.detach()) for each in (a, b, offs)]
    found = wf.nn.functional.grouped_mm(ours[0], ours[1], offs=ours[2])
    assert found.tolist() == F.grouped_mm(a, b, offs=offs).tolist()


def test_grouped_mm_refuses_a_bias():
    with pytest.raises(wf.Error, match="grouped_mm: takes no bias"):
        wf.nn.functional.grouped_mm(wf.ones(2, 2, 2), wf.ones(2, 2, 2), bias=wf.ones(2))


@pytest.mark.parametrize(("left", "right"), FORMS)
def test_a_compiled_grouped_mm_has_eager_modes_values_and_gradients(left, right):
    a, b, offs = operands(left, right, torch.bfloat16)
    found, expected = compiled(F.grouped_mm)(a, b, offs=offs), F.grouped_mm(a, b, offs=offs)
    seed = torch.randint_like(expected, -2, 3)
    results = [[each, torch.autograd.grad(each, [a, b], seed)] for each in (found, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_bad_offset_is_an_error():
    a, b, offs = operands(*FORMS[0], torch.bfloat16)
    with pytest.raises(wf.Error, match="grouped_mm: an offset"):
        compiled(F.grouped_mm)(a, b, offs=offs + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histc_counts_as_eager_mode_does_on_the_edges_of_bins(dtype):
    def counts(x):
        experts = [torch.histc(x.round(), count, 0, count - 1) for count in (2, 8, 60)]
        return *experts, torch.histc(x, 7, -0.3, 4.6), torch.histc(x, 49, 0, 49)

    x = torch.cat([torch.arange(-20, 620, dtype=dtype) / 10, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    torch.testing.assert_close(compiled(counts)(x), counts(x), rtol=0, atol=0)
