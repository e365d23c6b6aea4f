"""What the commands print, and what they do when they cannot."""

import click
import pytest

from gpu_share._output import table_lines
from support.history.clerk import ran
from support.ledger.site import GPU_SHARE


def redirected(office, redirection, *arguments):
    argv = ["sh", "-c", f'exec "$@" {redirection}', "sh", *GPU_SHARE, *arguments]
    return office.gpu.run(argv, env=office.variables, check=False)


@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-"])
@pytest.mark.parametrize(
    "command", ["--version", "status", "metrics", "show --json", "profile --all --duration 0.1"]
)
def test_output_that_cannot_be_written_gives_one_line(office, command, redirection):
    done = redirected(office, redirection, *command.split())
    (line,) = done.stderr.splitlines()
    assert line.startswith("gpu-share: cannot write the output")
    assert done.returncode == 1


def test_a_job_that_is_started_with_stdout_closed_runs_with_it_closed(office):
    done = redirected(office, ">&-", "run", "--memory", "1GiB", "sh", "-c", "test ! -e /proc/$$/fd/1")
    assert (done.returncode, done.stderr) == (0, "")


def test_columns_line_up_beside_wide_characters():
    rows = [["漢字", "1"], ["a", "1,000"]]
    assert table_lines(["Job", "MiB>"], rows, "utf-8") == ["Job     MiB", "漢字      1", "a     1,000"]


def on_a_terminal(office, *arguments, **variables):
    """What a command prints on a terminal of 100 columns, without the styles."""
    spawn = "import pty, sys; pty.spawn(sys.argv[1:])"
    environ = {**office.variables, "COLUMNS": 100, **variables}
    return click.unstyle(office.gpu.python(spawn, *GPU_SHARE, *arguments, env=environ, input="").stdout)


def test_the_history_fits_the_terminal_and_loses_no_word(office):
    path, words = office.gpu.folder / "wide.db", [f"word{n}" for n in range(40)]
    figures = {"host_peak": 1 << 30, "queued": 3, "parked": 4, "refusals": 1, "status": 1}
    ran(path, command=" ".join(words[:20]), reason=" ".join(words[20:]), label="workflow.sh", **figures)
    shown = on_a_terminal(office, "history", GPU_SHARE_HISTORY=path)
    assert max(map(len, shown.splitlines())) <= 100
    assert set(words) <= set(shown.split())


@pytest.mark.parametrize("command", ["show --format docker", "compose"])
def test_the_settings_for_a_container_come_with_what_makes_them_hold(office, command):
    (office.gpu.folder / "compose.yaml").write_text("services: {ocr: {image: ocr}}")
    shown = on_a_terminal(office, *command.split(), GPU_SHARE_MEMORY_LIMIT="1GiB")
    assert "only if the container starts its command with `gpu-share run --`" in shown


def test_there_is_a_hint_for_one_who_looks_for_pause(office):
    assert "`gpu-share set ID --jobs 0`" in office.command("pause", check=False).stderr
