"""A few of PyTorch's samples for each op that warmfuse offers, and for some of the rest. opinfo.py runs them all."""

import pytest
from opinfo import ENTRIES, check_api, check_backend, dtype_for, outcome_of, warmfuse_op

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = [name for name, entry in ENTRIES.items() if dtype_for(entry)]
OFFERED = [name for name in NAMES if warmfuse_op(ENTRIES[name])]
#: Entries named like an op of warmfuse's, some of whose samples do not run under warmfuse_strict. See docs/torch.md.
EXCEPTIONS = """
    allclose equal masked_select narrow nn.functional.one_hot norm.nuc repeat_interleave
    nn.functional.linear_cross_entropy.chunked nn.functional.linear_cross_entropy.chunked_none
    nn.functional.ctc_loss nn.functional.gaussian_nll_loss
"""
#: Those with a lowering or a decomposition of the back end's own.
COMPOSED = """
    __getitem__ addmm addmv baddbmm diagonal diagonal_scatter fmod index_copy index_fill scatter select_scatter
    sinc slice_scatter std_mean unfold xlogy nn.functional.binary_cross_entropy nn.functional.celu
    nn.functional.cosine_similarity angle native_group_norm nn.functional.grid_sample
"""
PASSING = sorted({*OFFERED, *COMPOSED.split()} - {*EXCEPTIONS.split()})


def test_there_are_enough():
    assert len(PASSING) >= 150


@pytest.mark.parametrize("name", [*PASSING, *EXCEPTIONS.split()])
def test_an_op_matches_eager(name):
    verdict, cause, _, _ = outcome_of(ENTRIES[name], check_backend, dtype_for(ENTRIES[name]), limit=2)
    assert verdict == "passes" or (name not in PASSING and verdict != "FAILS"), cause


@pytest.mark.parametrize("name", OFFERED)
def test_warmfuses_own_op_matches_or_refuses(name):
    verdict, cause, _, _ = outcome_of(ENTRIES[name], check_api, dtype_for(ENTRIES[name]), limit=4)
    assert verdict != "FAILS", cause
