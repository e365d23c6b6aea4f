"""The supervisor of a job that has no launcher, or whose processes outlive it. It ends with the last of them."""

import contextlib
import json
import os
import select
from collections.abc import Sequence

from gpu_share._job.supervise import Supervisor, Watch
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._os import detached, proc
from gpu_share._os.tree import Tree
from gpu_share._page import Page

_PASSED = ("strict", "witnesses", "expects_guard", "spares_root", "root", "host_job")


def start(watch: Watch, survivors: Sequence[str] = ()) -> None:
    """Hand `watch` on. For `survivors`, which may have closed their descriptors, the helper holds the reservation."""
    if not watch.root:
        return
    held = watch.reservation.descriptors if watch.reservation and survivors else ()
    pages = [watch.page.descriptor] if watch.page and survivors else []
    order = {
        **{name: getattr(watch, name) for name in _PASSED},
        "page": watch.page and [watch.page.folder, *pages],
        "record": watch.reservation and watch.reservation.describe(),
        "held": held,
        "survivors": survivors,
    }
    try:
        stderr = None if survivors else 2
        detached.start(
            detached.SUPERVISOR, __name__, json.dumps(order), stderr=stderr, descriptors=[*held, *pages]
        )
    except OSError as error:
        log.debug("the job has no supervisor: %s", error)


def _shares_our_stderr(tree: Tree) -> bool:
    """Whoever reads the job's stderr to its end must not wait for us once the first process has let go of it."""
    try:
        return tree.root_is_running and os.path.samestat(
            os.stat(f"/proc/{proc.pid_of(tree.root)}/fd/2"), os.fstat(2)
        )
    except OSError as error:
        return isinstance(error, PermissionError)  # it has changed its user


def main(text: str) -> None:
    order = json.loads(text)
    page = None
    with contextlib.suppress(OSError, ValueError):  # a short job may have ended and tidied up already
        page = Page(*order["page"]) if order["page"] else None
        if page:
            page.keep()
    reservation = Reservation.described(order["record"], order["held"]) if order["record"] else None
    watch = Watch(page, reservation, strict=order["strict"])
    vars(watch).update({name: order[name] for name in _PASSED})
    tree, have_stderr = watch.tree(order["survivors"]), not order["survivors"]
    watch.say = lambda message: tree.say(
        f"gpu-share: {message}\n".encode(errors="replace"), have_stderr=have_stderr
    )
    supervisor = Supervisor()
    supervisor.watches.add(watch)
    while not tree.is_empty():
        if have_stderr and not _shares_our_stderr(tree):
            have_stderr = False
            detached.release(2)
        watch.known = tree.members
        supervisor.look()
        notice = proc.exit_notice(next(iter(tree.members)))
        select.select(notice, [], [], supervisor.pause)
        for descriptor in notice:
            os.close(descriptor)
        tree.refresh()
    watch.conclude()
    watch.close(remove=True)
    os._exit(0)
