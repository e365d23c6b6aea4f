"""How much memory a job holds, with shared pages counted once, for as little CPU time as possible.

What each process holds is free to read, and the sum is an upper bound. Only when that passes the limit is
an exact count needed, which costs milliseconds per GiB. Between exact counts, growth is added to the last.
"""

import os
import time
from collections.abc import Mapping

from . import proc

_PAGE = os.sysconf("SC_PAGE_SIZE")
_COUNTING_SHARE = 0.0015  # of one core, for each of the two doubts that ask for an exact count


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
        self._machine_then = 0
        self._next_count = {False: 0.0, True: 0.0}  # by whether the machine's use has grown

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
        if sum(account.likely for account in accounts) > self._limit:
            self._count()
        elif not self._count_if_affordable():
            return None
        if self._counted > self._limit:
            self._count()  # processes are counted in turn, so an exit in between can count pages twice
        return self._counted if self._counted > self._limit else None

    def _count_if_affordable(self) -> bool:
        """Copied pages, unlike churn, show in the machine's total, so that case has a budget of its own."""
        grown = proc.machine_held() - self._machine_then > self._limit - self._counted
        affordable = [
            doubt for doubt in sorted({False, grown}) if time.monotonic() >= self._next_count[doubt]
        ]
        if affordable:
            self._next_count[affordable[0]] = time.monotonic() + self._count() / _COUNTING_SHARE
        return bool(affordable)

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

    def _count(self) -> float:
        """Count exactly, and return the CPU time that took."""
        began = time.process_time()
        self._machine_then = proc.machine_held()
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
        return cost


def _borrows_memory(process: proc.Process, parent: proc.Process | None) -> bool:
    """Between vfork and exec a child runs in its parent's memory, and the kernel shows all of it for both."""
    return process.forked and parent is not None and process.footprint == parent.footprint
