"""A quick, seeded sample of `dynamic_shapes.py`."""

import pytest

import circlet
from tests.fuzz.dynamic_shapes import run_campaign
from tests.fuzz.symbolic_operators import OPERATOR_BUILDERS, generate_operator_model
from tests.support import assert_arrays_match


def test_random_graphs_match_numpy_at_several_sizes():
    assert list(run_campaign(range(0, 20, 2))) == []


@pytest.mark.parametrize("seed", range(3 * len(OPERATOR_BUILDERS)))
def test_operator_is_compiled_once_for_all_sizes(seed, compile_spy):
    model, calls = generate_operator_model(seed)
    net, numpy_net = circlet.load(model), circlet.load(model, "numpy")
    for inputs in calls:
        assert_arrays_match(list(net.run(*inputs)), list(numpy_net.run(*inputs)))
    assert compile_spy.call_count == 1
