"""Each mutated model either runs identically on both engines or raises a CircletError."""

import random
from collections import Counter

from tests.fuzz.campaign import run_campaign
from tests.fuzz.mutant_runner import Outcome
from tests.fuzz.mutator import mutate_model
from tests.support import ENGINES, MODELS


def check_mutants(mutant_numbers, engines):
    """Assert that no mutant fails, and return the count of each outcome."""
    results = list(run_campaign(mutant_numbers, engines))
    assert [f"{outcome.value}: {description}" for outcome, description in results if outcome.is_failure] == []
    return Counter(outcome for outcome, _ in results)


def test_mutation_is_deterministic_for_a_seed():
    model = (MODELS / "digits_i8.tflite").read_bytes()
    first, second = ([mutate_model(model, random.Random(seed)) for seed in range(20)] for _ in range(2))
    assert first == second
    assert len(set(first)) > 15


def test_mutants_are_read_or_rejected():
    outcome_counts = check_mutants(range(2000), engines=())
    assert outcome_counts[Outcome.COMPLETED] > 500
    assert outcome_counts[Outcome.REJECTED_BY_READER] > 500


def test_mutants_run_or_are_rejected_on_both_engines():
    outcome_counts = check_mutants(range(2000, 2400), ENGINES)
    assert outcome_counts[Outcome.COMPLETED] > 50
    assert outcome_counts[Outcome.REJECTED_BY_INTERPRETER] > 20
