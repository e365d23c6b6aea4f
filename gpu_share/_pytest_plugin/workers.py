"""The controller of an xdist run: it reserves the run's cap, and hands each worker a card and a share."""

import contextlib
import os
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from gpu_share import _caps, _devices, _ledger, _settings
from gpu_share._api.activation import runtime
from gpu_share._devices import Card
from gpu_share._errors import SettingsError
from gpu_share._ledger import usage
from gpu_share._log import log
from gpu_share._pytest_plugin import WORKER, shares, whole_run
from gpu_share._pytest_plugin.whole_run import Asked
from gpu_share._settings import Settings
from gpu_share._sizes import Amount, Limit, mib, spell
from gpu_share_adapters import guard


class Controller:
    """Takes no share itself. Shares travel in the environment, so a worker has its own before any conftest."""

    def __init__(self, asked: Asked, operator: Settings, command: str) -> None:
        self._asked, self._operator, self._command = asked, operator, command
        self._split = _split(asked, operator)
        self._reservation: _ledger.Reservation | None = None
        # A conftest file that starts CUDA does so here too, and that must not take the run past its cap.
        whole = Amount(bytes=self._split.total) if self._split else asked.amount
        if runtime.prepare({}).guard.active:
            with contextlib.suppress(guard.Unavailable):  # the workers meet the same fault, and report it
                guard.start_job(Limit.everywhere(whole), os.environ)
            runtime.load_guard()

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_xdist_auto_num_workers(self) -> Generator[None, int, int]:
        cores = yield
        return self._split.advised(cores) if self._split and cores else cores

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if not session.config.pluginmanager.has_plugin("dsession"):  # --pdb, for one, turns the workers off
            with whole_run.telling_the_user():
                runs = not session.config.option.collectonly
                whole_run.take(self._asked, self._operator, self._command, reserve=runs)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        with whole_run.telling_the_user():
            if not all(spec.popen and not spec.via for spec in specs):
                raise SettingsError(
                    f"{self._asked} is for workers on this machine; set GPU_SHARE_MEMORY_LIMIT on the others"
                )
            # A worker that replaces a crashed one is started from the same spec, and so takes its place.
            for spec, variables in zip(specs, self._hand_out(len(specs)), strict=True):
                spec.env.update({**variables, WORKER: "1"})

    def pytest_unconfigure(self) -> None:
        if self._reservation:
            self._reservation.release()

    def _hand_out(self, workers: int) -> list[dict[str, str]]:
        """Each worker's variables."""
        settings = self._asked.settings(self._operator, self._share(workers), workers)
        self._refuse_too_many(workers)
        need = _ledger.request(settings, command=self._command)
        if need is None:
            return [{**_settings.for_children(settings), **_ledger.withheld()}] * workers
        reservation, places = self._reserve(need, workers)
        self._reservation = reservation
        log.info(
            "%s: %s for each of %d workers, on %s",
            self._asked,
            mib(need.sizes[places[0]]),
            workers,
            "1 GPU" if len(reservation.cards) == 1 else f"{len(reservation.cards)} GPUs",
        )
        common = {**_settings.for_children(_ledger.pinned(settings)), **reservation.variables}
        return [{**common, **_devices.variables([card])} for card in places]

    def _share(self, workers: int) -> Amount:
        amount = self._asked.amount
        if self._split:
            return Amount(bytes=self._split.share(workers) or 1)
        return (
            Amount(bytes=amount.bytes // workers or 1)
            if amount.bytes
            else Amount(ratio=(amount.ratio or 0) / workers)
        )

    def _refuse_too_many(self, workers: int) -> None:
        if (split := self._split) is None:
            return
        overhead = min(split.overheads.values())
        taken = f"the context and libraries take about {mib(overhead)}"
        if 0 < (most := split.most()) < workers:
            raise SettingsError(
                f"{self._asked} does not fit {workers} workers: each would get {mib(split.share(workers))}, "
                f"of which {taken}. The largest count that works is -n {most}"
            )
        if workers > 1 and split.total < (least := _caps.least_cap(overhead)):
            raise SettingsError(
                f"{self._asked} is below the overhead of even one worker: {taken}. "
                f"The least that works for -n {workers} is {spell(workers * least)}"
            )

    def _reserve(self, need: _ledger.Request, workers: int) -> tuple[_ledger.Reservation, list[Card]]:
        """One reservation for all workers: two runs that each held a part would wait for each other forever."""
        ledger = _ledger.Ledger(self._operator.state_dir)
        entries = ledger.entries()
        sizes = {
            card: size for card, size in need.sizes.items() if self._split and card in self._split.overheads
        }
        now = {card: usage.survey(card, entries).space.room for card in sizes}
        empty = {card: card.total or 0 for card in sizes}
        places = shares.spread(workers, sizes, now) or shares.spread(workers, sizes, empty)
        if not places:
            raise SettingsError(
                f"{self._asked} does not fit on the GPUs: {workers} workers need {mib(min(need.sizes.values()))} "
                f"each, and the GPUs have {' and '.join(map(mib, empty.values()))}; ask for less"
            )
        counts = Counter(places)
        if len(set(counts.values())) > 1:
            wanted = {card: count * sizes[card] for card, count in counts.items()}
        else:  # any of the cards will do, so the ledger may choose those that are free first
            each = workers // len(counts)
            wanted = {card: each * size for card, size in sizes.items() if each * size <= empty[card]}
        request = _ledger.Request(wanted, len(counts), command=self._command)
        reservation = ledger.reserve(request, pid=os.getpid())
        return reservation, shares.spread(workers, {c: sizes[c] for c in reservation.cards}, wanted) or places


def _split(asked: Asked, operator: Settings) -> shares.Split | None:
    """None if no card's size is known. A percent is of the smallest card."""
    known = [card for card in _devices.allowed() if card.total]
    overheads = {
        card: _caps.estimate_overhead(card) if operator.overhead is None else operator.overhead
        for card in known
        if card.vendor == known[0].vendor
    }
    if not overheads:
        return None
    return shares.Split(asked.amount.of(min(card.total or 0 for card in overheads)), overheads)
