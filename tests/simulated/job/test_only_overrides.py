"""A job whose only caps are overrides for single programs."""

import pytest

from support.job.desk import DRIVER, GIB_2, STRICT, UNCAPPED

MISSPELT = {"GPU_SHARE_MEMORY_LIMIT__FIL": "2GiB", "GPU_SHARE_MEMORY_LIMIT__TESSERACT": "1GiB"}
NAMES_THE_CLOSEST = "only overrides are set, and none is for FILL; the closest is for FIL."


def test_a_command_that_matches_none_is_told_the_closest(desk):
    done = desk.command("run", "fill", env=MISSPELT)
    assert done.stdout.strip() == UNCAPPED
    assert f"fill has no cap: {NAMES_THE_CLOSEST}" in done.stderr
    assert done.stderr.count(NAMES_THE_CLOSEST) == 1


def test_a_step_that_matches_none_is_told_the_closest(desk):
    job = desk.start("sh", "-c", f"fill {DRIVER} hold; true", env=MISSPELT)
    assert f" uses a GPU without a cap: {NAMES_THE_CLOSEST}" in job.stderr.readline()


@pytest.mark.parametrize("line", ["fill; fill; true", "exec fill"])
def test_a_step_that_ends_at_once_is_named_and_only_once(desk, line):
    done = desk.command("run", "sh", "-c", line, env=MISSPELT)
    assert done.stderr.count(f" uses a GPU without a cap: {NAMES_THE_CLOSEST}") == 1


@pytest.mark.parametrize("command", [["fill"], ["sh", "-c", "fill"]])
def test_under_strict_a_program_that_matches_none_gets_no_gpu(desk, command):
    done = desk.command("run", *command, env=MISSPELT | STRICT, check=False)
    assert (done.stdout, done.returncode) == ("", 3)
    assert "GPU_SHARE_STRICT forbids a program without a cap" in done.stderr
    assert "this one has no override. There are overrides for FIL, TESSERACT." in done.stderr


@pytest.mark.parametrize("setting", ["MEMORY_LIMIT__FILL=2GiB", "MEMORY_FRACTION__FILL=0.25"])
def test_under_strict_a_step_that_matches_one_runs(desk, setting):
    name, value = setting.split("=")
    done = desk.command("run", "sh", "-c", "fill; true", env={f"GPU_SHARE_{name}": value} | STRICT)
    assert (done.stdout.strip(), done.stderr) == (GIB_2, "")


def test_each_step_reserves_its_cap_so_that_a_second_workflow_waits(desk):
    desk.write("workflow.sh", f"fill {DRIVER} hold; echo done; cat")
    env = {"GPU_SHARE_MEMORY_LIMIT__FILL": "5GiB"}
    first = desk.start("sh", "workflow.sh", env=env)
    assert first.stdout.readline().strip() == "4096"
    second = desk.start("sh", "workflow.sh", env=env)
    assert "waiting for 5,120 MiB" in second.stderr.readline()
    first.communicate()
    assert second.communicate()[0].split() == ["4096", "done"]


def test_the_job_keeps_all_its_cards(two_cards):
    listed = two_cards.command("run", "sh", "-c", "echo ${CUDA_VISIBLE_DEVICES-all}", env=MISSPELT)
    assert listed.stdout == "all\n" or len(listed.stdout.split(",")) == 2
