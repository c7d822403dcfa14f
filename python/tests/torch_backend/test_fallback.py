"""What warmfuse lacks."""

import programs
import pytest
import torch
import torch.nn.functional as F
import warmfuse as wf
from comparison import assert_matches_eager
from warmfuse.torch_backend import UnsupportedError
from warmfuse.torch_backend.lowering import Lowering


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@torch.compiler.allow_in_graph
def hides_a_function(x):
    return Reversed.apply(x) + x * 3


@torch.library.custom_op("warmfuse_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, grad: 2 * grad)


def hooked(x):
    x.register_hook(lambda grad: grad * 5)
    return x


def changed_in_place(x):
    x = x + 1
    row = x[0]
    x.i0_()
    return x + row


LACKING = {
    "erfcx": lambda x: torch.special.erfcx(x) + torch.special.erfcx(x + 1),
    "i0": changed_in_place,
    "sort": lambda x: x.to(torch.int16).sort().indices + x,
    "custom autograd.Function": Reversed.apply,
    "autograd.Function": hides_a_function,
    "warmfuse_test.twice": twice,
    "register_hook": hooked,
    "complex64": lambda x: torch.fft.fft(x).abs(),
    "torch.func": torch.func.grad(lambda x: x.sin().sum()),
}


def between_ops(name):
    return lambda x: LACKING[name](x.sigmoid()).tanh()


@pytest.mark.parametrize("name", LACKING)
def test_it_runs_in_pytorch_and_one_line_names_it(name, logged):
    compiled = torch.compile(between_ops(name), backend="warmfuse", fullgraph=True)
    for _ in range(2):
        assert_matches_eager(between_ops(name), leaf(3, 3), compiled=compiled)
    assert len([line for line in logged() if name in line]) == 1


@pytest.mark.parametrize("name", LACKING)
def test_the_strict_back_end_raises(name):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=name) as failure:
        torch.compile(between_ops(name), backend="warmfuse_strict", fullgraph=True)(leaf(3, 3))
    assert isinstance(failure.value.inner_exception, UnsupportedError)


SLOW = {
    "convolution": lambda x: F.conv1d(x.repeat(9, 1)[None], x.repeat(9, 1)[:, :3, None], groups=9),
    "embedding_bag": lambda x: F.embedding_bag(torch.tensor([[0, 2], [1, 1]]), x, mode="max"),
}


@pytest.mark.parametrize("name", SLOW)
def test_only_the_strict_back_end_runs_an_op_that_is_faster_in_pytorch(name, logged):
    assert_matches_eager(SLOW[name], leaf(3, 3))
    assert not logged()
    assert_matches_eager(SLOW[name], leaf(3, 3), compiled=torch.compile(SLOW[name], backend="warmfuse"))
    assert len([line for line in logged() if name in line and "faster there" in line]) == 1


def test_results_that_are_for_pytorchs_backward_pass_are_refused():
    def function(x):
        bags, _, sizes, _ = torch.embedding_bag(x, torch.tensor([0, 2, 1]), torch.tensor([0, 2]), mode=1)
        return bags, sizes

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="for PyTorch's backward pass"):
        torch.compile(function, backend="warmfuse_strict", fullgraph=True)(leaf(3, 3))


REDEFINITIONS = {
    "unsqueeze_": lambda y: y.unsqueeze_(0),
    "t_": lambda y: y.t_(),
    "detach_": lambda y: y.detach_(),
    "as_strided_": lambda y: y.as_strided_((3, 2), (1, 3)),
    "shallow_copy_data_": lambda y: setattr(y, "data", y.detach() + 1),
}


@pytest.mark.parametrize("name", REDEFINITIONS)
@pytest.mark.parametrize("source", [torch.i0, torch.sin], ids=["PyTorch's", "warmfuse's"])
def test_a_value_may_change_its_shape_or_history_in_place(source, name):
    def function(x):
        y = source(x)
        before = y.sum(1)
        REDEFINITIONS[name](y)
        return before, y.sum(1)

    assert_matches_eager(function, leaf(2, 3), compiled=torch.compile(function, backend="warmfuse"))


def test_the_data_of_an_input_may_be_replaced(logged):
    def function(w, new):
        before = w + 2
        w.data = new + 1
        return before, w * 3

    assert_matches_eager(function, leaf(3), torch.randn(3), compiled=torch.compile(function, backend="warmfuse"))
    assert len([line for line in logged() if "shallow_copy_data_" in line]) == 1


def test_the_ops_around_it_run_in_warmfuse():
    compiled = torch.compile(between_ops("erfcx"), backend="warmfuse")
    x = leaf(3, 3)
    compiled(x)
    before = wf.stats().replays
    with torch.profiler.profile() as profile:
        compiled(x)
    assert {event.name for event in profile.events()} & {"aten::special_erfcx", "aten::sigmoid", "aten::tanh"} == {
        "aten::special_erfcx"
    }
    assert wf.stats().replays == before + 3


def test_nothing_is_logged_if_nothing_is_lacking(logged):
    torch.compile(lambda x: x.sin(), backend="warmfuse")(torch.ones(2))
    assert logged() == []


@pytest.mark.parametrize("backend", ["warmfuse", "warmfuse_strict"])
def test_arguments_that_a_lowering_refuses_only_when_it_runs(backend, logged):
    def function(x, w):
        y = (x * w).t()
        y[0].add_(1)
        return F.max_pool1d(y, 2, padding=1, dilation=3).clamp_min(0) + y[:, :1]  # Its window lies in the padding.

    compiled, args = torch.compile(function, backend=backend), (torch.randn(2, 3), torch.randn(3))
    if backend == "warmfuse_strict":
        with pytest.raises(UnsupportedError, match="max_pool2d"):
            compiled(*args)
        return
    for _ in range(2):
        assert_matches_eager(function, *args, compiled=compiled)
    assert len([line for line in logged() if "max_pool2d" in line]) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(25))
def test_pytorch_takes_over_a_random_function_if_every_lowering_refuses(seed, monkeypatch):
    def refuse(*_):
        raise wf.Error("refused")

    monkeypatch.setattr(Lowering, "apply", refuse)
    programs.check(seed)


def test_a_probability_out_of_range_is_an_error():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.compile(lambda p: F.binary_cross_entropy(p, p), backend="warmfuse_strict")(torch.tensor([1.5]))


def test_a_bad_index_is_an_error_and_changes_nothing():
    def function(table, rows, columns):
        table.add_(1)
        return table[rows, columns]

    compiled = torch.compile(function, backend="warmfuse_strict")
    table = torch.zeros(3, 3)
    with pytest.raises(wf.Error, match="out of range"):
        compiled(table, torch.tensor([0]), torch.tensor([3]))
    assert compiled(table, torch.tensor([0]), torch.tensor([-3])).tolist() == [1]
