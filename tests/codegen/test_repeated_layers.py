"""Repeated layers are compiled once, and compute what they would if each were compiled separately."""

import numpy as np
import pytest

import circlet
from circlet.codegen.plan.schedule import KernelCall, walk_statements
from circlet.codegen.planner import plan_program
from circlet.ir import constant, matmul
from tests.codegen.support import assert_engines_agree, make_options, plan_function
from tests.interpreter.transformer import (
    WIDTH,
    add_cache_inputs,
    add_decoder_inputs,
    add_decoder_layer,
    add_faulting_output,
    add_projection,
    create_caches,
    make_decoder_inputs,
)
from tests.support import GraphBuilder, Q, constant_tensor, make_random_array, output_tensor

LAYER_COUNT, CACHE_LENGTH = 14, 512


def add_dynamic_range_projection(graph, x, seed):
    rng = np.random.default_rng(seed)
    weights = constant_tensor(rng.integers(-127, 128, (WIDTH, WIDTH), np.int8), Q(rng.uniform(1e-3, 2e-3)))
    return graph.op(
        "FULLY_CONNECTED", [x, weights, None], keep_num_dims=True, asymmetric_quantize_inputs=True
    )


def build_stacked_decoder(token_count, projection=add_projection, layer_count=LAYER_COUNT):
    graph, all_caches = GraphBuilder(), []
    x, start, mask = add_decoder_inputs(graph, token_count, CACHE_LENGTH)
    for layer in range(layer_count):
        caches = add_cache_inputs(graph, CACHE_LENGTH, [f"keys{layer}", f"values{layer}"])
        attended, updated = add_decoder_layer(graph, x, start, mask, caches, 4 * layer, projection)
        merged = graph.op("TRANSPOSE", [attended, constant_tensor([0, 2, 1, 3])])
        merged = graph.op("RESHAPE", [merged, constant_tensor([1, -1, WIDTH])])
        x = graph.op("TANH", [graph.op("ADD", [x, projection(graph, merged, 4 * layer + 3)])])
        all_caches += updated
    return graph.build([add_faulting_output(graph, x), *all_caches])


def create_all_caches():
    return [cache for _ in range(LAYER_COUNT) for cache in create_caches(CACHE_LENGTH)]


def run_in_place(net, position, token_count, caches, index=0):
    inputs = make_decoder_inputs(position, token_count, *caches[:2])[:3]
    return net.run(*inputs, *caches, np.int32([index]), output_buffers=dict(enumerate(caches, 1)))


def list_calls(plan):
    return [item for item in walk_statements(plan.schedule.body) if isinstance(item, KernelCall)]


def count_planned_kernels(plan):
    return len({id(call.kernel) for call in list_calls(plan)})


def plan_model(model):
    return plan_program(circlet.load(model, "numpy").lower().program, make_options())


@pytest.mark.parametrize("projection", [add_projection, add_dynamic_range_projection])
@pytest.mark.parametrize("token_count", [1, 20])
def test_results_equal_those_of_separately_compiled_layers(token_count, projection, monkeypatch):
    model, results = build_stacked_decoder(token_count, projection), []
    for disabled_passes in ("", "outline_layers"):
        monkeypatch.setenv("CIRCLET_DISABLE_PASSES", disabled_passes)
        net, caches, plan = circlet.load(model, threads=2), create_all_caches(), plan_model(model)
        assert (count_planned_kernels(plan) < len(list_calls(plan)) / 3) == (not disabled_passes)
        assert len(plan.schedule.in_place_pairs) == len(plan.compiled_program.bounded_caches) == len(caches)
        assert plan.layout.arena_bytes < 2 * caches[0].nbytes
        run_in_place(net, 0, token_count, caches)
        results.append(list(run_in_place(net, token_count, token_count, caches)))
    for outlined, separate in zip(*results, strict=True):
        np.testing.assert_array_equal(outlined, separate)


def test_failed_call_restores_the_cache_of_every_layer():
    net, caches = circlet.load(build_stacked_decoder(1)), create_all_caches()
    run_in_place(net, 0, 1, caches)
    expected = [cache.copy() for cache in caches]
    with pytest.raises(circlet.RunError, match="GATHER"):
        run_in_place(net, 1, 1, caches, index=1)
    np.testing.assert_array_equal(caches, expected)


def test_each_instance_is_attributed_to_its_own_operators():
    model = build_stacked_decoder(1)
    locations = {location for call in list_calls(plan_model(model)) for location in call.source_locations}
    assert sum("FULLY_CONNECTED" in location for location in locations) == 4 * LAYER_COUNT


def apply_layers(x, shared, make_divisor, layer_count=24):
    for layer in range(layer_count):
        weights = constant(np.random.default_rng(layer).integers(-3, 4, (8, 8), np.int32))
        y = matmul(x, weights) + (shared * shared).sum(0, keepdims=True)
        for offset in range(1, 16):
            y = (y ^ offset) + x
        x = y / make_divisor(layer) % 1000
    return x


ARRAYS = [make_random_array((8, 8), "int32", seed=seed) % 100 for seed in range(2)]


@pytest.mark.parametrize("make_divisor", [lambda layer: 7, lambda layer: layer + 1], ids=["equal", "varying"])
def test_scalar_constants_may_differ_among_instances(make_divisor):
    def function(x, shared):
        return apply_layers(x, shared, make_divisor)

    plan = plan_function(function, *ARRAYS)
    assert count_planned_kernels(plan) < len(list_calls(plan)) / 2
    assert_engines_agree(function, *ARRAYS)


def test_values_that_all_instances_share_are_computed_once():
    plan = plan_function(lambda x, shared: apply_layers(x, shared, lambda layer: 7), *ARRAYS)
    shared_buffer = plan.schedule.inputs[1].view.buffer
    readers = [
        call for call in list_calls(plan) if any(item.buffer is shared_buffer for item in call.arguments)
    ]
    assert 1 <= len(readers) <= 2


def test_layers_whose_multipliers_differ_match_numpy():
    graph = GraphBuilder()
    x = graph.input((1, 16), "int8", Q(0.05))
    for layer in range(120):
        weights = constant_tensor(make_random_array((16, 16), "int8", seed=layer), Q(0.004 + layer * 1e-5))
        y = graph.op("FULLY_CONNECTED", [x, weights, None], output_tensor("int8", Q(0.05)))
        x = graph.op("ADD", [x, y], output_tensor("int8", Q(0.05)))
    model, array = graph.build([x]), make_random_array((1, 16), "int8")
    np.testing.assert_array_equal(
        circlet.load(model).run(array)[0], circlet.load(model, "numpy").run(array)[0]
    )
