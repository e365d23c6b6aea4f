"""Asking for room, and waiting for it in turn."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu_share import _devices, _env
from gpu_share._devices import Card
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._ledger import placement, record, usage
from gpu_share._ledger.folder import STUCK_SECONDS, Entry, Folder
from gpu_share._ledger.placement import Space
from gpu_share._ledger.record import Record
from gpu_share._ledger.reservation import Reservation, lineage
from gpu_share._log import log
from gpu_share._os import proc
from gpu_share._os.descriptors import write
from gpu_share._sizes import mib

_LONGEST_COMMAND = 300
# The memory of a job that has just ended lingers, and looks for a moment as if it were outside the ledger.
_STALL_SECONDS = 1.0


class NoRoomError(GpuShareError):
    """The time to wait for room ran out."""


@dataclass(frozen=True)
class Request:
    """What a job needs: on `gpus` of these cards, the bytes given for each. 0 takes a card but no room."""

    sizes: Mapping[Card, int]
    gpus: int = 1
    policy: str = "spread"
    #: Shown by `status`, to every user.
    command: str = ""
    #: The cap of each of its processes, on the cards where that is less than the job has.
    process_caps: Mapping[Card, int] = field(default_factory=dict)
    #: Higher is served first.
    priority: int = 0
    label: str = ""

    def __str__(self) -> str:
        sizes = sorted(set(self.sizes.values())) or [0]
        amount = mib(sizes[0]) + (f" to {mib(sizes[-1])}" if sizes[1:] else "")
        return amount + (f" on each of {self.gpus} GPUs" if self.gpus > 1 else "")


class Ledger:
    """The ledger in `state_dir`, as seen from a process with `environ`. Threads may share one.

    Inside a reservation, requests draw on that reservation and wait only for each other.
    """

    def __init__(
        self, state_dir: "str | os.PathLike[str] | None" = None, environ: Mapping[str, str] = os.environ
    ) -> None:
        self.outer = lineage(environ)
        self.folder = Folder(state_dir or (environ[_env.LEDGER] if self.outer else None))

    def enqueue(self, request: Request, *, pid: int | None = None) -> "Ticket":
        """A place in the queue, taken at the first `poll`. `pid` is the job's root process, if it runs."""
        return Ticket(self, request, pid)

    def reserve(
        self, request: Request, *, timeout: float | None = None, pid: int | None = None
    ) -> Reservation:
        """Wait for room, saying so once. Raises NoRoomError after `timeout` seconds; 0 does not wait."""
        with self.enqueue(request, pid=pid) as ticket:
            return ticket.wait(timeout)

    def enclosing(self) -> Mapping[str, int]:
        """Bytes by card in the innermost reservation around us that holds any; empty outside one."""
        parent = _parent(self.entries(), self.outer) if self.outer else None
        return parent.record.sizes if parent else {}

    def entries(self) -> list[Entry]:
        """The jobs that hold or wait, oldest first. Makes no folder."""
        if not os.path.lexists(self.folder.path):
            return []
        with self.folder.locked(STUCK_SECONDS) as directory:
            return self.folder.entries(directory)


