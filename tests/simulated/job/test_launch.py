import os
import pty
import signal
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_share._settings.values import duration as parse_duration
from support.ledger.site import GPU_SHARE, NAMESPACE, Site

PYTHON = [sys.executable, "-S", "-u", "-c"]


@pytest.fixture
def site(simulate):
    return Site(simulate())


def run(site, *arguments, **options):
    return site.command("run", "--memory", "2GiB", *arguments, check=False, **options)


def test_arguments_stdin_descriptors_and_status_pass_through_untouched(site):
    reader, writer = os.pipe()
    code = f"import os, sys; print(sys.argv[1:], input()); os.write({writer}, b'x'); sys.exit(7)"
    words = ["a b", "$HOME;*", "--memory", "--", "--help"]
    done = run(site, *PYTHON, code, *words, input="typed\n", pass_fds=[writer])
    os.close(writer)
    with open(reader) as pipe:
        assert (done.returncode, done.stdout, done.stderr, pipe.read()) == (7, f"{words} typed\n", "", "x")
    assert not os.listdir(site.folder)


def test_the_job_starts_with_our_callers_signal_settings(site):
    show = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
    through = site.gpu.run(
        ["nohup", *GPU_SHARE, "run", "--memory", "2GiB", *show], env=site.variables, input=""
    )
    assert through.stdout == site.gpu.run(["nohup", *show], input="").stdout


def test_signals_reach_the_job_and_its_death_is_ours(site):
    code = """
import signal
heard = [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT]
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print()
while True:
    print(int(signal.sigwait(heard)))
"""
    launcher = site.start("--memory", "2GiB", *PYTHON, code)
    launcher.stdout.readline()
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT):
        launcher.send_signal(number)
        assert int(launcher.stdout.readline()) == number
    launcher.terminate()
    assert launcher.wait() == -signal.SIGTERM
    assert not site.records()


def test_the_job_has_the_terminal_and_hears_ctrl_c_once(site):
    code = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print(os.tcgetpgrp(0) == os.getpgrp())
print(signal.sigwaitinfo([signal.SIGINT]).si_pid)
signal.sigwait([signal.SIGUSR1])
print(signal.sigpending())
"""
    terminal, line = pty.openpty()
    launcher = site.start(
        "--memory", "2GiB", *PYTHON, code, prefix=["setsid", "--ctty"], stdin=line, start_new_session=False
    )
    assert launcher.stdout.readline() == "True\n"
    # Stopped, the launcher cannot relay the signal so soon that the two would merge.
    launcher.send_signal(signal.SIGSTOP)
    os.write(terminal, b"\x03")
    assert launcher.stdout.readline() == "0\n"
    launcher.send_signal(signal.SIGCONT)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.communicate()[0] == "set()\n"
    os.close(terminal)
    os.close(line)


def test_ctrl_c_ends_the_wait_quietly(site):
    site.hold("8GiB")
    waiter = site.queue("1GiB")
    waiter.send_signal(signal.SIGINT)
    assert waiter.communicate() == ("", "")
    assert waiter.returncode == -signal.SIGINT
    assert len(site.records()) == 1


def test_as_a_containers_first_process_a_signal_becomes_the_usual_status(site):
    assert site.start("--memory", "2GiB", "sh", "-c", "kill $$", prefix=NAMESPACE).wait() == 143


@pytest.mark.parametrize(
    ("name", "content", "mode", "status", "message"),
    [
        ("absent", None, 0, 127, "command not found"),
        ("plain", "#!/bin/sh\n", 0o644, 126, "chmod +x"),
        ("crlf", "#!/bin/sh\r\n", 0o755, 127, "check its #! line"),
    ],
)
def test_a_command_that_cannot_start_exits_as_in_a_shell(site, name, content, mode, status, message):
    if content:
        (site.gpu.folder / name).write_text(content)
        (site.gpu.folder / name).chmod(mode)
    done = run(site, f"./{name}")
    assert done.returncode == status
    assert message in done.stderr
    assert not site.records()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "4"], "--memory 4: a bare number is ambiguous"),
        (["--memory", ""], "--memory is empty"),
        (["--host-memory", "50%"], "--host-memory 50%"),
        (["--timeout", "soon"], "such as 90, 10m or 2h"),
        (["--timeout", "5", "--no-wait"], "contradict"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(site, arguments, message):
    done = site.command("run", *arguments, "echo", "ran", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_memory_bounds_all_processes_of_the_job_together(site):
    first = "from rig import cuda; import subprocess, sys; cuda.start(); cuda.allocate(900); "
    second = "from rig import cuda; cuda.start(); print(cuda.fill())"
    done = run(site, *PYTHON, f"{first}subprocess.run({[*PYTHON, second]})")
    assert int(done.stdout) > 0, done.stderr
    assert 1500 < site.gpu.peak() <= 2048


def test_a_job_limit_that_cannot_be_enforced_is_one_line_or_under_strict_an_error(site):
    done = run(site, "echo", "ran", env={"GPU_SHARE_GUARD": "off"})
    assert done.stdout == "ran\n"
    assert done.stderr.startswith("gpu-share: --memory 2GiB is not enforced")
    assert done.stderr.count("\n") == 1
    done = run(site, "echo", "ran", env={"GPU_SHARE_GUARD": "off", "GPU_SHARE_STRICT": "true"})
    assert (done.returncode, done.stdout, os.listdir(site.folder)) == (1, "", [])


def test_the_commands_own_override_applies_and_is_what_is_reserved(site):
    (site.gpu.folder / "caps").write_text("GPU_SHARE_MEMORY_LIMIT=1GiB\nGPU_SHARE_MEMORY_LIMIT__SH=3GiB\n")
    site.start("--env-file", "caps", "sh", "-c", "echo; cat").stdout.readline()
    assert [job.sizes for job in site.records()] == [{site.gpu.uuid(): 3 << 30}]


def test_a_job_past_its_host_memory_ends_with_137(site):
    code = "import signal; block = b'x' * (200 << 20); signal.pause()"
    done = site.command("run", "--host-memory", "100MiB", *PYTHON, code, check=False)
    assert done.returncode == 137
    assert "100 MiB" in done.stderr


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("0123456789.smhd-e n", max_size=12))
def test_any_text_is_a_finite_duration_or_is_refused(text):
    try:
        seconds = parse_duration(text)
    except ValueError:
        return
    assert 0 <= seconds < 1e14


def test_durations_take_units():
    assert [parse_duration(text) for text in ("90", "1.5s", "10m", "2H", "1d")] == [90, 1.5, 600, 7200, 86400]


@pytest.mark.parametrize(
    ("word", "cure"), [("train.py", "write ./train.py"), ("EPOCHS=3", "put `env` before")]
)
def test_a_shell_habit_that_finds_no_command_is_answered_with_its_cure(site, word, cure):
    (site.gpu.folder / "train.py").touch()
    done = run(site, word)
    assert (done.returncode, cure in done.stderr) == (127, True), done.stderr


def test_a_memory_option_behind_the_command_is_pointed_out(site):
    assert "so write that option before it" in site.command("run", "true", "--memory", "1GiB").stderr
