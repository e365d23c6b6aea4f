"""`auto`: the rule, and the ways to ask for it."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_share import SettingsError, _settings
from gpu_share._history.learning import PARTIAL, REFUSED, Run, learn
from gpu_share._history.queries import runs as stored_runs
from history.clerk import MIB, ran
from ledger.site import eventually

NEEDS = st.lists(st.integers(300, 8000), min_size=1, max_size=60)
SHOW = "import gpu_share; print(gpu_share.limit() >> 20)"


def runs(*needs, cap=8192):
    return [Run(need * MIB, cap * MIB) for need in needs]


def cap(history):
    return learn(history).size // MIB


@given(NEEDS)
def test_a_cap_covers_every_recent_input(needs):
    assert cap(runs(*needs)) > 1.05 * max(needs)


@given(NEEDS, st.integers(1, 9))
def test_a_few_small_inputs_lower_nothing(needs, count):
    before = runs(*needs, max(needs))
    assert cap(before + runs(*[max(needs) // 2] * count)) == cap(before)


@given(NEEDS, st.integers(1, 16))
def test_a_refusal_raises_the_cap_at_once_and_many_do_not_compound(needs, count):
    before = cap(runs(*needs))
    refusal = Run(300 * MIB, before * MIB, REFUSED)
    assert 1.5 * before <= cap(runs(*needs) + [refusal] * count) < 1.5 * before + 32


def test_a_cap_comes_down_slowly_to_near_the_need():
    caps = [cap(runs(*[1000] * count)) for count in (1, 2, 5, 20, 100)]
    assert caps == [3584, 2336, 1600, 1216, 1120]
    fading = [cap(runs(*[4000] * 50, *[1000] * count)) for count in (90, 120, 200, 250)]
    assert fading[0] > 4200 > fading[1] > 3000 > fading[2] > fading[3] > 1080


def test_the_rerun_of_a_refused_job_tells_what_it_really_needs():
    refused = [*runs(*[1000] * 30), Run(0, 1200 * MIB, REFUSED)]
    assert cap(refused + runs(400, 400, cap=1824)) == 1824
    assert cap(refused + runs(1250, cap=2400)) == 1472


def test_a_crash_alone_teaches_nothing():
    assert learn([Run(400 * MIB, 0, PARTIAL)]) is None
    assert cap([Run(5000 * MIB, 0, PARTIAL), *runs(1000)]) > 5000


@pytest.mark.parametrize(
    ("text", "spelled"), [("AUTO", "auto"), ("auto:6g", "auto:6GiB"), ("auto:50%", "auto:50%")]
)
def test_auto_is_passed_on_as_it_is_until_it_has_a_figure(text, spelled):
    settings = _settings.load(environ={"GPU_SHARE_JOB_LIMIT": text}, env_file="/dev/null")
    assert _settings.as_variables(settings) == {"GPU_SHARE_JOB_LIMIT": spelled}


@given(st.sampled_from(["auto:", "0=auto", "auto,1=", "automatic"]), st.text("aut:=,%0 ", max_size=4))
def test_what_only_looks_like_auto_is_refused(start, rest):
    with pytest.raises(SettingsError, match="write"):
        _settings.load(environ={"GPU_SHARE_MEMORY_LIMIT": start + rest}, env_file="/dev/null")


def test_the_first_run_gets_the_room_and_the_next_what_was_learned(desk):
    desk.gpu.set_others(1000)
    first, second = (desk.command("run", "--memory", "auto", "take", "1000").stderr for _ in range(2))
    assert (
        first
        == "gpu-share: --memory auto; auto: 7128MiB, with no history it gets the most room that a card has\n"
    )
    assert second == "gpu-share: --memory auto; auto: 3584MiB, learned from 1 run, which needed 1,000 MiB\n"
    assert [job["cap"] // MIB for job in desk.jobs(2)] == [7128, 3584]
    assert "learned from 1 run" in desk.command("history").stdout


def test_a_ceiling_bounds_the_first_run_and_all_that_is_learned(desk):
    first = desk.command("run", "--memory", "auto", "take", "1000", env={"GPU_SHARE_MEMORY_LIMIT": "3GiB"})
    assert "3GiB, with no history it gets the ceiling" in first.stderr
    assert "2GiB, learned from 1 run" in desk.command("run", "--memory", "auto:2GiB", "take", "1000").stderr


def test_the_variable_alone_learns_and_a_child_keeps_the_figure(desk):
    automatic = {"GPU_SHARE_MEMORY_LIMIT": "auto"}
    code = f"{SHOW}; import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    desk.write("child.py", f"{SHOW}; from rig import cuda; cuda.start(); cuda.allocate(700)")
    assert desk.python(code, env=automatic).stdout.split() == ["8192", "8192"]
    desk.jobs()
    assert desk.python(code, env=automatic).stdout.split() == ["3584", "3584"]


def test_a_figure_from_a_larger_card_is_held_to_this_one(desk):
    ran(desk.path, "python", 20_000, 80_000)
    assert desk.python(SHOW, env={"GPU_SHARE_JOB_LIMIT": "auto"}).stdout == "8192\n"


def test_an_override_learns_from_the_step_inside_a_job(desk):
    automatic = {"GPU_SHARE_MEMORY_LIMIT__TAKE": "auto"}
    job = desk.start_shell("take 500 hold; exit", "--memory", "8GiB", env=automatic)
    job.stdout.readline()
    eventually(lambda: any(entry.used for entry in desk.records()))  # the supervisor has seen it
    job.communicate()
    done = desk.shell("take 2000; exit", "--memory", "8GiB", env=automatic, check=False)
    assert re.search("the cap of 1,792 MiB .*learned from 1 run, which needed 500 MiB", done.stderr)


def test_auto_needs_the_history_but_survives_a_damaged_one(desk):
    done = desk.command("run", "--memory", "auto", "true", env={"GPU_SHARE_HISTORY": "off"}, check=False)
    assert (done.returncode, "leave the history on" in done.stderr) == (2, True)
    desk.path.write_bytes(b"\xff" * 5000)
    assert "nothing can be learned" in desk.command("run", "--memory", "auto", "take", "1000").stderr


def test_a_batch_needs_no_sizes_and_widens_as_it_learns(desk):
    # These two end only if they run at the same time, which the first run's cap would not allow.
    pair = ["take 500 && echo >gate", "take 500 && read _ <gate"]
    desk.write("jobs", "\n".join(["take 500 && mkfifo gate", *pair, "take 2500"]))
    done = desk.command("batch", "jobs", "-j", "2", "--memory", "auto", "--retry-oom", "--json")
    jobs = json.loads(done.stdout)["jobs"]
    assert [job["memory"] for job in jobs[:3]] == ["8GiB", "1792MiB", "1792MiB"]
    assert [(job["outcome"], job["attempts"] > 1) for job in jobs] == [
        *[("succeeded", False)] * 3,
        ("succeeded", True),
    ]
    assert done.stderr.count("with no history") == 1


@pytest.mark.parametrize("status", [0, -15])
def test_a_server_that_outlives_its_refusals_gets_more(tmp_path, status):
    ran(tmp_path / "h.db", needed=600)
    ran(tmp_path / "h.db", needed=600, cap=2048, refusals=2, status=status)
    assert cap(stored_runs(tmp_path / "h.db", ["take"])["take"].job) == 3072


def test_a_shell_is_known_only_by_its_label_and_gets_no_override(desk):
    for program in ("sh", "take"):
        ran(desk.path, program, label="small")
    known = stored_runs(desk.path, ["sh", "take"], "big")
    assert (len(known["sh"].job), len(known["take"].job)) == (0, 1)
    assert len(stored_runs(desk.path, ["sh"], "small")["sh"].job) == 1
    desk.command("history", "--write-env", "caps.env")
    assert re.findall(r"LIMIT__(\w+)", (desk.gpu.folder / "caps.env").read_text()) == ["TAKE"]
