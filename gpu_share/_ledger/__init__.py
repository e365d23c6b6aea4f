"""Reservations of GPU memory, shared by users and containers through a folder, with no daemon.

    need = request(settings, policy="spread", command="train.py")   # None: no GPU, and that was said
    with Ledger(settings.state_dir).reserve(need, timeout=60) as reservation:
        environment = _launch.job_environment(settings, reservation)
        child = subprocess.Popen(argv, env=environment, pass_fds=reservation.descriptors)
        reservation.started(child.pid)
        child.wait()

A process may hold any number of reservations, and may reuse one `Request` and one `Ledger` for all of them.
A `Request` can also be made directly, from bytes by card: `Request({card: size for card in allowed()})`.
An event loop waits without blocking through `ticket = ledger.enqueue(need)`, then `ticket.poll()` every
`ticket.pause` seconds until it returns the reservation, or `ticket.cancel()`.

A process started with `reservation.variables` is part of the job even without the descriptors.
"""

import os
import shlex
import sys
from dataclasses import replace

from gpu_share import _devices
from gpu_share._devices import cuda_driver
from gpu_share._ledger.needs import go_without_gpu, request, withheld
from gpu_share._ledger.pinning import pinned
from gpu_share._ledger.queue import Ledger, NoRoomError, Request, Ticket
from gpu_share._ledger.record import POLICIES, LedgerError
from gpu_share._ledger.reservation import Reservation, rejoin
from gpu_share._log import log
from gpu_share._settings import Settings

__all__ = [
    "POLICIES",
    "Ledger",
    "LedgerError",
    "NoRoomError",
    "Request",
    "Reservation",
    "Ticket",
    "go_without_gpu",
    "pinned",
    "rejoin",
    "request",
    "reserve_for_process",
    "withheld",
]


def reserve_for_process(settings: Settings) -> Settings:
    """Choose a card, wait for room, and hold it for as long as this process or a descendant lives.

    Sets the visibility variables in `os.environ`, so call it before CUDA starts. Does nothing inside a
    reservation. Returns the settings to go on with, whose limits by index name the same cards as before.
    """
    if rejoin():
        return settings
    need = request(settings, command=shlex.join(sys.orig_argv))
    if need is None:
        os.environ.update(withheld())
        return settings
    if len(_devices.everything()) > 1 and cuda_driver.count():
        log.warning("CUDA has started, so GPU 0 is reserved and no other is hidden; call apply() earlier")
        first = _devices.visible()[:1]
        need = replace(need, sizes={card: size for card, size in need.sizes.items() if card in first})
    settings = pinned(settings)
    Ledger(settings.state_dir).reserve(need, pid=os.getpid()).adopt()
    return settings
