import json
import os
import sys

import pytest

from rig import MIB, Card
from support.devices.topology import Topology
from support.ledger.site import GPU_SHARE, Site, tenant

SEEN = ["sh", "-c", 'echo "${CUDA_VISIBLE_DEVICES-unset}|${ROCR_VISIBLE_DEVICES-}|${HIP_VISIBLE_DEVICES-}"']
FILL = "from rig import cuda; cuda.start(); cuda.fill(2)"


@pytest.fixture
def site(simulate):
    return Site(simulate(cards=[8192, 4096]))


def seen(site, *arguments, **variables):
    return site.command("run", *arguments, *SEEN, env=variables).stdout.strip()


def test_the_job_sees_the_cards_that_the_flags_choose(site):
    large, small = site.gpu.uuid(0), site.gpu.uuid(1)
    assert seen(site, "--memory", "2GiB") == f"{large}||"
    assert seen(site, "--memory", "2GiB", "--policy", "pack") == f"{small}||"
    assert seen(site, "--memory", "5GiB", "--policy", "pack") == f"{large}||"
    assert seen(site, "--memory", "2GiB", "--gpus", "2", CUDA_VISIBLE_DEVICES="1,0") == "1,0||"


def test_a_job_stays_within_the_cards_that_slurm_gave(site):
    allocation = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "1"}
    assert seen(site, "--memory", "2GiB", **allocation) == "1||"


@pytest.mark.parametrize("given", [{"SLURM_JOB_ID": "7"}, {"NVIDIA_VISIBLE_DEVICES": "GPU-0000"}])
def test_cards_that_were_not_given_to_us_are_hidden_from_the_job(site, given):
    for flags in (["--memory", "2GiB"], []):
        done = site.command("run", *flags, *SEEN, env=given)
        assert (done.stdout, done.stderr.count("running on the CPU")) == ("||\n", 1)
    code = (
        "import gpu_share, os; gpu_share.apply(reserve=True); assert os.environ['CUDA_VISIBLE_DEVICES'] == ''"
    )
    site.gpu.python(code, env=site.variables | given)


def test_an_unset_variable_stays_unset_when_there_is_nothing_to_hide(simulate):
    assert seen(Site(simulate()), "--memory", "2GiB") == "unset||"


def test_no_reserve_chooses_nothing(site):
    assert seen(site, "--memory", "2GiB", "--no-reserve") == "unset||"
    assert not site.folder.exists()


def test_a_job_that_has_no_cap_is_told_so(site):
    assert "the command has no cap" in site.command("run", "true").stderr


@pytest.mark.parametrize(("strict", "status"), [("", 2), ("false", 0)])
def test_a_limit_that_leaves_out_a_card_is_refused_unless_strict_is_off(site, strict, status):
    arguments = ("run", "--no-reserve", "--memory", "1=2GiB", "true")
    done = site.command(*arguments, env={"GPU_SHARE_STRICT": strict}, check=False)
    assert done.returncode == status
    assert "GPU 0 has no cap: --memory 1=2GiB leaves it out" in done.stderr


def test_without_the_guard_a_job_that_outgrows_its_reservation_is_told_so(site):
    twins = ["sh", "-c", 'cat | "$@" | "$@"', "sh", *tenant(1500)]
    job = site.start(*twins, env={"GPU_SHARE_MEMORY_LIMIT": "2GiB", "GPU_SHARE_GUARD": "off"})
    assert any("the job uses 3,000 MiB but has reserved 2,048 MiB" in line for line in job.stderr)


