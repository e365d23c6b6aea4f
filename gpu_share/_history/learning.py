"""From a program's runs to its next request and cap. Pure.

The request is what the program usually needs, and each of its jobs reserves that. All safety margins are in the cap.
The card keeps room for only one job at a time to go from its request to its cap, so the jobs share that margin.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu_share._sizes import MIB, mib

WHOLE, PARTIAL, REFUSED = "whole", "partial", "refused"
#: Runs kept for each program. The newest `_FRESH` count in full, and each older one a little less.
REMEMBERED = 300
_FRESH, _FADING = 100, 0.99

# For rounding and fragmentation, which no allocator counts as needed.
_MARGIN = 1.08
# After n runs the next input is the largest yet with a chance of 1 in n + 1. The allowance for it falls as fast.
_DOUBT = 2.5
# What a refused run would have needed is not known, only that it was more than its cap.
_AFTER_REFUSAL = 1.5
# An input below this part of the largest is small, and it takes `_MANY` of them in a row to lower a cap.
_SMALL, _MANY = 0.75, 10
# An input is unusual if it needs this many times as much as the rest.
_UNUSUAL = 1.5
# The parts of the room that may be kept free for doubt, and in case an unusual input comes again.
_FOR_DOUBT, _FOR_DOUBT_WITH_RERUNS, _FOR_THE_UNUSUAL = 1 / 3, 1 / 8, 1 / 16
# The request covers this part of the `_RECENT` newest runs.
_USUALLY, _RECENT = 0.5, 50
_STEP = 32 * MIB


class Run(NamedTuple):
    """Bytes, or 0 if not known."""

    needed: int
    cap: int
    ending: str = WHOLE
    #: The digest of its command, which stands for its input.
    digest: str = ""


class Learned(NamedTuple):
    """A cap, the words that say where it came from, and a request; 0 if the whole cap is to be reserved."""

    size: int
    reason: str
    request: int = 0


class NextJob(NamedTuple):
    """What is known of the job that is to get the cap. Without a digest the cap is to serve every input."""

    digest: str = ""
    #: The most that a card can give, or 0.
    room: int = 0
    #: Whether it is run again with more if it is refused.
    is_rerun_if_refused: bool = False


_ANY_JOB = NextJob()


def ending(outcome: str, refusals: int) -> str:
    """What a run says of the program's need. A run that was cut short gives only a lower bound.

    A refusal counts whatever the outcome, since a server fails the one request and goes on.
    """
    return REFUSED if refusals else PARTIAL if outcome in ("failed", "refused", "stopped", "lost") else WHOLE


def learn(runs: Sequence[Run], job: NextJob = _ANY_JOB) -> Learned | None:
    """The figures after `runs`, oldest first; None if they tell nothing yet."""
    own = [run for run in runs if job.digest and run.digest == job.digest]
    unusual = _unusual(runs, job)
    usual = [run for run in runs if run.digest not in unusual]
    request = max(_request([run for run in usual if run.ending != REFUSED]), _request(own))
    most_doubt = job.room * (_FOR_DOUBT_WITH_RERUNS if job.is_rerun_if_refused else _FOR_DOUBT)
    by_needs = _from_needs(usual, most_doubt)
    size, reason = max(by_needs, _from_own_refusals(own), _from_refusals(usual, _rounded(by_needs[0])))
    if not size:
        return None
    if unusual:
        reason += f", apart from {len(unusual)} unusually large input{'s' * (len(unusual) > 1)}"
    return Learned(_rounded(size), reason, min(_rounded(request), _rounded(size)))


def together(steps: Sequence[Learned], *, at_once: bool) -> Learned:
    """The figures for a job that runs several programs, at once or one after another."""
    largest, combine = max(steps), sum if at_once else max
    reason = largest.reason + (f", for one of its {len(steps)} programs" if steps[1:] else "")
    return Learned(
        combine(each.size for each in steps), reason, combine(each.request or each.size for each in steps)
    )


def _unusual(runs: Sequence[Run], job: NextJob) -> set[str]:
    """The digests of the few other commands that needed far more than all the rest.

    Only one is left out, since a second shows that such inputs recur. Where a refusal only costs a rerun, more are.
    """
    needs: dict[str, int] = {}
    for run in runs:
        if run.ending != REFUSED:
            needs[run.digest] = max(needs.get(run.digest, 0), run.needed)
    ranked = sorted(needs, key=needs.__getitem__, reverse=True)
    most = max(1, len(ranked) // (2 * _MANY)) if job.is_rerun_if_refused else 1
    for count in range(min(most, len(ranked) - 1), 0, -1):
        top, rest = set(ranked[:count]), needs[ranked[count]]
        is_apart = needs[ranked[count - 1]] > max(_UNUSUAL * rest, rest + job.room * _FOR_THE_UNUSUAL)
        is_rare = sum(run.ending == WHOLE and run.digest not in top for run in runs) >= _MANY
        if is_apart and is_rare and job.digest and top.isdisjoint(("", job.digest)):
            return top
    return set()


def _request(runs: Sequence[Run]) -> float:
    """A run that was cut short may raise it, but does not lower it."""

    def usual(chosen: Sequence[Run]) -> int:
        needs = sorted(run.needed for run in chosen[-_RECENT:])
        return needs[math.floor(_USUALLY * len(needs))] if needs else 0

    return _MARGIN * max(usual([run for run in runs if run.ending == WHOLE]), usual(runs))


def _from_needs(runs: Sequence[Run], most_doubt: float) -> tuple[float, str]:
    whole = [run.needed for run in runs if run.ending == WHOLE and run.needed]
    if not whole:
        return 0, ""
    most, largest = max(
        (run.needed * _weight(runs, at), run.needed) for at, run in enumerate(runs) if run.ending != REFUSED
    )
    last_large = max((n for n, needed in enumerate(whole, 1) if needed >= _SMALL * most), default=1)
    counted = last_large + (len(whole) - last_large) // _MANY * _MANY
    doubt = min(most * _DOUBT / counted, most_doubt or math.inf)
    told = f"{len(whole)} runs, which needed up to" if whole[1:] else "1 run, which needed"
    return most * _MARGIN + doubt, f"learned from {told} {mib(largest)}"


def _from_own_refusals(runs: Sequence[Run]) -> tuple[float, str]:
    """The same command gets more each time, however many other commands have run meanwhile."""
    floors = ((run.cap * _step(runs, at), run.cap) for at, run in enumerate(runs) if run.ending == REFUSED)
    return _raised(*max(floors, default=(0, 0)))


def _from_refusals(runs: Sequence[Run], by_needs: int) -> tuple[float, str]:
    """Each step is from the cap that refused, so many jobs that one cap refuses raise it once.

    One command that is refused again and again may be an input that fits no card. So only its lowest refusal counts,
    and for no more than one step above what the needs give. It takes a second command to raise the cap further.
    """
    floors: dict[object, tuple[float, int]] = {}
    for at, run in enumerate(runs):
        if run.ending == REFUSED and run.cap:
            floor = run.cap * _step(runs, at), run.cap
            floors[run.digest or at] = min(floors.get(run.digest or at, floor), floor)
    first, second, *_ = [*sorted(floors.values(), reverse=True), (0, 0), (0, 0)]
    return _raised(*max((min(first[0], by_needs * _AFTER_REFUSAL or math.inf), first[1]), second))


def _raised(size: float, cap: int) -> tuple[float, str]:
    return size, f"raised since a cap of {mib(cap)} refused it"


def _step(runs: Sequence[Run], at: int) -> float:
    """How many times the cap that refused a run is now called for."""
    refused, whole = runs[at], [run for run in runs[at + 1 :] if run.ending == WHOLE]
    reruns = (run for run in whole if run.digest == refused.digest and run.cap > refused.cap)
    if any(run.needed >= _SMALL * refused.cap for run in reruns):
        return _MARGIN * _weight(runs, at)  # with more room, it has shown what it needs
    return 0 if len(whole) >= 2 * _MANY else _AFTER_REFUSAL


def _weight(runs: Sequence[Run], at: int) -> float:
    return _FADING ** max(0, len(runs) - at - _FRESH)


def _rounded(size: float) -> int:
    return -(-int(size) // _STEP) * _STEP
