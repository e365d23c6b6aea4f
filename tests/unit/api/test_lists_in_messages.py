"""A message names only a few of many things, and never hides that it has left some out."""

import pytest

from gpu_share._output import first_few


@pytest.mark.parametrize(
    ("names", "shown"),
    [("a", "a"), ("abcde", "a, b, c, d, e"), ("abcdefg", "a, b, c, d, e and 2 more")],
)
def test_a_long_list_says_how_many_it_leaves_out(names, shown):
    assert first_few(list(names)) == shown
