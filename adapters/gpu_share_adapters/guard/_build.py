"""Compiling the libraries. setup.py runs this file by its path, so it imports nothing of ours."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

LIBRARY = "libgpu_share_guard.so"
PRELOAD = "libgpu_share_preload.so"
VIEW = "libgpu_share_view.so"
REASON = "not_built.txt"

_SOURCES = Path(__file__).parent / "src"
_COMPILE = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"]
_LINK = [
    "-Wl,-Bsymbolic,-z,nodelete",
    # RPATH, unlike RUNPATH, is searched before LD_LIBRARY_PATH, where the real libcuda.so may be.
    "-Wl,--disable-new-dtags,-rpath,$ORIGIN",
    "-Wl,--no-as-needed",
]
# Links beside the guard (see _files.py). The first is the real driver, whose symbols show through ours.
# The second is the guard itself: having needed it, the loader gives it to whoever asks for that name.
_NEEDED = ["libgpu_share_behind.so", "libcuda.so"]
# Linked to empty stand-ins, the preloaded library asks for no symbol version, and so loads in any container.
_PRELOAD_NEEDED = ["libdl.so.2", "libc.so.6"]
_PRELOAD = ["-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic,--no-as-needed"]


class BuildError(Exception):
    """The library cannot be built here. The message is one line."""


def build(folder: Path) -> str | None:
    """Leave in `folder` either the libraries or the reason why there are none, which is also returned."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        compile_guard(folder / LIBRARY)
        compile_preload(folder / PRELOAD)
        compile_view(folder / VIEW)
    except BuildError as error:
        (folder / LIBRARY).unlink(missing_ok=True)
        (folder / REASON).write_text(f"{error}\n", encoding="utf-8")
        return str(error)
    (folder / REASON).unlink(missing_ok=True)
    return None


def compile_guard(target: Path, flags: Sequence[str] = ()) -> None:
    """Compile the library that stands in front of the driver."""
    sources = [path for part in ("hooks", "core", "platform") for path in (_SOURCES / part).glob("*.c")]
    _compile(target, sources, [*flags, "-Wl,-soname,libcuda.so.1", *_LINK], _NEEDED, "-ldl")


def compile_preload(target: Path, flags: Sequence[str] = ()) -> None:
    """Compile the library that is preloaded into every program of a job."""
    sources = [*(_SOURCES / "preload").glob("*.c"), _SOURCES / "platform" / "program.c"]
    _compile(target, sources, [*flags, *_PRELOAD], _PRELOAD_NEEDED, "-lgcc")


def compile_view(target: Path, flags: Sequence[str] = ()) -> None:
    """Compile the library that stands in front of NVML."""
    link = [*flags, "-Wl,-soname,libnvidia-ml.so.1", *_LINK]
    _compile(target, [_SOURCES / "view" / "nvml.c"], link, ["libgpu_share_nvml_behind.so"], "-ldl")


def _compile(target: Path, sources: list[Path], flags: list[str], needed: list[str], library: str) -> None:
    """`target` is replaced in one step, since running programs may have it open."""
    if sys.platform != "linux":
        raise BuildError("it needs Linux")
    compiler = [*_compiler(), "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        stubs = [os.path.join(scratch, name) for name in needed]
        for name, stub in zip(needed, stubs, strict=True):
            _run([*compiler, "-nostdlib", f"-Wl,-soname,{name}", "-o", stub, "-x", "c", os.devnull])
        built = os.path.join(scratch, target.name)
        inputs = [*sorted(map(str, sources)), *stubs, library]
        _run([*compiler, *_COMPILE, f"-I{_SOURCES}", *flags, "-o", built, *inputs])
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
