"""The rig as a pytest plugin."""

import contextlib

import pytest

from rig import Machine


@pytest.fixture
def simulate(tmp_path_factory):
    """Makes a Machine from Machine's arguments, less the folder. Its processes end with the test."""
    with contextlib.ExitStack() as machines:

        def make(*arguments, **options) -> Machine:
            return machines.enter_context(Machine(tmp_path_factory.mktemp("gpu"), *arguments, **options))

        yield make
