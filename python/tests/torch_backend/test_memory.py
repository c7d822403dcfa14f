"""Strides, aliasing and in-place ops."""

import programs
import pytest
import torch
from comparison import assert_matches_eager, copy_of, gradients


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def strict(function):
    return torch.compile(function, backend="warmfuse_strict", fullgraph=True)


RESULTS = {
    "the input": lambda x: x,
    "a view of the input": lambda x: x.transpose(0, 1)[1:, ::2],
    "a detached input": lambda x: (x.detach(), x + 1),
    "one result twice": lambda x: (y := x.exp(), y),
    "a result and views of it": lambda x: (y := x.exp(), y[0], y.flatten(), y.expand(2, -1, -1, -1)),
    "equal results": lambda x: (x.exp(), x.exp(), torch.zeros(3), torch.zeros(3)),
    "copies of the input": lambda x: (x.clone(), x * 1, x.flip(0), x.repeat(1, 1, 1)),
    "a permuted result": lambda x: x.permute(2, 0, 1).sin(),
    "a contiguous result": lambda x: x.permute(2, 0, 1).contiguous(),
    "channels last": lambda x: x[None].contiguous(memory_format=torch.channels_last) + 1,
    "a constant": lambda x: (torch.tensor([1.0, 2.0]), x + torch.tensor(2.0)),
    "named results": lambda x: x.max(1),
    "integers and sizes": lambda x: (x.argmax(), x > 0, x.shape, x.numel()),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_have_the_layout_and_aliasing_of_eager(name):
    assert_matches_eager(RESULTS[name], leaf(2, 3, 4))


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[1:, ::2], lambda x: x[:1].expand(3, -1), lambda x: x[:0], lambda x: x[1, 1]]
)
def test_inputs_may_have_any_strides(view):
    assert_matches_eager(lambda x: (x.sin() * 2, x.sum()), view(torch.randn(4, 6)).requires_grad_())


def test_a_result_may_be_changed_without_changing_the_next_call():
    function = strict(lambda x: (torch.tensor([1.0, 2.0]), torch.ones(2), x + 1))
    for _ in range(3):
        results = function(torch.zeros(2))
        assert [each.tolist() for each in results] == [[1, 2], [1, 1], [1, 1]]
        for each in results:
            each.add_(5)


