"""Caps, reservations, bursts, trimming, swapping and priorities work for MPS clients as for any job."""

import pytest

from rig import Card, build
from rig.mps import SERVER
from support.ledger.site import GPU_SHARE, eventually
from support.sharing.floor import ends
from support.sharing.ordering import Job


def only_job(floor):
    """Its ID. A label would also choose the jobs of other tests."""
    return floor.status()["jobs"][0]["id"]


def test_the_cap_holds(mps_floor):
    floor = mps_floor()
    worker = floor.client()
    worker.ask("keep 700")
    worker.send("keep 100")
    assert worker.answer() == "error 2"
    assert floor.gpu.process_peak(worker.pid) == 1002


def test_the_servers_memory_is_not_promised_to_another_job(mps_floor):
    floor = mps_floor()
    floor.client()

    def fits(size):
        return not floor.command(
            "run", "--no-wait", "--memory", f"{size}MiB", "--", "true", check=False
        ).returncode

    assert (fits(3072 - SERVER + 2), fits(3072 - SERVER)) == (False, True)


def test_a_job_that_needs_the_whole_card_gets_it_once_the_daemon_has_ended(mps_floor):
    floor = mps_floor()
    worker = floor.client()
    waiter = floor.queue("4GiB")
    ends(worker)
    assert waiter.stdout.readline()


def test_clients_borrow_in_turn(mps_floor):
    floor = mps_floor()
    first, second = (floor.client("--request", "512MiB", memory="3GiB") for _ in range(2))
    assert [each.ask("work 2500 5") for each in (first, second, first)] == [5, 5, 10]
    assert floor.pids("mpsConnect") == [first.pid, second.pid]


def test_an_idle_client_gives_its_room_back(mps_floor):
    floor = mps_floor()
    worker = floor.client("--idle", "trim", memory="3GiB")
    eventually(lambda: [state for state, _ in floor.held()] == ["resting"])
    assert floor.client(memory="3GiB").ask("work 2000 1") == 1
    assert floor.mps.folder_of(worker.pid)


def test_clients_are_swapped_for_each_other(mps_floor):
    floor = mps_floor()
    first = floor.client("--idle", "swap", memory="3GiB")
    first.ask("keep 2000")
    second = floor.client("--idle", "swap", memory="3GiB")
    second.ask("keep 2000")
    assert [each.ask("work 10 4") for each in (first, second)] == [4, 4]
    assert {first.pid, second.pid} == set(floor.pids("swapIn")) == set(floor.pids("mpsConnect"))


def test_a_client_of_higher_priority_holds_the_other_back(mps_floor):
    floor = mps_floor()
    lower, higher = (Job(floor, priority, "--mps", "--memory", "1GiB") for priority in (0, 5))
    higher("keep_busy()")
    assert lower.comes_to_be_held()
    assert len(floor.pids("mpsConnect")) == 2
    higher("is_busy.clear()")


@pytest.mark.parametrize(
    ("outer", "options"),
    [([], []), ([], ["--retry-oom"]), (["run", "--memory", "3GiB", "--", *GPU_SHARE], ["--retry-oom"])],
    ids=["alone", "with reruns", "inside a reservation"],
)
def test_every_job_of_a_batch_with_auto_and_no_history_is_a_client_of_one_server(mps_floor, outer, options):
    floor = mps_floor()
    for n, size in enumerate([100, 100, 100, 100, 2000 if options else 100]):
        (floor.gpu.folder / f"page-{n}").write_text(f"work {size} 1\n")
    lines = "".join(f"! {build.program('worker')} < page-{n} | grep error\n" for n in range(5))
    floor.command(*outer, "batch", "--mps", "--memory", "auto", "--jobs", "3", *options, input=lines)
    assert set(floor.pids("mpsConnect")) == set(floor.pids("cuDevicePrimaryCtxRetain"))
    assert len(floor.pids("mpsDaemon")) == 1


def test_set_refuses_a_cap_that_needs_the_room_of_the_jobs_own_server(mps_floor):
    floor = mps_floor()
    floor.client()
    done = floor.command("set", only_job(floor), "--memory", "4GiB", "--timeout", "5", check=False)
    assert "leaves no room for the job's MPS server; ask for at most 3,968 MiB" in done.stderr
    floor.command("set", only_job(floor), "--memory", "3968MiB", "--timeout", "5")


def test_a_process_that_would_wait_for_its_own_servers_room_is_refused_at_once(mps_floor):
    floor = mps_floor()
    variables = {"GPU_SHARE_MEMORY_LIMIT__WORKER": "100%", "GPU_SHARE_RESERVE_TIMEOUT": "10"}
    command = ["sh", "-c", f"echo start | {build.program('worker')}"]
    done = floor.command("run", "--mps", "--", *command, env=variables)
    assert "gets no GPU memory: 4,096 MiB leaves no room for the job's MPS server" in done.stderr


def test_set_gives_a_request_to_a_client_on_a_card_in_exclusive_mode(mps_floor):
    floor = mps_floor([Card(4096, exclusive=True)])
    floor.variables |= floor.mps.start_by_hand()
    floor.client(memory="2GiB")
    floor.command("set", only_job(floor), "--request", "512MiB")
    eventually(lambda: floor.status()["jobs"][0]["cards"][0].get("request") == 512 << 20)


def test_set_changes_the_reservation_of_a_client_on_a_card_in_exclusive_mode(mps_floor):
    floor = mps_floor([Card(4096, exclusive=True)])
    floor.client(env=floor.mps.start_by_hand())  # `set` itself does not see the daemon
    floor.command("set", only_job(floor), "--memory", "2GiB")
    assert floor.held() == [("working", 2048)]


def test_set_refuses_a_request_on_a_card_in_exclusive_mode_without_mps(mps_floor):
    floor = mps_floor([Card(4096, exclusive=True)])
    floor.started("--memory", "2GiB")
    done = floor.command("set", only_job(floor), "--request", "512MiB", check=False)
    assert "cannot borrow: Simulated GPU is in exclusive mode" in done.stderr


def test_set_leaves_a_card_in_exclusive_mode_reserved_whole_without_mps(mps_floor):
    floor = mps_floor([Card(4096, exclusive=True)])
    floor.started("--memory", "2GiB")
    floor.command("set", only_job(floor), "--memory", "1GiB")
    assert floor.held() == [("working", 4096)]
