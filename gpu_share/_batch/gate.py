"""Making a job's shell wait until the supervisor knows of the job.

Without this, a batch that is killed just after it starts a shell leaves a job that nothing will stop.
`--resume` would then run the same line a second time, while the first is still running.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def closed(shell_command: Sequence[str]) -> Iterator[tuple[list[str], int]]:
    """Yield a command that waits until the `with` block has ended, and the descriptor that it must inherit.

    The script is the last argument. If the block fails or this process dies, the shell exits without running it.
    """
    *shell, script = shell_command
    gate, opener = os.pipe()
    try:
        # The shell opens the pipe by its path, since dash cannot redirect from a descriptor above 9.
        yield [*shell, f"read _gate </dev/fd/{gate} || exit; {script}"], gate
        os.write(opener, b"\n")
    finally:
        os.close(gate)
        os.close(opener)
