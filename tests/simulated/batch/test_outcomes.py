"""A job's outcome is that of all its steps, in every shell that a list may name."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_share._batch import steps
from gpu_share._batch.joblist import ListedJob
from gpu_share._batch.reporting import StepReport
from rig import pythons
from support.batch.jobs import holding

SHELLS = ["dash", "bash", "zsh", "ksh", "busybox ash"]
BAD = "sh -c 'exit 3'"

HIDDEN = [
    "BAD | tee log",
    "BAD 2>&1|cat|cat>log",
    "echo a | BAD | cat",
    "BAD | yes | head -n 1",
    "BAD | cat && echo next",
    "BAD | cat || exit 1",
    "exec BAD | cat",
    "(exit 3) | cat",
    "(cd /; exec BAD) | cat",
    "(set -e; BAD;) & wait",
    "set -e; BAD | cat",
    "{ BAD; echo a; } | cat",
    "BAD & true & wait",
    "set -e; true && BAD & wait",
    "(BAD | cat) & wait",
    "for n in 1 2; do BAD & done; wait",
    "BAD & p=$!; wait $p; echo a",
    "BAD; echo done # a comment; with | signs &",
    "BAD; echo status $?",
    "BAD && echo a; echo b",
    "true | BAD; echo a",
    "(set -e; BAD; echo a); echo b",
    "text=$(BAD); echo a",
    'for n in 3 0; do sh -c "exit $n"; done',
    "echo a > list; while read -r page; do BAD | cat; done<list",
    "if true; then BAD | cat; fi",
    "case a in (b) ;; a|c) BAD | cat;; esac",
    "f() { BAD | cat; }; f",
    "cd /; BAD | cat",
    'echo "$(BAD)" > log',
    'echo "a `BAD`"',
    'echo "$(echo "$(BAD)")"',
    "for page in a $(BAD); do echo $page; done",
    "export text=$(BAD)",
    "text=$(BAD | cat)",
    "set -e; echo $(BAD)",
]
FINE = [
    "yes | head -n 1",
    "yes | cat | head -n 1 && echo next",
    "set -e; yes | head -n 1; echo next",
    "echo a | grep b | wc -l",
    "set -e; echo a | grep b | wc -l",
    "BAD || echo other; echo a",
    "BAD | cat || true",
    "{ BAD || true; } | cat",
    "BAD; true",
    "BAD; if [ $? = 3 ]; then echo three; fi",
    "if BAD | cat; then echo a; fi",
    "! BAD; echo a",
    'for n in 3 0; do sh -c "exit $n" && break; done',
    "for n in a ''; do [ -n \"$n\" ] && echo $n; done | cat",
    "set -e; for n in a ''; do [ -n \"$n\" ] && echo $n; done | cat",
    "(trap 'echo tidied' EXIT; echo a; exit 0) | cat",
    "echo {1..3} | cat",
    "mkdir .; rm absent; test -e absent && echo a; echo b",
    "n=$(grep -c a /dev/null); echo $n",
    "sleep 600 & echo a; kill $!; wait $!; echo b",
    "cd /; x=1; export y=2; echo $PWD $x $y $#",
    "exec 3>log; echo a >&3; cat log",
    "echo 'a | b' \"c; $(echo ')' | cat) &\" `echo d; echo e` ${x:-;} \\; $((1|2)) | cat",
    "echo a | read x; echo ${x-unset}",
    "f() { BAD; }; f || echo other",
    "text=$(BAD && echo a) || echo other",
    "echo $(BAD || echo other) $(yes | head -n 1) $()",
    '[ -z "$(BAD)" ] && echo none',
    "echo '$(exit 3)' \"\\$(exit 3)\" $((1+(2))) `echo \\`echo a\\``",
    "false || echo $(echo $?)",
    "echo a > log; echo $(<log)",
    "sleep 0 & wait $(jobs -p)",
    "echo $(case a in (a) echo b;; esac) $(case a in a) echo c;; esac)",
]


def run(folder, shell, line):
    """The job's status and its output."""
    report = StepReport(folder / "job's.log")
    argv = report.command(ListedJob(1, line, "key", shell=tuple(shell.split())))
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    failure = report.collect()
    return done.returncode or (failure.status if failure else 0), done.stdout


def as_written(folder, shell, line):
    done = subprocess.run([*shell.split(), "-c", line], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("line", HIDDEN)
def test_a_failure_that_the_shell_would_hide_fails_the_job(tmp_path, shell, line):
    line = line.replace("BAD", BAD)
    status, output = as_written(tmp_path, shell, line)
    assert (status, run(tmp_path, shell, line)) == (0, (3, output))


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("line", FINE)
def test_a_line_that_works_runs_as_it_was_written(tmp_path, shell, line):
    line = line.replace("BAD", BAD)
    assert run(tmp_path, shell, line) == (0, as_written(tmp_path, shell, line)[1])


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("a=(1 2); [[ a < b || ( c ) ]]; ((0)); cat <(echo ${a[1]}) |& cat; echo $'\\'' &> log", 0),
        ("touch a && echo $_; for ((n = 0; n < 2; n++)); do echo $n; done", 0),
        (f"{BAD} | cat; test ${{PIPESTATUS[0]}} = 3", 0),
        (f"cat <({BAD})", 3),
        (f"function f {{ {BAD} |& cat; }}; time {{ f; }}", 3),
    ],
)
def test_the_forms_that_bash_adds_are_understood(tmp_path, line, status):
    assert run(tmp_path, "bash", line) == (status, as_written(tmp_path, "bash", line)[1])


