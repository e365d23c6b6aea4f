"""The per-user folder of links that makes the loader take the guard for the driver.

    gpu-share-guard-UID/KEY/libcuda.so.1, libcuda.so    the guard
    gpu-share-guard-UID/KEY/libgpu_share_driver.so      the real driver, under the name the guard needs
    gpu-share-guard-UID/job-ID.CARD                     what a job's processes hold on one card

KEY stands for the two targets, so installations and drivers that differ never share links.
"""

import contextlib
import os
import stat
import sys
import zlib
from collections.abc import Collection, Mapping

from . import _driver
from ._types import Unavailable

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libgpu_share_guard.so")
REASON = os.path.join(os.path.dirname(LIBRARY), "not_built.txt")  # setup.py writes one or the other

_DRIVER_LINK = "libgpu_share_driver.so"
_ROOT_NAME = "gpu-share-guard-"
_SEPARATORS = ":;$"  # these have a meaning in LD_LIBRARY_PATH


def prepare(environ: Mapping[str, str]) -> str:
    """Make the links for the driver that a process with `environ` would load, and return their folder."""
    driver = _find_driver(environ)
    key = zlib.crc32(os.fsencode(LIBRARY)), zlib.crc32(os.fsencode(driver))
    folder = os.path.join(_root(environ), "{:08x}{:08x}".format(*key))
    try:
        _make_own_folder(folder)
        for name, target in ((_DRIVER_LINK, driver), ("libcuda.so", LIBRARY), (_driver.NAME, LIBRARY)):
            _link(os.path.join(folder, name), target)
    except OSError as error:
        raise Unavailable(f"the guard cannot make its links ({error}); remove {folder}") from error
    return folder


def is_ours(folder: str) -> bool:
    """Whether `prepare` made this folder, here or in an ancestor process."""
    return os.path.basename(os.path.dirname(folder)).startswith(_ROOT_NAME)


def new_job(environ: Mapping[str, str], own: Collection[str]) -> str:
    """The beginning of the paths of a new job's files. Removes the files that finished jobs left."""
    _find_driver(environ)
    root = _root(environ)
    for name in os.listdir(root):
        path = os.path.join(root, name)
        # Closing a file drops this process's record locks on it, so we never open our own jobs' files.
        if name.startswith("job-") and path.rpartition(".")[0] not in own:
            _remove_if_unused(path)
    return os.path.join(root, f"job-{os.urandom(8).hex()}")


def _find_driver(environ: Mapping[str, str]) -> str:
    if sys.platform != "linux":
        raise Unavailable("the guard needs Linux and an NVIDIA driver", no_driver=sys.platform == "darwin")
    built = os.path.exists(LIBRARY)
    search = environ.get("LD_LIBRARY_PATH", "").replace(";", ":").split(":")
    folders = [folder for folder in search if folder and not is_ours(folder)]
    driver = _driver.find(folders, like=LIBRARY if built else "/proc/self/exe")
    if driver is None:
        raise Unavailable(f"no NVIDIA driver ({_driver.NAME}) was found", no_driver=True)
    if not built:
        raise Unavailable(
            f"the guard was not built when gpu-share was installed ({_why_not_built()}); "
            "install a C compiler, then reinstall gpu-share with pip's --no-cache-dir"
        )
    return driver


def _why_not_built() -> str:
    try:
        with open(REASON, encoding="utf-8") as file:
            return file.read().strip()
    except OSError:
        return f"{LIBRARY} is missing"


def _root(environ: Mapping[str, str]) -> str:
    faults = []
    for parent in (environ.get("TMPDIR", ""), "/tmp", "/dev/shm", environ.get("HOME", "")):
        if os.path.isabs(parent) and not any(sign in parent for sign in _SEPARATORS):
            root = os.path.join(parent, f"{_ROOT_NAME}{os.geteuid()}")
            try:
                _make_own_folder(root)
            except OSError as error:
                faults.append(str(error))
            else:
                return root
    raise Unavailable(f"the guard has no folder to write to ({'; '.join(faults)}); set TMPDIR to one")


def _make_own_folder(path: str) -> None:
    """Code is loaded through this folder, so nobody else may be able to write to it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o755)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(f"{path} is not a folder that only this user can write to")
    os.chmod(path, 0o755)  # whatever the umask: a child that changes its user must still find the guard


def _link(path: str, target: str) -> None:
    try:
        os.symlink(target, path)
    except FileExistsError:
        if os.readlink(path) != target:
            raise
        os.utime(path, follow_symlinks=False)  # cleaners of /tmp go by age


def _remove_if_unused(path: str) -> None:
    """Members hold a shared lock on the file, and one who joins later makes it anew (src/job.c)."""
    import fcntl  # not on every platform that imports this module

    with contextlib.suppress(OSError), open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(file.fileno()).st_nlink:
            os.unlink(path)
