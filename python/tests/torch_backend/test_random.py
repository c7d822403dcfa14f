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
    "bernoulli": lambda x: torch.bernoulli(0.2 * x),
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
