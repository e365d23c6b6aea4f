"""A plain variable in the environment wins over the overrides in a file, and that is said."""

import pytest

PLAIN = {"GPU_SHARE_MEMORY_LIMIT": "1GiB"}


@pytest.fixture
def said(clerk):
    (clerk.gpu.folder / ".env").write_text("GPU_SHARE_MEMORY_LIMIT=1GiB\nGPU_SHARE_MEMORY_LIMIT__OCR=2GiB\n")
    (clerk.gpu.folder / "list").write_text("true\ntrue\n")
    clerk.variables["GPU_SHARE_HISTORY"] = "off"  # a history's path gets a line of its own for a container
    return lambda command, variables: clerk.command(*command.split(), env=variables).stderr


@pytest.mark.parametrize("command", ["run true", "batch list", "show", "show --format docker"])
def test_one_line_names_the_overrides_that_are_not_used(said, command):
    (line,) = said(command, PLAIN).splitlines()
    assert "GPU_SHARE_MEMORY_LIMIT=1GiB (from the environment) wins over the file" in line
    assert "are not used: OCR;" in line


@pytest.mark.parametrize("variables", [{}, PLAIN | {"GPU_SHARE_MEMORY_LIMIT__OCR": "2GiB"}])
def test_nothing_is_said_where_the_program_has_its_override(said, variables):
    assert said("show", variables) == ""
