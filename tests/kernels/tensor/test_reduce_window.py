"""REDUCE_WINDOW and STABLEHLO_REDUCE_WINDOW."""

import numpy as np
import pytest

from tests.kernels.operands import ARRAY_4D, add_reducer_subgraph, make_indices
from tests.support import (
    GraphBuilder,
    assert_matches_reference,
    check_operator,
    constant_tensor,
)


@pytest.mark.parametrize("reducer", ["ADD", "MUL", "MAXIMUM", "MINIMUM", "ALL", "ANY"])
def test_reduce_window_matches_reference(reducer):
    x = make_indices(5, 7, 4, low=-2)
    window_operands = [constant_tensor(np.int64(sizes)) for sizes in ([2, 3, 1], [1, 2, 3], [3, 1, 1])]
    check_operator(
        "REDUCE_WINDOW", [x, np.int32(reducer != "ANY"), *window_operands], "int32", reduce_function=reducer
    )


@pytest.mark.parametrize("reducer", ["ADD", "STABLEHLO_MULTIPLY", "MAXIMUM"])
def test_stablehlo_reduce_window_pads_with_its_initial_value(reducer):
    graph = GraphBuilder()
    output = graph.op(
        "STABLEHLO_REDUCE_WINDOW",
        [graph.input((5, 6)), constant_tensor(0.5)],
        window_dimensions=(2, 3),
        window_strides=(2, 1),
        base_dilations=(2, 1),
        window_dilations=(1, 2),
        padding=(2, -1, 0, 3),
        body_subgraph_index=add_reducer_subgraph(graph, reducer),
    )
    assert_matches_reference(graph.build(output), [ARRAY_4D[0, 0]])
