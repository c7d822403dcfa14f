import gc
import math
import threading
import weakref

import pytest
import torch
import warmfuse as wf
from warmfuse.autograd import Function, grad

MODES = pytest.mark.parametrize("wrap", [lambda body: body, wf.jit], ids=["eager", "compiled"])


def leaf(*values):
    return wf.tensor(values, dtype=wf.float64, requires_grad=True)


@MODES
def test_a_pass_from_several_tensors_does_not_go_into_their_gradients(wrap):
    x, seed = leaf(1.0, 2.0), leaf(1.0, 1.0)

    def step():
        squares = x * x
        wf.autograd.backward([squares, x * 3, x.sum()], [squares, seed, None])

    wrap(step)()
    assert x.grad.tolist() == [2 + 3 + 1, 16 + 3 + 1] and seed.grad is None
    with pytest.raises(wf.Error, match="does not depend on any tensor that requires a gradient"):
        wf.autograd.backward([x.sum(), wf.ones(())])
    with pytest.raises(wf.Error, match="2 tensors cannot have 1 gradients"):
        wf.autograd.backward([x, x], [seed])


@MODES
def test_derivatives_of_higher_orders(wrap):
    x = leaf(2.0)
    (first,) = grad(wrap(lambda: x**4)().sum(), x, create_graph=True)
    (second,) = grad(first.sum(), [x], create_graph=True)
    second.backward()
    assert (first.item(), second.item(), x.grad.item()) == (32, 48, 48)


@pytest.mark.parametrize("compiled", ["nothing", "each half", "all"])
@pytest.mark.parametrize("target", range(4))
@pytest.mark.parametrize("by_backward", [False, True])
def test_a_pass_to_some_inputs_fills_the_retained_gradients_on_its_way(by_backward, target, compiled):
    def run(library, wrap_half, wrap_all):
        def retained(*tensors):
            for each in tensors:
                each.retain_grad()
            return tensors

        def step(x, w):
            h, aside = wrap_half(lambda: retained(x * 2, w * 5))()
            k, further_aside = wrap_half(lambda: retained(h * 3, aside * 11))()
            loss, wanted = (k * 7 + further_aside).sum(), [x, h, k, aside][target]
            loss.backward(inputs=[wanted]) if by_backward else library.autograd.grad(loss, wanted)
            return x, w, h, k, aside, further_aside

        tensors = wrap_all(step)(*(library.ones(1, requires_grad=True) for _ in range(2)))
        return [None if each.grad is None else each.grad.item() for each in tensors]

    wraps = [wf.jit if compiled == part else lambda body: body for part in ("each half", "all")]
    assert run(wf, *wraps) == run(torch, lambda body: body, lambda body: body)


def test_a_hook_off_the_way_to_the_inputs_is_not_called():
    x, w, seen = leaf(1.0), leaf(1.0), []
    h, aside = wf.jit(lambda: (x * 2, w * 5))()
    h.register_hook(lambda _: seen.append("h"))
    aside.register_hook(lambda _: seen.append("aside"))
    grad((h + aside).sum(), x)
    assert seen == ["h"]


@MODES
def test_a_checkpoint_leaves_a_batch_norms_statistics_as_they_are_without_it(wrap):
    x = wf.arange(8.0).reshape(4, 2).requires_grad_()
    plain, thrifty = wf.nn.BatchNorm1d(2), wf.nn.BatchNorm1d(2)
    plain(x).square().sum().backward()
    wrap(lambda: wf.utils.checkpoint.checkpoint(thrifty, x).square().sum())().backward()
    assert thrifty.num_batches_tracked.item() == 1
    wf.testing.assert_close(thrifty.state_dict(), plain.state_dict())


def test_grad_takes_seeds_and_unused_inputs():
    x, unused = leaf(1.0, 2.0), leaf(0.0)
    y = x * x
    seed = wf.tensor([1.0, 10.0])
    slope, nothing = grad([y, y.sum()], [x, unused], [seed, None], retain_graph=True, allow_unused=True)
    assert (slope.tolist(), nothing, x.grad) == ([4, 44], None, None)
    with pytest.raises(wf.Error, match="allow_unused"):
        grad(y, unused, seed)


