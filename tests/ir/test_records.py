"""A record compares, hashes and prints as a frozen dataclass does."""

from dataclasses import dataclass, field, replace

import pytest

from circlet.records import record


def define_classes(decorator):
    @decorator
    class Empty:
        pass

    @decorator
    class Pair:
        first: int
        second: tuple = ()
        note: str = field(default="", compare=False, repr=False)

    @decorator
    class Other(Pair):
        pass

    return Empty, Pair, Other


@pytest.mark.parametrize("eq", [False, True])
def test_record_behaves_like_frozen_dataclass(eq):
    def describe_instances(decorator):
        empty, pair, other = define_classes(decorator)
        items = [empty(), empty(), pair(1), pair(1, note="x"), replace(pair(1), second=(2,)), other(1), 1]
        return [[left == right for right in items] for left in items], len(set(items)), list(map(repr, items))

    assert describe_instances(record(eq=eq)) == describe_instances(dataclass(frozen=True, eq=eq))
