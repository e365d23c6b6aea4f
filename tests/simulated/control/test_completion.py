"""The Tab key in bash, set up by the line that the manual gives."""

from support.manual.pages import blocks

# What bash does at a Tab after the words of its arguments.
TAB = """
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
$(complete -p gpu-share | sed 's/.*-F //')
printf '%s\\n' "${COMPREPLY[@]}"
"""


def offered(office, *words, env=None):
    [set_up] = blocks("docs/commands.md#completion-with-the-tab-key", "bash")
    argv = ["bash", "-c", set_up + TAB, "bash", "gpu-share", *words]
    done = office.gpu.run(argv, env=office.variables | (env or {}))
    assert done.stderr == ""
    return done.stdout.split()


def test_commands_are_completed(office):
    assert offered(office, "c") == ["cancel", "check", "compose"]


def test_options_are_completed(office):
    assert offered(office, "batch", "--retr") == ["--retry-oom", "--retries"]


def test_a_jobs_id_is_completed(office):
    office.worker("--memory", "1GiB")
    [job] = office.ids()
    assert [offered(office, command, job[:8]) for command in ("set", "cancel")] == [[job], [job]]


def test_only_labels_that_need_no_quotes_are_offered(office):
    office.worker("--memory", "1GiB")
    office.worker("--memory", "1GiB", "--label", f"{office.label};$(date)")
    assert offered(office, "release", "--label", office.label[:-1]) == [office.label]


def test_a_bad_setting_gives_no_error_at_the_prompt(office):
    assert offered(office, "cancel", "", env={"GPU_SHARE_MEMORY_LIMIT": "2"}) == []
