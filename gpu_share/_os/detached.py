"""Helpers: small Python processes beside a job, which are nobody's children and outlive whoever starts them."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from gpu_share import _env

HELPERS = (b"gpu-share-watch", b"gpu-share-job", b"gpu-share-stop", b"gpu-share-room")
RAM_WATCHER, SUPERVISOR, ORPHAN_KILLER, STEWARD = HELPERS

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The current folder is taken off the path, since it may hold a `random.py`.
_IMPORT = "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv.pop(1).split(':')]; "
# Schedulers and terminals send these to every process of a job, and the program may survive them.
_IGNORED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
_AS_HELPER = "--gpu-share-helper"

_serves_frozen = False


def python(module: str, *, detach_as: bytes = b"") -> list[str]:
    """A command that calls `main` of one of our modules with its further words; empty if there is none.

    -S skips site-packages, and with it our own start-up hook, which would apply other settings.
    """
    if _serves_frozen:
        return [sys.executable, _AS_HELPER, f"{detach_as.decode()}:{module}"]
    if not sys.executable or getattr(sys, "frozen", False):
        return []
    first = f"from {__name__} import detach; detach({detach_as!r}); " if detach_as else ""
    path = ":".join([_HOME, *filter(os.path.isabs, map(str, sys.path))])
    code = f"{_IMPORT}{first}from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-S", "-B", "-c", code, path]


def start(
    name: bytes,
    module: str,
    *arguments: str,
    stdin: int | None = None,
    stdout: int | None = None,
    stderr: int | None = None,
    descriptors: Sequence[int] = (),
    environ: Mapping[str, str] = os.environ,
) -> None:
    """Start `module` as a helper, which holds no file but those given. Raises OSError where that is impossible."""
    import subprocess

    if not (command := python(module, detach_as=name)):
        raise OSError("this program has no Python interpreter to run a helper with")
    status = subprocess.call(
        [*command, *arguments],
        cwd="/",
        env={key: value for key, value in environ.items() if _is_for_helpers(key)} | {_env.JOB: ""},
        stdin=subprocess.DEVNULL if stdin is None else stdin,
        stdout=subprocess.DEVNULL if stdout is None else stdout,
        stderr=subprocess.DEVNULL if stderr is None else stderr,
        pass_fds=descriptors,
        start_new_session=True,
    )
    if status:
        raise OSError(f"a helper did not start under {sys.executable}")


def serve_frozen() -> None:
    """Call first in a frozen program, which then serves as its own helpers. In one of those, this never returns."""
    global _serves_frozen
    _serves_frozen = True
    # Arguments alone must not be enough: they may come from someone who is allowed only this program, as under sudo.
    if sys.argv[1:2] == [_AS_HELPER] and _env.JOB in os.environ:
        name, _, module = sys.argv[2].partition(":")
        # While the starter still waits: a program in one file removes its libraries when it ends.
        main = importlib.import_module(module).main
        if name:
            detach(name.encode())
        sys.exit(main(*sys.argv[3:]))


def _is_for_helpers(name: str) -> bool:
    """A helper that carried a job's variables or its preloaded library would count as a member."""
    return name == _env.AMD_ROOT or not (_env.is_ours(name) or name == "LD_PRELOAD")


def detach(name: bytes) -> None:
    """In the helper: leave the starter's children. Ray kills those, and a program may wait for all of them."""
    for each in _IGNORED:
        signal.signal(signal.Signals[f"SIG{each}"], signal.SIG_IGN)
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as file:
        file.write(name)
    if os.fork():
        os._exit(0)


def release(descriptor: int) -> None:
    """Let go of a standard stream: whoever reads it to its end must not wait for a helper."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)
