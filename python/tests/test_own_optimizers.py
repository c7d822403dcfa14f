"""Optimizers that users write as they would for PyTorch."""

import copy

import pytest
import torch
import warmfuse as wf


def rule_for(library):
    class Averaging(library.optim.Optimizer):
        def __init__(self, params, lr=0.1, decay=(0.5, 0.25)):
            super().__init__(params, dict(lr=lr, decay=decay))

        @library.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    state = self.state[p]
                    if not state:
                        state.update(step=0, average=library.zeros_like(p), total=library.zeros(()))
                    state["step"] += 1
                    state["average"].mul_(group["decay"][0]).add_(p.grad)
                    state["total"] = state["total"] + p.grad.abs().sum()
                    p.add_(state["average"] / state["total"], alpha=-group["lr"] / state["step"])

    return Averaging


def start(library=wf):
    model = library.nn.Linear(2, 1)
    model.load_state_dict({"weight": library.tensor([[1.0, 2.0]]), "bias": library.tensor([3.0])})
    return model, rule_for(library)([{"params": [model.weight], "decay": (0.9, 0)}, {"params": [model.bias]}])


def train(model, optimizer, library=wf):
    optimizer.zero_grad()
    model(library.ones(2)).square().sum().backward()
    optimizer.step()


def values(model):
    return [value for parameter in model.parameters() for value in parameter.flatten().tolist()]


@pytest.mark.parametrize("resume", ["checkpoint", "state_dict", "copy"])
def test_it_trains_as_in_pytorch_and_resumes(resume, tmp_path):
    reference, first, second = start(torch), start(), start()
    for _ in range(5):
        train(*reference, torch)
    for _ in range(2):
        train(*first)
    train(*second)  # Its state is then replaced.
    if resume == "checkpoint":
        wf.save_checkpoint(tmp_path / "run", *first)
        wf.load_checkpoint(tmp_path / "run", *second)
    elif resume == "state_dict":
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(source.state_dict())
    else:
        second = copy.deepcopy(first)
    for each, step in ((first, train), (second, wf.jit(train))):
        for _ in range(3):
            step(*each)
        assert values(each[0]) == pytest.approx(values(reference[0]))


def test_a_scaler_skips_its_step_after_an_overflow():
    (model, optimizer), scaler = start(), wf.GradScaler()
    for factor in (float("inf"), 1):
        optimizer.zero_grad()
        scaler.scale(model(wf.ones(2)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert len(optimizer.state) == (2 if factor == 1 else 0)
    assert values(model) == pytest.approx([0.95, 1.95, 2.9])


def test_it_is_not_replayed_as_its_python_would_not_run():
    with pytest.raises(wf.Error, match="optimizer that is written in Python"):
        wf.jit(train, capture="once")(*start())


def test_state_that_cannot_be_saved_is_named():
    _, optimizer = start()
    optimizer.state["count"] = 1
    with pytest.raises(TypeError, match="under 'count'"):
        optimizer.state_dict()
