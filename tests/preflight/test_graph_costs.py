"""Our step beside a hand-written loop's, at real widths with few layers. Both are compiled, and neither runs."""

import graphs
import pytest
from helpers import full, in_full


@pytest.fixture(scope="module")
def compare():
    with graphs.comparing() as shared:
        yield shared


@pytest.mark.parametrize("name", ["ResNet-50", "ViT-B", *in_full(*sorted(graphs.JOBS.keys() - {"ResNet-50", "ViT-B"}))])
def test_a_step_needs_no_more_memory_or_arithmetic_than_one_by_hand(compare, name):
    found = compare(name, layers=2)
    assert found.memory <= graphs.BOUND and 0.5 < found.arithmetic <= graphs.BOUND, found
    assert found.ours.operations < 2 * found.by_hand.operations, found


@full
def test_a_loop_over_blocks_counts_for_all_its_turns(compare):
    found = compare("Llama-1B", layers=1)
    assert found.arithmetic == pytest.approx(1, abs=0.03), found
