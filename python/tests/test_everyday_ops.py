"""What a table of PyTorch's answers cannot show of the ops: transforms, generators, and the names that are left out."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import warmfuse as wf

COMPOSED = {
    "einsum": lambda m, x: m.einsum("ij,kj,kk->i", x, x, x[:, :2]),
    "products": lambda m, x: (x * (x > 0)).cumprod(1).prod(0) + x.logcumsumexp(1)[0],
    "scatter": lambda m, x: x.scatter(1, x.argsort(1)[:, :2], x[:, 1:] ** 3),
    "extremes": lambda m, x: x.scatter_reduce(1, (x > 0).long(), x**3, "amax") * x.median(),
    "special": lambda m, x: m.atan2(x, x.flip(0)) + (x / 4).erfinv() + x.lgamma(),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_second_derivatives_of_a_batch_match_pytorch(name):
    def results(m):
        batch = m.tensor(np.random.default_rng(1).normal(size=(2, 2, 3)), requires_grad=True)
        each = (lambda x: COMPOSED[name](m, x)) if m is torch else wf.vmap(lambda x: COMPOSED[name](m, x))
        values = each(batch) if m is wf else m.stack([each(x) for x in batch])
        (first,) = m.autograd.grad(values.square().sum(), batch, create_graph=True)
        return [t.tolist() for t in (values, first, *m.autograd.grad(first.square().sum(), batch))]

    for ours, theirs in zip(results(wf), results(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)


def test_every_draw_takes_a_generator_and_leaves_the_processs_alone():
    def draws(**source):
        x, init = wf.ones(4, 4), wf.nn.init
        made = [wf.rand(4, **source), wf.randn_like(x, **source), wf.randint(99, (4,), **source)]
        made += [wf.randperm(9, **source), wf.normal(x, 2, **source), x.multinomial(2, **source)]
        fills = (wf.Tensor.uniform_, wf.Tensor.exponential_, wf.Tensor.bernoulli_, wf.Tensor.random_)
        made += [fill(x.clone(), **source) for fill in (*fills, init.trunc_normal_, init.kaiming_uniform_)]
        return [each.tolist() for each in made]

    wf.manual_seed(5)
    expected, state = draws(), wf.get_rng_state()
    generator = wf.Generator().manual_seed(5)
    twin = copy.deepcopy(generator)
    assert draws(generator=generator) == expected == draws(generator=twin)
    assert draws(generator=generator) != expected
    assert (wf.get_rng_state(), generator.initial_seed()) == (state, 5)


def test_a_step_of_policy_gradients_is_replayed_with_new_draws():
    wf.manual_seed(0)
    logits = wf.nn.Parameter(wf.zeros(3))
    optimizer = wf.optim.SGD([logits], lr=1)

    @wf.jit(capture="once")
    def step():
        optimizer.zero_grad()
        policy = wf.distributions.Categorical(logits=logits)
        actions = policy.sample((32,))
        (-policy.log_prob(actions) * (actions == 2)).mean().backward()
        optimizer.step()
        return actions

    assert len({tuple(step().tolist()) for _ in range(40)}) > 10
    assert logits.softmax(0)[2] > 0.9
    assert step.stats().replays >= 38


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wf.view_as_complex", "complex numbers"),
        ("wf.fft.rfft", "FFTs"),
        ("wf.linalg.svd", "factorisations"),
        ("wf.ones(2, 2).inverse", "factorisations"),
        ("wf.ones(2).to_sparse", "sparse layouts"),
        ("wf.int8", "integers of these widths"),
    ],
)
def test_a_name_that_is_left_out_says_so(name, cause):
    with pytest.raises(AttributeError, match=f"warmfuse has no {cause}"):
        eval(name)


def test_a_size_passes_for_a_tuple():
    size = wf.ones(2, 3).shape
    assert pickle.loads(pickle.dumps(size)).numel() == 6
    assert wf.jit(lambda shape: (wf.ones(shape), shape), capture="once")(size)[1] == torch.ones(size).shape


def test_assert_close_names_the_difference():
    wf.testing.assert_close({"a": [wf.ones(2), 1.0]}, {"a": [wf.ones(2) + 1e-6, 1.0]})
    for other, message in [
        (wf.tensor([1, 1.1]), "1 of 2 elements"),
        (wf.ones(1), "shapes"),
        (wf.ones(2).int(), "dtypes"),
    ]:
        with pytest.raises(AssertionError, match=message):
            wf.testing.assert_close(wf.ones(2), other)


def test_the_threads_can_be_chosen_before_the_first_op():
    code = "import warmfuse as wf; wf.set_num_threads(3); print(wf.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"
    with pytest.warns(UserWarning, match="in use already"):
        wf.set_num_threads(wf.get_num_threads() + 1)


@pytest.mark.parametrize(
    "write",
    [
        "x[:, i] = x[:, :3] + 1",
        "x[i % 2, :, i] = m.arange(3.0)[:, None]",
        "x[:, i[:2, None], i[1:]] = 5",
        "x[1].index_copy_(1, i.abs(), -x[0, :, :3])",
    ],
)
def test_a_few_slices_of_a_large_tensor_are_written_as_in_pytorch(write):
    def written(m):
        x = m.arange(2.0 * 512 * 512).reshape(2, 512, 512)
        exec(write, {"m": m, "x": x, "i": m.tensor([7, -2, 1])})
        return x.numpy()

    np.testing.assert_array_equal(written(wf), written(torch))


def test_such_a_write_reads_its_values_first_and_checks_all_its_positions():
    x = wf.arange(4.0)[:, None].repeat(1, 2**16)
    x[wf.tensor([1, 0, 1])] = x[:3]
    with pytest.raises(wf.Error, match="index 4 is out of range"):
        x[wf.tensor([0, 4])] = 9
    with pytest.raises(wf.Error, match="index -1 is out of range"):
        x.index_copy_(0, wf.tensor([0, -1]), x[2:])
    assert x[:, -1].tolist() == [1, 2, 2, 3]


def test_multi_dot_makes_no_large_product_on_its_way_to_a_small_one():
    column = wf.ones(2**18, 1)
    assert wf.linalg.multi_dot([column, column.T, column]).min().item() == 2**18
