"""A few of PyTorch's samples for each op that warmfuse offers, and for some of the rest. opinfo.py runs them all."""

import pytest
from opinfo import ENTRIES, check_api, check_backend, dtype_for, outcome_of, warmfuse_op
from warmfuse.torch_backend.lowering.table import _LOWERINGS

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = [name for name, entry in ENTRIES.items() if dtype_for(entry)]
OFFERED = [name for name in NAMES if warmfuse_op(ENTRIES[name])]
#: Entries named like an op of warmfuse's, some of whose samples do not run under warmfuse_strict. See docs/torch.md.
EXCEPTIONS = """
    allclose equal masked_select narrow tensor_split unique_consecutive nn.functional.ctc_loss
    nn.functional.gaussian_nll_loss nn.functional.one_hot nn.functional.linear_cross_entropy.chunked
    nn.functional.linear_cross_entropy.chunked_none
    linalg.matrix_norm linalg.matrix_power linalg.norm linalg.norm.subgradients_at_zero norm.nuc
"""
#: Others with a lowering or a decomposition of the back end's own.
COMPOSED = "__getitem__ angle mvlgamma.mvlgamma_p_3 native_group_norm nonzero_static put"
LOWERED = {op.overloadpacket.__name__ for op in _LOWERINGS}
PASSING = sorted({*OFFERED, *COMPOSED.split()} - {*EXCEPTIONS.split()})


def test_there_are_enough():
    assert len(PASSING) >= 400


@pytest.mark.parametrize("name", [*PASSING, *EXCEPTIONS.split()])
def test_an_op_matches_eager(name):
    entry = ENTRIES[name]
    limit = 2 if entry.name in LOWERED or name.startswith("nn.") else 1  # PyTorch makes the others of these.
    verdict, cause, _, _ = outcome_of(entry, check_backend, dtype_for(entry), limit)
    assert verdict == "passes" or (name not in PASSING and verdict != "FAILS"), cause


#: Some of their samples need a factorisation, have a negative eps or no channels, or pass a function of PyTorch's.
PARTLY_REFUSED = """
    linalg.matrix_norm linalg.matrix_power linalg.norm linalg.norm.subgradients_at_zero norm.nuc
    nn.functional.batch_norm nn.functional.layer_norm nn.functional.rms_norm
    nn.functional.triplet_margin_with_distance_loss
"""


@pytest.mark.parametrize("name", OFFERED)
def test_warmfuses_own_op_matches_or_refuses(name):
    verdict, cause, _, _ = outcome_of(ENTRIES[name], check_api, dtype_for(ENTRIES[name]), limit=2)
    assert verdict == "passes" or (name in PARTLY_REFUSED.split() and verdict != "FAILS"), cause
