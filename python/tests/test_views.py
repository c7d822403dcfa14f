"""Habits that rest on tensors sharing their elements."""

import copy
import pickle

import numpy as np
import pytest
import torch
import warmfuse as wf
from warmfuse import nn

# Each leaves its answer in `result`. `L` is the library, `x` a matrix and `layer` a Linear.
HABITS = [
    "flat = x.view(-1); x[1] = 7; result = flat",
    "x.contiguous().mul_(2); x.t().contiguous().zero_(); result = x",
    "x[:, 0] += 1; x[0][1] = 5; x[..., None, 2] *= -1; result = x",
    "total = layer(x).sum().detach(); total += 1; result = total",
    "L.nn.init.zeros_(layer.weight[0]); result = layer.weight",
    "layer.weight.data = x; layer.weight.data.mul_(2); result = layer(x)",
    "layer.bias.data = L.ones(3).double(); result = layer.bias * layer.bias.requires_grad",
    "tied = L.nn.Parameter(layer.weight); tied.data.add_(1); result = layer.weight",
    "[v.mul_(0.5).add_(1) for v in layer.state_dict().values()]; result = layer(x)",
    "state = layer.state_dict(); layer.bias.data.add_(1); state['bias'][:2] *= 3; result = layer.bias",
    "h = layer(x); h.retain_grad(); h.square().sum().backward(); result = h.grad",
    "h = layer(x); h.data = h.data.sign(); h.square().sum().backward(); result = layer.bias.grad",
    "h = layer(x); h.detach_(); result = L.tensor([h.requires_grad, h.is_leaf])",
    "layer(x).sum().backward(); layer.weight.grad[0] = 0; result = layer.weight.grad.data.clamp_(-1, 10)",
    "layer.bias.grad = x[0]; layer(x + 0).sum().backward(); result = x",
    "y = (x.t() * 2); y.reshape(-1).zero_(); y.contiguous().zero_(); result = y",
    "result = L.tensor([t.is_contiguous() for t in (x, x.t(), x[1], x[:, 1], x.t().clone(), x.t().contiguous())])",
    "row = x[0]; x.unsqueeze_(0).transpose_(1, 2).squeeze_(0).t_(); row.neg_(); result = x",
    "x -= 4; L.nn.ReLU(inplace=True)(x[0]); L.nn.functional.leaky_relu(x[1], 0.5, inplace=True); result = x",
    "L.nn.Dropout(1.0, inplace=True)(x[0]); L.nn.functional.dropout(x[1], 1.0, False, True); result = x",
    "layer.bias.grad = x[0]; layer.zero_grad(set_to_none=False); layer(x + 1).sum().backward(); result = x",
    "state = layer.state_dict()\nfor _ in range(3): state['bias'].data *= 2\nresult = layer.bias",
    "h = layer.bias * 1; v = h[:1]; h.data *= 1; v.mul_(5); h.sum().backward(); result = layer.bias.grad",
    "b = layer.bias; y = x + 0; v = y[0]; y.add_(b).detach_(); v.copy_(b * 3); y.sum().backward(); result = b.grad",
    "result = x + 0; layer.register_buffer('b', result); result.copy_(layer.bias).detach_().numpy(); result[2] = 9",
    "layer(x).sum().backward(); layer.weight.grad.t_(); result = layer.weight.grad",
    "h = layer(x); h.retain_grad(); h.unsqueeze_(0); (h * 3).sum().backward(); result = h.grad.flatten()",
    "h = layer(x); v = h[0]; v.retain_grad(); h[1] = v * 2; h.sum().backward(); result = v.grad",
    "p = layer.bias; p.sum().backward(); old = p.data; p.data = L.zeros(0); p.data = old; result = p.grad",
    "layer.register_buffer('t', layer.bias[1:]); layer.to(L.float64).t[0].backward(); result = layer.bias.grad",
    "layer.register_buffer('b', x.fill_(L.tensor(7e4))); layer.to(L.float16); result = L.stack([x, layer.b.float()])",
    "y = x.t(); result = L.tensor([t.is_contiguous() for t in (L.cat([y]), y.repeat(1, 1), y.masked_fill(y > 1, 0))])",
    "x.fill_diagonal_(-1); x.t().diagonal(1).zero_(); L.einsum('ij->ji', x)[0, 1] = 9; result = x",
    "y = copy.copy(x); y.zero_(); result = x",
    "a, b = copy.deepcopy([x, x[1]]); b.zero_(); result = L.stack([a, x])",
    "x[1][x[1] > 3] = -1; x[:, 1:][[0, 2], [1, 0]] += 10; result = x",
    "array = x[1].numpy(); array[0] = 50; x[1, 1] = 60; result = x + float(array[1])",
    "array = np.zeros(3, 'f'); result = 0\nfor t in (1, 2, 3): array[:] = t; result = result + L.from_numpy(array)",
    "array = x.numpy(); result = x * 1; array[:] = 0; result = result + x",
]


