"""Taking office. The guard waits for this first process, so it is over before anything slow is imported."""

import contextlib
import os
import signal

from gpu_share._os import detached
from gpu_share._os.descriptors import try_lock_byte
from gpu_share._page.folder import MEMBERS
from gpu_share._page.members import SLOTS


def main(orders: str, folder: str) -> None:
    """A member that starts us passes on its files, signals and session, and we must keep none of them."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir("/")
    with contextlib.suppress(PermissionError):
        os.setsid()
    descriptor = os.open(os.path.join(folder, MEMBERS), os.O_RDWR)
    if try_lock_byte(descriptor, SLOTS):
        detached.detach(detached.STEWARD)
        from gpu_share._steward.desk import Desk
        from gpu_share._steward.orders import Orders
        from gpu_share._steward.steward import Steward

        Steward(Desk(folder, descriptor), Orders.read(orders)).serve()
    os._exit(0)