def test_without_a_gpu_the_job_runs_on_the_cpu_and_says_so_unless_one_is_required(site):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = site.command("run", "--memory", "2GiB", *SEEN, env=hidden)
    assert done.stdout == "||\n"
    assert "no GPU (hidden by CUDA_VISIBLE_DEVICES=''); running on the CPU" in done.stderr
    done = site.command("run", *SEEN, env=hidden | {"GPU_SHARE_REQUIRE_GPU": "true"}, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "GPU_SHARE_REQUIRE_GPU" in done.stderr


def test_on_a_mixed_host_the_other_vendor_is_hidden(site, tmp_path):
    topology = Topology(tmp_path)
    radeon = topology.add(16)
    assert seen(site, "--memory", "2GiB", **topology.variables) == f"|{radeon}|0"
    nvidia = seen(site, "--memory", "2GiB", "--vendor", "nvidia", **topology.variables)
    assert nvidia == f"{site.gpu.uuid(0)}||-1"


def test_a_job_is_placed_on_a_mig_instance(simulate):
    site = Site(simulate(cards=[Card(8192, mig=[2048, 4096])]))
    assert site.hold("3GiB", uses=2500).cards == site.gpu.uuid(0, 1)
    assert site.hold("1GiB", "--no-wait").cards == site.gpu.uuid(0, 0)


@pytest.mark.parametrize("memory", ["1=2GiB", "50%"])
def test_the_cap_is_that_of_the_chosen_card_although_its_index_changes(site, memory):
    fill = [sys.executable, "-S", "-c", "from rig import cuda; cuda.start(); cuda.fill()"]
    site.command("run", "--memory", memory, "--policy", "pack", *fill)
    assert 1900 < site.gpu.peak(1) <= 2048


@pytest.mark.parametrize("place", ["environment", "file"])
@pytest.mark.parametrize(
    ("own", "cap"), [("1GiB", 1024), ('"0=2GiB,1=1500MiB" # by index', 1500), ("", 3072)]
)
def test_a_childs_own_cap_outranks_a_general_one_by_index(site, place, own, cap):
    limits = {"GPU_SHARE_MEMORY_LIMIT": "0=6GiB,1=3GiB", "GPU_SHARE_MEMORY_LIMIT__OCR": own}
    if place == "file":
        (site.gpu.folder / ".env").write_text("".join(f"{key}={text}\n" for key, text in limits.items()))
    (site.gpu.folder / "ocr.py").write_text(f"import gpu_share; gpu_share.apply(); {FILL}")
    workflow = ["sh", "-c", '"$0" ocr.py', sys.executable]
    site.command("run", "--policy", "pack", *workflow, env=limits if place == "environment" else {})
    assert site.gpu.peak(1) == cap


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "9GiB"], "more than the 8,192 MiB"),
        (["--memory", "5GiB", "--gpus", "2"], "--gpus 2 can never be met"),
        (["--memory", "2GiB", "--name", "H100"], "its name does not contain 'H100'"),
        (["--memory", "5=2GiB"], "names none of the GPUs"),
        (["--memory", "5=2GiB", "--no-reserve"], "names none of the GPUs"),
    ],
)
def test_a_request_that_no_card_could_meet_fails_at_once(site, arguments, message):
    done = site.command("run", *arguments, *SEEN, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_no_wait_and_timeout_give_up_and_leave_the_queue(site):
    site.hold("6GiB")
    for flag, words in (
        ("--no-wait", "MiB: the most room on a GPU is 2,048 MiB"),
        ("--timeout=0.2", "after 0.2 s"),
    ):
        done = site.command("run", "--memory", "5GiB", flag, *SEEN, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert words in done.stderr
    assert len(os.listdir(site.folder)) == 1


def test_a_nested_run_draws_on_its_parent_although_the_card_is_full(site):
    inner = [*GPU_SHARE, "run", "--memory", "2GiB", "--no-wait", *tenant(1500)]
    assert site.start("--memory", "8GiB", *inner).stdout.readline().strip() == site.gpu.uuid(0)
    status = site.status()
    outer, nested = status["jobs"]
    assert nested["parent"] == outer["id"]
    assert outer["cards"][0]["used"] == nested["cards"][0]["used"] == 1500 * MIB
    assert (status["devices"][0]["reserved"], status["devices"][0]["outside"]) == (8192 * MIB, 0)


def test_a_nested_run_in_another_folder_finds_a_ledger_that_was_named_relatively(site):
    inner = [*GPU_SHARE, "run", "--memory", "2GiB", *GPU_SHARE, "status", "--json"]
    elsewhere = ["sh", "-c", 'mkdir pages && cd pages && "$@"', "sh", *inner]
    done = site.command("run", "--memory", "4GiB", *elsewhere, env={"GPU_SHARE_STATE_DIR": "ledger"})
    outer, nested = json.loads(done.stdout)["jobs"]
    assert nested["parent"] == outer["id"]


@pytest.mark.parametrize(
    ("flags", "variable"), [((), "never"), (("--timeout", "never"), "0")], ids=["the variable", "the flag"]
)
def test_a_timeout_of_never_waits_for_the_room(site, flags, variable):
    holder = site.hold("6GiB")
    site.variables |= {"GPU_SHARE_RESERVE_TIMEOUT": variable}
    waiter = site.start(*flags, "--memory", "5GiB", "--", "true")
    assert "waiting for" in waiter.stderr.readline()
    holder.communicate()
    assert waiter.wait(60) == 0
