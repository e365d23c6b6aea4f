"""Holds what NVML shows against what a job was given. It stands behind the guard, which can be got round."""

import os
from collections.abc import Iterator, Mapping

from gpu_share import _caps, _devices, _env, _process
from gpu_share._devices import NVIDIA, Card
from gpu_share._ledger import members
from gpu_share._os import proc
from gpu_share._page import Page, folder, limits
from gpu_share._page.members import Member
from gpu_share._sizes import mib

#: Bytes by card and then by process.
Uses = Mapping[Card, Mapping[int, int]]

_UNCAPPED = 1 << 62


class Witness:
    """Each escape is told once."""

    def __init__(self, page: Page, *, expects_guard: bool) -> None:
        self._page, self._expects_guard = page, expects_guard
        self._told: set[object] = set()
        # The guard undoes a context or a module that proves too large, so an excess must outlast one look.
        self._suspected: dict[tuple[Card, int], str] = {}
        # Memory that was taken before a cap was lowered is no escape.
        self._highest: dict[tuple[Card, int], int] = {}

    @property
    def has_suspects(self) -> bool:
        """Whether the next look is to confirm an excess."""
        return not self._told.issuperset(self._suspected)

    def look(self, uses: Uses, spared: int = 0) -> list[str]:
        """The new escapes among the job's processes. `spared` reports on its own cap."""
        slots = self._page.members() if any(uses.values()) else []
        found, excesses = list[str](), dict[tuple[Card, int], str]()
        for card, processes in uses.items():
            caps = {slot.pid: slot.cap or _UNCAPPED for slot in slots if slot.is_on(card.uuid)}
            for pid, use in processes.items():
                if (card, pid) not in self._told:
                    found += self._examine(card, pid, use, caps, slots, {} if pid == spared else excesses)
            if len(processes) > 1 and not any((card, pid) in {*self._told, *excesses} for pid in processes):
                self._examine_sum(card, processes, excesses)
        # A suspect that has gone is not cleared by that.
        confirmed = [key for key in self._suspected if key in excesses or _has_gone(key, uses)]
        found += [self._suspected[key] for key in confirmed if key not in self._told]
        self._told.update(confirmed)
        self._suspected = excesses
        self._highest = {key: cap for key, cap in self._highest.items() if _may_return(key, uses)}
        return found

    def _examine(
        self,
        card: Card,
        pid: int,
        use: int,
        caps: Mapping[int, int],
        slots: list[Member],
        excesses: dict[tuple[Card, int], str],
    ) -> list[str]:
        guarded = caps.get(pid) or (caps.get(proc.own_pid(pid)) if slots else None)
        cap = self._most(card, pid, guarded or _cap_without_guard(self._page, card, pid))
        given = self._page.limits.cards
        strays = given and card.uuid not in given
        lacks_guard = self._expects_guard and not guarded and card.vendor == NVIDIA and cap < _UNCAPPED
        # Asked last: a process that has just ended has neither a slot nor a driver.
        if not ((strays or lacks_guard or use > cap) and _is_on_a_gpu(pid)):
            return []
        holds = f"{_named(pid)} holds {mib(use)} on {_short(card)}"
        if strays or lacks_guard:
            self._told.add((card, pid))
            where = (
                f"{holds}, which its job was not given"
                if strays
                else f"{holds} without the guard, so it is uncapped"
            )
            return [f"{where}: {self._cause(pid, guarded=bool(guarded))}"]
        excesses[card, pid] = (
            f"{holds}, past its cap of {mib(cap)}: {self._cause(pid, guarded=bool(guarded))}"
        )
        return []

    def _examine_sum(
        self, card: Card, processes: Mapping[int, int], excesses: dict[tuple[Card, int], str]
    ) -> None:
        bound = self._page.limits.job_limit
        size = _caps.lowest([bound] if bound else [], _index(self._page, card), card)
        limit, total = self._most(card, 0, size[0] if size else _UNCAPPED), sum(processes.values())
        largest = max(processes, key=processes.__getitem__)
        if total > limit and _is_on_a_gpu(largest):
            excesses[card, 0] = (
                f"the job holds {mib(total)} on {_short(card)}, past its limit of {mib(limit)}, and most of that in "
                f"{_named(largest)}: {self._cause(largest, guarded=self._expects_guard)}"
            )

    def _most(self, card: Card, pid: int, cap: int) -> int:
        self._highest[card, pid] = highest = max(cap, self._highest.get((card, pid), 0))
        return highest

    def _cause(self, pid: int, *, guarded: bool) -> str:
        if guarded:
            return (
                "it took memory by a way that the guard cannot refuse, such as Vulkan or code that was "
                "larger than it looked. Raise the cap, or have the program leave room"
            )
        if not self._expects_guard:
            return "the job has no guard; `gpu-share check` says why, and how to get one"
        if _has_other_files(pid):
            return (
                "it runs in a container that the guard did not reach. Install gpu-share in the image and put "
                "`gpu-share run` inside, or pass on LD_PRELOAD and bind its folder"
            )
        if folder.PRELOAD not in proc.variable(pid, "LD_PRELOAD"):
            return (
                "LD_PRELOAD was dropped on the way to it, as sudo and statically linked launchers do. Have the "
                "launcher keep it, or put `gpu-share run` behind the launcher"
            )
        return (
            "it reached the driver past the preloaded library, as setuid programs and dlmopen do. Put "
            "`gpu-share run` directly before the program, and let it open the driver as libcuda.so.1"
        )


