"""What training code does around a compiled call. Each scenario runs eagerly and compiled, and must return the same."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def matches_eager(backend="warmfuse_strict", rtol=1e-4, atol=1e-4):
    """Makes a test of a function that takes `wrap`, which compiles or does nothing."""

    def decorate(scenario):
        def test():
            expected = scenario(lambda function: function)
            torch.manual_seed(0)
            actual = scenario(functools.partial(torch.compile, backend=backend))
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)

        return test

    return decorate


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def network(width=16):
    return nn.Sequential(nn.Linear(6, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 6))


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def trained(wrap, model, batch=lambda: torch.randn(5, 6)):
    forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        forward(batch()).sin().mean().backward()
        optimizer.step()
    return model.state_dict()


@matches_eager()
def test_tied_weights(wrap):
    model = nn.Sequential(nn.Embedding(9, 6, padding_idx=0), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 9))
    model[3].weight = model[0].weight
    model[2].weight.data = model[1].weight.data.t()
    return trained(wrap, model, lambda: torch.randint(9, (3, 4)))


@matches_eager()
def test_gradients_accumulate_over_batches_of_changing_size(wrap):
    model = network()
    forward = wrap(model)
    for size in (3, 4, 5, 1):
        forward(torch.randn(size, 6)).square().sum().backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1), grads(model)


@matches_eager()
def test_hooks_on_parameters_and_modules(wrap):
    model, seen = network(), []
    model[0].weight.register_hook(lambda grad: grad * 2)
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    model[3].register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    model[2].register_full_backward_hook(lambda _, into, out_of: (into[0] * 3,))
    return trained(wrap, model), seen


FEEDERS = {
    "a result": lambda x: ((y := x.sin()), y.exp()),
    "a view of a value": lambda x: ((y := x.sin()[1:]), y.exp()),
    "a view of the input": lambda x: ((y := x[1:]), y.exp() + x[:-1]),
    "a result that was changed": lambda x: ((y := x.sin().mul_(2)), y.exp()),
    "a result of the same checkpoint": lambda x: checkpoint(lambda: ((y := 2 * x), y * y), use_reentrant=False),
    "a view in the same checkpoint": lambda x: checkpoint(
        lambda x: ((y := x.sin()[1:]), y * y), x, use_reentrant=False
    ),
    "a view with an older view": lambda x: ((y := x.sin()[1:]), (z := y[:], y.mul_(2), z.exp())[2]),
    "a result that is assigned": lambda x: ((y := x.sin()), (z := torch.zeros(3), z.__setitem__(..., y), z.exp())[2]),
}


@pytest.mark.parametrize("name", FEEDERS)
def test_a_result_that_feeds_another_shows_its_whole_gradient(name):
    @matches_eager()
    def scenario(wrap):
        x = leaf(3)
        y, z = wrap(FEEDERS[name])(x)
        slope = torch.autograd.grad(z.sum(), y, retain_graph=True, materialize_grads=True)
        y.register_hook(lambda grad: grad * 3)
        y.retain_grad()
        (y + z).sum().backward()
        return slope, x.grad, y.grad

    scenario()


def test_a_hook_can_stop_the_gradient_between_the_results_of_a_checkpoint():
    w = torch.ones(1, requires_grad=True)
    first, second = torch.compile(FEEDERS["a result of the same checkpoint"], backend="warmfuse_strict")(w)
    first.register_hook(torch.zeros_like)
    second.backward()
    assert w.grad == 0


@matches_eager()
def test_a_leaf_made_inside_the_function(wrap):
    layer, x = nn.Linear(6, 6), torch.randn(3, 6)
    function = wrap(lambda x: layer(layer(x).requires_grad_()))
    with torch.no_grad():
        plain = function(x)
    function(x).sum().backward()
    return plain, plain.requires_grad, grads(layer)


@matches_eager()
def test_a_detached_tensor_that_gains_a_history(wrap):
    def function(x, w):
        y = x.detach()
        y[0] = w
        return y * y, x

    w = leaf(2)
    results = wrap(function)(torch.randn(2, 2), w)
    results[0].sum().backward()
    return results, w.grad


@matches_eager()
def test_a_gradient_penalty_inside_the_function(wrap):
    model = network()

    def penalty(x):
        hidden = model[0](x)
        (slope,) = torch.autograd.grad(model[1:](hidden).square().sum(), hidden, create_graph=True)
        return slope.square().sum()

    wrap(penalty)(torch.randn(4, 6)).backward()
    return grads(model)


@matches_eager()
def test_a_parameters_data_may_be_replaced_before_the_backward_pass(wrap):
    model = network(3000)
    y = wrap(model)(torch.randn(4, 6))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    _in_the_freed_memory = [torch.full_like(parameter, 7) for parameter in model.parameters()]
    y.square().sum().backward()
    return grads(model)


def test_a_storage_may_move_before_the_backward_pass_but_not_vanish():
    def run(wrap, comes_back=True):
        torch.manual_seed(0)
        model = network(3000)
        y = wrap(model)(torch.randn(4, 6))
        values = [parameter.detach().clone() for parameter in model.parameters()]
        for parameter in model.parameters():  # As FSDP does.
            parameter.untyped_storage().resize_(0)
        _in_the_freed_memory = [torch.full_like(value, 7) for value in values]
        for parameter, value in zip(model.parameters(), values if comes_back else [], strict=False):
            parameter.untyped_storage().resize_(value.nbytes)
            parameter.data.copy_(value)
        y.square().sum().backward()
        return grads(model)

    compiled = functools.partial(torch.compile, backend="warmfuse_strict")
    torch.testing.assert_close(run(compiled), run(lambda model: model), rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="lost its storage"):
        run(compiled, comes_back=False)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, ::2], lambda x: x[:1].expand(3, 4)])
def test_the_backward_pass_reads_the_copies_that_saved_tensor_hooks_keep(view, order):
    @matches_eager()
    def scenario(wrap):
        x, w = torch.randn(3, 4), leaf(3, 1)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            y = wrap(lambda x, w: (x * w).tanh())(view(x), w)
            loss = y.sum()
            x.zero_()
            y.detach().zero_()
            if order == 2:
                loss = torch.autograd.grad(loss, w, create_graph=True)[0].square().sum()
        return torch.autograd.grad(loss, w)

    scenario()


@pytest.mark.parametrize("order", [1, 2])
def test_a_change_is_detected_under_saved_tensor_hooks(order):
    x, w = torch.randn(3), leaf(3)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved):
        y = torch.compile(lambda x, w: (x * w).sin(), backend="warmfuse_strict")(x, w)
        if order == 2:
            (y,) = torch.autograd.grad(y.sum(), w, create_graph=True)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@matches_eager()
def test_a_checkpoint_around_compiled_calls(wrap):
    model, x = network(), leaf(3, 6)
    forward = wrap(model)
    checkpoint(lambda x: forward(forward(x.sin()).cos()), x, use_reentrant=False).square().sum().backward()
    return grads(model), x.grad


@matches_eager()
def test_inference_and_training_in_turn(wrap):
    model, w = network(), leaf(6)
    forward = wrap(model)
    with torch.inference_mode():
        frozen = forward(torch.randn(3, 6))
    with torch.no_grad():
        plain = forward(frozen)
    wrap(lambda x: (x + w).exp())(frozen).sum().backward()
    return frozen, plain, w.grad, [frozen.is_inference(), plain.is_inference(), plain.requires_grad]


@matches_eager()
def test_buffers_that_two_calls_change_before_one_backward_pass(wrap):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    model = nn.Sequential(layer, nn.BatchNorm1d(6), nn.ReLU(inplace=True))
    forward = wrap(model)
    (forward(torch.randn(5, 6)) * forward(torch.randn(5, 6))).sum().backward()
    model.eval()
    return grads(model), model.state_dict(), forward(torch.randn(5, 6))


@matches_eager()
def test_a_cache_that_grows(wrap):
    cache = torch.zeros(2, 8, 4)

    @wrap
    def decode(x, position):
        cache[:, position : position + 1] = x
        return cache[:, : position + 1].sum(1)

    return [decode(torch.randn(2, 1, 4), position) for position in range(4)], cache


@matches_eager()
def test_writes_after_a_graph_break_and_through_a_returned_view(wrap):
    layer = nn.Linear(6, 6)

    def function(x):
        y = layer(x)
        z = y + 1
        torch._dynamo.graph_break()
        y += z.sin()
        return y, y[1:]

    y, view = wrap(function)(torch.randn(3, 6))
    view.mul_(3)
    y.square().sum().backward()
    return y, grads(layer)


@matches_eager()
def test_a_model_that_is_frozen_reloaded_and_converted(wrap):
    model, x = network(), torch.randn(3, 6)
    forward = wrap(model)
    first = forward(x)
    model.load_state_dict(network().state_dict(), assign=True)
    model.double()[0].requires_grad_(False)
    forward(x.double()).square().sum().backward()
    return first, grads(model)


@matches_eager()
def test_results_may_be_copied_and_pickled(wrap):
    y = wrap(lambda x: x + 1)(torch.randn(3))
    return copy.deepcopy(y), pickle.loads(pickle.dumps(y)), y.numpy().copy(), y.share_memory_()


@matches_eager()
def test_gradients_without_memory_of_their_own(wrap):
    x, forward = leaf(4, 5), wrap(lambda x: x.t().exp())
    forward(x).backward(torch.randn(5, 1).expand(5, 4))
    forward(x).sgn().sum().backward()
    return x.grad


@matches_eager(rtol=1e-14, atol=0)
def test_integers_become_the_default_dtype(wrap):
    torch.set_default_dtype(torch.float64)
    try:
        return wrap(lambda i: (i / 3, i / (i + 2), i.sin(), i * 0.1, i**0.5, i.sigmoid()))(torch.arange(1, 5))
    finally:
        torch.set_default_dtype(torch.float32)


@matches_eager("warmfuse")
def test_a_tangent_in_a_later_call(wrap):
    forward = wrap(lambda x: x.sin() * 2)
    forward(torch.randn(3))
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(forward(forward_ad.make_dual(torch.randn(3), torch.randn(3)))))


@matches_eager("warmfuse")
def test_compiled_autograd(wrap):
    layer = nn.Linear(6, 6)
    with torch._dynamo.config.patch(compiled_autograd=True):
        wrap(lambda x: layer(x).square().sum().backward())(torch.randn(3, 6))
    return grads(layer)


@matches_eager()
def test_a_convolutional_network(wrap):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return trained(wrap, model, lambda: torch.randn(3, 2, 8, 8))


@matches_eager()
def test_a_mixture_of_experts(wrap):
    experts, gate = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 3)

    @wrap
    def mix(x):
        weights, choices = F.softmax(gate(x), -1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows, ranks = torch.where(choices == index)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return out

    for size in (5, 7):
        mix(torch.randn(size, 6)).square().sum().backward()
    return grads(experts), grads(gate)


class OverTokens(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(-1, 6)).view(x.shape)


def test_distributed_data_parallel_which_splits_the_graph():
    @matches_eager()
    def scenario(wrap):
        layers = nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 6)
        model, lengths = nn.parallel.DistributedDataParallel(OverTokens(*layers), bucket_cap_mb=1), [5, 4, 3]
        return trained(wrap, model, lambda: torch.randn(2, lengths.pop(), 6))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        scenario()
    finally:
        dist.destroy_process_group()


def test_the_settings_of_another_back_end_are_ignored():
    with pytest.warns(UserWarning, match="ignores the `mode`"):
        assert torch.compile(lambda x: x + 1, backend="warmfuse_strict", mode="reduce-overhead")(torch.ones(())) == 2
