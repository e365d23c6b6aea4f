import pytest

from history.clerk import Clerk


@pytest.fixture
def desk(simulate):
    return Clerk(simulate())
