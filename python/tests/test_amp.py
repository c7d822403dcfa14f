"""Autocast to float16, and GradScaler, beside PyTorch's."""

import copy
import math
import pickle

import pytest
import torch
import warmfuse as wf
import warmfuse.nn.functional as F
from warmfuse import nn

OPTIONS = {"init_scale": 1000.0, "growth_factor": 3.0, "backoff_factor": 0.3, "growth_interval": 2}
#: What the loss is multiplied by in each step. The largest is finite until it is scaled.
FACTORS = [math.inf, 1, 1, 1, math.nan, 1, 1e37, 1, 1, -math.inf, 1, 1]


class Run:
    """Two optimizers, of which only the first has gradients that overflow."""

    def __init__(self, library, sparse=False):
        self.library = library
        self.first = library.tensor([[1.0, -2.0], [0.5, 3.0], [2.0, 1.0]], requires_grad=True)
        self.second = library.tensor([0.3, 0.7], requires_grad=True)
        self.sparse = sparse
        self.optimizers = [
            library.optim.SGD([self.first], lr=0.1) if sparse else library.optim.AdamW([self.first], lr=0.1),
            library.optim.SGD([self.second], lr=0.1, momentum=0.9, dampening=0.5),
        ]
        self.scaler = library.amp.GradScaler("cpu", **OPTIONS)

    def backward(self, factor):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        rows = self.library.nn.functional.embedding(self.library.tensor([0, 2, 0]), self.first, sparse=self.sparse)
        self.scaler.scale((rows**2).sum() * factor + (self.second**2).sum()).backward()
        self.scaler.unscale_(self.optimizers[1])
        self.library.nn.utils.clip_grad_norm_([self.second], 1.0)

    def steps(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)

    def whole(self, factor):
        self.backward(factor)
        self.steps()
        self.scaler.update()


def values_of(state):
    return {name: tensor.tolist() for name, tensor in state.items()}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["eager", "always", "once", "once in parts"])
def test_the_scaler_does_what_pytorchs_does(mode, sparse):
    ours, theirs = Run(wf, sparse), Run(torch, sparse)
    if mode == "once in parts":
        ours.backward, ours.steps = wf.jit(ours.backward, capture="once"), wf.jit(ours.steps, capture="once")
    step = wf.jit(ours.whole, capture=mode) if mode in ("always", "once") else ours.whole
    for index, factor in enumerate(FACTORS):
        before, misses = values_of(ours.optimizers[0].state_dict()), wf.stats().misses
        step(wf.tensor(float(factor)))
        assert index < 3 or wf.stats().misses == misses
        theirs.whole(torch.tensor(float(factor)))
        assert ours.scaler.state_dict() == theirs.scaler.state_dict()
        assert (values_of(ours.optimizers[0].state_dict()) == before) == (factor != 1)
        for got, wanted in [(ours.first, theirs.first), (ours.second, theirs.second)]:
            torch.testing.assert_close(torch.tensor(got.tolist()), wanted.detach())
    if mode == "always":
        assert step.stats().hits + step.stats().misses == len(FACTORS)  # No step was cut by reading a value.
    if "once" in mode:
        assert (step if mode == "once" else ours.steps).stats().replays >= len(FACTORS) - 3


def test_defaults_and_state_dicts_are_pytorchs():
    assert wf.GradScaler().state_dict() == torch.amp.GradScaler("cpu").state_dict()
    theirs, ours = Run(torch), wf.GradScaler()
    theirs.whole(1)
    ours.load_state_dict(theirs.scaler.state_dict())
    for scaler in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert repr(sorted(scaler.state_dict().items())) == repr(sorted(theirs.scaler.state_dict().items()))
    assert [each.item() for each in ours.scale((wf.ones(1), wf.tensor(2.0)))] == [1000, 2000]


def test_a_new_scale_or_option_reaches_a_replay():
    run = Run(wf)
    step = wf.jit(run.whole, capture="once")
    for new_scale in (8, wf.tensor([16.0])):
        step(1)
        step(1)
        run.scaler.update(new_scale)
        step(math.inf)
        assert run.scaler.get_scale() == pytest.approx(0.3 * float(new_scale))
    run.scaler.set_backoff_factor(0.5)
    step(math.inf)
    assert run.scaler.get_scale() == pytest.approx(0.15 * 16)


