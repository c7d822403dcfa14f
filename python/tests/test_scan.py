"""scan and subprogram, against the loops that they stand for in PyTorch."""

import pytest
import torch
import warmfuse as wf


def loop(body, carry, xs=None, *, reverse=False, length=None):
    """What scan means, for xs that are one tensor or a tuple."""
    parts = () if xs is None else xs if isinstance(xs, tuple) else (xs,)
    ys = {}
    steps = range(len(parts[0]) if parts else length)
    for step in reversed(steps) if reverse else steps:
        x = tuple(part[step] for part in parts)
        carry, ys[step] = body(carry, x if isinstance(xs, tuple) else x[0] if x else None)
    return carry, None if ys[0] is None else torch.stack([ys[step] for step in steps])


def library(t):
    """The functions that the cases take from either library."""
    t = type("Library", (), {"t": t, "F": t.nn.functional})
    t.scan, t.call = (wf.scan, wf.subprogram) if t.t is wf else (loop, lambda f: f)
    t.checkpoint = wf.checkpoint if t.t is wf else lambda f: f()
    return t


# Each takes h [3, 4], xs [5, 3, 4], w [4, 4] and b [4].


def rnn(lib, h, xs, w, b):
    def body(h, x):
        h = lib.t.tanh(x + lib.F.linear(h, w, b))
        return h, h

    return lib.scan(body, h, xs)


def backwards_over_a_transposed_input(lib, h, xs, w, b):
    return lib.scan(lambda c, x: (lib.t.sin(c @ w + x), c * x), xs[:, 0], xs.transpose(0, 1), reverse=True)


def carries_that_swap_and_pass_through(lib, h, xs, w, b):
    (p, q, r), ys = lib.scan(lambda c, x: ((c[1] * x, c[0], c[2]), c[2] * c[0]), (h, h * 2, b), xs)
    return p, q, r, ys


def a_carry_that_is_replaced(lib, h, xs, w, b):
    (p, q), ys = lib.scan(lambda c, x: ((x, b), c[0] * c[1]), (h, b * 3), xs)
    return p, q, ys


def a_detached_carry(lib, h, xs, w, b):
    return lib.scan(lambda c, x: (lib.t.tanh(c @ w + x).detach(), c * b), h, xs)


def results_that_are_inputs(lib, h, xs, w, b):
    return lib.scan(lambda c, x: (c, x), h, xs)[1], lib.scan(lambda c, x: (c, w), h, xs)[1]


def a_counter_that_indexes(lib, h, xs, w, b):
    def body(carry, _):
        step, h = carry
        return (step + 1, h * lib.t.index_select(xs, 0, step)[0] + b), lib.F.embedding(step % 4, w)

    (_, h), ys = lib.scan(body, (lib.t.zeros(1, dtype=lib.t.int64), h), length=5)
    return h, ys


def greedy_decoding(lib, h, xs, w, b):
    def body(h, x):
        return lib.t.tanh(lib.F.embedding((h + x).argmax(-1), w) + h), lib.F.log_softmax(h @ w.t() + b, -1)

    return lib.scan(body, h, xs)


def attention_over_a_memory(lib, h, xs, w, b):
    memory = xs.transpose(0, 1)

    def body(h, x):
        read = lib.F.scaled_dot_product_attention((h @ w)[:, None], memory, memory * b)[:, 0]
        return lib.t.tanh(read + x), read

    return lib.scan(body, h, xs)


def a_norm_and_a_weight_used_twice(lib, h, xs, w, b):
    def body(h, pair):
        return lib.F.layer_norm(lib.F.gelu(h @ w) @ w.t() + pair[0], (4,), b, b * 0.5), (pair[1] * h).sum()

    return lib.scan(body, h, (xs, b[None].expand(5, 4)))


def writes_inside(lib, h, xs, w, b):
    def body(h, x):
        made = h.clone()
        made[:, 1:3] = x[:, :2] * b[:2]
        return made.mul_(0.5), made[0] * w[1]

    return lib.scan(body, h, xs)


def nested(lib, h, xs, w, b):
    def outer(h, x):
        row, ys = lib.scan(lambda c, each: (lib.t.tanh(c @ w + each), c * h[0]), b, x + h)
        return ys, row

    return lib.scan(outer, h, xs)


def a_checkpoint_inside_and_around(lib, h, xs, w, b):
    def body(h, x):
        return lib.checkpoint(lambda: lib.t.tanh(lib.t.sigmoid(h @ w) @ w + x)), h

    return lib.scan(body, h, xs)[0], lib.checkpoint(lambda: rnn(lib, h, xs, w, b)[1])


def one_step(lib, h, xs, w, b):
    return rnn(lib, h, xs[:1], w, b)


