"""One open control page."""

import contextlib
import marshal
import mmap
import os
import time
from collections.abc import Mapping

from gpu_share._os import files
from gpu_share._os.descriptors import SUPERVISOR_LOCK, out_of_the_way, share_lock
from gpu_share._page import folder as folders
from gpu_share._page import limits as text
from gpu_share._page import loader, members
from gpu_share._page.folder import GUARD, LIMITS, MEMBERS
from gpu_share._page.limits import Limits
from gpu_share._page.members import RefusalSizes, Totals


class Page:
    """Holding it open keeps it from being tidied away. Raises OSError or ValueError if it cannot be read.

    With what an earlier `Page` has `saved`, the folder is not read, and need not be there.
    """

    def __init__(self, folder: str, descriptor: int | None = None, saved: bytes = b"") -> None:
        self.folder = folder
        self.descriptor = self._open_members() if descriptor is None else descriptor
        self._mapping: mmap.mmap | None = None
        self._identity = os.fstat(self.descriptor)
        self._kept: dict[str, files.Entry] = {}
        try:
            self._generation, self._limits = self._recall(saved) if saved else (self.generation, self._read())
        except BaseException:
            self.close()
            raise

    @property
    def generation(self) -> int:
        """Changes whenever the limits do."""
        with contextlib.suppress(OSError):  # a program that makes itself a daemon closes our descriptor
            return members.counter(self.descriptor, members.GENERATION)
        return -1

    @property
    def limits(self) -> Limits:
        """The limits as they are now, or as they last were if the page has gone."""
        if (generation := self.generation) != self._generation:
            with contextlib.suppress(OSError, ValueError):
                self._generation, self._limits = generation, self._read()
        return self._limits

    @property
    def job_id(self) -> str:
        return folders.job_id(self.folder)

    @property
    def outermost(self) -> str:
        """The folder of the outermost page around this one, or its own."""
        return (self.folder, *self._limits.within)[-1]

    @property
    def has_guard(self) -> bool:
        return GUARD in self._kept or os.path.exists(self._path(GUARD))

    @property
    def refusals(self) -> int:
        """Above zero once a limit has refused one of the job's processes."""
        return members.counter(self.descriptor, members.REFUSALS)

    def members(self) -> list[members.Member]:
        return members.read(self.descriptor)

    def totals(self) -> Totals:
        return members.totals(self.descriptor)

    def ask_to_trim(self) -> None:
        """Have every member give back what it only caches."""
        self._advance(members.TRIMS)
        self._ring()

    def order_release(self, seconds: float) -> None:
        """For this long, have the members rest at their first pause and leave the card if they may."""
        now = time.time_ns()
        is_new = members.counter(self.descriptor, members.RELEASE_UNTIL) <= now
        with open(self._path(MEMBERS), "r+b") as file:
            if is_new:
                members.put_text(file.fileno(), members.OBJECTION, "")
            members.put_counter(file.fileno(), members.RELEASE_UNTIL, now + round(seconds * 1e9))
        if is_new or not seconds:
            self._ring()

    @property
    def objection(self) -> str:
        """Why the job cannot leave the card, if its supervisor has found a reason since `order_release`."""
        text = os.pread(self.descriptor, members.NOTE_SIZE, members.OBJECTION)
        return text.partition(b"\0")[0].decode(errors="replace")

    def change(self, limits: Limits) -> None:
        """Give the running job new limits, which each member's next allocation meets."""
        files.put(self._path(LIMITS), text.encode(limits), 0o644)
        self._advance(members.GENERATION)
        self._ring()

    def note_refusal(self, sizes: RefusalSizes) -> None:
        """For an allocator's own refusals, which the guard never sees."""
        with contextlib.suppress(OSError), open(self._path(MEMBERS), "r+b") as file:
            members.put_refusal(file.fileno(), sizes)

    def loader_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What puts this page's guard, and no other page's, before a program that starts with `environ`."""
        return loader.variables(self.folder, self.limits, environ) if self.has_guard else {}

    def pin(self) -> None:
        """Hold the page also after a program that makes itself a daemon has closed its descriptors."""
        if self._mapping is None and self._is_open():
            self._mapping = mmap.mmap(self.descriptor, 1, prot=mmap.PROT_READ)

    def keep(self) -> None:
        """Remember the folder's content, so that `restore` can bring it back."""
        self._kept = self._snapshot()

    def saved(self) -> bytes:
        """All that `restore` needs, for the program that this process is about to become."""
        limits, entries = text.encode(self.limits), dict(self._kept)
        with contextlib.suppress(OSError):
            entries.update(self._snapshot())
        kept = {name: each.target if isinstance(each, files.Link) else each for name, each in entries.items()}
        return marshal.dumps((self._generation, limits, kept))

    def restore(self) -> bool:
        """Bring back what has been removed, and say whether there was any. Raises OSError."""
        limits = self.limits
        with contextlib.suppress(OSError):
            if {LIMITS, *self._kept} <= set(os.listdir(self.folder)) and os.path.exists(self._path(MEMBERS)):
                return False
        # A removed file cannot get a name again, and the members must go on sharing this very one.
        same = files.Link(f"/proc/{os.getpid()}/fd/{self.descriptor}")
        file = same if self._is_open() else members.empty()
        if not os.path.exists(self._path(MEMBERS)):  # an earlier supervisor's link ends with it
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(MEMBERS))
        folders.fill(self.folder, {LIMITS: text.encode(limits), MEMBERS: file, **self._kept})
        return True

    def touch(self) -> None:
        """Cleaners of temporary folders go by age."""
        for name in (".", MEMBERS, LIMITS, SUPERVISOR_LOCK, *self._kept):
            with contextlib.suppress(OSError):
                os.utime(self._path(name), follow_symlinks=False)

    def close(self) -> None:
        """Let go, but leave the folder. Idempotent."""
        if self._is_open():
            os.close(self.descriptor)
            if self._mapping is not None:
                self._mapping.close()
        self.descriptor = -1

    def _is_open(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.descriptor), self._identity)
        except OSError:
            return False

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _open_members(self) -> int:
        descriptor = out_of_the_way(os.open(self._path(MEMBERS), os.O_RDONLY | os.O_NONBLOCK))
        share_lock(descriptor)
        return descriptor

    def _snapshot(self) -> dict[str, files.Entry]:
        return files.snapshot(self.folder, but=(MEMBERS, LIMITS, SUPERVISOR_LOCK))

    def _recall(self, saved: bytes) -> tuple[int, Limits]:
        generation, limits, kept = marshal.loads(saved)
        self._kept = {
            name: files.Link(each) if isinstance(each, str) else each for name, each in kept.items()
        }
        return generation, text.decode(limits)

    def _read(self) -> Limits:
        with open(self._path(LIMITS), "rb") as file:
            return text.decode(file.read())

    def _ring(self) -> None:
        from gpu_share._page.bell import Bell

        with contextlib.suppress(OSError), contextlib.closing(Bell(self.outermost)) as bell:
            bell.ring()

    def _advance(self, counter: int) -> None:
        with open(self._path(MEMBERS), "r+b") as file:
            members.advance(file.fileno(), counter)
