"""The names and the stored form of `Limits`."""

import pickle
from dataclasses import fields
from typing import get_args

import pytest

from circlet.errors import LimitError
from circlet.limits import LimitName, Limits

# The pickle of Limits(1, 2, 3, 4, 5, 6) in the first release. Pickled interpreters contain it.
RELEASED_PICKLE = (
    b"ccopy_reg\n_reconstructor\n(ccirclet.limits\nLimits\nc__builtin__\nobject\nNtR(dVtensor_bytes\nI1\n"
    b"sVarena_bytes\nI2\nsVrank\nI3\nsVoperators\nI4\nsVnesting\nI5\nsVunpacked_bytes\nI6\nsb."
)


def test_limit_name_type_lists_every_field():
    assert get_args(LimitName.__value__) == tuple(field.name for field in fields(Limits))


def test_check_accepts_the_limit_and_rejects_one_more():
    limits = Limits(rank=4)
    limits.check("rank", 4, "the rank")
    with pytest.raises(LimitError, match=r"the rank is 5, .* rank=4"):
        limits.check("rank", 5, "the rank")


def test_pickle_from_first_release_loads():
    assert pickle.loads(RELEASED_PICKLE) == Limits(1, 2, 3, 4, 5, 6)
