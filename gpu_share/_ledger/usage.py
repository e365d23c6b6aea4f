"""Whose memory is on a card: matches the driver's list of processes with the ledger's jobs."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_share import _devices
from gpu_share._devices import Card
from gpu_share._devices.card import bookkeeping
from gpu_share._ledger.folder import Entry
from gpu_share._ledger.members import Census, Listing
from gpu_share._ledger.placement import Holding, account
from gpu_share._ledger.space import Space
from gpu_share._os import proc

_REPORT_LIFE_NS = 3_000_000_000
_MOST_READINGS = 3


@dataclass(frozen=True)
class Survey:
    """A card's state, with the use of each job on it by name; None where that is unknown."""

    space: Space
    used: dict[str, int | None]


def survey(card: Card, entries: Sequence[Entry]) -> Survey:
    """Measure a card."""
    holders = [entry for entry in entries if entry.record.held and card.uuid in entry.record.sizes]
    processes, in_use = _read(card)
    seen = measure(holders, processes, in_use)
    used = {entry.name: seen.get(entry.name, _reported(entry, card)) for entry in holders}
    # A nested job is part of its parent's reservation.
    outermost = [entry for entry in holders if entry.record.parent not in used]
    # A job without a cap has reserved nothing, so its memory counts as outside the ledger.
    holdings = [Holding(size, used[e.name]) for e in outermost if (size := e.record.sizes[card.uuid])]
    newest = max((entry.record for entry in outermost), key=lambda job: job.since, default=None)
    space = account(card.total or 0, in_use, holdings, newest.outside.get(card.uuid, 0) if newest else 0)
    return Survey(replace(space, jobs=len(outermost), group=card.vendor), used)


def _read(card: Card) -> tuple[Mapping[int, int] | None, int]:
    """The bytes that each process uses, and the bytes in use on the whole card.

    These come from two driver calls. If a job takes or frees memory between them, the difference looks like a program
    outside the ledger. So the card is read again if any process's use has changed meanwhile.
    """
    processes = _devices.process_memory(card)
    for _ in range(_MOST_READINGS):
        memory = _devices.memory(card)
        before, processes = processes, _devices.process_memory(card)
        if processes == before:
            break
    return processes, _less_bookkeeping(memory.used, processes or {}) if memory else 0


def measure(holders: Sequence[Entry], processes: Mapping[int, int] | None, in_use: int) -> dict[str, int]:
    """The use of those jobs whose processes we can tell from here."""
    if processes is None or not holders:
        return {}
    here, census = proc.namespace(), Census()
    local = [entry for entry in holders if here and entry.record.namespace == here]
    lines = {pid: census.line(pid) for pid in processes}
    by_name = {entry.name: entry for entry in holders}
    by_pid: defaultdict[int | None, list[str]] = defaultdict(list)
    for entry in local:
        by_pid[entry.record.pid].append(entry.name)
    used: Counter[str] = Counter()
    for pid, line in lines.items():
        owners = _owners(line, by_name, by_pid, census)
        owners -= {outer for name in owners for outer in by_name[name].record.beside}
        used.update(dict.fromkeys(owners, processes[pid]))
    if not in_use or _lists_our_processes([bool(line) for line in lines.values()], here):
        for entry in local:
            if entry.record.pid or os.geteuid() in (0, entry.record.uid):
                used.setdefault(entry.name, 0)
    return dict(used)


def own_use(name: str, root: int | None, listing: Listing, in_use: int) -> int | None:
    """`measure` for a launcher's own job, at a cost that does not grow with the other jobs."""
    use = listing.use_of(name, root)
    return (
        0 if use is None and (not in_use or _lists_our_processes(listing.visible, proc.namespace())) else use
    )


def _lists_our_processes(visible: Collection[bool], namespace: int) -> bool:
    """Whether a job that is not listed really uses nothing, on a card that is in use.

    Some drivers list no processes at all, as under WSL. In a container, drivers may list the host's PIDs.
    """
    return any(visible) and (namespace == proc.HOST_NAMESPACE or all(visible))


def _owners(
    line: Sequence[int], names: Container[str], by_pid: Mapping[int | None, list[str]], census: Census
) -> set[str]:
    """The jobs that a process is inside, given it and its ancestors. Ancestry also shows for other users."""
    if not line:
        return set()
    owners = {name for pid in line for name in by_pid.get(pid, ())}
    owners.update(name for name in census.carried(line[0]) if name in names)
    if not owners:
        owners = {name for pid in line[1:] for name in census.carried(pid) if name in names}
    return owners or {name for name in census.files(line[0]) if name in names}


def _reported(entry: Entry, card: Card) -> int | None:
    fresh = time.time_ns() - entry.touched_ns < _REPORT_LIFE_NS
    return entry.record.used.get(card.uuid) if fresh else None


def _less_bookkeeping(used: int, processes: Mapping[int, int]) -> int:
    """The use without the driver's own few MiB, or caps that add up to one card would never all fit."""
    listed = sum(processes.values())
    return listed if 0 <= used - listed <= bookkeeping(len(processes)) else used