def empty_steps(lib, h, xs, w, b):
    (c, e), ys = lib.scan(lambda c, x: ((c[0] * b + x.sum(), c[1] + x), x), (h, h[:0]), xs[:, :0])
    return c, e, ys


def layers_as_subprograms(lib, h, xs, w, b):
    block = lib.call(lambda x, weight, *, scale: (x + lib.F.gelu(lib.F.linear(x, weight, b)) * scale, x.sum(0)))
    first, _ = block(xs, w, scale=0.5)
    second, total = block(first.transpose(0, 1), w * w, scale=0.25)
    return second, total, lib.scan(lambda c, x: block(c * x, w, scale=0.5), h, xs)[1]


CASES = [
    rnn,
    backwards_over_a_transposed_input,
    carries_that_swap_and_pass_through,
    a_carry_that_is_replaced,
    a_detached_carry,
    results_that_are_inputs,
    a_counter_that_indexes,
    greedy_decoding,
    attention_over_a_memory,
    a_norm_and_a_weight_used_twice,
    writes_inside,
    nested,
    a_checkpoint_inside_and_around,
    one_step,
    empty_steps,
    layers_as_subprograms,
]


def inputs(t):
    torch.manual_seed(0)
    drawn = [torch.randn(shape, dtype=torch.float64) * 0.7 for shape in ((3, 4), (5, 3, 4), (4, 4), (4,))]
    return [(wf.from_dlpack(each).clone() if t is wf else each).requires_grad_() for each in drawn]


def loss_of(results):
    return sum((result * result * 0.25 + result).sum() for result in results if result is not None)


def with_derivatives(t, forward, given, order):
    results = latest = list(forward(*given))
    for done in range(1, order + 1):
        grads = t.autograd.grad(loss_of(latest), given, create_graph=done < order, allow_unused=True)
        latest = [t.zeros_like(each) if grad is None else grad for each, grad in zip(given, grads, strict=True)]
        results = [*results, *latest]
    return results


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.from_dlpack(got.detach()), wanted.detach(), rtol=1e-9, atol=1e-9)


@pytest.fixture(autouse=True)
def plain_attention():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # The others have one derivative.
        yield


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_values_and_derivatives_are_those_of_the_loop(case, order):
    def forward(*given):
        return case(library(wf), *given)

    expected = with_derivatives(torch, lambda *given: case(library(torch), *given), inputs(torch), order)
    assert_same(with_derivatives(wf, wf.jit(forward), inputs(wf), order), expected)
    assert_same(wf.jit(lambda *given: with_derivatives(wf, forward, given, order))(*inputs(wf)), expected)


def per_example(t, f, h, xs, w, b):
    by_weight = t.func.grad(lambda w, h, xs: loss_of(f(h, xs, w, b)))
    return [t.func.vmap(by_weight, in_dims=(None, 0, 2))(w, t.stack([h, -h]), t.stack([xs, xs * xs], 2))]


def through_a_map(t, f, h, xs, w, b):
    return t.func.grad(lambda w: loss_of(t.func.vmap(lambda w: f(h, xs, w, b))(t.stack([w, w.t()]))))(w)


def forward_mode(t, f, *given):
    return t.func.jvp(f, given, tuple(t.cos(each) for each in given))[1]


def second_derivatives(t, f, h, xs, w, b):
    return [t.func.hessian(lambda b: loss_of(f(h, xs, w, b)))(b)]


def jacobian(t, f, h, xs, w, b):
    return t.func.jacrev(lambda w: f(h, xs, w, b))(w)


@pytest.mark.parametrize("transform", [per_example, through_a_map, forward_mode, second_derivatives, jacobian])
@pytest.mark.parametrize("case", [rnn, greedy_decoding, nested, layers_as_subprograms])
def test_transforms_pass_through(case, transform):
    def run(t):
        return transform(t, lambda *given: tuple(case(library(t), *given)), *(each.detach() for each in inputs(t)))

    assert_same(run(wf), run(torch))


def test_transforms_work_inside_a_body():
    def descend(x, target):
        return x - 0.25 * wf.vmap(wf.func.grad(lambda a, b: (a - b) ** 2))(x, target), None

    start = wf.zeros(2, requires_grad=True)
    end, nothing = wf.scan(descend, start, wf.tensor([[4.0, 8.0], [4.0, 8.0]]))
    end.sum().backward()
    assert (end.tolist(), nothing, start.grad.tolist()) == ([3, 6], None, [0.25, 0.25])


