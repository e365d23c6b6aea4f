"""What a program learns of the card before it has its room, and how long that takes."""

import sys

import pytest

from support.sharing.console import Console
from support.sharing.floor import ends, hears

RESERVES = {"GPU_SHARE_RESERVE": "true", "GPU_SHARE_MEMORY_LIMIT": "3GiB"}
FREE = {
    "CUDA": "cuda.memory_info()[0]",
    "NVML": "int(subprocess.check_output([build.program('smi')]).split()[-1])",
    "available": "__import__('gpu_share').available() >> 20",
}


@pytest.mark.parametrize("way", FREE)
def test_a_resting_job_is_told_its_cap_less_its_own_use(floor, way):
    site = floor([8192])
    console = Console(site, "--memory", "6GiB", "--idle", "trim")
    console("cuda.start(), cuda.allocate(100)")
    alone = int(console(FREE[way]))
    site.reaches(("resting", 400))

    site.worker("6900MiB", keeps=6498)

    assert int(console(FREE[way])) == alone > 5000


def test_a_job_that_holds_its_cap_is_told_what_is_really_free(floor):
    site = floor([8192])
    console = Console(site, "--memory", "6GiB")
    console("cuda.start()")
    site.gpu.set_others(6800)
    assert [console(FREE[way]) for way in ("CUDA", "NVML")] == ["1092"] * 2


@pytest.mark.parametrize(
    ("check", "answer"),
    [
        ("from rig import cuda; print(cuda.device_count())", "1"),
        ("import gpu_share; print(gpu_share.limit() >> 20)", "3072"),
    ],
)
def test_a_health_check_beside_its_server_waits_for_no_second_reservation(floor, check, answer):
    site = floor()
    site.hold("3GiB")
    variables = site.variables | RESERVES | {"GPU_SHARE_RESERVE_TIMEOUT": "5"}
    done = site.gpu.run([sys.executable, "-c", check], env=variables)
    assert (done.stdout, "waiting" in done.stderr) == (f"{answer}\n", False)


def test_the_context_of_a_program_that_has_counted_the_gpus_waits(floor):
    site = floor()
    other = site.worker("3GiB")
    console = Console(site, env=RESERVES)
    assert console("cuda.device_count()") == "1"

    console.tell("cuda.start() or cuda.memory_info()[1]")
    hears(console.process, "waiting for 3,072 MiB")
    assert site.gpu.used() == 302
    ends(other)

    assert (console.answer(), site.held()) == ("3072", [("working", 3072)])


def test_parking_by_the_variable_alone_says_that_it_needs_a_reservation(floor):
    variables = {"GPU_SHARE_IDLE": "park", "GPU_SHARE_MEMORY_LIMIT": "1GiB"}
    said = floor().gpu.python("from rig import cuda; cuda.start()", env=variables).stderr
    assert said.count("only gives back caches, since the job has no reservation") == 1