def test_gradients_accumulate_until_cleared():
    x = leaf(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    x.grad = None
    assert x.grad is None
    with pytest.raises(wf.Error, match="retain_graph"):
        y.backward()


def test_grad_modes_nest_and_survive_exceptions():
    x = leaf(1.0)
    with pytest.raises(KeyError), wf.no_grad():
        with wf.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        raise KeyError
    with wf.set_grad_enabled(False):
        assert not wf.is_grad_enabled()
    assert not wf.set_grad_enabled(False)(wf.is_grad_enabled)()
    assert wf.is_grad_enabled()
    wf.set_grad_enabled(False)
    assert not wf.is_grad_enabled()
    wf.set_grad_enabled(True)


def test_a_mode_stays_in_its_generator_and_its_thread():
    @wf.no_grad()
    def modes():
        yield wf.is_grad_enabled()
        yield wf.is_grad_enabled()

    assert [(inside, wf.is_grad_enabled()) for inside in modes()] == [(False, True)] * 2
    seen = []
    with wf.no_grad():
        thread = threading.Thread(target=lambda: seen.append(wf.is_grad_enabled()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_autocast():
    x = wf.ones(2, 2, requires_grad=True)
    with wf.autocast("cpu", dtype=wf.bfloat16):
        y = x @ x
        with wf.autocast(enabled=False):
            assert (x @ x).dtype == wf.float32
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, wf.is_autocast_enabled()) == (wf.bfloat16, wf.float32, False)
    with pytest.raises(wf.Error, match="bfloat16"):
        wf.autocast("cuda", wf.float64)


@MODES
def test_hooks_see_and_replace_gradients(wrap):
    x, seen = leaf(1.0), []
    handle = x.register_hook(lambda g: seen.append(g.item()))

    def step():
        y = x * 3
        y.register_hook(lambda g: g * 10)
        y.backward()

    wrap(step)()
    handle.remove()
    wrap(step)()
    assert (seen, x.grad.item()) == ([30], 60)


@pytest.mark.parametrize(
    ("hook", "error"), [(lambda g: 1 / 0, ZeroDivisionError), (lambda g: 1, TypeError), (lambda g: g[0], wf.Error)]
)
def test_a_hooks_error_reaches_the_caller(hook, error):
    x = leaf(1.0)
    x.register_hook(hook)
    with pytest.raises(error):
        (x * 2).backward()
    assert x.grad is None
    assert wf.is_grad_enabled()


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, scale, x):
        result = wf.tensor([math.exp(scale * value) for value in x.tolist()], dtype=x.dtype)
        ctx.scale = scale
        ctx.save_for_backward(result)
        assert ctx.needs_input_grad == (False, True)
        return result

    @staticmethod
    def backward(ctx, gradient):
        (result,) = ctx.saved_tensors
        return None, gradient * result * ctx.scale


class Cube(Function):
    @staticmethod
    def forward(x):
        return x**3, x.floor(), "text"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], None)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, *others):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


@MODES
def test_a_custom_function_has_a_second_derivative(wrap):
    x = leaf(0.5)
    (first,) = grad(wrap(ScaledExp.apply)(2, x), x, create_graph=True)
    assert (first.item(), grad(first, x)[0].item()) == pytest.approx((2 * math.e, 4 * math.e))

    cube, floor, text = wrap(Cube.apply)(x)
    (first,) = grad(cube, x, create_graph=True)
    assert (first.item(), grad(first, x)[0].item(), floor.requires_grad, text) == (0.75, 3, False, "text")


@pytest.mark.parametrize(
    ("result", "error"), [(lambda g: (g, g), wf.Error), (lambda g: 1.0, TypeError), (lambda g: g.sum(), wf.Error)]
)
def test_a_wrong_backward_is_an_error(result, error):
    class Wrong(Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: result(g))

    with pytest.raises(error, match="Wrong"):
        Wrong.apply(leaf(1.0)).backward()


def test_a_custom_functions_context_dies_with_its_graph():
    contexts = []

    class Noting(Function):
        @staticmethod
        def forward(ctx, x):
            contexts.append(weakref.ref(ctx))
            result = x.exp()
            ctx.save_for_backward(x, result)
            return result

    y = Noting.apply(leaf(1.0))
    gc.collect()
    assert contexts[0]() is not None
    del y
    assert contexts[0]() is None


def test_checkpoint_saves_less_and_gives_the_same_gradient():
    w = wf.randn(16, 16, requires_grad=True)
    x = wf.randn(64, 16)

    def block(x, *, layers):
        for _ in range(layers):
            x = (x @ w).tanh()
        return x, None

    plain = wf.jit(lambda: block(x, layers=4)[0].sum())
    recomputing = wf.jit(lambda: wf.checkpoint(block, x, layers=4)[0].sum())
    losses = plain(), recomputing()
    assert recomputing.stats().saved_bytes < plain.stats().saved_bytes
    assert wf.allclose(*(grad(loss, w)[0] for loss in losses), atol=1e-4)
