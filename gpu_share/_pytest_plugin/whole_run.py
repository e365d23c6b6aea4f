"""`--gpu-memory` and its ini twin: the settings that they make, and a run in one process under them."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pytest

from gpu_share import _caps, _devices, _ledger, _settings
from gpu_share._api.activation import runtime
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._job.admit import admit
from gpu_share._job.spec import JobSpec
from gpu_share._log import log
from gpu_share._pytest_plugin import NAME
from gpu_share._settings import Given, Settings
from gpu_share._sizes import Amount, mib, parse_amount

_FLAG = "--gpu-memory"


@dataclass(frozen=True)
class Asked:
    """The run's cap, and who asked for it: `--gpu-memory` or the ini file."""

    amount: Amount
    source: str

    def __str__(self) -> str:
        return f"{_FLAG} {self.amount}" if self.source == _FLAG else f"{self.amount} (from {self.source})"

    def split_among(self, workers: int) -> str:
        """The source of one worker's share."""
        if workers == 1:
            return self.source
        return f"{self} split among {workers} workers:" if self.source == _FLAG else f"{self.source}, split"

    def settings(self, operator: Settings, share: Amount, source: str = "") -> Settings:
        """The settings of a process that has `share`, together with the processes that it starts."""
        source = source or self.source
        flags = {"job_limit": Given(str(share), source)}
        # A flag outranks the environment. The ini file belongs to the project, which does not.
        if self.source == _FLAG and operator.memory_limit:
            flags["memory_limit"] = flags["job_limit"]
        if self.source == _FLAG and operator.memory_fraction:
            flags["memory_fraction"] = Given("1", source)
        return _settings.load(flags=flags)


@contextlib.contextmanager
def telling_the_user() -> Iterator[None]:
    """Show our errors in one line, and our log, which pytest would swallow: a run that waits must say so."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("gpu-share: %(message)s"))
    log.addHandler(handler)
    try:
        yield
    except GpuShareError as error:
        raise pytest.UsageError(f"gpu-share: {error}") from None
    finally:
        log.removeHandler(handler)


def asked(config: pytest.Config) -> Asked | None:
    """The cap on the whole run, if there is one. An empty flag is refused: it is an unset shell variable."""
    text, source = getattr(config.known_args_namespace, NAME, None), _FLAG
    if text is None:
        text = str(config.getini(NAME))
        source = f"{NAME} in {config.inipath.name if config.inipath else 'the ini options'}"
        if not text.strip():
            return None
    try:
        return Asked(parse_amount(text), source)
    except ValueError as error:
        raise SettingsError(f"{source} is {text[:80]!r}: {error}") from None


def lowered(asked: Asked, operator: Settings, *, alone: bool) -> Asked:
    """The run's cap within the limits around it, so that it neither reserves nor splits what it cannot use.

    A cap for each process bounds the ini file's only where the run is `alone`, without workers.
    """
    cards = [(index, card) for index, card in enumerate(_devices.selected()) if card.total]
    heeded = _caps.bounds(operator)
    given = [heeded[field] for field in heeded if field == "job_limit" or (alone and asked.source != _FLAG)]
    bounds = list(filter(None, (_caps.lowest(given, index, card) for index, card in cards)))
    around = _ledger.Ledger(operator.state_dir).enclosing()
    bounds += [(size, "the enclosing reservation") for size in around.values()]
    if not (bounds and cards):
        return asked
    size, why = min(bounds)
    if size >= asked.amount.of(min(card.total or 0 for _, card in cards)):
        return asked
    log.info("%s is lowered to %s by %s", asked, mib(size), why)
    return replace(asked, amount=Amount(bytes=size))


def take(asked: Asked, operator: Settings, command: str, *, reserve: bool) -> None:
    """Give all of the run's cap to this process, on one GPU that has room for it."""
    job = admit(JobSpec(asked.settings(operator, asked.amount), command, here=True, reserve=reserve))
    job.enter()
    if job.reservation:
        log.info(
            "%s: reserved on %s (%s)", asked, job.reservation.cards[0].name, job.reservation.cards[0].uuid
        )
    runtime.load_guard()
    runtime.apply({})