def test_each_step_and_each_call_draws_its_own_mask_and_the_gradient_sees_the_same():
    drop = wf.jit(lambda xs: wf.scan(lambda c, x: (c, wf.nn.functional.dropout(x, 0.5)), None, xs)[1], capture="once")
    masks = []
    for _ in range(2):
        xs = wf.ones(3, 64, requires_grad=True)
        ys = drop(xs)
        ys.sum().backward()
        assert xs.grad.tolist() == ys.tolist()
        masks += map(tuple, ys.tolist())
    assert len(set(masks)) == 6


def test_only_what_depends_on_a_parameter_has_a_history():
    w = wf.ones(2, requires_grad=True)

    def body(carry, x):
        return {"time": carry["time"] + 1, "late": carry["h"], "h": carry["h"] * w}, x * 2

    start = {"h": wf.ones(2), "time": wf.zeros(()), "late": wf.ones(2)}
    last, ys = wf.scan(body, start, wf.ones(3))
    assert [each.requires_grad for each in (*last.values(), ys)] == [True, False, True, False]
    with wf.no_grad():
        assert not wf.scan(body, start, wf.ones(3))[0]["h"].requires_grad


def test_a_gradient_can_be_asked_for_at_a_view_that_the_body_took():
    w = wf.ones(2, 2, requires_grad=True)

    def run():
        taken = []

        def body(c, x):
            taken.append(w.t())
            return c + (taken[0] * x).sum(), None

        return wf.autograd.grad(wf.scan(body, wf.zeros(()), wf.tensor([1.0, 2.0]))[0], taken)[0]

    assert run().tolist() == wf.jit(run)().tolist() == [[3, 3], [3, 3]]


def test_without_steps_the_carry_comes_back():
    start = wf.ones(2, requires_grad=True)
    last, ys = wf.scan(lambda c, x: (c * x, c.sum()[None]), start, wf.ones(0, 2))
    last.sum().backward()
    assert (last.tolist(), tuple(ys.shape), start.grad.tolist()) == ([1, 1], (0, 1), [1, 1])


def test_a_number_in_the_body_compiles_nothing_again():
    grow = wf.jit(lambda x, rate: wf.scan(lambda c, _: (c * rate + 1, None), x, length=3)[0])
    assert [grow(wf.ones(2), rate).tolist() for rate in (2.0, 3.0)] == [[15, 15], [40, 40]]
    assert grow.stats().misses == 1


def test_under_autocast_the_gradients_are_close_to_those_of_the_loop():
    layer, xs = wf.nn.Linear(8, 8), wf.randn(6, 4, 8)

    def body(h, x):
        return wf.tanh(layer(h).float() + x), None

    with wf.autocast():
        h = wf.zeros(4, 8)
        for x in xs:
            h = body(h, x)[0]
        ends = h, wf.scan(body, wf.zeros(4, 8), xs)[0]
    expected, actual = (torch.from_dlpack(wf.autograd.grad(end.sum(), layer.weight)[0]) for end in ends)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("body", "carry", "error", "message"),
    [
        (lambda c, x: c, wf.ones(2), TypeError, "must return a pair"),
        (lambda c, x: (c, x), 0, TypeError, "the carry must be tensors or None, .* not int"),
        (lambda c, x: (c, 1.5), wf.ones(2), TypeError, "not float"),
        (lambda c, x: ((c, c), x), wf.ones(2), ValueError, "does not match"),
        (lambda c, x: (x, x), None, TypeError, "must have None where the first has"),
        (lambda c, x: (c.double(), x), wf.ones(2), wf.Error, r"is f32\[2\], and the body returns f64\[2\]"),
        (lambda c, x: (c.add_(x), x), wf.ones(2), wf.Error, "an argument of a transformed function"),
        (lambda c, x: (c if x > 0 else -c, x), wf.ones(2), wf.Error, "computed in the body of scan"),
        (lambda c, x: (c // (x.long() - 1), x), wf.ones(2).long(), wf.Error, "integer division by zero"),
    ],
)
def test_misuse_is_an_error_that_names_the_cause(body, carry, error, message):
    with pytest.raises(error, match=message):
        wf.scan(body, carry, wf.ones(3))


def test_a_tensor_that_the_body_keeps_has_no_value():
    kept = []
    wf.scan(lambda c, x: (kept.append(x * 2), None), None, wf.ones(3))
    with pytest.raises(wf.Error, match="return it from the function"):
        kept[0].tolist()


def test_a_parameter_that_only_an_unused_result_needs_gets_no_gradient():
    w, head = wf.ones(2, requires_grad=True), wf.ones(2, requires_grad=True)

    def step():
        wf.scan(lambda c, x: (c * w + x, c * head), wf.ones(2), wf.ones(3))[0].sum().backward()

    step()
    wf.jit(step)()
    assert (w.grad.tolist(), head.grad) == ([12, 12], None)
