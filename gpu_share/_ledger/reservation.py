"""A granted reservation, and how processes come to share it."""

import contextlib
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_share import _devices
from gpu_share._devices import Card
from gpu_share._ledger import members, record, usage
from gpu_share._ledger.folder import NAME, Entry, Folder
from gpu_share._ledger.record import LedgerError, Record
from gpu_share._log import log
from gpu_share._os.descriptors import write
from gpu_share._sizes import mib

# For this long, process IDs cannot have gone all the way round.
_YOUNG_SECONDS = 2
# Kernels that load late may take a capped job a little past its cap.
_OUTGROWN = 1.05

_joined: dict[str, int] = {}


def lineage(environ: Mapping[str, str]) -> list[str]:
    """The reservations that a process with this environment was started in, outermost first."""
    names = environ.get(members.RESERVATIONS, "").split(",") if environ.get(members.LEDGER) else []
    return [name for name in names if NAME.fullmatch(name)]


def rejoin(environ: Mapping[str, str] = os.environ) -> bool:
    """Hold the reservations that this process was started in, and say whether there is one.

    `subprocess` and `multiprocessing` close inherited descriptors, so a child opens its own. Idempotent.
    """
    names = lineage(environ)
    for name in names:
        if name not in _joined and (descriptor := Folder(environ[members.LEDGER]).join(name)) is not None:
            os.set_inheritable(descriptor, True)
            _joined[name] = descriptor
    return any(name in _joined for name in names)


class Reservation:
    """Memory promised on some cards, until this object is released and every process of the job has ended.

    Start the job with `variables` in its environment and `pass_fds=descriptors`.
    """

    def __init__(
        self, folder: Folder, name: str, descriptor: int, job: Record, cards: list[Card], outer: list[str]
    ) -> None:
        #: The cards, in the order in which the job will number them.
        self.cards = tuple(cards)
        #: Bytes by card UUID.
        self.sizes: Mapping[str, int] = job.sizes
        #: The visibility variables, limits renumbered to suit, and how processes find this reservation.
        self.variables = {
            **_devices.variables(cards),
            members.LEDGER: folder.path,
            members.RESERVATIONS: ",".join([*outer, name]),
        }
        self.descriptors: tuple[int, ...] = (descriptor,)
        self._folder, self._name, self._record = folder, name, job
        self._granted, self._older_pid = time.monotonic(), members.newest_pid()
        self._outgrown = False

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def adopt(self) -> None:
        """Make this process the job: it sees only these cards, and holds them until it and its heirs end."""
        (descriptor,), self.descriptors = self.descriptors, ()
        os.set_inheritable(descriptor, True)
        _joined[self._name] = descriptor
        os.environ.update(self.variables)

    def started(self, pid: int) -> None:
        """Name the job's first process, so that `status` shows it and other users can tell its memory."""
        self._update(patience=0.1, pid=pid)

    def publish(self) -> None:
        """Record the job's use for readers in other containers. Call it each second, or not at all."""
        entry, used = Entry(self._name, self._record, 0), {}
        for card in self.cards:
            processes, memory = _devices.process_memory(card), _devices.memory(card)
            found = usage.measure([entry], processes, memory.used if memory else 1)
            if found:
                used[card.uuid] = found[self._name]
            elif self._is_idle():
                used[card.uuid] = 0
        self._say_if_outgrown(used)
        if used == self._record.used or self._update(patience=0.05, used=used):
            with contextlib.suppress(OSError):
                os.utime(self.descriptors[0])

    def _say_if_outgrown(self, used: Mapping[str, int]) -> None:
        """MEMORY_LIMIT is reserved once but holds for each process, and an override may be higher."""
        for uuid, use in used.items():
            if not self._outgrown and 0 < self.sizes[uuid] * _OUTGROWN < use:
                self._outgrown = True
                log.warning(
                    "the job uses %s but has reserved %s, so other jobs may run short; --memory bounds and "
                    "reserves all of its processes together",
                    mib(use),
                    mib(self.sizes[uuid]),
                )

    def _is_idle(self) -> bool:
        pids = list(members.carriers(self._name))
        return bool(pids) and not any(map(members.has_gpu_driver, pids))

    def _update(self, patience: float, **changes: Any) -> bool:
        """These details only refine the accounts, so a job never fails or waits long for them."""
        changed = replace(self._record, **changes)
        try:
            with self._folder.locked(patience):
                write(self.descriptors[0], record.encode(changed))
        except LedgerError:
            return False
        self._record = changed
        return True

    def release(self) -> None:
        """Let go. The memory is free at once, unless processes of the job still live. Idempotent."""
        if not self.descriptors:
            return
        (descriptor,), self.descriptors = self.descriptors, ()
        survivor = self._has_survivor()
        if survivor:
            self._start_keeper(descriptor)
        os.close(descriptor)
        if not survivor:
            self._folder.remove_if_free(self._name)

    def _has_survivor(self) -> bool:
        """A short job's processes are among the newest, which spares a batch a walk over all of /proc."""
        newest = members.newest_pid()
        young = time.monotonic() - self._granted < _YOUNG_SECONDS and 0 <= newest - self._older_pid < 500
        pids = range(self._older_pid + 1, newest + 1) if young and newest else None
        return any(members.carriers(self._name, pids))

    def _start_keeper(self, descriptor: int) -> None:
        """Survivors may have closed their descriptors, and other users and containers cannot see them."""
        import subprocess

        with contextlib.suppress(OSError):
            subprocess.run(
                [sys.executable, "-I", "-S", members.__file__, self._name],
                stdin=descriptor,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={key: value for key, value in os.environ.items() if key != members.RESERVATIONS},
                start_new_session=True,
                check=False,
            )
