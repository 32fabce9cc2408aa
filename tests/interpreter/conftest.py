import pytest

from tests.support import ENGINES


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param
