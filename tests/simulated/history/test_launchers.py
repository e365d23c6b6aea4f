"""`auto` learns by the program that used the GPU, whatever launched it."""

import re
import shutil

import pytest

from support.history.clerk import MIB, TAKE, ran
from support.job.desk import PROGRAMS
from support.ledger.site import eventually

# Like the real ones, these start the command as a child of their own.
UV = '#!/bin/sh\nshift; "$@"; exit\n'
CONDA = '#!/bin/sh\nshift 3; "$@"; exit\n'
LAUNCHERS = ["uv run", "conda run -n base", "timeout 60", "nice -n 5", "./own-wrapper --"]


@pytest.fixture
def site(clerk):
    for name, text in {
        "uv": UV,
        "own-wrapper": UV,
        "conda": CONDA,
        "binarize": TAKE,
        "segment": TAKE,
    }.items():
        clerk.write(name, text)
    clerk.write("Makefile", "small:\n\tbinarize 500\nlarge:\n\tsegment 2000\n")
    return clerk


def auto(site, *words, **options):
    """What a job's first line says of its figures."""
    return site.command("run", "--memory", "auto", *words, **options).stderr.partition("\n")[0]


def written(site):
    site.command("history", "--write-env", "caps.env")
    text = (site.gpu.folder / "caps.env").read_text()
    return {key: int(size) for key, size in re.findall(r"GPU_SHARE_MEMORY_(\w+)=(\d+)MiB", text)}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_programs_behind_one_launcher_are_learned_apart(site, launcher):
    auto(site, *launcher.split(), "binarize", "500")
    assert "its first run" in auto(site, *launcher.split(), "segment", "2000")
    assert "1 run, which needed 500 MiB" in auto(site, *launcher.split(), "binarize", "600")
    assert [job["program"] for job in site.jobs(3)] == ["binarize", "segment", "binarize"]
    assert written(site).keys() == {
        "LIMIT__BINARIZE",
        "REQUEST__BINARIZE",
        "LIMIT__SEGMENT",
        "REQUEST__SEGMENT",
    }


def test_a_launched_program_has_the_figures_of_its_direct_runs(site):
    ran(site.path, "segment", 2000)
    assert "1 run, which needed 2,000 MiB" in auto(site, "uv", "run", "segment", "2000")


def test_the_targets_of_make_are_learned_apart(site):
    auto(site, "make", "small")
    assert "its first run" in auto(site, "make", "large")
    assert "1 run, which needed 500 MiB" in auto(site, "make", "small")


def test_what_make_ran_is_learned_under_its_own_name(site):
    auto(site, "make", "large")
    assert written(site) == {"LIMIT__SEGMENT": 4896, "REQUEST__SEGMENT": 2176}
    assert "1 run, which needed 2,000 MiB" in auto(site, "segment", "2000")


def test_each_program_of_a_batch_line_is_learned_by_its_own_need(site):
    site.command("batch", "--memory", "auto", input="binarize 500 && segment 2000")
    assert written(site) == {
        "LIMIT__BINARIZE": 1792,
        "REQUEST__BINARIZE": 544,
        "LIMIT__SEGMENT": 4896,
        "REQUEST__SEGMENT": 2176,
    }


def test_a_line_is_not_held_to_the_need_of_its_first_program(site):
    ran(site.path, "binarize", 500)
    line = "binarize 500 && segment 2000"
    assert "its first run" in auto(site, "sh", "-c", line)
    assert "1 run, which needed 2,000 MiB" in auto(site, "sh", "-c", line)


@pytest.mark.parametrize(("joint", "cap"), [("&&", 3584), ("|", 1792 + 3584)])
def test_a_new_line_of_known_programs_gets_enough_for_those_that_run_together(site, joint, cap):
    ran(site.path, "binarize", 500)
    ran(site.path, "segment", 1000)
    assert f"which chose {cap}MiB" in auto(site, "sh", "-c", f"binarize 500 {joint} segment 1000")


def test_a_refusal_counts_against_the_program_that_met_it(site):
    site.shell("binarize 500 && segment 3000", "--memory", "2GiB", check=False)
    assert written(site) == {"LIMIT__SEGMENT": 3072, "REQUEST__SEGMENT": 3072}


def test_programs_that_end_before_they_are_seen_are_learned_too(site):
    for name in ("first", "second"):
        shutil.copy(PROGRAMS / "worker", site.gpu.folder / name)
    site.shell("echo keep 1000 | first; echo keep 200 | second; echo keep 64 | first")
    requests = {key: size for key, size in written(site).items() if "REQUEST" in key}
    assert requests == {"REQUEST__FIRST": 1408, "REQUEST__SECOND": 544}


def test_a_launched_program_is_learned_without_the_guard(site):
    job = site.start(
        "--memory", "2GiB", "uv", "run", "segment", "1000", "hold", env={"GPU_SHARE_GUARD": "off"}
    )
    job.stdout.readline()
    eventually(lambda: any(1000 * MIB in entry.used.values() for entry in site.records()))
    job.communicate()
    assert written(site).keys() == {"LIMIT__SEGMENT", "REQUEST__SEGMENT"}
