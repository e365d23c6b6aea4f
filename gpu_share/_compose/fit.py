"""Whether the services' caps fit on a card together. Pure."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_share import _caps, _devices
from gpu_share._compose.project import Service
from gpu_share._devices.visibility import CUDA, HIP, ROCR
from gpu_share._errors import OversubscriptionError, SettingsError
from gpu_share._settings import Settings, describe, given, variable, with_program
from gpu_share._sizes import Limit, mib

_NO_INDEX = -1
_INDEX = re.compile("[0-9]{1,3}")

# The GPUs that a service's programs see, in their order, as the host names them. None stands for all.
_Seen = Sequence[str] | None


@dataclass(frozen=True)
class _Tenant:
    name: str
    cap: int
    replicas: int
    reserves: bool
    #: It was told to wait its turn, so it need not run beside the others.
    waits: bool
    request: int

    def __str__(self) -> str:
        return f"{self.name} {f'{self.replicas} x ' if self.replicas != 1 else ''}{mib(self.cap)}"

    @property
    def burst(self) -> int:
        return self.cap - self.request


def check(
    services: Mapping[Service, Settings],
    card: int,
    vendor: str,
    profiles: Collection[str],
    by_program: Mapping[Service, Collection[str]],
) -> None:
    """Refuse caps that cannot all be had on GPUs of `card` bytes. Unified memory may pass the card.

    A service counts as its neediest program, of those that the variables in `by_program` name.
    """
    resident = {
        service: settings
        for service, settings in services.items()
        if service.starts_with(profiles) and not settings.unified_memory
    }
    seen = {service: _seen(service, vendor) for service in resident}
    programs = {service: _programs(settings, by_program[service]) for service, settings in resident.items()}
    for gpu in _gpus(resident, seen):
        neediest = {service: _neediest(each, seen[service], gpu, card) for service, each in programs.items()}
        tenants = [
            _Tenant(
                service.name,
                cap,
                _replicas(service),
                settings.reserve,
                settings.reserve and bool(given(settings, "reserve")),
                _request(service, seen[service], settings, gpu, card, cap),
            )
            for service, settings in neediest.items()
            if (cap := _cap(seen[service], settings, gpu, card)) and _replicas(service)
        ]
        _check_one(tenants, gpu, card)


def _programs(settings: Settings, variables: Collection[str]) -> list[Settings]:
    keys = {name.partition("__")[2] for name in variables}
    others = (with_program(settings, key) for key in sorted(keys))
    return [settings, *(own for own in others if not own.unified_memory)]


def _neediest(programs: Sequence[Settings], seen: _Seen, gpu: str, card: int) -> Settings:
    return max(programs, key=lambda settings: _cap(seen, settings, gpu, card) or 0)


def left_out(services: Collection[Service], profiles: Collection[str]) -> str | None:
    """A warning about the services that `check` does not count."""
    inactive = [service for service in services if not service.starts_with(profiles)]
    if not inactive:
        return None
    return (
        f"--card leaves out {', '.join(service.name for service in inactive)}, since none of their "
        "profiles is active; add --profile NAME for each that you will start"
    )


def _check_one(tenants: list[_Tenant], gpu: str, card: int) -> None:
    spill = f"{variable('unified_memory')}=true to let memory spill into host RAM"
    for tenant in tenants:
        if tenant.cap > card:
            raise OversubscriptionError(
                f"the cap of {tenant.name}, {mib(tenant.cap)}, is more than the card's {mib(card)} (from "
                f"--card); lower it, or set {spill}"
            )
    total = sum(tenant.cap * tenant.replicas for tenant in tenants)
    if all(tenant.reserves for tenant in tenants):
        _check_requests(tenants, gpu, card)
    elif total > card:
        # The ledger hands out the whole card, so one service that does not reserve spoils it for all.
        raise OversubscriptionError(
            f"the caps on GPU {gpu} add up to {mib(total)}, more than the card's {mib(card)} (from --card): "
            f"{'; '.join(map(str, tenants))}. Lower them, or set {variable('reserve')}=true for every "
            f"service to make them wait their turn, or {spill}"
        )


def _check_requests(tenants: list[_Tenant], gpu: str, card: int) -> None:
    """The ledger admits them all if their requests and the largest single burst fit."""
    requests = sum(tenant.request * tenant.replicas for tenant in tenants)
    if all(tenant.waits for tenant in tenants):
        return
    largest = max(tenants, key=lambda tenant: tenant.burst)
    if requests + largest.burst > card:
        each = "; ".join(str(replace(tenant, cap=tenant.request)) for tenant in tenants)
        raise OversubscriptionError(
            f"the requests on GPU {gpu} add up to {mib(requests)} ({each}), and {largest.name} must be able to "
            f"borrow {mib(largest.burst)} more. That is more than the card's {mib(card)} (from --card). Lower the "
            f"requests or that cap, or set {variable('reserve')}=true for every service to make them wait their turn"
        )


def _seen(service: Service, vendor: str) -> _Seen:
    """A container numbers the GPUs that it is given from 0, and its variables choose among those."""
    seen: _Seen = service.gpus and sorted(service.gpus, key=lambda each: (len(each), each))
    variables = service.variables
    for name in [ROCR, HIP if HIP in variables else CUDA] if vendor == _devices.AMD else [CUDA]:
        if name in variables:
            seen = _chosen(variables[name], seen)
    return seen


def _chosen(text: str, among: _Seen) -> list[str]:
    """As in the drivers, the list ends at the first entry that names no GPU."""
    chosen = []
    for entry in map(str.strip, text.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            # A container that was given one GPU can mean no other.
            chosen.append(among[0] if among and len(among) == 1 else entry)
        elif _INDEX.fullmatch(entry) and (among is None or int(entry) < len(among)):
            chosen.append(str(int(entry)) if among is None else among[int(entry)])
        else:
            break
    return chosen


def _gpus(services: Mapping[Service, Settings], seen: Mapping[Service, _Seen]) -> list[str]:
    """The first GPU, and every other that a service is pinned to or a limit names."""
    named = ["0"]
    for service, settings in services.items():
        limits = _caps.limits(settings).values()
        named += seen[service] or [key for limit in limits for key, _ in limit.entries if key]
    return list(dict.fromkeys(named))


def _cap(seen: _Seen, settings: Settings, gpu: str, card: int) -> int | None:
    return _lowest(_caps.limits(settings).values(), seen, gpu, card)


def _request(service: Service, seen: _Seen, settings: Settings, gpu: str, card: int, cap: int) -> int:
    request = _lowest(filter(None, [settings.memory_request]), seen, gpu, card) or cap
    if request > (_lowest(filter(None, [settings.job_limit]), seen, gpu, card) or cap):
        raise SettingsError(
            f"{describe(settings, 'memory_request')} is above the cap of {service.name}, {mib(cap)}; "
            "lower the request, or raise the cap"
        )
    return min(request, cap)


def _lowest(limits: Iterable[Limit], seen: _Seen, gpu: str, card: int) -> int | None:
    if seen is None:
        index = int(gpu) if _INDEX.fullmatch(gpu) else _NO_INDEX
    elif gpu in seen:
        index = seen.index(gpu)
    else:
        return None
    amounts = (limit.amount(index, gpu) for limit in limits)
    return min((amount.of(card) for amount in amounts if amount), default=None)


def _replicas(service: Service) -> int:
    if not re.fullmatch("[0-9]{1,9}", service.replicas):
        raise SettingsError(
            f"cannot add up the caps: {service.name} has {service.replicas[:80]!r} replicas in the Compose "
            "file; write a number there, or set that variable"
        )
    return int(service.replicas)
