"""A compiled call as one node of PyTorch's autograd graph."""

import gc

import pytest
import torch
import torch.nn.functional as F
import warmfuse as wf
from comparison import assert_matches_eager, gradients
from torch.utils.checkpoint import checkpoint


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def strict(function, **options):
    return torch.compile(function, backend="warmfuse_strict", fullgraph=True, **options)


def layers(x, a, b):
    return F.gelu(x @ a) @ b


def test_a_call_is_one_node():
    args = leaf(4, 5), leaf(5, 6), leaf(6, 2)
    result = strict(layers)(*args)
    leaves = [node.variable for node, _ in result.grad_fn.next_functions]
    assert sorted(map(id, leaves)) == sorted(map(id, args))


def attend(x, w):
    q, k, v = (x @ w).unflatten(-1, (3, 1, -1)).movedim(1, 0).unbind(0)
    return F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in (q, k, v)), is_causal=True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (layers, [(2, 3), (3, 4), (4, 2)]),
        (attend, [(3, 2), (2, 6)]),
        (lambda x, y: ((z := (x * y).exp()), z.sin().sum(), x + y), [(3,), (3,)]),
        (lambda x, w: F.layer_norm(x, [4], w).softmax(-1), [(2, 4), (4,)]),
    ],
)
def test_first_and_second_derivatives_match_differences(function, shapes):
    args = [leaf(*shape, dtype=torch.float64) for shape in shapes]
    compiled = strict(function)
    assert torch.autograd.gradcheck(compiled, args)
    assert torch.autograd.gradgradcheck(compiled, args)


def test_a_penalty_on_the_second_derivative_trains():
    def penalised(function, x, a, b):
        u = function(x, a, b)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad((u + slope * u - curve).square().mean(), (a, b))

    args = [leaf(*shape, dtype=torch.float64) for shape in [(7, 2), (2, 5), (5, 1)]]
    torch.testing.assert_close(penalised(strict(layers), *args), penalised(layers, *args))


def test_a_whole_step_may_be_compiled_with_its_optimizer():
    def train(wrap):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 3), torch.randn(5, 4)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            model(x).tanh().square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step()
        return model.state_dict()

    torch.testing.assert_close(train(torch.compile(backend="warmfuse_strict")), train(lambda step: step))


def test_a_retained_graph_runs_again_and_a_freed_one_does_not():
    x = leaf(3)
    y = strict(lambda x: x.sin().sum())(x)
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad, 2 * x.cos())
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_an_input_that_the_used_results_do_not_depend_on_gets_no_gradient():
    a, b, c = leaf(3), leaf(3), leaf(3)
    first, _, constant = strict(lambda a, b, c: (a.exp(), b.exp(), c.detach() + 1))(a, b, c)
    first.sum().backward()
    assert a.grad is not None and b.grad is None and c.grad is None
    assert not constant.requires_grad


def test_calls_may_overlap_before_their_backward_passes():
    compiled = strict(lambda h, w: (h @ w).tanh())

    def unrolled(cell, h, w):
        for _ in range(4):
            h = cell(h, w)
        return gradients(h, w)

    args = torch.randn(2, 3), leaf(3, 3)
    torch.testing.assert_close(unrolled(compiled, *args), unrolled(lambda h, w: (h @ w).tanh(), *args))


def test_saved_values_are_freed_by_the_backward_pass_or_with_the_result():
    gc.collect()
    before = wf.stats().leases_live
    compiled, args = strict(layers), (leaf(4, 5), leaf(5, 6), leaf(6, 2))
    kept, dropped = compiled(*args), compiled(*args)
    assert wf.stats().leases_live == before + 2
    kept.sum().backward()
    del dropped
    assert wf.stats().leases_live == before


def test_grad_modes_inside_the_function():
    def function(x):
        with torch.no_grad():
            scale, row = x.norm(), x[0]
            with torch.enable_grad():
                shift = x.sin()
        return x / scale + shift + row.detach() + x.data

    assert_matches_eager(function, leaf(2, 3))
    x = leaf(2, 3)
    with torch.no_grad():
        assert not strict(function)(x).requires_grad
        assert strict(torch.enable_grad()(lambda x: x * 2))(x).requires_grad
    with torch.inference_mode():
        torch.testing.assert_close(strict(function)(x), function(x))
    assert torch.is_grad_enabled()


def test_autocast_inside_and_around_the_function():
    def function(x, w, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, w, bias), torch.einsum("ij,kj->ik", x, w), F.mse_loss(x @ w.t(), bias.expand(4, 6))

    args = leaf(4, 5), leaf(6, 5), leaf(6)
    assert_matches_eager(function, *args, rtol=0.03, atol=0.06)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_eager(F.linear, *args, rtol=0.03, atol=0.06)


def test_a_checkpoint_saves_less():
    def block(x, w):
        return ((x @ w).sin() @ w).sin() @ w

    def saved_by(function):
        args = leaf(64, 8), leaf(8, 8)
        compiled = assert_matches_eager(function, *args, rtol=1e-4, atol=1e-3)
        before = wf.stats().saved_bytes
        result = compiled(*args)
        return wf.stats().saved_bytes - before, result

    assert saved_by(lambda x, w: checkpoint(block, x, w, use_reentrant=False))[0] < saved_by(block)[0]


KINKS = [-6.0, -3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 3.0, 6.0, -100.0, 100.0]
KINKED = (
    "relu relu6 hardtanh hardsigmoid hardswish hardshrink softshrink leaky_relu elu selu celu softsign mish logsigmoid"
)


@pytest.mark.parametrize("name", KINKED.split())
def test_gradients_at_kinks_and_far_out(name):
    assert_matches_eager(lambda x: getattr(F, name)(x), torch.tensor(KINKS, requires_grad=True))


def test_the_cross_entropy_of_saturated_probabilities():
    p = torch.tensor([0, 0, 1, 1, 1e-20, 0.3], requires_grad=True)
    assert_matches_eager(lambda p, t: F.binary_cross_entropy(p, t, reduction="none"), p, torch.tensor([0.0, 1] * 3))


def test_gradients_where_a_formula_has_a_special_case():
    def function(x, y):
        return torch.sinc(x), torch.xlogy(x, y), torch.special.xlog1py(x, y - 1)

    assert_matches_eager(function, torch.tensor([0.0, 0, 0, 2], requires_grad=True), torch.tensor([0.0, -1, 3, 3]))