def test_the_scale_stops_growing_before_infinity():
    weight = wf.zeros(1, requires_grad=True)
    optimizer, scaler = wf.optim.SGD([weight]), wf.GradScaler(init_scale=2.0**127, growth_interval=1)
    scaler.scale((weight * 0).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**127


def test_an_overridden_step_is_called_and_a_disabled_scaler_only_steps():
    class Counting(wf.optim.SGD):
        def step(self, answer):
            super().step()
            return answer

    weight = wf.ones(1, requires_grad=True)
    optimizer = Counting([weight], lr=1)
    for scaler, factor, expected in [(wf.GradScaler(), math.inf, 1), (wf.GradScaler(enabled=False), 3, -2)]:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        assert scaler.step(optimizer, answer=42) == 42
        scaler.update()
        assert weight.item() == expected
    assert (scaler.state_dict(), scaler.get_scale(), scaler.is_enabled()) == ({}, 1, False)


def test_misuse_is_an_error_that_changes_nothing():
    run = Run(wf)
    scaler, optimizer, state = run.scaler, run.optimizers[1], run.scaler.state_dict()
    half = wf.ones(1, dtype=wf.float16, requires_grad=True)
    half.sum().backward()

    def refuses(message, function, *args, **kwargs):
        with pytest.raises(wf.Error, match=message):
            function(*args, **kwargs)

    refuses("needs a step", scaler.update)
    run.backward(1)
    refuses("already been called", scaler.unscale_, optimizer)
    run.steps()
    refuses("already been called", scaler.step, optimizer)
    refuses("after step", scaler.unscale_, optimizer)
    refuses("float16 gradients", scaler.step, wf.optim.SGD([half]))
    refuses("one element", scaler.update, wf.ones(2))
    refuses("not enabled", scaler.load_state_dict, {})
    refuses("lacks", scaler.load_state_dict, {"scale": 2.0})
    refuses("_growth_tracker is 0.5", scaler.load_state_dict, state | {"scale": 2.0, "_growth_tracker": 0.5})
    for name, value in [
        ("init_scale", 0),
        ("init_scale", 1e39),
        ("growth_factor", 1),
        ("backoff_factor", math.nan),
        ("growth_interval", 0),
    ]:
        refuses("must be", wf.GradScaler, **{name: value})
    assert scaler.state_dict() == state and half.grad.item() == 1


def test_float16_training_keeps_small_gradients_and_resumes_from_a_checkpoint(tmp_path):
    x, path = wf.randn(8, 4), tmp_path / "run.safetensors"

    def start(**options):
        model = nn.Linear(4, 4)
        return model, wf.optim.SGD(model.parameters(), lr=1e6, momentum=0.5), wf.GradScaler(**options)

    def train(model, optimizer, scaler, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            with wf.autocast(dtype=wf.float16):
                loss = F.mse_loss(model(x), x) * 1e-8
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return values_of(model.state_dict()), scaler.state_dict()

    unscaled, first, second = (
        start(enabled=False),
        start(init_scale=1e15, backoff_factor=0.01, growth_interval=3),
        start(),
    )
    assert train(*unscaled, 0) == train(*unscaled, 2)
    assert train(*first, 0)[0] == train(*first, 1)[0] != train(*first, 3)[0]
    wf.save_checkpoint(path, *first[:2], {"step": "4"}, scaler=first[2])
    assert wf.load_checkpoint(path, *second) == {"step": "4"}
    assert train(*first, 4) == train(*second, 4)

    wf.save_checkpoint(path, *unscaled[:2])
    with pytest.raises(wf.Error, match="no scaler's state was saved"):
        wf.load_checkpoint(path, *second)
    assert train(*first, 0) == train(*second, 0)


def test_autocast_takes_its_dtype_as_pytorchs_does():
    x = wf.ones(2, 2)
    product = wf.jit(lambda x: x @ x, capture="once")
    for mode, dtype in [
        (wf.autocast("cuda"), wf.float16),
        (wf.autocast("cpu"), wf.bfloat16),
        (wf.autocast(), wf.bfloat16),
    ]:
        with mode:
            assert product(x).dtype == product(x.bfloat16()).dtype == product(x.half()).dtype == dtype
    with wf.autocast("cpu", wf.float16), wf.autocast("cpu"):
        assert (product(x).dtype, product(x.double()).dtype) == (wf.float16, wf.float64)


def test_under_float16_the_ops_that_overflow_give_float32():
    x = wf.full([2, 2], 40000, dtype=wf.float16)
    names = "exp expm1 log log2 log10 log1p reciprocal rsqrt tan square sum norm"
    with wf.autocast("cuda"):
        results = [getattr(wf, name)(x) for name in names.split()]
        results += [function(x, 1) for function in (wf.cumsum, wf.logsumexp, wf.softmax, wf.log_softmax)]
        results += [F.softplus(x), F.layer_norm(x, [2]), F.rms_norm(x, [2]), 2**x, x**2]
        assert {each.dtype for each in results} == {wf.float32}
        assert ((x**2).sum().item(), x.tanh().dtype, x.clone().pow_(1).dtype) == (4 * 40000**2, wf.float16, wf.float16)
    assert x.sum().dtype == wf.float16
