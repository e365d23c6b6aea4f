"""An idle job gives the card back although nobody waits: after RELEASE_AFTER, and for `gpu-share release`."""

import os
import signal
import time

import pytest

from support.ledger.site import GPU_SHARE, eventually
from support.sharing.console import Console
from support.sharing.floor import ends, hears

LATE = {"GPU_SHARE_IDLE_AFTER": "1h"}
# A label finds the jobs of other test processes too.
OCR = f"ocr-{os.getpid()}"


def release(site, *arguments):
    return site.command("release", *(arguments or [site.status()["jobs"][0]["id"][:8]]), check=False)


def test_release_after_parks_a_job_that_wakes_with_its_data(floor):
    site = floor()
    worker = site.worker("3GiB", "park", keeps=698, env={"GPU_SHARE_RELEASE_AFTER": "0.3s"} | LATE)
    for total in (1, 2):
        site.reaches(("parked", 0))
        assert site.gpu.used() == 0
        assert worker.ask("work 100 1") == total


def test_release_after_swaps_a_job_whose_context_stays(floor):
    site = floor()
    worker = site.worker("3GiB", "swap", keeps=698, env={"GPU_SHARE_RELEASE_AFTER": "0.3s"} | LATE)
    for total in (1, 2):
        site.reaches(("parked", 302))
        assert worker.ask("work 100 1") == total


def test_a_job_rests_on_the_card_until_release_after_has_passed(floor):
    site = floor()
    site.worker("1GiB", "park", env={"GPU_SHARE_RELEASE_AFTER": "1h"})
    site.worker("1GiB", "park", env={"GPU_SHARE_RELEASE_AFTER": "0.5s"})
    site.reaches(("resting", 302), ("parked", 0))


def test_an_override_can_exempt_a_program_from_release_after(floor):
    site = floor()
    variables = {"GPU_SHARE_RELEASE_AFTER": "0.2s"}
    site.worker("1GiB", "park", env=variables | {"GPU_SHARE_RELEASE_AFTER__WORKER": "never"})
    site.worker("1GiB", "park", env=variables)
    site.reaches(("resting", 302), ("parked", 0))


def test_a_released_job_waits_for_the_program_that_took_its_room(floor):
    site = floor()
    worker = site.worker("3GiB", "park", keeps=698, env={"GPU_SHARE_RELEASE_AFTER": "0.2s"})
    site.reaches(("parked", 0))
    site.gpu.set_others(3800)

    worker.send("work 100 1")
    hears(worker.process, "waiting for")
    site.gpu.set_others(0)

    assert worker.answer() == "ok 1"


def test_release_after_says_that_it_needs_another_mode(floor):
    worker = floor().worker("1GiB", "trim", env={"GPU_SHARE_RELEASE_AFTER": "1m"})
    assert "GPU_SHARE_RELEASE_AFTER=1m (from the environment) has no effect" in ends(worker)[1]


@pytest.mark.parametrize(
    ("idle", "held", "said"),
    [
        ("trim", ("resting", 1000), "has given back its caches, and holds 1,000 MiB"),
        ("park", ("parked", 0), "has moved 1,000 MiB to host RAM, and holds 0 MiB"),
    ],
)
def test_release_returns_when_the_room_is_free(floor, idle, held, said):
    site = floor()
    worker = site.worker("3GiB", idle, keeps=698, env=LATE)

    done = release(site)

    assert (done.returncode, said in done.stdout) == (0, True)
    assert (site.held(), site.gpu.used()) == ([held], held[1])
    assert worker.ask("work 100 1") == 1


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_order_does_not_outlast_the_command(floor, is_killed):
    site = floor()
    worker = site.worker("3GiB", "park", env=LATE | {"GPU_SHARE_LABEL": OCR})
    if is_killed:
        worker.ask("capture")
        command = site.gpu.start([*GPU_SHARE, "release", "--label", OCR], env=site.variables)
        time.sleep(1.5)
        command.kill()
        time.sleep(1.1)
        worker.ask("captured")
    else:
        assert release(site).returncode == 0
    worker.ask("work 100 1")

    time.sleep(1)

    assert site.held() == [("working", 3072)]


def test_a_label_names_every_job_that_has_it(floor):
    site = floor()
    for label in (OCR, "web", OCR):
        site.worker("1GiB", "park", env=LATE | {"GPU_SHARE_LABEL": label})
    assert release(site, "--label", OCR).stdout.count("has moved") == 2
    assert site.held() == [("parked", 0), ("working", 1024), ("parked", 0)]


def test_a_job_that_works_is_left_alone(floor):
    site = floor()
    site.worker("3GiB", "park", env={"GPU_SHARE_LABEL": OCR} | LATE).ask("launch 60000")
    done = release(site, "--label", OCR, "--timeout", "0.5")
    assert (done.returncode, "is still working after 0.5 s" in done.stderr) == (1, True)
    assert site.held() == [("working", 3072)]


def test_a_program_that_chooses_its_own_mode_inside_a_job_is_released(floor):
    site = floor()
    console = Console(site, "--memory", "3GiB", prelude="import gpu_share; gpu_share.apply(idle='swap')")
    console("cuda.start(), cuda.allocate(1000)")
    site.reaches(("resting", 1300))
    assert (release(site).returncode, site.gpu.used()) == (0, 300)


def test_a_job_without_a_reservation_is_told_to_get_one(floor):
    site = floor()
    variables = {"GPU_SHARE_MEMORY_LIMIT": "2GiB", "GPU_SHARE_IDLE": "swap", "GPU_SHARE_LABEL": OCR}
    Console(site, env=variables)("cuda.start(), cuda.allocate(1000)")
    done = release(site, "--label", OCR)
    assert (done.returncode, "it has no reservation" in done.stderr) == (1, True)


def test_a_suspended_job_is_named_as_such(floor):
    site = floor()
    os.kill(site.worker("3GiB", "park", env=LATE).pid, signal.SIGSTOP)
    done = release(site)
    assert (done.returncode, "is suspended" in done.stderr) == (1, True)


@pytest.mark.parametrize("name", ["RELEASE_AFTER", "RESERVE_TIMEOUT", "TIME_LIMIT"])
def test_never_is_passed_on_as_it_was_written(floor, name):
    shown = floor().command("show", "--format", "env", env={f"GPU_SHARE_{name}": "never"})
    assert f"GPU_SHARE_{name}=never" in shown.stdout.split()


def test_a_job_that_keeps_its_memory_is_refused_with_the_cure(floor):
    site = floor()
    site.worker("3GiB")
    done = release(site)
    assert (done.returncode, "start it with --idle" in done.stderr) == (1, True)


def test_each_release_says_what_keeps_a_job_on_the_card(floor):
    site = floor()
    site.worker("3GiB", "park", env=LATE).ask("managed 10")
    for _ in range(2):
        done = release(site)
        assert (done.returncode, "stays on the GPU: it uses managed memory" in done.stderr) == (1, True)


def test_a_job_is_released_after_its_supervisor_was_killed(floor):
    site = floor()
    site.worker("3GiB", "park", env=LATE)
    os.kill(eventually(site.supervisors)[0], signal.SIGKILL)
    assert (release(site).returncode, site.gpu.used()) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--timeout", "1"], "no job is named"),
        (["--label", OCR], "has the label"),
        (["ab"], "no job's ID"),
    ],
)
def test_a_command_that_names_no_job_is_refused(floor, arguments, said):
    done = release(floor(), *arguments)
    assert (done.returncode, said in done.stderr) == (2, True)
