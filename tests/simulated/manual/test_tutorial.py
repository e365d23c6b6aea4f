"""The tutorial, followed from top to bottom: each command prints what the page shows."""

import re
import time

from support.manual.pages import ROOT, blocks, tokens

PAGE = "docs/tutorial.md"
FOLDER = "/tmp/tutorial"
CHANGING_COLUMNS = {"Started", "ID", "RAM", "Host RAM", "Waited", "Ran", "User", "PID", "For"}
CHANGING_WORDS = re.compile(r"\b[0-9a-f]{16}\b|(?<=GPU-a05e11ed-)\S+|(?<= in )[\d.]+ s")
# On a busy machine, a short timeout can pass before the wait is announced.
ANNOUNCEMENT = re.compile(r"^gpu-share: waiting for .*\n", re.MULTILINE)
# Below this, `status` lists the user's other jobs on the machine, which here are those of other tests.
OTHER_JOBS = "\nThese jobs have no reservation here"


def steps():
    """Each command of the page, with the output that is shown for it."""
    for token in tokens(PAGE):
        if token.type == "fence" and token.info == "console":
            for step in re.split(r"^\$ ", token.content, flags=re.MULTILINE)[1:]:
                yield step.split("\n", 1)


def lasting(output):
    """The lines of an output as lists of cells, without what changes from run to run."""
    lines, heading = [], []
    for line in CHANGING_WORDS.sub("*", ANNOUNCEMENT.sub("", output)).splitlines():
        cells = re.split(r" {2,}", line.strip())
        if CHANGING_COLUMNS.intersection(cells):
            heading = cells
        if len(cells) > 1:  # the history leaves an empty column out, so whether one is there changes too
            changing = {index for index, name in enumerate(heading) if name in CHANGING_COLUMNS}
            cells = [cell for index, cell in enumerate(cells) if index not in changing]
        lines.append(cells)
    return lines


def start_in_the_background(reader, command):
    """Returns when the job has its reservation."""
    process, deadline = reader.start(command), time.monotonic() + 120
    while " working " not in reader.run("gpu-share status").partition(OTHER_JOBS)[0]:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline


def test_each_step_prints_what_the_tutorial_shows(reader):
    reader.variables["GPU_SHARE_HISTORY"] = reader.folder / "history.db"
    reader.write("segment.py", *blocks(f"{PAGE}#a-program-to-cap", "python"))
    for command, shown in steps():
        if command.endswith("&"):
            start_in_the_background(reader, command.removesuffix("&"))
            continue
        printed = reader.attempt(f"exec 2>&1; {command}").stdout
        printed = printed.partition(OTHER_JOBS)[0].replace(str(reader.folder), FOLDER)
        assert lasting(printed) == lasting(shown), f"$ {command}\n{printed}"
    assert reader.gpu.peak() >= 3700  # the largest page has run


def test_the_tutorials_shell_has_the_simulated_card(reader):
    opening = blocks(f"{PAGE}#get-a-card")[0]
    [(command, shown), *_] = steps()
    printed = reader.run(f'cd "$CHECKOUT"; echo {command} | {opening}', CHECKOUT=ROOT, SIMULATED_GPU=None)
    assert lasting(printed) == lasting(shown)
