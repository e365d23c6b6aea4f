"""Whether the services' caps fit on a card together. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_share import _caps
from gpu_share._compose.project import Service
from gpu_share._errors import OversubscriptionError, SettingsError
from gpu_share._settings import Settings, variable
from gpu_share._sizes import mib

_NO_INDEX = -1


@dataclass(frozen=True)
class _Tenant:
    name: str
    cap: int
    replicas: int
    waits: bool

    def __str__(self) -> str:
        return f"{self.name} {f'{self.replicas} x ' if self.replicas != 1 else ''}{mib(self.cap)}"


def check(services: Mapping[Service, Settings], card: int) -> None:
    """Refuse caps that cannot all be had on GPUs of `card` bytes. Unified memory may pass the card."""
    resident = {service: settings for service, settings in services.items() if not settings.unified_memory}
    for gpu in _gpus(resident):
        tenants = [
            _Tenant(service.name, cap, _replicas(service), settings.reserve)
            for service, settings in resident.items()
            if (cap := _cap(service, settings, gpu, card)) and _replicas(service)
        ]
        _check_one(tenants, gpu, card)


def _check_one(tenants: list[_Tenant], gpu: str, card: int) -> None:
    spill = f"{variable('unified_memory')}=true to let memory spill into host RAM"
    for tenant in tenants:
        if tenant.cap > card:
            raise OversubscriptionError(
                f"the cap of {tenant.name}, {mib(tenant.cap)}, is more than the card's {mib(card)} (from "
                f"--card); lower it, or set {spill}"
            )
    total = sum(tenant.cap * tenant.replicas for tenant in tenants)
    # The ledger hands out the whole card, so one service that does not wait spoils it for all.
    if total > card and not all(tenant.waits for tenant in tenants):
        raise OversubscriptionError(
            f"the caps on GPU {gpu} add up to {mib(total)}, more than the card's {mib(card)} (from --card): "
            f"{'; '.join(map(str, tenants))}. Lower them, or set {variable('reserve')}=true for every "
            f"service to make them wait their turn, or {spill}"
        )


def _gpus(services: Mapping[Service, Settings]) -> list[str]:
    """The first GPU, and every other that a reservation or a limit names."""
    named = ["0"]
    for service, settings in services.items():
        limits = _caps.limits(settings).values()
        named += service.gpus or [key for limit in limits for key, _ in limit.entries if key]
    return list(dict.fromkeys(named))


def _cap(service: Service, settings: Settings, gpu: str, card: int) -> int | None:
    """A container numbers the GPUs that it is given from 0."""
    if service.gpus is None:
        index = int(gpu) if re.fullmatch("[0-9]{1,3}", gpu) else _NO_INDEX
    elif gpu in service.gpus:
        index = sorted(service.gpus, key=lambda each: (len(each), each)).index(gpu)
    else:
        return None
    amounts = (limit.amount(index, gpu) for limit in _caps.limits(settings).values())
    return min((amount.of(card) for amount in amounts if amount), default=None)


def _replicas(service: Service) -> int:
    if not re.fullmatch("[0-9]{1,9}", service.replicas):
        raise SettingsError(
            f"cannot add up the caps: {service.name} has {service.replicas[:80]!r} replicas in the Compose "
            "file; write a number there, or set that variable"
        )
    return int(service.replicas)
