"""What training scripts that were written for PyTorch do with optimizers and `backward`."""

import copy

import pytest
import torch
import warmfuse as wf

X = [[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]]
MODES = pytest.mark.parametrize("wrap", [lambda step: step, wf.jit, wf.jit(capture="once")])


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            None if a is None else torch.from_dlpack(a.detach()), None if b is None else b.detach()
        )


def linear(m):
    model = m.nn.Linear(3, 2)
    model.load_state_dict({"weight": m.tensor(X) / 4, "bias": m.tensor([0.5, -0.25])})
    return model


def stepper(m, model, optimizer, wrap=lambda step: step):
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    wrapped = wrap(step) if m is wf else step
    return lambda: wrapped(m.tensor(X))


@MODES
@pytest.mark.parametrize(
    "rule, schedule",
    [("SGD", "OneCycleLR(o, 0.1, 6)"), ("SGD", "CyclicLR(o, 0.01, 0.1, 2)"), ("RMSprop", "OneCycleLR(o, 0.1, 6)")],
)
def test_a_cycle_gives_momentum_to_an_optimizer_that_had_none(rule, schedule, wrap):
    def train(m):
        model = linear(m)
        optimizer = getattr(m.optim, rule)(model.parameters(), lr=0.1)
        scheduler = eval(schedule, {**vars(m.optim.lr_scheduler), "o": optimizer})
        step = stepper(m, model, optimizer, wrap)
        for _ in range(5):
            step()
            scheduler.step()
        return model.parameters()

    assert_same(train(wf), train(torch))


@MODES
def test_momentum_that_comes_late_starts_undampened_and_is_saved(wrap):
    def train(m):
        model = linear(m)
        first, second = (m.optim.SGD(model.parameters(), lr=0.1, dampening=0.5) for _ in range(2))
        step = stepper(m, model, first, wrap)
        for momentum in 0, 0, 0.9, 0.9:
            first.param_groups[0]["momentum"] = momentum
            step()
        second.load_state_dict(first.state_dict())
        model, second = copy.deepcopy((model, second))
        stepper(m, model, second, wrap)()
        return model.parameters()

    assert_same(train(wf), train(torch))


def test_a_state_that_is_refused_leaves_no_momentum_behind():
    model = linear(wf)
    plain = wf.optim.SGD(model.parameters())
    names, state = list(plain.state_dict()), wf.optim.SGD(model.parameters(), momentum=0.9).state_dict()
    del state["state.1.momentum_buffer"]
    with pytest.raises(wf.Error, match=r"missing tensor \"state\.1\.momentum_buffer"):
        plain.load_state_dict(state)
    assert list(plain.state_dict()) == names


@pytest.mark.parametrize("rule", ["SGD", "AdamW"])
def test_the_first_group_may_be_empty(rule, tmp_path):
    def train(m):
        model = linear(m)
        groups = [{"params": [], "weight_decay": 0}, {"params": model.parameters(), "weight_decay": 0.5}]
        optimizer = getattr(m.optim, rule)(groups, lr=0.1)
        for _ in range(2):
            stepper(m, model, optimizer)()
            if m is wf:
                wf.save_checkpoint(tmp_path / "run", model, optimizer)
                wf.load_checkpoint(tmp_path / "run", model, optimizer)
        return model.parameters()

    assert_same(train(wf), train(torch))


@pytest.mark.parametrize("wrap", [lambda step: step, wf.jit])
def test_an_optimizer_may_be_made_before_a_lazy_layer_is_called(wrap):
    ours, theirs = wf.nn.LazyLinear(2), torch.nn.LazyLinear(2)
    our_step = stepper(wf, ours, wf.optim.Adam(ours.parameters(), lr=0.1), wrap)
    their_step = stepper(torch, theirs, torch.optim.Adam(theirs.parameters(), lr=0.1))
    wf.manual_seed(0)
    theirs.load_state_dict(
        {name: torch.from_dlpack(each.detach()) for name, each in wf.nn.Linear(3, 2).state_dict().items()}
    )
    wf.manual_seed(0)
    for _ in range(3):
        our_step()
        their_step()
    assert_same(ours.parameters(), theirs.parameters())


def test_a_parameter_cannot_change_its_shape_after_a_step():
    model = linear(wf)
    optimizer = wf.optim.Adam(model.parameters())
    stepper(wf, model, optimizer)()
    model.bias.data = wf.zeros(5)
    with pytest.raises(wf.Error, match="make a new optimizer"):
        optimizer.step()


@MODES
@pytest.mark.parametrize(
    "call",
    [
        "loss.backward(inputs=a)",
        "loss.backward(inputs=(each for each in (b, b, unused)))",
        "loss.backward(inputs=[a, hidden, hidden])",
        "m.autograd.backward([loss, hidden.sum()], inputs=[b])",
    ],
)
def test_backward_with_inputs_adds_to_their_gradients_alone(call, wrap):
    def gradients(m):
        a, b, unused = (m.tensor(X, requires_grad=True) for _ in range(3))

        def step():
            hidden = a.sin() * b
            eval(call, dict(m=m, a=a, b=b, unused=unused, hidden=hidden, loss=(hidden * a).sum()))
            return hidden.grad if "[a, hidden" in call else None

        wrapped = wrap(step) if m is wf else step
        return [wrapped(), wrapped(), wrapped(), a.grad, b.grad, unused.grad]

    assert_same(gradients(wf), gradients(torch))


@pytest.mark.parametrize(
    "inputs, error, text",
    [("[]", wf.Error, "is empty"), ("[x, x.detach()]", wf.Error, "input 1 does not"), ("[3]", TypeError, "tensors")],
)
def test_backward_refuses_wrong_inputs(inputs, error, text):
    x = wf.ones(2, requires_grad=True)
    with pytest.raises(error, match=text):
        x.sum().backward(inputs=eval(inputs))
