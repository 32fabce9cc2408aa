"""STABLEHLO_GATHER, STABLEHLO_SCATTER and STABLEHLO_PAD."""

import numpy as np
import pytest

from tests.kernels.operands import ARRAY_3D, ARRAY_4D, SCALAR, add_reducer_subgraph, make_indices
from tests.support import (
    GraphBuilder,
    assert_matches_reference,
    check_operator,
    make_random_array,
    output_tensor,
)


@pytest.mark.parametrize(
    ("indices_shape", "index_vector_dim", "start_index_map"),
    [((2, 3, 2), 2, (1, 0)), ((2, 4, 3), 0, (0, 2)), ((2, 3, 1), 2, (1,))],
)
def test_gather_clamps_start_indices(indices_shape, index_vector_dim, start_index_map):
    check_operator(
        "STABLEHLO_GATHER",
        [ARRAY_4D[0], make_indices(*indices_shape, dtype="int64", low=-2, high=7)],
        output_tensor("float32", shape=(1,) * 4),
        offset_dims=(1, 3),
        collapsed_slice_dims=(0,),
        start_index_map=start_index_map,
        index_vector_dim=index_vector_dim,
        slice_sizes=(1, 2, 3),
    )


@pytest.mark.parametrize(
    "reducer", [None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"]
)
def test_scatter_drops_out_of_bounds_updates(reducer):
    graph = GraphBuilder()
    inputs = [ARRAY_4D[0], make_indices(4, 3, 2, low=-1, high=4), make_random_array((4, 2, 3, 3))]
    output = graph.op(
        "STABLEHLO_SCATTER",
        [graph.input(x.shape, x.dtype) for x in inputs],
        update_window_dims=(1, 3),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(1, 0),
        index_vector_dim=2,
        update_computation_subgraph_index=add_reducer_subgraph(graph, reducer),
    )
    assert_matches_reference(graph.build(output), inputs)


@pytest.mark.parametrize("seed", range(6))
def test_pad_supports_negative_and_interior_padding(seed):
    rng = np.random.default_rng(seed)
    low, high, interior = (tuple(rng.integers(minimum, 3, 3).tolist()) for minimum in (-1, -2, 0))
    check_operator(
        "STABLEHLO_PAD",
        [ARRAY_3D, SCALAR],
        edge_padding_low=low,
        edge_padding_high=high,
        interior_padding=interior,
    )
