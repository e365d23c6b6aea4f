"""The control page: its format, and that the guard and Python follow the same one."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_share import _page
from gpu_share._page import Bound, Limits, Rule, limits
from gpu_share._sizes import MIB, parse_limit
from support.guard import by_limits
from support.job.desk import GIB_1, GIB_2, PROGRAMS
from support.paths import TESTS

SAMPLE = TESTS / "samples/job/limits-format-1.txt"
ASKS = """
import sys, gpu_share
from rig import cuda
cuda.start()
print(flush=True)
for _ in sys.stdin:
    print(gpu_share.limit(), cuda.memory_info()[1], cuda.ask(cuda.c_size_t, "cuDeviceTotalMem_v2", 0), flush=True)
"""


def guarded(gpu, text):
    """The environment of a program under a page with this text."""
    env = by_limits.environment(gpu.env())
    Path(env["_GPU_SHARE_JOB"], "limits").write_bytes(text)
    return env


def test_the_first_format_is_read_by_python_and_by_the_guard(simulate):
    found = limits.decode(SAMPLE.read_bytes())
    assert limits.encode(found) == SAMPLE.read_bytes()
    assert [str(bound.limit) for bound in found.bounds(["FILL"])] == ["2GiB,0=12.5%", "4GiB"]
    gpu = simulate()
    assert gpu.run([PROGRAMS / "fill"], env=guarded(gpu, SAMPLE.read_bytes())).stdout.strip() == GIB_1


@pytest.mark.parametrize(("mode", "status"), [("lenient", 0), ("strict", 3)])
def test_a_page_of_a_newer_format_is_said_and_under_strict_an_error(simulate, mode, status):
    gpu = simulate()
    done = gpu.run([PROGRAMS / "fill"], env=guarded(gpu, f"gpu-share\t2\t{mode}\n".encode()), check=False)
    assert done.returncode == status
    assert "come from another version of gpu-share" in done.stderr


@given(st.text(), st.booleans())
def test_any_source_stays_one_field(source, strict):
    written = Limits(
        (Rule("memory_limit", 1, "A", "*:5", source),), strict, True, Bound(parse_limit("5%"), source)
    )
    found = limits.decode(limits.encode(written))
    assert (len(found.rules), found.strict, found.job_limit.limit) == (1, strict, parse_limit("5%"))


@given(st.integers(0, 300), st.binary(max_size=6), st.integers(0, 300))
def test_a_damaged_text_is_read_or_refused_as_a_value(start, damage, end):
    text = SAMPLE.read_bytes()
    try:
        found = limits.decode(text[:start] + damage + text[max(start, end) :])
    except ValueError:
        return
    assert all(bound.limit.entries for bound in found.bounds(["FILL"]))


def test_a_running_jobs_limit_can_change_and_python_and_the_guard_agree_to_the_byte(desk):
    job = desk.start_shell(f"echo $_GPU_SHARE_JOB; exec python -c '{ASKS}'")
    page = _page.Page(job.stdout.readline().strip())
    job.stdout.readline()
    for text, size in (("3GiB", 3072 * MIB), ("33.3%", int(0.333 * 8192 * MIB)), ("1GiB", 1024 * MIB)):
        page.change(replace(page.limits, job_limit=Bound(parse_limit(text), "a change")))
        print(file=job.stdin, flush=True)
        assert job.stdout.readline().split() == [str(size), str(size // MIB), str(size)]
    page.close()


def test_a_higher_job_limit_that_comes_later_says_what_holds(desk):
    code = """
        import gpu_share
        from rig import cuda
        gpu_share.apply(job_limit="2GiB")
        gpu_share.apply(job_limit="4GiB")
        print(gpu_share.limit() >> 20)
        cuda.start()
        print(cuda.fill())
    """
    done = desk.python(code, env={})
    assert done.stdout.split() == ["2048", GIB_2]
    assert (
        "JOB_LIMIT=4GiB (from the program's arguments) does not lift GPU_SHARE_JOB_LIMIT=2GiB" in done.stderr
    )


def test_the_line_about_a_lower_cap_allows_for_overrides(desk):
    desk.write(".env", "GPU_SHARE_MEMORY_LIMIT=1GiB\nGPU_SHARE_MEMORY_LIMIT__FILL=2GiB\n")
    done = desk.shell("fill; true", "--memory", "4GiB")
    assert "but each process without an override only 1,024 MiB" in done.stderr
    assert done.stdout.strip() == GIB_2


def test_a_cap_below_the_jobs_memory_is_said_at_the_start_and_in_status(desk):
    desk.write(".env", "GPU_SHARE_MEMORY_LIMIT=2GiB\n")
    done = desk.shell("gpu-share status --json > status.json; gpu-share status", "--memory", "4GiB")
    assert (
        "the job has 4,096 MiB, but each of its processes only 2,048 MiB, by GPU_SHARE_MEMORY_LIMIT"
        in done.stderr
    )
    assert "(2,048 a process)" in done.stdout
    [share] = json.loads((desk.gpu.folder / "status.json").read_text())["jobs"][0]["cards"]
    assert (share["cap"], share["process_cap"]) == (4096 * MIB, 2048 * MIB)


@pytest.mark.parametrize(("env", "status"), [({}, 3), ({"GPU_SHARE_STRICT": "false"}, 0)])
def test_a_member_that_cannot_join_the_page_gets_nothing_unless_strict_is_false(desk, env, status):
    done = desk.shell("exec 3<>$_GPU_SHARE_JOB/members; printf damaged >&3; fill", env=env, check=False)
    assert (done.returncode, "cannot be counted in its job" in done.stderr) == (status, True)
