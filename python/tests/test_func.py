"""vmap, grad and the other transforms, against torch.func."""

import collections
import random

import numpy as np
import pytest
import torch
import warmfuse as wf
from torch.utils import _pytree as pytree

MODES = {
    "eager": lambda f: f,
    "always": wf.jit,
    "once": lambda f: wf.jit(f, capture="once"),
}
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def given_to(lib, tree):
    return pytree.tree_map_only(np.ndarray, lambda array: lib.from_numpy(array).clone(), tree)


def assert_same(ours, theirs):
    (actual, structure), (expected, wanted) = pytree.tree_flatten(ours), pytree.tree_flatten(theirs)
    assert structure == wanted
    for a, b in zip(actual, expected, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        assert a.requires_grad == b.requires_grad
        np.testing.assert_allclose(a.detach().numpy(), b.detach().clone().numpy(), rtol=1e-8, atol=1e-9, strict=True)


def compare(make, *args, mode="eager"):
    """`make(library)` gives the function."""
    function = MODES[mode](make(wf))
    for _ in range(2 if mode == "once" else 1):
        assert_same(function(*given_to(wf, args)), make(torch)(*given_to(torch, args)))
        args = pytree.tree_map_only(np.ndarray, lambda array: np.flip(array).copy(), args)


def written_in_part(lib, x, y):
    z = x * y
    z[1:, 0] = y[0, 1:]
    z[0].mul_(2)
    return z


def attended(lib, x, y):
    return lib.softmax(x @ y.T + lib.tril(y), -1) @ x


# Each takes two 3 by 3 matrices to one.
STEPS = [
    lambda lib, x, y: lib.tanh(x) * y + 1,
    lambda lib, x, y: x / (y * y + 1) - lib.sin(y),
    lambda lib, x, y: x @ y / 3,
    lambda lib, x, y: (y @ x[0])[:, None] @ x[1:2],
    lambda lib, x, y: x * (x[0] @ y[:, 1]),
    lambda lib, x, y: lib.relu(x) + lib.maximum(x, y * 0.7).T,
    lambda lib, x, y: lib.where(x > 0.1, lib.exp(-y * y), x),
    lambda lib, x, y: lib.log_softmax(x, 0) + y.mean(1),
    lambda lib, x, y: x.amax(1, keepdim=True) * y.cumsum(0),
    lambda lib, x, y: lib.cat([x[::2], y[:1]]).flip(1),
    lambda lib, x, y: y.gather(1, x.argsort(1)) + x.sort(0).values,
    lambda lib, x, y: y.scatter_add(0, x.argsort(0), x),
    lambda lib, x, y: lib.nn.functional.embedding(x.argmax(1), y) * x,
    lambda lib, x, y: x * y.detach() + x.var(),
    lambda lib, x, y: lib.nn.functional.linear(lib.nn.functional.gelu(x), y, y[0]),
    lambda lib, x, y: x * lib.nn.functional.cross_entropy(y, x.argmax(1)),
    written_in_part,
    attended,
]


def random_function(lib, rng, depth):
    """A function of two 3 by 3 matrices to one: some steps, or a transform of such a function."""
    if depth == 0:
        steps = rng.choices(STEPS, k=2)
        return lambda x, y: steps[1](lib, steps[0](lib, x, y), y)
    inner = random_function(lib, rng, depth - 1)
    which, axis, out = rng.randrange(2), rng.randrange(3), rng.randrange(-3, 3)
    func = lib.func

    def both(x):
        return lib.stack([x, lib.cos(x)], axis)

    def loss(x, y):
        return lib.sin(inner(x, y)).sum()

    return rng.choice(
        [
            lambda x, y: func.vmap(inner, (axis, None), out)(both(x), y).sum(out),
            lambda x, y: func.vmap(inner, (None, axis), out)(x, both(y)).select(out, 1),
            lambda x, y: func.vmap(inner, axis)(both(x), both(y)).mean(0),
            lambda x, y: func.vmap(lambda a: inner(a, y) * x)(lib.stack([x, y]))[1],
            lambda x, y: func.grad(loss, which)(x, y),
            lambda x, y: func.grad(lambda a: loss(a, x) * y.sum())(x),
            lambda x, y: func.jvp(inner, (x, y), (y, lib.cos(x)))[1],
            lambda x, y: func.jvp(lambda a: inner(x, a), (y,), (x,))[which],
            lambda x, y: func.vjp(inner, x, y)[1](x * y)[which],
            lambda x, y: func.jacrev(inner, which)(x, y)[axis, :, 1],
            lambda x, y: func.jacfwd(inner, which)(x, y)[:, axis, :, 0],
            lambda x, y: func.hessian(loss, which)(x, y).sum((0, 3)),
        ]
    )


@pytest.mark.parametrize("seed", range(18))
def test_random_compositions(seed):
    def make(lib):
        return random_function(lib, random.Random(seed), depth=1 + seed % 2)

    compare(make, numbers(3, 3, seed=seed), numbers(3, 3, seed=seed + 1000), mode=list(MODES)[seed % 3])


@pytest.mark.parametrize("seed", range(100, 104))
def test_backward_through_random_compositions(seed):
    def gradients(lib, mode):
        x, y = (given_to(lib, numbers(3, 3, seed=seed + i)).requires_grad_() for i in (0, 1000))
        (mode(random_function(lib, random.Random(seed), depth=1))(x, y).sin() + x * y).sum().backward()
        return x.grad, y.grad

    assert_same(gradients(wf, list(MODES.values())[seed % 3]), gradients(torch, MODES["eager"]))


@pytest.mark.parametrize("mode", MODES)
def test_per_sample_gradients_of_a_module(mode):
    def make(lib):
        model = lib.nn.Sequential(lib.nn.Linear(4, 5), lib.nn.ReLU(), lib.nn.Linear(5, 3))

        def loss(parameters, x, y):
            return lib.nn.functional.cross_entropy(lib.func.functional_call(model, parameters, x[None]), y[None])

        return lib.vmap(lib.func.grad_and_value(loss), in_dims=(None, 0, 0))

    shapes = {"0.weight": (5, 4), "0.bias": (5,), "2.weight": (3, 5), "2.bias": (3,)}
    parameters = {name: numbers(*shape) for name, shape in shapes.items()}
    compare(make, parameters, numbers(4, 4), np.array([0, 2, 1, 2]), mode=mode)


Pair = collections.namedtuple("Pair", "first second")


def of_trees(tree, scale, *, shift=0.0):
    return {"sum": tree["a"] * tree["b"][0] * scale + shift, "pair": Pair(tree["a"].sum(), tree["b"][0])}


def with_aux(tree, scale):
    return of_trees(tree, scale), [tree["a"] * 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda f: lambda t, s: f.vmap(of_trees, ({"a": 0, "b": None}, None))(t, 2.0, shift=1.0),
        lambda f: f.vmap(of_trees, ({"a": -1, "b": [None]}, None), {"sum": 1, "pair": Pair(0, None)}),
        lambda f: f.jacrev(with_aux, (1, 0), has_aux=True),
        lambda f: f.jacfwd(with_aux, 0, has_aux=True),
        lambda f: f.hessian(lambda t, s: (t["a"] * t["b"][0] * s * s).sum(), (0, 1)),
        lambda f: lambda t, s: f.jvp(with_aux, (t, s), (t, s), has_aux=True),
        lambda f: lambda t, s: f.vjp(of_trees, t, s)[1](of_trees(t, s)),
        lambda f: f.grad(lambda t, s: (t["a"].sum(), {"s": s + 1}), (0,), has_aux=True),
    ],
)
def test_containers_argnums_and_aux(make):
    compare(lambda lib: make(lib.func), {"a": numbers(2), "b": [numbers(2, seed=1)]}, numbers(1))


