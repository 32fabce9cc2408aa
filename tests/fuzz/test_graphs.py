"""Both engines and the reference agree on random graphs."""

import pytest

import circlet
from circlet.codegen.loop_ir import ContractionSpec, WindowSpec
from circlet.codegen.options import CompileOptions
from circlet.codegen.plan.schedule import KernelCall, ParallelFor, walk_statements
from circlet.codegen.planner import plan_program
from circlet.codegen.targets import TARGETS
from tests.fuzz import dynamic_shapes
from tests.fuzz.differential import CampaignStatistics, run_campaign
from tests.fuzz.recipes import generate_graph

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
LARGE_GRAPH_SEEDS = range(40)


def assert_no_failures(seeds, **options):
    statistics = CampaignStatistics()
    assert not "\n".join(run_campaign(seeds, statistics, **options))
    assert statistics.graph_count == len(seeds)
    # A graph that the reference cannot run is only compared between the engines, so these must be rare.
    assert statistics.reference_error_count <= len(seeds) // 5


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_random_graphs_match_reference(first_seed):
    assert_no_failures(range(first_seed, first_seed + 20))


@pytest.mark.parametrize("shard_index", range(4))
def test_large_random_graphs_match_reference(shard_index):
    assert_no_failures(LARGE_GRAPH_SEEDS[shard_index::4], large=True)


@pytest.mark.parametrize("first_seed", range(0, 40, 20))
def test_random_graphs_with_symbolic_dimensions_match_numpy(first_seed):
    assert not "\n".join(dynamic_shapes.run_campaign(range(first_seed, first_seed + 20)))


@pytest.mark.parametrize("target", TARGETS)
def test_random_graphs_match_reference_on_target(target):
    """The tests above sample the targets that this CPU supports. This one reports the others as skipped."""
    if not TARGETS[target].is_supported_by_host:
        pytest.skip(f"this CPU does not support the target {target}")
    assert_no_failures(range(5), target=target)


def find_size_dependent_features(program):
    plan = plan_program(program, CompileOptions(TARGETS["avx2"]))
    for statement in walk_statements(plan.schedule.body):
        if isinstance(statement, ParallelFor):
            yield "batch tiling"
        elif isinstance(statement, KernelCall):
            reduction, shape = statement.kernel.reduction, statement.kernel.tiling.shape
            if isinstance(reduction, ContractionSpec) and reduction.prefetch_partition_count:
                yield "weight prefetching"
            if (
                isinstance(reduction, WindowSpec)
                and statement.batch_count == 1
                and shape[-2] * shape[-1] >= 1 << 16
            ):
                yield "window over wide rows"
            if (statement.batch_count or 0) > 16:
                yield "rows hoisted as a batch axis"


def test_large_random_graphs_cross_planner_thresholds():
    features = set()
    for seed in LARGE_GRAPH_SEEDS:
        model, _ = generate_graph(seed, large=True).build_model()
        features.update(find_size_dependent_features(circlet.load(model, "numpy").lower().program))
    assert features == {
        "batch tiling",
        "weight prefetching",
        "window over wide rows",
        "rows hoisted as a batch axis",
    }
