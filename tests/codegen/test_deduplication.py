"""Layers share equal weights and equivalent kernels, with unchanged results."""

import numpy as np

from circlet.ir import constant, dense, rescale, tanh
from tests.codegen.support import assert_engines_agree, compile_native, plan_function, trace_program
from tests.support import make_random_array


def test_equal_weights_of_unrolled_cell_are_stored_once():
    weights, x = make_random_array((64, 64)), make_random_array((1, 64))

    def build_cell(x):
        for _ in range(10):
            x = tanh(dense(x, constant(weights.copy())))
        return x

    assert compile_native(trace_program(build_cell, [x])).weight_bytes == weights.nbytes


def test_weights_that_differ_in_one_element_are_not_merged():
    first, x = make_random_array((64, 64), "int8"), make_random_array((1, 64), "int8", low=1)
    second = first.copy()
    second[33, 17] ^= 1
    assert_engines_agree(lambda x: [dense(x, constant(weights)) for weights in (first, second)], x)


def test_layers_that_differ_in_immediates_share_a_kernel():
    x = make_random_array((6, 300), "int16")

    def build_layers(x):
        return [rescale(x[n].cast(np.int32), 0.011 + n / 3000) + (7 + 100 * n) for n in range(6)]

    assert len(plan_function(build_layers, x).bytecode.kernels) == 1
    assert_engines_agree(build_layers, x)


def test_outer_extents_share_a_kernel():
    def build_layer(x):
        return x * x - x.max(2, keepdims=True)

    inputs = [make_random_array((1, rows, 48), "int32") for rows in (20, 33, 41)]
    assert (
        plan_function(build_layer, inputs[1]).bytecode.kernels
        == plan_function(build_layer, inputs[2]).bytecode.kernels
    )
    for x in inputs:
        assert_engines_agree(build_layer, x)