def test_a_failure_counts_when_the_list_gives_the_shell_the_option_e(tmp_path):
    assert run(tmp_path, "dash -e", f"{BAD} | cat") == (3, "")


def test_a_line_of_very_many_steps_runs(tmp_path):
    assert run(tmp_path, "dash", "echo; " * 9000 + f"{BAD} | cat") == (3, "\n" * 9000)
    assert not list(tmp_path.iterdir())


PIECES = [*";|&(){}'\"`\\#!a", "&&", "||", "$(", "<(", ";;", "2>&1", "wait", "exit"]
PIECES += ["if", "then", "fi", "for", "do", "done", "case", "in", "esac"]


@given(st.lists(st.sampled_from([*PIECES, *" " * 12]), max_size=16).map("".join))
def test_any_line_gives_steps_within_it_or_a_clear_error(line):
    try:
        found = steps.find(line)
    except ValueError as error:
        message = str(error)
    else:
        assert all(0 <= step.start < step.end <= len(line) for step in found)
        return
    assert message.startswith("nothing waits")


def test_resume_runs_a_pipeline_again_whose_first_program_failed(batches):
    at = batches()
    lines = ["cat page | tee log"]
    assert [job["reason"] for job in at.jobs(lines)] == ["exit status 1 from cat"]
    (at.folder / "page").touch()
    assert [job["outcome"] for job in at.jobs(lines, "--resume")] == ["succeeded"]


def test_a_command_behind_setsid_is_waited_for(batches):
    assert [job["status"] for job in batches().jobs([f"setsid {BAD}"])] == [3]


@pytest.mark.parametrize("line", ["setsid -f ocr", "nohup /usr/bin/setsid --fork ocr; echo started"])
def test_a_command_that_setsid_leaves_in_the_background_is_refused(line):
    with pytest.raises(ValueError, match="write setsid -w"):
        steps.find(line)


@pytest.mark.parametrize("python", [sys.executable, "python3.8"])
def test_a_python_before_a_pipe_fails_only_for_a_fault_of_its_own(batches, python):
    python = pythons.find("3.8") if python == "python3.8" else python
    unread = "import select; poll = select.poll(); poll.register(1, 0); poll.poll(); print(1)"
    statuses = {
        "'while True: print(1)' | head -n 1": 0,
        "'while True: print(1)' 2>&1 | head -n 1": 0,
        f"'{unread}' | true": 0,
        f"'{unread}; exit(4)' | true": 4,
        "'raise BrokenPipeError' | cat": 1,
    }
    jobs = batches().jobs([f"{python} -c {rest}" for rest in statuses], env={"PYTHONUNBUFFERED": ""})
    assert [job["status"] for job in jobs] == list(statuses.values())


def test_a_program_that_is_refused_memory_before_a_pipe_is_rerun_with_more(batches):
    (job,) = batches().jobs([f"{holding(1500)} | tee log"], "--memory", "1GiB", "--retry-oom")
    assert (job["outcome"], job["attempts"]) == ("succeeded", 2)


def test_a_rerun_that_was_not_refused_is_the_last(batches):
    (job,) = batches().jobs([holding(1500, "open('absent')")], "--memory", "1GiB", "--retry-oom")
    assert (job["attempts"], job["reason"]) == (2, "exit status 1")


def test_a_rerun_that_got_past_its_refusal_to_the_same_error_is_the_last(batches):
    """A program that searches for its batch size is refused under every cap."""
    (job,) = batches().jobs([holding(2, "cuda.fill(); open('absent')")], "--memory", "1GiB", "--retry-oom")
    assert job["attempts"] == 2
    assert "not run again, since it ended with the same error" in job["reason"]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_summary_masks_a_secret(batches, options):
    done = batches().run(["API_KEY=hunter2 false --token hunter2"], *options)
    assert "false --token" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr


def test_other_users_can_read_neither_the_logs_nor_the_state(batches):
    at = batches()
    (at.folder / "jobs.logs").mkdir()
    at.run(["true"], umask=0)
    files = at.folder.glob("jobs.logs/[!.]*")
    assert [path.stat().st_mode & 0o777 for path in files] == [0o600, 0o600]


def test_a_failures_cause_is_told_once_where_both_streams_are_one(batches):
    at = batches()
    done = at.gpu.run(["sh", "-c", '"$@" 2>&1', "sh", *at.argv(["exit 7"])], env=at.variables, check=False)
    assert done.stdout.count("exit status 7") == 1
    assert "line 1: exit 7\n  log: " in done.stdout


def test_a_summary_that_goes_elsewhere_has_each_failures_cause(batches):
    assert "line 1: exit status 7\n" in batches().run(["exit 7"]).stdout
