"""Symbolic sizes compute what integers do, wherever their guards hold."""

import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circlet.ir.symbolic import (
    SizeEnvironment,
    SpecializationRequired,
    Symbol,
    get_bounds,
    get_maximum,
    get_minimum,
    make_evaluator,
)

N, M = Symbol("n", 2), Symbol("m", 2)
n, m = N.to_size(), M.to_size()

_OPERATORS = (operator.add, operator.sub, operator.mul)
_DIVISIONS = (operator.floordiv, operator.mod)
expressions = st.recursive(
    st.sampled_from([N, M]) | st.integers(-9, 9),
    lambda operands: (
        st.tuples(st.sampled_from(_OPERATORS), operands, operands)
        | st.tuples(st.sampled_from(_DIVISIONS), operands, st.sampled_from([1, 2, 3, 4, 8, N, M]))
    ),
    max_leaves=6,
)
symbol_values = st.fixed_dictionaries({N: st.integers(2, 40), M: st.integers(2, 40)})


def evaluate_expression(expression, values):
    if isinstance(expression, tuple):
        function, *operands = expression
        return function(*(evaluate_expression(operand, values) for operand in operands))
    return values.get(expression, expression)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(expressions, symbol_values, symbol_values)
def test_arithmetic_matches_integers_where_guards_hold(expression, samples, other_values):
    environment = SizeEnvironment(samples)
    with environment.activate():
        size = evaluate_expression(expression, {N: n, M: m})
    assert environment.guards.accepts(make_evaluator(samples))
    for values in (samples, other_values):
        if environment.guards.accepts(evaluate := make_evaluator(values)):
            low, high = get_bounds(size)
            assert low <= evaluate(size) == evaluate_expression(expression, values) <= high


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.sampled_from([operator.lt, operator.ge, operator.gt]),
    expressions,
    expressions,
    symbol_values,
    symbol_values,
)
def test_guards_preserve_comparison_result(compare, left, right, samples, other_values):
    environment = SizeEnvironment(samples)
    with environment.activate():
        result = evaluate_expression((compare, left, right), {N: n, M: m})
    for values in (samples, other_values):
        if environment.guards.accepts(make_evaluator(values)):
            assert result == evaluate_expression((compare, left, right), values)


def test_exact_division_and_provable_comparison_need_no_guard():
    environment = SizeEnvironment({N: 5, M: 7})
    with environment.activate():
        assert (n * m * 12) // (n * 4) == m * 3
        assert n + m > 3
        assert get_maximum(n, 1) == n and get_minimum(n, 2) == 2
    assert not environment.guards.ranges and not environment.guards.nonzero


@pytest.mark.parametrize(
    "convert", [int, float, range, np.zeros, lambda size: size / 2, lambda size: size == 5]
)
def test_use_of_concrete_value_requires_specialization(convert):
    with SizeEnvironment({N: 5}).activate(), pytest.raises(SpecializationRequired) as caught:
        convert(n)
    assert caught.value.symbols == {N}


def test_size_survives_pickling():
    size = pickle.loads(pickle.dumps((n * m + 3) // 2))
    assert make_evaluator({N: 3, M: 5})(size) == 9
