"""Random ops draw warmfuse's numbers, under PyTorch's seed."""

import math

import pytest
import torch
import torch.nn.functional as F
import warmfuse as wf
from torch.utils.checkpoint import checkpoint


def strict(function):
    return torch.compile(function, backend="warmfuse_strict", fullgraph=True)


def test_pytorchs_seed_governs_dropout():
    dropout, x = strict(lambda x: F.dropout(x, 0.5)), torch.ones(200)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        wf.manual_seed(len(runs))
        runs.append(torch.stack([dropout(x), dropout(x)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(*runs[0])


def test_only_a_draw_advances_pytorchs_generator_and_none_advances_warmfuses():
    x = torch.ones(2, 4, 4)
    ours, theirs = wf.get_rng_state(), torch.get_rng_state()
    strict(lambda x: F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5, training=False))(x)
    assert torch.equal(torch.get_rng_state(), theirs)
    strict(lambda x: F.dropout(x, 0.5))(x)
    assert not torch.equal(torch.get_rng_state(), theirs)
    assert wf.get_rng_state() == ours


@pytest.mark.parametrize("checkpointed", ["no", "inside", "outside"])
def test_the_backward_pass_has_the_mask_of_its_own_call(checkpointed):
    def drop(x):
        return F.dropout(x, 0.25)

    function = {
        "no": strict(drop),
        "inside": strict(lambda x: checkpoint(drop, x, use_reentrant=False)),
        "outside": lambda x: checkpoint(strict(drop), x, use_reentrant=True),
    }[checkpointed]
    x = torch.ones(500, requires_grad=True)
    first, _ = function(x), function(x)
    first.sum().backward()
    assert torch.equal(x.grad, first)


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x * 1, 0.3, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x[:, None], 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x[:, None], x[:4, None], x[:4, None], dropout_p=0.3),
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 9, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randperm": lambda x: (torch.randperm(len(x)) - torch.arange(len(x))).abs(),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x, 3 * x),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "exponential_": lambda x: x.clone().exponential_(2),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(1, 0.5),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "bernoulli": lambda x: torch.bernoulli(0.2 * x),
    "multinomial without replacement": lambda x: (
        torch.multinomial(x[:, None] * torch.tensor([1.0, 0, 3]), 3) @ torch.tensor([9, 3, 1])
    ),
    "multinomial": lambda x: torch.multinomial(x[:, None] * torch.tensor([1.0, 0, 3]), 1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_the_distribution_of_pytorchs(name):
    count = 20_000
    ours, theirs = (
        draw(torch.ones(count)).double().flatten() for draw in (strict(lambda x: DRAWS[name](x)), DRAWS[name])
    )
    # The two-sample Kolmogorov-Smirnov test, at a level of about 1e-5.
    points = theirs.quantile(torch.linspace(0, 1, 101, dtype=torch.float64)) + 1e-4
    shares = [(sample[:, None] <= points).double().mean(0) for sample in (ours, theirs)]
    assert (shares[0] - shares[1]).abs().max() < 2.5 * math.sqrt(2 / count)


#: Each with what holds of every draw in eager mode.
RANGES = {
    "rand_like": (torch.rand_like, lambda x: (x >= 0) & (x < 1)),
    "uniform_": (lambda x: x.uniform_(1, 2), lambda x: (x >= 1) & (x < 2)),
    "uniform_ below 0": (lambda x: x.uniform_(-1001, -996), lambda x: (x > -1002) & (x < -996)),
    "randn_like": (torch.randn_like, torch.isfinite),
    "randint_like": (lambda x: torch.randint_like(x, 1, 4096), lambda x: (x >= 1) & (x < 4096)),
    "exponential_": (lambda x: x.exponential_(), lambda x: (x > 0) & x.isfinite()),
    "geometric_": (lambda x: x.geometric_(0.5), lambda x: (x >= 1) & x.isfinite()),
    "cauchy_": (lambda x: x.cauchy_(), lambda x: ~x.isnan()),
    "log_normal_": (lambda x: x.log_normal_(0, 1), lambda x: (x > 0) & x.isfinite()),
    "bernoulli_ never": (lambda x: x.bernoulli_(0), lambda x: x == 0),
    "bernoulli always": (torch.bernoulli, lambda x: x == 1),
    "native_dropout of nothing": (lambda x: torch.native_dropout(x, 0, True)[0], lambda x: x == 1),
}


@pytest.fixture(scope="module")
def extreme_seeds():
    """Two seeds, under which the first 2**16 uniform draws include the least that there is, and the greatest."""
    ends = strict(lambda: torch.rand(2**16).aminmax())
    seeds = {}
    for seed in range(10_000):
        torch.default_generator.manual_seed(seed)
        seeds |= {end.item(): seed for end in ends() if end.item() in (0, 1 - 2**-24)}
        if len(seeds) == 2:
            return list(seeds.values())
    pytest.fail("no seed gave an extreme draw")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RANGES)
def test_the_rarest_draws_keep_to_the_range_of_eager(name, dtype, extreme_seeds):
    draw, holds = RANGES[name]
    compiled = strict(lambda: draw(torch.ones(2**16, dtype=dtype)))
    for seed in extreme_seeds:
        torch.manual_seed(seed)
        drawn = compiled()
        assert drawn.dtype == dtype and holds(drawn.double()).all()


def test_a_small_probability_is_not_rounded_to_16_bits():
    kept = strict(lambda x: torch.native_dropout(x, 0.001, True)[1])(torch.ones(10**6, dtype=torch.bfloat16))
    assert 850 < (~kept).sum() < 1150


@pytest.mark.parametrize(
    "name", ["normal", "normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "bernoulli"]
)
def test_a_draw_gives_its_operands_a_gradient_of_zero(name):
    x = torch.ones(3, requires_grad=True)
    strict(lambda x: DRAWS[name](x))(x).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.half().uniform_(0, 1e5),
        lambda x: x.exponential_(-1),
        lambda x: torch.normal(x, -x),
        lambda x: torch.bernoulli(2 * x),
    ],
)
def test_a_draw_that_eager_refuses_is_refused(draw):
    for function in (draw, torch.compile(draw, backend="warmfuse")):
        with pytest.raises(RuntimeError):
            function(torch.ones(3))
