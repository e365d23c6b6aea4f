"""A request by every way of starting a job, its refusals, and what `status`, the metrics and `set` make of it."""

import sys

import pytest

from gpu_share._sizes import MIB
from rig import build
from rig.worker import Worker
from support.control.metrics import series
from support.ledger.site import GPU_SHARE, eventually
from support.pytest_plugin.inner import Project
from support.sharing.bursts import borrower, reserved, terms, waiters
from support.sharing.floor import ends, hears

VARIABLES = {"GPU_SHARE_MEMORY_LIMIT": "3GiB", "GPU_SHARE_MEMORY_REQUEST": "1GiB"}
# Prints what the ledger holds within the request, and then above it.
BURSTS = """
import os
from rig import cuda
def reserved():
    from gpu_share._ledger import Ledger
    entries = Ledger(os.environ["GPU_SHARE_STATE_DIR"], {}).entries()
    return sum(size for entry in entries for size in entry.record.sizes.values()) >> 20
def bursts():
    cuda.start()
    before = reserved()
    cuda.allocate(2700)
    return before, reserved()
"""
PRINTS = BURSTS + "print(*bursts())"
PYTHON = [sys.executable, "-c", PRINTS]
APPLIES = "import gpu_share; gpu_share.apply(memory_limit='3GiB', memory_request=1 << 30)"


@pytest.mark.parametrize(
    ("argv", "variables"),
    [
        ([*GPU_SHARE, "run", "--", *PYTHON], VARIABLES),
        ([*GPU_SHARE, "run", "--memory", "75%", "--request", "0=25%", "--", *PYTHON], {}),
        ([*GPU_SHARE, "profile", "--", *PYTHON], VARIABLES),
        ([sys.executable, "-c", APPLIES + PRINTS], {}),
        (PYTHON, VARIABLES),
    ],
    ids=["run with variables", "percent by GPU", "profile", "apply", "the variable alone"],
)
def test_a_program_reserves_its_request_and_then_borrows(floor, argv, variables):
    site = floor()
    assert site.gpu.run(argv, env=site.variables | variables).stdout == "1024 3072\n"


def test_under_the_variable_alone_a_program_waits_for_its_request_when_it_starts_cuda(floor):
    site = floor()
    holder = site.hold("2GiB")
    program = site.gpu.start(PYTHON, env=site.variables | VARIABLES)
    hears(program, "waiting for 1,024 MiB")
    holder.communicate()
    assert program.stdout.readline() == "1024 3072\n"


def test_a_step_of_a_workflow_has_the_request_of_its_override(floor):
    site = floor()
    variables = {f"{name}__WORKER": value for name, value in VARIABLES.items()}
    worker = Worker(site.start("--", "sh", "-c", '"$0"; true', build.program("worker"), env=variables))
    worker.ask("start")
    assert (reserved(site), terms(site)) == ([1024], [(1024, 3072)])


def test_a_batch_runs_more_jobs_at_once_than_their_caps_would_let_it(floor):
    site = floor([6144])
    # Each works only once all four are on the card.
    gate = "echo start; touch on$$; until [ $(ls on* | wc -l) = 4 ]; do sleep 0.05; done; echo work 2700 1"
    line = f"({gate}) | {build.program('worker')} | tail -1 | grep -x 'ok 1'\n"
    site.command("batch", "-j", "4", "--memory", "3GiB", "--request", "1GiB", input=line * 4)
    assert site.gpu.peak() <= 6144


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_pytest_run_reserves_its_request_and_then_borrows(floor, tmp_path, workers):
    site = floor()
    project = Project(tmp_path, site.gpu, test_it=BURSTS + "def test_it(): assert bursts() == (1024, 3072)")
    variables = site.variables | {"GPU_SHARE_MEMORY_REQUEST": "1GiB"}
    project.run("--gpu-memory", "3GiB", "-n", workers, env=variables).assert_passed(1)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (
            ["--memory", "1GiB", "--request", "2GiB"],
            "above the cap of 1,024 MiB, by --memory 1GiB; lower the request",
        ),
        (["--memory", "1GiB", "--request", "5GiB"], "can never fit, since"),
        (["--request", "1GiB"], "needs a cap to borrow up to; add --memory"),
        (["--memory", "1GiB", "--request", "900"], "write 900MiB"),
        (["--memory", "1GiB", "--request", "150%"], "write 100% or less"),
        (["--memory", "1GiB", "--request", "auto"], "a cap of auto learns its request too"),
        (["--memory", "1GiB", "--request", "1GiB", "--no-reserve"], "leave out one or the other"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_the_cure(floor, flags, cure):
    done = floor().command("run", *flags, "true", check=False)
    assert (done.returncode, cure in done.stderr) == (2, True), done.stderr


def test_under_the_variable_alone_a_request_above_the_cap_keeps_cuda_from_starting(floor):
    site = floor()
    done = site.gpu.run(
        PYTHON, env=site.variables | VARIABLES | {"GPU_SHARE_MEMORY_LIMIT": "800MiB"}, check=False
    )
    assert "is above the cap of 800 MiB" in done.stderr
    assert site.gpu.peak() == 0


@pytest.mark.parametrize(
    ("outer", "inner", "words"),
    [
        (
            ["2GiB"],
            ["3GiB", "--request", "1GiB"],
            "a cap of 3,072 MiB, which the job must be able to borrow up to,",
        ),
        (["4GiB", "--request", "2GiB"], ["3GiB"], "can never fit beside the request of 2,048 MiB"),
    ],
)
def test_a_job_that_could_never_be_admitted_inside_another_is_refused(floor, outer, inner, words):
    done = floor().command(
        "run", "--memory", *outer, "--", *GPU_SHARE, "run", "--memory", *inner, "true", check=False
    )
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"GPU_SHARE_MEMORY_REQUEST": "1GiB"}, "needs a cap to borrow up to"),
        (VARIABLES | {"GPU_SHARE_MEMORY_REQUEST": "1=1GiB"}, "names none of this job's GPUs"),
    ],
)
def test_a_request_that_has_no_effect_gets_one_warning(floor, variables, words):
    site = floor()
    assert site.gpu.run(PYTHON, env=site.variables | variables).stderr.count(words) == 1


