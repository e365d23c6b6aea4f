"""Where a job's folder is: `.gpu-share-UID/ID.SECRET` in /dev/shm, or else in the next place that can take one.

TMPDIR comes late, because jobs empty it and other users may not enter it. The dot hides the folder from `rm *`.
Whoever knows the whole name can change the job's counts, so only the job's own processes learn it: others cannot
list the folder above, and it is never part of a command line. The job's ID alone is public.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Mapping

from gpu_share._os import proc
from gpu_share._os.descriptors import has_range_locks, try_lock
from gpu_share._os.files import Entry, Link, put
from gpu_share._page.members import SLOTS

LIMITS, MEMBERS = "limits", "members"
GUARD, PRELOAD = "libcuda.so.1", "libgpu_share_preload.so"
DRIVER = "libgpu_share_behind.so"
ROOT_MARK = "/.gpu-share-"

_PLACES = ("/dev/shm", "/tmp", "/var/tmp")
_SEPARATORS = ":;$ \t\n"  # these have a meaning in LD_LIBRARY_PATH or LD_PRELOAD
_YOUNG_SECONDS = 60

_swept: set[str] = set()


def new_job_id() -> str:
    return os.urandom(8).hex()


def job_id(folder: str) -> str:
    """The ID by which `status`, `history`, `set`, `cancel` and the ledger know the job in this folder."""
    return os.path.basename(folder).partition(".")[0]


def make(
    name: str,
    inside: str,
    entries: Mapping[str, Entry],
    libraries: Mapping[str, str],
    environ: Mapping[str, str],
) -> str:
    """A new folder with `entries` and `libraries` in it. Raises OSError, with every place's fault.

    It goes `inside` a job's folder if one is given, unless this process has changed its user.
    """
    faults = []
    for place, can_copy in _places(libraries, environ):
        root = f"{place}{ROOT_MARK}{os.geteuid()}"
        root = inside if os.path.dirname(inside) == root and os.path.isdir(inside) else root
        folder = os.path.join(root, f"{name}.{os.urandom(8).hex()}")
        try:
            _sweep(root)
            # A copy is still there for another user, in a container, and after an upgrade.
            code = {name: _content(path) if can_copy else Link(path) for name, path in libraries.items()}
            fill(folder, {**entries, **code})
        except OSError as error:
            faults.append(f"{place}: {error.strerror or error}")
            remove(folder)
        else:
            return folder
    raise OSError("; ".join(faults))


def fill(folder: str, entries: Mapping[str, Entry]) -> None:
    """Make the folder, and those of the entries that it lacks."""
    _make_own(os.path.dirname(folder))
    _make_own(folder)
    for name, entry in entries.items():
        if not os.path.lexists(path := os.path.join(folder, name)):
            put(path, entry, 0o666 if name == MEMBERS else 0o644)


def remove(folder: str) -> None:
    for parent, _, names in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            for name in names:
                os.unlink(os.path.join(parent, name))
            os.rmdir(parent)


@contextlib.contextmanager
def _locking(folder: str, *, slots: bool) -> Iterator[bool]:
    """Yields whether the page is held. If it is not, nobody can come to hold it before the block has ended."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(open(os.path.join(folder, MEMBERS), "rb")).fileno()
            held = not try_lock(descriptor) or (slots and has_range_locks(descriptor, 0, SLOTS))
        except OSError:
            held = False
        yield held


def is_held(folder: str, *, slots: bool = True) -> bool:
    """Whether some process holds the page or, with `slots`, has a slot in it."""
    with _locking(folder, slots=slots) as held:
        return held


def remove_if_free(folder: str, *, slots: bool = True) -> None:
    with _locking(folder, slots=slots) as held:
        if not held:
            remove(folder)


def remove_unused(folders: list[str], *, leaving: bool = False) -> None:
    """A process holds no page while it execs, or if it is linked statically, but its variables still name it.

    A process that is `leaving` still has its own slots.
    """
    if free := {folder for folder in folders if not is_held(folder, slots=not leaving)}:
        from gpu_share import _membership

        others = proc.pids() - {os.getpid()}
        for folder in free.difference(name for pid in others for name in _membership.pages_named_by(pid)):
            remove_if_free(folder, slots=not leaving)


def all_jobs(environ: Mapping[str, str]) -> Iterator[str]:
    """The folders of this user's jobs; for root, of every user's."""
    import glob

    whose = str(os.geteuid() or "[0-9]*")
    for place in {os.path.normpath(place) for place in _possible_places(environ) if os.path.isabs(place)}:
        for root in glob.glob(glob.escape(place + ROOT_MARK) + whose):
            with contextlib.suppress(OSError):
                status = os.lstat(root)
                if stat.S_ISDIR(status.st_mode) and root.endswith(f"-{status.st_uid}"):
                    yield from (os.path.join(root, name) for name in os.listdir(root))


def _possible_places(environ: Mapping[str, str]) -> tuple[str, ...]:
    return (*_PLACES, environ.get("TMPDIR", ""), environ.get("HOME", ""))


def _places(libraries: Mapping[str, str], environ: Mapping[str, str]) -> Iterator[tuple[str, bool]]:
    """Each place, and whether code can be run from it. Last come those where not everyone could load it."""
    later = []
    for place in _possible_places(environ):
        if os.path.isabs(place) and os.path.isdir(place) and not any(sign in place for sign in _SEPARATORS):
            can_copy = not os.statvfs(place).f_flag & os.ST_NOEXEC
            if can_copy or all(map(_is_public, libraries.values())):
                yield place, can_copy
            else:
                later.append((place, False))
    yield from later


def _is_public(path: str) -> bool:
    mode, parent = os.stat(path).st_mode, os.path.dirname(path)
    is_open = bool(mode & (stat.S_IXOTH if stat.S_ISDIR(mode) else stat.S_IROTH))
    return is_open and (parent == path or _is_public(parent))


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _make_own(path: str) -> None:
    """Code is loaded through this folder, so nobody else may be able to write to it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(f"{path} is not a folder that only this user can write to")
    # Whatever the umask: a child that changes its user must still find the guard.
    os.chmod(path, 0o711 if f"/{os.path.basename(path)}".startswith(ROOT_MARK) else 0o755)


def _sweep(root: str) -> None:
    """Remove what killed jobs left, once in a process. A young page may not have its first holder yet."""
    if root not in _swept:
        _swept.add(root)
        _make_own(root)
        with contextlib.suppress(OSError), os.scandir(root) as found:
            remove_unused([entry.path for entry in found if _is_old_page(entry)])


def _is_old_page(entry: os.DirEntry[str]) -> bool:
    try:
        is_page = entry.is_dir(follow_symlinks=False) and "." in entry.name[16:17]
        return is_page and entry.stat().st_mtime < time.time() - _YOUNG_SECONDS
    except FileNotFoundError:  # its job has just ended
        return False