def test_results_that_are_one_slice_of_a_written_tensor():
    def slices(x):
        z = x * 2
        before = z[:1], z[:1]
        copies = [part.clone() for part in before]
        z[:1] = x[1:]
        return *copies, z

    compare(lambda lib: lambda x: (lib.func.jacrev(slices)(x), lib.func.jacfwd(slices)(x)), numbers(2))


def attention(q, k):
    return wf.nn.functional.scaled_dot_product_attention(q, k, k, dropout_p=0.3, is_causal=True)


@pytest.mark.parametrize(
    ("function", "dtype", "tolerance"),
    [(attention, wf.float32, 1e-5), (lambda a, b: a[:, :1] @ b[:1] + a[0] @ b[0], wf.bfloat16, 2**-7)],
)
def test_fused_blocks_and_half_precision_are_as_in_a_loop(function, dtype, tolerance):
    batch, shared = wf.randn(2, 8, 4).to(dtype).requires_grad_(), wf.randn(8, 4).to(dtype).requires_grad_()

    def seeded(function, *args):
        wf.manual_seed(1)
        return function(*args, shared)

    def with_gradients(result):
        return [t.detach().float().numpy() for t in (result, *wf.autograd.grad(result.sum(), (batch, shared)))]

    mapped = seeded(wf.vmap(function, (0, None), randomness="same"), batch)
    looped = wf.stack([seeded(function, example) for example in batch])
    for actual, expected in zip(with_gradients(mapped), with_gradients(looped), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


def test_an_empty_batch():
    assert wf.vmap(lambda x: x.sum() * x)(wf.ones(0, 3)).shape == (0, 3)
    assert wf.jacrev(wf.sin)(wf.ones(0)).shape == wf.jacfwd(wf.sin)(wf.ones(0)).shape == (0, 0)


def test_dicts_match_by_key_and_argnums_count_from_the_end():
    tree = {"a": wf.tensor([1.0, 2.0]), "b": wf.tensor([0.0, 10.0])}
    assert wf.vmap(lambda t: t["a"] + t["b"], ({"b": None, "a": 0},))(tree).tolist() == [[1, 11], [2, 12]]
    assert wf.jacfwd(wf.mul, -2)(tree["a"], tree["b"]).tolist() == [[0, 0], [0, 10]]


def test_a_pullback_keeps_its_values_and_can_be_mapped():
    x = wf.tensor([1.0, 2.0])
    _, pullback = wf.vjp(lambda a: a * a * 2, x)
    x.zero_()
    assert wf.vmap(pullback)(wf.eye(2))[0].tolist() == [[4, 0], [0, 8]]
    assert wf.jit(pullback, capture="once")(wf.ones(2))[0].tolist() == [4, 8]


@pytest.mark.parametrize("mode", ["eager", "always"])
def test_control_flow_on_values_that_are_not_mapped(mode):
    def make(lib):
        def halved(x):
            total = lib.tensor([1.0, 2.0], dtype=lib.float64)
            while x.abs().max() > 0.3:
                x = x * 0.5
                total += x * x
            return (total * x).sum()

        return lambda x: (lib.func.hessian(halved)(x), lib.vmap(lambda a: a * (x + 1).sum().item())(x))

    compare(make, np.array([1.0, -2.0]), mode=mode)


def test_a_value_is_read_after_a_backward_pass_in_the_same_call():
    w = wf.tensor([3.0], requires_grad=True)

    @wf.jit
    def step(x):
        (w * w).sum().backward()
        return wf.func.grad(lambda a: a * (a * w.grad).item())(x)

    assert step(wf.tensor(2.0)).item() == 12


def test_no_grad_counts_inside_grad_and_not_around_it():
    def make(lib):
        def f(x):
            with lib.no_grad():
                c = x * x
            return (x * c).sum()

        def around(x):
            x = x.clone().requires_grad_()
            with lib.no_grad():
                outside = lib.func.grad(f)(x), lib.vmap(lambda a: a * 2)(x)
            return outside, lib.func.grad(f)(x)

        return around

    compare(make, numbers(2))


@pytest.mark.parametrize("mode", MODES)
def test_randomness(mode):
    def draws(outer, inner):
        mapped = MODES[mode](wf.vmap(wf.vmap(lambda x: x + wf.rand(()), randomness=inner), randomness=outer))
        first, second = (mapped(wf.zeros(2, 3)).numpy() for _ in range(2))
        assert not np.isin(first, second).any()
        return len(set(first[:, 0])), len(set(first[0])), len(set(first.flat))

    assert draws("same", "same") == (1, 1, 1)
    assert draws("different", "same") == (2, 1, 2)
    assert draws("same", "different") == (1, 3, 3)
    assert draws("different", "different") == (2, 3, 6)


def test_a_gradient_has_the_mask_of_its_example():
    dropped = wf.func.grad_and_value(lambda x: wf.nn.functional.dropout(x, 0.5).sum())
    grads, values = wf.vmap(dropped, randomness="different")(wf.ones(2, 64))
    assert grads.sum(1).tolist() == values.tolist()
    assert grads[0].tolist() != grads[1].tolist()


def test_functional_call_follows_ties_and_leaves_the_module_as_it_was():
    class Tied(wf.nn.Module):
        def __init__(self):
            self.a = self.b = wf.nn.Parameter(wf.ones(()))
            self.register_buffer("calls", wf.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.a * self.b * x + sum(self.parameters())

    model, three, calls = Tied(), wf.tensor(3.0), wf.zeros(())
    compiled = wf.jit(model, capture="once")
    with wf.no_grad():
        assert compiled(three).item() == 4
        assert wf.func.functional_call(compiled, [{"a": three}, {"calls": calls}], three).item() == 30
        assert wf.func.functional_call(model, {"a": three}, three, tie_weights=False).item() == 13
        assert (compiled(three).item(), compiled.stats().replays) == (4, 1)
    assert (calls.item(), model.calls.item()) == (1, 3)
    for given, strict, text in [
        ({"c": three}, False, "no tensors named"),
        ({"a": three, "b": calls}, False, "tied"),
        ({"a": three}, True, 'no tensor is given for "calls"'),
    ]:
        with pytest.raises(ValueError, match=text):
            wf.func.functional_call(model, given, three, strict=strict)
    with pytest.raises(wf.Error, match="broadcast"):
        wf.func.functional_call(model, {"a": wf.ones(2)}, wf.ones(3))
    assert isinstance(model.a, wf.nn.Parameter)


def test_functional_call_hands_back_a_buffer_that_the_forward_replaces():
    def make(lib):
        class Total(lib.nn.Module):
            def forward(self, x):
                self.total = self.total + x

        def call(state, x):
            model = Total()
            model.register_buffer("total", x * 0)
            lib.func.functional_call(model, state, x)
            return state, model.total

        return call

    compare(make, {"total": numbers(2)}, numbers(2, seed=1))


class Doubled(wf.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def without_gradients(function):
    def call(x):
        with wf.no_grad():
            return function(x)

    return call


REFUSED = {
    "cannot read a value that vmap maps over": lambda x, w: wf.vmap(lambda a: a if a > 0 else -a)(x),
    "item: cannot read": lambda x, w: wf.vmap(wf.func.grad(lambda a: a * a.item()))(x),
    "cannot write a value that vmap maps": lambda x, w: wf.vmap(lambda a: w.detach()[0].add_(a))(x),
    "cannot write a value that grad differentiates": lambda x, w: wf.func.grad(lambda a: x.add_(a).sum())(w),
    "an argument of a transformed function": lambda x, w: wf.vmap(lambda a: a.add_(1))(x),
    "while it is an argument of vmap": lambda x, w: wf.vmap(lambda a: x.zero_() + a)(x),
    "shared with another library": lambda x, w: wf.vmap(lambda a: SHARED.zero_() + a)(x),
    "replaces the data": lambda x, w: wf.vmap(lambda a: setattr(w, "data", a * x))(x),
    "sets a tensor's gradient": lambda x, w: wf.vmap(lambda a: setattr(w, "grad", a * x))(x),
    "calls backward": lambda x, w: wf.vmap(lambda a: (a * w).sum().backward())(x),
    "calls autograd's grad": lambda x, w: wf.vmap(lambda a: wf.autograd.grad((a * w).sum(), w))(x),
    "calls requires_grad_": lambda x, w: wf.vmap(lambda a: a.requires_grad_())(x),
    "registers a hook": lambda x, w: wf.func.grad(lambda a: a.register_hook(print))(x),
    "custom op Doubled": lambda x, w: wf.jacrev(Doubled.apply)(x),
    "draws random numbers": lambda x, w: wf.vmap(lambda a: a + wf.rand(()))(x),
    "jacfwd: the function draws": lambda x, w: wf.jacfwd(lambda a: a * wf.rand(2))(x),
    "mul: no_grad": lambda x, w: wf.jvp(without_gradients(lambda a: a * a), (x,), (x,)),
    "forward mode would ignore it": lambda x, w: wf.jvp(without_gradients(lambda a: a[0]), (x,), (x,)),
    "sparse gradient": lambda x, w: wf.vmap(wf.nn.Embedding(3, 2, sparse=True))(x.long()),
    "index 2 is out of range": lambda x, w: wf.vmap(lambda i: wf.nn.functional.embedding(i, w[:, None]))(x.long()),
    "have 2 and 1": lambda x, w: wf.vmap(wf.add)(x, w[:1]),
    "in_dim 1 is out of range": lambda x, w: wf.vmap(wf.sin, 1)(x),
    "out_dim -2 is out of range": lambda x, w: wf.vmap(wf.sin, 0, -2)(x),
    "needs an out_dim": lambda x, w: wf.vmap(wf.sin, 0, None)(x),
    "at least one tensor with an in_dim": lambda x, w: wf.vmap(wf.sin, None)(x),
    "no room for the mapped dimension": lambda x, w: wf.vmap(lambda a: a.reshape([1] * 8).sin())(x),
    "in_dims: .* does not match": lambda x, w: wf.vmap(wf.add, (0,))(x, x),
    "what is no tensor needs None": lambda x, w: wf.vmap(wf.add)(x, 1.0),
    "randomness is 'other'": lambda x, w: wf.vmap(wf.sin, randomness="other"),
    "must return a 0-d tensor": lambda x, w: wf.func.grad(wf.sin)(x),
    "must be floating": lambda x, w: wf.func.grad(wf.sum)(x.long()),
    "as a result": lambda x, w: wf.jacrev(wf.argmax)(x),
    "must return a tuple": lambda x, w: wf.func.grad(wf.sum, has_aux=True)(x),
    "there are 1 positional": lambda x, w: wf.func.grad(wf.sum, 1)(x),
    "names an argument twice": lambda x, w: wf.func.grad(wf.sum, (0, -1))(x),
    "the tangent of": lambda x, w: wf.jvp(wf.sin, (x,), (x[0],)),
    "the cotangent of": lambda x, w: wf.vjp(wf.sin, x)[1](x[0]),
}
ARRAY = np.ones(2, "f")  # Memory is shared only while something refers to its array.
SHARED = wf.from_numpy(ARRAY)


@pytest.mark.parametrize("text", REFUSED)
def test_what_cannot_be_transformed_is_an_error_that_changes_nothing(text):
    x, w = wf.tensor([1.0, 2.0]), wf.tensor([3.0, 4.0], requires_grad=True)
    with pytest.raises((wf.Error, TypeError, ValueError), match=text):
        REFUSED[text](x, w)
    assert (x.tolist(), w.tolist(), w.grad, SHARED.tolist()) == ([1, 2], [3, 4], None, [1, 1])
    assert wf.is_grad_enabled() and not x.requires_grad


def test_a_tensor_that_is_kept_outside():
    kept = []
    wf.func.grad(lambda a: kept.append(a * 2) or a)(wf.tensor(1.0))
    assert (kept[0].item(), kept[0].requires_grad) == (2, False)
    wf.vmap(lambda a: kept.append(a * 2) or a)(wf.ones(2))
    with pytest.raises(wf.Error, match="stood for one example inside vmap"):
        kept[1] + 1