def test_without_the_guard_the_whole_cap_is_reserved(floor):
    site = floor()
    job = site.hold("3GiB", "--request", "1GiB", env={"GPU_SHARE_GUARD": "off"})
    hears(job, "--request 1GiB has no effect, so the whole cap is reserved")
    assert reserved(site) == [3072]


def test_status_gives_the_request_what_is_borrowed_and_the_cap(floor):
    site = floor()
    borrower(site).ask("keep 1298")
    (card,) = site.status()["jobs"][0]["cards"]
    assert [card[key] // MIB for key in ("request", "borrowed", "cap", "working_cap")] == [
        1024,
        774,
        1798,
        3072,
    ]
    assert "working (has borrowed 774)" in site.command("status").stdout


def test_status_leaves_a_burst_out_of_the_room(floor):
    site = floor()
    borrower(site)
    assert site.status()["devices"][0]["room"] == 1024 * MIB


def test_status_and_the_metrics_show_a_borrower_that_cannot_repay(floor):
    site = floor()
    first, second = borrower(site, "1GiB", "3GiB", "--label", "hoarder"), borrower(site)
    first.ask("keep 2700")
    second.send("keep 2700")

    eventually(lambda: "working (cannot repay 1,978)" in site.command("status").stdout)
    text = site.command("metrics").stdout

    assert series(text, "overdue_jobs")["hoarder"] == 1
    sizes = [series(text, f"{name}_bytes")["hoarder"] / MIB for name in ("request", "borrowed", "cap")]
    assert sizes == [1024, 1978, 3072]


def change(site, *flags, **options):
    return site.command("set", site.status()["jobs"][0]["id"], *flags, **options)


def by_variables(site, **variables):
    worker = site.gpu.worker(*GPU_SHARE, "run", "--", env=site.variables | VARIABLES | variables)
    worker.ask("start")
    return worker


@pytest.mark.parametrize("start", [borrower, by_variables])
@pytest.mark.parametrize(
    ("flags", "after"),
    [
        (["--request", "2GiB"], (2048, 3072)),
        (["--request", "512MiB"], (512, 3072)),
        (["--memory", "4GiB"], (1024, 4096)),
        (["--memory", "2GiB", "--request", "768MiB"], (768, 2048)),
    ],
)
def test_set_changes_the_request_and_the_cap(floor, start, flags, after):
    site = floor()
    worker = start(site)
    change(site, *flags)
    eventually(lambda: terms(site) == [after])
    assert worker.ask(f"keep {after[1] - 302}") == 1
    assert (reserved(site), terms(site)) == ([after[1]], [after])


def test_a_request_that_is_set_on_a_running_job_lets_another_in(floor):
    site = floor()
    first = site.worker("3GiB")
    second = site.queue("3GiB", "--request", "1GiB")

    assert "has a request of 1,024 MiB" in change(site, "--request", "1GiB").stdout

    assert second.stdout.readline()
    assert first.ask("work 2700 1") == 1


def test_a_higher_request_waits_for_room(floor):
    site = floor([4608])
    borrower(site, "1GiB", "2GiB")
    other = borrower(site)
    raising = site.gpu.start(
        [*GPU_SHARE, "set", site.status()["jobs"][0]["id"], "--request", "2GiB"], env=site.variables
    )
    eventually(lambda: waiters(site))
    ends(other)
    assert (raising.wait(60), reserved(site)) == (0, [2048])


@pytest.mark.parametrize(
    ("flags", "cure"), [(["--request", "4GiB"], "raise the cap"), (["--memory", "800MiB"], "with --request")]
)
def test_set_refuses_a_request_above_the_cap(floor, flags, cure):
    site = floor()
    borrower(site)
    done = change(site, *flags, check=False)
    assert (done.returncode, cure in done.stderr, terms(site)) == (2, True, [(1024, 3072)])


def test_check_takes_a_cap_below_the_request(floor):
    floor().command("check", "--memory", "800MiB", "--framework", "driver", env=VARIABLES)
