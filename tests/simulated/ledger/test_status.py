import json
import signal
import subprocess
import sys

import pytest

from rig import MIB, Card
from support.ledger.site import GPU_SHARE, NAMESPACE, Site, eventually, tenant
from support.paths import TESTS

STRESS = TESTS / "support/ledger/stress.py"


def figures(status):
    return {key: status["devices"][0][key] // MIB for key in ("used", "reserved", "outside", "room")}


def test_status_shows_who_holds_who_waits_and_use_against_cap(simulate):
    site = Site(simulate())
    site.hold("4GiB", uses=3000)
    site.gpu.start(tenant(1000)).stdout.readline()
    waiter = site.start("--memory", "4GiB", "echo", "[bold]x\x1b[2J")
    assert "without a reservation hold 1,000 MiB" in waiter.stderr.readline()
    status = site.status()
    assert figures(status) == {"used": 4000, "reserved": 4096, "outside": 1000, "room": 3096}
    holding, waiting = status["jobs"]
    assert holding["cards"] == [{"uuid": site.gpu.uuid(), "cap": 4096 * MIB, "used": 3000 * MIB}]
    assert (holding["state"], waiting["state"], waiting["pid"]) == ("holding", "waiting", waiter.pid)
    first, second = site.command("status").stdout.splitlines()[4:6]
    card = site.gpu.uuid()[:12]
    assert first.split()[2:8] == ["working", card, "3,000", "3,000", "4,096", "0"]
    assert second.split()[0] == waiting["id"][:8]
    assert second.split()[2:8] == ["waiting", card, "-", "-", "4,096", "-"]
    assert r"echo '[bold]x\x1b[2J'" in second


def test_status_and_devices_find_the_ledger_that_an_env_file_names(simulate):
    site = Site(simulate())
    (site.gpu.folder / "site.env").write_text(f"GPU_SHARE_STATE_DIR={site.folder}\n")
    empty = site.gpu.run([*GPU_SHARE, "status", "--env-file", "site.env"])
    assert f"No job holds or waits for a reservation in {site.folder}." in empty.stdout
    site.hold("1GiB")
    listing = site.gpu.run([*GPU_SHARE, "devices", "--json", "--env-file", "site.env"])
    assert json.loads(listing.stdout)["devices"][0]["reserved"] == 1024 * MIB


def test_watch_goes_on_until_ctrl_c(simulate):
    site = Site(simulate())
    watch = site.gpu.start([*GPU_SHARE, "status", "--watch", "--json"], env=site.variables)
    assert json.loads(watch.stdout.readline())["jobs"] == []
    assert not site.folder.exists()
    site.hold("1GiB")
    eventually(lambda: json.loads(watch.stdout.readline())["jobs"])
    watch.send_signal(signal.SIGINT)
    assert watch.wait() == 0


@pytest.mark.parametrize("nvml", ["foreign", "unsized"])
def test_memory_is_counted_once_where_the_driver_does_not_say_whose_it_is(simulate, nvml):
    site = Site(simulate(cards=[Card(8192, others=1000)], nvml=nvml))
    site.hold("4GiB", uses=3000)
    status = site.status()
    assert figures(status) == {"used": 4000, "reserved": 4096, "outside": 1000, "room": 3096}
    assert status["jobs"][0]["cards"][0]["used"] is None


@pytest.mark.parametrize("uses", [0, 2000])
def test_a_container_tells_another_containers_job_from_an_outsider_that_came_later(simulate, uses):
    site = Site(simulate())
    site.hold("4GiB", uses=uses, prefix=NAMESPACE)
    site.gpu.set_others(1500)
    eventually(lambda: site.records()[0].used == {site.gpu.uuid(): uses * MIB})
    expected = {"used": 1500 + uses, "reserved": 4096, "outside": 1500, "room": 2596}
    eventually(lambda: figures(site.status(prefix=NAMESPACE)) == expected)


@pytest.mark.parametrize("options", [[], ["--namespaces"]], ids=["one namespace", "separate namespaces"])
def test_simultaneous_launches_with_kills_never_overbook_or_leak(options):
    done = subprocess.run(
        [sys.executable, STRESS, "--launches", "10", *options], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all others finished" in done.stdout