def _has_gone(key: tuple[Card, int], uses: Uses) -> bool:
    card, pid = key
    return pid not in uses.get(card, ()) if pid else len(uses.get(card, ())) < 2


def _may_return(key: tuple[Card, int], uses: Uses) -> bool:
    """A process that has left the card may only be parked."""
    return not (_has_gone(key, uses) and key[1] and proc.process(key[1]) is None)


def _cap_without_guard(page: Page, card: Card, pid: int) -> int:
    """By the job's rules, or by those of a page that the process has made for its own settings."""
    programs = _process.lineage(_process.program_name(proc.command(pid)), proc.variable(pid, _env.PROGRAMS))
    job = [page.limits.job_limit] if page.limits.job_limit else []
    sizes = (
        _caps.lowest([*each.bounds(programs), *job], _index(page, card), card) for each in _rules(page, pid)
    )
    return max(size[0] if size else _UNCAPPED for size in sizes)


def _rules(page: Page, pid: int) -> Iterator[limits.Limits]:
    yield page.limits
    for path in proc.open_files(pid):
        if folder.ROOT_MARK in path and os.path.dirname(path) != page.folder:
            try:
                found = limits.decode(proc.read(os.path.join(os.path.dirname(path), folder.LIMITS)))
            except ValueError:
                continue
            if page.folder in found.within:
                yield found


def _index(page: Page, card: Card) -> int:
    """The limits of a placed job name their cards by UUID; another numbers them as its launcher does."""
    order = [each.uuid for each in _devices.visible()]
    return order.index(card.uuid) if card.uuid in order and not page.limits.cards else -1


def _is_on_a_gpu(pid: int) -> bool:
    """In a container NVML may give the host's IDs, and one of those may happen to be a member's."""
    if proc.read(f"/proc/{pid}/maps"):
        return members.has_gpu_driver(pid)
    return proc.namespace() == proc.HOST_NAMESPACE and bool(proc.command(pid))  # another user's, or ending


def _has_other_files(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
    except OSError:
        return False


def _named(pid: int) -> str:
    command = proc.command(pid)
    name = _process.program_name(command) or os.path.basename(command[0] if command else "")
    return f"process {pid} ({name if name.isprintable() else ascii(name)})"


def _short(card: Card) -> str:
    return card.uuid[:12] if card.uuid.startswith(("GPU-", "MIG-")) else card.uuid