def result_of(library, habit, run=exec):
    layer = library.nn.Linear(3, 3)
    layer.load_state_dict({"weight": library.arange(9.0).reshape(3, 3) / 4 - 1, "bias": library.arange(3.0)})
    names = {"L": library, "x": library.arange(9.0).reshape(3, 3), "layer": layer, "copy": copy, "np": np}
    run(habit, names)
    return names["result"].tolist()


@pytest.mark.parametrize("run", [exec, wf.jit(exec)], ids=["eager", "compiled"])
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_means_what_it_means_in_pytorch(habit, run):
    assert result_of(wf, habit, run) == result_of(torch, habit)


ARGUMENTS = {
    "add sub mul div pow remainder floor_divide eq ne lt le gt ge logical_and logical_or logical_xor": "y",
    "subtract multiply divide true_divide greater greater_equal less less_equal not_equal": "y",
    "clamp_min clamp_max atan2 arctan2 copysign fmod heaviside hypot xlogy": "y",
    "clamp clip": "0.5, 1",
    "addmm": "y, x",
    "addbmm": "y[None], x[None]",
    "addr": "y[:, 0], x[0]",
    "index_copy": "0, L.tensor([1, 0]), y",
    "index_fill": "1, L.tensor([2]), 7",
    "index_put": "(L.tensor([1]),), y[0]",
    "index_reduce": "0, L.tensor([1, 1]), y, 'amax'",
    "scatter_reduce": "1, (y > 1).long(), y, 'prod'",
    "masked_scatter": "y > 1, y",
    "lerp": "y, 0.25",
    "addcmul addcdiv": "y, y + 1, value=2",
    "masked_fill": "y > 1, 0",
    "index_add": "0, L.tensor([1, 1]), y",
    "scatter scatter_add": "1, (y > 1).long(), y",
    "cumsum cumprod": "1",
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift": "6",
}
NOT_OPS = ["assign_slice", "bernoulli", "copy", "detach", "fill", "normal", "requires_grad", "uniform", "zero"]
NOT_OPS += ["exponential", "fill_diagonal", "random", "squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze"]
#: These need another rank.
VIEWS = {"addmv": ("result[1]", "x, y[0]"), "baddbmm": ("result[None, 1:]", "y[None], x[None]")}
IN_PLACE = [name[:-1] for name in dir(wf.Tensor) if name[-1] == "_" and name[0] != "_" and name[:-1] not in NOT_OPS]


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_in_place_form_writes_through_a_view(name):
    arguments = next((text for names, text in ARGUMENTS.items() if name in names.split()), "")
    view, arguments = VIEWS.get(name, ("result[1:]", arguments))
    habit = f"""
result = x.long() if {name.startswith("bitwise")} else x / 4 + 0.1
view, y = {view}, x[:2] / 2 + 0.25
assert view.{name}_({arguments}) is view"""
    np.testing.assert_allclose(result_of(wf, habit), result_of(torch, habit), 1e-5)


def test_every_op_that_pytorch_has_in_place_is_so_here():
    ours = {name for name in dir(wf.Tensor) if name[0] != "_"}
    assert {name for name in ours if hasattr(torch.Tensor, f"{name}_") and f"{name}_" not in ours} == set()


def test_draws_in_place_go_through_a_view():
    x = wf.zeros(4, 4000)
    x[0].uniform_(2, 4)
    x[1].normal_(mean=-1, std=0.5)
    x[2].bernoulli_(0.25)
    assert x.mean(1).tolist() == pytest.approx([3, -1, 0.25, 0], abs=0.04)


def test_an_index_of_no_dimensions_is_a_number_eagerly_and_refuses_writes_when_compiled():
    counts = wf.zeros(2, 2)

    def count():
        for found, label in zip(wf.tensor([0, 1, 1]), wf.tensor([1, 0, 0]), strict=True):
            counts[found][label] += 1

    count()
    assert counts.tolist() == [[0, 1], [2, 0]]
    with pytest.raises(wf.Error, match="what a 0-d tensor has indexed"):
        wf.jit(count)()


def test_a_snapshot_and_its_array_stay_while_the_module_trains():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = wf.optim.SGD(layer.parameters(), lr=0.5)
    snapshot = layer.state_dict()["weight"]
    array = snapshot.numpy()
    adopted = nn.Parameter(snapshot)
    layer(wf.ones(1, 1)).sum().backward()
    optimizer.step()
    adopted.data.zero_()
    assert (snapshot.item(), array.item(), layer.weight.item()) == (1, 1, 0.5)
    assert not array.flags.writeable