VIEWS = {
    "whole": lambda y: y,
    "row": lambda y: y[-1],
    "slice": lambda y: y[:, 1:-1],
    "stepped slice": lambda y: y[::2, 1::2],
    "transposed": lambda y: y.t()[1:],
    "permuted": lambda y: y.view(2, 2, 4).permute(2, 0, 1)[1],
    "diagonal": lambda y: y.diagonal(1),
    "narrowed": lambda y: y.narrow(1, -3, 2),
    "windows": lambda y: y.unfold(0, 2, 2)[1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_through_a_view_reaches_the_other_views(name):
    def function(x, w):
        y = x + 1
        earlier = y[:, 2]
        before = earlier * 2
        VIEWS[name](y).add_(w).sigmoid_()
        return before, earlier * 2, y

    assert_matches_eager(function, leaf(4, 4), leaf())


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_reaches_the_input(name):
    def function(x, w):
        VIEWS[name](x).add_(1)
        return x * w, x[0]

    assert_matches_eager(function, torch.randn(4, 4), leaf(4))


def test_assignments_by_index_and_mask():
    def function(x, rows, values):
        y = x.clone()
        y[rows] = values
        y[y < 0] = 0.5
        y[:, -1] = 7
        y[rows, rows] += 1
        return y

    assert_matches_eager(function, leaf(4, 5), torch.tensor([3, -3]), leaf(2, 5))


def test_a_fill_takes_negative_and_repeated_indices():
    assert_matches_eager(lambda x, columns: x.index_fill(1, columns, 2), leaf(2, 4), torch.tensor([0, 0, -1]))


def test_an_empty_result_may_grow():
    out = strict(lambda: torch.empty(0))()
    assert torch.add(torch.ones(2), 1, out=out).tolist() == [2, 2]


def test_a_new_tensor_gains_the_history_of_what_is_written_to_it():
    def function(x):
        y = torch.zeros(3, 4)
        for row in range(2):
            y[row] = x * row
        return y

    assert_matches_eager(function, leaf(4))


def test_an_input_with_a_history_gains_that_of_the_write():
    def step(x, w):
        x.mul_(w).add_(1)
        return x.sum()

    def run(function, x, w):
        y = x * 2
        total = function(y, w)
        return y, gradients([total, y], [x, w])

    args = leaf(3), leaf(3)
    torch.testing.assert_close(run(strict(step), *copy_of(args)), run(step, *copy_of(args)))


def test_a_write_without_gradients_keeps_the_history():
    def function(x, w):
        y = x + 1
        with torch.no_grad():
            y.clamp_(-0.5, 0.5)
            w.mul_(2)
        y.detach()[0] = 3
        return y * w

    assert_matches_eager(function, leaf(5), leaf(5))


def test_in_place_changes_of_shape():
    assert_matches_eager(lambda x: (x + 1).unsqueeze_(0).transpose_(0, 2).squeeze_(2).mul_(2), leaf(2, 3))


def test_batch_norm_updates_its_statistics():
    ours, theirs = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    compiled = strict(ours)
    for _ in range(3):
        x = leaf(8, 3)
        found = [gradients(model(x), [x, *model.parameters()]) for model in (compiled, theirs)]
        torch.testing.assert_close(*found)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def write_one_read_other(a, b):
    a.add_(1)
    return b * 2


def test_inputs_that_overlap_see_each_others_writes():
    x = torch.zeros(4)
    assert strict(write_one_read_other)(x[:3], x[1:]).tolist() == [2, 2, 0]


def test_inputs_that_overlap_only_in_a_later_call(logged):
    compiled = torch.compile(write_one_read_other, backend="warmfuse")
    assert compiled(torch.zeros(3), torch.zeros(3)).tolist() == [0, 0, 0]
    for _ in range(2):
        x = torch.zeros(4)
        assert compiled(x[:3], x[1:]).tolist() == [2, 2, 0]
    assert len(logged()) == 1


@pytest.mark.parametrize("changed", ["input", "result"])
def test_a_change_to_what_the_backward_reads_is_detected(changed):
    x, w = torch.randn(8, 8), leaf(8, 8)
    y = strict(lambda x, w: (x @ w).tanh())(x, w)
    with torch.no_grad():
        (x if changed == "input" else y).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_the_backward_does_not_read_may_change():
    x, w = torch.randn(3), leaf(3)
    y = strict(lambda x, w: x + 2 * w)(x, w)
    x.zero_()
    y.mul_(3).sum().backward()
    assert w.grad.tolist() == [6, 6, 6]


UNREAD = {
    "a term": lambda x, w: (x + w[0]).tanh(),
    "a scaled factor": lambda x, w: ((x - 0.5) / 2 @ w).tanh(),
    "a target": lambda x, w: (w[0] - x).square(),
    "a gate": lambda x, w: x * 2 @ w.sigmoid(),
    "a row": lambda x, w: (x[0] + w).sin(),
    "a mask": lambda x, w: w.masked_fill(x > 0, 0).exp(),
    "rounded operands": lambda x, w: (x.bfloat16() @ w.bfloat16()).float().sin(),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", UNREAD)
def test_an_input_that_eagers_backward_does_not_read_may_be_refilled_unseen(name, order):
    def run(function, x, w):
        y = function(x, w)
        x.numpy()[:] = 5
        if order == 2:
            y = torch.autograd.grad(y.square().sum(), w, create_graph=True)
        return gradients(y, w)

    args, tolerance = (torch.randn(4, 4), leaf(4, 4)), 0.05 if name == "rounded operands" else 1e-4
    found, expected = (run(function, *copy_of(args)) for function in (strict(UNREAD[name]), UNREAD[name]))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_an_input_may_change_later_in_the_function_if_only_its_new_value_is_read_again():
    def function(x, w):
        y = (x + w).sin().i0()
        x.mul_(2)
        return y * x

    assert_matches_eager(function, torch.randn(3), leaf(3), compiled=torch.compile(function, backend="warmfuse"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_a_random_function_of_views_and_writes(seed):
    programs.check(seed)


def test_gradients_share_no_memory():
    a, b, seed = leaf(3), leaf(3), torch.ones(3)
    function = strict(lambda a, b: (a + b) * 2 + a.detach())
    for _ in range(2):
        function(a, b).backward(seed)
    assert a.grad.tolist() == b.grad.tolist() == [4, 4, 4]
    a.grad = None
    strict(lambda a: a + 1)(a).backward(seed)
    a.grad.zero_()
    assert seed.tolist() == [1, 1, 1]