class Ticket:
    """One request's place in the queue, for one thread. Leaving its `with` block gives the place up."""

    def __init__(self, ledger: Ledger, request: Request, pid: int | None) -> None:
        self._folder, self._outer, self._request = ledger.folder, ledger.outer, request
        self._cards = {card.uuid: card for card in request.sizes}
        self._record = _first_record(request, pid)
        self._name, self._descriptor = "", -1
        self._crowded_since: dict[str, float] = {}
        # What would have to change for a new look at the whole ledger to be worth its cost.
        self._watched: list[Entry] = []
        self._used: dict[Card, int] = {}
        self._next_look = 0.0
        #: Seconds between polls that keep admission prompt.
        self.pause = 0.01
        #: Why the request waits.
        self.reason = ""

    def __enter__(self) -> "Ticket":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Leave the queue. Does nothing once the reservation is granted."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
            self._folder.remove_if_free(self._name)

    def wait(self, timeout: float | None = None) -> Reservation:
        """Poll until there is room, or raise NoRoomError after `timeout` seconds."""
        start, said = time.monotonic(), False
        while not (reservation := self.poll(None if timeout is None else STUCK_SECONDS)):
            if timeout is not None and time.monotonic() - start >= timeout:
                waited = f" after {timeout:g} s" if timeout else ""
                raise NoRoomError(f"no room for {self._request}{waited}: {self.reason}; see gpu-share status")
            if not said:
                log.info("waiting for %s: %s", self._request, self.reason)
                said = True
            time.sleep(self.pause)
        return reservation

    def poll(self, patience: float | None = None) -> Reservation | None:
        """The reservation if it is this request's turn and there is room. Cheap while nothing changes."""
        if time.monotonic() < self._next_look and not self._has_news():
            return None
        with self._folder.locked(patience) as directory:
            return self._look(directory)

    def _has_news(self) -> bool:
        freed = any(_in_use(card) < used for card, used in self._used.items())
        return freed or not all(map(self._folder.unchanged, self._watched))

    def _look(self, directory: int) -> Reservation | None:
        entries = self._folder.entries(directory)
        if not any(entry.name == self._name for entry in entries):
            self.cancel()  # on any look but the first, somebody has removed our file
            ticket = max((entry.record.ticket for entry in entries), default=0) + 1
            self._record = replace(self._record, ticket=ticket)
        parent = _parent(entries, self._outer)
        job = replace(self._record, parent=parent.name if parent else None)
        rivals = [entry for entry in entries if _compete(entry.record, job)]
        ahead = [e for e in rivals if not e.record.held and e.record.ticket < job.ticket]
        self._used = {card: _in_use(card) for card in self._cards.values()}
        spaces = self._within(parent.record, rivals) if parent else self._measure(entries)
        left = placement.left_by([e.record for e in ahead], spaces) if any(job.sizes.values()) else spaces
        turn = self._folder.last_turn(directory) if job.policy == "round-robin" else None
        if chosen := placement.choose(job, left, turn):
            return self._grant(directory, job, {uuid: spaces[uuid] for uuid in chosen})
        self._store(directory, replace(job, stalled=self._stalled(spaces)))
        self._watch(ahead, [entry for entry in rivals if entry.record.held], at_front=bool(left))
        self.reason = _reason(spaces, len(ahead), nested=parent is not None)
        return None

    def _measure(self, entries: Sequence[Entry]) -> dict[str, Space]:
        if sum(size <= (card.total or 0) for card, size in self._request.sizes.items()) < self._record.gpus:
            raise SettingsError(
                f"{self._request} can never fit on the GPUs that this job may use; ask for less"
            )
        return {uuid: usage.survey(card, entries).space for uuid, card in self._cards.items()}

    def _within(self, parent: Record, rivals: Sequence[Entry]) -> dict[str, Space]:
        """The parent's reservation, shared with its other children."""
        spaces = {}
        for uuid in self._cards.keys() & parent.sizes.keys():
            held = [e.record.sizes[uuid] for e in rivals if e.record.held and uuid in e.record.sizes]
            spaces[uuid] = Space(parent.sizes[uuid], sum(held), jobs=len(held))
        if sum(self._record.sizes[uuid] <= space.total for uuid, space in spaces.items()) < self._record.gpus:
            holds = (
                Request({self._cards[u]: s.total for u, s in spaces.items()}, len(spaces)) if spaces else None
            )
            raise SettingsError(
                f"{self._request} can never fit in the reservation that this job runs inside, which holds "
                f"{holds or 'other GPUs'}; ask for less here, or for more in the outer job"
            )
        return spaces

    def _stalled(self, spaces: Mapping[str, Space]) -> list[str]:
        now = time.monotonic()
        crowded = [u for u, space in spaces.items() if self._record.sizes[u] > space.total - space.outside]
        self._crowded_since = {uuid: self._crowded_since.get(uuid, now) for uuid in crowded}
        return [uuid for uuid in crowded if now - self._crowded_since[uuid] >= _STALL_SECONDS]

    def _watch(self, ahead: list[Entry], holders: list[Entry], *, at_front: bool) -> None:
        """The front watches the cards. Others watch the job halfway ahead, so a long queue stays cheap."""
        blockers = [entry for entry in ahead if placement.claims(entry.record)]
        depth = 0 if at_front else len(blockers)
        if depth:
            self._used = {}
            self._watched = blockers[:depth] if depth < 4 else [blockers[depth // 2 - 2]]
        else:
            self._watched = holders + ahead[-8:]
        self.pause = 0.01 if depth < 16 else 0.04
        self._next_look = time.monotonic() + 0.25 + depth / 4

    def _store(self, directory: int, job: Record) -> None:
        if self._descriptor < 0:
            self._name, self._descriptor = self._folder.create(directory, job)
        elif job != self._record:
            write(self._descriptor, record.encode(job))
        self._record = job

    def _grant(self, directory: int, job: Record, chosen: Mapping[str, Space]) -> Reservation:
        if job.policy == "round-robin":
            self._folder.set_turn(directory, list(chosen)[-1])
        sizes = {uuid: size for uuid, size in job.sizes.items() if uuid in chosen}
        outside = {uuid: space.outside for uuid, space in chosen.items()}
        each = {card.uuid: size for card, size in self._request.process_caps.items() if card.uuid in chosen}
        held = replace(
            job, held=True, process_caps=each, sizes=sizes, since=time.time(), stalled=[], outside=outside
        )
        self._store(directory, held)
        cards = [self._cards[uuid] for uuid in sizes]
        reservation = Reservation(self._folder, self._name, self._descriptor, held, cards, self._outer)
        self._descriptor = -1
        return reservation


def _first_record(request: Request, pid: int | None) -> Record:
    uid, user = _account()
    return Record(
        ticket=0,
        sizes={card.uuid: size for card, size in request.sizes.items()},
        gpus=request.gpus,
        policy=request.policy,
        since=time.time(),
        command=request.command[:_LONGEST_COMMAND],
        user=user,
        uid=uid,
        pid=pid,
        namespace=proc.namespace(),
    )


def _account() -> tuple[int, str]:
    try:
        import pwd

        return os.geteuid(), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # a container may run under a user that has no name
        return os.geteuid(), str(os.geteuid())
    except ImportError:
        return 0, ""


def _parent(entries: Sequence[Entry], outer: Sequence[str]) -> Entry | None:
    """The innermost reservation around us that holds any memory."""
    holding = {e.name: e for e in entries if e.name in outer and any(e.record.sizes.values())}
    return next((holding[name] for name in reversed(outer) if name in holding), None)


def _compete(other: Record, job: Record) -> bool:
    return other.parent == job.parent and not other.sizes.keys().isdisjoint(job.sizes)


def _in_use(card: Card) -> int:
    memory = _devices.memory(card)
    return memory.used if memory else 0


def _reason(spaces: Mapping[str, Space], ahead: int, *, nested: bool) -> str:
    best = max(spaces.values(), key=lambda space: space.room)
    parts = [f"the most room {'in the enclosing reservation' if nested else 'on a GPU'} is {mib(best.room)}"]
    if best.outside:
        parts.append(f"processes outside the ledger hold {mib(best.outside)} there")
    if ahead:
        parts.append("1 job is ahead" if ahead == 1 else f"{ahead} jobs are ahead")
    return ", ".join(parts)
