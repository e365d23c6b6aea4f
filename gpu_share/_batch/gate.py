"""Keeping a job's shell from its line until the supervisor has been told of the job.

If the batch were killed in between, nothing would stop that job, and `--resume` would run it beside itself.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def closed(shell_command: Sequence[str]) -> Iterator[tuple[list[str], int]]:
    """Give a command that waits for the end of the block, and the descriptor that it must inherit.

    The script is the last argument. If the block fails or this process dies, the shell exits without running it.
    """
    *shell, script = shell_command
    gate, opener = os.pipe()
    try:
        # It is opened by its path, since dash can name no descriptor above 9.
        yield [*shell, f"read _gate </dev/fd/{gate} || exit; {script}"], gate
        os.write(opener, b"\n")
    finally:
        os.close(gate)
        os.close(opener)
