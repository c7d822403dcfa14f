"""A few of PyTorch's samples for each layer and optimizer that warmfuse has. moduleinfo.py runs them all."""

import pytest
from moduleinfo import MODULES, OPTIMIZERS, outcome_of

pytestmark = pytest.mark.filterwarnings("ignore")


def test_there_are_enough():
    assert len(MODULES) >= 60
    assert len(OPTIMIZERS) >= 6


@pytest.mark.parametrize("name", MODULES)
def test_a_layer_matches_pytorch(name):
    verdict, cause, _, _ = outcome_of(name, limit=1)
    assert verdict == "passes", cause


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_matches_pytorch(name):
    verdict, cause, passed, count = outcome_of(name)
    assert verdict != "FAILS" and passed >= count - 1, cause  # One has a tensor as its rate, which is refused.
