"""The cap follows the job, whatever its programs do to their surroundings."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from rig import Machine
from support.job.desk import DRIVER, GIB_1, GIB_2, GIB_3, PROGRAMS, UNCAPPED, Desk

CALLS = "execve execv execvp execvpe execl execlp execle fexecve posix_spawn posix_spawnp system popen"
WAYS = [
    *(f"launch {call} - {PROGRAMS}/fill" for call in CALLS.split()),
    "env -i SIMULATED_GPU=$SIMULATED_GPU PATH=$PATH sh -c 'env -u LD_PRELOAD fill'",
    "LD_LIBRARY_PATH=/opt/app/lib fill",
    f"LD_LIBRARY_PATH={DRIVER.parent}:$LD_LIBRARY_PATH fill",
    "LD_PRELOAD=libm.so.6 fill",
    f"LD_PRELOAD={DRIVER} fill-by-rpath",
    f"fill {DRIVER}",
    f"fill {DRIVER.resolve()}",
    f"fill {DRIVER.with_name('libcuda.so')}",
    "fill-by-rpath",
    f"python -Sc \"import ctypes; ctypes.CDLL('{PROGRAMS}/fill-by-rpath.so').main(0, 0)\"",
    'rm -rf "$TMPDIR"/* "$TMPDIR"/.[!.]*; fill',
    f"static-launch execve LD_LIBRARY_PATH {PROGRAMS}/fill",
    f"static-launch execve LD_PRELOAD {PROGRAMS}/fill {DRIVER}",
]
TOX = (
    "[testenv]\nskip_install = true\npass_env = SIMULATED_GPU\nallowlist_externals = fill\ncommands = fill\n"
)


def test_under_run_and_batch_every_way_to_the_driver_is_held_on_the_jobs_card(two_cards, tmp_path):
    two_cards.write("ways", "\n".join(WAYS))
    two_cards.write("jobs", "sh ways")
    done = two_cards.shell("sh ways", env={"TMPDIR": tmp_path})
    assert (dict(zip(WAYS, done.stdout.split(), strict=True)), done.stderr) == (
        dict.fromkeys(WAYS, GIB_2),
        "",
    )
    two_cards.command("batch", "jobs", "--memory", "2GiB", env={"TMPDIR": tmp_path})
    assert next(two_cards.gpu.folder.glob("jobs.logs/*.log")).read_text() == done.stdout
    assert two_cards.gpu.process_peak(card=0) == 0


@pytest.mark.parametrize(
    ("prefix", "variables"),
    [
        ("gpu-share run --memory 2GiB", {}),
        ("", {"GPU_SHARE_MEMORY_LIMIT": "2GiB", "CUDA_VISIBLE_DEVICES": "1"}),
    ],
)
def test_a_program_behind_tox_is_held_on_its_card(two_cards, prefix, variables):
    two_cards.write("tox.ini", TOX)
    env = two_cards.variables | variables | {"VIRTUALENV_NO_SEED": "1"}
    done = two_cards.gpu.run(
        [*prefix.split(), sys.executable, "-m", "tox", "-qq", "--no-list-dependencies"], env=env
    )
    assert done.stdout.split()[0] == GIB_2
    assert two_cards.gpu.process_peak(card=0) == 0


def test_a_driver_that_the_program_brings_is_the_one_behind_the_guard(desk):
    (compat := desk.gpu.folder / "compat").mkdir()
    shutil.copy(DRIVER, compat / "libcuda.so.1")
    code = "from rig import cuda; cuda.start(); print(cuda.fill(), open('/proc/self/maps').read())"
    done = desk.shell(f'LD_LIBRARY_PATH={compat} python -Sc "{code}"')
    assert (done.stdout.split()[0], f"{compat}/libcuda.so.1" in done.stdout) == (GIB_2, True)


def test_a_job_that_changes_its_user_still_shares_its_limit(tmp_path):
    """Only root can change the user. Anyone can see that another would be let in."""
    with tempfile.TemporaryDirectory() as name, Machine(name) as gpu:
        for path in (Path(name), *Path(name).iterdir()):
            path.chmod(0o777)
        desk, as_nobody = Desk(gpu), "setpriv --reuid 65534 --regid 65534 --clear-groups" * (not os.geteuid())
        modes = "cd $_GPU_SHARE_JOB; stat -c %a .. . members"
        line = f"fill {DRIVER} hold | {{ read _; {modes}; {as_nobody} fill; echo $?; }}"
        job = desk.start_shell(line, env={"TMPDIR": tmp_path}, umask=0o077)
        assert [job.stdout.readline().strip() for _ in range(4)] == ["711", "755", "666", "3"]
        assert job.communicate()[1] == "CUDA error 2\n"
        assert desk.shell(f"{as_nobody} fill", env={"TMPDIR": tmp_path}, umask=0o077).stdout.strip() == GIB_2


@pytest.mark.parametrize("start", ["", "import gpu_share; gpu_share.apply(memory_limit='2GiB')"])
def test_under_the_variable_or_apply_a_child_is_held_whatever_environment_it_is_given(desk, start):
    code = f"""
        import os, subprocess
        before = {{**os.environ, "A": "1"}}
        {start}
        bare = {{"SIMULATED_GPU": before["SIMULATED_GPU"]}}
        subprocess.run(["fill"], env=before)
        subprocess.run(["{PROGRAMS}/fill", "{DRIVER}"], env=bare)
        os.waitpid(os.posix_spawn("{PROGRAMS}/fill", ["fill"], bare), 0)
        os.environ.clear()
        os.environ.update(bare)
        os.system("{PROGRAMS}/fill")
        os.execve("{PROGRAMS}/fill-by-rpath", ["fill"], bare)
    """
    done = desk.python(code, env={} if start else {"GPU_SHARE_MEMORY_LIMIT": "2GiB"})
    assert (done.stdout.split(), done.stderr) == ([GIB_2] * 5, "")


def test_python_behind_a_launcher_that_lost_its_settings_knows_the_cap_and_cannot_raise_it(desk):
    code = "import gpu_share as g; g.apply(memory_limit='6GiB'); print(g.limit() >> 20)"
    line = f'static-launch execve LD_LIBRARY_PATH {sys.executable} -c "{code}"'
    assert desk.command("run", "sh", "-c", line, env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}).stdout == "2048\n"


def test_an_empty_job_variable_starts_a_program_outside_the_job(desk):
    line = f"env -u LD_PRELOAD _GPU_SHARE_JOB= LD_LIBRARY_PATH={DRIVER.parent} fill"
    assert desk.shell(line).stdout.strip() == UNCAPPED


def test_each_program_gets_its_own_cap_in_any_language_and_at_any_depth(desk):
    fill = "from rig import cuda; cuda.start(); print(cuda.fill(), flush=True)"
    caps = {"FILL": "2GiB", "OCRD_SEGMENT": "1GiB", "RECOGNISE": "3GiB", "MY_TOOL": "1GiB", "STEP_SH": "3GiB"}
    desk.write(".env", "".join(f"GPU_SHARE_MEMORY_LIMIT__{name}={cap}\n" for name, cap in caps.items()))
    # With -S these interpreters have no gpu-share, as in an environment of an older Python.
    worker = f"import subprocess, sys; subprocess.run([sys.executable, '-Sc', {fill!r}])"
    desk.write("ocrd-segment", f"#!{sys.executable} -S\n{fill}\n{worker}")
    desk.write("recognise.py", fill)
    desk.write("my_tool.py", fill)
    desk.write("step.sh", "#!/bin/sh\nfill-by-rpath\nfill")
    lines = {
        "timeout 60 fill": [GIB_2],
        "nice sh -c ocrd-segment": [GIB_1, GIB_1],
        "python -S -W ignore recognise.py": [GIB_3],
        "python -Sm my_tool": [GIB_1],
        "step.sh": [GIB_3, GIB_2],
        "fill-by-rpath": [UNCAPPED],
    }
    done = desk.command("run", "sh", "-c", "\n".join(lines))
    assert done.stdout.split() == [cap for caps in lines.values() for cap in caps]
    (said,) = (line for line in done.stderr.splitlines() if "and its cap is" not in line)
    assert "uses a GPU without a cap: only overrides are set, and none is for FILL_BY_RPATH;" in said


def test_the_environment_outranks_an_override_in_the_file_for_c_as_for_python(desk):
    desk.write(".env", "GPU_SHARE_MEMORY_LIMIT__FILL=3GiB\nGPU_SHARE_MEMORY_FRACTION__FILL=0.125\n")
    assert desk.command("run", "nice", "fill", env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}).stdout.strip() == GIB_1
    desk.write(".env", "GPU_SHARE_MEMORY_LIMIT__FILL=1GiB\n")
    assert desk.command("run", "nice", "fill", env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}).stdout.strip() == GIB_2


@pytest.mark.parametrize("strict", ["false", "true"])
def test_a_mistake_in_an_override_fails_the_program_that_it_is_for(desk, strict):
    env = {"GPU_SHARE_MEMORY_LIMIT__FILL": "7.7", "GPU_SHARE_STRICT": strict}
    done = desk.command("run", "nice", "fill", env=env, check=False)
    assert done.returncode == 3
    assert (
        "GPU_SHARE_MEMORY_LIMIT__FILL=7.7 (from the environment): a bare number is ambiguous" in done.stderr
    )


def test_profile_holds_the_caps_and_the_ram_limit_as_run_does(desk):
    env = {"GPU_SHARE_MEMORY_LIMIT__FILL": "2GiB", "GPU_SHARE_HOST_MEMORY_LIMIT": "60MiB"}
    hog = "import time; x = b'x' * (200 << 20); time.sleep(60)"
    done = desk.command("profile", "sh", "-c", f'nice fill; python -Sc "{hog}"', env=env, check=False)
    assert (done.returncode, done.stdout.strip()) == (137, GIB_2)
    assert "host memory limit of 60 MiB" in done.stderr


def test_a_socket_from_systemd_is_for_the_job(desk):
    server = "sh -c 'echo $((LISTEN_PID - $$)); cat <&3'"
    line = f"LISTEN_PID=$$ LISTEN_FDS=1 exec gpu-share run --memory 2GiB {server} 3<jobs"
    desk.write("jobs", "heard\n")
    assert desk.gpu.run(["sh", "-c", line], env=desk.variables).stdout == "0\nheard\n"
