"""`_foreach` ops, compiled optimizer steps, and writes that reach PyTorch's tensors without a copy."""

import copy
import weakref

import pytest
import torch
import warmfuse as wf
from comparison import assert_matches_eager, strict
from torch import nn


def operands(*shapes, tracked=False):
    return [(torch.rand(shape) + 0.5).requires_grad_(tracked) for shape in shapes]


def foreach_ops(a, b, c, suffix):
    def op(name, first, *args, **kwargs):
        first = [each.clone() for each in first] if suffix else first
        return getattr(torch, f"_foreach_{name}{suffix}")(first, *args, **kwargs) or first

    return [
        *(op(name, a) for name in ("sqrt", "neg", "reciprocal", "abs", "sign", "exp", "tanh", "round")),
        *(op(name, a, other) for name in ("add", "div", "maximum", "clamp_max", "pow") for other in (b, 0.9, [1, 0.7])),
        op("sub", a, b, alpha=0.3),
        op("minimum", a, b),
        op("mul", a, c[1].detach().sum()) if suffix else [],
        *(op("lerp", a, b, weight) for weight in (c, 0.1)),
        *(op(name, a, b, c, value) for name in ("addcmul", "addcdiv") for value in (-2, [0.5, 3])),
    ]


@pytest.mark.parametrize("suffix", ["", "_"])
def test_foreach_ops_match_eager(suffix):
    lists = [operands((3, 2), (4,), tracked=not suffix) for _ in range(3)]
    assert_matches_eager(lambda a, b, c: foreach_ops(a, b, c, suffix), *lists)


def test_foreach_ops_that_reduce_or_overwrite():
    def function(a, b, c):
        found = torch._foreach_norm(a), torch._foreach_norm(a, 1), torch._foreach_pow(0.9, a)
        torch._foreach_copy_(b, a)
        torch._foreach_zero_(c)
        return found

    assert_matches_eager(function, *(operands((3, 2), (5,)) for _ in range(3)))


@pytest.mark.parametrize(
    ("kind", "options", "lr"),
    [
        (torch.optim.AdamW, dict(foreach=True, amsgrad=True), 0.01),
        (torch.optim.AdamW, dict(foreach=False), torch.tensor(0.01)),
        (torch.optim.SGD, dict(foreach=True, momentum=0.9, weight_decay=0.1), 0.01),
    ],
)
def test_a_step_with_clipping_matches_eager_and_is_replayed_at_any_learning_rate(kind, options, lr):
    ours = nn.Linear(40, 30)
    theirs = copy.deepcopy(ours)
    optimizers = [kind(model.parameters(), lr=copy.deepcopy(lr), **options) for model in (ours, theirs)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]

    def update(model, optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=options["foreach"])
        optimizer.step()

    updates = torch.compile(update, backend="warmfuse_strict"), update
    address = ours.weight.data_ptr()
    for index in range(6):
        x, before = torch.randn(4, 40), wf.stats()
        with torch.compiler.set_stance("fail_on_recompile" if index > 2 else "default"):
            for model, optimizer, schedule, each in zip((ours, theirs), optimizers, schedules, updates, strict=True):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                each(model, optimizer)
                schedule.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    after = wf.stats()
    assert after.replays - before.replays == 2 and after.misses == before.misses
    assert ours.weight.data_ptr() == address


def test_an_update_is_one_loop_that_needs_no_memory():
    def update(weights, moments, gradients):
        torch._foreach_lerp_(moments, gradients, 0.1)
        torch._foreach_addcdiv_(weights, moments, torch._foreach_sqrt(gradients), -0.5)

    lists = [operands((300, 200)) for _ in range(3)]
    compiled = assert_matches_eager(update, *lists)
    before = wf.stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*lists)
    assert wf.stats().launches - before.launches == 1
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_a_write_in_place_spares_what_was_read_before_it():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old.t())
        return old

    compiled = assert_matches_eager(swap, torch.randn(4, 4), torch.randn(4, 4))
    assert_matches_eager(swap, torch.randn(4, 4), torch.randn(4, 4), compiled=compiled)
    assert_matches_eager(swap, torch.randn(4, 4).t(), torch.randn(4, 8)[:, ::2], compiled=compiled)


def test_a_write_reaches_memory_that_is_not_aligned():
    compiled = torch.compile(lambda x: x.add_(1), backend="warmfuse")
    compiled(torch.zeros(4))
    x = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    compiled(x)
    assert x.tolist() == [1] * 4


def test_autograd_hears_of_a_write_in_place_and_the_tensor_is_not_kept():
    double = strict(lambda x: x.mul_(2))
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    double(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    storage = weakref.ref(x.untyped_storage())
    del x, loss
    assert storage() is None


def test_a_bad_index_leaves_the_tensors_as_they_were():
    def function(x, y, index):
        x.add_(1)
        y.add_(x[index])

    x, y = torch.zeros(3), torch.zeros(2)
    with pytest.raises(wf.Error):
        strict(function)(x, y, torch.tensor([0, 7]))
    assert x.tolist() + y.tolist() == [0] * 5
