"""How a streamed model is cut."""

import pytest
from torch import nn

from decentsgd.engine.layout import lay_out
from decentsgd.engine.slices import cut


@pytest.mark.parametrize(
    ("delay", "leads"), [(None, list(range(12))), (4, [1, 5, 9]), (5, [2, 8]), (12, [6]), (30, [6])]
)
def test_a_slice_leaves_only_once_the_last_has_had_its_delay(delay, leads):
    slices = cut(lay_out(nn.Linear(1000, 101, bias=False)), None, 12, delay=delay)
    assert [part.lead for part in slices] == leads
    assert sum(part.stop - part.start for part in slices) == 101_000