def test_a_function_keeps_what_it_saved_whatever_is_written_later():
    scale = wf.ones(1)

    class Scaled(wf.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(scale)
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            return (grad * ctx.saved_tensors[0]).expand(3, 1)

    x = wf.ones(1, dtype=wf.bfloat16, requires_grad=True)
    y = Scaled.apply(x)
    scale.zero_()
    y.backward()
    assert (x.grad.dtype, x.grad.item()) == (wf.bfloat16, 3)


@pytest.mark.parametrize("library", [wf, torch])
def test_a_function_may_write_to_what_it_saves(library):
    class Fused(library.autograd.Function):
        @staticmethod
        def forward(ctx, logits, given):
            ctx.save_for_backward(logits.mul_(3), given, other)
            return logits.sum()

        @staticmethod
        def backward(ctx, grad):
            scaled, *counters = ctx.saved_tensors
            for counter in counters:
                counter.add_(1)
            return grad * scaled, None

    w, given, other = library.ones(2, requires_grad=True), library.zeros(1), library.zeros(1)
    Fused.apply(w * 1, given).backward()
    assert (w.grad.tolist(), given.item(), other.item()) == ([3, 3], 1, 1)


def test_descent_through_data_is_replayed():
    p = nn.Parameter(wf.ones(1))

    @wf.jit(capture="once")
    def step():
        p.data -= 0.25 * p.data

    for _ in range(3):
        step()
    assert (p.item(), step.stats().replays) == (0.75**3, 2)


def test_a_copy_of_a_view_alone_is_a_leaf():
    other = copy.deepcopy(wf.ones(2, requires_grad=True)[:1])
    (other * 2).sum().backward()
    assert other.grad.tolist() == [2]


def test_writes_that_could_not_take_effect_are_refused():
    table = nn.Embedding(3, 1, sparse=True)
    table(wf.tensor([0])).sum().backward()
    with pytest.raises(wf.Error, match="sparse gradient"):
        table.weight.grad.data = wf.zeros(3, 1)
    array = np.zeros(1, "f")
    first, second = wf.from_numpy(array), wf.from_numpy(array)
    with pytest.raises(wf.Error, match="second import"):
        wf.jit(lambda: first.add_(1) * second, capture="once")()


def test_compiling_a_part_that_its_owner_has_adds_no_names():
    model = nn.Sequential(nn.Linear(1, 1))
    model.others = nn.ModuleList([wf.jit(model[0])])
    owner = nn.Linear(1, 1)
    owner.compiled = wf.jit(owner)
    assert (list(model.state_dict()), list(owner.eval().state_dict())) == (["0.weight", "0.bias"], ["weight", "bias"])


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = wf.jit(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)))
        self.blocks = nn.ModuleList([wf.jit(nn.Linear(4, 4))])
        self.transposed = self.block[0].weight.t()
        self.compiled = wf.jit(self.forward)

    def forward(self, x):
        return self.blocks[0](self.block(x)) @ self.transposed


def test_a_compiled_module_is_a_part_of_its_owner():
    model, x = Owner().eval(), wf.ones(64, 4)
    assert list(model.state_dict()) == ["block.0.weight", "block.0.bias", "blocks.0.weight", "blocks.0.bias"]
    assert model(x).tolist() == model(x).tolist() != model.train()(x).tolist()
    assert model.block.stats().calls == model.blocks[0].stats().calls == 3


def test_a_compiled_module_stays_compiled_and_passes_changes_on():
    layer = nn.Linear(2, 2)
    compiled = wf.jit(layer).eval().to(wf.float64)
    compiled.bias = None
    assert isinstance(compiled, nn.Linear)
    assert (layer.training, layer.bias, list(compiled.parameters())[0] is layer.weight) == (False, None, True)
    compiled(wf.ones(1, 2).double())
    assert compiled.stats().calls == 1


def test_a_copy_of_a_module_with_compiled_parts_and_views_is_independent():
    model, x = Owner().eval(), wf.ones(2, 4)
    other = copy.deepcopy(model)
    before = model.compiled(x).tolist()
    assert other.compiled(x).tolist() == before
    for each in (model, other):
        each.compiled(x).sum().backward()
    assert other.block[0].weight.grad.tolist() == model.block[0].weight.grad.tolist()
    nn.init.zeros_(other.block[0].weight)
    assert (model.compiled(x).tolist(), other.compiled(x).tolist()) == (before, [[0] * 4] * 2)


def test_a_compiled_module_is_pickled_as_one():
    compiled = wf.jit(nn.Linear(2, 2), capture="once")
    other, x = pickle.loads(pickle.dumps(compiled)), wf.ones(1, 2)
    assert other(x).tolist() == other(x).tolist() == compiled(x).tolist()
    assert other.stats().replays == 1


def test_containers_find_a_module_without_looking_through_the_others(monkeypatch):
    series, named = nn.ModuleList([nn.ReLU()]), nn.ModuleDict({"first": nn.ReLU()})
    for kind in (nn.ModuleList, nn.ModuleDict):
        monkeypatch.setattr(kind, "_modules", None)
    named["last"] = last = nn.ReLU()
    assert series.append(last)[-1] is series[1] is named["last"]
    assert (len(series), len(named), "first" in named) == (2, 2, True)
