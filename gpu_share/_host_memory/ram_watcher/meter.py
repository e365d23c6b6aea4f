"""How much memory a job holds, with shared pages counted once, for as little CPU time as possible.

What each process holds is free to read, and the sum is an upper bound. Only when that passes the limit is
an exact count needed, which costs milliseconds per GiB. Between exact counts, growth is added to the last.
"""

import os
import time
from collections.abc import Mapping

from . import proc

_PAGE = os.sysconf("SC_PAGE_SIZE")
_COUNTING_SHARE = 0.003  # of one core, for exact counts that only a possibility asks for


class _Account:
    """One process: what it holds now, and where it stood at the last exact count."""

    def __init__(self, process: proc.Process) -> None:
        self.process = process
        self.held = proc.held(process.pid)
        # A forked process starts with its parent's pages, and owns about what it has faulted in since.
        self.settle(min(self.held, process.faults * _PAGE) if process.forked else self.held)
        self._uncounted = True

    def update(self, process: proc.Process) -> None:
        if (process.footprint, process.faults) != (self.process.footprint, self.process.faults):
            self.held = proc.held(process.pid)
        self.process = process

    def settle(self, share: int) -> None:
        self._share, self._held_then, self._faults_then = share, self.held, self.process.faults
        self._uncounted = False

    @property
    def likely(self) -> int:
        return max(0, self._share + self.held - self._held_then)

    @property
    def possible_growth(self) -> int:
        """A write to a shared page copies it, which shows only as a fault. So does harmless churn."""
        if self._uncounted:
            return self.held
        faulted = (self.process.faults - self._faults_then) * _PAGE
        return max(self.held - self._held_then, min(faulted, self.held))


class Meter:
    """Measures one job against one limit."""

    def __init__(self, limit: int) -> None:
        self.headroom = 0
        self.counting_time = 0.0
        self._limit = limit
        self._accounts: dict[int, _Account] = {}
        self._counted = 0
        self._next_count = 0.0

    def excess_use(self, members: Mapping[int, proc.Process]) -> int | None:
        """The job's use if that is over the limit, else None. Never an estimate."""
        self._update(members)
        accounts = self._accounts.values()
        bound = sum(account.held for account in accounts)
        possible = min(bound, self._counted + sum(account.possible_growth for account in accounts))
        self.headroom = max(0, self._limit - possible)
        if possible <= self._limit:
            return None
        if len(accounts) == 1:
            return bound
        likely = sum(account.likely for account in accounts)
        if likely <= self._limit and time.monotonic() < self._next_count:
            return None
        # Processes are counted in turn, so an exit or a vfork in between can count pages twice.
        return self._counted if self._count() > self._limit and self._count() > self._limit else None

    def _update(self, members: Mapping[int, proc.Process]) -> None:
        accounts = {}
        for pid, process in members.items():
            known = self._accounts.get(pid)
            if known and known.process.started == process.started:
                known.update(process)
                accounts[pid] = known
            elif not _borrows_memory(process, members.get(process.parent)):
                accounts[pid] = _Account(process)
        self._accounts = accounts

    def _count(self) -> int:
        began = time.process_time()
        total = 0
        for pid, account in self._accounts.items():
            share = proc.share(pid)
            account.held = proc.held(pid)
            share = account.held if share is None else share  # a setuid program denies the exact figure
            account.settle(share)
            total += share
        # Pages shared with processes outside the job lower the total, but never below one member's own.
        self._counted = max(total, *(account.held for account in self._accounts.values()))
        cost = time.process_time() - began
        self.counting_time += cost
        self._next_count = time.monotonic() + cost / _COUNTING_SHARE
        return self._counted


def _borrows_memory(process: proc.Process, parent: proc.Process | None) -> bool:
    """Between vfork and exec a child runs in its parent's memory, and the kernel shows all of it for both."""
    return process.forked and parent is not None and process.footprint == parent.footprint
