"""Compiling the library. setup.py runs this file by its path, so it imports nothing of ours."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

LIBRARY = "libgpu_share_guard.so"
REASON = "not_built.txt"

_SOURCES = Path(__file__).parent / "src"
_COMPILE = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"]
_LINK = [
    "-Wl,-soname,libcuda.so.1",
    "-Wl,-Bsymbolic,-z,nodelete",
    # RPATH, unlike RUNPATH, is searched before LD_LIBRARY_PATH, where the real libcuda.so may be.
    "-Wl,--disable-new-dtags,-rpath,$ORIGIN",
    "-Wl,--no-as-needed",
]
# Links beside the guard (see _folder.py). The first is the real driver, whose symbols show through ours.
# The second is the guard itself: having needed it, the loader gives it to whoever asks for that name.
_NEEDED = ["libgpu_share_driver.so", "libcuda.so"]


class BuildError(Exception):
    """The library cannot be built here. The message is one line."""


def build(folder: Path) -> str | None:
    """Leave in `folder` either the library or the reason why there is none, which is also returned."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        compile_library(folder / LIBRARY)
    except BuildError as error:
        (folder / LIBRARY).unlink(missing_ok=True)
        (folder / REASON).write_text(f"{error}\n", encoding="utf-8")
        return str(error)
    (folder / REASON).unlink(missing_ok=True)
    return None


def compile_library(target: Path, flags: Sequence[str] = ()) -> None:
    """Compile src/ into `target`, which is replaced in one step since running programs may have it open."""
    if sys.platform != "linux":
        raise BuildError("it needs Linux")
    compiler = [*_compiler(), "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        stubs = [os.path.join(scratch, name) for name in _NEEDED]
        for name, stub in zip(_NEEDED, stubs, strict=True):
            _run([*compiler, "-nostdlib", f"-Wl,-soname,{name}", "-o", stub, "-x", "c", os.devnull])
        built = os.path.join(scratch, target.name)
        sources = sorted(map(str, _SOURCES.glob("*.c")))
        _run([*compiler, *_COMPILE, *flags, "-o", built, *sources, *_LINK, *stubs, "-ldl"])
        os.replace(built, target)


def _compiler() -> list[str]:
    if command := shlex.split(os.environ.get("CC", "")):
        return command
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C compiler was found")


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the C compiler {command[0]} cannot be run: {error.strerror}") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise BuildError(
            f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}"
        )
