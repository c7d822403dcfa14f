"""Schedulers give PyTorch's rates, compile nothing, and resume from a checkpoint."""

import math

import pytest
import torch
import warmfuse as wf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCHEDULERS = [
    "LambdaLR(o, [lambda e: 1 / (e + 1), lambda e: e % 3])",
    "MultiplicativeLR(o, lambda e: 0.9)",
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [5, 0, 5, 9])",
    "ExponentialLR(o, 0.8)",
    "ConstantLR(o)",
    "LinearLR(o, 0.1, 0.8, 7)",
    "PolynomialLR(o, 9, 2.0)",
    "CosineAnnealingLR(o, 4, 0.01)",
    "CosineAnnealingWarmRestarts(o, 2, 2, 0.01)",
    "CosineAnnealingWarmRestarts(o, 3)",
    "OneCycleLR(o, [1.0, 2.0], 15)",
    "OneCycleLR(o, 1.0, epochs=4, steps_per_epoch=4, anneal_strategy='linear', three_phase=True)",
    "CyclicLR(o, [0.1, 0.2], 1.0, 2, 3, 'triangular2')",
    "CyclicLR(o, 0.1, 1.0, 3, mode='exp_range', gamma=0.9, cycle_momentum=False)",
    "CyclicLR(o, 0.1, 1.0, 2, scale_fn=lambda cycle: 1 / cycle)",
    "ReduceLROnPlateau(o, patience=1, cooldown=1, min_lr=0.002)",
    "ReduceLROnPlateau(o, 'max', 0.5, 0, 0.3, 'abs')",
    "ChainedScheduler([ConstantLR(o), ExponentialLR(o, 0.9)])",
    "SequentialLR(o, [LinearLR(o, total_iters=3), CosineAnnealingLR(o, 5), LambdaLR(o, lambda e: e + 1)], [3, 10])",
    "type('Own', (_LRScheduler,), {'get_lr': lambda s: [b / (s.last_epoch + 2) for b in s.base_lrs]})(o)",
]


def start(library, expression):
    model = library.nn.Linear(1, 1)
    optimizer = library.optim.Adam([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3}], lr=0.1)
    return model, optimizer, eval(expression, vars(library.optim.lr_scheduler) | {"o": optimizer})


def follow(optimizer, scheduler, epochs):
    seen = []
    for epoch in epochs:
        seen += [*scheduler.get_last_lr(), *(each for g in optimizer.param_groups for each in (g["lr"], *g["betas"]))]
        scheduler.step(*[math.sin(epoch)] * ("Plateau" in type(scheduler).__name__))
    return seen


@pytest.mark.parametrize("expression", SCHEDULERS)
def test_the_rates_are_pytorchs_across_a_checkpoint(expression, tmp_path):
    expected = follow(*start(torch, expression)[1:], range(14))
    model, optimizer, scheduler = start(wf, expression)
    found = follow(optimizer, scheduler, range(6))
    wf.save_checkpoint(tmp_path / "run", model, optimizer, {"mine": "1"}, scheduler=scheduler)
    model, optimizer, scheduler = start(wf, expression)
    assert wf.load_checkpoint(tmp_path / "run", model, optimizer, scheduler=scheduler) == {"mine": "1"}
    assert found + follow(optimizer, scheduler, range(6, 14)) == pytest.approx(expected, rel=1e-12, abs=1e-15)


@pytest.mark.parametrize("expression", SCHEDULERS[:16])
def test_last_epoch_and_a_given_epoch_mean_what_they_do_in_pytorch(expression):
    def rates(library):
        _, optimizer, scheduler = start(library, expression)
        follow(optimizer, scheduler, range(2))
        resumed = eval(f"{expression[:-1]}, last_epoch=2)", vars(library.optim.lr_scheduler) | {"o": optimizer})
        seen = follow(optimizer, resumed, range(3))
        resumed.step(7.5 if "Cosine" in expression else 7)
        return seen + resumed.get_last_lr()

    assert rates(wf) == pytest.approx(rates(torch), rel=1e-12, abs=1e-15)


@pytest.mark.parametrize(("expression", "replays"), [("ExponentialLR(o, 0.5)", 5), ("OneCycleLR(o, 1.0, 10)", 0)])
def test_a_schedule_compiles_nothing(expression, replays):
    (model, optimizer, scheduler), (twin, *others) = start(wf, expression), start(wf, expression)
    twin.load_state_dict(model.state_dict())

    def train(model, optimizer):
        optimizer.zero_grad()
        model(wf.ones(1)).square().sum().backward()
        optimizer.step()

    step = wf.jit(lambda: train(model, optimizer), capture="once")
    for _ in range(6):
        step()
        scheduler.step()
        train(twin, others[0])
        others[1].step()
    assert step.stats().misses <= 1 and step.stats().replays == replays
    assert wf.allclose(model.weight, twin.weight)
    with pytest.raises(wf.Error, match="it steps a scheduler"):
        wf.jit(scheduler.step, capture="once")()


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    saved, (model, optimizer, scheduler) = start(wf, "StepLR(o, 1)"), start(wf, "StepLR(o, 1)")
    saved[2].step()
    wf.save_checkpoint(tmp_path / "without", *saved[:2])
    wf.save_checkpoint(tmp_path / "with", *saved[:2], scheduler=saved[2])
    with pytest.raises(wf.Error, match="no state of a StepLR"):
        wf.load_checkpoint(tmp_path / "without", model, optimizer, scheduler=scheduler)
    with pytest.raises(wf.Error, match="no state of a ConstantLR"):
        wf.load_checkpoint(tmp_path / "with", model, optimizer, scheduler=start(wf, "ConstantLR(o)")[2])
    with pytest.raises(wf.Error, match="weight"):
        wf.load_checkpoint(tmp_path / "with", wf.nn.Linear(2, 1), optimizer, scheduler=scheduler)
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.1)
