import pytest

import decentsgd
from conformance import CHECKS, RANKS

MIXING = ("gossip_follows_the_dense_recurrence", "a_model_that_is_not_finite_is_named_and_left_out")


@pytest.mark.ranks(RANKS)
@pytest.mark.parametrize(
    ("name", "shared_memory"), [(name, "1") for name in CHECKS] + [(name, "0") for name in MIXING]
)
def test_mpi_ranks_conform(comm, monkeypatch, name, shared_memory):
    monkeypatch.setenv("DECENTSGD_SHARED_MEMORY", shared_memory)
    CHECKS[name](decentsgd.init(comm).group)
