"""Inputs with a dimension of size 0. The output need not be empty, as with PAD and the reductions."""

from contextlib import closing
from dataclasses import replace

from circlet.schema import read_model, write_model
from tests.fuzz.mutant_runner import MutantRunner, Outcome
from tests.fuzz.seeds import list_builtin_seeds
from tests.support import ENGINES


def generate_empty_input_variants(model_bytes):
    """Yield a copy of the model for each axis of its first input, with that axis set to size 0."""
    model = read_model(model_bytes)
    graph = model.subgraphs[0]
    for index in graph.inputs[:1]:
        shape = graph.tensors[index].shape
        for axis in range(len(shape)):
            tensors = list(graph.tensors)
            tensors[index] = replace(tensors[index], shape=(*shape[:axis], 0, *shape[axis + 1 :]))
            main_graph = replace(graph, tensors=tuple(tensors))
            yield write_model(replace(model, subgraphs=(main_graph, *model.subgraphs[1:])))


def test_empty_input_runs_or_is_rejected_on_both_engines():
    outcomes = set()
    with closing(MutantRunner(ENGINES)) as runner:
        for seed_index, (model, inputs) in enumerate(list_builtin_seeds()):
            for variant in generate_empty_input_variants(model):
                outcome, description = runner.run(variant, inputs)
                assert outcome in (Outcome.COMPLETED, Outcome.REJECTED_BY_INTERPRETER), (
                    f"seed {seed_index}: {description}"
                )
                outcomes.add(outcome)
    assert Outcome.COMPLETED in outcomes
